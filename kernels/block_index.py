"""For each block of queries, the blocks of keys that match it best."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels._operands import cdiv, dense, require, require_floats
from kverify.kernels._tiles import load_tile, store_tile

BLOCK_SIZES = {"block_m": [64, 16, 24, 128], "block_n": [64, 16, 7, 128]}  # any size will do
_TILE = 32
_SCAN = 128
_ABOVE_ALL = tl.constexpr(2**63 - 1)
_BELOW_ALL = tl.constexpr(-(2**63) + 1)


@triton.jit(do_not_specialize=["n_rows", "block"])
def _block_means(
    x_ptr: tl.tensor,
    means_ptr: tl.tensor,
    n_rows: tl.tensor,
    size: tl.tensor,
    block: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(n_rows, block)
    first, cols = program % blocks * block, tl.program_id(1) * TILE + tl.arange(0, TILE)
    end = tl.minimum(first + block, n_rows)
    x_ptr += program // blocks * n_rows * size
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(first, end, TILE):
        total += load_tile(x_ptr, size, start + tl.arange(0, TILE), cols, end, size)
    tl.store(means_ptr + program * size + cols, tl.sum(total, 0) / (end - first), cols < size)


@triton.jit(do_not_specialize=["q_blocks", "k_blocks", "block_m", "block_n"])
def _scores(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    q_blocks: tl.tensor,
    k_blocks: tl.tensor,
    size: tl.tensor,
    block_m: tl.tensor,
    block_n: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    program, q_tiles, k_tiles = (
        tl.program_id(0).to(tl.int64),
        tl.cdiv(q_blocks, TILE),
        tl.cdiv(k_blocks, TILE),
    )
    head = program // k_tiles // q_tiles
    rows = program // k_tiles % q_tiles * TILE + tl.arange(0, TILE)
    cols = program % k_tiles * TILE + tl.arange(0, TILE)
    scores = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, size, TILE):
        channels = start + tl.arange(0, TILE)
        q = load_tile(q_ptr + head * q_blocks * size, size, rows, channels, q_blocks, size)
        k = load_tile(k_ptr + head * k_blocks * size, size, cols, channels, k_blocks, size)
        scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
    scores = tl.where(cols[None, :] * block_n > rows[:, None] * block_m, -float("inf"), scores)
    store_tile(scores_ptr + head * q_blocks * k_blocks, scores, k_blocks, rows, cols, q_blocks, k_blocks)


@triton.jit
def _merits(scores_ptr: tl.tensor, blocks: tl.tensor, k_blocks: tl.tensor) -> tl.tensor:
    """Distinct integers in the order of the scores, and of equal scores the lowest block first."""
    bits = tl.load(scores_ptr + blocks, blocks < k_blocks, other=0.0).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
    return tl.where(blocks < k_blocks, (ordered << 32) + (k_blocks - blocks), _BELOW_ALL)


@triton.jit(do_not_specialize=["k_blocks", "kept"])
def _select(
    scores_ptr: tl.tensor, index_ptr: tl.tensor, k_blocks: tl.tensor, kept: tl.tensor, SCAN: tl.constexpr
) -> None:
    """Walks down to the least merit that is kept, then writes out all that reach it, in order."""
    row = tl.program_id(0).to(tl.int64)
    scores_ptr += row * k_blocks
    least = tl.full([], _ABOVE_ALL, tl.int64)
    for _ in range(kept):
        best = tl.full([SCAN], _BELOW_ALL, tl.int64)
        for start in range(0, k_blocks, SCAN):
            merits = _merits(scores_ptr, start + tl.arange(0, SCAN), k_blocks)
            best = tl.maximum(best, tl.where(merits < least, merits, _BELOW_ALL))
        least = tl.max(best)
    written = 0
    for start in range(0, k_blocks, SCAN):
        blocks = start + tl.arange(0, SCAN)
        is_kept = (_merits(scores_ptr, blocks, k_blocks) >= least).to(tl.int32)
        tl.store(index_ptr + row * kept + written + tl.cumsum(is_kept, 0) - 1, blocks, is_kept == 1)
        written += tl.sum(is_kept)


def _means(x: torch.Tensor, block: int) -> torch.Tensor:
    *heads, n_rows, size = x.shape
    means = x.new_empty(*heads, cdiv(n_rows, block), size, dtype=torch.float32)
    _block_means[(means.shape[:3].numel(), cdiv(size, _TILE))](dense(x), means, n_rows, size, block, _TILE)
    return means


@kv.implements(references.block_topk_index, args=BLOCK_SIZES)
def block_topk_index(
    q: torch.Tensor, k: torch.Tensor, top_k: int, block_m: int = 64, block_n: int = 64
) -> torch.Tensor:
    """q and k are [B, H, N, D]. Returns int32 [B, H, query blocks, kept], each row in ascending order."""
    require_floats(q=q, k=k)
    require(
        q.ndim == 4 and q.shape == k.shape,
        "expected q and k of one shape [B, H, N, D], not {} and {}",
        *(q, k),
    )
    require(
        min(top_k, block_m, block_n) >= 1,
        "top_k, block_m and block_n must be at least 1, not {}, {} and {}",
        *(top_k, block_m, block_n),
    )
    q_means, k_means = _means(q, block_m), _means(k, block_n)
    (batch, n_heads, q_blocks, size), k_blocks = q_means.shape, k_means.shape[2]
    scores = q_means.new_empty(batch, n_heads, q_blocks, k_blocks)
    tiles = batch * n_heads * cdiv(q_blocks, _TILE) * cdiv(k_blocks, _TILE)
    _scores[(tiles,)](q_means, k_means, scores, q_blocks, k_blocks, size, block_m, block_n, _TILE)
    index = q.new_empty(batch, n_heads, q_blocks, min(top_k, k_blocks), dtype=torch.int32)
    _select[(batch * n_heads * q_blocks,)](scores, index, k_blocks, index.shape[3], _SCAN, num_warps=1)
    return index
