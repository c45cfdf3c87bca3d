"""How the kernel, the reference and the user's small functions are called."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kverify._core.names import unknown
from kverify._describe.signatures import (
    BY_NAME,
    POSITIONAL,
    Parameter,
    autograd_class,
    defaults_of,
    header_of,
    parameters,
    positional_names,
    signature_of,
    takes,
)
from kverify._torch.modules import MODULES
from kverify._torch.trees import leaves
from kverify.errors import DescriptionError


@dataclass(frozen=True)
class CallPlan:
    """A kernel or a reference, with the names of the arguments that it gets by position and by keyword."""

    function: Callable[..., Any]
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    defaults: Mapping[str, Any]
    role: str | None = None  # in a pair of modules, which are made for each case: "kernel" or "reference"

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.positional, *self.keywords)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        return self.call(self.bound(arguments), arguments)

    def with_buffers(self, arguments: Mapping[str, Any]) -> tuple[Any, dict[str, torch.Tensor]]:
        """The call's result, and what its modules then hold as buffers: they may have assigned new ones."""
        result = self.call(function := self.bound(arguments), arguments)
        return result, self.buffers(function, arguments)

    def buffers(self, function: Any, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        buffers = {
            f"{path}.{name}": buffer
            for path, leaf in _leaves_of(arguments).items()
            if isinstance(leaf, torch.nn.Module)
            for name, buffer in leaf.named_buffers()
        }
        if self.role is not None:
            keys = arguments[MODULES].names(self.role)
            buffers |= {keys[name]: x for name, x in function.named_buffers() if name in keys}
        return buffers

    def bound(self, arguments: Mapping[str, Any]) -> Any:
        """What to `call`: the function, or a new copy of the module with its tensors from `arguments`."""
        return self.function if self.role is None else arguments[MODULES].bound(self.role, arguments)

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        positional = [arguments[name] for name in self.positional]
        keywords = {**self.defaults, **{name: arguments[name] for name in self.keywords}}
        if autograd_class(self.function) is not None:  # `apply` takes no keywords
            for name, parameter in list(parameters(self.function, *POSITIONAL).items())[len(positional) :]:
                if keywords:
                    positional.append(keywords.pop(name, parameter.default))
        return function(*positional, **keywords)


def other_order(call: CallPlan) -> str | None:
    """Says so if the function has the names of its positional arguments, but in other places."""
    own = list(parameters(call.function, *POSITIONAL))
    if all(name not in own or own.index(name) == place for place, name in enumerate(call.positional)):
        return None
    return (
        f"{header_of(call.function)} has the reference's parameter names in another order, and is given "
        f"({', '.join(call.positional)}) by position. Reorder them, or wrap it in a function that does"
    )


def require_function(role: str, function: Any) -> None:
    """Raise unless `function` can be called as a kernel or a reference."""
    if hasattr(function, "__getitem__") and hasattr(function, "arg_names"):
        raise DescriptionError(
            f"the {role} is a bare @triton.jit function. Pass the function that launches it."
        )
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        raise DescriptionError(f"the {role} is an autograd class. Pass {function.__name__}.apply.")
    if not callable(function):
        found = "a tensor" if isinstance(function, torch.Tensor) else f"{function!r:.60}"
        raise DescriptionError(f"the {role} must be a function, not {found}. Pass it without calling it.")


def split_arguments(
    reference: Callable[..., Any], names: Sequence[str], kernel: Callable[..., Any], chosen: Collection[str]
) -> tuple[list[str], list[str]]:
    """Divide the described arguments into those passed by position and those passed by name."""
    if signature_of(reference) is None:
        return list(names), []
    declared = parameters(reference, *POSITIONAL, Parameter.KEYWORD_ONLY)
    extra = [name for name in names if name not in declared]
    variadic = extra if parameters(reference, Parameter.VAR_POSITIONAL) else []
    for name in extra:
        if not variadic and not takes(reference, name) and name not in defaults_of(kernel):
            raise DescriptionError(
                f"args names no parameter of the reference {header_of(reference)}: "
                + unknown("argument", name, declared)
            )
    required = [name for name, p in declared.items() if p.default is p.empty and name not in chosen]
    if missing := [name for name in required if name not in names]:
        raise DescriptionError(
            f"args does not describe {', '.join(missing)}, which the reference {header_of(reference)} "
            f"requires. Add a shape, such as args={{{missing[0]!r}: '... D'}}."
        )
    positional = [name for name in required if declared[name].kind in POSITIONAL] + variadic
    return positional, [name for name in names if name not in positional]


def plan_calls(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    positional: Sequence[str],
    keywords: Sequence[str],
    fixed: Collection[str] = (),
    buffers: Collection[str] = (),
    chosen: Collection[str] = (),
) -> tuple[CallPlan, CallPlan]:
    """Return the kernel's call and the reference's.

    An option that only the kernel has goes to it alone. One that is `fixed` to a single value may go to the
    reference alone. The kernel alone gets `buffers`, and the reference alone what is `chosen`.
    """
    for_reference = [*(name for name in keywords if takes(reference, name)), *chosen]
    for_kernel = [*(name for name in keywords if takes(kernel, name) or name not in fixed), *buffers]
    filled = {*positional, *keywords, *buffers, *chosen, *positional_names(kernel, len(positional))}
    if isinstance(kernel, functools.partial):
        filled |= kernel.keywords.keys()
    free = parameters(kernel, *BY_NAME).keys() - filled
    defaults = {name: value for name, value in defaults_of(reference).items() if name in free}
    kernel_call = CallPlan(kernel, tuple(positional), tuple(for_kernel), defaults)
    reference_call = CallPlan(reference, tuple(positional), tuple(for_reference), {})
    _validate_call("reference", reference_call, "Give it the arguments that it requires.")
    advice = other_order(kernel_call) or "Wrap it in a function that takes the reference's parameters"
    _validate_call("kernel", kernel_call, f"{advice}.")
    return kernel_call, reference_call


def required_names(function: Callable[..., Any]) -> list[str]:
    """The parameters that `call_by_name` must be able to fill."""
    return [name for name, p in parameters(function, *BY_NAME).items() if p.default is p.empty]


def validate_by_name(what: str, function: Callable[..., Any], available: Collection[str]) -> None:
    for name in required_names(function):
        if name not in available:
            raise DescriptionError(f"{what} asks for an {unknown('dim or argument', name, available)}")


def call_by_name(function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    """Call `function` with those values of `scope` that its parameters name."""
    return function(**{name: scope[name] for name in parameters(function, *BY_NAME) if name in scope})


def read_gradients(returned: Any, differentiable: Sequence[str]) -> dict[str, Any]:
    """Name what a manual backward returned: a dict by argument, or one value per differentiable argument."""
    if not isinstance(returned, Mapping):
        values = returned if isinstance(returned, tuple | list) else (returned,)
        if len(values) != len(differentiable):
            raise DescriptionError(
                f"the manual backward returned {len(values)} gradients. Return one for each of "
                f"{', '.join(differentiable)}, or a dict by argument."
            )
        returned = dict(zip(differentiable, values, strict=True))
    return {leaf: value for name, tree in returned.items() for leaf, value in leaves(tree, name).items()}


def _leaves_of(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {path: leaf for name, tree in arguments.items() for path, leaf in leaves(tree, name).items()}


def _validate_call(role: str, call: CallPlan, advice: str) -> None:
    if (signature := signature_of(call.function)) is None:
        return
    keywords = dict.fromkeys([*call.keywords, *call.defaults])
    try:
        signature.bind(*call.positional, **keywords)
    except TypeError as error:
        given = ", ".join([*call.positional, *(f"{name}=..." for name in keywords)])
        raise DescriptionError(
            f"the {role} {header_of(call.function)} cannot be called with ({given}): {error}. {advice}"
        ) from None
