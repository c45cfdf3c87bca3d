"""Each token's small matmul over a few streams of C channels, which is too thin for `tl.dot`."""

from typing import Any

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify.kernels._operands import cdiv, dense, power_of_two, require
from kverify.kernels._tiles import load_column, load_row, load_tile, store_tile

_COUNTS = ["n_out", "n_in"]
MAX_STREAMS = 16
LIMITS = {"n": kv.Dim(at_most=MAX_STREAMS)}
_MAX_WIDTH = 2**24


def require_streams(x: torch.Tensor) -> None:
    require(
        x.ndim >= 2 and x.shape[-2] <= MAX_STREAMS and x.shape[-1] <= _MAX_WIDTH,
        "x must be [..., n, C], with n up to {} and C up to {}, not {}",
        *(MAX_STREAMS, _MAX_WIDTH, x),
    )


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    extra_weights_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_out: tl.tensor,
    n_in: tl.tensor,
    width: tl.tensor,
    OUTS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """A program has some channels of all streams of one token, so it reads each element once."""
    row, outs = tl.program_id(0).to(tl.int64), tl.arange(0, OUTS)
    cols, mine = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS), row * n_out + outs[:, None]
    total = tl.zeros([OUTS, BLOCK_COLS], tl.float32)
    for stream in range(n_in):
        weights = tl.load(weights_ptr + mine * n_in + stream, outs[:, None] < n_out, other=0.0)
        total += weights * load_row(x_ptr + (row * n_in + stream) * width, cols, width)
    if extra_ptr is not None:
        weights = load_column(extra_weights_ptr + row * n_out, outs, n_out)
        total += weights * load_row(extra_ptr + row * width, cols, width)
    store_tile(out_ptr + row * n_out * width, total, width, outs, cols, n_out, width)


@triton.jit
def _stream_gradients(
    grad: tl.tensor,
    weights: tl.tensor,
    x_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    cols: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Stores the gradient of one stream, and returns that of its weights."""
    tl.store(dx_ptr + cols, tl.sum(weights * grad, 0), cols < width)
    return tl.sum(grad * load_row(x_ptr, cols, width), 1)[:, None]


@triton.jit(do_not_specialize=_COUNTS)
def _backward(
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    extra_weights_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    dextra_weights_ptr: tl.tensor,
    dextra_ptr: tl.tensor,
    n_out: tl.tensor,
    n_in: tl.tensor,
    width: tl.tensor,
    OUTS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """Each block of channels writes a partial sum of the weights' gradients."""
    row, outs = tl.program_id(0).to(tl.int64), tl.arange(0, OUTS)
    cols, mine = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS), row * n_out + outs[:, None]
    partial, real = tl.program_id(1).to(tl.int64) * tl.num_programs(0) * n_out + mine, outs[:, None] < n_out
    grad = load_tile(grad_ptr + row * n_out * width, width, outs, cols, n_out, width)
    for stream in range(n_in):
        weights, start = (
            tl.load(weights_ptr + mine * n_in + stream, real, other=0.0),
            (row * n_in + stream) * width,
        )
        dweights = _stream_gradients(grad, weights, x_ptr + start, dx_ptr + start, cols, width)
        tl.store(dweights_ptr + partial * n_in + stream, dweights, real)
    if extra_ptr is not None:
        weights, start = tl.load(extra_weights_ptr + mine, real, other=0.0), row * width
        dweights = _stream_gradients(grad, weights, extra_ptr + start, dextra_ptr + start, cols, width)
        tl.store(dextra_weights_ptr + partial, dweights, real)


class Mix(torch.autograd.Function):
    """`weights @ x`, plus the outer product of the extra two.

    Weights of [..., n] give one stream, as [..., C], and those of [..., n, n] give [..., n, C].
    """

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor | None) -> torch.Tensor:
        operands: list[Any] = [each if each is None else dense(each) for each in tensors]
        weights, x = operands[:2]
        n_in, width = x.shape[-2:]
        n_out, columns = n_in if weights.ndim == x.ndim else 1, 128 if width <= 128 else 1024
        ctx.grid = x.shape[:-2].numel(), cdiv(width, columns)
        ctx.sizes = n_out, n_in, width, power_of_two(n_out), columns
        out: torch.Tensor = x.new_empty(*weights.shape[:-1], width)
        _forward[ctx.grid](*operands, out, *ctx.sizes)
        ctx.save_for_backward(*operands)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        weights, x, extra_weights, extra = operands = ctx.saved_tensors
        parts = () if ctx.grid[1] == 1 else ctx.grid[1:]
        sums: list[Any] = [
            each if each is None else each.new_empty(*parts, *each.shape, dtype=torch.float32)
            for each in (weights, extra_weights)
        ]
        dx, dextra = torch.empty_like(x), extra if extra is None else torch.empty_like(extra)
        _backward[ctx.grid](*operands, dense(grad), sums[0], dx, sums[1], dextra, *ctx.sizes)
        sums = [each.sum(0) if parts and each is not None else each for each in sums]
        return sums[0], dx, sums[1], dextra
