"""Compared cases, run again in other gradient modes, after earlier calls, in each config, or compiled.

Starting from cases that were compared avoids the kernel's refusals.
"""

import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from kverify._core.names import LEADING, UPSTREAM
from kverify._inputs.case import Case
from kverify._inputs.layouts import FAR
from kverify._inputs.values import NORMAL
from kverify._sweep.space import VALUES, Space
from kverify._triton import Launches

# The arguments take the patterns of each in turn. Products of the last pair are far past a finite mask, such
# as -1e4. Those of two huge ones are too, but there fp32's rounding leaves a softmax's result unknown.
_EXTREMES = (("huge",), ("tiny",), ("opposed",), ("huge", "large"))
_MOST_CHOICES = 4
_WARM_UP = 12  # calls at one shape, after which a wrapper may take another path


@dataclass
class AutotunedCases:
    """The compared cases that launched one set of autotuned kernels."""

    configs: int = 0  # the most that one of those kernels has
    cases: list[Case] = field(default_factory=list)


@dataclass
class Tunings:
    """What the compared cases have shown of the kernels' autotuners."""

    groups: dict[frozenset[str], AutotunedCases] = field(default_factory=dict)  # by the configs on offer
    # By a tuner and one of its keys, and then by the configs that pruning left: the first case with those.
    by_key: dict[Hashable, dict[frozenset[str], Case]] = field(default_factory=dict)

    def add(self, case: Case, launches: Launches) -> None:
        if any(len(tuner.configs) > 1 for tuner, _ in launches.tuned) and case.after is None:
            group = self.groups.setdefault(launches.coverage.configs, AutotunedCases())
            group.configs = max(group.configs, launches.configs)
            group.cases.append(case)
            for key, configs in launches.offered.items():
                self.by_key.setdefault(key, {}).setdefault(configs, case)

    def with_stale_configs(self) -> Iterator[Case]:
        """Cases that come after another with the same key, whose configs their own pruning would drop."""
        for cases in self.by_key.values():
            pairs = [(a, b) for a, b in itertools.permutations(cases, 2) if not a <= b]
            # Those whose sizes lie furthest apart, in each direction.
            pairs.sort(
                key=lambda pair: (
                    math.prod(cases[pair[0]].all_sizes) / (math.prod(cases[pair[1]].all_sizes) or 1)
                )
            )
            for first, second in dict.fromkeys(pairs[:1] + pairs[-1:]):
                earlier = cases[first]
                earlier = Case(
                    earlier.dtype, earlier.sizes, earlier.leading, earlier.layouts, options=earlier.options
                )
                yield from (replace(cases[second], after=earlier, config=n) for n in range(len(first)))


