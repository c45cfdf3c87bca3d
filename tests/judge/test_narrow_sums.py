"""Hopper sums fp8 products in 14 bits. That is no fault for 128 terms, and must be declared for more."""

import pytest
import torch
import triton
import triton.language as tl

import kverify as kv


@triton.jit
def _matmul(a_ptr, b_ptr, c_ptr, K, TERMS: tl.constexpr):
    i, k = tl.arange(0, 64), tl.arange(0, 128)
    acc = tl.zeros([64, 64], tl.float32)
    for start in range(0, K, 128):
        a, b = tl.load(a_ptr + i[:, None] * K + start + k), tl.load(b_ptr + i * K + start + k[:, None])
        acc = tl.dot(a, b, acc, max_num_imprecise_acc=TERMS)
    tl.store(c_ptr + i[:, None] * 64 + i, acc)


def judged(terms, offset=0.0, **settings):
    def kernel(a, b):
        _matmul[(1,)](a, b, c := a.new_empty(64, 64, dtype=torch.float32), a.shape[1], terms)
        return c

    values = torch.randn(2, 64, 2048, generator=torch.Generator().manual_seed(0)) + offset
    settings["precision"] = "fused"
    inputs = tuple(x.to(torch.float8_e4m3fn) for x in values)
    return kv.compare(kernel, lambda a, b: a.float() @ b.float().T, inputs, **settings).to_dict()["checks"][0]


@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_long_sum_must_be_declared(offset, is_opaque, request):
    if is_opaque:
        request.getfixturevalue("opaque")
    promoted = judged(128, offset)
    assert (promoted["status"], promoted["tensors"][0]["norm_rel"] > 3e-5) == ("passed", True)
    assert judged(None, offset, fast_accum=True)["status"] == "passed"
    assert judged(None, offset)["status"] == "failed"


def test_the_failure_names_the_dot_and_both_ways_out():
    (finding,) = judged(None)["failure"]["findings"]
    assert finding["cause"] == "rounding"
    assert all(x in finding["message"] for x in ("tl.dot(a, b, acc", "imprecise_acc=128", "fast_accum=True"))


@triton.jit
def _in_fp16(a_ptr, b_ptr, c_ptr, K):
    i, k = tl.arange(0, 16), tl.arange(0, 64)
    acc = tl.zeros([16, 16], tl.float16)
    for start in range(0, K, 64):
        a, b = tl.load(a_ptr + i[:, None] * K + start + k), tl.load(b_ptr + i * K + start + k[:, None])
        acc = tl.dot(a, b, acc, out_dtype=tl.float16)
    tl.store(c_ptr + i[:, None] * 16 + i, acc)


def test_so_must_a_sum_in_fp16():
    def kernel(a, b):
        _in_fp16[(1,)](a, b, c := a.new_empty(16, 16), a.shape[1])
        return c

    inputs = tuple(torch.randn(2, 16, 2048, generator=torch.Generator().manual_seed(0)).half())
    assert "an fp32 accumulator, or declare fast_accum" in str(
        kv.compare(kernel, lambda a, b: a @ b.T, inputs)
    )
    assert kv.compare(kernel, lambda a, b: a @ b.T, inputs, fast_accum=True).passed


@pytest.mark.parametrize("first_round_only", [False])  # in place of that fixture
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16], ids=str)
def test_the_setting_to_paste_is_the_declaration(dtype):
    is_fp8 = dtype.itemsize == 1
    result_dtype = torch.float32 if is_fp8 else dtype

    def kernel(a, b):
        c = a.new_empty(len(a), len(b), dtype=result_dtype)
        if is_fp8:
            _matmul[(1,)](a, b, c, 2048, None)
        else:
            _in_fp16[(1,)](a, b, c, 2048)
        return c

    args = dict.fromkeys("ab", kv.Tensor("64 2048" if is_fp8 else "16 2048", dtype=dtype))
    settings = {"grad": False, "layouts": "contiguous", "values": "normal", "outputs": {"out": result_dtype}}
    check = kv.check(kernel, lambda a, b: a.float() @ b.float().T, args, **settings)
    (result,) = check.run(profile="quick", dtype=result_dtype, seed=0).to_dict()["checks"]
    assert [each["setting"] for each in result["exclusions"]] == ["fast_accum"]


@triton.jit
def _sum_rows(x_ptr, out_ptr, M, NARROW: tl.constexpr):
    i, total = tl.arange(0, 64), tl.zeros([64], tl.float32)
    for row in range(M):
        total += tl.sum(tl.load(x_ptr + row * 32768 + tl.arange(0, 512)[:, None] * 64 + i).to(tl.float32), 0)
        if NARROW:
            total = total.to(tl.bfloat16).to(tl.float32)
    tl.store(out_ptr + i, total)


@pytest.mark.parametrize("narrow", [False, True])
def test_a_loop_with_a_16_bit_accumulator_gets_enough_trips_to_show_it(narrow, swept):
    def sum_rows(x):
        _sum_rows[(1,)](x.contiguous(), out := x.new_empty(64), len(x), narrow)
        return out

    check = swept(sum_rows, lambda x: x.sum((0, 1)), "M 512 64", values="normal", layouts="contiguous")
    assert check["status"] == ("failed" if narrow else "passed")
