"""Runs an op on all samples of its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from kverify._oracle import forms
from kverify._oracle.shadows import Shadows
from kverify._sweep.limits import tensors_in

Prepare = Callable[[torch.Tensor], torch.Tensor]  # gives the samples of a float argument

# The ops in which a mask decides a shape, and so must be the same for all samples.
_MASKED_BY_SHAPE = (
    "index",
    "index_put",
    "_index_put_impl",
    "masked_select",
    "masked_scatter",
    "masked_scatter_backward",
)


@dataclass(frozen=True)
class Op:
    func: OpOverload
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[torch.Tensor]  # exact
    narrow: bool  # whether an argument comes from a tensor of the swept dtype
    noisy: bool
    asked: torch.dtype | None


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


class Batch:
    def __init__(self, shadows: Shadows, device: torch.device) -> None:
        self.shadows, self.device = shadows, device

    def _read(self, tensor: torch.Tensor, prepare: Prepare | None) -> torch.Tensor:
        return prepare(tensor) if prepare and is_inexact(tensor) else self.shadows.read(tensor)

    def pointwise(self, op: Op, prepare: Prepare | None = None, second: Any = None) -> torch.Tensor:
        """In one call. `second` stands in for the second argument."""
        ndim = op.results[0].ndim

        def batch(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return forms.aligned(self._read(value, prepare).to(self.device), ndim)

        if second is None:
            result: torch.Tensor = op.func(*map(batch, op.args), **op.kwargs)
        else:  # it may turn a scalar into a tensor, which is another overload
            first, second = batch(op.args[0]), forms.aligned(second, ndim)
            result = op.func.overloadpacket(first, second, *op.args[2:], **op.kwargs)
        return result

    def each(self, op: Op, prepare: Prepare | None = None) -> list[torch.Tensor]:
        """In one call for each sample, unless the op has a batched form."""

        def samples_of(value: torch.Tensor) -> torch.Tensor:
            return self._read(value, prepare).expand(count, *value.shape)

        def batch(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(zip(*map(batch, value), strict=True)) if tensors_in(value) else [value] * count
            if not isinstance(value, torch.Tensor):
                return [value] * count
            if value.dtype == torch.bool and op.name in _MASKED_BY_SHAPE:
                return [value] * count
            return samples_of(value).unbind()

        count = self.shadows.count if op.noisy or prepare else 1
        if form := forms.form_of(op.func, op.args):
            return [form(op.func, *forms.with_samples(op.args, samples_of), **op.kwargs)]
        results = [tensors_in(op.func(*args, **op.kwargs)) for args in zip(*map(batch, op.args), strict=True)]
        return [torch.stack(samples) for samples in zip(*results, strict=True)]