def variants(
    space: Space,
    compared: Sequence[Case],
    outputs: Sequence[str],
    tuned: Tunings,
    device: str,
) -> list[Case]:
    """The variants to run. `outputs` are the differentiable ones."""
    if not compared:
        return []
    profile = space.profile
    if space.lengths:  # of a list of results, the first two stand for all
        outputs = [name for name in outputs if not re.search(r"\.(\d\d+|[2-9])$", name)]
    best = sorted(compared, key=priority)[: 8 * profile.variants]
    turn = itertools.cycle(best)
    cases = [replace(next(turn), no_grad=True) for _ in range(profile.variants)]
    for _ in range((profile.variants + 1) // 2):
        cases += [replace(next(turn), frozen=names) for names in _omissions(space.description.differentiable)]
        cases += [replace(next(turn), unused=names) for names in _omissions(outputs)]
    if space.description.settings.grad_order > 1:  # a usual penalty has a constant upstream, and one gradient
        gradients = [f"grad.{name}" for name in space.description.differentiable]
        cases += [replace(next(turn), frozen=(UPSTREAM,)) for _ in range(profile.variants)]
        cases += [replace(next(turn), unused=names) for names in _omissions(gradients)]
    cases += [replace(next(turn), earlier_calls=1, no_grad=no_grad) for no_grad in (False, True)]
    if outputs and space.description.settings.kernel_backward is None:
        cases.append(replace(next(turn), interleaved=True))
    if profile.pairs:
        cheapest = min(best, key=lambda case: math.prod(case.all_sizes))
        cases.append(replace(cheapest, earlier_calls=_WARM_UP))
    cases += itertools.islice(tuned.with_stale_configs(), 8 * profile.variants)
    for group in tuned.groups.values():
        # Each config meets a ragged case and, with pairs, one that is large enough for several of its blocks.
        ragged = itertools.cycle(sorted(group.cases, key=priority)[: 4 * profile.variants])
        large = itertools.cycle(_largest(space, group.cases) if profile.pairs else ())
        cases += [replace(next(ragged), first_call=True) for _ in range(profile.variants)]
        for config in range(group.configs if group.configs > 1 else 0):
            cases += [replace(case, config=config) for case in (next(ragged), *itertools.islice(large, 1))]
    if profile.pairs:
        cases += [replace(case, compiled=True) for case in _to_compile(space, compared, best[0])]
        cases += _options_at_the_extremes(space, best[0])
    if profile.extremes and device == "cuda" and best[0].dtype.itemsize == 2:  # 8 GiB for each
        padded = [name for name, layouts in space.layouts.items() if "padded" in layouts]
        cases += [replace(best[0], layouts={name: FAR}) for name in padded]
    return cases


def likeliest_first(space: Space, compared: Sequence[Case]) -> list[int]:
    """The cases' indices, with those first that are likeliest to show a fault."""
    if not compared:
        return []
    first = [min(compared, key=priority), *_largest(space, compared)]
    return list(dict.fromkeys([*map(compared.index, first), *range(len(compared))]))


def priority(case: Case) -> tuple[int, ...]:
    """A sort key, low for the cases that show most: no dim of 1, normal values, several ragged blocks."""
    return extreme_sizes(case), len(case.values), sum(size % 16 == 0 or size < 16 for size in case.all_sizes)


def extreme_sizes(case: Case) -> int:
    return sum(not 2 <= size <= 1024 for size in case.all_sizes)


def _options_at_the_extremes(space: Space, usual: Case) -> Iterator[Case]:
    """Each choice with extreme values in all tensors: the covering set may use one tensor, or size 1."""
    for patterns in (each for each in _EXTREMES if set(each) <= set(space.factors[VALUES])):
        given = zip(space.patterns, itertools.cycle(map(space.values, patterns)))
        values = {name: each[name] for name, each in given if each[name] != NORMAL}
        for turn in range(min(max(space.listed.values(), default=0), _MOST_CHOICES)):
            options = {name: choice for name, choice in space.choices(turn).items() if choice}
            yield replace(usual, values=values, options=options)


def _omissions(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Ways to leave some of `names` out: all but each one, and each one."""
    if len(names) < 2:
        return []
    others = [tuple(other for other in names if other != name) for name in names]
    return list(dict.fromkeys([*others, *((name,) for name in names)]))


def _largest(space: Space, compared: Sequence[Case]) -> list[Case]:
    """For each dim, a case in which it is largest."""
    return [max(compared, key=lambda case: (case.size(dim), -len(case.values))) for dim in space.domains]


def _to_compile(space: Space, compared: Sequence[Case], usual: Case) -> Iterator[Case]:
    """The few cases to compile, as that is slow: a usual one, the largest, and one for each other choice."""
    largest = zip(space.domains, _largest(space, compared), strict=True)
    chosen = [usual, *(case for dim, case in largest if dim != LEADING)]
    yield from chosen
    seen = {(name, case.options.get(name, 0)) for case in chosen for name in space.description.arguments}
    listed = [name for name, argument in space.description.arguments.items() if not argument.is_scalar]
    for case in sorted(compared, key=priority):
        if not (options := {(name, case.options.get(name, 0)) for name in listed}) <= seen:
            seen |= options
            yield case
