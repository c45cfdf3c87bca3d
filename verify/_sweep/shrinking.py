"""Shrinks a failing case.

Hypothesis can shrink only what it drew itself, and most failures come from the covering set. A case is a
handful of independent fields, so a greedy walk over them does the job in a few dozen runs.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kverify._core.names import LEADING
from kverify._inputs.case import Case, encode
from kverify._inputs.layouts import CONTIGUOUS
from kverify._inputs.values import NORMAL
from kverify._sweep.space import Space, resized

_MAX_ATTEMPTS = 200
_PLAIN_MODE: dict[str, Any] = {"frozen": (), "unused": (), "no_grad": False, "first_call": False, "config": 0}
_SIZES = sorted({1, 2, 3} | {2**power + extra for power in range(2, 21) for extra in (0, 1)})


def shrink(space: Space, case: Case, fails: Callable[[Case], bool]) -> Case:
    """The simplest case found that still `fails`."""
    tried = {encode(case)}
    while True:
        for candidate in _simpler(space, case):
            if len(tried) > _MAX_ATTEMPTS:
                return case
            if (key := encode(candidate)) not in tried:
                tried.add(key)
                if fails(candidate):
                    case = candidate
                    break
        else:
            return case


def plainer_cases(space: Space, case: Case) -> Iterator[tuple[tuple[str, str], Case]]:
    """Each case that is plainer in one field, with that field and the tensor or option that it concerns."""
    for name in case.layouts:
        if CONTIGUOUS in space.layouts.get(name, ()):
            yield ("layouts", name), replace(case, layouts=_without(case.layouts, name))
    for name in case.values:
        if NORMAL in space.allowed_values.get(name, ()):
            yield ("values", name), replace(case, values=_without(case.values, name))
    for name in case.options:
        yield ("options", name), replace(case, options=_without(case.options, name))
    plain: dict[str, Any] = {**_PLAIN_MODE, "interleaved": False, "after": None}
    for field, value in plain.items():
        if getattr(case, field) != value:
            yield (field, ""), replace(case, **{field: value})


def _simpler(space: Space, case: Case) -> Iterator[Case]:
    if case.example:  # its options and scales come with its name
        return
    yield replace(case, compiled=False)
    yield replace(case, **_PLAIN_MODE)
    yield from (replace(case, steps=steps) for steps in (0, *_SIZES[1:]) if steps < case.steps)
    for dim in sorted(space.domains, key=case.size, reverse=True):  # small cases make the rest cheap
        yield from (smaller for smaller in _smaller(space, case, dim) if smaller.size(dim) <= 3)
    yield from (plainer for _, plainer in plainer_cases(space, case))
    if LEADING in space.domains and case.leading:
        yield replace(case, leading=case.leading[1:])
        yield replace(case, leading=case.leading[:-1])
    for leading in space.description.leading or ():
        if (len(leading), leading) < (len(case.leading), case.leading):
            yield replace(case, leading=leading)
    for dim in sorted(space.domains, key=case.size, reverse=True):
        yield from _smaller(space, case, dim)


def _smaller(space: Space, case: Case, dim: str) -> Iterator[Case]:
    domain, size = space.domains[dim], case.size(dim)
    for wanted in domain.listed or _SIZES:
        if (smaller := domain.nearest(wanted)) < size:
            yield resized(case, dim, smaller)


def _without(mapping: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key != name}
