"""Random kernels against torch's own ops: each fault fails, and its twin passes."""

import math

import pytest
import random_kernels as kernels
import torch
import torch.nn.functional as F

import kverify as kv
from kverify._api import definition_of
from kverify._config import make_options
from kverify._inputs.case import decode
from kverify.references import sampling


def categorical(logits):
    return torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def attention(q, k, v, p):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=p)


def stochastically_rounded(x):
    step = 2.0 ** (x.abs().log2().floor() - 7)
    return (torch.floor(x / step + torch.rand_like(x)) * step).bfloat16()


def compared(kernel, reference, *arguments, **settings):
    return kv.compare(kernel, reference, arguments, **settings).to_dict()["checks"][0]


def swept(kernel, reference, *args, device="cpu", **settings):
    check = kv.check(kernel, reference, *args, **settings)
    return check.run(profile="quick", dtype="bf16", device=device, seed=0).to_dict()["checks"][0]


def said(result):
    return result["failure"]["message"] if result["failure"] else result["status"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("", "passed"),
        ("scale", "the formula"),
        ("rows", "elements 200 apart"),
        ("tiles", "elements 128 apart"),
        ("last column", "[:, 199]"),
        ("constant seed", "calls share their draws"),
        ("overlap", "40 elements further on"),
        ("python seed", "the same torch seed gives another out"),
        ("another mask", "grad.x does not use the draws of out"),
    ],
)
def test_dropout(fault, words, randn, device):
    x = randn(24, 200).to(device).requires_grad_()
    assert words in said(compared(kernels.dropout(fault), sampling.dropout, x, 0.3))


@pytest.mark.slow
def test_a_sweep_compares_values_with_every_element_kept(device):
    result = swept(kernels.dropout(), sampling.dropout, device=device)
    assert result["status"] == "passed"
    for tensor in result["tensors"]:
        assert tensor["precision"] == "rounded"
        assert tensor["formula_cases"] > 15
        assert 0 < tensor["detectable"] < 0.02


@pytest.mark.slow
def test_a_mask_that_follows_the_strides_fails():
    assert "does not use the draws" in said(swept(kernels.dropout("strides"), sampling.dropout))


@pytest.mark.slow
def test_the_reported_error_in_a_rate_is_found(randn):
    def off_by(error):
        def kernel(x, p):
            return (x.float() * (torch.rand(x.shape, device=x.device) > p + error) / (1 - p)).to(x.dtype)

        return compared(kernel, sampling.dropout, randn(128, 256), 0.3)

    least = off_by(0)["tensors"][0]["detectable"]
    assert 0.002 < least < 0.02
    assert "zeros" in said(off_by(least))
    assert off_by(least / 10)["status"] == "passed"


def test_a_seed_argument_changes_from_call_to_call(randn):
    def named(x, p, seed):
        return kernels.seeded_dropout(x, p, seed)

    def unnamed(x, p, number):
        return kernels.seeded_dropout(x, p, number)

    x = randn(128, 256)
    assert said(compared(named, lambda x, p, seed: F.dropout(x, p), x, 0.5, 3)) == "passed"
    assert "have `seed` in its name" in said(
        compared(unnamed, lambda x, p, number: F.dropout(x, p), x, 0.5, 3)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("", "passed"),
        ("heads", "share their draws"),
        ("transposed", "is not the gradient of what the same call"),
    ],
)
def test_attention_with_dropout(fault, words, randn, device):
    q, k, v = randn(3, 8, 6, 16).to(device)
    tensors = [x.requires_grad_() for x in (q, k, v + 3)]
    assert words in said(compared(kernels.attention(fault), attention, *tensors, 0.2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "by_sums", "scale", "words"),
    [
        ("", False, 1, "passed"),
        ("too hot", False, 1, "of logits[out]"),
        ("rows", False, 1, "share their draws"),
        ("", False, 2000, "passed"),
        ("unclamped", False, 2000, "if one draw is at an end"),
        ("", True, 1, "passed"),
        ("", True, 30, "passed"),
        ("past the end", True, 1, "= 12, which the reference cannot give"),
    ],
)
def test_samplers(fault, by_sums, scale, words, randn, device):
    logits = scale * randn(512, 12).to(device)
    assert words in said(compared(kernels.sampler(fault, by_sums), categorical, logits))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "reference", "limit", "words"),
    [
        (kernels.top_k_sampler(), sampling.top_k_sample, 5, "passed"),
        (kernels.top_k_sampler("one more"), sampling.top_k_sample, 5, "has probability 0"),
        (kernels.top_p_sampler(), sampling.top_p_sample, 0.5, "passed"),
        (kernels.top_p_sampler("one fewer"), sampling.top_p_sample, 0.5, "the wrong distribution"),
    ],
)
def test_top_k_and_top_p(sampler, reference, limit, words, randn):
    assert words in said(compared(sampler, reference, randn(256, 32), limit, 0.7))


