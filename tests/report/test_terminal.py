import math
import re
from dataclasses import replace

import pytest
import torch

import kverify as kv
from kverify._core.results import CheckResult, Problem, TensorResult, paragraph, replay_command
from kverify._describe.inferred import Inferred
from kverify._report.formatting import METRICS, number, used
from kverify._report.run_result import RunResult
from kverify._report.terminal import render_text


class DoubleIgnoringStrides(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        is_transposed = grad.mT.is_contiguous() and not grad.is_contiguous()
        return 2 * (grad.mT.reshape(grad.shape) if is_transposed else grad)


def test_a_failure_has_the_case_the_error_the_remedy_and_the_command(swept):
    check = swept(DoubleIgnoringStrides.apply, grad=True)

    lines = [line for line in check["failure"]["message"].splitlines() if not line.startswith("  pattern")]
    forms = [
        r"\S+ \[bfloat16\]: grad\.x is wrong",
        r"  smallest case   x \(2, 2\); upstream gradient transposed, strides \(1, 2\)",
        r"  error           norm-relative \S+; \d of 4 elements differ",
        r"  worst element   grad\.x\[\d, \d\] = \S+, expected \S+ \+/- \S+",
        r"  cause           the formula: .*",
        r"  passes when     the upstream gradient is contiguous",
        r"  replay          kverify replay \S+ v1,bfloat16,\S+ --device cpu",
    ]
    assert [line for line, form in zip(lines, forms, strict=True) if not re.fullmatch(form, line)] == []
    assert check["failure"]["message"] in check["text"]


@pytest.mark.parametrize("width", [60, 80, 200])
def test_every_metric_is_printed_whole_at_any_width(width):
    names = [name for name, kind in TensorResult.__annotations__.items() if kind is float]
    names += [name for name, kind in TensorResult.__base__.__annotations__.items() if kind is float]
    names.remove("detectable")  # a note gives it
    metrics = {name: 101.0 + index for index, name in enumerate(names)} | {"tolerance_used": 0.37}
    metrics["loose_share"] = 0.12
    tensor = TensorResult(name="grad.x", cases=3, precision="fused", bound="eager", test="bias", **metrics)

    run = RunResult([CheckResult("a.py::k", "float16", "passed", 3, [tensor])])

    text = render_text(run, verbose=True, width=width)

    rows = [line for line in text.splitlines() if "grad.x" in line]
    shown = [cell.removeprefix("+") for row in rows for cell in row.split()[2:]]
    wanted = [f"{value:.0f}" for name, value in metrics.items() if value > 1]
    assert sorted(shown) == sorted([*wanted, "3", "37%", "12%", "bias", "fused"])
    assert max(map(len, rows)) <= width


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"dims": {"N": [4, 8]}}, "N is 4 or 8"),
        ({"dims": {"N": kv.Dim(multiple_of=8)}}, "N is a multiple of 8"),
        ({"dtypes": "bf16"}, "dtypes: only bfloat16"),
        ({"layouts": "contiguous"}, "layouts: only contiguous"),
        ({"values": "normal"}, "values: only normal"),
        ({"tf32": True}, "tf32 matmuls allowed"),
        ({"inner_dtype": torch.float8_e4m3fn}, "intermediates may round to float8_e4m3fn"),
        ({"atol": 0.01}, "tolerance set by hand: atol=0.01, rtol=0"),
        ({"inplace": "x"}, "may overwrite: x"),
        ({"grad": False}, "gradients: not checked"),
    ],
)
def test_whatever_restricts_or_loosens_shows(swept, settings, said):
    check = swept(lambda x: 2 * x, shape="N", **settings)

    assert said in check["declared"]
    assert f"declared  {said}" in check["text"]


