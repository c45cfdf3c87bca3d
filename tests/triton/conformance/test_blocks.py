import math

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def affine(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def farther_from_zero(a, b):
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def along(x_ptr, out_ptr, NAME: tl.constexpr, AXIS: tl.constexpr):
    tile = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)[None, :]
    x = tl.load(x_ptr + tile)
    if NAME == "reverse_cumsum":
        result = tl.cumsum(x, AXIS, reverse=True)
    elif NAME == "recurrence":
        result = tl.associative_scan((x, x + 1), AXIS, affine)[1]
    elif NAME == "reverse_recurrence":
        result = tl.associative_scan((x, x + 1), AXIS, affine, reverse=True)[1]
    elif NAME == "branching":
        result = tl.reduce(x, AXIS, farther_from_zero)
    else:
        result = getattr(tl, NAME)(x, AXIS)
    tl.store(out_ptr + tl.arange(0, result.numel), tl.reshape(result, [result.numel]))


def computed_along(name, x, axis):
    out = torch.zeros(32, dtype=torch.float32 if x.is_floating_point() else torch.int64, device=x.device)
    along[(1,)](x, out, name, axis)
    return out


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_float_reductions(dtype, axis, matches_gpu, uniform):
    x = uniform(4, 8, low=0.5, dtype=getattr(torch, dtype))
    for name in ["max", "min", "argmax", "argmin", "branching"]:
        matches_gpu(computed_along(name, x, axis), name)
    # The order of a sum is free, and it rounds in the block's own type.
    in_fp32 = torch.finfo(x.dtype).eps / torch.finfo(torch.float32).eps
    for name in ["sum", "cumsum", "reverse_cumsum", "cumprod"]:
        matches_gpu(computed_along(name, x, axis), name, ulps=3 * in_fp32)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint8"])
def test_integer_reductions(dtype, axis, matches_gpu, uniform):
    x = uniform(4, 8, low=-128, high=127, dtype=torch.int32).to(getattr(torch, dtype))
    for name in ["sum", "max", "argmin", "xor_sum", "cumsum", "recurrence", "reverse_recurrence", "flip"]:
        matches_gpu(computed_along(name, x, axis), name)


def test_reductions_over_ties_and_nan(device, matches_gpu):
    x = (torch.arange(32.0, device=device) % 3).reshape(4, 8)
    matches_gpu(computed_along("argmax", x, 1), "first of equals")
    x[0, 2], x[1] = math.nan, math.nan
    x[2] = -math.inf
    matches_gpu(computed_along("max", x, 1), "max")
    matches_gpu(computed_along("sum", x, 1), "sum")


@triton.jit
def relu_or_double(x):
    if x < 0:
        return x * 0
    return x * 2


@triton.jit
def rearrange(x_ptr, out_ptr, NAME: tl.constexpr):
    i = tl.arange(0, 32)
    x = tl.load(x_ptr + i)
    if NAME == "sort":
        result = tl.sort(x, descending=True)
    elif NAME == "permute":
        result = tl.permute(tl.reshape(x, [2, 4, 4]), (2, 0, 1))
    elif NAME == "split_and_join":
        even, odd = tl.split(tl.reshape(x, [16, 2]))
        result = tl.join(odd, even + 1)
    elif NAME == "interleave_a_splat":
        result = tl.interleave(tl.arange(0, 16), tl.full([16], 7, tl.int32))
    elif NAME == "gather":
        result = tl.gather(x, i * 5 % 32, 0)
    elif NAME == "histogram":
        result = tl.histogram(x & 31, 32, mask=i < 20)
    elif NAME == "sum_of_a_broadcast":
        result = tl.sum(tl.broadcast_to(x[:, None], [32, 4]), 1)
    elif NAME == "map":
        result = tl.map_elementwise(relu_or_double, x)
    elif NAME == "logic":
        result = ((x > 0) and (i < 9)) or not (x > -50)
    else:
        result = tl.randint(7, i)
    tl.store(out_ptr + i, tl.reshape(result, [32]))


@pytest.mark.filterwarnings("ignore:Logical operators")
@pytest.mark.parametrize(
    "name",
    [
        "sort",
        "permute",
        "split_and_join",
        "interleave_a_splat",
        "gather",
        "histogram",
        "sum_of_a_broadcast",
        "map",
        "logic",
        "random",
    ],
)
def test_rearrangement(name, matches_gpu, uniform):
    x = uniform(32, low=-100, high=100, dtype=torch.int32)
    out = torch.zeros_like(x)
    rearrange[(1,)](x, out, name)
    matches_gpu(out)


