"""Runs a sweep's cases within their budget, and keeps the outcome of each."""

import itertools
from collections.abc import Collection, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch

from kverify._describe.shapes import NoSuchShape
from kverify._inputs.build import argument_elements
from kverify._inputs.case import Case, Outcome, encode
from kverify._sweep.space import Space, resized
from kverify._sweep.variants import Tunings
from kverify._torch.budget import Budget, Cost, Gauge, OverBudget
from kverify._triton import Extents, ExtentSite, watching_lanes

# A launch is mostly padding if it has more lanes than this, and than so many times its largest argument.
_LANES, _PADDING = 2**19, 16


class _MostlyPadding(BaseException):
    """A launch would spend its time on masked lanes. The arguments are its case, and all its lanes."""


@dataclass(frozen=True)
class Attempt:
    """A case that was run, and what came of it."""

    case: Case
    outcome: Outcome
    extents: Extents = field(default_factory=Extents)

    @property
    def compared(self) -> bool:
        return self.outcome is Outcome.COMPARED

    @property
    def refused(self) -> bool:
        """Whether the wrapper refused it, or its sizes fit no tensors."""
        return self.outcome in (Outcome.REFUSED, Outcome.UNFIT)


def most_extents(results: Iterable[Attempt]) -> dict[ExtentSite, int]:
    """For each site, the most programs or trips that any of these had."""
    most: dict[ExtentSite, int] = {}
    for result in results:
        for site, extent in result.extents.sites.items():
            most[site] = max(most.get(site, 0), extent.count)
    return most


class CaseRunner(Protocol):
    """What a sweep needs from the engine, which runs and judges the cases."""

    outputs: list[str]  # the differentiable outputs seen so far
    tuned: Tunings

    def attempt(self, case: Case, budget: Budget | None) -> Attempt: ...

    def probe(self, case: Case, budget: Budget) -> Attempt:
        """Run the case without judging or reporting it. It is `COMPARED` if it could have been."""


