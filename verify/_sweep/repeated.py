"""The cases in which a random kernel is called many times.

Statistics that pool a tensor need many elements, and those of one element need many calls.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum

from kverify._describe.arguments import OneOf
from kverify._inputs.case import Case
from kverify._inputs.values import NEG_INF
from kverify._sweep.budgeting import Fitter
from kverify._sweep.space import VALUES, Space, resized
from kverify._sweep.variants import priority
from kverify._torch.budget import Budget

_FEW_CALLS, _MANY_CALLS = 4, 48
_LONG, _SHORT, _ROW = 2**17, 3, 33
_LONGEST_ROW = 1024
_MOST_CHOICES = 3
_POOLED = {False: Budget(2**15), True: Budget(2**17)}  # by whether the profile covers pairs
_SMALL = Budget(2**11)
# For a sampler, these make a few results likely and the rest impossible.
_PEAKED = ("huge", NEG_INF)


class DrawKind(IntEnum):
    """What a reference draws. A later kind takes more cases."""

    MASKS = 0  # with an element for each of a result's
    HIDDEN_MASKS = 1  # as inside attention
    SAMPLES = 2  # anything else


def run_repeated(fitter: Fitter, space: Space, kind: DrawKind) -> None:
    """Run them, if any case was compared."""
    if not fitter.compared:
        return
    samples = kind is DrawKind.SAMPLES
    usual = space.plain(min(fitter.compared_cases, key=priority))
    budget, dims = _POOLED[space.profile.pairs], [dim for dim in space.domains if usual.has_dim(dim)]
    turns = max(min(max(space.listed.values(), default=1), _MOST_CHOICES), 1)

    def run(case: Case, draws: int, turn: int, budget: Budget, keep: Sequence[str] = ()) -> None:
        options = {name: n for name, n in {**case.options, **space.choices(turn)}.items() if n}
        case = _past_options(space, fitter.reseeded(replace(case, draws=draws, options=options)), keep)
        if not fitter.fit(_within(fitter, space, case, budget, keep), budget, keep, space).compared:
            fitter.fit(replace(case, sizes=usual.sizes, leading=usual.leading), budget, space=space)

    small = _sized(space, usual, dims)
    for turn in range(turns):
        run(small, _MANY_CALLS, turn, _SMALL)
    # A sampler has one result for each row, so it takes more calls to have as many.
    calls = _FEW_CALLS * (8 if samples else 1)
    for turn in range(max(turns, len(dims))) if dims else ():
        for long in dims if samples else [dims[turn % len(dims)]]:
            run(_sized(space, usual, dims, long), calls, turn, budget, [long])
    if kind is DrawKind.HIDDEN_MASKS and "positive" in space.factors[VALUES]:
        # Only terms of one sign show the draws that a sum shares, as attention's tiles of keys may.
        positive = space.changed(usual, VALUES, "positive")
        for turn, long in enumerate(dim for dim in dims if dim in space.free):
            run(_sized(space, positive, dims, long), calls, turn, budget, [long])
    patterns = [each for each in _PEAKED if each in space.factors[VALUES]] if samples else []
    for turn in range(turns):
        for pattern in patterns:
            run(
                space.changed(_sized(space, usual, dims, dims[0]) if dims else usual, VALUES, pattern),
                2,
                turn,
                _SMALL,
            )


def _sized(space: Space, case: Case, dims: Sequence[str], long: str | None = None) -> Case:
    for dim in dims:
        size = _LONG if dim == long else _ROW if dim in space.innermost else _SHORT
        case = resized(case, dim, space.domains[dim].nearest(size))
    return case


def _past_options(space: Space, case: Case, long: Sequence[str]) -> Case:
    """The case with rows longer than its integer options, so that a top-k cuts something off."""
    listed = {name: x for name, x in space.description.arguments.items() if isinstance(x.spec, OneOf)}
    options = (each.option(case.options.get(name, 0)) for name, each in listed.items())
    size = max((x for x in options if type(x) is int and x < _LONGEST_ROW), default=0) * 5 // 4
    for dim in space.innermost:
        if dim not in long and case.has_dim(dim) and case.size(dim) < size:
            case = resized(case, dim, space.domains[dim].nearest(size))
    return case


def _within(fitter: Fitter, space: Space, case: Case, budget: Budget, long: Sequence[str]) -> Case:
    """The case with its long dim cut to the budget, so that the others keep their sizes."""
    for dim in long:
        while (most := max(fitter.elements_if_any(case).values(), default=0)) > budget.elements:
            size = case.size(dim)
            wanted = max(size * budget.elements // most - 1, size // 2)
            if (smaller := space.domains[dim].nearest(wanted)) >= size:
                break
            case = resized(case, dim, smaller)
    return case
