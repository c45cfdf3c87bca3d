"""The layouts and value patterns that each tensor of a check may get."""

from collections.abc import Mapping

from kverify._describe.description import Description
from kverify._describe.settings import EVERY, Settings
from kverify._describe.specs import Buffer, CuSeqlens, Tensor
from kverify._names import UPSTREAM, covers, unknown
from kverify._sweep.layouts import CONTIGUOUS, EXPANDED, LAYOUTS, layouts_for
from kverify._sweep.profiles import Profile
from kverify._sweep.values import NAN, NEG_INF, NORMAL, PATTERNS, admits
from kverify.errors import DescriptionError


def validate_narrowing(settings: Settings) -> None:
    for setting, kind, known in (("layouts", "layout", LAYOUTS), ("values", "value pattern", PATTERNS)):
        for chosen in getattr(settings, setting).values():
            if not chosen:
                raise DescriptionError(f"in the setting {setting}: name at least one of {', '.join(known)}.")
            for item in chosen:
                if item not in known:
                    raise DescriptionError(f"in the setting {setting}: {unknown(kind, item, known)}")


def _narrowed(given: Mapping[str, tuple[str, ...]], name: str) -> tuple[str, ...] | None:
    return given.get(name, given.get(EVERY))


def allowed_layouts(description: Description) -> dict[str, tuple[str, ...]]:
    ranks = {
        name: 3 if argument.shape is None or argument.shape.leading else len(argument.shape.sizes)
        for name, argument in description.arguments.items()
        if argument.is_tensor
    }
    if description.has_gradients:
        ranks[UPSTREAM] = 3
    allowed = {}
    for name, rank in ranks.items():
        narrowed = _narrowed(description.settings.layouts, name) or LAYOUTS
        argument = description.arguments.get(name)
        # Expanding changes the values, and a write to an expanded tensor has no meaning.
        structured = argument is not None and (
            argument.build is not None or isinstance(argument.spec, CuSeqlens | Buffer)
        )
        written = any(covers(name, declared) for declared in description.settings.inplace)
        allowed[name] = tuple(
            layout
            for layout in layouts_for(rank)
            if layout in narrowed and not (layout == EXPANDED and (structured or written))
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
        narrowed = _narrowed(description.settings.values, name)
        usual = [pattern for pattern in PATTERNS if pattern != NAN or profile.extremes]
        allowed[name] = tuple(
            pattern
            for pattern in narrowed or usual
            if admits(spec, pattern) and not (name == UPSTREAM and pattern in (NEG_INF, NAN))
        ) or (NORMAL,)
    return allowed
