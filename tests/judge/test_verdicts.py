"""Each property that is judged has a test in which it fires."""

import pytest
import torch
import torch.nn.functional as F

import kverify as kv
from kverify.errors import DescriptionError, MismatchError, OracleError


@pytest.fixture
def x():
    return torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def silu(x):
    return x * torch.sigmoid(x)


def tensor(report):
    return report.to_dict()["checks"][0]["tensors"][0]


def truncated(values):
    return (values.view(torch.int32) & -65536).view(torch.float32).bfloat16()


def one_element_off(x):
    out = F.silu(x)
    out[3, 7] += 0.25
    return out


def noisy(x):
    signs = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).sign()
    return (silu(x.float()) * (1 + 0.0125 * signs)).bfloat16()


@pytest.mark.parametrize(
    ("kernel", "settings", "said"),
    [
        (one_element_off, {}, "worst element   out[3, 7]"),
        (noisy, {}, "of its rms error"),
        (lambda x: truncated(silu(x.float())), {}, "of its bias"),
        (silu, {"precision": "fused"}, "precision='eager' is declared"),
        (lambda x: silu(x)[:, 1:], {}, "the kernel returned (64, 255), and the reference (64, 256)"),
        (lambda x: silu(x.float()), {}, "the kernel returned float32, not bfloat16"),
        (lambda x: (silu(x), x), {}, "out has the wrong structure"),
        (lambda x: silu(x) / 0, {}, "NaN or infinite"),
        (torch.empty_like, {}, "16384 of 16384 elements hold uninitialised memory"),
    ],
)
def test_a_wrong_result(x, kernel, settings, said):
    report = kv.compare(kernel, silu, x, **settings)
    assert not report.passed
    assert said in str(report)


@pytest.mark.parametrize(("kernel", "precision"), [(F.silu, "rounded"), (silu, "eager")])
def test_the_tightest_precision_is_named(x, kernel, precision):
    assert tensor(kv.compare(kernel, silu, x))["precision"] == precision


def test_a_tolerance_set_by_hand_is_used_and_flagged(x):
    report = kv.compare(one_element_off, silu, x, atol=0.5)
    assert report.passed
    assert "tolerance set by hand: atol=0.5" in str(report)


def test_a_narrower_inner_dtype_must_be_declared(x):
    def through_bf16(x):
        return F.silu(x.bfloat16()).float()

    assert not kv.compare(through_bf16, silu, x.float()).passed
    assert kv.compare(through_bf16, silu, x.float(), inner_dtype=torch.bfloat16).passed


def test_an_element_that_must_be_zero_is_not_measured_in_ulps(x):
    report = kv.compare(lambda x: x.tril(1), lambda x: x.tril(), x)
    assert "; 64 of 16384 elements differ" in str(report)


def test_unspecified_elements_are_not_judged(x):
    def all_but(row):
        return {"out": kv.Output(where=lambda x: torch.arange(len(x))[:, None] != row)}

    assert kv.compare(one_element_off, silu, x, outputs=all_but(3)).passed
    assert not kv.compare(one_element_off, silu, x, outputs=all_but(4)).passed


def test_an_own_judge_takes_any_of_the_tied_answers():
    def is_a_maximum(got, x):
        return x.gather(1, got[:, None])[:, 0] == x.amax(1)

    x, outputs = torch.tensor([[0.0, 2, 2], [1, 5, 5]]), {"out": kv.Output(judge=is_a_maximum)}

    def judged(answer, **settings):
        return kv.compare(lambda x: torch.tensor(answer), lambda x: x.argmax(1), x, **settings)

    assert not judged([2, 2]).passed
    assert tensor(judged([2, 2], outputs=outputs))["precision"] == "own judge"
    assert "its own judge rejects 2 of 2 elements" in str(judged([2, 99], outputs=outputs))
    assert "its own judge rejects 1 of 2 elements" in str(judged([2, 0], outputs=outputs))


def test_a_judge_that_accepts_everything_is_too_weak():
    outputs = {"out": kv.Output(judge=lambda: True)}
    check = kv.check(torch.neg, torch.abs, {"x": "D"}, outputs=outputs, grad=False)
    assert "zeros would pass for out" in str(check.run(profile="quick", dtype="fp32", seed=0))


@pytest.mark.parametrize(("share", "passes"), [((1, 0), True), ((0.5, 0.5), True), ((1, 1), False)])
def test_at_a_tie_any_subgradient_passes(share, passes):
    def kernel(x):
        return x.amax().detach() + (x - x.detach()) @ torch.tensor([0.0, *share])

    x = torch.tensor([1.0, 3, 3], requires_grad=True)
    assert kv.compare(kernel, lambda x: x.amax(), x).passed is passes


@pytest.mark.parametrize("tied", [1.0, -torch.inf])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_sort_may_order_its_ties_in_any_way(tied, is_right):
    shuffle = torch.randperm(65, generator=torch.Generator().manual_seed(0))

    def kernel(x):
        top = x[shuffle.to(x.device)].sort(descending=True, stable=True).values[:20]
        if top.requires_grad and not is_right:
            top.register_hook(lambda gradient: gradient.roll(1))
        return top

    x = torch.full((65,), tied).index_fill(0, torch.tensor([7]), 2).requires_grad_()
    assert kv.compare(kernel, lambda x: x.topk(20).values, x).passed is is_right


def test_a_kernel_without_autograd_is_told_what_to_do(x):
    report = kv.compare(lambda x: silu(x.detach()), silu, x.requires_grad_())
    assert "the kernel has no autograd for out" in str(report)
    assert "grad=False" in str(report)


def test_compare_keeps_strides_and_leaves_the_inputs_alone(x):
    seen, before = [], x.clone()

    def kernel(x):
        seen.append(x.stride())
        return F.silu(x, inplace=True)

    assert "x is overwritten" in str(kv.compare(kernel, silu, x.T[::2]))
    assert set(seen) == {(2, 256)}
    assert torch.equal(x, before)


def test_assert_matches_raises_what_is_at_fault(x):
    kv.assert_matches(F.silu, silu, x)
    with pytest.raises(MismatchError, match="out is wrong"):
        kv.assert_matches(F.gelu, silu, x)
    with pytest.raises(OracleError, match="the reference raised ZeroDivisionError"):
        kv.assert_matches(F.silu, lambda x: 1 // 0, x)
    with pytest.raises(DescriptionError, match="dims is a setting of a sweep"):
        kv.assert_matches(F.silu, silu, x, dims={})