@pytest.mark.parametrize(("verbose", "times"), [(False, 8), (True, 9)])
def test_users_text_is_neither_markup_nor_a_command_to_the_terminal(verbose, times):
    nasty = "[bold]x[/red] :smile: \x1b[2J\r\u202e"
    tensor = TensorResult(name=nasty, precision=nasty)
    result = CheckResult(nasty, nasty, nasty, 1, [tensor], [Problem("values", None, nasty)], notes=[nasty])

    run = RunResult([replace(result, not_compared={nasty: 1}, device=nasty)], profile=nasty)

    text = render_text(run, verbose=verbose)

    assert text.count(r"[bold]x[/red] :smile: \x1b[2J\r\u202e") >= times
    assert text.replace("\n", "").isprintable()


def test_of_many_tensors_the_worst_are_printed_and_the_rest_counted():
    tensors = [TensorResult(name=f"grad.layers.{i}.w", tolerance_used=i % 50 / 100) for i in range(100)]
    tensors[3] = replace(tensors[3], tolerance_used=float("nan"))
    results = [CheckResult("a.py::k", "float16", "failed", 3, tensors)]

    brief, whole = str(kv.Report(RunResult(results))), render_text(RunResult(results), verbose=True)

    assert [len(set(re.findall(r"grad\.layers\.\d+", text))) for text in (brief, whole)] == [16, 100]
    assert all(f"grad.layers.{i}.w" in brief for i in (3, 49, 99))
    assert "these 16 of 100 tensors" in brief


def test_a_line_is_unreached_only_if_no_dtype_reached_it():
    results = [
        CheckResult("a.py::k", "float16", "passed", unreached_lines=["k.py:1: fp32 only", "k.py:2: never"]),
        CheckResult("a.py::k", "float32", "passed", unreached_lines=["k.py:2: never"]),
    ]

    assert re.findall("unreached (.*)", render_text(RunResult(results), verbose=True)) == ["k.py:2: never"]


def checked(name, dtype, status="passed", share=0.5, **fields):
    tensors = [
        TensorResult(name="out", norm_rel=2e-3, max_ulp=0.5, tolerance_used=share),
        TensorResult(name="grad.x", norm_rel=1e-3, max_ulp=12, tolerance_used=0.25),
    ]
    return CheckResult(name, dtype, status, 9, tensors, **fields)


def test_the_matrix_has_a_row_for_each_check_with_its_worst_metrics():
    results = [
        *(checked("a.py::right", dtype) for dtype in ("float16", "float32")),
        checked("a.py::twin", "float16"),
        checked("a.py::twin", "float32", "failed", share=3),
        checked("b.py::twin", "float16", "failed"),
        checked("b.py::twin", "float32", "xfailed", share=3),
        checked("c.py::single", "float32"),
    ]

    text = render_text(RunResult(results))

    assert [" ".join(line.split()) for line in text.split("\n\n")[0].splitlines()[2:]] == [
        "passed right 2.0e-3 12 50% 2.0e-3 12 50%",
        "failed a.py::twin 2.0e-3 12 50% 2.0e-3 12 300%",
        "failed b.py::twin failed xfailed",
        "passed single not run 2.0e-3 12 50%",
    ]
    assert "grad.x" not in text


def test_a_long_name_does_not_push_the_matrix_past_the_width():
    names = ["a.py::short", "a.py::" + "long" * 10]
    results = [checked(name, dtype) for name in names for dtype in ("float16", "bfloat16", "float32")]

    lines = render_text(RunResult(results), width=80).split("\n\n")[0].splitlines()

    assert lines[2].split() == ["passed", "long" * 10]
    assert len(lines[1]) == len(lines[3]) == len(lines[4]) <= 80


def test_what_qualifies_a_pass_is_printed_under_the_matrix_in_a_few_lines():
    loose = "tolerance set by hand: atol=1, rtol=0"
    results = [
        checked(f"a.py::k{i}", "float16", declared=[loose, "N is 4"], notes=[f"remark {i}"])
        for i in range(30)
    ]
    results[-1] = replace(results[-1], status="failed")

    text = render_text(RunResult(results))

    assert (text.count(loose), text.count("N is 4"), text.count("remark")) == (1, 0, 4)
    assert "k29: remark 29" in text


