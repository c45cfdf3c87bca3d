"""Holds the implementations of an op against one pass of the float64 reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from kverify._describe.pair import Pair
from kverify._execute.execute import Observed
from kverify._judge.scope import scope_of
from kverify._judge.scores import norm
from kverify._judge.slices import Judging, judging
from kverify._oracle.expected import Expected
from kverify._oracle.slices import Slices, Summed, Window
from kverify._report.results import severity
from kverify._run.trial import Verdict, fitting, hold_against, observe_whole, oracle_for, verdict_on_slices
from kverify._sweep.placing import Inputs

Tensors = Mapping[str, torch.Tensor]


@dataclass
class Panel:
    """Those who have the same inputs, and ask the same of the oracle."""

    pair: Pair
    inputs: Inputs
    kernels: dict[str, Pair] = field(default_factory=dict)
    baselines: dict[str, Tensors] = field(default_factory=dict)  # their results, which need no replays

    def suits(self, pair: Pair, inputs: Inputs) -> bool:
        own, other = self.pair.settings, pair.settings
        return (
            inputs is self.inputs
            and (own.outputs, own.reference_backward) == (other.outputs, other.reference_backward)
            and own.inplace == other.inplace
        )


class Hearing:
    """`turn_of` is told whose work comes next."""

    def __init__(self, panel: Panel, device: str, turn_of: Callable[[str], None]) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.errors: dict[str, dict[str, float]] = {name: {} for name in panel.baselines}
        self._panel, self._device, self._turn_of = panel, device, turn_of

    def hold(self) -> None:
        panel = self._panel
        self._turn_of(next(iter([*panel.kernels, *panel.baselines])))
        with fitting(panel.inputs, self._device):
            oracle = oracle_for(panel.pair, panel.inputs, self._device)
            if isinstance(oracle, Slices):
                self._in_slices(oracle)
                return
            for name in self._as_each(oracle):
                self.verdicts[name] = hold_against(oracle, self._device, oracle.owed)
            self._measure(oracle, oracle.outputs | oracle.gradients, lambda _, whole: whole)

    def _as_each(self, oracle: Expected | Slices) -> Iterator[str]:
        """The kernels without a verdict. The oracle keeps its replays, and takes on each one's settings."""
        for name, pair in self._panel.kernels.items():
            if name not in self.verdicts:
                self._turn_of(name)
                oracle.pair = pair
                yield name

    def _in_slices(self, slices: Slices) -> None:
        running: dict[str, tuple[Observed, Judging]] = {}

        def advance(name: str, part: tuple[Window, Expected] | None) -> None:
            observed, steps = running[name]
            try:
                steps.send(part)
            except StopIteration as end:
                self.verdicts[name] = verdict_on_slices(observed, slices, *end.value)

        for name in self._as_each(slices):
            observed = observe_whole(slices, self._device)
            running[name] = observed, judging(observed, slices, slices.owed)
            advance(name, None)
        summed = Summed(slices)
        for window, part in slices:
            for name in self._as_each(part):
                advance(name, (window, part))
            if self.errors:
                self._turn_of(next(iter(self.errors)))
                own = {name: x for name, x in part.gradients.items() if not slices.is_shared(name)}
                self._measure(part, part.outputs | own, lambda name, x, at=window: slices.cut(name, x, at))
                summed.add(window, part, {}, 0)
            elif self.verdicts.keys() == running.keys():
                return
        for name in self._as_each(slices):
            advance(name, None)
        self._measure(None, summed.gradients, lambda _, whole: whole)

    def _measure(
        self,
        part: Expected | None,
        exact: Mapping[str, torch.Tensor | None],
        cut: Callable[..., torch.Tensor],
    ) -> None:
        """The worst over the slices, as a kernel's error is."""
        scope = scope_of(part) if part and self.errors else None
        for baseline, results in self._panel.baselines.items():
            for name, value in exact.items():
                if value is not None and value.is_floating_point() and name in results:
                    error = _relative(cut(name, results[name]), value, scope.ignored(name) if scope else None)
                    errors = self.errors[baseline]
                    errors[name] = max(errors.get(name, 0), error, key=severity)


def _relative(got: torch.Tensor, exact: torch.Tensor, ignored: torch.Tensor | None) -> float:
    if got.shape != exact.shape:
        return math.nan
    got = got.to(exact.device).double()
    counted = (got != exact) if ignored is None else (got != exact) & ~ignored
    error = norm(torch.where(counted, got - exact, 0))
    kept = exact.nan_to_num(0, 0, 0)
    return error and error / max(norm(kept if ignored is None else kept.masked_fill(ignored, 0)), 1e-300)
