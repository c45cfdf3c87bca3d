"""Applies an op to all noise samples, which lie along the first axis of its tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from kverify._oracle.shadows import Shadows
from kverify._torch.dispatch import tensors_in

aten = torch.ops.aten
Batched = Callable[..., Any]
Prepare = Callable[[torch.Tensor], torch.Tensor]  # gives the samples of a float argument

# The ops in which a mask decides a shape, and so must be the same for all samples.
_INDEXING = ("index", "index_put", "_index_put_impl")
_MASKED_BY_SHAPE = (*_INDEXING, "masked_select", "masked_scatter", "masked_scatter_backward")


@dataclass(frozen=True)
class OpCall:
    """One call of an aten op, with its exact arguments and results."""

    func: OpOverload
    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[torch.Tensor]  # exact
    narrow: bool  # whether an argument comes from a tensor of the swept dtype
    noisy: bool  # whether an argument has samples
    asked: torch.dtype | None  # the dtype that the reference wanted of it
    # An idiom's samples of an argument, which take the place of the rule's. None where it has none.
    special: Callable[[torch.Tensor], torch.Tensor | None] = lambda tensor: None


class Batcher:
    """Runs an op on the samples of its arguments, and adds no noise of its own."""

    def __init__(self, shadows: Shadows, device: torch.device) -> None:
        self.shadows, self.device = shadows, device

    def _read(self, op: OpCall, tensor: torch.Tensor, prepare: Prepare | None) -> torch.Tensor:
        if not (prepare and is_inexact(tensor)):
            return self.shadows.read(tensor)
        samples = op.special(tensor)
        return prepare(tensor) if samples is None else samples

    def pointwise(self, op: OpCall, prepare: Prepare | None = None, second: Any = None) -> torch.Tensor:
        """The samples of a pointwise op, in one call. `second` replaces the second argument."""
        ndim = op.results[0].ndim

        def batch(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return _aligned(self._read(op, value, prepare).to(self.device), ndim)

        if second is None:
            result: torch.Tensor = op.func(*map(batch, op.args), **op.kwargs)
        else:  # it may turn a scalar into a tensor, which is another overload
            first, second = batch(op.args[0]), _aligned(second, ndim)
            result = op.func.overloadpacket(first, second, *op.args[2:], **op.kwargs)
        return result

    def each(self, op: OpCall, prepare: Prepare | None = None) -> list[torch.Tensor]:
        """The samples of each result, in one call for each sample unless the op has a batched form."""

        def samples_of(value: torch.Tensor) -> torch.Tensor:
            return self._read(op, value, prepare).expand(count, *value.shape)

        def batch(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return list(zip(*map(batch, value), strict=True)) if tensors_in(value) else [value] * count
            if not isinstance(value, torch.Tensor):
                return [value] * count
            if value.dtype == torch.bool and op.name in _MASKED_BY_SHAPE:
                return [value] * count
            return samples_of(value).unbind()

        count = self.shadows.count if op.noisy or prepare else 1
        if batched := batched_op(op.func, op.args):
            return [batched(op.func, *with_samples(op.args, samples_of), **op.kwargs)]
        results = [tensors_in(op.func(*args, **op.kwargs)) for args in zip(*map(batch, op.args), strict=True)]
        return [torch.stack(samples) for samples in zip(*results, strict=True)]


def batched_op(func: OpOverload, args: Sequence[Any]) -> Batched | None:
    """The op on all samples at once, if it has such a form. Scalars and empty tensors have none."""
    # They have rules of their own about axes, which another axis would break.
    return _BATCHED.get(func) if all(x.ndim and x.numel() for x in tensors_in(args)) else None


def with_samples(value: Any, samples_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [with_samples(item, samples_of) for item in value]
    return samples_of(value) if isinstance(value, torch.Tensor) else value


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def _aligned(samples: torch.Tensor, ndim: int) -> torch.Tensor:
    """The samples, with axes inserted so that each broadcasts against a tensor of `ndim` axes."""
    return samples[(slice(None), *[None] * (ndim + 1 - samples.ndim))] if samples.ndim <= ndim else samples


def _moved(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def _reduce(
    func: OpOverload, x: torch.Tensor, axes: Sequence[int] | None = None, *rest: Any, **kwargs: Any
) -> Any:
    return func(x, [_moved(axis) for axis in axes or range(x.ndim - 1)], *rest, **kwargs)


def _along(func: OpOverload, x: Any, axis: int = 0, **kwargs: Any) -> Any:
    return func(x, _moved(axis), **kwargs)


def _transform(func: OpOverload, x: torch.Tensor, axes: Sequence[int], *rest: Any) -> Any:
    return func(x.contiguous(), [_moved(axis) for axis in axes], *rest)


def _embed(func: OpOverload, x: torch.Tensor, sizes: Sequence[int], axis: int, *rest: Any) -> Any:
    return func(x, [len(x), *sizes], _moved(axis), *rest)


def _copy(func: OpOverload, x: torch.Tensor, **kwargs: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def _mask(func: OpOverload, x: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    ndim = max(x.ndim, mask.ndim)
    return func(_aligned(x, ndim - 1), _aligned(mask, ndim - 1), value)


def _multiply(func: OpOverload, a: torch.Tensor, b: torch.Tensor) -> Any:
    return a * b if a.shape[-1] == 1 else a @ b  # BLAS is slow at outer products


# The commonest ops that are not pointwise.
_BATCHED: dict[OpOverload, Batched] = {
    **dict.fromkeys([aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default], _reduce),
    **dict.fromkeys([aten.cumsum.default, aten.cat.default, aten.stack.default], _along),
    **dict.fromkeys([aten.select_backward.default, aten.slice_backward.default], _embed),
    **dict.fromkeys([aten.mm.default, aten.bmm.default], _multiply),
    **dict.fromkeys([aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default], _transform),
    aten.clone.default: _copy,
    aten.masked_fill.Scalar: _mask,
}
