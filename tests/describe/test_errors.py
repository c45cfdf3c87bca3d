"""A bad description fails where it is written, and says what to do."""

import re

import pytest
import torch

import kverify as kv
from kverify.errors import DescriptionError, KverifyError, UsageError

ARGS = {"x": "... D", "w": "D"}
HUGE = 10**400


def scaled(x, w, power=1):
    return x * w**power


@pytest.mark.parametrize(
    ("args", "settings", "said"),
    [
        (None, {}, "are not described"),
        ({"x": "B, D", "w": "D"}, {}, "cannot read 'B,' in the shape 'B, D'"),
        ({"x": "D ...", "w": "D"}, {}, "'...' may only come first"),
        ({"x": "__import__('os')", "w": "D"}, {}, "cannot read"),
        ({"x": "D " * 300, "w": "D"}, {}, "at most 500 characters"),
        ({"x": "D"}, {}, "args does not describe w"),
        ({**ARGS, "powr": [1, 2]}, {}, "Did you mean 'power'?"),
        ({"x": torch.ones(2), "w": "D"}, {}, "kv.compare judges your own tensors"),
        ({"x": kv.Tensor("D", sign=1, low=0), "w": "D"}, {}, "either sign, or low and high"),
        ({"x": kv.Tensor("D", scale=lambda Q: 1), "w": "D"}, {}, "scales x asks for an unknown dim"),
        ({"x": lambda w: w, "w": lambda x: x}, {}, "built from each other"),
        ({"x": "D", "w": kv.Index("D", below="D", dtype=torch.float32)}, {}, "needs an integer dtype"),
        ({**ARGS, "y": kv.Buffer("D", result="y")}, {}, "holds a result such as 'out.0'"),
        ({**ARGS, "y": kv.Buffer("D")}, {}, "the kernel scaled(x, w, power) cannot be called"),
        (ARGS, {"dims": {"d": 4}}, "unknown dim 'd'. Choose from: D, ..."),
        (ARGS, {"dims": {"D": kv.Dim(at_least=9, at_most=8)}}, "admits no size"),
        (ARGS, {"dtype": "fp16"}, "Did you mean 'dtypes'?"),
        (ARGS, {"dtypes": torch.float64}, "unknown dtype"),
        (ARGS, {"layouts": "contigous"}, "Did you mean 'contiguous'?"),
        (ARGS, {"values": {"y": "normal"}}, "unknown tensor 'y'"),
        (ARGS, {"precision": "exact"}, "Choose from: fused, eager"),
        (ARGS, {"dims": {"D": HUGE}}, "below 2^63"),
        (ARGS, {"dims": {"D": [1, 10**5000]}}, "below 2^63"),
        (ARGS, {"dims": {"D": range(HUGE, 2 * HUGE)}}, "below 2^63"),
        (ARGS, {"dims": {"D": kv.Dim(multiple_of=HUGE)}}, "below 2^63"),
        (ARGS, {"dims": {"...": [(2, HUGE)]}}, "below 2^63"),
        (ARGS, {"dims": {"...": [(2**40, 2**40)]}}, "'... D' of x comes out too large"),
        (ARGS, {"dims": {"...": [(1,) * 70]}}, "a shape of 70 dims. A tensor has at most 63"),
        ({"x": f"{HUGE} D", "w": "D"}, {}, "below 2^63"),
        ({"x": "D*D*D", "w": "D"}, {"dims": {"D": [1, 2**40]}}, "'D*D*D' of x comes out too large"),
        ({"x": "power", "w": "D", "power": [1, HUGE]}, {}, "'power' of x comes out too large"),
        ({"x": "D", "w": kv.Index("D", below=HUGE)}, {}, "below 2^63"),
        ({"x": "D " * 70, "w": "D"}, {}, "x would have 70 dims"),
        ({"x": "... " + "D " * 61, "w": "D"}, {}, "x would have 64 dims, 3 of them for '...'"),
        ({**ARGS, "power": kv.Scalar(1, HUGE)}, {}, "too large for a float"),
        (ARGS, {"atol": HUGE}, "too large for a float"),
        (ARGS, {"examples": {"big": kv.Example({"...": 1, "D": HUGE})}}, "'big' has a size that is too"),
        (ARGS, {"examples": {"big": kv.Example({"...": (1,) * 63, "D": 1})}}, "'big': x would have 64 dims"),
        (ARGS, {"examples": {"big": kv.Example({"...": 1, "D": 1}, scales={"x": HUGE})}}, "for a float"),
        (ARGS, {"skip": ""}, "the reason is blank"),
        (ARGS, {"skip": " \n"}, "the reason is blank"),
        (ARGS, {"atol": -1}, "a finite number from 0"),
        (ARGS, {"independent": "B"}, "unknown dim 'B'"),
        ({"x": "B*D", "w": "B*D"}, {"independent": "B"}, "x cannot be cut along B"),
        (ARGS, {"examples": {"big": kv.Example({"D": 8})}}, "gives no size for ..."),
        (
            ARGS,
            {"outputs": {"out": kv.Output(judge=lambda result: True)}},
            "unknown dim or argument 'result'",
        ),
    ],
)
def test_a_bad_description(args, settings, said):
    with pytest.raises(DescriptionError, match=re.escape(said)):
        kv.check(scaled, scaled, args, **settings)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda x: x, "cannot be called with (x, w)"),
        (torch.ones(2), "Pass it without calling it"),
        (torch.autograd.Function, "Pass Function.apply"),
        (torch.nn.Bilinear, "Pass two classes, or two instances"),
    ],
)
def test_a_kernel_that_cannot_be_called(kernel, said):
    with pytest.raises(DescriptionError, match=re.escape(said)):
        kv.check(kernel, scaled, ARGS)


