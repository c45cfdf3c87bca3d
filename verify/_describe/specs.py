"""The public classes that describe a kernel's arguments and results.

They are plain data, validated when a check is made. A function that one of them holds is called with the dims
and arguments that its parameters name, and `dtype` for the swept dtype: `lambda N, seqlens: ...`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

NUMEL = "numel"  # the dim of a list without a shape: the elements of each tensor


@dataclass(frozen=True)
class Tensor:
    """A tensor in `args`, for when a shape string alone does not say enough.

        kv.Tensor("B N D", dtype=torch.float32, scale=lambda D: D**-0.5)

    A function in `scale`, `build` or `where` gets the dims and arguments that its parameters name.

    Args:
        shape: A shape string, such as "... D". Only a tensor with `build` may have none.
        dtype: A fixed dtype, which may be an integer or bool one. The default is the swept dtype.
        scale: Multiplies its values. A positive number, or a function that returns one.
        sign: 1 or -1, to keep its values on that side of zero, and off zero itself.
        low, high: Bounds on its values, ends included. Either may stand alone.
        build: A function that makes its values instead. It gets float tensors in float64.
        where: A function that returns the mask of its real elements. The others are padding, which must have
            no effect: in half of the cases the kernel gets NaN there.
        grad: False if it has no gradient. Any other missing gradient fails the check.
        optional: Whether it is None in some cases.
        dense: The last dims of `shape` that the kernel needs contiguous, such as "H D" of "T H D". Only the
            dims before them get other strides.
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
class TensorList:
    """A list of tensors in `args`, with a size for each: `kv.TensorList("L")`, `kv.TensorList("L", "M K")`.

    Lists have equal sizes at equal positions, where they name the same dims.

    Args:
        length: A dim, a number or an expression of dims.
        shape: A shape string. Each position has its own size for each dim that no single tensor has. Without
            a shape the tensors have any rank, and their element count is the dim `numel`.
        same: The dims of `shape` that are equal at all positions, such as "D" of "T D".
        empty: Whether some of the tensors have no elements.
        dtype, scale, sign, low, high, grad, optional, dense: As in `kv.Tensor`.
    """

    length: str | int
    shape: str | None = None
    _: KW_ONLY
    same: str = ""
    empty: bool = True
    dtype: torch.dtype | None = None
    scale: float | Callable[..., float] = 1.0
    sign: int | None = None
    low: float | None = None
    high: float | None = None
    grad: bool = True
    optional: bool = False
    dense: str | None = None


@dataclass(frozen=True)
class Index:
    """A tensor of indices in `args`, from 0 to `below` - 1: `kv.Index("B T", below="V", sentinel=-100)`.

    `below` is a number, a dim or an expression of dims. In some cases a part of the indices is the
    `sentinel`: a number, such as a padding slot, or the name of an option, such as "ignore_index". Along the
    last dim, `distinct` indices never repeat, and `sorted` ones never fall, with the sentinels last. An
    `optional` tensor may be None.
    """

    shape: str
    _: KW_ONLY
    below: str | int
    sentinel: int | str | None = None
    distinct: bool = False
    sorted: bool = False
    dtype: torch.dtype = torch.int64
    optional: bool = False


@dataclass(frozen=True)
class Lengths:
    """A tensor of lengths in `args`, from `at_least` to `at_most` inclusive: `kv.Lengths("B", at_most="N")`.

    `at_most` and `page_size` are each a number, a dim or an expression of dims. With a page size, many
    lengths end at a page's boundary or next to one. `at_least` may name a `kv.CuSeqlens` argument: no length
    is then below its own segment's. An `optional` tensor is None in some cases.
    """

    shape: str
    _: KW_ONLY
    at_most: str | int
    at_least: int | str = 0
    page_size: str | int | None = None
    dtype: torch.dtype = torch.int32
    optional: bool = False


@dataclass(frozen=True)
class CuSeqlens:
    """The cumulative lengths of packed sequences, in `args`: `kv.CuSeqlens("B", total="T")`.

    It has `segments` + 1 sorted boundaries, from 0 to `total`. Each of the two is a number, a dim or an
    expression of dims. Some segments are empty, unless `empty=False`. An `optional` tensor is None in some
    cases.
    """

    segments: str | int
    _: KW_ONLY
    total: str | int
    empty: bool = True
    dtype: torch.dtype = torch.int32
    optional: bool = False


@dataclass(frozen=True)
class BlockTable:
    """Each sequence's pages in a pool, in `args`: `kv.BlockTable("B M", pages="P")`.

    `pages` is a number, a dim or an expression of dims. No page comes twice, unless the pool is too small and
    sequences may hold `shared` ones. The pool's last page is among those that are used.

    `lengths` may name a `kv.Lengths` argument with a `page_size`. The entries past a sequence's last page are
    then the `sentinel` in half of the cases, and in the others any pages.
    """

    shape: str
    _: KW_ONLY
    pages: str | int
    shared: bool = False
    lengths: str | None = None
    sentinel: int = 0
    dtype: torch.dtype = torch.int32
    optional: bool = False


