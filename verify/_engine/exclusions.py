"""Finds the setting that leaves out the cause of a failure, so that a sweep can go on without it."""

import ast
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

from kverify._core.names import LEADING, SAVED, SECOND, UPSTREAM, covers
from kverify._core.results import Exclusion
from kverify._describe.arguments import OneOf
from kverify._describe.description import Description
from kverify._describe.domains import Domain, read_domain
from kverify._describe.pair import Pair
from kverify._describe.settings import Names
from kverify._describe.shapes import NoSuchShape
from kverify._describe.specs import Dim, KnownFault, Without
from kverify._engine.hints import TILE, Passes, passing_precisions, reseeded
from kverify._engine.known_faults import Failure
from kverify._inputs.build import argument_elements, argument_shapes
from kverify._inputs.case import Case
from kverify._inputs.layouts import CONTIGUOUS, FAMILIES
from kverify._inputs.values import NEG_INF, NORMAL
from kverify._sweep.shrinking import plainer_cases
from kverify._sweep.space import Space, resized
from kverify.errors import DescriptionError

_DENSE = (CONTIGUOUS, "offset")  # the layouts that a kernel gets right if it ignores strides
_LEAST_BOUND = 32  # a fault that hides only below this size is no fault of large sizes
_STEPS = (TILE // 4, TILE, 2 * TILE, 4 * TILE)
_MOST_TILED = 2**20  # elements that whole tiles may add to a case: in three dims they would take minutes
_LOWER_BOUNDS = (2, 4, 16, 64)


@dataclass(frozen=True)
class Narrowing:
    """A change to a check: as the user would write it, and as a function of the description."""

    written: Sequence[Exclusion]
    apply: Callable[[Description], Description]


def narrowing_for(
    space: Space, failure: Failure, passes: Passes, passes_under: Callable[[Pair], bool | None]
) -> Narrowing | None:
    """The mildest change that avoids a shrunk failure, if there is one. `passes` reruns it otherwise."""
    description, finding = space.description, failure.finding
    if finding.kind == "overwritten":
        return _inplace(description, str(finding.tensor))
    if finding.is_stateful:
        return None
    return (
        _precision(description, failure, passes_under)
        or next(_plainer(space, failure, passes), None)
        or next(_sizes(space, failure, passes), None)
        or (None if failure.is_near_miss else _whole_tiles(space, failure.inputs.case, passes))
    )


def _setting(name: str, value: Callable[[Any], Any], *written: Exclusion) -> Narrowing:
    """`value` makes the setting's new value from its old one."""

    def apply(description: Description) -> Description:
        settings = replace(description.settings, **{name: value(getattr(description.settings, name))})
        return replace(description, pair=replace(description.pair, settings=settings))

    return Narrowing(written, apply)


def _written(setting: str, key: str | None, names: Names | Without) -> Exclusion:
    if isinstance(names, Without):
        return Exclusion(setting, key, "without", list(map(repr, names.names)))
    return Exclusion(setting, key, "only", list(map(repr, names)))


def _inplace(description: Description, tensor: str) -> Narrowing:
    name = UPSTREAM if covers(UPSTREAM, tensor) else tensor if tensor == SAVED else tensor.split(".")[0]
    written = Exclusion("inplace", None, "each", list(map(repr, (*description.settings.inplace, name))))
    return _setting("inplace", lambda old: (*old, name), written)


def _precision(
    description: Description, failure: Failure, passes_under: Callable[[Pair], bool | None]
) -> Narrowing | None:
    if (looser := next(passing_precisions(description.pair, failure, passes_under), None)) is None:
        return None
    return _setting(
        looser.setting, lambda _: looser.value, Exclusion(looser.setting, None, "is", [looser.source])
    )


def _plainer(space: Space, failure: Failure, passes: Passes) -> Iterator[Narrowing]:
    description, case = space.description, failure.inputs.case
    for (field, name), plainer in plainer_cases(space, case):
        if not (passes(plainer) and passes(reseeded(plainer))):
            continue
        if field == "layouts" and failure.finding.cause != "rounding":  # else it has passed by chance
            is_dense = case.layouts[name] in _DENSE
            left_out = [x for x in space.layouts[name] if is_dense == (x in _DENSE) and x != CONTIGUOUS]
            if FAMILIES[case.layouts[name]] in left_out:
                kept = tuple(x for x in space.layouts[name] if x not in left_out)
                yield _by_tensor(description, field, {name: kept})
        elif field == "values":
            old = description.settings.restriction(field, name)
            if isinstance(old, Without):
                yield _by_tensor(description, field, {name: Without(*old.names, case.values[name])})
            else:
                yield _by_tensor(description, field, {name: tuple(x for x in old if x != case.values[name])})
        elif field == "options":
            yield from _choices(description, name, case.options[name])
        elif field == "frozen":
            fault = KnownFault("wrong with a frozen input", tensor=failure.finding.tensor, frozen=case.frozen)
            yield _known(fault)


def plain_values(space: Space, failure: Failure) -> Narrowing | None:
    """For a rounding fault that has come back under another value pattern, as it would under most."""
    if not failure.inputs.case.values.keys() & space.patterns.keys():
        return None
    kept = {name: tuple(x for x in each if x in (NORMAL, NEG_INF)) for name, each in space.patterns.items()}
    entries = {name: each for name, each in kept.items() if each and each != space.patterns[name]}
    return _by_tensor(space.description, "values", entries) if entries else None


def _by_tensor(
    description: Description, setting: str, entries: Mapping[str, tuple[str, ...] | Without]
) -> Narrowing:
    """The whole setting is written out, since it does not merge entry by entry."""
    given = getattr(description.settings, setting) | entries
    return _setting(setting, lambda old: old | entries, *(_written(setting, *each) for each in given.items()))


def _choices(description: Description, name: str, number: int) -> Iterator[Narrowing]:
    """The first choice takes the place of the failing one, so that replay strings keep their meaning."""
    argument = description.arguments[name]
    if not isinstance(argument.spec, OneOf):
        return
    texts = list(map(repr, values := argument.spec.values))
    kept = tuple(values[0] if text == texts[number] else x for x, text in zip(values, texts, strict=True))
    written = Exclusion("args", name, "only", list(dict.fromkeys(map(repr, kept))))
    with suppress(SyntaxError, ValueError):
        ast.literal_eval(f"[{', '.join(written.items)}]")
        entry = {name: replace(argument, spec=OneOf(kept))}
        yield Narrowing([written], lambda old: replace(old, arguments=old.arguments | entry))


def _sizes(space: Space, failure: Failure, passes: Passes) -> Iterator[Narrowing]:
    """Restrictions of one dim that exclude the case, and under which its nearest neighbours pass."""
    case = failure.inputs.case
    dims = [dim for dim in space.domains if dim != LEADING and not case.example]
    for dim in (dim for dim in dims if dim not in space.free):
        others = (size for size in space.domains[dim].listed if size != case.size(dim))
        if kept := tuple(size for size in others if passes(resized(case, dim, size))):
            yield _dims({dim: Domain(listed=kept)})
    for make in (_bounds,) if failure.is_near_miss else (_multiples, _bounds):
        for dim in (dim for dim in dims if dim in space.free):
            for domain in make(space.domains[dim], case.size(dim), _unit(space, case, dim)):
                least = case.size(dim) if make is _bounds else domain.nearest(case.size(dim))
                sizes = {domain.nearest(least * times) for times in (1, 3)}
                if case.size(dim) not in domain and all(passes(resized(case, dim, n)) for n in sorted(sizes)):
                    # A fault that fades as the dim grows is no fault of ragged sizes.
                    ragged = resized(case, dim, space.domains[dim].nearest(max(sizes) + 1))
                    if make is _bounds or ragged.size(dim) in domain or not passes(ragged):
                        yield _dims({dim: domain})


def _whole_tiles(space: Space, case: Case, passes: Passes) -> Narrowing | None:
    """Multiples of a tile for several dims at once, as a kernel without masks needs."""
    shapes = [argument.shape for argument in space.description.arguments.values() if argument.shape]
    tiled = {dim for shape in shapes for dim in shape.dims_of_last(2)}
    dims = [dim for dim in space.free if dim in tiled and not case.example]

    def within(domains: Mapping[str, Domain], times: int = 1) -> Case:
        sizes = {dim: each.nearest(times * each.nearest(case.size(dim))) for dim, each in domains.items()}
        return replace(case, sizes={**case.sizes, **sizes})

    for step in _STEPS:
        found = {dim: x for dim in dims for x in _tiled(space.domains[dim], _unit(space, case, dim), step)}
        if len(found) < 2 or _elements(space, within(found)) > _elements(space, case) + _MOST_TILED:
            continue
        if passes(within(found)) and passes(within(found, 3)):
            for dim in list(found):
                if passes(within(fewer := {name: each for name, each in found.items() if name != dim})):
                    found = fewer
            return _dims(found) if len(found) > 1 else None
    return None


def _elements(space: Space, case: Case) -> float:
    try:
        return sum(argument_elements(space.description, case).values())
    except NoSuchShape:
        return math.inf


def _unit(space: Space, case: Case, dim: str) -> int:
    """The most indices of an axis that one of the dim stands for: 32 for G in "32*G". Tiles are of axes."""
    size = case.size(dim)
    larger = space.domains[dim].nearest(size + 1)
    try:
        old, new = (argument_shapes(space.description, resized(case, dim, n)) for n in (size, larger))
    except NoSuchShape:
        return 1
    growth = (b - a for name in old for a, b in zip(old[name], new[name], strict=True))
    return max(max(growth, default=1) // max(larger - size, 1), 1)


def _tiled(domain: Domain, unit: int, *steps: int) -> Iterator[Domain]:
    """For each step that needs a change, the sizes at which the dim's axis is a multiple of it."""
    multiples = dict.fromkeys(step // math.gcd(step, unit) for step in steps)
    return _changed(domain, *({"multiple_of": each} for each in multiples if each > 1))


def _multiples(domain: Domain, size: int, unit: int) -> Iterator[Domain]:
    yield from _tiled(domain, unit, *_STEPS)
    tile = TILE // math.gcd(TILE, unit)
    yield from _changed(domain, {"power_of_two": True}, {"power_of_two": True, "multiple_of": tile})


def _bounds(domain: Domain, size: int, unit: int) -> Iterator[Domain]:
    if size > _LEAST_BOUND:  # shrinking has left it one past a size that passes
        yield from _changed(domain, {"at_most": 1 << (size - 1).bit_length() - 1})
    else:
        bounds = dict.fromkeys(max(least // unit, 2) for least in _LOWER_BOUNDS)
        yield from _changed(domain, *({"at_least": least} for least in bounds if least > size))


def _changed(domain: Domain, *changes: dict[str, Any]) -> Iterator[Domain]:
    for change in changes:
        with suppress(DescriptionError):  # no size is left
            yield read_domain("", replace(domain.rule, **change), domain.rule.multiple_of)


def _dims(domains: dict[str, Domain]) -> Narrowing:
    def apply(old: Description) -> Description:
        return replace(old, domains=old.domains | domains, restricted_dims=(*old.restricted_dims, *domains))

    def written(dim: str, domain: Domain) -> Exclusion:
        if domain.listed:
            return Exclusion("dims", dim, "only", list(map(repr, domain.listed)))
        return Exclusion("dims", dim, "dim", _keywords(domain.rule, Dim()))

    return Narrowing([written(*each) for each in domains.items()], apply)


def whole_tensor(description: Description, failure: Failure) -> Narrowing | None:
    """For a fault that no kind of case avoids. A wrong output has none: it would leave nothing to check."""
    finding, grad = failure.finding, description.settings.grad
    if finding.stray_read is not None:
        return _known(KnownFault("reads out of bounds", stray_read=finding.stray_read))
    is_missing = finding.kind == "gradient" and not str(finding.tensor).startswith("grad.")
    if description.settings.grad_order > 1 and (is_missing or covers(SECOND, finding.tensor or "")):
        return _setting("grad_order", lambda _: 1, Exclusion("grad_order", None, "is", ["1"]))
    if is_missing:
        return _setting("grad", lambda _: False, Exclusion("grad", None, "is", ["False"]))
    name = (finding.tensor or "").removeprefix("grad.")
    if finding.is_stateful or name == (finding.tensor or "") or covers(UPSTREAM, finding.tensor or ""):
        return None

    def without(old: bool | tuple[str, ...] | Without) -> tuple[str, ...] | Without:
        if isinstance(old, tuple):
            return tuple(x for x in old if not covers(x, name))
        return Without(*(old.names if isinstance(old, Without) else ()), name)

    return _setting("grad", without, _written("grad", None, without(grad)))


def _known(fault: KnownFault) -> Narrowing:
    text = f"kv.KnownFault({', '.join([repr(fault.reason), *_keywords(fault, KnownFault(fault.reason))])})"
    return _setting(
        "known_faults", lambda old: (*old, fault), Exclusion("known_faults", None, "each", [text])
    )


def _keywords(value: Any, default: Any) -> list[str]:
    names = [each.name for each in fields(value)]
    return [f"{x}={getattr(value, x)!r}" for x in names if getattr(value, x) != getattr(default, x)]
