"""Causal attention over padded and packed batches. Forward only."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import head_of, load_rows, my_block, store_rows
from kverify.kernels._operands import cdiv, dense, require, require_integers, require_no_gradient
from kverify.kernels._softmax import attend, begin, finish, positively_scaled


@triton.jit(do_not_specialize=["n_heads", "n_rows"])
def _padded(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    n_rows: tl.tensor,
    scale: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch, head, first = my_block(n_rows, n_heads, BLOCK_M)
    end = tl.minimum(tl.load(lengths_ptr + batch), tl.minimum(first + BLOCK_M, n_rows)).to(tl.int32)
    q = load_rows(head_of(q_ptr, q_strides, batch, head), first, end, BLOCK_M, CHANNELS)
    k_head, v_head = head_of(k_ptr, k_strides, batch, head), head_of(v_ptr, v_strides, batch, head)
    sums = begin(BLOCK_M, CHANNELS)
    for start in range(0, end * (first < end), BLOCK_N):
        sums = attend(sums, q, first, k_head, v_head, start, end, scale, True, BLOCK_N)
    out = tl.where(first + tl.arange(0, BLOCK_M)[:, None] < end, finish(sums), 0.0)
    store_rows(out_ptr, out, batch * n_heads + head, 0, 1, first, n_rows)


@triton.jit
def _bound(bounds_ptr: tl.tensor, segment: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bounds_ptr + segment), 0), n_rows).to(tl.int32)


@triton.jit(do_not_specialize=["n_heads", "n_rows", "n_segments", "n_tiles"])
def _packed(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    n_rows: tl.tensor,
    n_segments: tl.tensor,
    n_tiles: tl.tensor,
    scale: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Segment s has the tiles from `bounds[s] // BLOCK_M + s` on, so the host need not know its length."""
    head, tile = (tl.program_id(0) // n_tiles).to(tl.int64), tl.program_id(0) % n_tiles
    segment, beyond = 0, n_segments
    while beyond - segment > 1:
        middle = (segment + beyond) // 2
        if tile < _bound(bounds_ptr, middle, n_rows) // BLOCK_M + middle:
            beyond = middle
        else:
            segment = middle
    begins, ends = _bound(bounds_ptr, segment, n_rows), _bound(bounds_ptr, segment + 1, n_rows)
    first = begins + (tile - begins // BLOCK_M - segment) * BLOCK_M
    end = tl.minimum(first + BLOCK_M, ends)
    q = load_rows(head_of(q_ptr, q_strides, 0, head), first, end, BLOCK_M, CHANNELS)
    k_head, v_head = head_of(k_ptr, k_strides, 0, head), head_of(v_ptr, v_strides, 0, head)
    sums = begin(BLOCK_M, CHANNELS)
    for start in range(begins, end * (first < end), BLOCK_N):
        sums = attend(sums, q, first, k_head, v_head, start, end, scale, True, BLOCK_N)
    store_rows(out_ptr, finish(sums), 0, head, n_heads, first, end)


@kv.implements(references.causal_attention, _heads.SCALES, dims=_heads.SQUARE_LIMITS, precision="fused")
def causal_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [B, H, N, D], with D up to 256. The rows past `seqlens` are not read, and give zero."""
    require_no_gradient("causal_attention", q, k, v)
    operands = _heads.padded_operands(q, k, v, seqlens)
    batch, n_heads, n_rows, size = q.shape
    operands[0], scale = positively_scaled(operands[0], size, scale)
    tiles = _heads.tiles(operands[0], n_rows, _heads.FORWARD)
    out = q.new_empty(batch, n_heads, n_rows, tiles["CHANNELS"])
    _padded[(batch * n_heads * cdiv(n_rows, tiles["BLOCK_M"]),)](
        *operands, dense(seqlens), out, *_heads.strides(operands), n_heads, n_rows, scale, **tiles
    )
    return _heads.trimmed(out, size)


@kv.implements(references.varlen_attention, _heads.SCALES, dims=_heads.SQUARE_LIMITS, precision="fused")
def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [total, H, D], with D up to 256. `cu_seqlens` holds the B + 1 bounds of the segments."""
    require_no_gradient("varlen_attention", q, k, v)
    require_integers(cu_seqlens=cu_seqlens)
    require(
        q.ndim == 3 and q.shape == k.shape == v.shape and cu_seqlens.ndim == 1 and len(cu_seqlens) > 0,
        "expected q, k and v of one shape [total, H, D], and cu_seqlens [B + 1], not {}, {}, {}, {}",
        *(q, k, v, cu_seqlens),
    )
    (n_rows, n_heads, size), n_segments = q.shape, len(cu_seqlens) - 1
    _heads.validate(q := q[None], k := k[None], v := v[None])
    q, scale = positively_scaled(q, size, scale)
    operands = _heads.aligned(q, k, v)
    tiles = _heads.tiles(operands[0], n_rows, _heads.FORWARD)
    n_tiles = n_segments and n_rows // tiles["BLOCK_M"] + n_segments
    out = q.new_zeros(n_rows, n_heads, tiles["CHANNELS"])  # for any rows past the last bound
    sizes = n_heads, n_rows, n_segments, n_tiles
    _packed[(n_heads * n_tiles,)](
        *operands, dense(cu_seqlens), out, *_heads.strides(operands), *sizes, scale, **tiles
    )
    return _heads.trimmed(out, size)