@dataclass(frozen=True)
class Buffer:
    """An output buffer in `args`, as for an `out=` parameter: `kv.Buffer("B D", result="out.0")`.

    Only the kernel gets it, by name and uninitialised. What it holds after the call is compared with the
    reference's `result`. `dtype`, `optional` and `dense` are as in `kv.Tensor`.
    """

    shape: str
    _: KW_ONLY
    result: str = "out"
    dtype: torch.dtype | None = None
    optional: bool = False
    dense: str | None = None


@dataclass(frozen=True)
class Chosen:
    """A choice that the kernel makes internally, such as its top k, in `args`: `kv.Chosen(by=my_topk)`.

    Only the reference gets this argument, so that both sides break ties or choose scales alike. `by` is the
    part of the kernel that makes the choice, and gets the dims and arguments that its parameters name. Its
    result is not judged, so it needs a check of its own. Give its `shape` if a case is to be cut along
    `independent` dims.
    """

    by: Callable[..., torch.Tensor]
    _: KW_ONLY
    shape: str | None = None


@dataclass(frozen=True)
class Scalar:
    """A Python number in `args`, swept from `low` to `high` inclusive: `kv.Scalar(1e-6, 1.0, log=True)`.

    It is an int if both ends are. With `log`, its values are spread evenly on a log scale.
    """

    low: float
    high: float
    _: KW_ONLY
    log: bool = False


@dataclass(frozen=True)
class Step(Scalar):
    """An int in `args` that counts the calls, as an optimizer's step does: `kv.Step()`.

    A case starts it between `low` and `high`, and adds 1 for each further one of its `steps`.
    """

    low: int = 1
    high: int = 100_000


@dataclass(frozen=True, kw_only=True)
class Dim:
    """The sizes that a dim may take: `dims={"D": kv.Dim(at_least=16, at_most=256, multiple_of=8)}`.

    Both bounds are included. To allow only certain sizes, list them instead: `dims={"D": [64, 128]}`.
    """

    at_least: int = 1
    at_most: int | None = None
    multiple_of: int = 1
    power_of_two: bool = False


@dataclass(frozen=True, kw_only=True)
class Output:
    """What to expect of one result: `outputs={"out.1": kv.Output(dtype=torch.float32, grad=False)}`.

    A function in `where` or `judge` gets the dims and arguments that its parameters name.

    Args:
        dtype: The dtype that the kernel returns it in.
        where: A function that returns the mask of its specified elements. The others are not judged, and get
            no upstream gradient.
        grad: False if no gradient flows back through it.
        judge: A function that replaces the tolerance where several results are right, as for an argmax. It
            may also name `got` and `expected`, and returns a mask of the elements that are right.
        exact: True if it must equal the reference's result in its dtype, as a copy or a gather must.
        packed: "fp4", "int4" or "uint4", if each of its bytes holds two such codes, the even element in the
            low bits. Each code is then judged alone, and a failure shows its value.
    """

    dtype: torch.dtype | None = None
    where: Callable[..., torch.Tensor] | None = None
    grad: bool = True
    judge: Callable[..., torch.Tensor | bool] | None = None
    exact: bool = False
    packed: str | None = None


@dataclass(frozen=True)
class Example:
    """A case of fixed size, such as a model's: `examples={"7B": kv.Example({"T": 2048, "D": 4096})}`.

    The full profile runs it, and `kverify bench` times it. `dims` gives every dim its size, `options` gives
    arguments their values, and `scales` multiplies tensors, each by name. With `dtypes`, it runs only in
    those.
    """

    dims: Mapping[str, Any]
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)
    scales: Mapping[str, float] = field(default_factory=dict)
    dtypes: Sequence[torch.dtype | str] | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """The work of one forward pass: `work=kv.Work(flops=lambda M, K, N: 2 * M * K * N)`.

    `kverify bench` derives TFLOP/s and GB/s from it. Each function returns a count, from the dims and
    arguments that its parameters name. `bytes` counts reads and writes together. Either may be left out.
    """

    flops: Callable[..., float] | None = None
    bytes: Callable[..., float] | None = None


@dataclass(frozen=True)
class KnownFault:
    """A strict expected failure: `known_faults=[kv.KnownFault("strides are ignored", tensor="grad.x")]`.

    The check is xfailed if the fault occurs, and fails if it no longer does. It covers findings about
    `tensor` or, with None, a crash, a compile error or a memory fault. `when` restricts it to the cases in
    which it returns true, from the dims and arguments that its parameters name, and `frozen` to those in
    which these arguments require no gradient.

    `stray_read` names a Triton kernel's pointer that is read out of bounds. Such a read then gives NaN, and
    the results are still judged.
    """

    reason: str
    _: KW_ONLY
    tensor: str | None = None
    when: Callable[..., Any] | None = None
    frozen: str | Sequence[str] = ()
    stray_read: str | None = None


@dataclass(frozen=True, init=False)
class Without:
    """All but these names, in `layouts`, `values` or `grad`: `values=kv.Without("neg_inf", "huge")`."""

    names: tuple[str, ...]

    def __init__(self, *names: str) -> None:
        object.__setattr__(self, "names", names)
