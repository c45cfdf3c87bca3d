"""The few cases that are too costly to pair with every level: long lists, and many steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kverify._describe.arguments import SCALAR_STEPS
from kverify._describe.specs import Step
from kverify._inputs.case import Case, Outcome
from kverify._inputs.lists import EVERY_KIND
from kverify._sweep.budgeting import Attempt, Fitter
from kverify._sweep.space import VALUES, Space, resized
from kverify._sweep.variants import priority
from kverify._torch.budget import Budget
from kverify.errors import DescriptionError

# A launch takes up to about 110 tensors. The later lengths are multiples of the usual limits.
_LENGTHS = {"quick": (131,), "default": (131, 96), "full": (131, 96, 256, 330)}
_BESIDE_MANY = 67  # the largest size in a long list
# The largest size in a list with tensors around a chunk's edge: if one dim varies, and if several do.
_PAST_A_CHUNK, _PAST_A_TILE = 2**16 + 1031, 2**8 + 67
_MANY_TENSORS = Budget(2**16)
_WITH_CHUNKS = Budget(2**19)
_EACH_STEP = Budget(2**10)
_MOST_CHOICES = {"quick": 2, "default": 4, "full": 12}
_TRIES = 4  # compared cases from which each of these may start


class LongCases:
    """Runs them, starting from the cases that `fitter` has compared."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.space, self.description = fitter, fitter.space, fitter.space.description
        profile = self.space.profile
        self._profile = "full" if profile.extremes else "default" if profile.pairs else "quick"

    def run(self) -> list[str]:
        """Returns what could not be compared. A check whose steps never were has no verdict."""
        if not self.fitter.compared:
            return []
        left_out = list(self._lists())
        if self.description.settings.steps > 1:
            self._steps()
        return left_out

    def _lists(self) -> Iterator[str]:
        space, varying = self.space, [dim for dim in self.description.varying if dim in self.space.free]
        lengths = [dim for dim in space.lengths if dim in space.free]
        for dim in lengths:
            for turn, length in enumerate(_LENGTHS[self._profile]):
                sizes = {dim: length, **dict.fromkeys(varying, _BESIDE_MANY)}
                if not (result := self._first_compared(sizes, _MANY_TENSORS, turn)).compared:
                    yield f"a list of {result.case.size(dim)} tensors was not compared: {_why(result)}"
        for dim in varying:
            sizes = dict.fromkeys(lengths, EVERY_KIND) | {dim: _PAST_A_TILE if varying[1:] else _PAST_A_CHUNK}
            if not (result := self._first_compared(sizes, _WITH_CHUNKS, 0, [dim])).compared:
                yield f"a list with {dim} up to {result.case.size(dim)} was not compared: {_why(result)}"

    def _steps(self) -> None:
        space, steps = self.space, self.description.settings.steps
        turns = min(max([1 + space.profile.pairs, *space.listed.values()]), _MOST_CHOICES[self._profile])
        sizes = dict.fromkeys(space.lengths, 2)
        results = [self._first_compared(sizes, _EACH_STEP, turn, steps=steps) for turn in range(turns)]
        if not any(each.compared for each in results):
            raise DescriptionError(
                f"no case of {steps} steps could be compared: {_why(results[0])}. Describe inputs under "
                "which the state stays finite, or lower `steps`."
            )

    def _first_compared(
        self, sizes: dict[str, int], budget: Budget, turn: int, keep: Sequence[str] = (), steps: int = 0
    ) -> Attempt:
        """Attempt these sizes with the choices of this `turn` or, failing that, of other cases."""
        space = self.space
        bases = sorted((x for x in self.fitter.compared_cases if not x.steps), key=priority)[:_TRIES]
        for case in (_varied(space, space.plain(bases[0]), turn, steps), *map(space.plain, bases)):
            for dim, size in sizes.items():
                case = resized(case, dim, space.domains[dim].nearest(size))
            result = self.fitter.fit(self.fitter.reseeded(replace(case, steps=steps)), budget, keep)
            if result.compared:
                break
        return result


def _varied(space: Space, case: Case, turn: int, steps: int) -> Case:
    """The case with a turn's choices. Every second one starts at a later step, with positive inputs."""
    counters = [name for name, each in space.description.arguments.items() if isinstance(each.spec, Step)]
    options = {**case.options, **space.choices(turn), **dict.fromkeys(counters, turn % 2 * SCALAR_STEPS // 2)}
    case = replace(case, options={name: number for name, number in options.items() if number})
    has_one_sign = steps and turn % 2 and "positive" in space.factors[VALUES]
    return space.changed(case, VALUES, "positive") if has_one_sign else case


def _why(result: Attempt) -> str:
    if result.outcome is Outcome.UNDEFINED:
        return "it has no finite float64 result"
    return "it was refused" if result.refused else f"it was {result.outcome.value}"
