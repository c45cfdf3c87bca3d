"""What no other kernel here has: autotuning over a sum with atomics, on packed segments."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

import kverify as kv

_SPLITS = 2


@triton.jit
def packed_sum_kernel(x_ptr, bounds_ptr, out_ptr, stride_x, BLOCK: tl.constexpr):
    segment, split = tl.program_id(0), tl.program_id(1)
    first, end = tl.load(bounds_ptr + segment), tl.load(bounds_ptr + segment + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(first + split * BLOCK, end, tl.num_programs(1) * BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        total += tl.load(x_ptr + tokens * stride_x, mask=tokens < end, other=0.0).to(tl.float32)
    tl.atomic_add(out_ptr + segment, tl.sum(total))


def launcher(reset_to_zero: Sequence[str]) -> Callable[[Tensor, Tensor], Tensor]:
    configs = [triton.Config({"BLOCK": block}) for block in (64, 256)]
    tuned = triton.autotune(configs, key=[], reset_to_zero=reset_to_zero)(packed_sum_kernel)

    def launch(x: Tensor, cu_seqlens: Tensor) -> Tensor:
        out = x.new_zeros(len(cu_seqlens) - 1, dtype=torch.float32)
        tuned[len(out), _SPLITS](x, cu_seqlens.contiguous(), out, x.stride(0))
        return out.to(x.dtype)

    return launch


def _packed_sum(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    return x.new_zeros(len(cu_seqlens) - 1).index_add(0, torch.repeat_interleave(cu_seqlens.diff()), x)


packed_sum = kv.check(
    launcher(["out_ptr"]),
    _packed_sum,
    args={"x": "T", "cu_seqlens": kv.CuSeqlens("B", total="T", empty=True)},
    grad=False,
)
