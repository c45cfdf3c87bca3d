"""The order of a sweep: the covering set, its variants, the drawn cases, then the named examples."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from kverify._describe.domains import read_leading
from kverify._describe.settings import read_dtypes
from kverify._describe.shapes import NoSuchShape
from kverify._names import LEADING
from kverify._sweep.case import Case, Outcome
from kverify._sweep.covering import Choice, Covering
from kverify._sweep.drawing import draw_cases
from kverify._sweep.inputs import argument_shapes
from kverify._sweep.layouts import FAR, LAYOUTS, layouts_for
from kverify._sweep.space import ALONE, Factor, Level, Space

_EXAMPLE_ELEMENTS_ON_CPU = 2**20


class Trials(Protocol):
    """Whoever runs the cases."""

    outputs: Sequence[str]  # the differentiable outputs seen so far
    configs: int  # the most autotune configs seen so far

    def attempt(self, case: Case, budget: int | None) -> Outcome: ...


class Sweep:
    def __init__(self, space: Space, trials: Trials, dtype: torch.dtype, seed: int, device: str) -> None:
        self.space, self.trials, self.dtype, self.seed, self.device = space, trials, dtype, seed, device
        self.covering = Covering(space)
        self.compared: list[Case] = []
        self.misses: dict[Choice, Counter[Outcome]] = {}
        self.examples_left_out: list[str] = []
        self._numbers = itertools.count()

    def run(self) -> None:
        self._cover()
        for case in self._variants():
            self._fit(replace(case, seed=self._template().seed))
        count = max(self.space.profile.drawn, 2 * (self.space.profile.minimum - len(self.compared)))
        avoid = self.covering.never_compared()
        for case in draw_cases(self.space, Case(self.dtype, {}), count, self.seed, avoid):
            self._fit(replace(case, seed=self._template().seed))
        if self.space.profile.extremes:
            for case in self._examples():
                self.trials.attempt(case, None)

    def _template(self) -> Case:
        number = next(self._numbers)
        return Case(self.dtype, {}, config=number, seed=self.seed * 10_000 + number)

    def _cover(self) -> None:
        turns: dict[tuple[Factor, Level], int] = {}
        for goal, row in self.covering:
            keep = [factor.name for factor, _ in goal if factor.kind == "dim"]
            case, outcome = self._fit(self.space.case(row, self._template(), turns), keep)
            reached = self.space.reached(row, case)
            # A long dim that had to be cut was as long as it can be.
            reached = {**reached, **{factor: level for factor, level in goal if level in ALONE}}
            self.covering.record(goal, reached, outcome is Outcome.COMPARED)
            for choice in reached.items():
                self.misses.setdefault(choice, Counter())[outcome] += 1

    def _fit(self, case: Case, keep: Collection[str] = ()) -> tuple[Case, Outcome]:
        """Attempt the case, halving its dims until it is affordable."""
        while True:
            smaller = self.space.reduced(case, keep)
            try:
                if smaller is not None and self.space.too_many_elements(case):
                    outcome = Outcome.OVERSIZED
                else:
                    outcome = self.trials.attempt(case, None if smaller is None else self.space.profile.work)
            except NoSuchShape:
                outcome = Outcome.UNFIT
            if outcome is Outcome.COMPARED:
                self.compared.append(case)
            if outcome is not Outcome.OVERSIZED or smaller is None:
                return case, outcome
            case = smaller

    def _variants(self) -> Iterator[Case]:
        """Cases that were compared, again with fewer gradients, with tuning trials, and with other configs."""
        bases = sorted(self.compared, key=self._plainness)[: 8 * self.space.profile.variants]
        if not bases:
            return
        turn = itertools.cycle(bases)
        wanted, outputs = self.space.description.differentiable, list(self.trials.outputs)
        for _ in range(self.space.profile.variants):
            yield replace(next(turn), no_grad=True)
            if self.trials.configs > 1:
                yield replace(next(turn), first_call=True)
        for _ in range(-(-self.space.profile.variants // 2)):
            yield from (replace(next(turn), frozen=frozen) for frozen in _omissions(wanted))
            yield from (replace(next(turn), unused=unused) for unused in _omissions(outputs))
        if self.space.profile.pairs:
            for config in range(self.trials.configs * (self.trials.configs > 1)):
                yield replace(next(turn), config=config)
        if self.space.profile.extremes and self.device == "cuda" and self.dtype.itemsize == 2:
            for name, layouts in self.space.layouts.items():
                if set(layouts) >= set(layouts_for(2)) - {LAYOUTS[-1]}:
                    yield replace(bases[0], layouts={name: FAR})

    @staticmethod
    def _plainness(case: Case) -> tuple[int, ...]:
        """Low for the cases that show most: no dim of 1, ordinary values, and ragged."""
        sizes = [*case.sizes.values(), *case.leading]
        return (
            sum(size < 2 or size > 1024 for size in sizes),
            len(case.values),
            sum(size % 16 == 0 for size in sizes),
        )

    def _examples(self) -> Iterator[Case]:
        description = self.space.description
        for title, example in description.settings.examples.items():
            if example.dtypes is not None and self.dtype not in read_dtypes(example.dtypes):
                continue
            sizes = {name: size for name, size in example.dims.items() if name != LEADING}
            leading = read_leading(example.dims[LEADING])[0] if LEADING in example.dims else ()
            case = replace(self._template(), sizes=sizes, leading=leading, example=title)
            elements = sum(map(math.prod, argument_shapes(description, case).values()))
            if any(size not in description.domains[name] for name, size in sizes.items()):
                self.examples_left_out.append(f"the example {title!r} was not run: it lies outside `dims`")
            elif self.device == "cpu" and elements > _EXAMPLE_ELEMENTS_ON_CPU:
                self.examples_left_out.append(f"the example {title!r} was not run: its size needs a GPU")
            else:
                yield case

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


def _omissions(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Ways to leave some of `names` out: each one, and all but each one."""
    if len(names) < 2:
        return []
    others = [tuple(other for other in names if other != name) for name in names]
    return list(dict.fromkeys([*others, *((name,) for name in names)]))
