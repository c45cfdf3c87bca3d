"""Composite ops in terms of primitive ones: torch's decompositions, and others where kernels differ."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from kverify._oracle import distances, embedding_bags, grid_sampling
from kverify._oracle.interpolation import RESAMPLING

aten = torch.ops.aten


@cache
def decomposition(func: OpOverload) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table  # slow to import, and many checks never get here

    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    return _DECOMPOSITIONS.get(func) or decomposition_table.get(func)


@cache
def composite(func: OpOverload) -> Callable[..., Any] | None:
    """The op as a sequence of others, if torch itself runs it so."""
    return func.decompose if func._can_decompose() else _UNFUSED.get(func)


def hidden_terms(func: OpOverload, args: Sequence[Any]) -> int:
    """The size of the largest step in the op's decomposition, where its results do not show that."""
    return _TERMS[func](*args) if func in _TERMS else 0


def scaled_mm(
    input: torch.Tensor,
    mat2: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> torch.Tensor:
    """`torch._scaled_mm`, which takes no float64, with a scale for each tensor or each row."""
    if scale_result is not None or scale_a.numel() > len(input) or scale_b.numel() > mat2.shape[1]:
        raise ValueError(
            "kverify models torch._scaled_mm only with tensor or row scales. Write this one out."
        )
    product = input.float() @ mat2.float() * scale_a.reshape(-1, 1) * scale_b.reshape(1, -1)
    return (product if bias is None else product + bias).to(out_dtype or input.dtype)


def _var_mean(
    x: torch.Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The variance in two passes: a kernel gets no tolerance for the cancellation of a one-pass variance."""
    mean = x.mean(dim, keepdim=True)
    centred = x - mean
    squares = (centred * centred).sum(dim, keepdim=keepdim)
    count = x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction)
    return squares / max(count, 0), mean.reshape(squares.shape)


def _std_mean(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return x.softmax(dim).masked_fill(x.isneginf().all(dim, keepdim=True), 0)


def _vector_norm(
    x: torch.Tensor,
    order: float = 2,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    if order in (torch.inf, -torch.inf):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dim or [], keepdim)
    if order == 0:
        return (x != 0).sum(dim, keepdim, dtype=x.dtype)
    return x.abs().pow(order).sum(dim, keepdim).pow(1 / order)


def _add_product(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    product = (a @ b) * alpha
    return product + bias * beta if beta else product


def _add_products(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> torch.Tensor:
    return _add_product(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _log_sigmoid_backward(gradient: torch.Tensor, x: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    """The gradient from a sigmoid, as kernels and torch's binary cross entropy compute it."""
    return gradient * (1 - x.sigmoid())


_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    aten.var_mean.correction: _var_mean,
    aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    aten.std_mean.correction: _std_mean,
    aten.std.correction: lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    aten._safe_softmax.default: _safe_softmax,
    aten.linalg_vector_norm.default: _vector_norm,
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    aten.addmm.default: _add_product,
    aten.addmv.default: _add_product,
    aten.baddbmm.default: _add_product,
    aten.addbmm.default: _add_products,
    **RESAMPLING,
    **distances.DECOMPOSITIONS,
    **embedding_bags.DECOMPOSITIONS,
    **grid_sampling.DECOMPOSITIONS,
}
# Eager PyTorch runs these as several kernels, with each step in the dtype of the arguments.
_UNFUSED: dict[OpOverload, Callable[..., Any]] = {aten._euclidean_dist.default: distances.by_matmul}
_TERMS = distances.TERMS | embedding_bags.TERMS | grid_sampling.TERMS
