"""A check from examples passes a right kernel, and fails one that is right only on inputs like them."""

import pytest
import torch

import kverify as kv

CHEAP = {"layouts": "contiguous", "values": "normal"}


def run(kernel, reference, like, **settings):
    check = kv.check(kernel, reference, like=like, **CHEAP | settings)
    return check.run(profile="quick", dtype="fp32", seed=0).to_dict()["checks"][0]


def lookup(x, w, i, negate=False):
    return x * w[i] * (-1) ** negate


LIKE = torch.rand(1, 40), torch.rand(40), torch.arange(40) % 5, False


def test_a_right_kernel_passes_and_the_printed_text_is_the_same_check():
    result = run(lookup, lookup, LIKE)
    assert result["status"] == "passed"
    text = result["notes"][0].removeprefix("inferred: ")
    pasted = eval(f"kv.check(lookup, lookup, {text}, **CHEAP)")
    [again] = pasted.run(profile="quick", dtype="fp32", seed=0).to_dict()["checks"]
    assert (again["status"], again["declared"]) == ("passed", result["declared"])
    assert again["coverage"]["sizes"].keys() == result["coverage"]["sizes"].keys()


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, w, i, negate: lookup(x[:1], w, i, negate).expand(x.shape),
        lambda x, w, i, negate: lookup(x, w, i % x.shape[1], negate),
        lambda x, w, i, negate: lookup(x, w, i % 5, negate),
        lambda x, w, i, negate: lookup(x.abs(), w, i, negate),
        lambda x, w, i, negate: lookup(x, w, i),
        lambda x, w, i, negate: lookup(x, 2 * w - w.detach(), i, negate),
        lambda x, w, i, negate: lookup(x, w.detach(), i, negate),
        lambda x, w, i, negate: lookup(x, w, i, negate) * (1 + (x.shape == (1, 40))),
    ],
    ids=["batch", "tie", "index", "sign", "option", "gradient", "no gradient", "the examples' sizes"],
)
def test_a_kernel_that_is_right_only_like_the_examples_fails(kernel):
    result = run(kernel, lookup, LIKE, dims={"A": [1, 2], "B": [3, 40], "C": [8, 40]})
    assert result["status"] == "failed"
    assert "args={'x': 'A B'" in result["failure"]["message"]


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (lambda x, limits: x.clamp(*limits), "passed"),
        (lambda x, limits: x.clamp(-limits[1], limits[1]), "failed"),
    ],
)
def test_the_floats_of_a_tuple_are_swept_apart(kernel, status):
    like = torch.randn(33), (-1.0, 1.0)
    assert run(kernel, lambda x, limits: x.clamp(*limits), like, dims={"A": [33]})["status"] == status


def product(x, w):
    return x * w


@pytest.mark.parametrize(
    ("kernel", "required", "settings", "status"),
    [
        (lambda x, w: (x * w).detach(), (False, False), {}, "passed"),
        (lambda x, w: (x * w).detach(), (True, False), {}, "failed"),
        (lambda x, w: (x * w).detach(), (False, False), {"grad": True}, "failed"),
        (lambda x, w: x * w.detach(), (True, False), {}, "passed"),
        (lambda x, w: x * w.detach(), (True, True), {}, "failed"),
        (lambda x, w: x * (2 * w - w.detach()), (True, False), {}, "failed"),
    ],
)
def test_a_gradient_may_be_missing_only_where_its_example_requires_none(kernel, required, settings, status):
    like = [torch.randn(4, requires_grad=each) for each in required]
    result = run(kernel, product, like, dims={"A": [4, 33]}, **settings)
    assert result["status"] == status
    assert ("gradients: not checked" in result["declared"]) == (status == "passed" and not any(required))


def test_one_result_without_autograd_does_not_hide_the_others_gradient():
    def kernel(x):
        return 2 * (2 * x - x.detach()), (3 * x).detach()

    assert run(kernel, lambda x: (2 * x, 3 * x), torch.randn(4), dims={"A": [4, 33]})["status"] == "failed"
