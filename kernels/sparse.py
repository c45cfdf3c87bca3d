"""Causal attention over the listed blocks of keys. Forward only."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import Tiles, head_of, load_rows, store_rows
from kverify.kernels._operands import cdiv, dense, require, require_integers, require_no_gradient
from kverify.kernels._softmax import attend, begin, finish, positively_scaled
from kverify.kernels.block_index import BLOCK_SIZES, block_topk_index

_INDEX_SHAPE = "B H cdiv(N, block_m) min(top_k, cdiv(N, block_n))"
_TILES = Tiles(64, 64, 4, 3)
_SCAN = tl.constexpr(32)


@triton.jit
def _within(row: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(row, 0), length).to(tl.int32)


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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """A tile of queries lies within one block, so all its rows have one list."""
    q_tiles, k_tiles = tl.cdiv(block_m, BLOCK_M), tl.cdiv(block_n, BLOCK_N)
    row_of_index, q_blocks = tl.program_id(0) // q_tiles, tl.cdiv(n_rows, block_m)
    pair, block_start = (row_of_index // q_blocks).to(tl.int64), row_of_index % q_blocks * block_m
    batch, head = pair // n_heads, pair % n_heads
    first = block_start + tl.program_id(0) % q_tiles * BLOCK_M
    last = tl.minimum(tl.minimum(first + BLOCK_M, block_start + block_m), n_rows)
    length = tl.minimum(tl.load(lengths_ptr + batch), last).to(tl.int32)
    index_ptr += row_of_index.to(tl.int64) * kept
    needed = 0  # the slots up to the last block that is not in the future
    for slot in range(0, kept, _SCAN):
        slots = slot + tl.arange(0, _SCAN)
        listed = tl.load(index_ptr + slots, slots < kept, other=length).to(tl.int64) * block_n
        needed = tl.maximum(needed, tl.max(tl.where(listed < length, slots + 1, 0)))
    q = load_rows(head_of(q_ptr, q_strides, batch, head), first, length, BLOCK_M, CHANNELS)
    k_head, v_head = head_of(k_ptr, k_strides, batch, head), head_of(v_ptr, v_strides, batch, head)
    sums = begin(BLOCK_M, CHANNELS)
    for turn in range(needed * k_tiles * (first < length)):  # one flat loop, which Triton can pipeline
        keys_start = tl.load(index_ptr + turn // k_tiles).to(tl.int64) * block_n
        start = _within(keys_start + turn % k_tiles * BLOCK_N, length)
        end = _within(keys_start + block_n, length)
        sums = attend(sums, q, first, k_head, v_head, start, end, scale, True, BLOCK_N)
    out = tl.where(first + tl.arange(0, BLOCK_M)[:, None] < length, finish(sums), 0.0)
    store_rows(out_ptr + pair * n_rows * CHANNELS, out, 0, 0, 1, first, last)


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
        min(block_m, block_n) >= 1, "block_m and block_n must be at least 1, not {} and {}", block_m, block_n
    )
    operands = _heads.padded_operands(q, k, v, seqlens)
    batch, n_heads, n_rows, size = q.shape
    lists = (batch, n_heads, cdiv(n_rows, block_m))
    fits = block_index.shape[:-1] == lists
    require(fits, "block_index must be {} and one more axis, not {}", lists, block_index)
    block_m, block_n = min(block_m, max(n_rows, 1)), min(block_n, max(n_rows, 1))
    operands[0], scale = positively_scaled(operands[0], size, scale)
    tiles = _heads.tiles(operands[0], block_m, _TILES)
    out = q.new_empty(batch, n_heads, n_rows, tiles["CHANNELS"])
    sizes = n_heads, n_rows, block_index.shape[3], block_m, block_n
    _forward[(block_index.shape[:3].numel() * cdiv(block_m, tiles["BLOCK_M"]),)](
        *operands, dense(seqlens), dense(block_index), out, *_heads.strides(operands), *sizes, scale, **tiles
    )
    return _heads.trimmed(out, size)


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
