"""Grows dims until each grid axis has had several programs, and each loop several trips.

A kernel's tiles are its own, so no fixed list of sizes can be sure to get past them, least of all where fixed
dims leave little room. So each site (a grid axis or a loop) is measured, as a fuzzer measures coverage, and
dims are grown, one and then two at a time. A site is open until it has had several. The sizes are ragged,
which makes the last tile partial. The search only probes: a case is judged once it has taken a site further
than any before.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from kverify._core.names import LEADING
from kverify._inputs.case import Case, Outcome
from kverify._sweep.budgeting import Attempt, Fitter, most_extents
from kverify._sweep.profiles import CAP
from kverify._sweep.refusals import accepted_domain
from kverify._sweep.space import resized
from kverify._sweep.tile_pairs import TilePairing
from kverify._triton import Extent, ExtentSite

SEVERAL = 3  # programs or trips: a first, a middle and a last one
_MANY = 40  # trips, over which a 16-bit accumulator errs clearly more than the last rounding alone
# Two and a half times a power of two, and a little more: for a tile of that power, several and a partial one.
_SIZES = (3, 5, 11, *(5 * 2**power + 3 for power in range(2, 19)))
_LONG = 163_843  # only a loop whose bound is seen to grow with the dim takes it further
_WIDE = 323  # past two tiles of 128. Every dim gets this far if it can, whatever the kernel shows
_PAST_A_TILE = 83  # the same, where that is costly and nothing is known of the kernel's tiles
_CHEAP = 2**18  # elements of an argument, up to which that holds for a dim whose tiles have been seen
_TWO_AT_ONCE = ((323, 1283), (1283, 1283), (323, 5123), (83, 20483))
# A wrapper may change its ways at any size, so the first of these that is within the cap is probed.
_FAR = (1283, 643, 323, 163, 131, 83)
_UNTILED = 2  # the tile that a dim with a program for each index seems to have, from a base of 2
_GROUPED = 10  # whole tiles: past the group of 8 in which a matmul usually orders them


@dataclass(frozen=True)
class CappedDim:
    """A free dim that the cap on cost kept within one of the kernel's tiles."""

    dim: str
    size: int  # the largest that was within the cap


@dataclass
class _DimGrowth:
    """How far one dim has been grown from `base`."""

    dim: str
    base: Attempt
    last: Attempt
    moved: set[ExtentSite] = field(default_factory=set)  # the sites whose extent has changed with the dim
    has_tiles: bool = False  # whether it has given a site more programs or trips

    @property
    def size(self) -> int:
        return self.last.case.size(self.dim)

    def is_moving_a_bound(self, sites: Mapping[ExtentSite, Extent]) -> bool:
        """Whether the dim moves the bound of one of these loops, and the blocks do not grow with it."""
        is_moving = any(isinstance(sites[site].source, int) for site in self.moved & sites.keys())
        return is_moving and 4 * self.last.extents.tile < self.size