def test_what_was_inferred_is_printed_for_every_check():
    notes = Inferred("args={'x': 'A'}", ("whether A is free",)).notes
    lines = [[f"{x} {i}" for x in notes] for i in range(9)]
    results = [checked(f"a.py::k{i}", "float16", notes=x, inferred=x) for i, x in enumerate(lines)]

    assert [render_text(RunResult(results)).count(note) for note in notes] == [9, 9]


@pytest.mark.parametrize("grad", [False, "x", kv.Without("w")])
def test_gradients_that_are_left_out_show_under_the_matrix_of_an_older_report_too(grad):
    check = kv.check(torch.mul, lambda x, w: x * w, {"x": "2", "w": "2"}, grad=grad, values="normal")
    (stored,) = check.run(profile="quick", dtype="fp32").to_dict()["checks"]
    older = {key: value for key, value in stored.items() if key != "gradients_left_out"}

    (line,) = stored["gradients_left_out"]
    assert all(line in render_text(RunResult([CheckResult.from_json(x)])) for x in (stored, older))


def failing(dtype, words="dim.N=3,seed=1", device=None, **fields):
    case = f"v1,{dtype},{words}"
    message = paragraph(f"k [{dtype}]: a fault", [("replay", replay_command("a.py::k", case, device))])
    problem = replace(Problem("values", "out", message, case, cause="formula"), **fields)
    return CheckResult("a.py::k", dtype, "failed", problems=[problem], device="cpu")


@pytest.mark.parametrize("verbose", [False, True])
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("other", "paragraphs"),
    [
        ({"words": "dim.N=3,seed=7"}, 1),
        ({"words": "dim.N=3"}, 1),
        ({"words": "dim.N=4,seed=1"}, 2),
        ({"words": "dim.N=3,dim.seed=1"}, 2),
        ({"kind": "memory"}, 2),
        ({"tensor": "grad.x"}, 2),
        ({"cause": "rounding"}, 2),
    ],
)
def test_equal_failures_print_once_and_each_can_be_replayed(other, paragraphs, device, verbose):
    results = [failing("float16", device=device), failing("bfloat16", device=device, **other)]
    results.append(failing("float32", device=device))

    text = render_text(RunResult(results), verbose=verbose)

    assert text.count("a fault") == paragraphs
    assert sorted(re.findall("kverify replay .*", text)) == sorted(
        replay_command("a.py::k", result.problems[0].case, device) for result in results
    )


def test_failures_without_a_case_are_equal_only_if_their_texts_are():
    def error(dtype, text):
        return CheckResult(
            "a.py::k", dtype, "error", problems=[Problem("error", None, f"k [{dtype}]: {text}")]
        )

    text = render_text(
        RunResult([error("float16", "one"), error("bfloat16", "two"), error("float32", "one")])
    )

    assert re.findall(r"\]: (\w+)(?:\n  same in +(\w+))?", text) == [("one", "fp32"), ("two", "")]


@pytest.mark.parametrize(
    ("norm_rel", "cells"), [(math.nan, ["NaN", "NaN", "NaN", "n/a"]), (0.5, ["0.50", "inf", "n/a", "n/a"])]
)
def test_nan_is_told_from_a_metric_that_was_not_measured(norm_rel, cells):
    tensor = TensorResult(name="out", norm_rel=norm_rel)
    headings = [("worst", "norm-rel"), ("", "used"), ("max", "abs"), ("formula", "error")]

    assert [METRICS[heading](tensor) for heading in headings] == cells


def test_numbers_are_short_and_a_failure_never_reads_as_100_percent():
    assert [number(x) for x in (0, 0.00123, 0.5, 42.4, 123456)] == ["0", "1.2e-3", "0.50", "42", "1.2e5"]
    assert [used(x) for x in (0.5, 1, 1.001, 61)] == ["50%", "100%", "101%", "61x"]
