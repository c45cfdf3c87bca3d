"""The commonest ops that are not pointwise, on tensors whose first axis holds the samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from kverify._sweep.limits import tensors_in

aten = torch.ops.aten
Form = Callable[..., Any]


def aligned(samples: torch.Tensor, ndim: int) -> torch.Tensor:
    """So that each sample broadcasts against a tensor of `ndim` axes."""
    return samples[(slice(None), *[None] * (ndim + 1 - samples.ndim))] if samples.ndim <= ndim else samples


def _moved(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _reduce(
    func: OpOverload, x: torch.Tensor, axes: Sequence[int] | None = None, *rest: Any, **kwargs: Any
) -> Any:
    return func(x, [_moved(axis) for axis in axes or range(x.ndim - 1)], *rest, **kwargs)


def _along(func: OpOverload, x: Any, axis: int = 0, **kwargs: Any) -> Any:
    return func(x, _moved(axis), **kwargs)


def _embed(func: OpOverload, x: torch.Tensor, sizes: Sequence[int], axis: int, *rest: Any) -> Any:
    return func(x, [len(x), *sizes], _moved(axis), *rest)


def _copy(func: OpOverload, x: torch.Tensor, **kwargs: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def _mask(func: OpOverload, x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    ndim = max(x.ndim, mask.ndim)
    return func(aligned(x, ndim - 1), aligned(mask, ndim - 1), value)


def _multiply(func: OpOverload, a: torch.Tensor, b: torch.Tensor) -> Any:
    return a * b if a.shape[-1] == 1 else a @ b  # BLAS is slow at outer products


_FORMS: dict[OpOverload, Form] = {
    **dict.fromkeys([aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default], _reduce),
    **dict.fromkeys([aten.cumsum.default, aten.cat.default, aten.stack.default], _along),
    **dict.fromkeys([aten.select_backward.default, aten.slice_backward.default], _embed),
    **dict.fromkeys([aten.mm.default, aten.bmm.default], _multiply),
    aten.clone.default: _copy,
    aten.masked_fill.Scalar: _mask,
}


def form_of(func: OpOverload, args: Sequence[Any]) -> Form | None:
    """Scalars and empty tensors have rules of their own about axes, which another axis would break."""
    form = _FORMS.get(func)
    return form if form and all(x.ndim and x.numel() for x in tensors_in(args)) else None


def with_samples(value: Any, samples_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [with_samples(item, samples_of) for item in value]
    return samples_of(value) if isinstance(value, torch.Tensor) else value
