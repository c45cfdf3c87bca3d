"""Judges the timed case, so that a wrong kernel gets no speed, and measures the baselines' errors."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kverify._bench.planning import Setup
from kverify._bench.tracker import RowTracker
from kverify._core.patching import patched_variable
from kverify._core.results import CheckResult, error_result, replay_command, severity
from kverify._describe.pair import Pair
from kverify._engine.messages import error_problem, problem
from kverify._engine.prepared_case import CaseVerdict, PreparedCase
from kverify._engine.result_builder import ResultBuilder
from kverify._execute.kernel_choices import with_choices
from kverify._inputs.case import encode
from kverify._inputs.tensors import Inputs
from kverify._judge.scope import Scope, scope_of
from kverify._judge.statistics import norm
from kverify._oracle.expected import Expected
from kverify._oracle.slices import SharedGradients, Slices, Window
from kverify._report.speeds import Row
from kverify._torch.devices import is_out_of_memory
from kverify._triton import USE_REAL_AUTOTUNER

Tensors = Mapping[str, torch.Tensor]
Errors = dict[str, dict[str, float]]  # norm-relative, by baseline and tensor
Cut = Callable[[str, torch.Tensor], torch.Tensor]  # takes one slice of the named tensor
_settings_of = operator.attrgetter("outputs", "reference_backward", "inplace")  # those that the oracle reads


@dataclass
class SharedOracle:
    """Candidates that can share one oracle, because their inputs and settings are equal."""

    pair: Pair
    inputs: Inputs
    kernels: dict[str, Pair] = field(default_factory=dict)
    baselines: dict[str, Tensors] = field(default_factory=dict)  # their results, which get no tolerance

    def suits(self, pair: Pair, inputs: Inputs) -> bool:
        return inputs is self.inputs and _settings_of(pair.settings) == _settings_of(self.pair.settings)

    def compare(self, device: str, before: Callable[[str], None]) -> tuple[dict[str, CaseVerdict], Errors]:
        """The kernels' verdicts and the baselines' errors. `before` gets a name before its work."""
        before(next(iter([*self.kernels, *self.baselines])))
        prepared, errors = PreparedCase(self.pair, self.inputs, device), Errors()

        def measure(exact: Mapping[str, Any], scope: Scope | None, cut: Cut = lambda name, x: x) -> None:
            for baseline, results in self.baselines.items():
                worst = errors.setdefault(baseline, {})  # over the slices, as a kernel's error is
                for name, x in exact.items():
                    if x is not None and x.is_floating_point() and name in results:
                        error = _relative(cut(name, results[name]), x, scope.ignored(name) if scope else None)
                        worst[name] = max(worst.get(name, 0), error, key=severity)

        if not isinstance(oracle := prepared.oracle, Slices):
            verdicts = prepared.compare_all(self.kernels, before)
            if not prepared.is_random:  # or else a baseline's draws are its own
                measure(oracle.outputs | oracle.gradients, prepared.scope)
            return verdicts, errors
        summed = SharedGradients(oracle)

        def measure_slice(window: Window, part: Expected) -> None:
            before(next(iter(self.baselines)))
            own = {name: x for name, x in part.gradients.items() if not oracle.is_shared(name)}
            measure(part.outputs | own, scope_of(part), lambda name, x: oracle.cut(name, x, window))
            summed.add(window, part, {}, 0)

        verdicts = prepared.compare_all(self.kernels, before, measure_slice if self.baselines else None)
        measure(summed.gradients, None)
        return verdicts, errors


class Validator:
    """The verdicts on one table's timed case, and what they mean for each row."""

    def __init__(self, setups: Mapping[str, Setup], tracker: RowTracker) -> None:
        self.results: dict[str, CheckResult] = {}
        self._setups, self._tracker, self._device = setups, tracker, tracker.clock.device
        self._oracles: list[SharedOracle] = []
        self._errors: Errors = {}
        self._was_out_of_memory = False  # in the latest `_compare`

    @contextmanager
    def as_error_of(self, names: Collection[str]) -> Iterator[None]:
        """Record what the block raises as an error of those checks, and as no failure of their kernels."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._was_out_of_memory |= is_out_of_memory(error)
            for name in names:
                blank = self._builder(name).blank
                self.results[name] = replace(blank, problems=[error_problem(blank.title, error)])

    def add_baseline(self, name: str, pair: Pair, inputs: Inputs, results: Tensors) -> None:
        self._oracle_for(pair, inputs).baselines[name] = results

    def validate(self, inputs: Mapping[str, Inputs]) -> None:
        """Judge each kernel, with the autotune configs that it was timed with."""
        lock = self._tracker.lock
        with patched_variable(USE_REAL_AUTOTUNER, True):
            for name, own in inputs.items():
                pair = self._setups[name].description.pair
                with lock.shared(), self.as_error_of([name]):
                    self._tracker.begin(name)
                    self._oracle_for(pair, with_choices(pair, own, self._device)).kernels[name] = pair
            for shared in self._oracles:
                with lock.in_a_slot():
                    self._compare(shared)
                if self._was_out_of_memory:  # other workers may have held it
                    with lock.exclusive():
                        self._compare(shared)

    def with_verdict(self, row: Row) -> Row:
        """The row with its errors, and without its times unless the timed case was right."""
        name, raised = row.name, self._tracker.errors.get(row.name)
        if name not in self._setups:
            errors = self._errors.get(name, {})
            return Row(name, status="error", note=raised) if raised else replace(row, errors=errors)
        result = self.results[name]
        if raised and result.status == "passed":
            details = [("case", self._tracker.case), ("error", raised)]
            result = self.results[name] = error_result(name, result.dtype, "it could not be timed", details)
        errors = {tensor.name: tensor.norm_rel for tensor in result.tensors if tensor.has_errors}
        if result.status == "xfailed":
            return Row(name, status=result.status, note="a known fault shows in this case", errors=errors)
        return replace(row, errors=errors)

    def _oracle_for(self, pair: Pair, inputs: Inputs) -> SharedOracle:
        if not any(each.suits(pair, inputs) for each in self._oracles):
            self._oracles.append(SharedOracle(pair, inputs))
        return next(each for each in self._oracles if each.suits(pair, inputs))

    def _compare(self, shared: SharedOracle) -> None:
        self._was_out_of_memory = False
        with self.as_error_of(shared.kernels):
            verdicts, errors = shared.compare(self._device, self._tracker.begin)
            self._errors |= errors
            for name, verdict in verdicts.items():
                self.results[name] = self._result(name, shared.inputs, verdict)
                self._was_out_of_memory |= self.results[name].out_of_memory
        self._tracker.free_memory()

    def _builder(self, name: str) -> ResultBuilder:
        setup = self._setups[name]
        return ResultBuilder(name, setup.case.dtype, setup.description.pair, self._device)

    def _result(self, name: str, inputs: Inputs, verdict: CaseVerdict) -> CheckResult:
        """The timed case's result. A failure is not shrunk, since each try would cost as much as the case."""
        builder, case = self._builder(name), self._setups[name].replay
        replay = (encode(case), replay_command(name, encode(case), None)) if case else None
        describe = functools.partial(problem, builder.title, label="timed case", replay=replay)
        builder.add(inputs, verdict)
        return builder.result(describe, error=builder.nothing_compared())


def _relative(got: torch.Tensor, exact: torch.Tensor, ignored: torch.Tensor | None) -> float:
    """|got - exact| / |exact| in the 2-norm, without the `ignored` elements."""
    if got.shape != exact.shape:
        return math.nan
    got, exact = got.to(exact.device).double(), exact.double()
    counted = (got != exact) if ignored is None else (got != exact) & ~ignored
    error = norm(torch.where(counted, got - exact, 0))
    kept = exact.nan_to_num(0, 0, 0)
    return error / max(norm(kept if ignored is None else kept.masked_fill(ignored, 0)), 1e-300)
