"""Sweeps a failed check again without the cause of each failure, so that one run finds every fault."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kverify._core.heartbeat import Heartbeat, Listener
from kverify._core.results import CheckResult, Exclusion, Problem, TensorResult, severity
from kverify._describe.description import Description
from kverify._engine.exclusions import Narrowing

_MOST_ROUNDS = 16


@dataclass(frozen=True)
class Round:
    """The result of one sweep, and the changes that avoid its failures."""

    result: CheckResult
    narrowings: Sequence[Narrowing] = ()  # none if the failure that ended it has none
    is_complete: bool = False  # whether it ran all its cases
    is_late: bool = False  # whether the deadline ended its sweep or its triage


class RoundRunner(Protocol):
    """Runs one round of one description."""

    def first_round(self) -> Round: ...

    def later_round(self, earlier: Sequence[Problem], deadline: float) -> Round: ...

    def found(self) -> CheckResult | None: ...


class Rounds:
    """The rounds of one check in one dtype. `start` makes the runner of each, given its listener."""

    def __init__(
        self, start: Callable[[Description, Listener | None], RoundRunner], listener: Listener | None
    ) -> None:
        self._start, self._listener = start, listener
        self._runner: RoundRunner | None = None
        self._earlier: CheckResult | None = None  # the result of the rounds before that runner's
        self._own: CheckResult | None = None  # what that runner had found, when last asked
        self._found: CheckResult | None = None  # both together

    def run(self, description: Description, seconds: float) -> CheckResult:
        """The first round's result, with what later ones find within `seconds`. They keep its status."""
        self._runner = self._start(description, self._listener)
        last = self._runner.first_round()
        result, deadline = last.result, time.perf_counter() + seconds
        written: list[Exclusion] = []
        for _ in range(_MOST_ROUNDS):
            new = [each for each in last.narrowings if not all(x in written for x in each.written)]
            written += [exclusion for each in new for exclusion in each.written]
            result = replace(result, exclusions=list(written))
            if not new or time.perf_counter() > deadline:
                break
            for each in new:
                description = each.apply(description)
            self._runner = self._start(description, self._pass_on if self._listener else None)
            self._earlier, self._own, self._found = result, None, result
            last = self._runner.later_round(result.problems, deadline)
            result = merged(result, last.result)
            if last.result.status in ("passed", "xfailed") and last.is_complete:
                return replace(result, passes_without=True)
        if new or last.is_late:
            return replace(
                result, notes=[*result.notes, "the search for more faults was stopped at its limit"]
            )
        return result

    def found(self) -> CheckResult | None:
        """The failures of all rounds so far: the result if the check is stopped."""
        own = self._runner.found() if self._runner else None
        if own is not None and own is not self._own:
            self._own, self._found = own, merged(self._earlier, own) if self._earlier else own
        return self._found

    def _pass_on(self, heartbeat: Heartbeat) -> None:
        if self._listener is not None:
            self._listener(replace(heartbeat, found=self.found()))


def merged(earlier: CheckResult, later: CheckResult) -> CheckResult:
    """One result for two rounds. A sweep that its exclusions have made too weak adds no finding."""
    seen = {_key(problem) for problem in earlier.problems if problem.kind in ("overwritten", "gradient")}
    new = [each for each in later.problems if each.kind != "weak" and _key(each) not in seen]
    new = [x for x in new if x.cause != "rounding" or x.tensor not in badly_rounded(earlier.problems)]
    rows = {tensor.name: tensor for tensor in earlier.tensors}
    for tensor in later.tensors:
        rows[tensor.name] = _worse(rows[tensor.name], tensor) if tensor.name in rows else tensor
    return replace(
        earlier,
        cases=earlier.cases + later.cases,
        tensors=list(rows.values()),
        problems=[*earlier.problems, *new],
        limits=later.limits or earlier.limits,
        seconds=round(earlier.seconds + later.seconds, 2),
    )


def badly_rounded(problems: Sequence[Problem]) -> set[str | None]:
    """The tensors that have failed in their rounding. Another such failure is taken for the same fault."""
    return {problem.tensor for problem in problems if problem.cause == "rounding"}


def _key(problem: Problem) -> tuple[str, str | None]:
    return problem.kind, problem.tensor


def _worse(a: TensorResult, b: TensorResult) -> TensorResult:
    worse = max(a, b, key=lambda tensor: severity(tensor.tolerance_used))
    return replace(worse, cases=a.cases + b.cases, formula_cases=a.formula_cases + b.formula_cases)
