"""What both phases of the attention residuals share: a source's whole row is held in registers."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify.kernels._operands import require

MAX_WIDTH = 8192
LIMITS = {"D": kv.Dim(at_most=MAX_WIDTH)}
MAX_PARTIALS = 256  # rows of partial sums for a query's gradient: enough programs to fill a GPU


@triton.jit
def rms_of(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / width + eps)[:, None]


def whole_rows(x: torch.Tensor) -> dict[str, int]:
    """The launch options for tiles that span the last dim."""
    require(x.shape[-1] <= MAX_WIDTH, f"D may be up to {MAX_WIDTH}, not {x.shape[-1]}")
    columns = next(size for size in (128, 512, 1024, 2048, 4096, MAX_WIDTH) if size >= x.shape[-1])
    return {"BLOCK_ROWS": max(1024 // columns, 1), "BLOCK_COLS": columns, "num_warps": max(columns // 512, 4)}
