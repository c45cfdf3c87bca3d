"""The backward pass of attention. It recomputes the probabilities from lse, a tile at a time.

One kernel owns blocks of keys and another blocks of queries, so no sum needs an atomic.
"""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import LOG2_E, Tiles, head_of, is_visible, load_rows, my_block, store_rows
from kverify.kernels._operands import cdiv, dense, require, require_floats

_MAX_SPLITS = 65535  # a grid's second axis
_FOR_KEYS = Tiles(64, 128, 8, 3)
_FOR_QUERIES = Tiles(128, 64, 8, 3)


@triton.jit(do_not_specialize=_heads.UNSPECIALISED)
def _backward_keys(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dk_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    grad_strides: tl.tuple,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Its tiles are [keys, queries], so that both sums over queries are plain dots."""
    batch, head, first = my_block(n_keys, n_heads, BLOCK_N)
    k = load_rows(head_of(k_ptr, k_strides, batch, head), first, n_keys, BLOCK_N, CHANNELS)
    v = load_rows(head_of(v_ptr, v_strides, batch, head), first, n_keys, BLOCK_N, CHANNELS)
    q_head, grad_head = head_of(q_ptr, q_strides, batch, head), head_of(grad_ptr, grad_strides, batch, head)
    dk = tl.zeros([BLOCK_N, CHANNELS], tl.float32)
    dv = tl.zeros([BLOCK_N, CHANNELS], tl.float32)
    row_start = (batch * n_heads + head) * n_queries
    for start in range(first if CAUSAL else 0, n_queries, BLOCK_M):
        queries = start + tl.arange(0, BLOCK_M)
        q = load_rows(q_head, start, n_queries, BLOCK_M, CHANNELS)
        grad = load_rows(grad_head, start, n_queries, BLOCK_M, CHANNELS)
        lse = tl.load(lse_ptr + row_start + queries, queries < n_queries, other=0.0)
        delta = tl.load(delta_ptr + row_start + queries, queries < n_queries, other=0.0)
        p = tl.exp2((tl.dot(k, tl.trans(q), input_precision="ieee") * scale - lse[None, :]) * LOG2_E)
        is_seen = queries[None, :] < n_queries
        if CAUSAL:
            is_seen = is_seen & (first + tl.arange(0, BLOCK_N)[:, None] <= queries[None, :])
        p = tl.where(is_seen, p, 0.0)
        dv = tl.dot(p.to(grad.dtype), grad, dv, input_precision="ieee")
        ds = scale * p * (tl.dot(v, tl.trans(grad), input_precision="ieee") - delta[None, :])
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_ptr, dk, batch, head, n_heads, first, n_keys)
    store_rows(dv_ptr, dv, batch, head, n_heads, first, n_keys)


@triton.jit(do_not_specialize=_heads.UNSPECIALISED)
def _backward_queries(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    dq_ptr: tl.tensor,
    stride_split: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    grad_strides: tl.tuple,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The programs along the second axis take the key blocks in turn, and each writes a partial sum."""
    batch, head, first = my_block(n_queries, n_heads, BLOCK_M)
    q = load_rows(head_of(q_ptr, q_strides, batch, head), first, n_queries, BLOCK_M, CHANNELS)
    grad = load_rows(head_of(grad_ptr, grad_strides, batch, head), first, n_queries, BLOCK_M, CHANNELS)
    k_head, v_head = head_of(k_ptr, k_strides, batch, head), head_of(v_ptr, v_strides, batch, head)
    queries, split = first + tl.arange(0, BLOCK_M), tl.program_id(1)
    rows = (batch * n_heads + head) * n_queries + queries
    lse = tl.load(lse_ptr + rows, queries < n_queries, other=0.0)
    delta = tl.load(delta_ptr + rows, queries < n_queries, other=0.0)
    dq = tl.zeros([BLOCK_M, CHANNELS], tl.float32)
    end = tl.minimum(first + BLOCK_M, n_keys) if CAUSAL else n_keys
    for start in range(split * BLOCK_N, end, tl.num_programs(1) * BLOCK_N):
        k = load_rows(k_head, start, end, BLOCK_N, CHANNELS)
        v = load_rows(v_head, start, end, BLOCK_N, CHANNELS)
        p = tl.exp2((tl.dot(q, tl.trans(k), input_precision="ieee") * scale - lse[:, None]) * LOG2_E)
        keys = start + tl.arange(0, BLOCK_N)
        p = tl.where(is_visible(queries[:, None], keys[None, :], end, CAUSAL), p, 0.0)
        ds = scale * p * (tl.dot(grad, tl.trans(v), input_precision="ieee") - delta[:, None])
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_ptr + split.to(tl.int64) * stride_split, dq, batch, head, n_heads, first, n_queries)


@kv.implements(
    references.fmha_backward, args={"key_splits": [1, 2, 5]}, dims=_heads.LIMITS, precision="fused"
)
def fmha_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    delta: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_splits: int = 1,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns dq, dk and dv, with no autograd.

    `key_splits` programs share the keys of each block of queries, which fills a GPU when queries are few.
    """
    _heads.validate(q, k, v)
    require_floats(lse=lse, grad_out=grad_out, delta=delta)
    (batch, n_queries, n_heads, key_size), n_keys, value_size = q.shape, k.shape[1], v.shape[3]
    out_shape, rows = (batch, n_queries, n_heads, value_size), (batch, n_heads, n_queries)
    fits = grad_out.shape == out_shape and grad_out.dtype == q.dtype
    require(fits, "grad_out must be {} in {}", out_shape, q.dtype)
    require(delta.shape == rows, "delta must be {}, not {}", rows, delta)
    fits = lse.ndim == 3 and lse[..., :n_queries].shape == rows
    require(fits, "lse must be {} or longer, not {}", rows, lse)
    require(
        1 <= key_splits <= _MAX_SPLITS, "key_splits must be from 1 to {}, not {}", _MAX_SPLITS, key_splits
    )
    lse, delta = dense(lse[..., :n_queries].float()), dense(delta.float())
    scale = key_size**-0.5 if scale is None else float(scale)
    q, k, v, _ = operands = _heads.aligned(q, k, v, grad_out)
    shared = *_heads.strides(operands), n_heads, n_queries, n_keys, scale, bool(causal)

    dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    tiles = _heads.tiles(q, max(n_queries, n_keys), _FOR_KEYS)
    _backward_keys[(batch * n_heads * cdiv(n_keys, tiles["BLOCK_N"]),)](
        *operands, lse, delta, dk, dv, *shared, **tiles
    )
    dq = q.new_empty(q.shape) if key_splits == 1 else lse.new_empty(key_splits, *q.shape)
    tiles = _heads.tiles(q, max(n_queries, n_keys), _FOR_QUERIES)
    _backward_queries[(batch * n_heads * cdiv(n_queries, tiles["BLOCK_M"]), key_splits)](
        *operands, lse, delta, dq, q.numel(), *shared, **tiles
    )
    dq = dq if key_splits == 1 else dq.sum(0).to(q.dtype)
    return _heads.trimmed(dq, key_size), _heads.trimmed(dk, key_size), _heads.trimmed(dv, value_size)
