"""Reruns a failing case to shrink it, to find the pattern of its errors and to learn what makes it pass.

None of these runs counts toward the check's result.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kverify._core.results import Problem, replay_command
from kverify._describe.pair import Pair
from kverify._describe.shapes import NoSuchShape
from kverify._engine import messages
from kverify._engine.exclusions import Narrowing, narrowing_for, plain_values, whole_tensor
from kverify._engine.hints import (
    ENLARGED,
    blamed,
    precision_hints,
    reseeded,
    simplification_hints,
    size_hints,
)
from kverify._engine.known_faults import Failure, match_known_fault
from kverify._engine.messages import Diagnosis, analysis_in, diagnose
from kverify._engine.prepared_case import CaseVerdict, run_case
from kverify._engine.result_builder import ResultBuilder
from kverify._engine.rounds import badly_rounded
from kverify._inputs.build import argument_elements, build_inputs
from kverify._inputs.case import Case, Outcome, encode
from kverify._inputs.tensors import Inputs
from kverify._sweep.shrinking import shrink
from kverify._sweep.space import Space, resized
from kverify._torch.budget import Budget, OverBudget
from kverify.errors import KverifyError

_ALLOWED = 2**25  # elements, in the large cases that shrink one failure, and again in those that explain it
_SPARE_SIZES = (45, 21, 7, 5)  # in a roomier case, for the dims that the failure does not need
_GROWTH = 76  # for the others. A case is mostly smallest at one past a tile, and this leaves 13 past one.
_STATISTICAL_ATTEMPTS = 16  # to shrink a failure that takes dozens of calls to prove
_CALLS = 4  # of the kernel in a case, at a generous guess: the real one, and those without roundings
_DRIFTS = "a case that passed at first now fails, so the result depends on the calls before it, or on chance"


class Deadline:
    """A time of `time.perf_counter` after which no case starts."""

    def __init__(self) -> None:
        self.time = math.inf
        self.was_met = False  # whether it has kept anything from running

    def has_passed(self) -> bool:
        self.was_met = self.was_met or time.perf_counter() > self.time
        return self.was_met


class _Allowance:
    """The elements left for large reruns, which could otherwise take minutes. Small cases are free."""

    def __init__(self, space: Space) -> None:
        self.space, self.left = space, _ALLOWED

    def take(self, case: Case) -> bool:
        try:
            elements = sum(argument_elements(self.space.description, case).values())
        except NoSuchShape:
            return False
        if elements <= 2 * ENLARGED.elements:
            return True
        if elements > self.left:
            return False
        self.left -= elements
        return True


class _Changes:
    """Tries changes to one failing case within an allowance, and records what came of them."""

    def __init__(self, space: Space, case: Case, is_gone: Callable[..., bool | None]) -> None:
        self.case, self.allowance, self._is_gone = case, _Allowance(space), is_gone
        self.still_failed = False  # whether the failure showed in some other case
        self.left_any_out = False  # whether the allowance refused one

    def passes(self, other: Case, pair: Pair | None = None) -> bool | None:
        if not self.allowance.take(other):
            self.left_any_out = True
            return None
        return self._noted(other, self._is_gone(other, pair))

    def passes_under(self, pair: Pair) -> bool | None:
        return self.passes(self.case, pair)

    def passes_enlarged(self, other: Case) -> bool | None:
        return self._noted(other, self._is_gone(other, budget=ENLARGED))

    def _noted(self, other: Case, passed: bool | None) -> bool | None:
        self.still_failed |= passed is False and other != self.case
        return passed


class FailureTriage:
    """Shrinks and explains the failures of one check.

    `device` is the one that the user asked for, if any. `announce` is called before each case.
    """

    def __init__(
        self,
        space: Space,
        builder: ResultBuilder,
        device: str | None,
        announce: Callable[[Case], None],
        deadline: Deadline,
    ) -> None:
        self.space, self.builder, self.device, self.announce = space, builder, device, announce
        self.deadline = deadline
        self._passed: dict[tuple[object, ...], bool | None] = {}  # by failure, other case and precision

    def rerun(
        self, case: Case, pair: Pair | None = None, budget: Budget | None = None
    ) -> tuple[Inputs, CaseVerdict] | None:
        """Run a case without counting it or testing for `fused`. None if it cannot be carried out."""
        if self.deadline.has_passed():
            return None
        self.announce(case)
        pair, not_fused = pair or self.builder.pair, self.builder.tally.verdicts
        try:
            inputs = build_inputs(self.space.description, case, budget)
            return inputs, run_case(pair, inputs, self.builder.device, budget, not_fused)
        except (KverifyError, NoSuchShape, OverBudget, RuntimeError):
            return None

    def shrink(self, first: Failure) -> Failure:
        """The same failure in the smallest case that shows it."""
        smallest, allowance = first, _Allowance(self.space)
        attempts = iter(range(_STATISTICAL_ATTEMPTS)) if first.finding.is_statistical else itertools.count()

        def fails(case: Case) -> bool:
            nonlocal smallest
            may_run = next(attempts, None) is not None and allowance.take(case)
            again = self._recurrence(first, case) if may_run else None
            if again is None or again.finding.is_marginal:
                return False
            smallest = again
            return True

        if first.finding.is_marginal:  # a smaller case would show it by luck
            return first
        shrink(self.space, first.inputs.case, fails)
        return self._with_earlier_calls(smallest) or smallest

    def problem(self, failure: Failure, label: str, first: Failure | None = None) -> Problem:
        """The failure's message, with hints and patterns. `first` is the failure that it was shrunk from."""
        changes = self._changes(failure)
        hints, diagnosis = self._hints(failure, changes), self._diagnosis(first, failure, changes.allowance)
        if not self.deadline.has_passed():
            failure = blamed(failure)
        replay = self._replay(failure.inputs.case)
        return messages.problem(
            self.builder.title, self.builder.remarked(failure), label, hints, replay, diagnosis
        )

    def _changes(self, failure: Failure) -> _Changes:
        return _Changes(self.space, failure.inputs.case, partial(self._passes, failure))

    def _hints(self, failure: Failure, changes: _Changes) -> list[str] | None:
        """The changes under which a failure passes. None if too few were tried to say that there is none."""
        finding, case = failure.finding, failure.inputs.case
        if finding.is_stateful or finding.is_statistical:  # a weaker case would pass by luck
            return None
        hints = list(precision_hints(self.builder.pair, failure, changes.passes_under))
        hints += simplification_hints(self.space, case, changes.passes)
        # Where another change is enough, a round size that also passes is mostly due to strides.
        if not (hints or case.example or failure.is_near_miss):
            hints = size_hints(self.space, case, changes.passes_enlarged)
        is_thorough = changes.still_failed and not (changes.left_any_out or self.deadline.was_met)
        could_be_mended = finding.kind not in ("overwritten", "gradient")
        return hints if hints or (is_thorough and could_be_mended) else None

    def narrowing(self, failure: Failure, earlier: Sequence[Problem]) -> Narrowing | None:
        """The change to the check that avoids a shrunk failure, if there is one.

        `earlier` are the failures of the rounds before. Rounding that fails again needs a wider change.
        """
        if failure.finding.is_marginal:
            return None
        if failure.finding.cause == "rounding" and failure.finding.tensor in badly_rounded(earlier):
            return plain_values(self.space, failure) or whole_tensor(self.space.description, failure)
        changes = self._changes(failure)

        def gives_way(to: Callable[[CaseVerdict], bool], other: Case) -> bool | None:
            """Whether the failure is gone, even if a verdict that `to` accepts has taken its place."""
            if (passed := changes.passes(other)) is not None or not changes.allowance.take(other):
                return passed
            tried = self.rerun(other)
            return True if tried and to(tried[1]) else None

        def is_unrelated(verdict: CaseVerdict) -> bool:
            """A rounding failure has a right formula, so it is no other fault in a new form."""
            causes = {finding.cause for finding in verdict.findings}
            return causes == {"rounding"} and failure.finding.kind != "values"

        def is_other(verdict: CaseVerdict) -> bool:
            return bool(verdict.findings) or verdict.outcome is Outcome.REFUSED

        narrowings = (
            narrowing_for(self.space, failure, partial(gives_way, to), changes.passes_under)
            for to in (is_unrelated, is_other)
        )
        return next(filter(None, narrowings), None) or whole_tensor(self.space.description, failure)

    def unshrunk(self, failure: Failure) -> Problem:
        """The failure's message as it was first seen. This runs no case."""
        replay = self._replay(failure.inputs.case)
        failure = self.builder.remarked(failure)
        return messages.problem(self.builder.title, failure, replay=replay, diagnosis=Diagnosis())

    def _replay(self, case: Case) -> tuple[str, str]:
        return encode(case), replay_command(self.builder.blank.name, encode(case), self.device)

    def _recurrence(self, failure: Failure, case: Case, budget: Budget | None = None) -> Failure | None:
        """The same failure in another case, if it shows there."""
        if (tried := self.rerun(case, None, budget)) is None:
            return None
        inputs, verdict = tried
        for finding in verdict.findings:
            is_same = finding.key == failure.finding.key
            if is_same and match_known_fault(finding, self.builder.known.applicable(inputs)) == failure.known:
                return Failure(finding, inputs, verdict, failure.known)
        return None

    def _passes(
        self, failure: Failure, case: Case, pair: Pair | None = None, budget: Budget | None = None
    ) -> bool | None:
        """Whether the failure is gone. None if that proves nothing, as when another has taken its place."""
        if budget is not None:
            return self._is_gone(failure, case, pair, budget)
        given = pair and pair.settings
        precision = given and (given.tf32, given.fast_accum, *given.precision.items())  # all that may differ
        if (key := (failure.known or failure.finding.key, encode(case), precision)) not in self._passed:
            self._passed[key] = self._is_gone(failure, case, pair, None)
        return self._passed[key]

    def _is_gone(self, failure: Failure, case: Case, pair: Pair | None, budget: Budget | None) -> bool | None:
        finding = failure.finding
        if (tried := self.rerun(case, pair, budget)) is None:
            return None
        inputs, verdict = tried
        if any(other.key == finding.key for other in verdict.findings):
            return False
        applicable = self.builder.known.applicable(inputs)
        others = [f for f in verdict.findings if f.ends_sweep and match_known_fault(f, applicable) is None]
        if verdict.outcome is not Outcome.COMPARED or (others and finding.ends_sweep):
            return None
        if finding.tensor in failure.verdict.tensors:
            tensor_verdict = verdict.tensors.get(str(finding.tensor))
            return True if tensor_verdict and tensor_verdict.has_power else None
        return True

    def _with_earlier_calls(self, failure: Failure) -> Failure | None:
        """If a wrong value comes from state kept between calls, the failure in a case that makes those calls.

        A sweep may meet such a fault through its earlier cases, and the case then passes in a new process.
        """
        finding, case, name = failure.finding, failure.inputs.case, failure.finding.tensor or ""
        cases, verdicts = self.builder.tally.cases.get(name, []), self.builder.tally.verdicts.get(name, [])
        passed = next((cases[i] for i, v in enumerate(verdicts) if v.has_power and not v.finding), None)
        is_explained = finding.is_stateful or finding.is_statistical
        if finding.kind != "values" or is_explained or case.example or passed is None:
            return None
        if self._recurrence(failure, passed):
            calls = sum(_CALLS + each.earlier_calls + each.interleaved for each in cases)
            if name.startswith("grad."):
                calls *= 2  # a case runs its backward pass twice
            if late := self._recurrence(failure, replace(case, earlier_calls=calls)):
                marked = late.finding if late.finding.is_stateful else late.finding.stateful(_DRIFTS)
                return replace(late, finding=marked)

        def stale(each: Case) -> Failure | None:
            seen = self._recurrence(failure, replace(reseeded(each), earlier_calls=1))
            return seen if seen and seen.finding.is_stateful else None

        # A result that saturates is the same for other values too, but not in a case that passed.
        return stale(case) if stale(passed) else None

    def _diagnosis(self, first: Failure | None, smallest: Failure, allowance: _Allowance) -> Diagnosis:
        """The first of three cases to show a pattern. That needs room, so the smallest case comes last."""
        if first is None or analysis_in(smallest.verdict, smallest.finding) is None:
            return self._confirmed(smallest, allowance)
        roomy = self._recurrence(first, _roomier(self.space, smallest.inputs.case), ENLARGED)
        found = []
        for failure in {encode(each.inputs.case): each for each in (roomy, first, smallest) if each}.values():
            found.append(self._confirmed(failure, allowance))
            if found[-1].patterns:
                break
        if found[-1].patterns and failure is not smallest:
            return found[-1]
        # A map of the smallest case would show little, even if its pattern is the only one.
        return replace(found[-1], heat_map=found[0].heat_map)

    def _confirmed(self, failure: Failure, allowance: _Allowance) -> Diagnosis:
        """A failure's diagnosis without the patterns that may be chance, as other values do not show them."""
        found, other = diagnose(failure), reseeded(failure.inputs.case)
        tried = self.rerun(other) if found.patterns and allowance.take(other) else None
        if tried and (repeat := analysis_in(tried[1], failure.finding)):
            kept = [each for each in found.patterns if any(map(each.recurs_in, repeat.patterns))]
        else:  # a rare failure need not recur
            kept = [each for each in found.patterns if not each.is_case_specific]
        return replace(found, patterns=kept)


def _roomier(space: Space, case: Case) -> Case:
    """The same case with sizes that tell the axes apart, and a last tile that is more than one index."""
    if case.example:
        return case
    spare = iter(_SPARE_SIZES)
    dims = [dim for dim in space.domains if dim not in space.lengths]
    for dim in sorted(dims, key=lambda dim: dim not in space.innermost):
        size = case.size(dim)
        wanted = size + _GROWTH if size > 3 else next(spare, 3)
        case = resized(case, dim, max(size, space.domains[dim].nearest(wanted)))
    return case
