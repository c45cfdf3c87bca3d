"""The settings that `check`, `op`, `implements` and `compare` share."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import torch

from kverify._core.names import (
    DTYPE_NAMES,
    GRAPHED,
    PRECISIONS,
    SHARED_MEMORY,
    argument_of,
    covers,
    unknown,
    without_step,
)
from kverify._describe.specs import Example, KnownFault, Output, Without, Work
from kverify._torch.dtypes import SWEPT_DTYPES, swept_dtype
from kverify.errors import DescriptionError

_PACKINGS = ("fp4", "int4", "uint4")
_MOST_STEPS = 10_000

Names = str | Sequence[str]
ALL_TENSORS = "*"
DEFAULT_TARGET = "sm_90"


class SettingsDict(TypedDict, total=False):
    """The settings as a user passes them, by keyword. docs/arguments.md describes each."""

    dims: Mapping[str, Any]
    condition: Callable[..., bool] | None
    dtypes: Sequence[torch.dtype | str] | torch.dtype | str
    layouts: Names | Without | Mapping[str, Names | Without]
    values: Names | Without | Mapping[str, Names | Without]
    grad: bool | Names | Without
    grad_order: int
    precision: str | Mapping[str, str]
    tf32: bool
    fast_accum: bool
    inner_dtype: torch.dtype | None
    approximation: float
    atol: float | None
    rtol: float | None
    outputs: Mapping[str, Output | torch.dtype]
    inplace: Names
    steps: int
    weights: Mapping[str, str]
    reference_backward: Callable[..., Any] | None
    kernel_backward: Callable[..., Any] | None
    examples: Mapping[str, Example]
    independent: Names
    work: Work
    known_faults: Sequence[KnownFault]
    pictures: Mapping[str, Callable[..., torch.Tensor]]
    compile_for: Names
    skip: str | None


@dataclass(frozen=True)
class Settings:
    """Validated settings. In `layouts`, `values` and `precision`, the key `ALL_TENSORS` holds the default."""

    dims: Mapping[str, Any] = field(default_factory=dict)
    condition: Callable[..., bool] | None = None
    dtypes: tuple[torch.dtype, ...] = SWEPT_DTYPES
    layouts: Mapping[str, tuple[str, ...] | Without] = field(default_factory=dict)
    values: Mapping[str, tuple[str, ...] | Without] = field(default_factory=dict)
    grad: bool | tuple[str, ...] | Without = True
    grad_order: int = 1
    precision: Mapping[str, str] = field(default_factory=dict)
    tf32: bool = False
    fast_accum: bool = False
    inner_dtype: torch.dtype | None = None
    approximation: float = 0.0
    atol: float | None = None
    rtol: float | None = None
    outputs: Mapping[str, Output] = field(default_factory=dict)
    inplace: tuple[str, ...] = ()
    steps: int = 1
    weights: Mapping[str, str] = field(default_factory=dict)
    reference_backward: Callable[..., Any] | None = None
    kernel_backward: Callable[..., Any] | None = None
    examples: Mapping[str, Example] = field(default_factory=dict)
    independent: tuple[str, ...] = ()
    work: Work = field(default_factory=Work)
    known_faults: tuple[KnownFault, ...] = ()
    pictures: Mapping[str, Callable[..., torch.Tensor]] = field(default_factory=dict)
    compile_for: tuple[str, ...] = (DEFAULT_TARGET,)
    skip: str | None = None

    @property
    def has_manual_tolerance(self) -> bool:
        """Whether the user has set the tolerance."""
        return self.atol is not None or self.rtol is not None

    @property
    def stray_reads(self) -> list[str]:
        """The pointers that are known to be read out of bounds."""
        return [fault.stray_read for fault in self.known_faults if fault.stray_read]

    def precision_of(self, tensor: str) -> str:
        """The precision that is declared for a tensor. The most specific name wins."""
        declared = [name for name in self.precision if covers(name, _declared_as(tensor))]
        return self.precision.get(max(declared, key=len, default=ALL_TENSORS), "eager")

    def output(self, tensor: str) -> Output:
        """What is declared of a result, or else of the list that it is in."""
        whole, _, index = (name := _declared_as(tensor)).rpartition(".")
        return self.outputs.get(name) or self.outputs.get(whole if index.isdigit() else name) or Output()

    def may_write(self, tensor: str) -> bool:
        return any(covers(name, tensor) for name in self.inplace)

    def checks_gradient(self, argument: str) -> bool:
        if isinstance(self.grad, bool):
            return self.grad
        return any(covers(name, argument) for name in names_in(self.grad)) != isinstance(self.grad, Without)

    def restriction(self, setting: str, tensor: str) -> tuple[str, ...] | Without:
        """What `layouts` or `values` says of a tensor."""
        given: Mapping[str, tuple[str, ...] | Without] = getattr(self, setting)
        return given.get(tensor, given.get(ALL_TENSORS, Without()))


def _declared_as(tensor: str) -> str:
    """The name under which the settings speak of a result."""
    return f"grad.{argument_of(tensor)}" if covers(GRAPHED, tensor) else without_step(tensor)


def names_in(restriction: tuple[str, ...] | Without) -> tuple[str, ...]:
    return restriction.names if isinstance(restriction, Without) else restriction


def allowed_by(restriction: tuple[str, ...] | Without, usual: Iterable[str]) -> tuple[str, ...]:
    """The names that are listed, or else the `usual` ones that are not left out."""
    if isinstance(restriction, Without):
        return tuple(name for name in usual if name not in restriction.names)
    return restriction


def read_settings(given: Mapping[str, Any]) -> Settings:
    read = {}
    for name, value in given.items():
        if name not in _READERS:
            raise DescriptionError(unknown("setting", name, _READERS))
        try:
            read[name] = _READERS[name](value)
        except DescriptionError as error:
            raise DescriptionError(f"in the setting {name}: {error}") from None
    settings = Settings(**read)
    if settings.grad_order > 1:
        _validate_second_order(settings)
    return settings


def _validate_second_order(settings: Settings) -> None:
    if not settings.grad:
        raise DescriptionError("grad_order=2 differentiates the gradients, and `grad` leaves none. Drop one.")
    for name in ("kernel_backward", "reference_backward"):
        if getattr(settings, name) is not None:
            raise DescriptionError(
                f"grad_order=2 differentiates autograd's backward pass, which {name} replaces. Put that "
                f"function in a torch.autograd.Function, and pass {name}=None."
            )


def read_dtypes(value: Any) -> tuple[torch.dtype, ...]:
    found = []
    for item in _listed(value):
        if (dtype := swept_dtype(item)) is None:
            raise DescriptionError(unknown("dtype", item, DTYPE_NAMES))
        found.append(dtype)
    if not found:
        raise DescriptionError("name at least one dtype.")
    return tuple(dict.fromkeys(found))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _instance_of(kind: Any, expected: str) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if not isinstance(value, kind):
            raise DescriptionError(f"expected {expected}, not {value!r:.60}.")
        return value

    return read


_mapping = _instance_of(Mapping, "a dict")


def _each_value(read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: read(item) for name, item in _mapping(value).items()}


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(_instance_of(str, "a name or a list of names"), _listed(value)))


def _restriction(value: Any) -> tuple[str, ...] | Without:
    if isinstance(value, Without):
        return Without(*(name for each in value.names for name in _names(each)))
    return _names(value)


def _keyed(read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    """A reader for a setting that is given once for all tensors, or in a dict by tensor."""
    return lambda value: _each_value(read)(value if isinstance(value, Mapping) else {ALL_TENSORS: value})


def _precision(value: Any) -> str:
    if value not in PRECISIONS[1:]:
        raise DescriptionError(unknown("precision", value, PRECISIONS[1:]))
    return str(value)


def _weights(value: Any) -> dict[str, str]:
    name = _instance_of(str, "the name of a module's tensor")
    return {name(own): name(partner) for own, partner in _mapping(value).items()}


def _tolerance(value: Any) -> float | None:
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise DescriptionError("the number is too large for a float.")
    if value is not None and not (isinstance(value, int | float) and 0 <= value <= sys.float_info.max):
        raise DescriptionError(f"expected a finite number from 0, not {value!r}.")
    return value


def _approximation(value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 <= value <= 0.1):
        raise DescriptionError(f"expected a relative error from 0 to 0.1, not {value!r:.60}.")
    return float(value)


def _grad_order(value: Any) -> int:
    if type(value) is not int or value not in (1, 2):
        advice = " To check no gradient, pass grad=False." if value == 0 else ""
        raise DescriptionError(f"expected 1, or 2 for second derivatives too, not {value!r:.60}.{advice}")
    return value


def _steps(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= _MOST_STEPS:
        raise DescriptionError(f"expected a number of calls from 1 to {_MOST_STEPS:,}, not {value!r:.60}.")
    return value


def _function(value: Any) -> Any:
    if value is not None and not callable(value):
        raise DescriptionError(f"expected a function, not {value!r:.60}.")
    return value


def _inner_dtype(value: Any) -> torch.dtype | None:
    if value is None or (isinstance(value, torch.dtype) and value.is_floating_point):
        return value
    return read_dtypes(value)[0]


def _output(value: Any) -> Output:
    if isinstance(value, torch.dtype):
        return Output(dtype=value)
    output: Output = _instance_of(Output, "a dtype or a kv.Output")(value)
    _instance_of(torch.dtype | None, "a torch.dtype")(output.dtype)
    _function(output.where)
    _function(output.judge)
    _instance_of(bool, "True or False")(output.exact)
    if output.packed not in (None, *_PACKINGS):
        raise DescriptionError(unknown("packing", output.packed, _PACKINGS))
    return output


def _targets(value: Any) -> tuple[str, ...]:
    for name in _names(value):
        if name not in SHARED_MEMORY:
            raise DescriptionError(unknown("target", name, SHARED_MEMORY))
    return _names(value)


def _known_fault(value: Any) -> KnownFault:
    fault: KnownFault = _instance_of(KnownFault, "a kv.KnownFault")(value)
    _instance_of(str | None, "a tensor's name")(fault.tensor)
    _instance_of(str | None, "the name of a Triton kernel's pointer")(fault.stray_read)
    _function(fault.when)
    return replace(fault, frozen=_names(fault.frozen))


def _reason(value: Any) -> str | None:
    reason: str | None = _instance_of(str | None, "a reason")(value)
    if reason is not None and not reason.strip():
        raise DescriptionError("the reason is blank. Say why the check is skipped, or give None to run it.")
    return reason


def _work(value: Any) -> Work:
    work: Work = _instance_of(Work, "a kv.Work")(value)
    _function(work.flops)
    _function(work.bytes)
    return work


_READERS: dict[str, Callable[[Any], Any]] = {
    "dims": _mapping,
    "condition": _function,
    "dtypes": read_dtypes,
    "layouts": _keyed(_restriction),
    "values": _keyed(_restriction),
    "grad": lambda value: value if isinstance(value, bool) else _restriction(value),
    "grad_order": _grad_order,
    "precision": _keyed(_precision),
    "tf32": _instance_of(bool, "True or False"),
    "fast_accum": _instance_of(bool, "True or False"),
    "inner_dtype": _inner_dtype,
    "approximation": _approximation,
    "atol": _tolerance,
    "rtol": _tolerance,
    "outputs": _each_value(_output),
    "inplace": _names,
    "steps": _steps,
    "weights": _weights,
    "reference_backward": _function,
    "kernel_backward": _function,
    "examples": _each_value(_instance_of(Example, "a kv.Example")),
    "independent": _names,
    "work": _work,
    "known_faults": lambda value: tuple(map(_known_fault, _listed(value))),
    "pictures": lambda value: {
        str(title): _instance_of(Callable, "a function")(item) for title, item in _mapping(value).items()
    },
    "compile_for": _targets,
    "skip": _reason,
}
