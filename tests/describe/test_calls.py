"""How the kernel is called, and which settings win."""

import pytest
import torch

import kverify as kv
from kverify._describe.shapes import NoSuchShape, parse_shape


def quick(check):
    return check.run(profile="quick", dtype="fp32", seed=0)


def result(check):
    return quick(check).to_dict()["checks"][0]


@kv.op(args={"x": "B D", "shift": [0.0, 1.0]}, dims={"B": 2, "D": [3, 5]}, precision="fused")
def shifted(x, shift=0.0, factor=3.0):
    return x * factor + shift


def test_required_parameters_go_by_position_and_defaults_by_name():
    calls = set()

    def kernel(other_name, *, factor=-1.0, shift=-1.0):
        calls.add((factor, shift))
        return other_name * factor + shift

    assert quick(kv.check(kernel, shifted)).passed
    assert calls == {(3.0, 0.0), (3.0, 1.0)}


def test_the_setting_nearest_to_the_kernel_wins():
    shapes = set()

    def kernel(x):
        shapes.add(tuple(x.shape))
        return x * 3

    declared = result(kv.check(kernel, shifted, dims={"D": 7}, precision="eager"))["declared"]
    assert shapes == {(2, 7)}
    assert declared == ["B is 2", "D is 7", "shift is always 0.0", "precision: eager"]


def test_the_decorators_return_the_function_itself():
    def function(x):
        return x * 3

    assert kv.implements(shifted)(function) is function
    assert kv.op(args={"x": "D"})(function) is function


def test_a_librarys_function_is_left_as_it_is():
    described = kv.op(args={"input": "D"})(torch.nn.functional.silu)
    assert not hasattr(torch.nn.functional.silu, "__kverify_settings__")
    assert quick(kv.check(torch.nn.functional.silu, described)).passed


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("", ()),
        ("... n", (9, 3)),
        ("n*n + 2*n N", (15, 130)),
        ("cdiv(N, 64) N/2 min(n, 2)", (3, 65, 2)),
    ],
)
def test_a_shape(text, shape):
    assert parse_shape(text).evaluate({"n": 3, "N": 130}, (9,)) == shape


def test_a_fractional_size_is_no_shape():
    with pytest.raises(NoSuchShape):
        parse_shape("N/n").evaluate({"n": 3, "N": 130})


def test_a_shape_may_name_an_integer_option():
    seen = set()

    def kernel(x, scales, block):
        seen.add(block)
        return x * scales.repeat_interleave(block)[: len(x)]

    def reference(x, scales, block):
        return x * scales[torch.arange(len(x)) // block]

    assert quick(kv.check(kernel, reference, {"x": "N", "scales": "cdiv(N, block)", "block": [2, 16]})).passed
    assert seen == {2, 16}


def test_a_manual_backward_on_either_side():
    def reference(x):
        return x.detach().square()

    def check(slope):
        return kv.check(
            reference,
            reference,
            {"x": "D"},
            reference_backward=lambda x, grad_out: 2 * x * grad_out,
            kernel_backward=lambda x, grad_out: {"x": slope * x * grad_out},
        )

    assert quick(check(2)).passed
    assert "grad.x is wrong" in result(check(2.01))["failure"]["message"]
