"""The layouts and value patterns that each tensor of a check may get."""

import torch

from kverify._core.names import UPSTREAM, unknown
from kverify._describe.arguments import Argument, Metadata
from kverify._describe.description import Description
from kverify._describe.settings import ALL_TENSORS, Settings, allowed_by, names_in
from kverify._describe.shapes import Shape
from kverify._describe.specs import NUMEL, BlockTable, Buffer, CuSeqlens, Index, Tensor, Without
from kverify._inputs.layouts import CONTIGUOUS, EXPANDED, LAYOUTS, layouts_for
from kverify._inputs.values import EVERY_PATTERN, INTEGER_PATTERNS, NANS, NON_FINITE, NORMAL, PATTERNS, admits
from kverify._sweep.profiles import Profile
from kverify.errors import DescriptionError


def validate_restrictions(settings: Settings) -> None:
    for setting, kind, known in (("layouts", "layout", LAYOUTS), ("values", "value pattern", EVERY_PATTERN)):
        for chosen in getattr(settings, setting).values():
            if not allowed_by(chosen, known):
                raise DescriptionError(f"in the setting {setting}: name at least one of {', '.join(known)}.")
            for item in names_in(chosen):
                if item not in known:
                    raise DescriptionError(f"in the setting {setting}: {unknown(kind, item, known)}")


def tensor_ranks(description: Description) -> dict[str, int]:
    """The most dims that each tensor has in a case. Where that is not known, enough for every layout."""
    leading = max(map(len, description.leading or ()), default=3)
    ranks = {
        name: _rank(argument.shape, leading)
        for name, argument in description.arguments.items()
        if argument.is_tensor
    }
    if description.has_gradients:
        ranks[UPSTREAM] = max([3, *ranks.values()])
    return ranks


def allowed_layouts(description: Description) -> dict[str, tuple[str, ...]]:
    allowed = {}
    for name, rank in tensor_ranks(description).items():
        restricted = allowed_by(description.settings.restriction("layouts", name), LAYOUTS)
        argument = description.arguments.get(name)
        if argument and isinstance(argument.spec, Metadata) and name not in description.settings.layouts:
            restricted = (CONTIGUOUS,)
        # Expanding changes the values, and a write to an expanded tensor has no meaning.
        structured = argument is not None and _has_structure(argument)
        written = description.may_write(name)
        dense = min(argument.dense, rank) if argument else 0
        allowed[name] = tuple(
            layout
            for layout in layouts_for(rank, dense)
            if layout in restricted and not (layout == EXPANDED and (structured or written))
        ) or (CONTIGUOUS,)
    return allowed


def allowed_patterns(description: Description, profile: Profile) -> dict[str, tuple[str, ...]]:
    specs = {
        name: argument.spec
        for name, argument in description.arguments.items()
        if isinstance(argument.spec, Tensor) and argument.is_float and argument.build is None
    }
    if description.has_gradients:
        specs[UPSTREAM] = Tensor()
    allowed = {}
    for name, spec in specs.items():
        restricted = description.settings.restriction("values", name)
        usual = [pattern for pattern in PATTERNS if pattern not in NANS or profile.extremes]
        allowed[name] = tuple(
            pattern
            for pattern in allowed_by(restricted, usual)
            if pattern in PATTERNS
            and admits(spec, pattern)
            and not (name == UPSTREAM and pattern in NON_FINITE)
        ) or (NORMAL,)
    return allowed


def allowed_integer_patterns(description: Description) -> dict[str, tuple[str, ...]]:
    """Each integer tensor's patterns. A `values` for all tensors counts if it names an integer pattern."""
    given = description.settings.values
    general = given.get(ALL_TENSORS, Without())
    usual = Without() if set(names_in(general)) <= set(PATTERNS) else general
    return {
        name: tuple(each for each in INTEGER_PATTERNS if each in allowed_by(given.get(name, usual), [each]))
        or (NORMAL,)
        for name, argument in description.arguments.items()
        if isinstance(argument.spec, Tensor)
        and not (argument.is_float or argument.build or argument.spec.dtype == torch.bool)
    }


def _has_structure(argument: Argument) -> bool:
    spec = argument.spec
    is_ordered = isinstance(spec, CuSeqlens | BlockTable) or (isinstance(spec, Index) and spec.distinct)
    return is_ordered or isinstance(spec, Buffer) or bool(argument.build or argument.tied_to)


def _rank(shape: Shape | None, leading: int) -> int:
    if shape is None or shape.text == NUMEL:
        return 3
    return max(len(shape.sizes) + leading, 3) if shape.leading else len(shape.sizes)
