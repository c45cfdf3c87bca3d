"""Causal attention over padded and packed batches. Forward only."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import load_rows, my_block, store_rows
from kverify.kernels._operands import dense, require, require_integers, require_no_gradient
from kverify.kernels._softmax import attend, begin, finish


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
    BLOCK: tl.constexpr,
) -> None:
    batch, head, first = my_block(n_rows, n_heads, BLOCK)
    queries = first + tl.arange(0, BLOCK)
    length = tl.minimum(tl.load(lengths_ptr + batch), n_rows).to(tl.int32)
    q = load_rows(q_ptr, q_strides, batch, head, queries, length, CHANNELS)
    end = tl.where(first < length, tl.minimum(first + BLOCK, length), 0)
    sums = begin(BLOCK, CHANNELS)
    sums = attend(sums, q, queries, k_ptr, v_ptr, k_strides, v_strides, batch, head, 0, end, scale, True)
    out = tl.where(queries[:, None] < length, finish(sums), 0.0)
    store_rows(out_ptr, out, batch * n_heads + head, 0, 1, queries, n_rows)


@triton.jit(do_not_specialize=["n_heads", "n_rows", "n_segments"])
def _packed(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    tile_ends_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    n_rows: tl.tensor,
    n_segments: tl.tensor,
    scale: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The segments' tiles are numbered through, so the host need not know the longest one."""
    tile, head = tl.program_id(0) // n_heads, (tl.program_id(0) % n_heads).to(tl.int64)
    segment = tl.load(segments_ptr + tile)
    if segment < n_segments:
        start, stop = tl.load(bounds_ptr + segment), tl.load(bounds_ptr + segment + 1)
        tiles_left = tl.load(tile_ends_ptr + segment) - tile
        first = start + (tl.cdiv(stop - start, BLOCK) - tiles_left) * BLOCK
        queries, end = first + tl.arange(0, BLOCK), tl.minimum(first + BLOCK, stop)
        q = load_rows(q_ptr, q_strides, 0, head, queries, stop, CHANNELS)
        sums = begin(BLOCK, CHANNELS)
        sums = attend(sums, q, queries, k_ptr, v_ptr, k_strides, v_strides, 0, head, start, end, scale, True)
        store_rows(out_ptr, finish(sums), 0, head, n_heads, queries.to(tl.int64), stop)


@kv.implements(references.causal_attention, dims=_heads.SQUARE_LIMITS, precision="fused")
def causal_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [B, H, N, D], with D up to 256. The rows past `seqlens` are not read, and give zero."""
    require_no_gradient("causal_attention", q, k, v)
    operands = _heads.padded_operands(q, k, v, seqlens)
    (batch, n_heads, n_rows, size), channels = q.shape, operands[0].shape[3]
    out, block = q.new_empty(batch, n_heads, n_rows, channels), _heads.block_size(operands[0], n_rows)
    _padded[(batch * n_heads * triton.cdiv(n_rows, block),)](
        *operands,
        dense(seqlens),
        out,
        *(x.stride()[:3] for x in operands),
        n_heads,
        n_rows,
        size**-0.5 if scale is None else float(scale),
        channels,
        block,
        num_stages=2,
    )
    return out[..., :size].contiguous()


@kv.implements(references.varlen_attention, dims=_heads.SQUARE_LIMITS, precision="fused")
def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [total, H, D], with D up to 256. `cu_seqlens` holds the B + 1 bounds of the segments."""
    require_no_gradient("varlen_attention", q, k, v)
    require_integers(cu_seqlens=cu_seqlens)
    require(
        q.ndim == 3 and q.shape == k.shape == v.shape and cu_seqlens.ndim == 1 and len(cu_seqlens) > 0,
        "expected q, k and v of one shape [total, H, D], and cu_seqlens [B + 1], not "
        + ", ".join(str(tuple(x.shape)) for x in (q, k, v, cu_seqlens)),
    )
    _heads.validate(q[None], k[None], v[None])
    (n_rows, n_heads, size), n_segments = q.shape, len(cu_seqlens) - 1
    channels = _heads.channels_for(q[None], v[None])
    operands = [_heads.aligned(x[None], channels) for x in (q, k, v)]
    block = _heads.block_size(operands[0], n_rows)
    bounds = cu_seqlens.clamp(0, n_rows).int()
    tile_ends = ((bounds.diff().clamp(min=0) + block - 1) // block).cumsum(0, dtype=torch.int32)
    tiles = torch.arange(n_rows // block + n_segments, dtype=torch.int32, device=q.device)
    segments = torch.searchsorted(tile_ends, tiles, right=True, out_int32=True)
    out = q.new_zeros(n_rows, n_heads, channels)  # for any rows past the last bound
    _packed[(len(tiles) * n_heads,)](
        *operands,
        bounds,
        tile_ends,
        segments,
        out,
        *(x.stride()[:3] for x in operands),
        n_heads,
        n_rows,
        n_segments,
        size**-0.5 if scale is None else float(scale),
        channels,
        block,
        num_stages=2,
    )
    return out[..., :size].contiguous()