def same(x):
    return x


def cyclic(x):
    result = {"value": x, "more": []}
    result["more"].append(result)
    return result


def nested(x):
    for _ in range(2000):
        x = [x]
    return x


def many_dims(x):
    return x.view(*[1] * 69, -1)


@pytest.mark.parametrize(
    ("make", "said"),
    [(cyclic, "contains itself"), (nested, "is nested too deeply"), (many_dims, "has 70 dims")],
)
@pytest.mark.parametrize("maker", ["kernel", "reference", "input"])
def test_a_value_past_the_limits_is_refused_by_a_check_and_by_compare(maker, make, said):
    kernel, reference = (make if maker == role else same for role in ("kernel", "reference"))
    x = make(torch.ones(2)) if maker == "input" else torch.ones(2)
    check = kv.check(kernel, reference, {"x": lambda: x}, dtypes="fp32", grad=False)
    (result,) = check.run(profile="quick", seed=0).to_dict()["checks"]
    assert result["status"] == "error"
    assert said in result["failure"]["message"]
    with pytest.raises(DescriptionError, match=said):
        kv.compare(kernel, reference, (x,))


def test_what_is_within_the_limits_is_judged():
    def twice(x):
        return [shared := [x.softmax(-1)], shared]

    x = torch.randn(*[1] * 62, 5, requires_grad=True)
    assert kv.compare(twice, twice, x).passed
    assert not kv.compare(lambda x: twice(2 * x), twice, x).passed
    unbounded = kv.check(same, same, {"x": "D"}, dims={"D": kv.Dim(at_most=HUGE)}, dtypes="fp32")
    assert unbounded.run(profile="quick", seed=0).passed


def test_an_op_is_validated_without_a_kernel():
    with pytest.raises(DescriptionError, match="args does not describe w"):
        kv.op(args={"x": "D"})(scaled)


def test_a_check_has_no_truth_value():
    with pytest.raises(UsageError, match="no verdict until it runs"):
        bool(kv.check(scaled, scaled, ARGS))


def test_every_error_has_one_root_and_a_builtin():
    errors = [getattr(kv.errors, name) for name in kv.errors.__all__ if name != "KverifyError"]
    builtins = (ValueError, RuntimeError, AssertionError)
    assert all(issubclass(error, KverifyError) and issubclass(error, builtins) for error in errors)
