"""References that assert a dtype, ask for its limits or read its bits get the dtype that they would see."""

import pytest
import torch

import kverify as kv


def asserts(x):
    assert x.dtype == torch.bfloat16
    y = x.float() * 2
    assert y.dtype == torch.float32 == (y + x).dtype
    assert y.to(x.dtype).dtype == y.type_as(x).dtype == (x * y.sum()).dtype == torch.bfloat16
    return y.to(x.dtype)


def with_its_epsilon(x):
    return x / (x.abs() + torch.finfo(x.dtype).eps)


def exponents(x):
    return (x.float() * 3).view(torch.int32) >> 23 & 255


def own_bits(x):
    return x.view(torch.int16) & 0x7F


def power_of_two_below(x):
    return (x.float().view(torch.int32) & 0x7F800000).view(torch.float32).to(x.dtype)


def from_e8m0(x):
    scale = (exponents(x) - 1).to(torch.uint8).view(torch.float8_e8m0fnu)
    return (x.float() / scale.float()).to(x.dtype)


in_an_op = torch.library.custom_op(
    "real_dtypes::asserts", asserts, mutates_args=(), schema="(Tensor x) -> Tensor"
)


def by_the_ops_name(x):
    return torch.ops.real_dtypes.asserts(x)


@pytest.mark.parametrize(
    "function",
    [
        asserts,
        with_its_epsilon,
        exponents,
        own_bits,
        power_of_two_below,
        from_e8m0,
        in_an_op,
        by_the_ops_name,
    ],
)
def test_it_matches_itself_and_nothing_else(function):
    x = torch.randn(30, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert kv.compare(function, function, (x,)).passed
    assert not kv.compare(lambda x: function(x * 1.1), function, (x,)).passed


def test_its_gradient_is_still_exact():
    x = torch.randn(64, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    assert kv.compare(with_its_epsilon, with_its_epsilon, (x,)).passed


def test_an_assertion_that_really_fails_is_reported():
    def wants_fp16(x):
        assert x.dtype == torch.float16, f"got {x.dtype}"
        return x

    assert "got torch.bfloat16" in str(kv.compare(torch.clone, wants_fp16, (torch.ones(4).bfloat16(),)))


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_reference_may_call_torchs_scaled_matmul(factor):
    def kernel(a, b, scale):
        return (a.float() @ b.float().T * (scale * scale * factor)).bfloat16()

    def reference(a, b, scale):
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.bfloat16)

    a, b = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    report = kv.compare(kernel, reference, (a, b, torch.tensor(0.3)), outputs={"out": torch.bfloat16})
    assert report.passed == (factor == 1)
