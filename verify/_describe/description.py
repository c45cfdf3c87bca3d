"""Validates `args` and the settings together, into what a sweep needs."""

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import torch

from kverify._core.names import LEADING, UPSTREAM, covers, unknown
from kverify._describe import declarations
from kverify._describe.arguments import Argument, OneOf, read_argument, validate_ties
from kverify._describe.calls import (
    CallPlan,
    plan_calls,
    require_function,
    required_names,
    split_arguments,
    validate_by_name,
)
from kverify._describe.constructors import plan_construction
from kverify._describe.domains import Domain, read_domain, read_leading, validate_size_limit
from kverify._describe.pair import Pair, make_pair
from kverify._describe.settings import Settings, read_dtypes, read_settings
from kverify._describe.signatures import defaults_of, function_name, takes
from kverify._describe.size_limits import validate_case_sizes, validate_sweep_sizes
from kverify._describe.specs import Buffer, Chosen, Dim, Example, Step, Tensor
from kverify._torch.modules import module_class
from kverify.errors import DescriptionError


@dataclass(frozen=True)
class Description:
    """A check's validated `args` and settings: all that is needed to choose its cases and build them."""

    pair: Pair
    arguments: dict[str, Argument]  # in the order of the reference's parameters
    build_order: tuple[str, ...]
    domains: dict[str, Domain]
    leading: tuple[tuple[int, ...], ...] | None  # None without "...", and empty where it is not restricted
    restricted_dims: tuple[
        str, ...
    ] = ()  # restricted by the check itself, so its op's examples must fit them

    @property
    def settings(self) -> Settings:
        return self.pair.settings

    @property
    def differentiable(self) -> list[str]:
        """The arguments whose gradients are checked."""
        floats = {name: each.spec for name, each in self.arguments.items() if each.is_float}
        names = [name for name, spec in floats.items() if isinstance(spec, Tensor) and spec.grad]
        return list(filter(self.settings.checks_gradient, names))

    @property
    def dims(self) -> list[str]:
        """The names of the dims, with "..." if a shape has it."""
        return list(self.domains) if self.leading is None else [*self.domains, LEADING]

    @property
    def has_gradients(self) -> bool:
        return bool(self.differentiable or (self.pair.construction and self.settings.grad))

    @property
    def lengths(self) -> list[str]:
        """The dims that count the tensors of a list."""
        named = {dim for each in self.arguments.values() if each.length for dim in each.length.dims}
        return [dim for dim in self.domains if dim in named]

    @property
    def varying(self) -> list[str]:
        """The dims that have another size at each position of a list: those that only lists' tensors have."""
        lists = [each for each in self.arguments.values() if each.length]
        shared = {
            dim for each in self.arguments.values() for dim in (each.same if each.length else each.dims)
        }
        named = {dim for each in lists for dim in each.dims} - shared - set(self.lengths)
        return [dim for dim in self.domains if dim in named]

    def may_write(self, argument: str) -> bool:
        """Whether `inplace` names the argument, or a part of it."""
        return any(covers(argument, declared) for declared in self.settings.inplace)

    def declarations(self) -> list[str]:
        """Everything that restricts the sweep or loosens the tolerance."""
        lines = [f"{name} {domain}" for name, domain in self.domains.items() if domain != Domain()]
        if self.leading:
            lines.append("the leading dims are " + " or ".join(map(str, self.leading)))
        for name, argument in self.arguments.items():
            lines += declarations.of_argument(name, argument)
        return [*lines, *declarations.of_settings(self.settings)]


