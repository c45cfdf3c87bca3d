"""One run finds each fault, and ends with the settings under which the check passes."""

import time

import pytest
import torch
import triton
import triton.language as tl

import kverify as kv
from kverify._core.results import CheckResult, Exclusion
from kverify._report.settings_to_paste import paragraph_for, source_of


@pytest.fixture
def first_round_only():
    """Here checks go on after a failure, as they do for users."""


def run(kernel, reference, args, dtype="fp32", **settings):
    report = kv.check(kernel, reference, args, **settings).run(profile="quick", dtype=dtype, seed=0)
    return report.to_dict()["checks"][0], str(report)


def pasted(text):
    """The settings at the end of a report, as a user would take them."""
    lines = text.partition("add these settings\n")[2].partition("\n\n")[0]
    return eval(f"dict({lines})", {"kv": kv})


def titles(result):
    return [(each["kind"], each["tensor"]) for each in result["failure"]["findings"]]


def scaled(x, w, doubles=False):
    return x * w * (2 if doubles else 1)


def with_four_faults(x, w, doubles=False):
    if x.shape[-1] > 256:
        w = w.flip(0)
    dense = x.as_strided(x.shape, (x.shape[1], 1)) if x.t().is_contiguous() else x
    return dense.clamp(max=1000) * w * (3 if doubles else 1)


def test_a_stride_fault_does_not_hide_the_others_and_the_pasted_settings_pass():
    args = {"x": "M N", "w": "N", "doubles": [False, True]}
    result, text = run(with_four_faults, scaled, args, grad=False)
    assert (result["status"], result["passes_without"]) == ("failed", True)
    settings = pasted(text)
    assert settings["layouts"] == {"x": ["contiguous", "offset"]}
    assert "huge" in settings["values"]["x"].names
    assert settings["dims"] == {"N": kv.Dim(at_most=256)}
    assert settings.pop("args") == {"doubles": [False]}
    assert len(titles(result)) >= 4
    again, _ = run(with_four_faults, scaled, args | {"doubles": [False]}, grad=False, **settings)
    assert again["status"] == "passed"
    assert "values of x: all but " in " ".join(again["declared"])


def test_no_case_starts_past_the_time_limit_not_even_to_shrink_a_failure(monkeypatch):
    clock, late = time.perf_counter, set()
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * bool(late))

    def kernel(x, n=0):
        if late or (n == 0 and len(x) > 256):
            late.add(len(x))
        return 2 * x + (n == 1 or len(x) > 256)

    result, _ = run(kernel, lambda x, n=0: 2 * x, {"x": "N", "n": [0, 1]}, grad=False)
    assert len(titles(result)) == 2
    assert len(late) == 1
    assert [each["setting"] for each in result["exclusions"]] == ["args"]
    assert "stopped at its limit" in result["notes"][-1]


def test_a_later_failure_replays_under_the_check_as_written(project):
    project.write(
        "it.py",
        """
        def wrong(x, n=0):
            return 2 * x + (n in (1, 3))

        it = kv.check(wrong, lambda x, n=0: 2 * x, {"x": "4", "n": [0, 1, 2, 3]}, dtypes="fp32", grad=False)
        """,
    )
    project.run("it.py", "--report=report")
    findings = project.checks()["it"]["failure"]["findings"]
    assert sorted("option.n=1" in each["case"] for each in findings) == [False, True]
    for each in findings:
        assert project.kverify("replay", "it.py::it", each["case"]).status == 1


