"""RMS norm, at any width."""

from typing import Any

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels._operands import as_rows, require, require_floats, tile
from kverify.kernels._tiles import load_tile, store_tile

_MAX_PARTIALS = 256  # rows of partial sums for the weight's gradient: enough programs to fill a GPU


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    stride_x: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, n_cols, BLOCK_COLS):
        x = load_tile(x_ptr, stride_x, rows, start + tl.arange(0, BLOCK_COLS), n_rows, n_cols)
        squares += x * x
    rms = tl.rsqrt(tl.sum(squares, 1) / n_cols + eps)
    tl.store(rms_ptr + rows, rms, rows < n_rows)
    for start in range(0, n_cols, BLOCK_COLS):  # the second read comes from the cache
        cols = start + tl.arange(0, BLOCK_COLS)
        x = load_tile(x_ptr, stride_x, rows, cols, n_rows, n_cols)
        weight = tl.load(weight_ptr + cols, cols < n_cols, other=0.0).to(tl.float32)
        store_tile(out_ptr, x * rms[:, None] * weight[None, :], n_cols, rows, cols, n_rows, n_cols)


@triton.jit(do_not_specialize=["n_rows"])
def _backward_x(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    stride_x: tl.tensor,
    stride_grad: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rms = tl.load(rms_ptr + rows, rows < n_rows, other=0.0)[:, None]
    products = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, n_cols, BLOCK_COLS):
        cols = start + tl.arange(0, BLOCK_COLS)
        weight = tl.load(weight_ptr + cols, cols < n_cols, other=0.0).to(tl.float32)
        normed = load_tile(x_ptr, stride_x, rows, cols, n_rows, n_cols) * rms
        products += load_tile(grad_ptr, stride_grad, rows, cols, n_rows, n_cols) * weight[None, :] * normed
    along = tl.sum(products, 1)[:, None] / n_cols
    for start in range(0, n_cols, BLOCK_COLS):
        cols = start + tl.arange(0, BLOCK_COLS)
        weight = tl.load(weight_ptr + cols, cols < n_cols, other=0.0).to(tl.float32)
        normed = load_tile(x_ptr, stride_x, rows, cols, n_rows, n_cols) * rms
        weighted = load_tile(grad_ptr, stride_grad, rows, cols, n_rows, n_cols) * weight[None, :]
        store_tile(dx_ptr, (weighted - normed * along) * rms, n_cols, rows, cols, n_rows, n_cols)


@triton.jit(do_not_specialize=["n_rows"])
def _backward_weight(
    x_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    stride_x: tl.tensor,
    stride_grad: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """Partial sums instead of atomics, so that the result is the same in every run."""
    part = tl.program_id(1).to(tl.int64)
    cols = tl.program_id(0) * BLOCK_COLS + tl.arange(0, BLOCK_COLS)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(part * BLOCK_ROWS, n_rows, tl.num_programs(1) * BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        rms = tl.load(rms_ptr + rows, rows < n_rows, other=0.0)
        normed = load_tile(x_ptr, stride_x, rows, cols, n_rows, n_cols) * rms[:, None]
        total += load_tile(grad_ptr, stride_grad, rows, cols, n_rows, n_cols) * normed
    tl.store(partial_ptr + part * n_cols + cols, tl.sum(total, 0), cols < n_cols)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        rows, weight = as_rows(x), weight.contiguous()
        n_rows, n_cols = rows.shape
        out, rms = x.new_empty(x.shape), x.new_empty(n_rows, dtype=torch.float32)
        block_rows, block_cols = tile(n_cols)
        _forward[(triton.cdiv(n_rows, block_rows),)](
            rows, weight, out, rms, rows.stride(0), n_rows, n_cols, eps, block_rows, block_cols
        )
        ctx.save_for_backward(rows, weight, rms)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (x, weight, rms), grad = ctx.saved_tensors, as_rows(grad_out)
        n_rows, n_cols = x.shape
        block_rows, block_cols = tile(n_cols)
        sizes = x.stride(0), grad.stride(0), n_rows, n_cols, block_rows, block_cols
        row_blocks = triton.cdiv(n_rows, block_rows)
        dx = dweight = None
        if ctx.needs_input_grad[0]:
            dx = x.new_empty(grad_out.shape)
            _backward_x[(row_blocks,)](x, weight, rms, grad, dx, *sizes)
        if ctx.needs_input_grad[1]:
            partials = rms.new_empty(min(row_blocks, _MAX_PARTIALS), n_cols)
            _backward_weight[(triton.cdiv(n_cols, block_cols), len(partials))](x, rms, grad, partials, *sizes)
            dweight = partials.sum(0).to(weight.dtype)
        return dx, dweight, None


@kv.implements(references.rms_norm, precision="fused")
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`x / sqrt(mean(x^2) + eps) * weight`, over the last dim."""
    require_floats(x=x, weight=weight)
    require(
        x.ndim > 0 and weight.shape == x.shape[-1:],
        f"weight {tuple(weight.shape)} must match the last dim of x {tuple(x.shape)}",
    )
    out: torch.Tensor = _RmsNorm.apply(x, weight, float(eps))
    return out
