"""Tensors set inside NaN-filled buffers, so that a stray read gives NaN and a stray write shows."""

from typing import Any

import torch

from kverify._inputs.tensors import InputTensor
from kverify._torch.dtypes import bits
from kverify._torch.guarded_views import GUARDED_VIEWS, GuardedView
from kverify._triton import Place, set_place

_MARGIN = 1024  # elements on each side; a multiple of 256 bytes, so alignment is that of a new tensor
_FAR = 2**31  # elements, from which an offset overflows int32


class GuardedTensor:
    """An input in its layout on the device, with a margin on both sides. The kernel gets `tensor`."""

    def __init__(
        self, tensor: InputTensor, device: str, dtype: torch.dtype | None = None, name: str = "an input"
    ) -> None:
        values, strides = tensor.values, tensor.geometry.strides
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True))
        # An offset that wraps around in 32 bits must land in the buffer too, or it breaks the CUDA context.
        self._is_far = span > _FAR
        start = (_FAR if self._is_far else _MARGIN) + tensor.geometry.offset
        self._buffer = torch.empty(start + span + _MARGIN, dtype=dtype or values.dtype, device=device)
        set_place(self._buffer, Place.GPU)
        self._geometry = (values.shape, strides, start)
        view = GuardedView(name, start, tuple(values.shape), strides, self._buffer.itemsize)
        GUARDED_VIEWS[self._buffer.untyped_storage()] = view
        self.tensor = self._buffer.new_empty(0)
        self.fill(tensor)

    def fill(self, tensor: InputTensor) -> None:
        """Write new values. `tensor` keeps its identity and address, and autograd sees the write."""
        values = tensor.values.to(self._buffer.device, self._buffer.dtype)
        if tensor.padding is not None:
            nan = bits(values.new_full((), torch.nan))  # on the bits, since fp8 has no such op
            values = bits(values).masked_fill(tensor.padding.to(values.device), nan).view(values.dtype)
        shape, strides, start = self._geometry
        self._buffer.fill_(torch.nan if values.is_floating_point() else 0)
        stored = tuple(slice(None) if stride else slice(1) for stride in strides)
        self._inside(self._buffer)[stored].copy_(values[stored])
        self._values = values
        self._before = None if self._is_far else self._buffer.clone()
        # Not a view as far as autograd knows, like most tensors that a kernel gets.
        self.tensor.detach_().set_(self._buffer.untyped_storage(), start, shape, strides)

    def _inside(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.as_strided(*self._geometry)

    def contents(self) -> torch.Tensor:
        return self._inside(self._buffer)

    def changes(self) -> tuple[int, int]:
        """How many elements have been changed inside the tensor, and how many around it."""
        if self._before is not None and torch.equal(bits(self._buffer), bits(self._before)):
            return 0, 0
        inside = int((bits(self.contents()) != bits(self._values)).sum())
        if self._before is None:
            return inside, 0
        changed = bits(self._buffer) != bits(self._before)
        self._inside(changed).fill_(False)
        return inside, int(changed.sum())


def differentiable(guarded: GuardedTensor, writable: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The tensor to pass, and the leaf that gets its gradient. Autograd allows no write to a leaf."""
    if not writable:
        return guarded.tensor, guarded.tensor.requires_grad_()
    leaf = torch.zeros_like(guarded.tensor, requires_grad=True)
    with torch.enable_grad():
        return _Attach.apply(leaf, guarded), leaf


class _Attach(torch.autograd.Function):
    """Returns the guarded tensor as a non-leaf, whose gradient goes to `leaf`."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, guarded: GuardedTensor) -> torch.Tensor:
        return guarded.tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
