"""Buffers, padding, choices and in-place arguments."""

import pytest
import torch

import kverify as kv


def run(kernel, reference, args, **settings):
    check = kv.check(kernel, reference, args, **settings)
    return check.run(profile="quick", dtype="fp32", seed=0).to_dict()["checks"][0]


def said(result):
    return result["failure"]["message"] if result["failure"] else result["status"]


def also_returns_another(x, out):
    out.copy_(x * 2)
    return x * 3


def ignores_strides(x, out):
    out.as_strided([out.numel()], [1]).copy_(x.flatten() * 2)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (lambda x, out: out.copy_(x * 2), "passed"),
        (lambda x, out: x * 2, "out is not all written"),
        (lambda x, out: out.add_(x * 2), "out is"),
        (also_returns_another, "differs from what the buffer out holds"),
        (ignores_strides, "out is contiguous"),
    ],
)
def test_a_buffer_holds_the_result(kernel, expected):
    assert expected in said(run(kernel, lambda x: x * 2, {"x": "B D", "out": kv.Buffer("B D")}, grad=False))


def real(lengths, N):
    return torch.arange(N, device=lengths.device) < lengths[:, None]


def masked_sum(x, lengths):
    return torch.where(real(lengths, x.shape[1]), x, 0).sum(1)


def test_padding_is_nan_for_the_kernel_alone():
    def times_zero(x, lengths):
        return (x * real(lengths, x.shape[1])).sum(1)

    args = {"x": kv.Tensor("B N", where=real), "lengths": kv.Lengths("B", at_most="N")}
    assert said(run(masked_sum, times_zero, args)) == "passed"
    assert "NaN in the padding of x" in said(run(times_zero, masked_sum, args, values="normal"))


def test_the_reference_takes_the_kernels_own_choice():
    def choose(keys):
        return keys.round().argmax(-1, keepdim=True)

    def reference(x, keys, index=None):
        return x.gather(-1, keys.argmax(-1, keepdim=True) if index is None else index)

    def kernel(x, keys):
        return x.gather(-1, choose(keys))

    args = {"x": "B D", "keys": kv.Tensor("B D", grad=False)}
    assert run(kernel, reference, args)["status"] == "failed"
    result = run(kernel, reference, {**args, "index": kv.Chosen(by=choose)})
    assert result["status"] == "passed"
    assert "index: the reference takes the kernel's own" in result["declared"]


def test_a_declared_in_place_argument_is_a_result():
    def doubles(x):
        x.mul_(2)

    def triples(x):
        x.mul_(3)

    assert said(run(doubles, doubles, {"x": "B D"}, inplace="x", grad=False)) == "passed"
    assert "x is wrong" in said(run(triples, doubles, {"x": "B D"}, inplace="x", grad=False))


def test_only_a_wrappers_own_raise_is_a_refusal():
    def refuses(x):
        if not x.is_contiguous():
            raise ValueError("x must be dense")
        return x * 2

    result = run(refuses, lambda x: x * 2, {"x": "B D"})
    assert result["status"] == "passed"
    assert "refused with: x must be dense" in result["notes"]
    assert "raised RuntimeError" in said(
        run(lambda x: (x.view(-1) * 2).view(x.shape), lambda x: x * 2, {"x": "B D"})
    )


def test_a_kernel_cannot_change_what_is_expected():
    def zeroes_its_input(x):
        return x.zero_() * 2

    assert "out is wrong" in said(run(zeroes_its_input, lambda x: x * 2, {"x": "B D"}, grad=False))


def test_statistics_that_torch_updates_are_results():
    def reference(x, mean, variance):
        return torch.nn.functional.batch_norm(x, mean, variance, training=True)

    def spoils(x, mean, variance):
        out = reference(x, mean, variance)
        mean.fill_(123)
        return out

    inputs, written = (torch.randn(8, 4), torch.zeros(4), torch.ones(4)), ["mean", "variance"]
    assert kv.compare(reference, reference, inputs, inplace=written).passed
    assert "mean is wrong" in str(kv.compare(spoils, reference, inputs, inplace=written))


def test_padding_that_an_in_place_kernel_leaves_alone():
    def doubles(x, lengths):
        x.copy_(torch.where(real(lengths, x.shape[1]), x * 2, x))

    args = {"x": kv.Tensor("B N", where=real), "lengths": kv.Lengths("B", at_most="N")}
    assert said(run(doubles, doubles, args, inplace="x", grad=False)) == "passed"


def test_a_buffer_declares_its_dtype_and_has_no_autograd():
    def kernel(x, out):
        out.copy_(x.detach().float() * 2)

    def report(**settings):
        args = {"x": "B D", "out": kv.Buffer("B D", dtype=torch.float32)}
        return kv.check(kernel, lambda x: x * 2, args, **settings).run(profile="quick", dtype="bf16", seed=0)

    assert report(grad=False).passed
    assert "the kernel has no autograd for out" in str(report())


@pytest.mark.parametrize(
    ("choose", "expected"),
    [(lambda x: x.argmax(-1, keepdim=True), "passed"), (lambda x: x.argmaxx(), "that chooses index raised")],
)
def test_a_choice_that_the_reference_requires(choose, expected):
    args = {"x": "B D", "index": kv.Chosen(choose)}
    result = run(lambda x: x.amax(-1, keepdim=True), lambda x, index: x.gather(-1, index), args, grad=False)
    assert expected in said(result)