def test_the_references_keep_the_tokens_that_they_should():
    logits = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log().expand(4000, -1)
    assert sampling.top_k_sample(logits, 2).unique().tolist() == [1, 3]
    assert sampling.top_p_sample(logits, 0.75).unique().tolist() == [1, 2, 3]
    assert (sampling.top_p_sample(logits, 0.5) == 1).float().mean() == pytest.approx(4 / 7, abs=0.06)


@pytest.mark.slow
def test_a_sampler_is_swept_and_reported_without_errors():
    check = kv.check(kernels.sampler(), categorical, {"logits": "B V"}, grad=False, dims={"V": [5, 33]})
    report = check.run(profile="quick", dtype="bf16", device="cpu", seed=0)
    (tensor,) = report.to_dict()["checks"][0]["tensors"]
    assert report.passed
    assert (tensor["precision"], tensor["norm_rel"]) == ("distribution", None)
    assert "NaN" not in str(report).partition("note")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"), [("", "passed"), ("uniform", "kurtosis"), ("log of zero", "if one draw is at an end")]
)
def test_added_noise(fault, words, randn):
    result = compared(kernels.add_noise(fault), lambda x: x + torch.randn_like(x), randn(64, 256))
    assert words in said(result)


@pytest.mark.parametrize(("bits", "status"), [(16, "passed"), (15, "failed")])
def test_stochastic_rounding(bits, status, randn):
    def kernel(x):
        noise = torch.randint(2**bits, x.shape, device=x.device, dtype=torch.int32)
        return (x.view(torch.int32) + noise & -(2**16)).view(torch.float32).bfloat16()

    assert compared(kernel, stochastically_rounded, randn(32, 128, dtype=torch.float32))["status"] == status


def test_a_reference_with_no_valid_distribution_is_not_compared():
    logits = torch.full((4, 8), -math.inf)
    assert compared(kernels.sampler(), categorical, logits)["status"] == "error"


def replayed(check, case):
    options = make_options("quick", (), "cpu", 0)
    result = definition_of(check).run("check", "bfloat16", options, case=decode(f"v1,bfloat16,{case}"))
    return result.message or result.status


@pytest.mark.parametrize(
    ("rounded", "status"), [(stochastically_rounded, "passed"), (torch.Tensor.bfloat16, "failed")]
)
def test_stochastic_rounding_of_16_bit_inputs(rounded, status, randn):
    def step_with(rounded):
        return lambda p, g: rounded(p.float() - 0.01 * g.float())

    result = compared(step_with(rounded), step_with(stochastically_rounded), *randn(2, 4096))
    assert result["status"] == status


def test_noise_of_about_an_ulp_may_not_be_left_out(randn):
    def jitter(x):
        return (x.float() * torch.empty_like(x.float()).uniform_(0.99, 1.01)).to(x.dtype)

    assert said(compared(jitter, jitter, randn(4096))) == "passed"
    assert "none of the reference's noise" in said(compared(torch.clone, jitter, randn(4096)))


def test_noise_below_rounding_claims_no_detectable_error():
    def reference(x):
        return (x.float() * (1 + 1e-5 * torch.randn_like(x.float()))).to(x.dtype)

    settings = {"grad": False, "values": "normal", "layouts": "contiguous", "dims": {"N": [1, 33, 500]}}
    assert swept(torch.clone, reference, {"x": "N"}, **settings)["tensors"][0]["detectable"] is None


