"""The online softmax of the attention kernels.

A block of queries carries three sums: its largest scores so far, the weights under those, and the values
mixed by those weights. So the scores are never stored.
"""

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
    queries: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Take in the keys from `first_key` up to `end`."""
    BLOCK: tl.constexpr = q.shape[0]
    CHANNELS: tl.constexpr = q.shape[1]
    peak, total, mixed = sums
    for start in range(first_key, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = load_rows(k_ptr, k_strides, batch, head, keys, end, CHANNELS)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(is_visible(queries[:, None], keys[None, :], end, CAUSAL), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # -inf minus -inf is NaN
        p = tl.exp2((scores - shift[:, None]) * LOG2_E)
        decay = tl.exp2((peak - shift) * LOG2_E)
        v = load_rows(v_ptr, v_strides, batch, head, keys, end, CHANNELS)
        mixed = tl.dot(p.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(p, 1)
        peak = new_peak
    return peak, total, mixed


@triton.jit
def finish(sums: tl.tuple) -> tl.tensor:
    """A row that saw no key is zero."""
    _, total, mixed = sums
    return tl.where(total[:, None] == 0, 0.0, mixed / total[:, None])
