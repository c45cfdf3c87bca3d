"""Runs a surveyed case again, on a changed kernel, with the oracle's results from the time before."""

from collections import OrderedDict
from dataclasses import dataclass, replace

import torch

from kverify._describe.description import Description
from kverify._describe.specs import Chosen
from kverify._execute.choices import with_choices
from kverify._judge.scope import Scope, scope_of
from kverify._mutate.survey import Visit, fingerprint
from kverify._oracle.expected import Expected
from kverify._run.trial import Verdict, observe, run_trial, verdict_on
from kverify._sweep.case import Outcome
from kverify._sweep.inputs import build_inputs
from kverify._sweep.limits import Meter
from kverify._sweep.placing import Inputs

_KEPT_BYTES = 2**29


@dataclass
class _Kept:
    inputs: Inputs  # before the kernel's choices
    choices: str = ""
    expected: Expected | None = None
    scope: Scope | None = None
    size: int = 0


class Retrials:
    def __init__(self, device: str) -> None:
        self.device = device
        self._kept: OrderedDict[int, _Kept] = OrderedDict()  # by the visit's id, the latest last
        self._size = 0

    def run(self, description: Description, visit: Visit) -> tuple[Inputs, Verdict]:
        """A result that is the same in every bit as in the survey is not judged, and has no tensors."""
        pair = description.pair
        if visit.fingerprint is None:
            inputs = build_inputs(description, visit.case)
            return inputs, run_trial(pair, inputs, self.device)
        kept = self._kept.get(id(visit)) or _Kept(build_inputs(description, visit.case))
        inputs = with_choices(pair, kept.inputs, self.device)
        choices = _choices(kept.inputs, inputs)
        if kept.expected is None or choices != kept.choices:
            kept.expected = Expected(pair, inputs, torch.device("cpu"), Meter())
            kept.choices, kept.scope = choices, scope_of(kept.expected)
        try:
            if kept.scope is None:
                return inputs, Verdict(Outcome.UNDEFINED)
            observed = observe(kept.expected, kept.scope, self.device)
            if fingerprint(observed) == visit.fingerprint:
                return inputs, Verdict(Outcome.COMPARED, launches=observed.launches)
            verdict = verdict_on(observed, kept.expected, kept.scope, not_fused=kept.expected.owed)
            return inputs, replace(verdict, observed=None)
        finally:
            self._keep(id(visit), kept, kept.expected.nbytes)

    def _keep(self, key: int, kept: _Kept, size: int) -> None:
        self._size += size - kept.size
        self._kept[key], kept.size = kept, size
        self._kept.move_to_end(key)
        while self._size > _KEPT_BYTES:
            self._size -= self._kept.popitem(last=False)[1].size


def _choices(open_: Inputs, made: Inputs) -> str:
    names = [name for name, spec in open_.arguments.items() if isinstance(spec, Chosen)]
    return repr([made.tensors[name].values.tolist() for name in names if name in made.tensors])
