"""A bad description fails where it is written, and says what to do."""

import re

import pytest
import torch

import kverify as kv
from kverify.errors import DescriptionError, KverifyError, UsageError

ARGS = {"x": "... D", "w": "D"}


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
