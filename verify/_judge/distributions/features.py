"""Turns a call's results into numbers from -1 to 1, one for each element, that can be pooled over a tensor.

Each element has a distribution of its own, so it is ranked among the same element in a few calls of the
reference, the pilot. Values that are within rounding of each other count as equal.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Calls = Mapping[str, Array]  # by tensor, with the call as the first axis

Kind = Literal[
    "value",  # its rank
    "size",  # the rank of its magnitude, which tells kept from dropped
    "spread",  # the square of its rank
    "tail",  # whether it is far from its mean, by the spread of the whole tensor
    "frequency",  # the share of the pilot that equals it
    "unseen",  # whether none does
    "far",  # whether it is not finite, or far outside the pilot's range
    "impossible",  # whether the reference cannot give this integer
    "label",  # a sign that depends on the integer, for finding equal draws
    "disagreement",  # between its size and that of the same element in `other`
]
_EQUAL_WITHIN = 2  # tolerances
_FAR = 8  # times the pilot's range, or its largest magnitude
_TAIL = 3.5  # standard deviations. Ranks among a few calls cannot see so far
_MOST_PAIRS = 6


class Feature(NamedTuple):
    """One kind of number, for each element of one tensor."""

    tensor: str
    kind: Kind
    other: str = ""


@dataclass(frozen=True)
class Features:
    """Computes features against `pilot`. An element that is not `judged` has zeros."""

    pilot: Calls
    tolerance: Mapping[str, Array]  # of each element of a float tensor
    judged: Mapping[str, Array]
    possible: Calls = field(default_factory=dict)  # every value that some integer tensors can have

    def names(self) -> Iterator[Feature]:
        for name in self.pilot:
            kinds: tuple[Kind, ...] = ("value", "frequency", "far", "label")
            if name in self.tolerance:
                kinds = ("size", "value", "spread", "tail", "unseen", "far")
            if name in self.possible:
                kinds = ("impossible", *kinds)
            yield from (Feature(name, kind) for kind in kinds)
        alike = (x for x in combinations(self.pilot, 2) if len({self.pilot[n].shape for n in x}) == 1)
        yield from (Feature(second, "disagreement", first) for first, second in islice(alike, _MOST_PAIRS))

    def of(self, calls: Calls, wanted: Collection[Feature], has_pilot: bool = False) -> dict[Feature, Array]:
        """The features of these calls. If they start with the pilot's own, each leaves one of those out."""
        batch = _Batch(self, calls, has_pilot)
        return {feature: batch.feature(feature) for feature in wanted}

    def rounding(self, calls: Calls, features: Mapping[Feature, Array]) -> dict[Feature, Array]:
        """How far each of these calls' `features` would move if each value moved by its tolerance."""
        sizes = {Feature(x, "size") for f in features if f.other for x in (f.tensor, f.other)}
        own = {f: x for f, x in features.items() if not f.other} | self.of(calls, sizes)
        moves = {feature: np.zeros_like(x) for feature, x in own.items()}
        for sign in (-1, 1):
            moved = {name: x + sign * self.tolerance.get(name, 0) for name, x in calls.items()}
            for feature, x in self.of(moved, own).items():
                np.maximum(moves[feature], np.abs(x - own[feature]), out=moves[feature])
        return {
            f: moves[Feature(f.tensor, "size")] + moves[Feature(f.other, "size")] if f.other else moves[f]
            for f in features
        }


class _Batch:
    """The features of some calls, which share their comparisons with the pilot."""

    def __init__(self, features: Features, calls: Calls, has_pilot: bool) -> None:
        self._features, self._calls, self._has_pilot = features, calls, has_pilot
        self._ranks: dict[tuple[str, bool], tuple[Array, Array]] = {}

    def feature(self, feature: Feature) -> Array:
        name, judged = feature.tensor, self._features.judged[feature.tensor]
        match feature.kind:
            case "value" | "size":
                found = self._ranked(name, feature.kind == "size")[0]
            case "spread":
                found = np.square(self._ranked(name, False)[0])
            case "tail":
                found = self._is_in_tail(name)
            case "frequency":
                found = self._ranked(name, False)[1]
            case "unseen":
                found = self._ranked(name, False)[1] == 0
            case "far":
                found = self._is_far(name)
            case "impossible":
                found = np.stack([(x != self._features.possible[name]).all(0) for x in self._calls[name]])
            case "label":
                found = (_sign_of(self._calls[name]) - _sign_of(self._features.pilot[name]).mean(0)) / 2
            case "disagreement":
                found = np.abs(self._ranked(name, True)[0] - self._ranked(feature.other, True)[0]) / 2
                judged = judged & self._is_clear(name) & self._is_clear(feature.other)
        return np.asarray(found * judged, np.float32)

    def _ranked(self, name: str, by_size: bool) -> tuple[Array, Array]:
        """The share of the pilot below each value minus the share above it, and the share that equals it."""
        if (name, by_size) not in self._ranks:
            values, pilot = self._calls[name], self._features.pilot[name]
            values, pilot = (np.abs(values), np.abs(pilot)) if by_size else (values, pilot)
            gap = _EQUAL_WITHIN * self._features.tolerance.get(name, 0)
            below, above = np.zeros((2, *values.shape), np.int8)
            for place, each in enumerate(pilot):
                is_below, is_above = values > each + gap, values < each - gap
                if self._has_pilot:
                    is_below[place :: len(pilot)] = is_above[place :: len(pilot)] = False
                below += is_below.view(np.int8)
                above += is_above.view(np.int8)
            count = np.float32(len(pilot) - self._has_pilot)
            self._ranks[name, by_size] = (below - above) / count, (count - (below + above)) / count
        return self._ranks[name, by_size]

    def _is_in_tail(self, name: str) -> Array:
        pilot, judged = self._features.pilot[name], self._features.judged[name]
        variance = pilot.var(0, ddof=1)[judged].sum() / max(judged.sum(), 1)
        return np.abs(self._calls[name] - pilot.mean(0)) > _TAIL * np.sqrt(variance)  # type: ignore[no-any-return]

    def _is_far(self, name: str) -> Array:
        pilot, tolerance = self._features.pilot[name], self._features.tolerance.get(name, 1)
        low, high, values = pilot.min(0), pilot.max(0), self._calls[name]
        # A rare draw may make an element as large as any other.
        largest = np.abs(pilot).max(initial=0, where=np.isfinite(pilot))
        reach = _FAR * (largest + tolerance)
        return ~((values >= low - reach) & (values <= high + reach))  # type: ignore[no-any-return]

    def _is_clear(self, name: str) -> Array:
        """The elements whose value can be told from zero."""
        least = 2 * _EQUAL_WITHIN * self._features.tolerance.get(name, 0)
        return self._features.judged[name] & (np.abs(self._features.pilot[name]).max(0) > least)  # type: ignore[no-any-return]


def _sign_of(integers: Array) -> Array:
    mixed = integers.astype(np.int64).astype(np.uint32) * np.uint32(0x9E37_79B1)
    return (mixed >> 31).astype(np.float32) * 2 - 1
