"""Multi-head attention with an online softmax: the scores are never stored."""

from typing import Any

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _heads
from kverify.kernels._heads import load_rows, my_block, store_rows
from kverify.kernels._softmax import attend, begin, finish
from kverify.kernels.attention_backward import fmha_backward


@triton.jit(do_not_specialize=_heads.UNSPECIALISED)
def _forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    n_heads: tl.tensor,
    n_queries: tl.tensor,
    n_keys: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, head, first = my_block(n_queries, n_heads, BLOCK)
    queries = first + tl.arange(0, BLOCK)
    q = load_rows(q_ptr, q_strides, batch, head, queries, n_queries, CHANNELS)
    end = tl.minimum(first + BLOCK, n_keys) if CAUSAL else n_keys
    sums = begin(BLOCK, CHANNELS)
    sums = attend(sums, q, queries, k_ptr, v_ptr, k_strides, v_strides, batch, head, 0, end, scale, CAUSAL)
    peak, total, _ = sums
    store_rows(out_ptr, finish(sums), batch, head, n_heads, queries, n_queries)
    tl.store(
        lse_ptr + (batch * n_heads + head) * n_queries + queries, peak + tl.log(total), queries < n_queries
    )


def _launch(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    (batch, n_queries, n_heads, _), n_keys, value_size = q.shape, k.shape[1], v.shape[3]
    channels = _heads.channels_for(q, v)
    q, k, v = (_heads.aligned(x, channels) for x in (q, k, v))
    out, lse = q.new_empty(q.shape), q.new_empty(batch, n_heads, n_queries, dtype=torch.float32)
    block = _heads.block_size(q, max(n_queries, n_keys))
    strides = [x.stride()[:3] for x in (q, k, v)]
    _forward[(batch * n_heads * triton.cdiv(n_queries, block),)](
        q, k, v, out, lse, *strides, n_heads, n_queries, n_keys, scale, causal, channels, block, num_stages=2
    )
    return out[..., :value_size].contiguous(), lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = _launch(q, k, v, causal, scale)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = causal, scale
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: torch.Tensor, grad_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        delta = (grad_out.float() * out.float()).sum(-1).mT - grad_lse
        return *fmha_backward(q, k, v, out, lse, grad_out, delta, *ctx.options), None, None


@kv.implements(references.fmha, dims=_heads.LIMITS, precision="fused")
def fmha(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns out, [B, Mq, H, Kv], and lse in fp32, [B, H, Mq]. Head sizes go up to 256."""
    _heads.validate(q, k, v)
    out, lse = _Attention.apply(q, k, v, bool(causal), q.shape[3] ** -0.5 if scale is None else float(scale))
    return out, lse
