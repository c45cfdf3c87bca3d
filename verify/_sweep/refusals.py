"""Learns what a wrapper accepts, so that one thing that it refuses does not hide the others.

A row of the covering set changes many things at once, and its refusal says nothing of which was the cause.
So each level that only such rows had is tried again alone, on a case that the wrapper is known to accept.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kverify._describe.domains import Domain
from kverify._describe.specs import Dim
from kverify._inputs.case import Case, Outcome
from kverify._sweep.budgeting import Attempt, Fitter
from kverify._sweep.profiles import CAP
from kverify._sweep.space import EXCLUSIVE, FOCUS, RANK, VALUES, Factor, FactorLevel, LevelRow, resized
from kverify._sweep.variants import extreme_sizes, priority

# Sizes to try where nothing has been accepted yet: for the last dims, and for the others.
_ROUND = [(64, 2), (128, 2), (64, 8), (128, 16), (64, 64), (128, 128), (256, 2), (16, 16), (1024, 2)]
_ROUND += [(256, 256), (512, 512), (4096, 2)]
_ROUND_PAIRS = (128, 64, 32, 16)
_BASE_CASES = 3  # accepted cases on which a level must be refused, before it counts as the cause
_NEAR = 2.5  # times the elements of the smallest of those
_SEARCHED = 12  # compared cases among which those are looked for


def accepted_domain(domain: Domain, sizes: Sequence[int]) -> Domain:
    """The part of a dim's domain that has what all these accepted sizes have in common."""
    sizes = [size for size in sizes if size]
    if domain.listed or not sizes:
        return domain
    powers = all(size & (size - 1) == 0 for size in sizes) and len(set(sizes)) > 2
    step = math.lcm(math.gcd(*sizes), domain.rule.multiple_of)
    powers = powers or domain.rule.power_of_two
    return Domain(Dim(at_least=min(sizes), at_most=max(sizes), multiple_of=step, power_of_two=powers))


