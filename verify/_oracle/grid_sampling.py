"""`grid_sample` in two and three dims, forward and backward, in terms of primitive ops.

A kernel finds each position in fp32. So its weights err with the size of the image, and a position next to a
pixel may fall on either side of it, where the grid's gradient jumps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload

from kverify._oracle.interpolation import Filter, cubic_slopes, cubic_weights, linear_slopes, linear_weights

aten = torch.ops.aten
# torch's numbers for the modes and the paddings.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_FILTERS: dict[int, tuple[Filter, Filter]] = {
    _LINEAR: (linear_weights, linear_slopes),
    _NEAREST: (lambda t: {0: torch.ones_like(t)}, lambda t: {0: torch.zeros_like(t)}),
    _CUBIC: (cubic_weights, cubic_slopes),
}
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}


@dataclass(frozen=True)
class _Taps:
    """The pixels that each point reads along one axis. All tensors are [batch, points, taps]."""

    size: int
    indices: torch.Tensor  # some lie outside the image
    weights: torch.Tensor
    slopes: torch.Tensor  # of the weights, by the point's coordinate


def _padded(x: torch.Tensor, size: int, padding: int, aligned: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The positions that the padding reads in place of `x`, and their derivatives: 1, -1 or 0."""
    direction = torch.ones_like(x)
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        turns = ((x - low) / span).floor()
        rest, is_odd = x - low - turns * span, _to_index(turns) % 2 == 1
        x, direction = torch.where(is_odd, span - rest, rest) + low, direction.masked_fill(is_odd, -1)
    if padding == _ZEROS:
        return x, direction
    return x.clamp(0, size - 1), direction.masked_fill((x <= 0) | (x >= size - 1), 0)


def _to_index(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0).clamp(-(2**40), 2**40).long()


def _axis_taps(coordinates: torch.Tensor, size: int, mode: int, padding: int, aligned: bool) -> _Taps:
    stretch = (size - 1 if aligned else size) / 2
    positions, direction = (coordinates + 1) * stretch - (0 if aligned else 0.5), torch.ones_like(coordinates)
    if mode != _CUBIC:
        positions, direction = _padded(positions, size, padding, aligned)
    base = positions.round() if mode == _NEAREST else positions.floor()
    weights, slopes = (each(positions - base) for each in _FILTERS[mode])
    indices = _to_index(base)[..., None] + torch.arange(min(weights), max(weights) + 1, device=base.device)
    if mode == _CUBIC:  # it pads each tap, and not the position
        indices = _padded_indices(indices, size, padding, aligned)
    by_coordinate = torch.stack(list(slopes.values()), -1) * (direction * stretch)[..., None]
    return _Taps(size, indices, torch.stack(list(weights.values()), -1), by_coordinate)


def _padded_indices(indices: torch.Tensor, size: int, padding: int, aligned: bool) -> torch.Tensor:
    if padding == _REFLECTION and size > 1:
        period = 2 * (size - 1 if aligned else size)
        indices = torch.minimum(indices % period, period - (not aligned) - indices % period)
    return indices if padding == _ZEROS else indices.clamp(0, size - 1)


def _taps(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, aligned: bool) -> list[_Taps]:
    """For each axis of the image. The grid has its coordinates in the opposite order."""
    axes = zip(reversed(grid.flatten(1, -2).unbind(-1)), x.shape[2:], strict=True)
    return [_axis_taps(coordinates, size, mode, padding, aligned) for coordinates, size in axes]


def _outer(factors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The product for each combination of the axes' taps, as [batch, 1, points, taps]."""
    return reduce(lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2), factors)[:, None]


def _pixels(x: torch.Tensor, axes: Sequence[_Taps]) -> torch.Tensor:
    """The flat index of each tap, as [batch, channels, points * taps]. Those outside are one past the end."""
    flat = torch.zeros_like(axes[0].indices[..., :1])
    for axis in axes:
        flat = (flat[..., None] * axis.size + axis.indices.clamp(0, axis.size)[..., None, :]).flatten(-2)
    is_inside = _outer([(axis.indices >= 0) & (axis.indices < axis.size) for axis in axes])
    return torch.where(is_inside, flat[:, None], x.shape[2:].numel()).flatten(2).expand(-1, x.shape[1], -1)


def _values(x: torch.Tensor, pixels: torch.Tensor, taps: int) -> torch.Tensor:
    return torch.unflatten(F.pad(x.flatten(2), (0, 1)).gather(2, pixels), 2, (-1, taps))


def _forward(x: torch.Tensor, grid: torch.Tensor, mode: int, padding: int, aligned: bool) -> torch.Tensor:
    axes = _taps(x, grid, mode, padding, aligned)
    weights = _outer([axis.weights for axis in axes])
    values = _values(x, _pixels(x, axes), weights.shape[-1])
    return torch.unflatten((values * weights).sum(-1), 2, grid.shape[1:-1])


def _backward(
    gradient: torch.Tensor,
    x: torch.Tensor,
    grid: torch.Tensor,
    mode: int,
    padding: int,
    aligned: bool,
    wanted: Sequence[bool] = (True, True),
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """The gradients of the image and the grid. As in torch, only the first can be left out."""
    axes, gradient = _taps(x, grid, mode, padding, aligned), gradient.flatten(2)[..., None]
    weights, pixels = _outer([axis.weights for axis in axes]), _pixels(x, axes)
    values, by_axis = _values(x, pixels, weights.shape[-1]) * gradient, []
    for moved in reversed(axes):
        slopes = _outer([axis.slopes if axis is moved else axis.weights for axis in axes])
        by_axis.append((values * slopes).sum((1, 3)))
    of_grid = torch.stack(by_axis, -1).reshape(grid.shape)
    if not wanted[0]:
        return None, of_grid
    zeros = x.new_zeros(*x.shape[:2], x.shape[2:].numel() + 1)
    return zeros.scatter_add(2, pixels, (gradient * weights).flatten(2))[..., :-1].reshape(x.shape), of_grid


def sample_where_finite(
    input: torch.Tensor, grid: torch.Tensor, *args: Any, using: Callable[..., torch.Tensor], **kwargs: Any
) -> torch.Tensor:
    """NaN for a point that is not finite. torch reads any pixel there, and its backward can crash."""
    if grid.isfinite().all():
        return using(input, grid, *args, **kwargs)
    out = using(input, grid.nan_to_num(0, 0, 0), *args, **kwargs)
    return out + (grid.detach() * 0).sum(-1)[:, None]


def _terms(x: torch.Tensor, grid: torch.Tensor, mode: int = _LINEAR, *rest: Any) -> int:
    return int(x.shape[1] * grid.shape[:-1].numel() * _TAPS[mode] ** grid.shape[-1])


_FORWARD = (aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    **dict.fromkeys(_FORWARD, _forward),
    aten.grid_sampler_2d_backward.default: _backward,
    aten.grid_sampler_3d_backward.default: _backward,
    aten.cudnn_grid_sampler.default: lambda x, grid: _forward(x, grid, _LINEAR, _ZEROS, True),
    aten.cudnn_grid_sampler_backward.default: (
        lambda x, grid, gradient: _backward(gradient, x, grid, _LINEAR, _ZEROS, True)
    ),
}
TERMS: dict[OpOverload, Callable[..., int]] = dict.fromkeys(
    [*_FORWARD, aten.cudnn_grid_sampler.default], _terms
)
