"""Two small matmuls for each token, over a few streams of C channels. They are too thin for `tl.dot`."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify.kernels._operands import dense, require, tile
from kverify.kernels._tiles import load_tile, my_rows, store_tile

_COUNTS = ["n_rows", "n_out", "n_in"]
MAX_STREAMS = 16
LIMITS = {"n": kv.Dim(at_most=MAX_STREAMS)}
_MAX_WIDTH = 2**24


def as_streams(x: torch.Tensor) -> torch.Tensor:
    """[tokens, n, C]"""
    require(
        x.ndim >= 2 and x.shape[-2] <= MAX_STREAMS and x.shape[-1] <= _MAX_WIDTH,
        f"x must be [..., n, C], with n up to {MAX_STREAMS} and C up to {_MAX_WIDTH}, not {tuple(x.shape)}",
    )
    return x.reshape(x.shape[:-2].numel(), *x.shape[-2:])


@triton.jit(do_not_specialize=_COUNTS)
def _mix(
    weights_ptr: tl.tensor,
    x_ptr: tl.tensor,
    extra_weights_ptr: tl.tensor,
    extra_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_out: tl.tensor,
    n_in: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, stream = my_rows(n_out, BLOCK_ROWS)
    cols, mine = tl.program_id(1) * BLOCK_COLS + tl.arange(0, BLOCK_COLS), rows * n_out + stream
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for source in range(n_in):
        weight = tl.load(weights_ptr + mine * n_in + source, rows < n_rows, other=0.0).to(tl.float32)
        total += weight[:, None] * load_tile(x_ptr + source * width, n_in * width, rows, cols, n_rows, width)
    if extra_ptr is not None:
        weight = tl.load(extra_weights_ptr + mine, rows < n_rows, other=0.0).to(tl.float32)
        total += weight[:, None] * load_tile(extra_ptr, width, rows, cols, n_rows, width)
    store_tile(out_ptr + stream * width, total, n_out * width, rows, cols, n_rows, width)


@triton.jit(do_not_specialize=_COUNTS)
def _dots(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_out: tl.tensor,
    n_in: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, pair = my_rows(n_out * n_in, BLOCK_ROWS)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(0, width, BLOCK_COLS):
        cols = start + tl.arange(0, BLOCK_COLS)
        a = load_tile(a_ptr + pair // n_in * width, n_out * width, rows, cols, n_rows, width)
        total += a * load_tile(b_ptr + pair % n_in * width, n_in * width, rows, cols, n_rows, width)
    tl.store(out_ptr + rows * n_out * n_in + pair, tl.sum(total, 1), rows < n_rows)


def mix(
    weights: torch.Tensor, x: torch.Tensor, extra: tuple[torch.Tensor, torch.Tensor] | None = None
) -> torch.Tensor:
    """`weights @ x` of [R, O, I] and [R, I, C], plus the outer product of `extra`: [R, O] and [R, C]."""
    (n_rows, n_out, n_in), width = weights.shape, x.shape[2]
    out, (block_rows, block_cols) = x.new_empty(n_rows, n_out, width), tile(max(width, 128), 1024)
    outer = (None, None) if extra is None else map(dense, extra)
    _mix[(triton.cdiv(n_rows, block_rows) * n_out, triton.cdiv(width, block_cols))](
        dense(weights), dense(x), *outer, out, n_rows, n_out, n_in, width, block_rows, block_cols
    )
    return out


def dots(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.mT` of [R, O, C] and [R, I, C], in fp32."""
    (n_rows, n_out, width), n_in = a.shape, b.shape[1]
    out = a.new_empty(n_rows, n_out, n_in, dtype=torch.float32)
    block_rows, block_cols = tile(max(width, 128), 1024)
    _dots[(triton.cdiv(n_rows, block_rows) * n_out * n_in,)](
        dense(a), dense(b), out, n_rows, n_out, n_in, width, block_rows, block_cols
    )
    return out
