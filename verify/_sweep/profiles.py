"""How hard a sweep tries, and how large its cases may be."""

from dataclasses import dataclass, field
from functools import cached_property

_MOST_ADDED = 2**24  # elements that scaling may add to one argument, however large it is to begin with
_LARGEST, _WORK = 4, 64  # times the elements of an argument


@dataclass
class Cost:
    """What a reference, or the code that builds its arguments, computes for one case, in elements."""

    work: int = 0  # of all results
    largest: int = 0  # of one


class OverBudget(BaseException):
    """The case needs more work than it may take. No `except Exception` in a user's code can swallow this."""


@dataclass(frozen=True)
class Budget:
    """How large a case may be, where its dims leave a choice.

    Fixed dims and weights must not use it up. So each limit is also at least `times` what the smallest
    possible case takes, whose cost is `floor`.
    """

    elements: int  # of each argument
    times: int = 4
    floor: Cost = field(default_factory=Cost)

    def for_argument(self, smallest: int) -> int:
        """The elements that an argument may have, if it has `smallest` in the smallest possible case."""
        return self._limit(1, smallest)

    @cached_property
    def limits(self) -> Cost:
        return Cost(self._limit(_WORK, self.floor.work), self._limit(_LARGEST, self.floor.largest))

    def charge(self, work: int, size: int) -> None:
        """Raise `OverBudget` unless an op whose result has `size` elements may follow so much `work`."""
        if work > self.limits.work or size > self.limits.largest:
            raise OverBudget

    def _limit(self, factor: int, smallest: int) -> int:
        return max(factor * self.elements, min(self.times * smallest, smallest + factor * _MOST_ADDED))


@dataclass(frozen=True)
class Gauge(Budget):
    """A budget without a limit, which measures the smallest possible case into its `floor`."""

    elements: int = 0

    def charge(self, work: int, size: int) -> None:
        self.floor.work, self.floor.largest = max(self.floor.work, work + size), max(self.floor.largest, size)


@dataclass(frozen=True)
class Profile:
    """How many cases a sweep has, and of which kinds."""

    pairs: bool  # cover every pair of levels, and not only every level
    drawn: int  # cases that Hypothesis draws
    variants: int  # passing cases that are run again in each other gradient mode
    minimum: int  # a check that compared fewer cases is too weak
    usual: Budget
    large: Budget  # for the cases whose point is a large dim
    extremes: bool = False  # lengths past 2^15, NaN, empty tensors, offsets past 2^31 and named examples


CAP = Budget(2**21, times=1024)  # for the few cases whose sizes the kernel itself asks for
PROFILES = {
    "quick": Profile(False, drawn=4, variants=1, minimum=5, usual=Budget(2**14), large=Budget(2**14)),
    "default": Profile(True, drawn=24, variants=3, minimum=15, usual=Budget(2**14), large=Budget(2**16)),
    "full": Profile(
        True, drawn=300, variants=10, minimum=50, usual=Budget(2**16), large=Budget(2**18), extremes=True
    ),
}
