"""How the kernel, the reference and the user's small functions are called."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kverify._names import unknown
from kverify._trees import leaves
from kverify.errors import DescriptionError

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    positional: tuple[str, ...]
    keywords: tuple[str, ...]
    defaults: Mapping[str, Any]

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        keywords = {name: arguments[name] for name in self.keywords}
        return self.function(*(arguments[name] for name in self.positional), **self.defaults, **keywords)


def function_name(function: Any) -> str:
    function = getattr(function, "func", function)
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # an autograd function's `apply`
        return owner.__name__
    return str(getattr(function, "__name__", type(function).__name__))


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # torch's builtins have none
        return None


def _parameters(function: Callable[..., Any], *kinds: Any) -> dict[str, _Parameter]:
    signature = _signature(function)
    return {name: p for name, p in signature.parameters.items() if p.kind in kinds} if signature else {}


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """What `function` calls its first `count` arguments."""
    names = list(_parameters(function, *_POSITIONAL))[:count]
    return names + [f"arg{i}" for i in range(len(names), count)]


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    return {
        name: p.default for name, p in _parameters(function, *_BY_NAME).items() if p.default is not p.empty
    }


def split_arguments(
    reference: Callable[..., Any], names: Sequence[str], kernel: Any
) -> tuple[list[str], list[str]]:
    """Divide the described arguments into those passed by position and those passed by name."""
    if _signature(reference) is None:
        return list(names), []
    declared = _parameters(reference, *_POSITIONAL, _Parameter.KEYWORD_ONLY)
    extra = [name for name in names if name not in declared]
    variadic = extra if _parameters(reference, _Parameter.VAR_POSITIONAL) else []
    if not variadic and not _parameters(reference, _Parameter.VAR_KEYWORD):
        kernel_options = defaults_of(kernel) if kernel else {}
        for name in extra:
            if name not in kernel_options:
                raise DescriptionError(
                    f"args names no parameter of the reference {_show(reference)}: "
                    + unknown("argument", name, declared)
                )
    required = [name for name, p in declared.items() if p.default is p.empty]
    if missing := [name for name in required if name not in names]:
        raise DescriptionError(
            f"args does not describe {', '.join(missing)}, which the reference {_show(reference)} requires. "
            f"Add a shape, such as args={{{missing[0]!r}: '... D'}}."
        )
    positional = [name for name in required if declared[name].kind in _POSITIONAL] + variadic
    return positional, [name for name in names if name not in positional]


def plan_calls(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    positional: Sequence[str],
    keywords: Sequence[str],
) -> tuple[Call, Call]:
    """The kernel's call and the reference's. An option that only the kernel has goes to it alone."""
    for role, function in (("kernel", kernel), ("reference", reference)):
        if hasattr(function, "__getitem__") and hasattr(function, "arg_names"):
            raise DescriptionError(
                f"the {role} is a bare @triton.jit function. Pass the function that launches it."
            )
        if not callable(function):
            raise DescriptionError(f"the {role} must be a function, not {function!r:.60}.")
    closed = _signature(reference) is not None and not _parameters(reference, _Parameter.VAR_KEYWORD)
    known = _parameters(reference, *_BY_NAME)
    shared = [name for name in keywords if name in known or not closed]
    free = _parameters(kernel, *_BY_NAME).keys() - positional_names(kernel, len(positional))
    defaults = {
        name: value
        for name, value in defaults_of(reference).items()
        if name in free and name not in keywords and name not in positional
    }
    calls = (
        Call(kernel, tuple(positional), tuple(keywords), defaults),
        Call(reference, tuple(positional), tuple(shared), {}),
    )
    for role, call in zip(("kernel", "reference"), calls, strict=True):
        _validate(role, call)
    return calls


def _validate(role: str, call: Call) -> None:
    if (signature := _signature(call.function)) is None:
        return
    keywords = dict.fromkeys([*call.keywords, *call.defaults])
    try:
        signature.bind(*call.positional, **keywords)
    except TypeError as error:
        shown = ", ".join([*call.positional, *(f"{name}=..." for name in keywords)])
        raise DescriptionError(
            f"the {role} {_show(call.function)} cannot be called with ({shown}): {error}. "
            "Wrap it in a function that takes the reference's parameters."
        ) from None


def _show(function: Callable[..., Any]) -> str:
    return f"{function_name(function)}({', '.join(_parameters(function, *_POSITIONAL, *_BY_NAME))})"


def wanted_names(function: Callable[..., Any]) -> list[str]:
    """The parameters that `call_by_name` must be able to fill."""
    return [name for name, p in _parameters(function, *_BY_NAME).items() if p.default is p.empty]


def validate_by_name(what: str, function: Callable[..., Any], available: Collection[str]) -> None:
    for name in wanted_names(function):
        if name not in available:
            raise DescriptionError(f"{what} asks for an {unknown('dim or argument', name, available)}")


def call_by_name(function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    """Call `function` with those values of `scope` that its parameters name."""
    return function(**{name: scope[name] for name in _parameters(function, *_BY_NAME) if name in scope})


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
