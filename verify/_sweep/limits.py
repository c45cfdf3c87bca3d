"""Stops torch code that would do more than a case may, before it allocates."""

import math
import os
import weakref
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from kverify._sweep.profiles import Budget
from kverify.errors import DescriptionError

aten = torch.ops.aten
_OP_OVERHEAD = 500  # what one op costs apart from its elements, in elements
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class OverBudget(BaseException):
    """The case needs more work than it may take. No `except Exception` in a user's code can swallow this."""


class OverMemory(BaseException):
    """Its argument is the bytes that would have been held at once."""


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors among an op's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in tensors_in(value)]
    return []


@cache
def memory_of(device: torch.device) -> int:
    """In bytes. A container's limit counts."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    texts = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if os.access(path, os.R_OK)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(text) for text in texts if text.isdigit())])


def too_large(what: str, needed: int, device: torch.device, advice: str) -> DescriptionError:
    place = "the GPU" if device.type == "cuda" else "this machine"
    return DescriptionError(
        f"this case does not fit in memory: {what} at least {needed / 2**30:,.1f} GiB, and {place} has "
        f"{memory_of(device) / 2**30:,.1f} GiB. {advice}"
    )


class Meter:
    """Counts the elements that ops compute and, given `room`, the bytes that their results hold."""

    def __init__(self, budget: Budget | None = None, room: int | None = None) -> None:
        self.budget, self.room = budget, room
        self.work = self.live = self.peak = self.largest = 0
        self._held: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        foreseen = _foreseen(func, args)
        if self.budget is not None and (self.work > self.budget.work or foreseen > self.budget.largest):
            raise OverBudget
        if not func._schema.is_mutable:
            self.admit(8 * foreseen)
        out = func(*args, **kwargs)
        for tensor in tensors_in(out):
            self.work += tensor.numel()
            self.hold(tensor)
        self.work += _OP_OVERHEAD
        return out

    def admit(self, size: int) -> None:
        if self.room is not None and self.live + size > self.room:
            raise OverMemory(self.live + size)

    def hold(self, tensor: torch.Tensor) -> None:
        if self.room is None or tensor.layout != torch.strided:
            return
        if (storage := tensor.untyped_storage()) not in self._held:
            self._held.add(storage)
            weakref.finalize(storage, self._release, size := storage.nbytes())
            self.live += size
            self.peak, self.largest = max(self.peak, self.live), max(self.largest, size)

    def _release(self, size: int) -> None:
        self.live -= size


class Metered(TorchDispatchMode):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self.meter = meter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first op imports torch._dynamo, which takes seconds

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.meter.run(func, args, kwargs or {})


def _foreseen(func: OpOverload, args: Sequence[Any]) -> int:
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