def test_noise_without_tails_fails(randn):
    def with_limit(limit):
        return lambda x: (x.float() + torch.randn_like(x.float()).clamp(-limit, limit)).to(x.dtype)

    assert "the wrong distribution" in said(compared(with_limit(3), with_limit(math.inf), randn(2**16)))


@pytest.mark.parametrize(("shares", "words"), [(False, "passed"), (True, "share their draws")])
def test_the_tensors_of_a_list_draw_apart(shares, words):
    def kernel(xs):
        seeds = [kernels.new_seed()] * len(xs) if shares else [kernels.new_seed() for _ in xs]
        return [kernels.seeded_dropout(x, 0.5, seed) for x, seed in zip(xs, seeds, strict=True)]

    args = {"xs": kv.TensorList("L", "N", same="N", empty=False)}
    check = kv.check(kernel, lambda xs: [F.dropout(x, 0.5) for x in xs], args, grad=False)
    assert words in replayed(check, "dim.L=2,dim.N=500,draws=4")


@pytest.mark.parametrize("seed", [5, kv.Tensor("1", dtype=torch.int64)])
def test_each_step_gets_another_seed(seed):
    def kernel(state, seed):
        state += kernels.seeded_dropout(torch.ones_like(state), 0.5, int(seed))

    def reference(state, seed):
        state += F.dropout(torch.ones_like(state), 0.5)

    check = kv.check(kernel, reference, {"state": "N", "seed": seed}, inplace="state", grad=False, steps=4)
    assert replayed(check, "dim.N=2000,steps=4") == "passed"


@pytest.mark.parametrize(("shift", "words"), [(0, "passed"), (1, "grad2.grad.out does not use the draws")])
def test_a_double_backward_keeps_the_mask(shift, words, randn):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, seeds):
            ctx.seeds = seeds[1:]
            return kernels.seeded_dropout(x, 0.5, seeds[0])

        @staticmethod
        def backward(ctx, grad):
            return Dropout.apply(grad, ctx.seeds), None

    def kernel(x):
        return Dropout.apply(x, (seed := kernels.new_seed(), seed, seed + shift))

    x = randn(32, 256).requires_grad_()
    assert words in said(compared(kernel, lambda x: F.dropout(x, 0.5), x, grad_order=2))


def test_an_offset_of_16_bits_wraps():
    def kernel(x):
        return torch.cat([kernels.seeded_dropout(x, 0.5, seed) for seed in [kernels.new_seed()] * 2])

    check = kv.check(kernel, lambda x: F.dropout(x.repeat(2), 0.5), {"x": "N"}, grad=False)
    assert "elements 65536 apart" in replayed(check, "dim.N=65536,draws=4")


@pytest.mark.slow
def test_a_sweep_finds_a_mask_that_repeats_along_a_sum():
    def summed(period):
        def run(x):
            kept = torch.rand(len(x), period or x.shape[1], device=x.device) > 0.5
            return (x.float() * kept.repeat(1, x.shape[1] // kept.shape[1] + 1)[:, : x.shape[1]]).mean(1)

        return run

    settings = {"grad": False, "values": ["normal", "positive"], "layouts": "contiguous"}
    assert swept(summed(128), summed(None), {"x": "M N"}, **settings)["status"] == "failed"


@pytest.mark.slow
def test_a_sweep_has_rows_longer_than_a_large_k():
    settings = {"args": {"k": 50}, "values": "normal", "layouts": "contiguous"}
    assert "can never occur" in said(
        swept(kernels.top_k_sampler("one more"), sampling.top_k_sample, **settings)
    )


def test_probabilities_may_underflow_in_fp32(randn):
    def accepted(target, draft):
        p, q = (x.float().softmax(-1)[:, 0] for x in (target, draft))
        return (torch.rand_like(p) * q < p).int()

    assert said(compared(accepted, accepted, *100 * randn(2, 512, 8))) == "passed"
