"""Linear and cubic interpolation, forward and backward, in terms of primitive ops."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
# From how far a position is past an element, the weight of each of its neighbours, by their offset from it.
Filter = Callable[[torch.Tensor], dict[int, torch.Tensor]]
_A = -0.75  # torch's slope of the cubic filter at 1


def linear_weights(t: torch.Tensor) -> dict[int, torch.Tensor]:
    return {0: 1 - t, 1: t}


def cubic_weights(t: torch.Tensor) -> dict[int, torch.Tensor]:
    near = [((_A + 2) * d - (_A + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((_A * d - 5 * _A) * d + 8 * _A) * d - 4 * _A for d in (1 + t, 2 - t)]
    return {-1: far[0], 0: near[0], 1: near[1], 2: far[1]}


def linear_slopes(t: torch.Tensor) -> dict[int, torch.Tensor]:
    """The derivatives of `linear_weights`."""
    return {0: torch.full_like(t, -1), 1: torch.ones_like(t)}


def cubic_slopes(t: torch.Tensor) -> dict[int, torch.Tensor]:
    """The derivatives of `cubic_weights`."""
    near = [(3 * (_A + 2) * d - 2 * (_A + 3)) * d for d in (t, 1 - t)]
    far = [(3 * _A * d - 10 * _A) * d + 8 * _A for d in (1 + t, 2 - t)]
    return {-1: far[0], 0: near[0], 1: -near[1], 2: -far[1]}


@dataclass(frozen=True)
class _Axis:
    """One axis of an interpolation, from `old` elements to `new` ones."""

    index: int
    old: int
    new: int
    factor: float | None

    def taps(
        self, weights: Filter, aligned: bool, like: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """For each neighbour, its indices among the old elements and its weights."""
        centre, step = 0.5, 1 / self.factor if self.factor else self.old / self.new
        if aligned:
            centre, step = 0, (self.old - 1) / max(self.new - 1, 1)
        positions = (torch.arange(self.new, dtype=like.dtype, device=like.device) + centre) * step - centre
        below = positions.floor().long()
        for offset, weight in weights(positions - below).items():
            indices = (below + offset).clamp(0, self.old - 1)
            yield indices, weight.view(-1, *[1] * (like.ndim - 1 - self.index))


def _resampled_axes(
    shape: Sequence[int], sizes: Sequence[int], factors: Sequence[float | None]
) -> list[_Axis]:
    """The axes in order. Those that shrink go first, so that no step is larger than both ends."""
    axes = [_Axis(i, shape[i], *each) for i, each in enumerate(zip_longest(sizes, factors), 2)]
    return sorted(axes, key=lambda axis: axis.new / axis.old)


def _resample(
    weights: Filter, x: torch.Tensor, sizes: Sequence[int], aligned: bool, *factors: float | None
) -> torch.Tensor:
    """Linear or cubic interpolation. torch's own decompositions have no backward pass.

    A kernel finds each source position in fp32, so its weights err with the position, not with their size.
    """
    for axis in _resampled_axes(x.shape, sizes, factors):
        terms = [x.index_select(axis.index, at) * weight for at, weight in axis.taps(weights, aligned, x)]
        x = torch.stack(terms).sum(0)
    return x


def _resample_backward(
    weights: Filter,
    gradient: torch.Tensor,
    sizes: Sequence[int],
    shape: Sequence[int],
    aligned: bool,
    *factors: float | None,
) -> torch.Tensor:
    for axis in reversed(_resampled_axes(shape, sizes, factors)):
        taps = list(axis.taps(weights, aligned, gradient))
        terms = torch.cat([gradient * weight for _, weight in taps], axis.index)
        zeros = gradient.new_zeros([axis.old if i == axis.index else n for i, n in enumerate(gradient.shape)])
        gradient = zeros.index_add(axis.index, torch.cat([at for at, _ in taps]), terms)
    return gradient


_FILTERS: dict[str, Filter] = {
    **dict.fromkeys(["linear1d", "bilinear2d", "trilinear3d"], linear_weights),
    "bicubic2d": cubic_weights,
}
RESAMPLING: dict[OpOverload, Callable[..., Any]] = {
    getattr(aten, f"upsample_{name}{suffix}").default: partial(direction, weights)
    for name, weights in _FILTERS.items()
    for suffix, direction in (("", _resample), ("_backward", _resample_backward))
}
