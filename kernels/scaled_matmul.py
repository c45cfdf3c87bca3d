"""DeepSeek-V3's fp8 matmul, with a scale for each 1 by 128 values of a and each 128 by 128 of b."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kverify as kv
from kverify import references
from kverify.kernels._operands import (
    cdiv,
    dense,
    require,
    require_floats,
    require_no_gradient,
    require_shapes,
)

_BLOCK = 128  # the values that share a scale
_BLOCK_M = 128
_BAND = 8  # tiles


@triton.jit
def _my_tile(tiles_m: tl.tensor, tiles_n: tl.tensor, BAND: tl.constexpr) -> tl.tuple:
    """Programs go down a band of rows before they go across, so neighbours share operands in the L2 cache."""
    band, place = tl.program_id(0) // (BAND * tiles_n), tl.program_id(0) % (BAND * tiles_n)
    height = tl.minimum(tiles_m - band * BAND, BAND)
    return band * BAND + place % height, place // height


@triton.jit(do_not_specialize=["n_rows", "tiles_n", "n_groups"])
def _matmul(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    scale_a_ptr: tl.tensor,
    scale_b_ptr: tl.tensor,
    out: tl.tensor_descriptor,
    n_rows: tl.tensor,
    tiles_n: tl.tensor,
    n_groups: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    tile_m, tile_n = _my_tile(tl.cdiv(n_rows, BLOCK_M), tiles_n, BAND)
    rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    scale_a_ptr += rows.to(tl.int64) * n_groups
    scale_b_ptr += tile_n * n_groups
    total = tl.zeros([BLOCK_M, BLOCK], tl.float32)
    for group in range(n_groups):
        scale = tl.load(scale_a_ptr + group, rows < n_rows) * tl.load(scale_b_ptr + group)
        left, right = a.load([tile_m * BLOCK_M, group * BLOCK]), b.load([tile_n * BLOCK, group * BLOCK])
        # The tensor cores sum in 14 bits, so each group starts from zero and is then added in fp32.
        total += tl.dot(left, tl.trans(right)) * scale[:, None]
    out.store([tile_m * BLOCK_M, tile_n * BLOCK], total.to(out.dtype))


def _tiles(x: torch.Tensor, rows: int) -> TensorDescriptor:
    """A descriptor reads zeros past a tensor's end, and writes nothing there, so its tiles need no masks."""
    return TensorDescriptor(dense(x), list(x.shape), [x.shape[1], 1], [rows, _BLOCK])


@kv.implements(references.block_scaled_matmul, precision="fused")
def block_scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """`a b^T` of fp8 [M, K] and [N, K], with fp32 scales of [M, K / 128] and [N / 128, K / 128]."""
    require(a.dtype == b.dtype == torch.float8_e4m3fn, "a and b must be float8_e4m3fn")
    require(scale_a.dtype == scale_b.dtype == torch.float32, "scale_a and scale_b must be float32")
    require_no_gradient("block_scaled_matmul", a, b, scale_a, scale_b)
    require(
        a.ndim == b.ndim == 2 and a.shape[1] == b.shape[1] and not any(n % _BLOCK for n in b.shape),
        "expected a [M, K] and b [N, K], with N and K multiples of {}, not {} and {}",
        *(_BLOCK, a, b),
    )
    n_rows, tiles_n, n_groups = len(a), len(b) // _BLOCK, b.shape[1] // _BLOCK
    require_shapes(scale_a=(scale_a, (n_rows, n_groups)), scale_b=(scale_b, (tiles_n, n_groups)))
    out = a.new_empty(n_rows, len(b), dtype=out_dtype)
    require_floats(out=out)
    if not (a.numel() and b.numel()):  # a descriptor cannot be empty
        return out.zero_()
    _matmul[(cdiv(n_rows, _BLOCK_M) * tiles_n,)](
        *(_tiles(a, _BLOCK_M), _tiles(b, _BLOCK), dense(scale_a), dense(scale_b), _tiles(out, _BLOCK_M)),
        *(n_rows, tiles_n, n_groups, _BLOCK_M, _BLOCK, _BAND),
        num_warps=8,
        num_stages=4,
    )
    return out
