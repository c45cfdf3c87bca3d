"""Finds the sizes from which a kernel breaks, and the code that only large sizes reach.

Each free dim, and then all together, climbs a ladder of sizes in dry calls, which take no memory. Where a
step shows something new, a bisection finds the size at which that starts.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kverify._core.locations import Line
from kverify._core.names import LEADING
from kverify._describe.shapes import NoSuchShape
from kverify._execute.dry import DryResult
from kverify._inputs.build import argument_elements
from kverify._inputs.case import Case, encode
from kverify._sweep.space import Space, resized
from kverify._sweep.variants import extreme_sizes
from kverify._triton import Breakage

_TOP = 2**33  # elements of an argument, and the size of a dim, at which a ladder ends
_TOP_IN_A_LIST = 2**31 + 1  # a wrapper often lists each chunk in Python, which takes long past this
_RUNG = 4  # powers of two
_REFINEMENTS = 4  # halvings of the last power of two: a size is then known to 6%
_SPARE_CALLS = 40  # for bisections, besides one for every fourth case of the sweep
_LONGER = 8  # times the steps of the smallest call: what a call may take besides `_SPARE_STEPS`
_SPARE_STEPS = 200


DryCall = Callable[[Case, float], DryResult]  # from a case and the most steps that it may take


class Novelty(NamedTuple):
    """A line that runs, or whose access stops short of its tensor's end, as behind a capped block or grid."""

    is_short: bool
    line: Line


@dataclass
class Limits:
    """What the search found. Each case is a dry one."""

    first: list[tuple[Breakage, Case]] = field(default_factory=list)  # each limit, where it starts
    reached: list[tuple[Breakage, Case]] = field(default_factory=list)  # by an example or by bounded dims
    new_code: list[tuple[Novelty, Case]] = field(default_factory=list)  # where only large sizes lead
    unknown: list[tuple[str, Case]] = field(default_factory=list)  # why a call could not be made


