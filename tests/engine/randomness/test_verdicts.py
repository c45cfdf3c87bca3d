"""Random kernels against torch's own ops: each fault fails, and its twin passes."""

import math

import pytest
import random_kernels as kernels
import torch
import torch.nn.functional as F

import kverify as kv
from kverify.references import sampling


def categorical(logits):
    return torch.multinomial(logits.float().softmax(-1), 1)[:, 0]


def attention(q, k, v, p):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=p)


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

    def reference(x):
        step = 2.0 ** (x.abs().log2().floor() - 7)
        return (torch.floor(x / step + torch.rand_like(x)) * step).bfloat16()

    assert compared(kernel, reference, randn(32, 128, dtype=torch.float32))["status"] == status


def test_a_reference_with_no_valid_distribution_is_not_compared():
    logits = torch.full((4, 8), -math.inf)
    assert compared(kernels.sampler(), categorical, logits)["status"] == "error"
