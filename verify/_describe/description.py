"""Validates `args` and the settings together, into what a sweep needs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from kverify._describe.arguments import Argument, read_argument
from kverify._describe.calls import split_arguments, validate_by_name, wanted_names
from kverify._describe.domains import Domain, read_domain, read_leading
from kverify._describe.pair import Pair, make_pair
from kverify._describe.settings import Settings, declarations, read_dtypes, read_settings
from kverify._describe.specs import Dim, Tensor
from kverify._names import LEADING, UPSTREAM, unknown
from kverify.errors import DescriptionError


@dataclass(frozen=True)
class Description:
    pair: Pair
    arguments: dict[str, Argument]  # in the order of the reference's parameters
    build_order: tuple[str, ...]
    domains: dict[str, Domain]
    leading: tuple[tuple[int, ...], ...] | None  # None without "...", and empty where it is not narrowed

    @property
    def settings(self) -> Settings:
        return self.pair.settings

    @property
    def differentiable(self) -> list[str]:
        """The arguments whose gradients are checked."""
        return [
            name
            for name, argument in self.arguments.items()
            if isinstance(argument.spec, Tensor)
            and argument.is_float
            and argument.spec.grad
            and self.settings.checks_gradient(name)
        ]

    def declarations(self) -> list[str]:
        """Everything that narrows the sweep or loosens the tolerance."""
        said = [f"{name} {domain}" for name, domain in self.domains.items() if domain != Domain()]
        if self.leading:
            said.append("the leading dims are " + " or ".join(map(str, self.leading)))
        for name, argument in self.arguments.items():
            if isinstance(spec := argument.spec, Tensor):
                limits = {"sign": spec.sign, "low": spec.low, "high": spec.high, "scale": spec.scale}
                shown = [f"{k}={v:g}" for k, v in limits.items() if v is not None and (k, v) != ("scale", 1)]
                said += [f"{name}: {', '.join(shown)}"] * bool(shown)
                said += [f"{name}: no gradient"] * (not spec.grad and self.settings.grad is not False)
        return said + declarations(self.settings)


def describe(
    kernel: Callable[..., Any], reference: Callable[..., Any], given: Mapping[str, Any]
) -> Description:
    args = given.get("args")
    settings = read_settings({name: value for name, value in given.items() if name != "args"})
    if not isinstance(args, Mapping) or not args:
        raise DescriptionError(
            "the reference's arguments are not described. Pass args={'x': '... D', ...}, "
            "or decorate the reference with @kv.op(args=...)."
        )
    read = {name: read_argument(name, value) for name, value in args.items()}
    positional, keywords = split_arguments(reference, list(read), kernel)
    arguments = {name: read[name] for name in [*positional, *keywords]}
    domains = _domains(arguments, settings)
    pair = make_pair(kernel, reference, positional, keywords, settings, domains)
    for name, argument in arguments.items():
        if argument.build is not None:
            scope = dict.fromkeys([*domains, *arguments, *pair.defaults, "dtype"])
            validate_by_name(f"the function that builds {name}", argument.build, scope)
    leading = None
    if any(argument.shape and argument.shape.leading for argument in arguments.values()):
        leading = read_leading(settings.dims[LEADING]) if LEADING in settings.dims else ()
    description = Description(pair, arguments, _build_order(arguments), domains, leading)
    _validate_examples(description)
    return description


def describe_reference(reference: Callable[..., Any], given: Mapping[str, Any]) -> Description:
    """Validate an op, which has no kernel yet."""
    return describe(lambda *args, **kwargs: None, reference, given)


def _domains(arguments: Mapping[str, Argument], settings: Settings) -> dict[str, Domain]:
    shapes = [shape for argument in arguments.values() for shape in (argument.shape, argument.bound) if shape]
    names = [name for shape in shapes for name in shape.dims]
    for argument in arguments.values():  # a dim that only a build function uses is declared by `dims`
        if argument.build is not None:
            names += [name for name in wanted_names(argument.build) if name in settings.dims]
    known = list(dict.fromkeys(names + [LEADING] * any(shape.leading for shape in shapes)))
    for name in settings.dims:
        if name not in known:
            raise DescriptionError(f"in the setting dims: {unknown('dim', name, known)}")
    return {
        name: read_domain(
            name, settings.dims.get(name, Dim()), math.lcm(*(s.divisors.get(name, 1) for s in shapes))
        )
        for name in names
    }


def _build_order(arguments: Mapping[str, Argument]) -> tuple[str, ...]:
    needs = {
        name: [other for other in wanted_names(argument.build) if other in arguments and other != name]
        for name, argument in arguments.items()
        if argument.build is not None
    }
    try:
        built = [name for name in TopologicalSorter(needs).static_order() if name in needs]
    except CycleError as error:
        raise DescriptionError(
            f"these arguments are built from each other: {' -> '.join(error.args[1])}."
        ) from None
    return (*(name for name in arguments if name not in needs), *built)


def _validate_examples(description: Description) -> None:
    dims = [*description.domains, *[LEADING] * (description.leading is not None)]
    tensors = [name for name, argument in description.arguments.items() if argument.is_float]
    for title, example in description.settings.examples.items():
        for kind, names, known in (
            ("dim", example.dims, dims),
            ("argument", example.options, list(description.arguments)),
            ("tensor", example.scales, [*tensors, UPSTREAM]),
        ):
            for name in names:
                if name not in known:
                    raise DescriptionError(f"in the example {title!r}: {unknown(kind, name, known)}")
        if missing := [name for name in dims if name not in example.dims]:
            raise DescriptionError(f"the example {title!r} gives no size for {', '.join(missing)}.")
        for name, size in example.dims.items():
            if name == LEADING:
                read_leading(size)
            elif type(size) is not int or size < 0:
                raise DescriptionError(f"in the example {title!r}, {name} must be one size, not {size!r}.")
        if example.dtypes is not None:
            read_dtypes(example.dtypes)
