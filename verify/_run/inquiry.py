"""Runs a failing case again and again, off the record, to learn what makes it fail."""

from collections.abc import Callable
from dataclasses import replace

from kverify._describe.pair import Pair
from kverify._describe.shapes import NoSuchShape
from kverify._isolate.accidents import replay_command
from kverify._judge.symptoms import Symptoms
from kverify._report.results import Problem
from kverify._run import explain
from kverify._run.diagnosis import Diagnosis, diagnose, roomier, symptoms_in
from kverify._run.history import has_history, with_history
from kverify._run.known import excuse
from kverify._run.ledger import Ledger, Sighting
from kverify._run.remedies import ENLARGED, looser_remedies, plainer_remedies, reseeded, size_remedies
from kverify._run.trial import Verdict, run_trial
from kverify._sweep.case import Case, Outcome, encode
from kverify._sweep.inputs import argument_elements, build_inputs
from kverify._sweep.placing import Inputs
from kverify._sweep.profiles import Budget, OverBudget
from kverify._sweep.shrinking import shrink
from kverify._sweep.space import Space
from kverify.errors import KverifyError

_ALLOWED = 2**25  # elements, in the large cases that shrink one failure, and again in those that explain it


class _Allowance:
    """Keeps a failure that only a large case shows from taking minutes to report. Small cases are free."""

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


class Inquiry:
    """`device` is the one that the user asked for, if any. `announce` is called before each case."""

    def __init__(
        self, space: Space, ledger: Ledger, device: str | None, announce: Callable[[Case], None]
    ) -> None:
        self.space, self.ledger, self.device, self.announce = space, ledger, device, announce

    def quietly(
        self, case: Case, pair: Pair | None = None, budget: Budget | None = None
    ) -> tuple[Inputs, Verdict] | None:
        """None if the case cannot be carried out."""
        self.announce(case)
        ledger = self.ledger
        try:
            inputs = build_inputs(self.space.description, case, budget)
            return inputs, run_trial(
                pair or ledger.pair, inputs, ledger.device, budget, not_fused=ledger.tally.judged
            )
        except (KverifyError, NoSuchShape, OverBudget, RuntimeError):
            return None

    def smallest(self, first: Sighting) -> Sighting:
        smallest, allowance = first, _Allowance(self.space)

        def fails(case: Case) -> bool:
            nonlocal smallest
            again = self._recurrence(first, case) if allowance.take(case) else None
            smallest = again or smallest
            return again is not None

        shrink(self.space, first.inputs.case, fails)
        return with_history(smallest, self.ledger.tally, lambda case: self._recurrence(first, case))

    def _recurrence(self, first: Sighting, case: Case, budget: Budget | None = None) -> Sighting | None:
        """The same finding, in another case."""
        if (tried := self.quietly(case, None, budget)) is None:
            return None
        inputs, verdict = tried
        for finding in verdict.findings:
            is_same = finding.key == first.finding.key
            if is_same and excuse(finding, self.ledger.known.applicable(inputs)) == first.known:
                return Sighting(finding, inputs, verdict, first.known)
        return None

    def problem(self, sighting: Sighting, label: str, first: Sighting | None = None) -> Problem:
        """`first` is the sighting that this one was shrunk from."""
        finding, case = sighting.finding, sighting.inputs.case
        allowance = _Allowance(self.space)

        def passes(other: Case = case, pair: Pair | None = None) -> bool | None:
            is_futile = has_history(finding) or not allowance.take(other)
            return None if is_futile else self._passes(sighting, other, pair)

        remedies = [
            *looser_remedies(self.ledger.pair, sighting.verdict, finding, lambda pair: passes(pair=pair)),
            *plainer_remedies(self.space, case, passes),
        ]
        # Where another change is enough, a round size that also passes is mostly an accident of strides.
        if not remedies and not case.example and not has_history(finding):
            remedies = size_remedies(
                self.space, case, lambda other: self._passes(sighting, other, None, ENLARGED)
            )
        return explain.problem(
            self.ledger.title,
            finding,
            sighting.inputs,
            sighting.verdict,
            label=label,
            remedies=remedies,
            replay=self._replay(case),
            diagnosis=self._diagnosis(first, sighting, allowance),
        )

    def unshrunk(self, sighting: Sighting) -> Problem:
        """The problem as it was first seen. This runs no case."""
        replay = self._replay(sighting.inputs.case)
        return explain.problem(
            self.ledger.title,
            sighting.finding,
            sighting.inputs,
            sighting.verdict,
            replay=replay,
            diagnosis=Diagnosis(),
        )

    def _replay(self, case: Case) -> tuple[str, str]:
        text = encode(case)
        return text, replay_command(self.ledger.blank.name, text, self.device)

    def _passes(
        self, sighting: Sighting, case: Case, pair: Pair | None, budget: Budget | None = None
    ) -> bool | None:
        """None where the finding is gone but that proves nothing, as when another has taken its place."""
        finding = sighting.finding
        if (tried := self.quietly(case, pair, budget)) is None:
            return None
        inputs, verdict = tried
        if any(other.key == finding.key for other in verdict.findings):
            return False
        applicable = self.ledger.known.applicable(inputs)
        others = [f for f in verdict.findings if f.ends_sweep and excuse(f, applicable) is None]
        if verdict.outcome is not Outcome.COMPARED or (others and finding.ends_sweep):
            return None
        if finding.tensor in sighting.verdict.tensors:
            judged = verdict.tensors.get(str(finding.tensor))
            return True if judged and judged.has_power else None
        return True

    def _diagnosis(self, first: Sighting | None, smallest: Sighting, allowance: _Allowance) -> Diagnosis:
        """A pattern needs room to show, so the smallest case is asked last."""
        if first is None or symptoms_in(smallest.verdict, smallest.finding) is None:
            return self._diagnosis_of(smallest, allowance)
        roomy = self._recurrence(first, roomier(self.space, smallest.inputs.case), ENLARGED)
        sightings = {encode(each.inputs.case): each for each in (roomy, first, smallest) if each}
        found = []
        for sighting in sightings.values():
            found.append(self._diagnosis_of(sighting, allowance))
            if found[-1].patterns:
                break
        # A map of the smallest case would show little, even if its pattern is the only one.
        return (
            found[-1]
            if found[-1].patterns and sighting is not smallest
            else replace(found[-1], heat_map=found[0].heat_map)
        )

    def _diagnosis_of(self, sighting: Sighting, allowance: _Allowance) -> Diagnosis:
        def again() -> Symptoms | None:
            other = reseeded(sighting.inputs.case)
            _, verdict = (allowance.take(other) and self.quietly(other)) or (None, None)
            return symptoms_in(verdict, sighting.finding)

        case = explain.describe_case(sighting.inputs, sighting.verdict.upstream)
        return diagnose(symptoms_in(sighting.verdict, sighting.finding), case, again)
