"""Judges a random kernel by statistics: a few calls raise suspicions, and fresh ones prove or drop them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from kverify._core.findings import Finding
from kverify._engine.randomness.calls import Calls, Tensors
from kverify._engine.randomness.tolerances import (
    first_tolerances,
    judged_elements,
    unsettled_elements,
    widened,
)
from kverify._judge.distributions.features import Array, Feature, Features
from kverify._judge.distributions.messages import wrong_distribution
from kverify._judge.distributions.suspects import SUSPICIOUS, Suspect, screen
from kverify._judge.distributions.two_sample import REFERENCE_CALLS, STAGES, Evidence, evidence
from kverify._oracle.draws import Draws

_FEWEST_REFERENCES, _PILOT = {False: 6, True: 4}, 16
_OF_MASKS = ("size", "disagreement")
_MOST_SUSPECTS = 3
_TWINS, _TWIN_SPARE = 8, 3  # calls on jittered inputs, and the factor on what those change
_BATCH = 16  # calls that are held at once
_FOUND = SUSPICIOUS + 2.5  # standard errors of a deviation that is found 99 times in 100
_CLEAR_SCORE, _CLEAR_ELEMENTS = 2, 256
_PAST_ROUNDING = 1.5  # times its slack, from which a difference is worth a proof
_HARDLY_EVER = 0.01
# When several are proved, the one that says most is reported.
_ORDER = (
    "impossible",
    "far",
    "across",
    "unseen",
    "size",
    "value",
    "tail",
    "frequency",
    "disagreement",
    "lag",
)


class DistributionJudge:
    """Compares `count` calls of the kernel, or else its `first`, with some of the reference.

    With `masks_only`, its values have been judged, and what is left is which elements it keeps.
    """

    def __init__(
        self, calls: Calls, first: Tensors, count: int, possible: Mapping[str, Array], masks_only: bool
    ) -> None:
        self.calls, self._masks_only = calls, masks_only
        self._references = max(_FEWEST_REFERENCES[masks_only], 2 * count)
        others = (calls.reference_call(Draws(calls.new_seed())) for _ in range(self._references - 1))
        theirs = calls.stacked([calls.exact, *others])
        ours = calls.kernel(count) if count else calls.stacked([first])
        self._seen = {name: np.concatenate([x, ours[name]]) for name, x in theirs.items()}
        # For one call, the pilot stands in for further calls of the reference.
        self._has_pilot, self.dtypes = not count, {name: x.dtype for name, x in first.items()}
        pilot = calls.reference(min(self._references, _PILOT)) if count else theirs
        judged = judged_elements(calls, pilot, self.dtypes)
        self.features = Features(pilot, first_tolerances(calls, pilot, self.dtypes), judged, possible)
        self._is_widened = False
        self._steps: dict[Feature, Array] = {}  # how far each moves where rounding crosses a step
        self._values, self.suspects = self._screen()

    def widen(self) -> Mapping[str, Array]:
        """Take the tolerances that allow for all rounding, and return them."""
        if not self._is_widened:
            tolerance = widened(self.calls, self.features.tolerance)
            unsettled, result_of = unsettled_elements(self.calls), self.calls.result_of
            judged = {
                name: x & np.isfinite(tolerance.get(name, 0)) & ~unsettled.get(result_of(name), np.False_)
                for name, x in self.features.judged.items()
            }
            self.features, self._is_widened = replace(self.features, tolerance=tolerance, judged=judged), True
        return self.features.tolerance

    def _screen(self) -> tuple[dict[Feature, Array], list[Suspect]]:
        names = [x for x in self.features.names() if not self._masks_only or x.kind in _OF_MASKS]
        names = [x for x in names if x.kind != "tail" or not self._has_pilot]  # one call has too few there
        values = self.features.of(self._seen, names, self._has_pilot)
        return values, screen(values, self._references)

    def finding(self) -> Finding | None:
        """The difference between the two sides, if one can be proved."""
        if not self._is_widened and any(each.score > 1 for each in self.suspects):
            self.widen()
            self._values, self.suspects = self._screen()
        suspects = [each for each in self.suspects if each.score > 1 and self._exceeds_rounding(each)]
        firsts = {_subject(each): each for each in sorted(suspects, key=_precedence, reverse=True)}
        return self._prove(sorted(firsts.values(), key=_precedence)[:_MOST_SUSPECTS])

    def score(self, result: str) -> float:
        """The share of the way to a suspicion that a result's statistics go."""
        own = (x.score for x in self.suspects if self.calls.result_of(x.feature.tensor) == result)
        return max(own, default=0.0)

    def has_power(self, name: str) -> bool:
        """Whether zeros would fail."""
        size, tolerance = np.abs(self.features.pilot[name]).max(0), self.features.tolerance.get(name, 0)
        return bool((self.features.judged[name] & (size > 4 * tolerance)).any())

    def shows_mask_in(self, gradient: str) -> bool:
        """Whether a gradient's elements show the same draws as an output's, one for one."""
        pairs = (f for f in self._values if f.tensor == gradient and self.calls.is_output(f.other))
        return any(self._values[f][: self._references].mean() < _HARDLY_EVER for f in pairs)

    def detectable(self) -> dict[str, float]:
        """For each result that is random, the shift in its mean rank that these calls would have found."""
        found: dict[str, float] = {}
        self.widen()
        for suspect in self.suspects:
            (name, kind, _), result = suspect.feature, self.calls.result_of(suspect.feature.tensor)
            is_rank = kind == ("size" if name == result and name in self.features.tolerance else "value")
            if is_rank and not suspect.where and suspect.lag is None and self._is_random(name):
                shift = _FOUND * suspect.error + self._screened_slack(suspect)
                found[result] = min(found.get(result, 1.0), shift / float(self.features.judged[name].mean()))
        return found

    def _is_random(self, name: str) -> bool:
        """Whether a fair share of its elements vary by more than rounding. Else a rank says nothing."""
        varies = np.ptp(self.features.pilot[name], axis=0) > 2 * self.features.tolerance.get(name, 0)
        return bool((varies & self.features.judged[name]).mean() > 0.5)

    def _exceeds_rounding(self, suspect: Suspect) -> bool:
        values = suspect.values(self._values[suspect.feature])
        split = self._references // (1 + suspect.across)
        difference = float(values[split:].mean() - values[:split].mean())
        return abs(difference) > _PAST_ROUNDING * self._screened_slack(suspect)

    def _screened_slack(self, suspect: Suspect) -> float:
        feature = suspect.feature
        ours = {name: x[self._references :][:2] for name, x in self._seen.items()}
        values = self.features.of(ours, [feature])
        return float(suspect.slack(values[feature], self._moves(ours, values)[feature]).mean())

    def _moves(self, ours: Mapping[str, Array], values: Mapping[Feature, Array]) -> dict[Feature, Array]:
        """How far each feature may have moved: by rounding, and by a step that rounding crossed."""
        moves = self.features.rounding(ours, values)
        if new := [feature for feature in values if feature not in self._steps]:
            plain, moved = (self.features.of(each, new) for each in self._twins)
            self._steps |= {f: _TWIN_SPARE * np.abs(moved[f] - plain[f]).mean(0) for f in new}
        return {feature: x + self._steps[feature] for feature, x in moves.items()}

    @cached_property
    def _twins(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """Calls of the reference, and the same draws on jittered inputs. Small moves count as none."""
        calls = self.calls
        seeds = [calls.new_seed() for _ in range(_TWINS)]
        plain = calls.stacked(calls.reference_call(Draws(seed)) for seed in seeds)
        # A result with no tolerance is rounded stochastically, which an earlier 16-bit rounding would defeat.
        in_fp32 = any(name in calls.names and not x.any() for name, x in self.features.tolerance.items())
        moved = calls.stacked(calls.reference_call(Draws(seed), calls.jittered(in_fp32)) for seed in seeds)
        for name, tolerance in self.features.tolerance.items():
            moved[name] = np.where(np.abs(moved[name] - plain[name]) <= tolerance, plain[name], moved[name])
        return plain, moved

    def _prove(self, suspects: Sequence[Suspect]) -> Finding | None:
        """Test the suspects on fresh calls, in stages, while any still stands out."""
        ours: dict[Suspect, list[float]] = {each: [] for each in suspects}
        theirs: dict[Suspect, list[float]] = {each: [] for each in suspects}
        for wanted, least_z in STAGES:
            while lacking := [each for each in suspects if len(ours[each]) < wanted]:
                count = min(_BATCH, max((wanted - len(ours[x])) * (1 + x.across) for x in lacking))
                kernel, reference = self.calls.kernel(count), self.calls.reference(REFERENCE_CALLS * count)
                for found, calls in ((ours, kernel), (theirs, reference)):
                    for suspect, values in self._statistics(calls, lacking, found is ours).items():
                        found[suspect] += list(values)
            tests = {each: evidence(np.array(ours[each]), np.array(theirs[each])) for each in suspects}
            if proved := [each for each in suspects if tests[each].is_proof]:
                return self._finding(proved[0], tests[proved[0]], kernel, reference)
            suspects = [each for each in suspects if tests[each].z >= least_z]
        return None

    def _statistics(
        self, calls: Mapping[str, Array], suspects: Collection[Suspect], is_rounded: bool
    ) -> dict[Suspect, Array]:
        """Each suspect's values, with the suspected side up. The kernel's are the least that they may be."""
        values = self.features.of(calls, {each.feature for each in suspects})
        found = {each: each.sign * each.values(values[each.feature]) for each in suspects}
        if is_rounded:
            moves = self._moves(calls, values)
            return {x: found[x] - x.slack(values[x.feature], moves[x.feature]) for x in suspects}
        return found

    def _finding(
        self, suspect: Suspect, proof: Evidence, ours: Mapping[str, Array], theirs: Mapping[str, Array]
    ) -> Finding:
        name = suspect.feature.tensor
        result = self.calls.result_of(name)
        if suspect.lag and not suspect.across:  # these calls tell the shortest period better
            both = {key: np.concatenate([theirs[key], ours[key]]) for key in ours}
            again = screen(self.features.of(both, [suspect.feature]), len(theirs[name]))
            lags = [each.lag for each in again if each.lag and not each.across and each.sign == suspect.sign]
            suspect = replace(suspect, lag=min([suspect.lag, *lags]))
        is_frozen = (ours[name] == ours[name][0]).all() and (theirs[name] != theirs[name][0]).any()
        if is_frozen and suspect.lag is None and not suspect.where and len(np.unique(ours[name])) > 1:
            suspect = replace(suspect, lag=0, across=True)
        finding = wrong_distribution(suspect, result, proof, ours, theirs, self.features.possible)
        is_clear = suspect.score > _CLEAR_SCORE and ours[name][0].size >= _CLEAR_ELEMENTS
        return replace(finding, is_marginal=not (is_clear and proof.calls <= STAGES[1][0]))


def _subject(suspect: Suspect) -> tuple[str, str]:
    """Equal for suspects that are most likely one difference."""
    kind = suspect.feature.kind if suspect.lag is None else "across" if suspect.across else "lag"
    return suspect.feature.tensor, kind


def _precedence(suspect: Suspect) -> tuple[float, ...]:
    """A sort key, low for a clear suspect that says much. Shared draws make all other statistics erratic."""
    kind = _subject(suspect)[1]
    place = _ORDER.index(kind) if kind in _ORDER else len(_ORDER)
    return suspect.score < _CLEAR_SCORE, place, bool(suspect.where), -suspect.score
