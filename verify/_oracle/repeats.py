"""Finds the terms of a sum that nearly repeat, since those all round the same way."""

from collections.abc import Iterable
from typing import Any

import torch

_NEAR = 0.25  # of a term. Terms that differ by more round either way, even if they are as small as an ulp
_FEW = 1 / 5  # of a sum's terms. The drift that every long sum is allowed covers those


def _like_the_next(x: torch.Tensor, axis: int) -> torch.Tensor:
    """One shorter along `axis`. Zeros do not count: adding them is exact."""
    length = x.shape[axis] - 1
    return (x.narrow(axis, 1, length) / x.narrow(axis, 0, length)).sub_(1).abs_() < _NEAR


def repeating(x: torch.Tensor, axes: Iterable[int] | None = None) -> torch.Tensor:
    """1 for each element that is like its next one along any of the axes, which are all by default."""
    found = torch.zeros_like(x, dtype=torch.bool)
    for axis in range(x.ndim) if axes is None else axes:
        if x.ndim and x.shape[axis] > 1:
            found.narrow(axis, 0, x.shape[axis] - 1).logical_or_(_like_the_next(x, axis))
    return found.to(x.dtype)


def unless_few(share: torch.Tensor) -> torch.Tensor:
    """Chance alone makes a few terms repeat."""
    return torch.where(share > _FEW, share, 0)


def share_of_products(name: str, args: list[Any]) -> torch.Tensor | None:
    """For each result of a matmul, or for all of a convolution. Products repeat where both factors do.

    It is None for a matmul in which few do. That is the usual case, and its smaller operand shows it.
    """
    if name.startswith("convolution"):
        shares = [repeating(x).mean() for x in args[: 3 if name.endswith("backward") else 2]]
        return shares[0] * torch.stack(shares[1:]).max()
    a, b = args[:2]
    is_matrix, shares = b.ndim > 1, []
    for x, axis in sorted([(a, -1), (b, -2 if is_matrix else -1)], key=lambda side: side[0].numel()):
        shares.append(_like_the_next(x, axis).sum(axis, keepdim=is_matrix).to(x.dtype) / x.shape[axis])
        if not (shares[-1] > _FEW).any():
            return None
    return shares[0] * shares[1]