class Growth:
    """Grows the free dims, starting from the cases that `fitter` has compared."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.space = fitter, fitter.space
        self._capped: list[CappedDim] = []
        self._steps = {dim: self._step(dim) for dim in self.space.growing}
        self._linked: dict[ExtentSite, set[str]] = {}  # the dims that are known to move each site
        self._most_ragged: dict[ExtentSite, int] = {}
        self._counted = 0  # the cases of the history that are in `_most_ragged`
        self._first_own = len(fitter.history)  # the cases from here on are as ragged as the wrapper allows

    def run(self) -> list[CappedDim]:
        """Run the search, and return the dims that could not get past one tile."""
        if not self.fitter.compared or not self.space.growing:
            return []
        base = self._base(self.fitter.compared)
        tried: set[ExtentSite] = set()
        while base is not None:
            tried |= base.extents.sites.keys()
            for dim in filter(base.case.has_dim, self.space.growing):
                self._grow_dim(base, dim)
                self._probe_far(base, dim)
            if self.space.profile.pairs:
                self._grow_two_dims(base)
                self._grow_flat_axes(base)
            base = self._next_base(tried)
        capped = [each for each in self._capped if self._is_still_capped(each)]
        if self.space.profile.pairs:
            earlier = (each for each in self.fitter.history[: self._first_own] if each.compared)
            TilePairing(self.fitter, self._ragged, sum(map(self.fitter.total_size, earlier))).run()
        return capped

    def _probe(self, case: Case) -> Attempt:
        return self.fitter.probe(self.fitter.reseeded(case), CAP)

    def _largest(self, dim: str, among: Iterable[Attempt]) -> int:
        return max((each.case.size(dim) for each in among), default=0)

    def _step(self, dim: str) -> int:
        """What the sizes must be multiples of, by the description or by the wrapper's refusals."""
        domain = self.space.domains[dim]
        if any(each.refused for each in self.fitter.history):
            domain = accepted_domain(domain, [each.case.size(dim) for each in self.fitter.compared])
        return domain.rule.multiple_of

    def _ragged(self, dim: str, size: int) -> int:
        """The first size from `size` up that is as ragged as the dim may be."""
        step = self._steps[dim]
        return self.space.domains[dim].nearest((-(-size // step) | 1) * step)

    def _is_ragged(self, case: Case) -> bool:
        dim = max(self.space.growing, key=case.size)
        return case.size(dim) % (2 * self._steps[dim]) != 0 or self.space.domains[dim].rule.power_of_two

    def _reached(self) -> dict[ExtentSite, int]:
        """For each site, the most programs or trips that a ragged case had."""
        for number, each in enumerate(self.fitter.history[self._counted :], self._counted):
            if each.compared:
                is_ragged = number >= self._first_own or self._is_ragged(each.case)
                for site, extent in each.extents.sites.items():
                    count = extent.count if is_ragged else 0
                    self._most_ragged[site] = max(self._most_ragged.get(site, 0), count)
        self._counted = len(self.fitter.history)
        return dict(self._most_ragged)

    def _open(self, result: Attempt) -> dict[ExtentSite, Extent]:
        """The sites of a case that have yet to have several programs or trips."""
        reached = self._reached()
        return {
            site: each for site, each in result.extents.sites.items() if reached.get(site, 0) < _enough(each)
        }

    def _base(self, among: Iterable[Attempt], site: ExtentSite | None = None) -> Attempt | None:
        """A small case to grow from, as plain as the kernel accepts and, if possible, with no dim of 1."""
        cheapest = min(among, key=self.fitter.total_size).case
        twos = cheapest if cheapest.leading or LEADING not in self._steps else replace(cheapest, leading=(2,))
        for dim in self.space.growing:
            twos = resized(twos, dim, max(twos.size(dim), self.space.domains[dim].nearest(2)))
        for case in (self.space.plain(twos), self.space.plain(cheapest), twos, cheapest):
            result = self._probe(_single_call(case))
            if result.compared and (site is None or site in result.extents.sites):
                return result
        return None

    def _next_base(self, tried: set[ExtentSite]) -> Attempt | None:
        """A base for an open site that only some options, or some sizes, lead to."""
        for site, count in self._reached().items():
            if count < SEVERAL and site not in tried:
                tried.add(site)
                showing = [each for each in self.fitter.compared if site in each.extents.sites]
                if base := self._base(showing, site):
                    return base
        return None

    def _grow_dim(self, base: Attempt, dim: str) -> None:
        """Take one dim through `_SIZES`, for as long as that may get a site further."""
        known = self._largest(dim, self.fitter.compared)
        state = _DimGrowth(dim, base, last=base)
        for size in self._sizes_to_try(base, dim):
            wanted = self._open(state.last)
            if not (self._may_move(state, wanted) or self._may_have_hidden_tiles(state, known, size)):
                break
            if size > _LONG and state.size >= _LONG and not state.is_moving_a_bound(wanted):
                break
            result = self._grown(base.case, dim, size)
            if result.outcome is Outcome.OVERSIZED and not state.has_tiles and self._is_within_a_tile(state):
                self._capped.append(CappedDim(dim, max(state.size, known)))
            self._judge_if_further(result)
            if not result.compared:
                break
            for site, extent in result.extents.sites.items():
                before = base.extents.sites.get(site)
                if extent != before:
                    state.moved.add(site)
                    self._linked.setdefault(site, set()).add(dim)
                    state.has_tiles |= extent.count > (before.count if before else 1)
            state.last = result
        if self._largest(dim, self.fitter.compared) < min(state.size, _WIDE):
            self.fitter.attempt(state.last.case, CAP)

    def _probe_far(self, base: Attempt, dim: str) -> None:
        """Probe one long size, for a wrapper that takes it in several launches or to another kernel."""
        for size in dict.fromkeys(self._ragged(dim, size) for size in _FAR):
            if 4 * self._largest(dim, self.fitter.compared) > 3 * size:
                return
            result = self._probe(self._others_smallest(resized(base.case, dim, size), dim))
            if result.compared and result.extents.launches > base.extents.launches:
                self.fitter.attempt(result.case, CAP)
            else:
                self._judge_if_further(result)
            if result.outcome is not Outcome.OVERSIZED:
                return

    def _sizes_to_try(self, base: Attempt, dim: str) -> list[int]:
        """`_SIZES` without those known to be too small, except one to tell which sites the dim moves."""
        wanted = self._open(base).keys()
        showing = (each for each in self.fitter.compared if wanted <= each.extents.sites.keys())
        known = self._largest(dim, showing)
        reached = self._reached()
        if any(reached.get(site, 0) > 1 for site in wanted):
            known = min(known, _WIDE)
        sizes = dict.fromkeys(self._ragged(dim, size) for size in _SIZES if size >= known or size == _WIDE)
        return [size for size in sizes if size > base.case.size(dim)]

    def _may_move(self, state: _DimGrowth, wanted: Mapping[ExtentSite, Extent]) -> bool:
        """Whether a larger size may get a `wanted` site further. Past its own tiles, that needs evidence."""
        is_untried = state.size < _WIDE or state.last is state.base
        if not state.moved.isdisjoint(wanted) or (wanted and is_untried and not state.moved):
            return True
        if self._has_moved_a_bound(state, wanted):
            return True
        may_help = not state.has_tiles or state.size < min(_WIDE, 2 * state.last.extents.tile)
        return may_help and any(extent.source is None for extent in wanted.values())

    def _has_moved_a_bound(self, state: _DimGrowth, wanted: Mapping[ExtentSite, Extent]) -> bool:
        """Whether a loop's bounds lay further apart in the earlier case in which this dim was longest."""
        longest = max(self.fitter.compared, key=lambda each: each.case.size(state.dim))
        if longest.case.size(state.dim) <= state.size:
            return False
        sources = [(now.source, longest.extents.sites.get(site, now).source) for site, now in wanted.items()]
        return any(isinstance(then, int) and then != now for now, then in sources)

    def _may_have_hidden_tiles(self, state: _DimGrowth, known: int, size: int) -> bool:
        """Whether to try `size` for tiles that cannot be seen, as in a CUDA extension or a wrapper's loop."""
        reached = max(known, state.size)
        if reached > _WIDE * 3 // 4:
            return False
        grown = self.fitter.elements_if_any(resized(state.last.case, state.dim, size))
        smaller = self.fitter.elements_if_any(state.last.case)
        limit = _CHEAP if state.has_tiles else CAP.elements
        is_cheap = all(count <= max(limit, smaller.get(name, 0)) for name, count in grown.items())
        return is_cheap or (not state.has_tiles and reached < _PAST_A_TILE)

    def _grown(self, base: Case, dim: str, size: int) -> Attempt:
        """Probe the dim at `size`. If it must, take a power of two, grow equal dims too, or cut others."""
        power = 1 << size.bit_length()
        equal = [other for other in self.space.growing if base.size(other) == base.size(dim)]
        refusal = None
        for dims, wanted in dict.fromkeys(itertools.product([(dim,), tuple(equal)], [size, power])):
            case = self.fitter.reseeded(base)
            for each in dims:
                case = resized(case, each, self.space.domains[each].nearest(wanted))
            if not (result := self.fitter.probe(case, CAP)).refused:
                break
            refusal = result
        if result.outcome is not Outcome.OVERSIZED:
            return result
        smaller = self._others_smallest(case, dim)
        if smaller != case and (other := self.fitter.probe(smaller, CAP)).compared:
            return other
        return refusal or result  # after a refusal, it is not the cap that holds the dim back

    def _others_smallest(self, case: Case, *kept: str) -> Case:
        for dim in self.space.growing:
            if dim not in kept and case.has_dim(dim):
                case = resized(case, dim, min(each.case.size(dim) or 1 for each in self.fitter.compared))
        return case

    def _is_within_a_tile(self, state: _DimGrowth) -> bool:
        """Whether a dim that took no site further is within one tile. A block that grows with it is none."""
        if state.size == self.space.domains[state.dim].smallest:
            return True
        extents = state.last.extents
        single = {site: extent.source for site, extent in extents.sites.items() if extent.count < 2}
        if any(isinstance(single[site], int) for site in state.moved & single.keys()):
            return True
        return state.size <= extents.tile == state.base.extents.tile and None in single.values()

    def _is_still_capped(self, capped: CappedDim) -> bool:
        """Whether no other base has taken the dim further since."""
        if self._largest(capped.dim, self.fitter.compared) > capped.size:
            return False
        is_smallest = capped.size == self.space.domains[capped.dim].smallest
        return is_smallest or min(most_extents(self.fitter.compared).values(), default=2) < 2

    def _judge_if_further(self, result: Attempt) -> None:
        """Run a probed case again to be judged, if it crashed or took a site further than any before."""
        reached = self._reached()
        is_further = any(
            site not in reached or max(reached[site], 1) < min(extent.count, _enough(extent))
            for site, extent in result.extents.sites.items()
        )
        if result.outcome is Outcome.CRASHED or (result.compared and is_further):
            self.fitter.attempt(result.case, CAP)

    def _grow_two_dims(self, base: Attempt) -> None:
        """Grow pairs, for a site that no dim moves alone, as in a kernel persistent only for long rows."""
        pairs = itertools.permutations(self.space.growing, 2)
        for sizes, (first, second) in itertools.product(_TWO_AT_ONCE, pairs):
            wanted = self._open(base)
            is_linked = any(first in self._linked.get(site, ()) for site in wanted)
            # For a site that shows no link, one square case has to do.
            is_square = sizes[0] == sizes[1]
            is_due = is_linked or (is_square and any(each.source is None for each in wanted.values()))
            if not is_due or (is_square and first > second and not is_linked):
                continue
            case = base.case
            for dim, size in zip((first, second), sizes, strict=True):
                case = resized(case, dim, max(self._ragged(dim, size), case.size(dim)))
            if all(case.size(dim) > base.case.size(dim) for dim in (first, second)):
                self._judge_if_further(self._probe(self._others_smallest(case, first, second)))

    def _grow_flat_axes(self, base: Attempt) -> None:
        """Give a grid axis that stands for several dims many tiles of each, beside two of another."""
        flat = {site: max(each.count, 1) for site, each in base.extents.sites.items() if each.is_flat}
        if not flat or len(self.space.growing) < 2:
            return
        tiles: dict[ExtentSite, dict[str, int]] = {site: {} for site in flat}
        for dim in filter(base.case.has_dim, self.space.growing):
            result = self._grown(base.case, dim, self._ragged(dim, _WIDE))
            if result.outcome is Outcome.OVERSIZED:  # as for a dim that counts whole tiles
                result = self._grown(base.case, dim, self._ragged(dim, _GROUPED))
            for site, programs in flat.items():
                times = result.extents.sites.get(site, Extent(0)).count / programs
                if result.compared and times > 1:
                    tiles[site][dim] = 2 ** math.ceil(math.log2(result.case.size(dim) / times))
        longest = {dim: self._largest(dim, self.fitter.compared) for dim in self.space.growing}
        wanted = dict.fromkeys(
            ((many, _GROUPED * own[many] + 3), (two, own[two] * 5 // 4 + 1))
            for own in tiles.values()
            for many, two in itertools.permutations(own, 2)
            # A long dim beside small ones is usually covered already.
            if own[many] <= _UNTILED or own[two] > _UNTILED or longest[many] <= _GROUPED * own[many]
        )
        for pair in wanted:
            sizes = {dim: max(self._ragged(dim, size), base.case.size(dim)) for dim, size in pair}
            earlier = self.fitter.compared_cases
            if not any(all(each.size(dim) >= size for dim, size in sizes.items()) for each in earlier):
                case = base.case
                for dim, size in sizes.items():
                    case = resized(case, dim, size)
                self.fitter.attempt(self.fitter.reseeded(case), CAP)


def _enough(extent: Extent) -> int:
    return _MANY if extent.is_narrow else SEVERAL


def _single_call(case: Case) -> Case:
    return Case(
        case.dtype, case.sizes, case.leading, case.layouts, case.values, case.options, config=case.config
    )