def test_a_kernel_without_masks_gets_whole_tiles_in_the_dims_that_need_them():
    def whole_tiles(x):
        y, (rows, columns) = torch.zeros_like(x), (size // 16 * 16 for size in x.shape[1:])
        y[:, :rows, :columns] = 2 * x[:, :rows, :columns]
        return y

    plain = {"grad": False, "values": "normal", "layouts": "contiguous"}
    _, text = run(whole_tiles, lambda x: 2 * x, {"x": "B M N"}, **plain)
    assert pasted(text) == {"dims": dict.fromkeys("MN", kv.Dim(multiple_of=16))}


@pytest.mark.parametrize("rounds", [False, True])
def test_a_count_of_groups_gets_the_least_multiple_even_beside_a_rounding_fault(rounds):
    def kernel(x):
        tiles = x.reshape(-1, 64)
        return 2 * (tiles.half().float() if rounds and len(tiles) < 16 else tiles).flatten()

    def reference(x):
        return 2 * x

    result, _ = run(kernel, reference, {"x": "32*G"}, grad=False, values="normal", layouts="contiguous")
    assert result["failure"]["findings"][0]["kind"] == "crash"
    assert result["exclusions"][0]["items"] == ["multiple_of=2"]


@pytest.mark.parametrize("shape", ["128*M 256*G", "M N D"])
def test_the_search_for_passing_sizes_runs_no_huge_case(shape):
    sizes = []

    def kernel(x, w):
        sizes.append(x.numel())
        return 3 * x

    args = {"x": shape, "w": "M N" if "N" in shape else "1"}
    run(kernel, lambda x, w: 2 * x, args, grad=False, values="normal", layouts="contiguous")
    assert max(sizes) <= 2**20


@triton.jit
def _all_write_the_last(out_ptr, N):
    tl.store(out_ptr + tl.minimum(tl.program_id(0), N - 1), 1.0)


def test_a_warning_is_noted_once_for_its_line_whichever_programs_it_names():
    def kernel(x):
        _all_write_the_last[(len(x) + 1,)](out := x.new_empty(len(x)), len(x))
        return out * x

    result, _ = run(kernel, torch.clone, {"x": "N"}, grad=False, values="normal", layouts="contiguous")
    assert sum(note.startswith("warning") for note in result["notes"]) == 1


@pytest.mark.parametrize(("size", "is_clear"), [(4, False), (64, True)])
def test_round_sizes_are_no_answer_to_a_rounding_that_barely_fails(size, is_clear):
    def kernel(x):
        offset = size * (len(x) % 16 > 0)
        return (x + offset) - offset

    plain = {"grad": False, "values": "normal", "layouts": "contiguous"}
    result, text = run(kernel, torch.clone, {"x": "N 64"}, dtype="bf16", **plain)
    assert result["failure"]["findings"][0]["cause"] == "rounding"
    assert ("multiple" in text) == is_clear


def test_a_crash_at_ragged_sizes_does_not_hide_a_fault_that_all_others_have():
    def kernel(x):
        return 3 * x.reshape(-1, 16).flatten()

    result, text = run(kernel, lambda x: 2 * x, {"x": "N"}, dims={"N": [17, 32]}, grad=False)
    assert titles(result) == [("crash", None), ("values", "out")]
    assert not result["passes_without"]
    assert "not known to make it pass" in text


def test_one_rounding_fault_is_reported_once_though_many_patterns_show_it():
    def kernel(x):
        return (x.float() - x.float().mean(-1, keepdim=True).to(x.dtype)).to(x.dtype)

    def reference(x):
        return (x.float() - x.float().mean(-1, keepdim=True)).to(x.dtype)

    result, text = run(kernel, reference, {"x": "4 256"}, dtype="bf16", grad=False)
    assert titles(result) == [("values", "out")]
    assert pasted(text) == {"values": {"x": ["normal", "neg_inf"]}}


class _WrongForW(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, only_if_frozen):
        ctx.save_for_backward(x, w)
        ctx.factor = 1 if only_if_frozen and x.requires_grad else 1.5
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w, grad * x * ctx.factor, None


@pytest.mark.parametrize(
    ("only_if_frozen", "expected", "status"),
    [
        (False, {"grad": kv.Without("w")}, "passed"),
        (
            True,
            {"known_faults": [kv.KnownFault("wrong with a frozen input", tensor="grad.w", frozen=("x",))]},
            "xfailed",
        ),
    ],
)
def test_a_wrong_gradient_is_left_out_only_where_it_is_wrong(only_if_frozen, expected, status):
    def kernel(x, w):
        return _WrongForW.apply(x, w, only_if_frozen)

    plain = {"args": {"x": "8", "w": "8"}, "values": "normal", "layouts": "contiguous"}
    assert pasted(run(kernel, lambda x, w: x * w, **plain)[1]) == expected
    again, _ = run(kernel, lambda x, w: x * w, **plain, **expected)
    assert again["status"] == status
    assert "grad.x" in [each["name"] for each in again["tensors"]]


def test_a_wrong_output_gets_no_setting_and_its_row_holds_the_smallest_case():
    result, text = run(lambda x: x + 1, lambda x: x + 2, {"x": "N"}, grad=False, values="positive")
    assert (result["exclusions"], result["passes_without"]) == ([], False)
    assert "settings" not in text
    assert 1 in [point[0] for point in result["tensors"][0]["by_size"]["N"]]


@triton.jit
def _double(x_ptr, y_ptr, n, USES_IT: tl.constexpr, FACTOR: tl.constexpr):
    i = tl.arange(0, 16)
    x = tl.load(x_ptr + i, i <= n, 0.0)
    tl.store(y_ptr + i, FACTOR * x + (0 * tl.sum(x) if USES_IT else 0), i < n)


@pytest.mark.parametrize(
    ("uses_it", "factor", "pointer", "found"),
    [
        (False, 2, "x_ptr", []),
        (False, 3, "x_ptr", [("values", "out")]),
        (True, 2, "x_ptr", [("values", "out")]),
        (False, 2, "y_ptr", [("memory", None)]),
        (False, 2, None, [("memory", None)]),
    ],
)
def test_results_are_judged_past_a_known_stray_read(uses_it, factor, pointer, found):
    def kernel(x):
        _double[(1,)](x.contiguous(), y := x.new_empty(x.shape), len(x), uses_it, factor)
        return y

    known = [kv.KnownFault("one too many", stray_read=pointer)] if pointer else []
    check = kv.check(kernel, lambda x: 2 * x, {"x": "5"}, grad=False, known_faults=known)
    (result,) = check.run(profile="quick", dtype="fp32", device="cpu").to_dict()["checks"]
    assert result["status"] == ("failed" if found else "xfailed")
    assert not found or titles(result) == found
    assert result["passes_without"] == (pointer is None)


def test_a_condition_keeps_its_sizes_and_every_class_of_them():
    seen = set()

    def kernel(q, k):
        seen.add((len(q), len(k)))
        return q + k.repeat_interleave(len(q) // len(k))

    def reference(q, k):
        return (q.view(len(k), -1) + k[:, None]).flatten()

    result, _ = run(kernel, reference, {"q": "H", "k": "G"}, condition=lambda H, G: H % G == 0)
    assert (result["status"], result["not_compared"].get("refused")) == ("passed", None)
    assert all(h % g == 0 for h, g in seen)
    assert any(h > g > 2 for h, g in seen)
    assert max(g for _, g in seen) > 1000


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"values": kv.Without("hueg")}, "hueg"),
        ({"grad": kv.Without("y")}, "'y'"),
        ({"condition": lambda K: K > 1}, "'K'"),
        ({"known_faults": [kv.KnownFault("why", frozen="y")]}, "'y'"),
    ],
)
def test_an_unknown_name_is_a_description_error(settings, named):
    with pytest.raises(kv.errors.DescriptionError, match=named):
        kv.check(torch.sin, lambda x: x.sin(), {"x": "N"}, **settings)


def test_the_settings_of_several_dtypes_leave_out_all_that_any_does():
    exclusions = [
        Exclusion("values", "x", "without", ["'huge'"]),
        Exclusion("values", "x", "without", ["'tiny'"]),
        Exclusion("layouts", "x", "only", ["'contiguous'", "'offset'"]),
        Exclusion("layouts", "x", "only", ["'contiguous'"]),
        Exclusion("dims", "N", "dim", ["at_most=1024", "multiple_of=16"]),
        Exclusion("dims", "N", "dim", ["at_most=256", "multiple_of=128"]),
    ]
    assert eval(f"dict({', '.join(source_of(exclusions))})") == {
        "values": {"x": kv.Without("huge", "tiny")},
        "layouts": {"x": ["contiguous"]},
        "dims": {"N": kv.Dim(at_most=256, multiple_of=128)},
    }
    mended = CheckResult("it", "float16", "failed", exclusions=exclusions, passes_without=True)
    assert "not known to make it pass" in paragraph_for([mended, CheckResult("it", "float32", "failed")])
