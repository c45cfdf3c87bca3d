"""The backward pass of attention. It recomputes the probabilities from lse, a tile at a time.

One kernel owns blocks of keys and another blocks of queries, so no sum needs an atomic.
"""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import LOG2_E, is_visible, load_rows, my_block, store_rows
from kverify.kernels._operands import require, require_floats

_MAX_SPLITS = 65535  # a grid's second axis


@triton.jit
def _tile_gradients(
    scores: tl.tensor, dp: tl.tensor, lse: tl.tensor, delta: tl.tensor, visible: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """P and dS."""
    p = tl.where(visible, tl.exp2((scores * scale - lse) * LOG2_E), 0.0)
    return p, tl.where(visible, scale * p * (dp - delta), 0.0)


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
    BLOCK: tl.constexpr,
) -> None:
    """Its tiles are [keys, queries], so that both sums over queries are plain dots."""
    batch, head, first = my_block(n_keys, n_heads, BLOCK)
    keys = first + tl.arange(0, BLOCK)
    k = load_rows(k_ptr, k_strides, batch, head, keys, n_keys, CHANNELS)
    v = load_rows(v_ptr, v_strides, batch, head, keys, n_keys, CHANNELS)
    dk = tl.zeros([BLOCK, CHANNELS], tl.float32)
    dv = tl.zeros([BLOCK, CHANNELS], tl.float32)
    row_start = (batch * n_heads + head) * n_queries
    for start in range(first if CAUSAL else 0, n_queries, BLOCK):
        queries = start + tl.arange(0, BLOCK)
        real = queries < n_queries
        q = load_rows(q_ptr, q_strides, batch, head, queries, n_queries, CHANNELS)
        grad = load_rows(grad_ptr, grad_strides, batch, head, queries, n_queries, CHANNELS)
        p, ds = _tile_gradients(
            tl.dot(k, tl.trans(q), input_precision="ieee"),
            tl.dot(v, tl.trans(grad), input_precision="ieee"),
            tl.load(lse_ptr + row_start + queries, real, other=0.0)[None, :],
            tl.load(delta_ptr + row_start + queries, real, other=0.0)[None, :],
            is_visible(queries[None, :], keys[:, None], n_keys, CAUSAL) & real[None, :],
            scale,
        )
        dv = tl.dot(p.to(grad.dtype), grad, dv, input_precision="ieee")
        dk = tl.dot(ds.to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_ptr, dk, batch, head, n_heads, keys, n_keys)
    store_rows(dv_ptr, dv, batch, head, n_heads, keys, n_keys)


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
    BLOCK: tl.constexpr,
) -> None:
    """The programs along the second axis take the key blocks in turn, and each writes a partial sum."""
    batch, head, first = my_block(n_queries, n_heads, BLOCK)
    queries, split = first + tl.arange(0, BLOCK), tl.program_id(1)
    q = load_rows(q_ptr, q_strides, batch, head, queries, n_queries, CHANNELS)
    grad = load_rows(grad_ptr, grad_strides, batch, head, queries, n_queries, CHANNELS)
    rows = (batch * n_heads + head) * n_queries + queries
    lse = tl.load(lse_ptr + rows, queries < n_queries, other=0.0)
    delta = tl.load(delta_ptr + rows, queries < n_queries, other=0.0)
    dq = tl.zeros([BLOCK, CHANNELS], tl.float32)
    end = tl.minimum(first + BLOCK, n_keys) if CAUSAL else n_keys
    for start in range(split * BLOCK, end, tl.num_programs(1) * BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = load_rows(k_ptr, k_strides, batch, head, keys, n_keys, CHANNELS)
        v = load_rows(v_ptr, v_strides, batch, head, keys, n_keys, CHANNELS)
        _, ds = _tile_gradients(
            tl.dot(q, tl.trans(k), input_precision="ieee"),
            tl.dot(grad, tl.trans(v), input_precision="ieee"),
            lse[:, None],
            delta[:, None],
            is_visible(queries[:, None], keys[None, :], n_keys, CAUSAL),
            scale,
        )
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_ptr + split.to(tl.int64) * stride_split, dq, batch, head, n_heads, queries, n_queries)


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
    require(
        grad_out.shape == out_shape and grad_out.dtype == q.dtype,
        f"grad_out must be {out_shape} in {q.dtype}",
    )
    require(delta.shape == rows, f"delta must be {rows}, not {tuple(delta.shape)}")
    require(
        lse.ndim == 3 and lse[..., :n_queries].shape == rows,
        f"lse must be {rows} or longer, not {tuple(lse.shape)}",
    )
    require(1 <= key_splits <= _MAX_SPLITS, f"key_splits must be from 1 to {_MAX_SPLITS}, not {key_splits}")

    channels = _heads.channels_for(q, v)
    operands = [_heads.aligned(x, channels) for x in (q, k, v, grad_out)]
    # New tensors, so that their addresses are aligned whatever was given.
    saved = [
        x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for x in (lse[..., :n_queries], delta)
    ]
    block = _heads.block_size(operands[0], max(n_queries, n_keys))
    scale = key_size**-0.5 if scale is None else float(scale)
    shared = (
        *(x.stride()[:3] for x in operands),
        n_heads,
        n_queries,
        n_keys,
        scale,
        bool(causal),
        channels,
        block,
    )

    dk, dv = k.new_empty(operands[1].shape), v.new_empty(operands[2].shape)
    _backward_keys[(batch * n_heads * triton.cdiv(n_keys, block),)](
        *operands, *saved, dk, dv, *shared, num_stages=2
    )
    partials = q.new_empty(key_splits, *operands[0].shape, dtype=torch.float32)
    _backward_queries[(batch * n_heads * triton.cdiv(n_queries, block), key_splits)](
        *operands, *saved, partials, partials.stride(0), *shared, num_stages=2
    )
    dq = partials[..., :key_size].sum(0).to(q.dtype)
    return dq, dk[..., :key_size].contiguous(), dv[..., :value_size].contiguous()
