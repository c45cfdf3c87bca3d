"""Matmuls of quantised operands. Both have k as their last dim, as fp8 tensor cores need."""

from functools import partial

import torch

import kverify as kv
from kverify.references.quantisers import FP8

_BLOCK = 128
_codes = partial(kv.Tensor, dtype=FP8)
_scales = partial(kv.Tensor, dtype=torch.float32, sign=1)


def _swept(dtype: torch.dtype) -> torch.dtype:
    return dtype


@kv.op(
    args={
        "a": _codes("M K"),
        "b": _codes("N K"),
        "scale_a": _scales("M 1"),
        "scale_b": _scales("N 1"),
        "out_dtype": _swept,
    },
    grad=False,
    independent="M",
    work=kv.Work(flops=lambda M, N, K: 2 * M * N * K),
)
def scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    return (a.float() @ b.float().T * scale_a * scale_b.T).to(out_dtype)


@kv.op(
    args={
        "a": _codes(f"M {_BLOCK}*G"),
        "b": _codes(f"{_BLOCK}*H {_BLOCK}*G"),
        "scale_a": _scales("M G"),
        "scale_b": _scales("H G"),
        "out_dtype": _swept,
    },
    grad=False,
    independent="M",
    examples={"model": kv.Example({"M": 8192, "H": 64, "G": 64}, dtypes=[torch.bfloat16])},
    work=kv.Work(flops=lambda M, H, G: 2 * M * H * G * _BLOCK**2),
)
def block_scaled_matmul(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, out_dtype: torch.dtype
) -> torch.Tensor:
    """DeepSeek-V3's: a scale for each 1 by 128 values of a, and for each 128 by 128 of b."""
    left = a.float() * scale_a.repeat_interleave(_BLOCK, 1)
    right = b.float() * scale_b.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return (left @ right.T).to(out_dtype)


@kv.op(
    args={
        "x": "M group*G",
        "weight": kv.Tensor("N group*G/2", dtype=torch.uint8),
        "scale": kv.Tensor("N G", sign=1),
        "group": [32, 128],
    },
    grad=False,
    independent="M",
)
def int4_weight_matmul(
    x: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, group: int = 32
) -> torch.Tensor:
    """Each byte of `weight` holds two codes, the even element in the low bits. A code of 8 stands for 0."""
    codes = torch.stack([weight & 15, weight >> 4], -1).flatten(-2)
    return x @ ((codes.to(x.dtype) - 8) * scale.repeat_interleave(group, -1)).T
