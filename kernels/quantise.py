"""Quantising to fp8, with a scale for each group of a row. It reads x once, and is bound by memory."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels._operands import as_rows, cdiv, power_of_two, require, require_floats

_FP8_MAX = tl.constexpr(448.0)
_TILE = 2048  # elements


@triton.jit(do_not_specialize=["n_groups", "per_row"])
def _quantise(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    stride_row: tl.tensor,
    n_groups: tl.tensor,
    per_row: tl.tensor,
    eps: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Groups are counted across rows, so that short rows fill a tile as long ones do."""
    groups = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    cols, mask = tl.arange(0, GROUP)[None, :], groups < n_groups
    x = tl.load(x_ptr + groups // per_row * stride_row + groups % per_row * GROUP + cols, mask).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), eps) / _FP8_MAX
    # The cast rounds to the nearest code and saturates, so it needs no clamp.
    tl.store(codes_ptr + groups * GROUP + cols, (x / scale).to(tl.float8e4nv), mask)
    tl.store(scale_ptr + groups, scale, mask)


@kv.implements(references.quantise_fp8_per_group, {"eps": [1e-10, 0.5]}, precision="fused")
def quantise_fp8_per_group(
    x: torch.Tensor, group: int = 128, eps: float = 1e-10
) -> tuple[torch.Tensor, torch.Tensor]:
    """The fp8 codes of x, [..., K], and their fp32 scales, [..., K / group]."""
    require_floats(x=x)
    require(group == power_of_two(group) <= _TILE, "group must be a power of two up to {}", _TILE)
    require(x.ndim > 0 and x.shape[-1] % group == 0, "the rows of x {} are no whole groups of {}", x, group)
    rows, per_row, block = as_rows(x), x.shape[-1] // group, _TILE // group
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scale = x.new_empty(*x.shape[:-1], per_row, dtype=torch.float32)
    _quantise[(cdiv(scale.numel(), block),)](
        rows, codes, scale, rows.stride(0), scale.numel(), per_row, eps, group, block
    )
    return codes, scale
