"""The order of a sweep: the covering set, the aligned cases, variants, drawn cases, then the examples."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

import torch

from kverify._describe.domains import read_leading
from kverify._describe.settings import read_dtypes
from kverify._describe.shapes import NoSuchShape
from kverify._names import LEADING
from kverify._sweep.aligned import aligned_cases
from kverify._sweep.case import Case, Outcome
from kverify._sweep.covering import Choice, Covering
from kverify._sweep.drawing import draw_cases
from kverify._sweep.inputs import argument_shapes
from kverify._sweep.limits import OverBudget
from kverify._sweep.profiles import Budget
from kverify._sweep.space import ALONE, Factor, Level, Space
from kverify._sweep.variants import Tuned, variants

_EXAMPLES_ON_CPU = Budget(2**20)


class Trials(Protocol):
    """Whoever runs the cases."""

    outputs: list[str]  # the differentiable outputs seen so far
    tuned: dict[frozenset[str], Tuned]  # by the configs that were on offer

    def attempt(self, case: Case, budget: Budget | None) -> Outcome: ...


class Sweep:
    def __init__(self, space: Space, trials: Trials, dtype: torch.dtype, seed: int, device: str) -> None:
        self.space, self.trials, self.dtype, self.seed, self.device = space, trials, dtype, seed, device
        self.covering = Covering(space)
        self.compared: list[Case] = []
        self.misses: dict[Choice, Counter[Outcome]] = {}
        self.examples_left_out: list[str] = []
        self._numbers = itertools.count()

    def run(self) -> None:
        profile = self.space.profile
        self._cover()
        for case, keep in aligned_cases(self.space, Case(self.dtype, {})) if profile.pairs else ():
            template = self._template()
            self._fit(replace(case, config=template.config, seed=template.seed), profile.large, keep)
        for case in variants(
            self.space, self.compared, self.trials.outputs, self.trials.tuned.values(), self.device
        ):
            self._fit(replace(case, seed=self._template().seed), profile.large)
        count = max(profile.drawn, 2 * (profile.minimum - len(self.compared)))
        avoid = self.covering.never_compared()
        for case in draw_cases(self.space, Case(self.dtype, {}), count, self.seed, avoid):
            self._fit(replace(case, seed=self._template().seed), profile.usual)
        if profile.extremes:
            for case in self._examples():
                self._attempt_example(case)

    def _template(self) -> Case:
        number = next(self._numbers)
        return Case(self.dtype, {}, config=number, seed=self.seed * 10_000 + number)

    def _cover(self) -> None:
        turns: dict[tuple[Factor, Level], int] = {}
        for goal, row in self.covering:
            keep = [factor.name for factor, _ in goal if factor.kind == "dim"]
            large = any(factor.kind == "dim" and level in (*ALONE, "wide") for factor, level in goal)
            budget = self.space.profile.large if large else self.space.profile.usual
            case, outcome = self._fit(self.space.case(row, self._template(), turns), budget, keep)
            reached = self.space.reached(row, case)
            # A long dim that had to be cut was as long as it can be.
            reached = {**reached, **{factor: level for factor, level in goal if level in ALONE}}
            self.covering.record(goal, reached, outcome is Outcome.COMPARED)
            for choice in reached.items():
                self.misses.setdefault(choice, Counter())[outcome] += 1

    def _fit(self, case: Case, budget: Budget, keep: Collection[str] = ()) -> tuple[Case, Outcome]:
        """Attempt the case, halving its dims until it is affordable."""
        while True:
            smaller = self.space.reduced(case, keep)
            try:
                shapes = argument_shapes(self.space.description, case).values()
                if smaller is not None and any(math.prod(shape) > budget.elements for shape in shapes):
                    outcome = Outcome.OVERSIZED
                else:
                    outcome = self.trials.attempt(case, None if smaller is None else budget)
            except NoSuchShape:
                outcome = Outcome.UNFIT
            except OverBudget:
                outcome = Outcome.OVERSIZED
            if outcome is Outcome.COMPARED:
                self.compared.append(case)
            if outcome is not Outcome.OVERSIZED or smaller is None:
                return case, outcome
            case = smaller

    def _examples(self) -> Iterator[Case]:
        description = self.space.description
        for title, example in description.settings.examples.items():
            if example.dtypes is not None and self.dtype not in read_dtypes(example.dtypes):
                continue
            sizes = {name: size for name, size in example.dims.items() if name != LEADING}
            leading = read_leading(example.dims[LEADING])[0] if LEADING in example.dims else ()
            case = replace(self._template(), sizes=sizes, leading=leading, example=title)
            if any(sizes[dim] not in description.domains[dim] for dim in sizes.keys() & description.own_dims):
                self.examples_left_out.append(f"the example {title!r} was not run: it lies outside `dims`")
            else:
                yield case

    def _attempt_example(self, case: Case) -> None:
        budget = _EXAMPLES_ON_CPU if self.device == "cpu" else None
        elements = sum(map(math.prod, argument_shapes(self.space.description, case).values()))
        outcome = Outcome.OVERSIZED
        with suppress(OverBudget):
            if budget is None or elements <= budget.elements:
                outcome = self.trials.attempt(case, budget)
        if outcome is not Outcome.COMPARED:
            why = "its size needs a GPU" if outcome is Outcome.OVERSIZED else f"it was {outcome.value}"
            self.examples_left_out.append(f"the example {case.example!r} was not compared: {why}")

    def gaps(self) -> list[str]:
        """What the sweep tried and never compared."""
        found: dict[tuple[Outcome, Factor], list[str]] = {}
        for factor, level in self.covering.never_compared():
            outcome = self.misses[factor, level].most_common(1)[0][0]
            if factor.kind in ("dim", "layout", "values", "option") and outcome is not Outcome.UNFIT:
                found.setdefault((outcome, factor), []).append(self._level_name(factor, level))
        labels = {"dim": "{} of size class", "layout": "{}", "values": "values", "option": "{} ="}
        verbs = {
            Outcome.REFUSED: "always refused",
            Outcome.UNDEFINED: "no finite float64 result",
            Outcome.CRASHED: "always crashed",
        }
        return [
            f"{verbs[outcome]}: {labels[factor.kind].format(factor.name)} {', '.join(levels)}"
            for (outcome, factor), levels in found.items()
        ] + self.examples_left_out

    def _level_name(self, factor: Factor, level: Level) -> str:
        if factor.kind != "option" or isinstance(level, str):
            return str(level)
        argument = self.space.description.arguments[factor.name]
        return ("a tensor", "None")[level] if argument.is_tensor else repr(argument.option(level))