class Refusals:
    """Finds the levels that a wrapper refuses. `note` each row of the covering set, then `isolate` them."""

    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.space = fitter, fitter.space
        self.base_cases: list[Case] = []  # accepted, with plain layouts and values, in order of `priority`
        self.refused_alone: dict[FactorLevel, Outcome] = {}  # levels compared on no base case
        self._has_refusal = False
        self._accepted: set[FactorLevel] = set()
        self._turns = itertools.count()

    def note(self, row: LevelRow, result: Attempt) -> None:
        if result.refused:
            self._has_refusal = True
        elif result.compared:
            # Along a dim of 1 a stride means nothing, and a wrapper takes any.
            is_real = min(result.case.all_sizes, default=2) > 1
            self._accepted.update(each for each in row.items() if is_real or each[0].kind != "layout")

    def isolate(self) -> bool:
        """Try alone each level not yet accepted. False if nothing was refused, or nothing accepted."""
        if not self._has_refusal or not self._find_base_cases():
            return False
        for factor, level in self.space.levels:
            if factor not in (FOCUS, RANK) and (factor, level) not in self._accepted:
                self._try_alone((factor, level))
        self._try_together()
        return True

    def domains(self) -> dict[str, Domain]:
        """Each dim's domain, restricted to what the compared cases have in common."""
        compared = self.fitter.compared_cases
        return {
            name: accepted_domain(domain, [case.size(name) for case in compared if case.has_dim(name)])
            for name, domain in self.space.domains.items()
        }

    def on_accepted_shape(self, case: Case) -> Attempt | None:
        """Attempt a refused case again with sizes that were accepted. Each call takes the next ones."""
        if not self._find_base_cases():
            return None
        turn = next(self._turns)
        bases = sorted(self.base_cases, key=lambda base: base.options != case.options)
        alike = [base for base in bases if base.options == bases[0].options]
        base = alike[turn % len(alike)]
        return self.fitter.attempt(replace(case, sizes=base.sizes, leading=base.leading), CAP)

    def _find_base_cases(self) -> bool:
        if self.base_cases:
            return True
        for case in self._candidates():
            if len(self.base_cases) == _BASE_CASES:
                break
            is_new = all((case.sizes, case.leading) != (each.sizes, each.leading) for each in self.base_cases)
            if is_new and self.fitter.attempt(self.fitter.reseeded(case), CAP).compared:
                self.base_cases.append(case)
        self.base_cases.sort(key=priority)
        return bool(self.base_cases)

    def _candidates(self) -> Iterator[Case]:
        """Possible base cases: compared ones with no dim of 1, then round sizes, then any compared one."""
        space = self.space
        compared = sorted(self.fitter.compared_cases, key=lambda case: priority(replace(case, values={})))
        plain = [space.plain(case) for case in compared[:_SEARCHED]]
        moderate = [case for case in plain if not extreme_sizes(case)]
        yield from (case for case in moderate if priority(case) <= priority(plain[0]))
        yield from moderate
        for turn, sizes in itertools.product(range(max([1, *space.listed.values()])), self._round_sizes()):
            if self.base_cases or turn == _BASE_CASES:
                break
            rank = int(space.factors.get(RANK, (0,))[0])
            blank = Case(self.fitter.dtype, {})
            yield space.plain(space.assemble(blank, sizes, rank, {}, {}, space.choices(turn)))
        yield from (larger for case in plain if (larger := self._without_ones(case)) != case)
        yield from plain
        if not self.base_cases:  # the plainest values or layouts are not accepted
            yield from compared[:_SEARCHED]

    def _round_sizes(self) -> Iterator[dict[str, int]]:
        """Sizes with round last dims: first with the others all alike, then with one of them round too."""
        domains, inner = self.space.domains, self.space.innermost
        for last, other in _ROUND:
            yield {name: each.nearest(last if name in inner else other) for name, each in domains.items()}
        for size, chosen in itertools.product(_ROUND_PAIRS, self.space.outer):
            round_dims = (*inner, chosen)
            yield {name: each.nearest(size if name in round_dims else 2) for name, each in domains.items()}

    def _without_ones(self, case: Case) -> Case:
        """The case with 2 in place of each 1, since a stride means nothing along a dim of 1."""
        for name, domain in self.space.domains.items():
            if case.size(name) == 1 and case.has_dim(name):
                case = resized(case, name, domain.nearest(2))
        return case

    def _try_alone(self, choice: FactorLevel) -> None:
        outcomes: Counter[Outcome] = Counter()
        for case in self._changed_in(choice):
            result = self.fitter.attempt(self.fitter.reseeded(case), self.space.profile.large_budget)
            if result.outcome is Outcome.OVERSIZED and (
                choice[0].kind != "dim" or self._is_near_a_base(case)
            ):
                result = self.fitter.attempt(result.case, CAP)
            if result.compared:
                return
            outcomes[result.outcome] += 1
        if outcomes and Outcome.OVERSIZED not in outcomes:
            self.refused_alone[choice] = outcomes.most_common(1)[0][0]

    def _is_near_a_base(self, case: Case) -> bool:
        """Whether it is hardly larger than an accepted case, which may itself be past the budget."""
        elements = [sum(self.fitter.elements(each).values()) for each in (case, *self.base_cases)]
        return elements[0] <= _NEAR * min(elements[1:])

    def _changed_in(self, choice: FactorLevel) -> Iterator[Case]:
        """The base cases, each changed to this one level."""
        space, (factor, level) = self.space, choice
        if factor.kind == "dim":
            base = min(self.base_cases, key=lambda case: math.prod(case.all_sizes))
            if base.has_dim(factor.name):
                sizes = space.classes[factor.name][level]
                if level in EXCLUSIVE and level != "empty":
                    yield space.changed(base, factor, sizes[-1])
                yield from (space.changed(base, factor, size) for size in sizes)
        elif factor == VALUES:
            for focus in space.factors[FOCUS]:
                yield space.changed(self.base_cases[0], factor, level, str(focus))
        else:
            yield from (space.changed(base, factor, level) for base in self.base_cases)

    def _try_together(self) -> None:
        """Give each refused layout to all its tensors at once: a wrapper may need equal strides."""
        refused: dict[str, list[Factor]] = {}
        for factor, level in self.refused_alone:
            if factor.kind == "layout":
                refused.setdefault(str(level), []).append(factor)
        for layout, factors in refused.items():
            if len(factors) > 1:
                base, layouts = self.base_cases[0], {factor.name: layout for factor in factors}
                case = replace(base, layouts={**base.layouts, **layouts})
                self.fitter.attempt(self.fitter.reseeded(case), CAP)