class Fitter:
    """Runs cases within a budget, halving those that exceed it, and keeps the judged ones in `history`.

    A budget is scaled up from the cost of the case's floor: the smallest case that halving leads to.
    """

    def __init__(self, space: Space, runner: CaseRunner, dtype: torch.dtype, seed: int) -> None:
        self.space, self.runner, self.dtype, self.seed = space, runner, dtype, seed
        self.history: list[Attempt] = []
        self._numbers = itertools.count()
        self._floors: dict[Hashable, Case] = {}
        self._costs: dict[str, Cost] = {}

    @property
    def compared(self) -> list[Attempt]:
        return [each for each in self.history if each.compared]

    @property
    def compared_cases(self) -> list[Case]:
        return [each.case for each in self.compared]

    def total_size(self, result: Attempt) -> int:
        """A measure of what a case costs: its elements, and its sizes for those that shape no tensor."""
        return sum(self.elements(result.case).values()) + sum(result.case.sizes.values())

    def template(self) -> Case:
        """A blank case with the next autotune config and seed."""
        number = next(self._numbers)
        return Case(self.dtype, {}, config=number, seed=self.seed * 10_000 + number)

    def reseeded(self, case: Case) -> Case:
        return replace(case, seed=self.template().seed)

    def elements(self, case: Case) -> dict[str, int]:
        """The element count of each argument. Raises `NoSuchShape`."""
        return argument_elements(self.space.description, case)

    def elements_if_any(self, case: Case) -> dict[str, int]:
        """The same, but empty where no tensors have these sizes."""
        try:
            return self.elements(case)
        except NoSuchShape:
            return {}

    def fit(
        self,
        case: Case,
        budget: Budget,
        keep: Collection[str] = (),
        space: Space | None = None,
        *,
        stops_at_padding: bool = False,
    ) -> Attempt:
        """Attempt the case, halving its dims within `space` until it is within the budget."""
        space = space or self.space
        while True:
            smaller, tried = space.reduced(case, keep), space.admitted(case, keep)
            with self._stopping_at_padding(tried) if stops_at_padding else nullcontext():
                result = self._within(tried, None if smaller is None else budget, keep, space, judged=True)
            if result.outcome is not Outcome.OVERSIZED or smaller is None:
                return result
            case = smaller

    def fit_classes(self, case: Case, budget: Budget, keep: Collection[str], space: Space) -> Attempt:
        """Like `fit`, for a case that stands for its size classes alone.

        While its launches are mostly padding, as with 65,536 tiles of one element each, one dim after another
        takes the smallest size of its class, if that makes them smaller.
        """
        try:
            return self.fit(case, budget, keep, space, stops_at_padding=True)
        except _MostlyPadding as stopped:
            case, fewest = stopped.args
        for dim, size in space.smallest_in_class(case):
            if self.elements_if_any(smaller := resized(case, dim, size)):
                try:
                    return self.fit(smaller, budget, keep, space, stops_at_padding=True)
                except _MostlyPadding as stopped:
                    case, fewest = stopped.args if stopped.args[1] < fewest else (case, fewest)
        return self.fit(case, budget, keep, space)

    def _stopping_at_padding(self, case: Case) -> AbstractContextManager[None]:
        most = max([_LANES, *(_PADDING * count for count in self.elements_if_any(case).values())])

        def require(kernel: str, lanes: int) -> None:
            if lanes > most:
                raise _MostlyPadding(case, lanes)

        return watching_lanes(require)

    def attempt(self, case: Case, budget: Budget) -> Attempt:
        """Attempt the case at its own sizes, if it is within the budget."""
        return self._within(case, budget, self.space.domains, self.space, judged=True)

    def probe(self, case: Case, budget: Budget) -> Attempt:
        return self._within(case, budget, self.space.domains, self.space, judged=False)

    def _within(
        self, case: Case, budget: Budget | None, keep: Collection[str], space: Space, judged: bool
    ) -> Attempt:
        try:
            sizes = self.elements(case)
        except NoSuchShape:
            return self._recorded(Attempt(case, Outcome.UNFIT), judged)
        if budget is None:
            return self._run(case, None, judged)
        if any(size > budget.elements for size in sizes.values()):
            smallest = self.elements(self._floor(case, keep, space))
            if any(size > budget.for_argument(smallest[name]) for name, size in sizes.items()):
                return Attempt(case, Outcome.OVERSIZED)
        budget = replace(budget, elements=budget.elements * case.steps) if case.has_steps else budget
        result = self._run(case, budget, judged)
        if result.outcome is Outcome.OVERSIZED:
            scaled = replace(budget, floor=self._cost(self._floor(case, keep, space)))
            if scaled.limits != budget.limits:
                return self._run(case, scaled, judged)
        return result

    def _run(self, case: Case, budget: Budget | None, judged: bool) -> Attempt:
        try:
            if judged or budget is None:
                result = self.runner.attempt(case, budget)
            else:
                result = self.runner.probe(case, budget)
        except NoSuchShape:
            result = Attempt(case, Outcome.UNFIT)
        except OverBudget:
            result = Attempt(case, Outcome.OVERSIZED)
        return self._recorded(replace(result, case=case), judged)

    def _recorded(self, result: Attempt, judged: bool) -> Attempt:
        if judged and result.outcome is not Outcome.OVERSIZED:
            self.history.append(result)
        return result

    def _floor(self, case: Case, keep: Collection[str], space: Space) -> Case:
        """The smallest case that halving leads to, in which the sizes fit and no argument is empty."""
        if (floor := self._floors.get(self._key(case, keep, space))) is None:
            halved = [case]
            while (smaller := space.reduced(halved[-1], keep)) is not None:
                halved.append(smaller)
            while len(halved) > 1 and not self._is_filled(halved[-1]):
                halved.pop()
            floor = halved[-1]
            self._floors |= {self._key(each, keep, space): floor for each in halved}
        return replace(case, sizes=floor.sizes, leading=floor.leading)

    def _key(self, case: Case, keep: Collection[str], space: Space) -> Hashable:
        return *case.sizes.items(), case.leading, *case.options.items(), tuple(keep), space is self.space

    def _is_filled(self, case: Case) -> bool:
        try:
            return all(self.elements(case).values())
        except NoSuchShape:
            return False

    def _cost(self, floor: Case) -> Cost:
        options = {name: number for name, number in floor.options.items() if name in self.space.listed}
        key = encode(Case(floor.dtype, floor.sizes, floor.leading, options=options, steps=floor.steps))
        if key not in self._costs:
            gauge = Gauge()
            self._run(replace(self.space.plain(floor), steps=floor.steps), gauge, judged=False)
            self._costs[key] = gauge.floor
        return self._costs[key]
