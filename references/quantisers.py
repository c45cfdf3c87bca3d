"""Quantisers to fp8, int8 and the microscaling formats. Each returns its codes, and then its scales."""

import torch

import kverify as kv

FP8 = torch.float8_e4m3fn
FP8_MAX = 448
_FP4_MAX = 6
_E8M0_BIAS = 127

Quantised = tuple[torch.Tensor, torch.Tensor]


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def _largest(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax(-1, keepdim=True)


def _blocks(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.float().reshape(*x.shape[:-1], x.shape[-1] // size, size)


def _to_fp4(x: torch.Tensor) -> torch.Tensor:
    """The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with ties to even, packed along the last dim."""
    size = x.abs().clamp(max=_FP4_MAX)
    above_two = torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
    codes = (
        torch.where(size < 2, (size * 2).round(), above_two).to(torch.uint8)
        | x.signbit().to(torch.uint8) << 3
    )
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(torch.float4_e2m1fn_x2)


def _microscaled(x: torch.Tensor, top_exponent: int) -> Quantised:
    """The values over their e8m0 scales, and those. `top_exponent` is that of the format's largest value."""
    blocks = _blocks(x, 32)
    exponents = ((_largest(blocks).view(torch.int32) >> 23) - top_exponent).clamp(min=0)
    scaled = blocks * torch.exp2((_E8M0_BIAS - exponents).float())
    return scaled.flatten(-2), exponents.squeeze(-1).to(torch.uint8).view(torch.float8_e8m0fnu)


@kv.op(args={"x": "M K"}, grad=False)
def quantise_fp8_per_tensor(x: torch.Tensor, eps: float = 1e-10) -> Quantised:
    scale = x.float().abs().amax().clamp_min(eps) / FP8_MAX
    return to_fp8(x.float() / scale), scale


@kv.op(args={"x": "M K"}, grad=False, independent="M")
def quantise_fp8_per_row(x: torch.Tensor, eps: float = 1e-10) -> Quantised:
    scale = _largest(x.float()).clamp_min(eps) / FP8_MAX
    return to_fp8(x.float() / scale), scale


@kv.op(
    args={"x": "M group*G", "group": [128, 64]},
    grad=False,
    independent="M",
    examples={"model": kv.Example({"M": 8192, "G": 56}, options={"group": 128}, dtypes=[torch.bfloat16])},
    work=kv.Work(bytes=lambda x, M, G: x.nbytes + x.numel() + 4 * M * G),
)
def quantise_fp8_per_group(x: torch.Tensor, group: int = 128, eps: float = 1e-10) -> Quantised:
    codes, scale = quantise_fp8_per_row(_blocks(x, group), eps)
    return codes.flatten(-2), scale.squeeze(-1)


@kv.op(args={"x": "M K"}, grad=False, independent="M")
def quantise_int8_per_row(x: torch.Tensor, eps: float = 1e-10) -> Quantised:
    scale = _largest(x.float()).clamp_min(eps) / 127
    return (x.float() / scale).round().to(torch.int8), scale


@kv.op(args={"x": "M 32*G"}, grad=False, independent="M")
def quantise_mxfp8(x: torch.Tensor) -> Quantised:
    scaled, scale = _microscaled(x, top_exponent=8)
    return to_fp8(scaled), scale


@kv.op(args={"x": "M 32*G"}, grad=False, independent="M", outputs={"out.0": kv.Output(packed="fp4")})
def quantise_mxfp4(x: torch.Tensor) -> Quantised:
    scaled, scale = _microscaled(x, top_exponent=2)
    return _to_fp4(scaled), scale


@kv.op(
    args={"x": "M 16*G", "tensor_scale": kv.Tensor("", dtype=torch.float32, low=1e-3, high=2)},
    grad=False,
    independent="M",
    outputs={"out.0": kv.Output(packed="fp4")},
)
def quantise_nvfp4(x: torch.Tensor, tensor_scale: torch.Tensor) -> Quantised:
    blocks = _blocks(x, 16)
    scale = to_fp8((_largest(blocks) / _FP4_MAX / tensor_scale).clamp_min(2.0**-6))
    return _to_fp4((blocks / (scale.float() * tensor_scale)).flatten(-2)), scale.squeeze(-1)
