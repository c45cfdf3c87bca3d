"""Keeps a reference in float64, however it is written."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from kverify._oracle.rewrites import WIDER, Rewrite
from kverify._sweep.profiles import Budget
from kverify.errors import OracleError

aten = torch.ops.aten
_OP_OVERHEAD = 500  # what one op costs apart from its elements, in elements


class OverBudget(BaseException):
    """The reference needs more work than the case may take. No `except Exception` in it can swallow this."""


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


class Lift(TorchDispatchMode):
    """Runs every op in float64, and counts the elements computed."""

    def __init__(self, device: torch.device, budget: Budget | None = None) -> None:
        super().__init__()
        self.device, self.budget = device, budget
        self.work = 0
        self.ops: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first op imports torch._dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise OracleError(
                f"the reference is random: it calls {func.overloadpacket}. Random ops are out of scope. "
                "Pass the randomness in as an argument, or turn it off."
            )
        asked = kwargs.get("dtype")
        if asked in WIDER:
            kwargs["dtype"] = WIDER[asked]
        if func is aten.view.dtype and args[0].is_floating_point():
            raise OracleError("the reference reads a float's bits, which are different ones in float64.")
        written = int(func._schema.is_mutable and "out" not in kwargs)
        args = [*args[:written], *map(self._lift, args[written:])]
        return self.apply(func, args, kwargs, asked)

    def apply(
        self, func: OpOverload, args: list[Any], kwargs: dict[str, Any], asked: torch.dtype | None
    ) -> Any:
        """Run one lifted op. `asked` is the dtype that the reference wanted of it."""
        if func.is_view:
            return func(*args, **kwargs)
        if self.budget is not None and (
            self.work > self.budget.work or _foreseen(func, args) > self.budget.largest
        ):
            raise OverBudget
        out = func(*args, **kwargs)
        self.ops.add(func.overloadpacket.__name__)
        self.work += _OP_OVERHEAD + sum(tensor.numel() for tensor in tensors_in(out))
        return out

    def _lift(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            stray = value.device.type != self.device.type and value.ndim > 0
            if value.dtype in WIDER or stray:
                return value.to(self.device if stray else value.device, WIDER.get(value.dtype, value.dtype))
        elif isinstance(value, list | tuple):
            return type(value)(map(self._lift, value))
        return value


def _foreseen(func: OpOverload, args: list[Any]) -> int:
    """The size of the result, for the ops that can make one far larger than their arguments."""
    if func.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        return int(math.prod(args[-2].shape[:-1]) * args[-1].shape[-1])
    if torch.Tag.pointwise in func.tags:
        shapes = [tensor.shape[::-1] for tensor in tensors_in(args)]
        rank = max(map(len, shapes), default=0)
        return math.prod(max(shape[axis] for shape in shapes if axis < len(shape)) for axis in range(rank))
    if args and isinstance(args[0], list | tuple) and all(isinstance(size, int) for size in args[0]):
        return int(math.prod(args[0]))
    return 0


@contextmanager
def in_float64(mode: Lift) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.autograd.set_multithreading_enabled(False),
            Rewrite(mode.device),
            mode,
        ):
            yield
    finally:
        torch.set_default_dtype(default)
