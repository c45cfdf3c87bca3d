"""The order of a sweep: the covering set, aligned cases, variants, drawn cases, growth, limits, examples."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from kverify._core.names import LEADING
from kverify._describe.domains import read_leading
from kverify._describe.inferred import EXAMPLE
from kverify._describe.settings import read_dtypes
from kverify._describe.specs import Example
from kverify._inputs.case import Case, Outcome
from kverify._sweep.aligned import aligned_cases, strided_cases
from kverify._sweep.budgeting import CaseRunner, Fitter
from kverify._sweep.covering import Covering
from kverify._sweep.growth import CappedDim, Growth
from kverify._sweep.limits import DryCall, Limits, LimitSearch, describe_sizes
from kverify._sweep.long_cases import LongCases
from kverify._sweep.profiles import CAP
from kverify._sweep.random_cases import draw_cases
from kverify._sweep.refusals import Refusals
from kverify._sweep.space import EXCLUSIVE, Factor, FactorLevel, Level, Space
from kverify._sweep.variants import variants
from kverify._torch.budget import Budget, OverBudget
from kverify._triton import measuring_extents

_EXAMPLES_ON_CPU = Budget(2**20)
_LIKE_THE_EXAMPLES = Budget(2**16)  # up to which every profile runs the sizes of `like`


class Sweep:
    """Chooses the cases of one check in one dtype, and hands each to `runner`."""

    def __init__(
        self, space: Space, runner: CaseRunner, dtype: torch.dtype, seed: int, device: str, call_dry: DryCall
    ) -> None:
        self.space, self.runner, self.dtype, self.seed, self.device = space, runner, dtype, seed, device
        self.fitter = Fitter(space, runner, dtype, seed)
        self.refusals = Refusals(self.fitter)
        self.covering = Covering(space)
        self.outcomes: dict[FactorLevel, Counter[Outcome]] = {}
        self.left_out: list[str] = []
        self.capped_dims: list[CappedDim] = []
        self.call_dry, self.limits = call_dry, Limits()

    def run(self) -> None:
        fitter, profile, blank = self.fitter, self.space.profile, Case(self.dtype, {})
        self._attempt_like()
        with measuring_extents():
            self._cover()
            has_base_cases = self._cover_accepted()
            self._vary_and_draw()
            if not has_base_cases and self._cover_accepted():  # a later case was the first to be accepted
                self._vary_and_draw()
            self._attempt_aligned(strided_cases(self.covering.space, blank))
            self.capped_dims = Growth(fitter).run()
            self.left_out += LongCases(fitter).run()
        examples = list(self._examples()) if profile.pairs else []
        if profile.pairs and fitter.compared:
            self.limits = LimitSearch(self.covering.space, fitter.compared_cases, self.call_dry).run(examples)
            self._judge_new_code()
        if profile.extremes and not self.limits.reached:
            for case in examples:
                self._attempt_example(case)

    def _attempt_like(self) -> None:
        """Run a plain case at the sizes of `like`, if the check has those and its `dims` admit them."""
        description = self.space.description
        if description.pair.inferred is None or EXAMPLE not in description.settings.examples:
            return
        sizes, leading = _sizes_of(description.settings.examples[EXAMPLE])
        if any(size not in description.domains[dim] for dim, size in sizes.items()):
            return
        if description.leading and leading not in description.leading:
            return
        blank = self.fitter.template()
        plain = self.space.plain(replace(blank, sizes=sizes, leading=leading))
        self.fitter.attempt(replace(plain, seed=blank.seed), _LIKE_THE_EXAMPLES)

    def _judge_new_code(self) -> None:
        for (is_short, line), case in self.limits.new_code:
            real = self.fitter.reseeded(self.space.plain(case))
            if not self.fitter.attempt(real, CAP).compared:
                does = "may leave out the end of its tensor" if is_short else "runs"
                self.left_out.append(
                    f"this line {does} from about {describe_sizes(case)}, and was not judged:\n{line}"
                )
        for reason, case in self.limits.unknown[:1]:
            self.left_out.append(
                f"its limits are not known at {describe_sizes(case)}, or past that: {reason}"
            )

    def _cover_accepted(self) -> bool:
        """After refusals, cover again within what the wrapper accepts. False if there is nothing to go on."""
        if not self.refusals.isolate():
            return False
        accepted = self.space.within(self.refusals.domains(), self.refusals.refused_alone)
        self.covering = Covering(accepted, self.covering.covered)
        self._cover()
        return True

    def _vary_and_draw(self) -> None:
        fitter, space, profile = self.fitter, self.covering.space, self.space.profile
        blank = Case(self.dtype, {})
        if profile.pairs:
            self._attempt_aligned(aligned_cases(space, blank))
        outputs, tuned = self.runner.outputs, self.runner.tuned
        for case in variants(space, fitter.compared_cases, outputs, tuned, self.device):
            fitter.fit(fitter.reseeded(case), profile.large_budget, space=space)
        count = max(profile.random_cases, 2 * (profile.min_compared - len(fitter.compared_cases)))
        for case in draw_cases(space, blank, count, self.seed, self._never_compared()):
            fitter.fit(fitter.reseeded(case), profile.budget, space=space)

    def _cover(self) -> None:
        space = self.covering.space
        turns: dict[tuple[Factor, Level], int] = {}
        for goal, row in self.covering:
            keep = [factor.name for factor, _ in goal if factor.kind == "dim"]
            large = any(factor.kind == "dim" and level in (*EXCLUSIVE, "wide") for factor, level in goal)
            budget = space.profile.large_budget if large else space.profile.budget
            result = self.fitter.fit_classes(
                space.case(row, self.fitter.template(), turns), budget, keep, space
            )
            if result.refused and self.refusals.base_cases and not keep:  # its sizes may not go together
                result = self.refusals.on_accepted_shape(result.case) or result
            reached = space.reached(row, result.case)
            self.refusals.note(reached, result)
            # A long dim that had to be cut was as long as it can be.
            reached = {**reached, **{factor: level for factor, level in goal if level in EXCLUSIVE}}
            self.covering.record(goal, reached, result.compared)
            for choice in reached.items():
                self.outcomes.setdefault(choice, Counter())[result.outcome] += 1

    def _attempt_aligned(self, cases: Iterable[tuple[Case, list[str]]]) -> None:
        for case, keep in cases:
            template = self.fitter.template()
            case = replace(case, config=template.config, seed=template.seed)
            result = self.fitter.fit(case, self.space.profile.large_budget, keep, self.covering.space)
            if result.refused and case.layouts:
                self.refusals.on_accepted_shape(case)

    def _never_compared(self) -> dict[FactorLevel, Outcome]:
        """The levels in no compared case, with their usual outcome. Refused means refused alone."""
        found = {each: self.outcomes[each].most_common(1)[0][0] for each in self.covering.never_compared()}
        kept = {choice: outcome for choice, outcome in found.items() if outcome is not Outcome.REFUSED}
        return kept | self.refusals.refused_alone

    def _examples(self) -> Iterator[Case]:
        description = self.space.description
        for title, example in description.settings.examples.items():
            if example.dtypes is not None and self.dtype not in read_dtypes(example.dtypes):
                continue
            sizes, leading = _sizes_of(example)
            case = replace(self.fitter.template(), sizes=sizes, leading=leading, example=title)
            if any(
                sizes[dim] not in description.domains[dim]
                for dim in sizes.keys() & description.restricted_dims
            ):
                self.left_out.append(f"the example {title!r} was not run: it lies outside `dims`")
            else:
                yield case

    def _attempt_example(self, case: Case) -> None:
        budget = _EXAMPLES_ON_CPU if self.device == "cpu" else None
        elements = sum(self.fitter.elements(case).values())
        outcome = Outcome.OVERSIZED
        with suppress(OverBudget):
            if budget is None or elements <= budget.elements:
                outcome = self.runner.attempt(case, budget).outcome
        if outcome is not Outcome.COMPARED:
            why = "its size needs a GPU" if outcome is Outcome.OVERSIZED else f"it was {outcome.value}"
            self.left_out.append(f"the example {case.example!r} was not compared: {why}")

    def gaps(self) -> list[str]:
        """What the sweep tried and never compared."""
        labels = {"dim": "{} of size class", "layout": "{}", "values": "values", "option": "{} ="}
        labels |= {"integers": "{} with values"}
        verbs = {
            Outcome.REFUSED: "always refused",
            Outcome.UNDEFINED: "no finite float64 result",
            Outcome.CRASHED: "always crashed",
        }
        found: dict[tuple[Outcome, Factor], list[str]] = {}
        for (factor, level), outcome in self._never_compared().items():
            if factor.kind in labels and outcome in verbs:
                found.setdefault((outcome, factor), []).append(self._level_name(factor, level))
        return [
            f"{verbs[outcome]}: {labels[factor.kind].format(factor.name)} {', '.join(levels)}"
            for (outcome, factor), levels in found.items()
        ] + self.left_out

    def _level_name(self, factor: Factor, level: Level) -> str:
        if factor.kind != "option" or isinstance(level, str):
            return str(level)
        argument = self.space.description.arguments[factor.name]
        return ("a tensor", "None")[level] if argument.is_tensor else repr(argument.option(level))


def _sizes_of(example: Example) -> tuple[dict[str, int], tuple[int, ...]]:
    """An example's sizes by dim, and its leading dims."""
    sizes = {name: size for name, size in example.dims.items() if name != LEADING}
    return sizes, read_leading(example.dims[LEADING])[0] if LEADING in example.dims else ()