@triton.jit
def multiply(a_ptr, b_ptr, out_ptr, PRECISION: tl.constexpr, BATCHED: tl.constexpr):
    m, k = tl.arange(0, 16), tl.arange(0, 32)
    a = tl.load(a_ptr + m[:, None] * 32 + k[None, :])
    b = tl.load(b_ptr + k[:, None] * 16 + m[None, :])
    if BATCHED:
        c = tl.sum(tl.dot(tl.reshape(a, [2, 16, 16]), tl.reshape(b, [2, 16, 16])), 0)
    else:
        c = tl.dot(a, b, input_precision=PRECISION, out_dtype=out_ptr.dtype.element_ty)
    tl.store(out_ptr + m[:, None] * 16 + m[None, :], c)


@pytest.mark.parametrize(
    ("operands", "result", "precision", "atol"),
    [
        ("float32", "float32", None, 1e-5),
        ("float32", "float32", "ieee", 1e-5),
        ("float32", "float32", "tf32x3", 1e-5),
        ("float32", "float32", "bf16x3", 1e-5),
        ("float64", "float64", "ieee", 1e-13),
        ("float16", "float32", None, 1e-5),
        ("float16", "float16", None, 1e-2),
        ("bfloat16", "float32", None, 1e-5),
        ("float8_e4m3fn", "float32", None, 1e-2),
        ("int8", "int32", None, 0),
    ],
)
def test_dot(operands, result, precision, atol, device, matches_gpu, uniform):
    limit = 127 if operands == "int8" else 2
    a, b = uniform(2, 512, low=-limit, high=limit, dtype=getattr(torch, operands))
    out = torch.zeros(16, 16, dtype=getattr(torch, result), device=device)
    multiply[(1,)](a, b, out, precision, False)
    matches_gpu(out[::5, ::2], atol=atol)


def test_batched_dot(device, matches_gpu, uniform):
    a, b = uniform(2, 512, dtype=torch.float16)
    out = torch.zeros(16, 16, device=device)
    multiply[(1,)](a, b, out, None, True)
    matches_gpu(out[::5, ::2], atol=1e-5)


@triton.jit
def multiply_by_hand(a_ptr, b_ptr, out_ptr):
    i = tl.arange(0, 32)
    tile = i[:, None] * 32 + i[None, :]
    a, b = tl.load(a_ptr + tile), tl.load(b_ptr + tile)
    tl.store(out_ptr + tile, tl.sum(a[:, :, None] * b[None, :, :], 1))


@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="only Triton 3.6 makes this a tf32 dot")
def test_sum_of_broadcast_products(device, matches_gpu, uniform):
    a, b = uniform(2, 1024)
    out = torch.zeros(32, 32, device=device)
    multiply_by_hand[(1,)](a, b, out)
    matches_gpu(out[::8, ::4], atol=1e-5)


@triton.jit
def multiply_scaled(a_ptr, b_ptr, scale_ptr, out_ptr, A: tl.constexpr, B: tl.constexpr):
    m, scales = tl.arange(0, 32), tl.arange(0, 64).reshape(32, 2)
    ka, kb = tl.arange(0, 32 if A == "e2m1" else 64), tl.arange(0, 32 if B == "e2m1" else 64)
    a = tl.load(a_ptr + m[:, None] * 64 + ka[None, :])
    b = tl.load(b_ptr + kb[:, None] * 32 + m[None, :])
    a_scale = None if A == "bf16" else tl.load(scale_ptr + scales)
    c = tl.dot_scaled(a, a_scale, A, b, tl.load(scale_ptr + 64 + scales), B)
    tl.store(out_ptr + m[:, None] * 32 + m[None, :], c)


@pytest.mark.parametrize("formats", ["e2m1_e2m1", "e4m3_e5m2", "bf16_e2m1"])
def test_scaled_dot(formats, device, matches_gpu, uniform):
    def operand(name):
        if name == "e2m1":
            return uniform(2048, low=0, high=256, dtype=torch.uint8)
        if name == "e5m2":
            return uniform(2048, dtype=torch.float8_e5m2).view(torch.uint8)
        return uniform(2048, dtype=torch.bfloat16 if name == "bf16" else torch.float8_e4m3fn)

    names, out = formats.split("_"), torch.zeros(32, 32, device=device)
    scales = uniform(128, low=125, high=129, dtype=torch.uint8)
    multiply_scaled[(1,)](*map(operand, names), scales, out, *names)
    matches_gpu(out[::8, ::5], atol=1e-4)
