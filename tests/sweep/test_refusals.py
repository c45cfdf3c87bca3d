"""What a wrapper refuses hides nothing else, and only what is refused alone is named."""

import pytest
import torch

import kverify as kv
from kverify._inputs.case import decode


def refused(result):
    return [note.removeprefix("always refused: ") for note in result["notes"] if note.startswith("always")]


def tiled(multiple, fault):
    def kernel(x, flag):
        assert x.shape[0] % multiple == x.shape[1] % multiple == 0
        return x * (3 if fault(x, flag) else 2)

    return kernel


@pytest.mark.slow
@pytest.mark.parametrize("multiple", [16, 256])
@pytest.mark.parametrize(
    "fault",
    [
        lambda x, flag: x.min() > 200,
        lambda x, flag: x.stride(1) == 2,
        lambda x, flag: x.stride(1) == 1 and x.stride(0) > x.shape[1],
        lambda x, flag: flag == "c",
    ],
    ids=["values", "stepped", "padded", "option"],
)
def test_each_level_meets_a_shape_that_is_accepted(swept, multiple, fault):
    result = swept(tiled(multiple, fault), lambda x, flag: x * 2, {"x": "M N", "flag": ["a", "b", "c"]})

    assert [each["kind"] for each in result["findings"]] == ["values"]


def test_each_pair_meets_a_shape_that_is_accepted(swept):
    kernel = tiled(32, lambda x, flag: flag and x.stride(0) == 1)
    args = {"x": "M N", "flag": [False, True]}

    result = swept(kernel, lambda x, flag: x * 2, args, "default", values="normal")

    case = decode(result["findings"][0]["case"])
    assert (case.layouts, case.options) == ({"x": "transposed"}, {"flag": 1})


def test_sizes_that_must_go_together_are_kept_together(swept):
    def square_only(x):
        assert x.shape[0] == x.shape[1] > 1
        return x * (3 if x.min() > 200 else 2)

    assert swept(square_only, lambda x: x * 2, {"x": "M N"})["findings"][0]["kind"] == "values"


def dense_a(ignores_step):
    def kernel(a, b):
        assert a.is_contiguous()
        return a + (b.as_strided(b.shape, a.stride()) if ignores_step and b.stride(1) == 2 else b)

    return kernel


def test_only_the_tensor_that_is_refused_is_named(swept):
    result = swept(dense_a(False), torch.add, {"a": "M N", "b": "M N"})

    assert result["status"] == "passed"
    assert refused(result) == ["a transposed, stepped, padded, expanded"]


def test_one_tensor_that_is_refused_hides_no_fault_in_another(swept):
    result = swept(dense_a(True), torch.add, {"a": "M N", "b": "M N"})

    assert decode(result["findings"][0]["case"]).layouts == {"b": "stepped"}


def test_a_layout_that_tensors_must_share_is_tried_in_all_at_once(swept):
    def kernel(a, b, c):
        assert a.stride() == b.stride() == c.stride()
        return a + b + c * (a.stride(1) != 2)

    result = swept(kernel, lambda a, b, c: a + b + c, dict.fromkeys("abc", "M N"))

    assert result["findings"][0]["kind"] == "values"


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "width"), [(8, 64), (32, 32)])
def test_two_demands_on_the_shape_hide_no_layout(swept, heads, width):
    def kernel(x):
        assert x.shape[-1] == width
        assert x.shape[-2] % heads == 0
        return x * (3 if x.shape[1] > 1 and x.stride(1) < x.stride(2) else 2)

    assert swept(kernel, lambda x: x * 2, {"x": "B T H D"}, "default")["findings"][0]["kind"] == "values"


@pytest.mark.slow
def test_ragged_sizes_are_tried_where_every_accepted_case_is_past_the_budget(swept):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.shape[-1] in (64, 128, 256)
            y = 2 * x
            y[:, :, x.shape[2] // 64 * 64 :] = 0
            return y

        @staticmethod
        def backward(ctx, grad):
            assert grad.shape[2] % 128 == 0
            return 2 * grad

    dims = dict.fromkeys("ND", kv.Dim(at_least=64))
    plain = {"layouts": ["contiguous", "offset"]}
    result = swept(Double.apply, lambda x: 2 * x, {"x": "B H N D"}, grad=True, dims=dims, **plain)
    assert decode(result["findings"][0]["case"]).sizes["N"] % 64
