"""Lists of tensors with a size for each."""

import math

import pytest
import torch
from multi_tensor import adamw_with

import kverify as kv
from kverify._api import definition_of
from kverify._config import make_options
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case, decode
from kverify.errors import DescriptionError
from kverify.references.optimizers import multi_tensor_adamw


def run(check):
    return check.run(profile="quick", dtype="bf16", device="cpu", seed=0).to_dict()["checks"][0]


def adamw_check(fault=None):
    return kv.check(adamw_with(fault), multi_tensor_adamw, layouts="contiguous", values="normal", steps=3)


def replayed(check, case):
    return definition_of(check).run(
        "check", "bfloat16", make_options("quick", (), "cpu", 0), case=decode(case)
    )


def shapes(args, seed=0, settings=None, **sizes):
    description = definition_of(
        kv.check(lambda *xs: None, lambda *xs: None, args, **settings or {})
    ).description
    inputs = build_inputs(description, Case(torch.float32, sizes, seed=seed))
    return [[tuple(x.values.shape) for x in inputs.arguments[name]] for name in inputs.lists]


@pytest.mark.parametrize("seed", range(3))
def test_lists_share_shapes_of_every_kind(seed):
    args = {"a": kv.TensorList("L"), "b": kv.TensorList("L", dtype=torch.int32)}
    a, b = shapes(args, seed, L=18, numel=300)
    assert a == b
    assert {0, 1, 255, 256, 257, 300} <= set(map(math.prod, a[:9]))
    assert max(map(math.prod, a)) == 300
    assert len(set(map(len, a))) > 2
    assert shapes(args, seed, L=5, numel=300)[0] == a[:5]


def test_a_replay_string_keeps_its_shapes():
    assert shapes({"a": kv.TensorList("L")}, 7, L=5, numel=100) == [
        [(), (5, 5, 2, 2), (7, 3, 3), (64,), (1, 1)]
    ]


def test_only_the_dims_of_lists_alone_vary():
    args = {"a": kv.TensorList("L", "M K D", same="D", empty=False), "b": kv.TensorList("L", "K N"), "c": "N"}
    settings = {"dims": {"M": kv.Dim(multiple_of=4)}, "condition": lambda M, K: M >= K}
    a, b = shapes(args, 0, settings, L=20, M=40, K=30, D=5, N=7)
    assert all(x[1] == y[0] and x[0] >= x[1] > 0 == x[0] % 4 for x, y in zip(a, b, strict=True))
    assert (len({x[0] for x in a}) > 1, {x[2] for x in a}, {y[1] for y in b}) == (True, {5}, {7})


@pytest.mark.slow
def test_a_kernel_over_a_table_of_pointers_passes():
    check = run(adamw_check())
    assert check["status"] == "passed"
    assert [x["name"] for x in check["tensors"]] == ["params", "exp_avgs", "exp_avg_sqs"]
    assert all(x["formula_cases"] == x["cases"] for x in check["tensors"])
    sizes = check["coverage"]["sizes"]
    assert max(map(int, sizes["L"])) > 110
    assert max(map(int, sizes["numel"])) > 2**16


@pytest.mark.parametrize(
    ("fault", "case", "kind", "words"),
    [
        ("drops one of each launch", "dim.L=49,dim.numel=1,seed=1", "values", "params.47"),
        ("one chunk", "dim.L=1,dim.numel=32769", "values", "params.0"),
        ("writes past the end", "dim.L=1,dim.numel=3", "memory", "past the end of params.0"),
        ("moment in bf16", "dim.L=2,dim.numel=9", "values", "v.to(tl.bfloat16)"),
    ],
)
def test_its_faults_fail(fault, case, kind, words):
    problem = replayed(adamw_check(fault), f"v1,bfloat16,{case}").problems[0]
    assert problem.kind == kind
    assert words in problem.message


def test_a_wrong_gradient_shrinks_to_the_element_and_replays():
    def kernel(xs):
        return [2 * x + (i == 2) * (x - x.detach()) for i, x in enumerate(xs)]

    check = kv.check(kernel, lambda xs: [2 * x for x in xs], {"xs": kv.TensorList("L", empty=False)})
    (finding,) = run(check)["failure"]["findings"]
    assert (finding["tensor"], decode(finding["case"]).sizes) == ("grad.xs", {"L": 3, "numel": 1})
    assert "grad.xs.2" in replayed(check, finding["case"]).problems[0].message


def test_writes_to_a_list_are_one_finding():
    def kernel(xs):
        return [x.mul_(2).clone() for x in xs]

    check = kv.check(kernel, lambda xs: [2 * x for x in xs], {"xs": kv.TensorList("L")}, grad=False)
    assert [(x.kind, x.tensor) for x in replayed(check, "v1,bfloat16,dim.L=9,dim.numel=5").problems] == [
        ("overwritten", "xs")
    ]


def test_examples_say_that_a_whole_list_is_written():
    def double(xs, factor):
        torch._foreach_mul_(xs, factor)

    check = kv.check(double, double, {"xs": kv.TensorList("L")}, like=([torch.ones(2), torch.ones(3)], 2.0))
    assert definition_of(check).description.settings.inplace == ("xs",)


@pytest.mark.parametrize(
    ("spec", "settings", "words"),
    [
        (kv.TensorList("M N"), {}, "length first"),
        (kv.TensorList("L", "N", same="D"), {}, "no dim of the shape"),
        (kv.TensorList("L", sign=2), {}, "in kv.TensorList"),
        (kv.TensorList("L", "N"), {"independent": "N"}, "cannot be cut"),
    ],
)
def test_wrong_descriptions(spec, settings, words):
    with pytest.raises(DescriptionError, match=words):
        kv.check(lambda xs: xs, lambda xs: xs, {"xs": spec}, **settings)