def describe(
    kernel: Callable[..., Any], reference: Callable[..., Any], given: Mapping[str, Any]
) -> Description:
    """Validate a check. `given` holds its `args` and its settings."""
    require_function("kernel", kernel)
    require_function("reference", reference)
    settings = read_settings({name: value for name, value in given.items() if name != "args"})
    read = _read_args(given.get("args"), reference)
    known_dims = [*(dim for each in read.values() for dim in each.dims), *settings.dims]
    construction = plan_construction(kernel, reference, read, known_dims)
    calls, order = _plan(kernel, reference, read, construction.options if construction else ())
    arguments = {name: read[name] for name in order}
    domains = _domains(arguments, settings, construction.dims if construction else ())
    pair = make_pair(calls, settings, domains, construction)
    scope = dict.fromkeys([*domains, *arguments, *pair.defaults, "dtype"])
    for name, argument in arguments.items():
        others = [each for each in scope if each != name]
        for verb, function in argument.functions.items():
            validate_by_name(f"the function that {verb} {name}", function, others)
    if settings.condition is not None:
        sizes = [*domains, *(name for name, argument in arguments.items() if argument.is_size)]
        validate_by_name("the condition", settings.condition, sizes)
    leading = None
    if any(argument.shape and argument.shape.leading for argument in arguments.values()):
        leading = read_leading(settings.dims[LEADING]) if LEADING in settings.dims else ()
    validate_sweep_sizes(arguments, domains, leading)
    description = Description(pair, arguments, _build_order(arguments), domains, leading)
    for title, example in settings.examples.items():
        _validate_example(description, title, example)
    _validate_independent(description)
    _validate_steps(description)
    if settings.grad_order > 1 and not description.has_gradients:
        raise DescriptionError("grad_order=2 differentiates the gradients, and no argument has one.")
    return description


def describe_reference(reference: Callable[..., Any], given: Mapping[str, Any]) -> Description:
    """Validate an op, which has no kernel yet."""
    is_module = module_class(reference) is not None or isinstance(reference, torch.nn.Module)
    return describe(reference if is_module else lambda *args, **kwargs: None, reference, given)


def _plan(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    read: Mapping[str, Argument],
    constructor_options: Collection[str],
) -> tuple[tuple[CallPlan, CallPlan], list[str]]:
    """Return the kernel's and the reference's calls, and the order of the arguments."""
    buffers = [name for name, argument in read.items() if isinstance(argument.spec, Buffer)]
    chosen = [name for name, argument in read.items() if isinstance(argument.spec, Chosen)]
    unshared = [*buffers, *chosen, *(name for name in constructor_options if not takes(reference, name))]
    positional, keywords = split_arguments(
        reference, [name for name in read if name not in unshared], kernel, chosen
    )
    fixed = [name for name in keywords if read[name].is_fixed and takes(reference, name)]
    calls = plan_calls(kernel, reference, positional, keywords, fixed, buffers, chosen)
    return calls, [*positional, *keywords, *unshared]


def _read_args(args: Any, reference: Callable[..., Any]) -> dict[str, Argument]:
    if args is not None and not (isinstance(args, Mapping) and all(isinstance(name, str) for name in args)):
        raise DescriptionError(
            "args must be a dict by parameter name, such as {'x': '... D'}. Example tensors go in like=."
        )
    if not args:
        raise DescriptionError(
            f"the arguments of the reference {function_name(reference)} are not described. Pass "
            "args={'x': '... D', ...} or like=(x, ...), or decorate the reference with @kv.op(args=...). "
            "A kernel is decorated with @kv.implements(reference)."
        )
    for name, default in defaults_of(reference).items():
        if isinstance(default, str) and isinstance(value := args.get(name), str):
            raise DescriptionError(f"args[{name!r}]: a string is a shape. For a choice, write [{value!r}].")
    read = {name: read_argument(name, value) for name, value in args.items()}
    validate_ties(read)
    choices = [each.spec.values for each in read.values() if isinstance(each.spec, OneOf)]
    if len(choices) == len(read) and any(isinstance(values[0], str | tuple) for values in choices):
        raise DescriptionError(
            "args describes no tensor. A shape is one string, such as 'B D' or '4 8'. A list holds choices."
        )
    return read