class Ladders:
    """The dry cases that lead from the smallest of those `compared` to huge ones, within `space`."""

    def __init__(self, space: Space, compared: Sequence[Case]) -> None:
        self.space, self._compared = space, compared
        smallest = min(
            compared, key=lambda case: (not case.leading, extreme_sizes(case), self.elements(case))
        )
        self.base = replace(space.plain(smallest), layouts={}, values={}, dry=True)
        free = [dim for dim in space.growing if self.base.has_dim(dim)]
        self.directions = list(dict.fromkeys([*((dim,) for dim in free), tuple(free)])) if free else []

    def at(self, dims: Sequence[str], size: int) -> Case:
        case = self.base
        for dim in dims:
            case = resized(case, dim, max(self.space.domains[dim].nearest(size), self.base.size(dim)))
        return case

    def sizes(self, dims: Sequence[str]) -> Iterator[int]:
        """The rungs for these dims. The first is the largest size at which a case was compared."""
        size = max(min(case.size(dim) for dim in dims) for case in self._compared)
        rung = max(_RUNG // len(dims), 1)
        yield size
        for power in itertools.count(size.bit_length() + rung - 1, rung):
            last, size = self.at(dims, size), 2**power + 1
            if set(dims) & set(self.space.description.varying):
                size = min(size, _TOP_IN_A_LIST)
            if self.at(dims, size) == last or self.elements(last) >= _TOP or power > _TOP.bit_length() + rung:
                return
            yield size

    def elements(self, case: Case) -> int:
        """Those of the largest argument, or the largest size if that is more."""
        with suppress(NoSuchShape):
            return max(
                [*argument_elements(self.space.description, case).values(), *case.all_sizes], default=0
            )
        return 0


class LimitSearch:
    """One check's search. `space` has the sizes that the wrapper accepts."""

    def __init__(self, space: Space, compared: Sequence[Case], call: DryCall) -> None:
        self.ladders, self._call = Ladders(space, compared), call
        self.base, self._at = self.ladders.base, self.ladders.at
        self.found = Limits()
        self._outcomes: dict[str, DryResult] = {}
        self._most_steps = math.inf
        self._spare_calls = _SPARE_CALLS + len(compared) // 4
        self._seen: set[Novelty] = set()

    def run(self, examples: Sequence[Case]) -> Limits:
        base = self._outcome(self.base)
        if base.error or base.is_refused:
            self.found.unknown.append((base.error or "the wrapper refuses a call without values", self.base))
            return self.found
        self._most_steps = longest_call(base)
        for dims in self.ladders.directions:
            self._climb(dims)
        for case in (*(replace(each, dry=True) for each in examples), *self._at_the_bounds()):
            if (outcome := self._outcome(case)).error and case.example:
                self.found.unknown.append((outcome.error, case))
            known = {(each.kind, each.kernel) for each, _ in self.found.reached}
            new = {
                (x.kind, x.kernel): x for x in reversed(self._broken(case)) if (x.kind, x.kernel) not in known
            }
            self.found.reached += [(each, case) for each in reversed(new.values())]
        return self.found

    def _outcome(self, case: Case) -> DryResult:
        if (key := encode(case)) not in self._outcomes:
            self._outcomes[key] = self._call(case, self._most_steps)
        return self._outcomes[key]

    def _broken(self, case: Case) -> list[Breakage]:
        """What breaks at these sizes. What "breaks" in a case that passed, as a hash does, is no limit."""
        return [each for each in self._outcome(case).broken if each not in self._outcome(self.base).broken]

    def _at_the_bounds(self) -> Iterator[Case]:
        """The cases in which one dim that the check bounds is at its bound, and in which all are."""
        domains = self.ladders.space.description.domains
        bounded = [dim for dim, domain in domains.items() if domain.listed or domain.rule.at_most]
        bounded = [dim for dim in bounded if dim not in self.ladders.space.lengths]
        for dims in [*([dim] for dim in bounded), bounded]:
            case = self.base
            for dim in dims:
                case = resized(case, dim, domains[dim].nearest(_TOP))
            if listed := self.ladders.space.description.leading:
                case = replace(case, leading=max(listed, key=math.prod))
            if self.ladders.elements(case) <= _TOP**2 // 2**10:  # past that, torch cannot count the bytes
                yield case

    def _climb(self, dims: Sequence[str]) -> None:
        sizes = list(self.ladders.sizes(dims))
        self._seen |= _novelties(self._outcome(self._at(dims, sizes[0])))
        for low, high in itertools.pairwise(sizes):
            outcome = self._outcome(case := self._at(dims, high))
            self._find_limits(dims, low, high)
            self._find_new_code(dims, low, high)
            if outcome.error:
                self.found.unknown.append((outcome.error, case))
            if outcome.error or any(each.kind == "compile" for each in outcome.broken):
                return

    def _find_limits(self, dims: Sequence[str], low: int, high: int) -> None:
        """Note each limit that is new at `high`. Of one kernel's offsets, only the first to wrap."""

        def key(breakage: Breakage) -> object:
            return breakage.kind, breakage.kernel, breakage.part if breakage.kind == "grid" else ""

        def new_at(size: int) -> list[Breakage]:
            known = {key(each) for each, _ in self.found.first}
            return [each for each in self._broken(self._at(dims, size)) if key(each) not in known]

        while new_at(high):
            size = self._first(low, high, new_at)
            while new := new_at(size):
                self.found.first.append((new[0], self._at(dims, size)))

    def _find_new_code(self, dims: Sequence[str], low: int, high: int) -> None:
        def new_in(case: Case) -> set[Novelty]:
            outcome = self._outcome(case)
            return set() if outcome.is_refused else _novelties(outcome) - self._seen

        while new_in(self._at(dims, high)):
            case = self._at(dims, self._first(low, high, lambda size: new_in(self._at(dims, size))))
            for dim in dims if len(dims) > 1 else ():  # most of them need not be large
                if new_in(smaller := resized(case, dim, self.base.size(dim))):
                    case = smaller
            if not self._broken(case):
                self.found.new_code.append((min(new_in(case)), case))
            self._seen |= new_in(case)

    def _first(self, low: int, high: int, holds: Callable[[int], object]) -> int:
        """About the first size above `low` at which something holds that does at `high`."""
        refinements = _REFINEMENTS + 1
        while high - low > 1 and refinements and self._spare_calls > 0:
            power = ((low - 1).bit_length() + (high - 1).bit_length() - 1) // 2
            if low < 2**power + 1 < high:
                middle = 2**power + 1
            else:  # most thresholds are a power of two, or lie just past one
                middle = high - 1 if refinements > _REFINEMENTS else (low + high) // 2
                refinements -= 1
            calls = len(self._outcomes)
            low, high = (low, middle) if holds(middle) else (middle, high)
            self._spare_calls -= len(self._outcomes) - calls
        return high


def _novelties(outcome: DryResult) -> set[Novelty]:
    short = () if outcome.broken else outcome.short_of_the_end  # a limit explains it
    return {
        *(Novelty(False, x) for x in outcome.lines),
        *(Novelty(True, x) for x in short),
    }


def longest_call(smallest: DryResult) -> int:
    """The most steps that a dry call may take."""
    return _LONGER * smallest.steps + _SPARE_STEPS


def describe_sizes(case: Case) -> str:
    sizes = {**({LEADING: math.prod(case.leading)} if case.leading else {}), **case.sizes}
    return ", ".join(f"{name} = {size:,}" for name, size in sizes.items())
