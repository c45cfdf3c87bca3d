"""A decode step of attention over a paged KV cache. It reads the cache once, and is bound by memory.

One query has too little work to fill a GPU. So, as in Flash-Decoding, several programs each take a split of
its keys, and a second kernel merges their sums.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

import kverify as kv
from kverify import references
from kverify.kernels._heads import MAX_CHANNELS, SQUARE_LIMITS
from kverify.kernels._operands import (
    cdiv,
    dense,
    power_of_two,
    require,
    require_floats,
    require_integers,
    require_no_gradient,
    require_shapes,
)
from kverify.kernels._softmax import begin

_BLOCK_HEADS = 16  # the fewest rows of a dot
_TILE_BYTES = 16384  # of keys
_PROGRAMS = 1024  # enough to fill a GPU
_MOST_SPLITS = 32


@triton.jit
def _load_tokens(
    ptr: tl.tensor,
    strides: tl.tuple,
    pages: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """[tokens, channels] of one head, where each token has a page and a row in it."""
    starts = pages * strides[0] + rows.to(tl.int64) * strides[1] + head * strides[2]
    return tl.load(ptr + starts[:, None] + channels.to(tl.int64) * strides[3], mask, other=0.0)


@triton.jit(do_not_specialize=["n_heads", "group", "n_splits", "table_width", "window"])
def _attend(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    table_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    peak_ptr: tl.tensor,
    total_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    group: tl.tensor,
    n_splits: tl.tensor,
    table_width: tl.tensor,
    size: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    PAGE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The `group` of query heads that share one of the cache's are the rows of a tile."""
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch, head = pair // n_heads, pair % n_heads
    members = tl.program_id(2) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    queries, channels = pair * group + members, tl.arange(0, CHANNELS)[None, :]
    q_mask = (members[:, None] < group) & (channels < size)
    q = tl.load(q_ptr + queries[:, None] * size + channels, q_mask, other=0.0)

    length = tl.load(lengths_ptr + batch).to(tl.int32)
    peak, total, mixed = begin(BLOCK_HEADS, CHANNELS)
    # The splits take the tiles in turn, so they have equal work whatever the length is.
    for start in range(tl.maximum(length - window, 0) + split * BLOCK_N, length, n_splits * BLOCK_N):
        tokens = start + tl.arange(0, BLOCK_N)
        is_real = tokens < length
        pages = tl.load(table_ptr + batch * table_width + tokens // PAGE, is_real).to(tl.int64)
        rows, mask = tokens % PAGE, is_real[:, None] & (channels < size)
        k = _load_tokens(k_ptr, k_strides, pages, rows, head, channels, mask)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * libdevice.tanh(scores / softcap)
        scores = tl.where(is_real[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # -inf minus -inf is NaN
        p, decay = tl.exp(scores - shift[:, None]), tl.exp(peak - shift)
        v = _load_tokens(v_ptr, v_strides, pages, rows, head, channels, mask)
        mixed = tl.dot(p.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(p, 1)

    parts = queries * n_splits + split
    tl.store(peak_ptr + parts, peak, members < group)
    tl.store(total_ptr + parts, total, members < group)
    tl.store(mixed_ptr + parts[:, None] * size + channels, mixed, q_mask)


@triton.jit
def _merge(
    peak_ptr: tl.tensor,
    total_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A split that had no keys has a peak of -inf, and so no weight."""
    query, channels = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    parts, mask = query * SPLITS + tl.arange(0, SPLITS), channels < size
    peaks = tl.load(peak_ptr + parts)
    weights = tl.exp(peaks - tl.max(peaks))
    total = tl.sum(weights * tl.load(total_ptr + parts))
    mixed = tl.load(mixed_ptr + parts[:, None] * size + channels[None, :], mask[None, :])
    tl.store(out_ptr + query * size + channels, tl.sum(weights[:, None] * mixed, 0) / total, mask)


@kv.implements(references.paged_decode, {"splits": [None, 1, 4]}, dims=SQUARE_LIMITS, precision="fused")
def paged_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    splits: int | None = None,
) -> torch.Tensor:
    """q is [B, G * H, D], with D up to 256. The caches, [pages, page size, H, D], are never copied.

    `splits` is a power of two. By default there are as many as it takes to fill a GPU.
    """
    require_floats(q=q, k_cache=k_cache, v_cache=v_cache)
    require_integers(block_table=block_table, seqlens=seqlens)
    require_no_gradient("paged_decode", q, k_cache, v_cache)
    require(
        (q.ndim, k_cache.ndim, block_table.ndim) == (3, 4, 2) and 0 not in k_cache.shape[1:],
        "expected q [B, G * H, D], k_cache [pages, page size, H, D] and block_table [B, M], not {}, {}, {}",
        *(q, k_cache, block_table),
    )
    (batch, width), (_, page, n_heads, size) = block_table.shape, k_cache.shape
    group = cdiv(q.shape[1], n_heads)
    require_shapes(q=(q, (batch, group * n_heads, size)), v_cache=(v_cache, k_cache.shape))
    require_shapes(seqlens=(seqlens, (batch,)))
    require(q.dtype == k_cache.dtype == v_cache.dtype, "q and the caches must have one dtype")
    require(size <= MAX_CHANNELS, "D may be up to {}, not {}", MAX_CHANNELS, size)
    require(window is None or window > 0, "window must be at least 1, not {}", window)

    channels, window = power_of_two(max(size, 16)), min(window or width * page, width * page)
    block_n = min(_TILE_BYTES // (channels * q.itemsize), 64)
    if splits is None:
        splits = power_of_two(
            min(_PROGRAMS // max(batch * n_heads, 1), window // (4 * block_n), _MOST_SPLITS)
        )
    require(splits == power_of_two(splits), "splits must be a power of two, not {}", splits)
    peak, total = (q.new_empty(*q.shape[:2], splits, dtype=torch.float32) for _ in range(2))
    mixed, out = peak.new_empty(*peak.shape, size), q.new_empty(q.shape)
    _attend[(batch * n_heads, splits, cdiv(group, _BLOCK_HEADS))](
        *(dense(q), k_cache, v_cache, dense(block_table), dense(seqlens), peak, total, mixed),
        *(k_cache.stride(), v_cache.stride(), n_heads, group, splits, width, size, window),
        *(size**-0.5 if scale is None else float(scale), softcap, page, channels, _BLOCK_HEADS, block_n),
        num_warps=2,
    )
    _merge[(batch * q.shape[1],)](peak, total, mixed, out, size, splits, channels)
    return out
