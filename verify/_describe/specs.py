"""The public building blocks of a description. They are plain data, validated when a check is made."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Tensor:
    """A tensor argument, where a shape string does not say enough.

    `dtype` fixes its dtype; by default it has the swept one. `scale` multiplies its values. `sign` (1 or -1)
    keeps them off zero on that side, and `low` and `high` bound them, ends included. `build` makes the values
    instead. Outside the mask that `where` returns lies padding, which must have no effect even when it is
    NaN. Those two, and a `scale` that is a function, get the dims and arguments that their parameters name.
    An `optional` tensor is sometimes None. `dense` names the last dims of `shape` that the kernel needs to be
    contiguous: only the dims before them get other strides.
    """

    shape: str | None = None
    _: KW_ONLY
    dtype: torch.dtype | None = None
    scale: float | Callable[..., float] = 1.0
    sign: int | None = None
    low: float | None = None
    high: float | None = None
    build: Callable[..., Any] | None = None
    where: Callable[..., torch.Tensor] | None = None
    grad: bool = True
    optional: bool = False
    dense: str | None = None


@dataclass(frozen=True)
class Index:
    """Integers from 0 to `below` - 1. In some cases a part of them is the `sentinel`."""

    shape: str
    _: KW_ONLY
    below: str | int
    sentinel: int | None = None
    dtype: torch.dtype = torch.int64
    optional: bool = False


@dataclass(frozen=True)
class Lengths:
    """Integers from `at_least` to `at_most`, both included."""

    shape: str
    _: KW_ONLY
    at_most: str | int
    at_least: int = 0
    dtype: torch.dtype = torch.int32
    optional: bool = False


@dataclass(frozen=True)
class CuSeqlens:
    """The `segments` + 1 boundaries of packed sequences, from 0 to `total`. Some are `empty`."""

    segments: str | int
    _: KW_ONLY
    total: str | int
    empty: bool = True
    dtype: torch.dtype = torch.int32
    optional: bool = False


@dataclass(frozen=True)
class Buffer:
    """Memory that only the kernel is given, to write the reference's `result` into, as with `out=`."""

    shape: str
    _: KW_ONLY
    result: str = "out"
    dtype: torch.dtype | None = None
    optional: bool = False
    dense: str | None = None


@dataclass(frozen=True)
class Chosen:
    """A choice that the kernel makes inside, such as its top k. Only the reference is given it.

    `by` is the part of the kernel that makes it, and gets the dims and arguments that its parameters name.
    With a `shape`, it can be cut along the `independent` dims.
    """

    by: Callable[..., torch.Tensor]
    _: KW_ONLY
    shape: str | None = None


@dataclass(frozen=True)
class Scalar:
    """A Python number from `low` to `high`: an int if both are, and spread by magnitude if `log`."""

    low: float
    high: float
    _: KW_ONLY
    log: bool = False


@dataclass(frozen=True, kw_only=True)
class Dim:
    """The sizes that a dim may take."""

    at_least: int = 1
    at_most: int | None = None
    multiple_of: int = 1
    power_of_two: bool = False


@dataclass(frozen=True, kw_only=True)
class Output:
    """What to expect of one result.

    `where` returns a mask of the elements that are specified, from the dims and arguments that its
    parameters name. With `grad=False`, no gradient flows back through this result. `judge` stands in for the
    tolerance where several results are right. It may also name `got` and `expected`, and returns a mask of
    the elements that are right.
    """

    dtype: torch.dtype | None = None
    where: Callable[..., torch.Tensor] | None = None
    grad: bool = True
    judge: Callable[..., torch.Tensor | bool] | None = None


@dataclass(frozen=True)
class Example:
    """A named case, such as a model's size, which the full profile runs."""

    dims: Mapping[str, Any]
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    dtypes: Sequence[torch.dtype | str] | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one forward pass must do, from which `kverify bench` gives TFLOP/s and GB/s.

    Each function returns a count, from the dims and arguments that its parameters name. `bytes` are those
    read and written together.
    """

    flops: Callable[..., float] | None = None
    bytes: Callable[..., float] | None = None


@dataclass(frozen=True)
class KnownFault:
    """A failure that is expected, and must occur.

    It covers findings about `tensor` or, with None, a crash or memory fault. `when` narrows it to the cases
    in which it returns true, from the dims and arguments that its parameters name.
    """

    reason: str
    _: KW_ONLY
    tensor: str | None = None
    when: Callable[..., Any] | None = None
