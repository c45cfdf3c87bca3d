"""The online softmax of the attention kernels.

A block of queries carries three sums: its largest products so far, the weights under those, and the values
mixed by those weights. So the scores are never stored.
"""

import torch
import triton
import triton.language as tl

from kverify.kernels._heads import LOG2_E, is_visible, load_rows


@triton.jit
def begin(BLOCK: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    peak = tl.full([BLOCK], -float("inf"), tl.float32)
    return peak, tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, CHANNELS], tl.float32)


@triton.jit
def attend(
    sums: tl.tuple,
    q: tl.tensor,
    first_query: tl.tensor,
    k_head: tl.tuple,
    v_head: tl.tuple,
    first_key: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Take in one tile of keys, as far as they lie before `end`. The scale is positive."""
    peak, total, mixed = sums
    k = load_rows(k_head, first_key, end, BLOCK_N, q.shape[1])
    products = tl.dot(q, tl.trans(k), input_precision="ieee")
    # Most tiles need no mask, and it costs nearly as much as the softmax.
    if not is_visible(first_query, first_key + BLOCK_N - 1, end, CAUSAL):
        queries, keys = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, BLOCK_N)
        products = tl.where(is_visible(queries[:, None], keys[None, :], end, CAUSAL), products, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(products, 1))
    shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # -inf minus -inf is NaN
    # Scaling after the subtraction leaves the largest weight at exactly 1, however large the products are.
    p = tl.exp2((products - shift[:, None]) * (scale * LOG2_E))
    decay = tl.exp2((peak - shift) * (scale * LOG2_E))
    v = load_rows(v_head, first_key, end, BLOCK_N, q.shape[1])
    mixed = tl.dot(p.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(p, 1), mixed


@triton.jit
def finish(sums: tl.tuple) -> tl.tensor:
    """A row that saw no key is zero."""
    _, total, mixed = sums
    return tl.where(total[:, None] == 0, 0.0, mixed * (1 / total)[:, None])


def positively_scaled(q: torch.Tensor, size: int, scale: float | None) -> tuple[torch.Tensor, float]:
    """The scale's sign goes into q, so that the largest product has the largest score."""
    scale = size**-0.5 if scale is None else float(scale)
    return (q, scale) if scale > 0 else (-q, -scale) if scale < 0 else (q * scale, 1.0)
