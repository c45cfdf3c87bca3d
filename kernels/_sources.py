"""What both phases of the attention residuals share: a source's whole row is held in registers."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify.kernels._operands import require

MAX_WIDTH = 8192
LIMITS = {"D": kv.Dim(at_most=MAX_WIDTH)}


@triton.jit
def rms_of(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / width + eps)


def columns_for(x: torch.Tensor) -> int:
    """Of a tile that spans the last dim. Few sizes mean few compiles."""
    require(x.shape[-1] <= MAX_WIDTH, "D may be up to {}, not {}", MAX_WIDTH, x.shape[-1])
    return next(size for size in (128, 512, 1024, 2048, 4096, MAX_WIDTH) if size >= x.shape[-1])
