"""Finds the terms of a sum that nearly repeat, since those all round the same way."""

from collections.abc import Iterable
from typing import Any

import torch

_NEAR = 0.25  # of a term. Terms that differ by more round either way, even if they are as small as an ulp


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


def share_of_products(name: str, args: list[Any]) -> torch.Tensor:
    """For each result of a matmul, or for all of a convolution. Products repeat where both factors do."""
    if name.startswith("convolution"):
        shares = [repeating(x).mean() for x in args[: 3 if name.endswith("backward") else 2]]
        return shares[0] * torch.stack(shares[1:]).max()
    a, b = args[:2]
    rows = _like_the_next(a, -1).sum(-1, keepdim=b.ndim > 1)
    columns = _like_the_next(b, -2).sum(-2, keepdim=True) if b.ndim > 1 else _like_the_next(b, 0).sum()
    return rows * (columns.to(a.dtype) / a.shape[-1] ** 2)
