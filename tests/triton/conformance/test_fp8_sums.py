"""The sums of fp8 products. Those of Hopper's wgmma instruction must agree in every bit."""

import math

import pytest
import torch
import triton
import triton.language as tl

DEPTH = 256


@triton.jit
def multiply(
    a_ptr,
    b_ptr,
    out_ptr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    TERMS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, K)
    acc = tl.load(out_ptr + m * N + n)
    for start in range(0, DEPTH, K):
        a, b = tl.load(a_ptr + m * DEPTH + start + k), tl.load(b_ptr + n * DEPTH + start + k[:, None])
        if TERMS == "added":
            acc += tl.dot(a, b)
        else:
            acc = tl.dot(a, b, acc, max_num_imprecise_acc=TERMS)
    tl.store(out_ptr + m * N + n, acc)


@pytest.fixture
def operands(uniform):
    """Terms of every size, subnormal ones and zeros among them, and accumulators of which half are zero."""

    def operand(rows):
        sizes = (uniform(rows, DEPTH, low=-12, high=4).cpu() + uniform(rows, 1, low=-4).cpu()).floor()
        return uniform(rows, DEPTH, low=-1).cpu() * sizes.exp2()

    def make(rows=64, columns=16):
        acc = uniform(rows, columns, low=-30, high=30) * (uniform(rows, columns) > 0)
        return operand(rows), operand(columns), acc.cpu()

    return make


@pytest.fixture
def product(device):
    def run(a, b, acc, formats="e4m3fn_e4m3fn", terms=None, depth=128, warps=4):
        dtypes = [getattr(torch, f"float8_{name}") for name in formats.split("_")]
        a, b, out = a.to(dtypes[0]).to(device), b.to(dtypes[1]).to(device), acc.to(device)
        multiply[(1,)](a, b, out, *out.shape, depth, terms, DEPTH, num_warps=warps)
        return out

    return run


@pytest.mark.parametrize("terms", [None, 32, 128])
@pytest.mark.parametrize("formats", ["e4m3fn_e4m3fn", "e4m3fn_e5m2", "e5m2_e5m2"])
def test_fp8_sums(formats, terms, operands, product, matches_gpu):
    matches_gpu(product(*operands(), formats, terms)[::4])


@pytest.mark.parametrize("terms", [64, 96, "added"])
def test_fp8_sums_in_other_parts(terms, operands, product, matches_gpu):
    matches_gpu(product(*operands(), terms=terms)[::8])


@pytest.mark.parametrize("tile", ["64x16x256x4", "64x32x64x8", "128x16x64x4"])
def test_fp8_sums_of_other_tiles(tile, operands, product, matches_gpu):
    rows, columns, depth, warps = map(int, tile.split("x"))
    matches_gpu(product(*operands(rows, columns), depth=depth, warps=warps)[::8])


@pytest.mark.parametrize(
    ("tile", "terms"),
    [
        ("16x16x32x4", None),
        ("32x16x128x4", None),
        ("64x16x128x2", None),
        ("64x16x128x4", 0),
        ("64x16x128x4", 16),
    ],
)
def test_fp8_sums_without_wgmma(tile, terms, operands, product, matches_gpu):
    """Few rows, warps or terms take the fp16 instruction, which sums in fp32."""
    rows, columns, depth, warps = map(int, tile.split("x"))
    matches_gpu(
        product(*operands(rows, columns), terms=terms, depth=depth, warps=warps)[:8], ulps=16, atol=1e-4
    )


@pytest.mark.skipif(triton.__version__ >= "3.8", reason="from Triton 3.8, 8 columns take wgmma too")
def test_fp8_sums_of_8_columns(operands, product, matches_gpu):
    matches_gpu(product(*operands(64, 8), depth=32)[::8], ulps=16, atol=1e-4)


@pytest.mark.parametrize("terms", [None, 128])
@pytest.mark.parametrize("formats", ["e4m3fn_e4m3fn", "e5m2_e5m2"])
def test_fp8_sums_of_special_values(formats, terms, operands, product, matches_gpu):
    a, b, acc = operands()
    limits = torch.finfo(getattr(torch, f"float8_{formats.split('_')[0]}"))
    top, least = (math.inf if "e5m2" in formats else limits.max), limits.tiny * limits.eps
    b[0], b[1], b[2], b[3], b[4, 200] = 0, 1, limits.max, least, -top
    a[0, 3], a[1, 40], a[2, 5], a[2, 170] = math.nan, top, top, -top
    a[3], a[4], a[5], a[6] = limits.max, least, 0, -0.0
    a[7, 0::2], a[7, 1::2] = 3, -3  # products that cancel still set the exponent
    a[8], a[8, 0] = -least, limits.max
    a[9], a[9, 32] = 0, 1
    a[10:16] = 0
    sizes = [math.inf, math.nan, 3.4e38, -1.2345678e-30, 1.2345678e-38, -1.2345678e-41]
    acc[10:16] = acc[16:22] = torch.tensor(sizes)[:, None]
    acc[22], acc[23] = -math.inf, 1234567.9
    matches_gpu(product(a, b, acc, formats, terms)[:24, :8])
