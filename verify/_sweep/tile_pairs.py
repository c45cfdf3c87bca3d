"""Pairs each option, config, value pattern and layout with each second program and second trip.

The covering set pairs them with size classes, which may all lie within one of the kernel's tiles.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from kverify._inputs.case import Case, Outcome
from kverify._inputs.values import NEG_INF
from kverify._sweep.budgeting import Attempt, Fitter, most_extents
from kverify._sweep.profiles import CAP
from kverify._sweep.space import VALUES, Factor, FactorLevel, resized
from kverify._triton import Extent, ExtentSite

_FURTHER = (1, 2, 4)  # times the sizes that were enough, for an option or a config with larger tiles
_MOST_TO_PAIR = 8 * CAP.elements  # elements of the arguments, in all cases that pair the levels
_CONFIG = Factor("config")
# The patterns that tell most about what a loop carries from one trip to the next. The others are paired until
# pairing has taken 1 / `_SPARE` of the sweep's earlier elements, and these and the layouts until twice that.
_FIRST_PATTERNS = (NEG_INF, "positive", "negative", "large", "rows")
_SPARE = 16
_FIRST_LAYOUTS = ("stepped", "transposed")  # they show a pointer that a loop advances without its stride


class TilePairing:
    """Runs each level in a case where each grid axis has a second program, and each loop a second trip.

    `ragged` rounds a dim's size up to a ragged one. `elements` is the total size of the cases before growth.
    """

    def __init__(self, fitter: Fitter, ragged: Callable[[str, int], int], elements: int) -> None:
        self.fitter, self.space, self._ragged = fitter, fitter.space, ragged
        self._spent, self._spare = 0, elements // _SPARE

    def run(self) -> None:
        sites = [site for site, count in most_extents(self.fitter.compared).items() if count > 1]
        bases = {site: min(self._with_several(site), key=self._base_order) for site in sites}
        # The cases for a site that needs large sizes often serve the others too.
        for site in sorted(bases, key=lambda site: -self.fitter.total_size(bases[site])):
            met = {level for each in self._with_several(site) for level in self._levels(each)}
            showing = (each for each in self.fitter.compared if site in each.extents.sites)
            levels = dict.fromkeys(level for each in showing for level in self._levels(each))
            self._pair(site, self.space.plain(bases[site].case), [each for each in levels if each not in met])

    def _base_order(self, result: Attempt) -> tuple[bool, int]:
        return self._has_dim_of_one(result.case), self.fitter.total_size(result)

    def _with_several(self, site: ExtentSite) -> list[Attempt]:
        return [each for each in self.fitter.compared if each.extents.sites.get(site, Extent(0)).count > 1]

    def _has_dim_of_one(self, case: Case) -> bool:
        return any(case.size(dim) == 1 for dim in self.space.growing)

    def _levels(self, result: Attempt) -> Iterator[FactorLevel]:
        space, case = self.space, result.case
        if result.extents.configs > 1:
            yield _CONFIG, case.config % result.extents.configs
        yield from ((Factor("option", name), case.options.get(name, 0)) for name in space.listed)
        yield from ((Factor("dim", dim), size) for dim, size in case.sizes.items() if dim not in space.free)
        floats = {pattern for name, pattern in case.values.items() if name in space.patterns}
        yield from ((VALUES, pattern) for pattern in sorted(floats) or space.factors[VALUES][:1])
        for name, pattern in case.values.items():
            if name in space.integers:
                yield Factor("integers", name), pattern
        for name, layout in case.layouts.items():
            if layout in space.factors[Factor("layout", name)] and not self._has_dim_of_one(case):
                yield Factor("layout", name), layout

    def _pair(self, site: ExtentSite, base: Case, missing: list[FactorLevel]) -> None:
        """Attempt `base` with the `missing` levels. Each case takes one level of each factor."""
        by_factor: dict[Factor, list[FactorLevel]] = {}
        for choice in sorted(missing, key=_pairing_order):
            by_factor.setdefault(choice[0], []).append(choice)
        for number, row in enumerate(itertools.zip_longest(*by_factor.values())):
            case, changes = base, [choice for choice in row if choice]
            for factor, level in changes:
                if factor == _CONFIG:
                    case = replace(case, config=int(level))
                else:
                    case = self.space.changed(case, factor, level)
            is_extra = all(factor == VALUES and level not in _FIRST_PATTERNS for factor, level in changes)
            moves_tiles = any(factor.kind in ("config", "option", "dim") for factor, _ in changes)
            spare = self._spare * (1 if is_extra else 2)
            if number and not moves_tiles and self._spent > spare and not self.space.profile.extremes:
                return
            self._spent += sum(self.fitter.elements_if_any(case).values())
            if self._spent > _MOST_TO_PAIR:
                return
            case = self.fitter.reseeded(case)
            if found := self._grown_to_several(site, case) if moves_tiles else case:
                self.fitter.attempt(found, CAP)

    def _grown_to_several(self, site: ExtentSite, case: Case) -> Case | None:
        """The case, with its longest dim grown as far as it takes for a second program or trip."""
        dim = max(self.space.growing, key=case.size)
        for times in _FURTHER:
            grown = resized(case, dim, self._ragged(dim, times * case.size(dim))) if times > 1 else case
            result = self.fitter.probe(grown, CAP)
            extent = result.extents.sites.get(site)
            if not result.compared or extent is None or extent.count > 1:
                return grown if result.outcome in (Outcome.COMPARED, Outcome.CRASHED) else None
        return None


def _pairing_order(choice: FactorLevel) -> int:
    first = (*_FIRST_PATTERNS, *_FIRST_LAYOUTS)
    return first.index(choice[1]) if choice[1] in first else len(first)
