"""Causal attention over the listed blocks of keys. Forward only."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import load_rows, store_rows
from kverify.kernels._operands import dense, require, require_integers, require_no_gradient
from kverify.kernels._softmax import attend, begin, finish
from kverify.kernels.block_index import BLOCK_SIZES, block_topk_index

_INDEX_SHAPE = "B H cdiv(N, block_m) min(top_k, cdiv(N, block_n))"


@triton.jit(do_not_specialize=["n_heads", "n_rows", "kept", "block_m", "block_n"])
def _forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    index_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    n_rows: tl.tensor,
    kept: tl.tensor,
    block_m: tl.tensor,
    block_n: tl.tensor,
    scale: tl.tensor,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of queries lies within one block, so all its rows have one list."""
    tiles, q_blocks = tl.cdiv(block_m, TILE), tl.cdiv(n_rows, block_m)
    row_of_index = tl.program_id(0) // tiles
    pair, block_start = (row_of_index // q_blocks).to(tl.int64), row_of_index % q_blocks * block_m
    batch, head = pair // n_heads, pair % n_heads
    first = block_start + tl.program_id(0) % tiles * TILE
    queries, last = (
        first + tl.arange(0, TILE),
        tl.minimum(tl.minimum(first + TILE, block_start + block_m), n_rows),
    )
    length = tl.minimum(tl.load(lengths_ptr + batch), last).to(tl.int32)
    q = load_rows(q_ptr, q_strides, batch, head, queries, length, CHANNELS)
    sums = begin(TILE, CHANNELS)
    for slot in range(tl.where(first < length, kept, 0)):
        listed = tl.load(index_ptr + row_of_index.to(tl.int64) * kept + slot).to(tl.int64) * block_n
        start = tl.minimum(tl.maximum(listed, 0), length).to(tl.int32)
        end = tl.minimum(tl.maximum(listed + block_n, 0), length).to(tl.int32)
        sums = attend(
            sums, q, queries, k_ptr, v_ptr, k_strides, v_strides, batch, head, start, end, scale, True
        )
    store_rows(
        out_ptr + pair * n_rows * CHANNELS,
        tl.where(queries[:, None] < length, finish(sums), 0.0),
        0,
        0,
        1,
        queries.to(tl.int64),
        last,
    )


@kv.implements(references.block_sparse_attention, BLOCK_SIZES, dims=_heads.SQUARE_LIMITS, precision="fused")
def block_sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seqlens: torch.Tensor,
    block_index: torch.Tensor,
    scale: float | None = None,
    block_m: int = 64,
    block_n: int = 64,
) -> torch.Tensor:
    """q, k and v are [B, H, N, D], with D up to 256. `block_index` is [B, H, query blocks, kept]."""
    require_no_gradient("block_sparse_attention", q, k, v)
    require_integers(block_index=block_index)
    require(
        min(block_m, block_n) >= 1, f"block_m and block_n must be at least 1, not {block_m} and {block_n}"
    )
    operands = _heads.padded_operands(q, k, v, seqlens)
    (batch, n_heads, n_rows, size), channels = q.shape, operands[0].shape[3]
    lists = (batch, n_heads, triton.cdiv(n_rows, block_m))
    require(
        block_index.shape[:-1] == lists,
        f"block_index must be {lists} and one more axis, not {tuple(block_index.shape)}",
    )
    block_m, block_n = min(block_m, max(n_rows, 1)), min(block_n, max(n_rows, 1))
    out, tile = q.new_empty(batch, n_heads, n_rows, channels), _heads.block_size(operands[0], block_m)
    _forward[(block_index.shape[:3].numel() * triton.cdiv(block_m, tile),)](
        *operands,
        dense(seqlens),
        dense(block_index),
        out,
        *(x.stride()[:3] for x in operands),
        n_heads,
        n_rows,
        block_index.shape[3],
        block_m,
        block_n,
        size**-0.5 if scale is None else float(scale),
        channels,
        tile,
        num_stages=2,
    )
    return out[..., :size].contiguous()


@kv.implements(
    references.topk_sparse_attention,
    args={**BLOCK_SIZES, "block_index": kv.Chosen(block_topk_index, shape=_INDEX_SHAPE)},
    dims=_heads.SQUARE_LIMITS,
    precision="fused",
)
def topk_sparse_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, top_k: int, block_m: int = 64, block_n: int = 64
) -> torch.Tensor:
    """Each block of queries attends to its `top_k` best blocks of keys. Every length is N."""
    require_no_gradient("topk_sparse_attention", q, k, v)
    _heads.validate(q, k, v)
    block_index = block_topk_index(q, k, top_k, block_m, block_n)
    seqlens = block_index.new_full(q.shape[:1], q.shape[2])
    return block_sparse_attention(q, k, v, seqlens, block_index, None, block_m, block_n)
