"""`cdist` and `pdist`, forward and backward, in terms of primitive ops."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten


def by_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Euclidean distances from |a|^2 + |b|^2 - 2 a.b, which cancels. `compute_mode` chooses it."""
    left, right = (x.square().sum(-1, keepdim=True) for x in (a, b))
    rows = torch.cat([a * -2, left, torch.ones_like(left)], -1)
    columns = torch.cat([b, torch.ones_like(right), right], -1)
    return (rows @ columns.mT).clamp(min=0).sqrt()


def _difference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Exactly 0 between equal values. Noise there would give a point's distance from itself a gradient."""
    return (a - b).masked_fill(a == b, 0)


def _norm(difference: torch.Tensor, p: float) -> torch.Tensor:
    return difference.square().sum(-1).sqrt() if p == 2 else torch.linalg.vector_norm(difference, p, -1)


def _norm_backward(
    gradient: torch.Tensor, difference: torch.Tensor, p: float, norm: torch.Tensor
) -> torch.Tensor:
    """The gradient of the differences. As in torch, it is 0 where one of them is."""
    if p == 0:
        return torch.zeros_like(difference)
    if p == 2:
        return difference * (gradient / norm).masked_fill(norm == 0, 0)[..., None]
    signed, size = gradient[..., None] * difference.sign(), difference.abs()
    if p == 1:
        return signed
    if p == math.inf:
        return signed.masked_fill(size != size.amax(-1, keepdim=True), 0)
    return (signed * (size / norm[..., None]).pow(p - 1)).masked_fill(difference == 0, 0)


def _cdist(a: torch.Tensor, b: torch.Tensor, p: float, compute_mode: int | None) -> torch.Tensor:
    return _norm(_difference(a[..., None, :], b[..., None, :, :]), p)


def _cdist_backward(
    gradient: torch.Tensor, a: torch.Tensor, b: torch.Tensor, p: float, distances: torch.Tensor
) -> torch.Tensor:
    return _norm_backward(gradient, _difference(a[..., None, :], b[..., None, :, :]), p, distances).sum(-2)


def _pairs(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices of each pair of rows, as [2, pairs], and their differences."""
    rows = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return rows, _difference(x[rows[0]], x[rows[1]])


def _pdist(x: torch.Tensor, p: float = 2) -> torch.Tensor:
    return _norm(_pairs(x)[1], p)


def _pdist_backward(
    gradient: torch.Tensor, x: torch.Tensor, p: float, distances: torch.Tensor
) -> torch.Tensor:
    rows, difference = _pairs(x)
    terms = _norm_backward(gradient, difference, p, distances)
    return torch.zeros_like(x).index_add(0, rows.flatten(), torch.cat([terms, -terms]))


def _cdist_terms(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> int:
    return math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-2:].numel()


DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    aten._cdist_forward.default: _cdist,
    aten._cdist_backward.default: _cdist_backward,
    aten._pdist_forward.default: _pdist,
    aten._pdist_backward.default: _pdist_backward,
}
TERMS: dict[OpOverload, Callable[..., int]] = {
    aten._cdist_forward.default: _cdist_terms,
    aten._pdist_forward.default: lambda x, *rest: len(x) * x.numel() // 2,
}