def _domains(arguments: Mapping[str, Argument], settings: Settings, more: Sequence[str]) -> dict[str, Domain]:
    shapes = [shape for argument in arguments.values() for shape in argument.shapes]
    used = [name for argument in arguments.values() for name in argument.dims]
    names = [name for name in (*used, *more) if name not in arguments or not arguments[name].is_size]
    for argument in arguments.values():  # a dim that only a build function uses is declared by `dims`
        if argument.build is not None:
            names += [name for name in required_names(argument.build) if name in settings.dims]
    known = list(dict.fromkeys(names))
    if any(shape.leading for shape in shapes):
        known.append(LEADING)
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
    """The arguments' names, each after those that its functions ask for."""
    needs: dict[str, list[str]] = {}
    for name, argument in arguments.items():
        if argument.tied_to is not None:
            needs[name] = [argument.tied_to]
        for function in argument.functions.values():
            asked = [other for other in required_names(function) if other in arguments and other != name]
            needs.setdefault(name, []).extend(asked)
    try:
        built = [name for name in TopologicalSorter(needs).static_order() if name in needs]
    except CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise DescriptionError(f"these arguments are built from each other: {cycle}.") from None
    return (*(name for name in arguments if name not in needs), *built)


def _validate_example(description: Description, title: str, example: Example) -> None:
    label, dims = f"the example {title!r}", description.dims
    tensors = [name for name, argument in description.arguments.items() if argument.is_float]
    for kind, names, known in (
        ("dim", example.dims, dims),
        ("argument", example.options, list(description.arguments)),
        ("tensor", example.scales, [*tensors, UPSTREAM]),
    ):
        if not isinstance(names, Mapping):
            raise DescriptionError(f"in {label}: give each {kind} in a dict, by name.")
        for name in names:
            if name not in known:
                raise DescriptionError(f"in {label}: {unknown(kind, name, known)}")
    if missing := [name for name in dims if name not in example.dims]:
        raise DescriptionError(f"{label} gives no size for {', '.join(missing)}.")
    validate_size_limit(label, *example.dims.values())
    if any(isinstance(scale, int) and abs(scale) > sys.float_info.max for scale in example.scales.values()):
        raise DescriptionError(f"{label} has a scale that is too large for a float.")
    for name, size in example.dims.items():
        if name != LEADING and (type(size) is not int or size < 0):
            raise DescriptionError(f"in {label}, {name} must be one size, not {size!r}.")
    try:
        leading = read_leading(example.dims[LEADING])[0] if LEADING in example.dims else ()
        validate_case_sizes(description.arguments, {**example.options, **example.dims}, leading)
    except DescriptionError as error:
        raise DescriptionError(f"in {label}: {error}") from None
    if example.dtypes is not None:
        read_dtypes(example.dtypes)


def _validate_steps(description: Description) -> None:
    if description.settings.steps == 1:
        return
    arguments = description.arguments
    if chosen := [name for name, each in arguments.items() if isinstance(each.spec, Chosen)]:
        raise DescriptionError(f"in the setting steps: {chosen[0]} is a kv.Chosen, which is made only once.")
    counters = [name for name, each in arguments.items() if isinstance(each.spec, Step)]
    if sizing := [name for name in counters if any(name in each.dims for each in arguments.values())]:
        raise DescriptionError(
            f"in the setting steps: a shape names {sizing[0]}, which changes in each step."
        )
    may_hold_state = description.pair.construction or any(each.build for each in arguments.values())
    if not (counters or may_hold_state or any(map(description.may_write, arguments))):
        raise DescriptionError(
            "in the setting steps: nothing goes from one step to the next. Name the state in `inplace`, and "
            "have the reference write to it."
        )


def _validate_independent(description: Description) -> None:
    dims = description.dims
    for dim in description.settings.independent:
        if dim not in dims:
            raise DescriptionError(f"in the setting independent: {unknown('dim', dim, dims)}")
        for name, argument in description.arguments.items():
            is_bound = argument.bound is not None and dim in argument.bound.dims
            is_listed = argument.length is not None and dim in argument.dims
            if is_bound or is_listed or (argument.shape and not argument.shape.has_alone(dim)):
                raise DescriptionError(
                    f"in the setting independent: {name} cannot be cut along {dim}, which is not simply one "
                    "of its axes."
                )
