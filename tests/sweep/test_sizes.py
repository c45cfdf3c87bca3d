"""Fixed dims leave room for the others, and the kernel's own tiles say how far those must grow."""

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

import kverify as kv
from kverify._inputs.case import decode
from kverify._sweep import growth
from kverify._torch.budget import Budget


def failing_sizes(result):
    assert result["status"] == "failed"
    return decode(result["findings"][0]["case"]).sizes


@pytest.mark.parametrize("widths", [70_000, [8, 70_000], kv.Dim(at_least=70_000)])
def test_a_wide_row_leaves_room_for_a_second(swept, widths):
    def first_row_only(x):
        return (x[:1] if x.shape[1] > 8 else x).amax(1).expand(len(x)).clone()

    result = swept(first_row_only, lambda x: x.amax(1), {"x": "B V"}, dims={"V": widths})

    assert failing_sizes(result)["B"] == 2


def test_a_large_weight_leaves_room_for_a_second_row(swept):
    class Table(nn.Module):
        def __init__(self, rows=None):
            super().__init__()
            self.rows, self.weight = rows, nn.Parameter(torch.randn(300_000))

        def forward(self, x):
            return (x[: self.rows] * (2 * self.weight).max()).expand(len(x)).clone()

    assert failing_sizes(swept(Table(1), Table(), {"x": "B"})) == {"B": 2}


def test_a_tile_that_cannot_be_seen_is_passed_too(swept):
    def first_chunk_only(x):
        return torch.cat([x[:64].amax(1), x[64:].amin(1)])

    result = swept(first_chunk_only, lambda x: x.amax(1), {"x": "B 5000"})

    assert failing_sizes(result) == {"B": 65}


@triton.jit
def _column_max(x_ptr, out_ptr, M, N, ROWS: tl.constexpr, FAULT: tl.constexpr):
    j = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    top = tl.full([1024], -float("inf"), tl.float32)
    for start in range(0, M, ROWS):
        i = start + tl.arange(0, ROWS)[:, None]
        inside = i < M
        if FAULT == "partial":
            inside = (i < M) & ((start + ROWS <= M) | (start == 0))
        x = tl.max(tl.load(x_ptr + i * N + j, inside & (j < N), -float("inf")), 0)
        if FAULT == "middle":
            x = tl.where((start == 0) | (start + ROWS >= M), x, top)
        top = x if FAULT == "second" else tl.maximum(top, x)
    tl.store(out_ptr + j, top, j < N)


def column_max(fault="", rows=16):
    def run(x):
        out = x.new_empty(x.shape[1])
        _column_max[(triton.cdiv(len(out), 1024),)](x.contiguous(), out, *x.shape, rows, fault)
        return out

    return run


@pytest.mark.parametrize(("fault", "rows"), [("second", 17), ("partial", 17), ("middle", 33)])
def test_a_loop_gets_several_trips_and_a_partial_one(swept, fault, rows):
    result = swept(column_max(fault), lambda x: x.amax(0), {"x": "M 4100"})

    assert failing_sizes(result) == {"M": rows}


def test_the_report_gives_the_largest_case(swept):
    result = swept(column_max(), lambda x: x.amax(0), {"x": "M 4100"})

    assert (result["status"], result["single_trip_loops"], result["single_program_axes"]) == (
        "passed",
        [],
        [],
    )
    assert result["largest_case"]["M"] == max(map(int, result["coverage"]["sizes"]["M"])) > 32


def test_what_the_description_keeps_from_going_round_is_named():
    check = kv.check(
        column_max(), lambda x: x.amax(0), {"x": "M 9"}, dims={"M": kv.Dim(at_most=16)}, grad=False
    )

    report = check.run(profile="quick", dtype="fp32", seed=0)

    (result,) = report.to_dict()["checks"]
    assert result["status"] == "passed"
    assert [line.split(": ", 1)[1] for line in result["single_trip_loops"]] == [
        "for start in range(0, M, ROWS):"
    ]
    assert result["single_program_axes"] == ["_column_max, axis 0"]
    assert result["single_trip_loops"][0] in str(report)


@pytest.mark.parametrize(("rows", "status"), [(8, "passed"), (32, "failed")])
def test_a_dim_that_the_cap_keeps_within_one_tile_makes_a_check_too_weak(swept, monkeypatch, rows, status):
    monkeypatch.setattr(growth, "CAP", Budget(2**14, times=16))

    result = swept(column_max(rows=rows), lambda x: x.amax(0), {"x": "M 4100"})

    assert (result["status"], [each["kind"] for each in result["findings"]]) == (
        status,
        ["weak"] * (rows == 32),
    )


@triton.jit
def _total(x_ptr, out_ptr, N: tl.constexpr, FAULT: tl.constexpr):
    top = -float("inf")
    for block in range(tl.cdiv(N, 8192)):
        i = block * 8192 + tl.arange(0, 8192)
        x = tl.max(tl.load(x_ptr + i, i < N, -float("inf")))
        top = tl.minimum(top, x) if FAULT and block > 0 else tl.maximum(top, x)
    tl.store(out_ptr, top)


def test_a_loop_that_the_compiler_dissolves_is_grown_too(swept):
    def kernel(x):
        out = x.new_empty(())
        _total[(1,)](x.contiguous(), out, len(x), True)
        return out

    result = swept(kernel, lambda x: x.max(), {"x": "N"}, dims={"N": kv.Dim(multiple_of=1000)})

    assert failing_sizes(result)["N"] > 8192


@triton.jit
def _first_of_rows(x_ptr, out_ptr, M, N, FAULT: tl.constexpr):
    for row in range(tl.program_id(0), M, tl.num_programs(0)):
        tl.store(out_ptr + row, tl.load(x_ptr + (tl.program_id(0) if FAULT else row) * N))


def test_two_dims_grow_at_once_where_neither_is_enough(swept):
    def kernel(x):
        (M, N), out = x.shape, x.new_empty(len(x))
        _first_of_rows[(min(M, 200) if N > 600 else M,)](x.contiguous(), out, M, N, True)
        return out

    result = swept(kernel, lambda x: x[:, 0], {"x": "M N"}, "default", layouts="contiguous", values="normal")

    sizes = failing_sizes(result)
    assert (sizes["M"] > 200, sizes["N"] > 600) == (True, True)


@pytest.mark.parametrize("condition", [lambda x, flag: flag == 2, lambda x, flag: bool(x.isinf().any())])
def test_each_option_and_pattern_meets_a_second_trip(swept, condition):
    def kernel(x, flag):
        return column_max("second" if condition(x, flag) else "", rows=32)(x)

    args = {"x": "M 4100", "flag": [0, 1, 2]}
    settings = {"layouts": "contiguous", "values": ["normal", "neg_inf"]}

    assert failing_sizes(swept(kernel, lambda x, flag: x.amax(0), args, "default", **settings)) == {"M": 33}


@triton.jit
def _copy_row(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 2**15)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < N), i < N)


def test_a_size_that_does_not_compile_ends_the_search_and_is_no_failure(swept):
    def kernel(x):
        out = x.new_empty(len(x))
        _copy_row[(1,)](x.contiguous(), out, len(x), max(triton.next_power_of_2(len(x)), 2**13))
        return out

    result = swept(kernel, lambda x: x.clone(), {"x": "N"})

    assert (result["status"], result["single_program_axes"]) == ("passed", ["_copy_row, axis 0"])


def test_a_wrapper_that_launches_once_for_each_chunk_gets_a_second(swept):
    def kernel(x):
        x, out = x.contiguous(), x.new_empty(len(x))
        for start in range(0, len(x), 128):
            rows = len(x[start : start + 128])
            _first_of_rows[(rows,)](x, out[start:], rows, x.shape[1], False)
        return out

    assert failing_sizes(swept(kernel, lambda x: x[:, 0], {"x": "M 5000"}))["M"] > 128


@triton.jit
def _outer(a_ptr, b_ptr, out_ptr, M, N, FAULT: tl.constexpr):
    rows, per_group = tl.cdiv(M, 128), 8 * tl.cdiv(N, 128)
    first, within = tl.program_id(0) // per_group * 8, tl.program_id(0) % per_group
    size = min(rows if FAULT else rows - first, 8)
    i = (first + within % size) * 128 + tl.arange(0, 128)[:, None]
    j = within // size * 128 + tl.arange(0, 128)
    tl.store(out_ptr + i * N + j, tl.load(a_ptr + i, i < M) * tl.load(b_ptr + j, j < N), (i < M) & (j < N))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [(False, "passed"), (True, "failed")])
def test_two_dims_that_share_a_grid_axis_both_get_several_tiles(swept, fault, status):
    def kernel(a, b):
        out = a.new_empty(len(a), len(b))
        _outer[(triton.cdiv(len(a), 128) * triton.cdiv(len(b), 128),)](a, b, out, *out.shape, fault)
        return out

    settings = {"layouts": "contiguous", "values": "normal", "dims": {"N": kv.Dim(at_most=200)}}

    assert (
        swept(kernel, lambda a, b: a.outer(b), {"a": "M", "b": "N"}, "default", **settings)["status"]
        == status
    )


@pytest.mark.slow
def test_so_do_they_where_one_counts_whole_tiles(swept):
    def kernel(a, b):
        out = a.new_empty(len(a), len(b))
        grid = (triton.cdiv(len(a), 128) * len(b) // 128,)
        _outer[grid](a[:, 0].clone(), b[:, 0].clone(), out, *out.shape, False)
        return out + a[:, 1:] @ b[:, 1:].T

    args = {"a": "M 128*G", "b": "128*H 128*G"}
    result = swept(kernel, lambda a, b: a @ b.T, args, "default", layouts="contiguous", values="normal")

    assert result["status"] == "passed"
    assert max(map(int, result["coverage"]["sizes"]["M"])) > 8 * 128


@triton.jit
def _block_max(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + tl.program_id(0), tl.max(tl.load(x_ptr + i, i < N, -float("inf"))))


def test_the_loop_of_a_second_stage_gets_a_second_trip(swept):
    def kernel(x):
        parts = x.new_empty(triton.cdiv(len(x), 8192), 1)
        _block_max[(len(parts),)](x.contiguous(), parts, len(x), 8192)
        return column_max("second", rows=32)(parts)[0]

    assert failing_sizes(swept(kernel, lambda x: x.max(), {"x": "N"}))["N"] > 32 * 8192


@triton.jit(do_not_specialize=["trips"])
def _copy_element(x_ptr, out_ptr, N, trips):
    i = tl.program_id(0) * N + tl.program_id(1) + tl.arange(0, 64)
    for _ in range(trips):
        tl.store(out_ptr + i, tl.load(x_ptr + i, tl.arange(0, 64) < 1), tl.arange(0, 64) < 1)


def test_the_search_runs_no_launch_that_is_nearly_all_padding(swept):
    finished = []

    def kernel(x):
        out = x.new_empty(x.shape)
        _copy_element[tuple(x.shape)](x, out, x.shape[1], 1)
        finished.append(x.numel())
        return out

    result = swept(
        kernel, lambda x: x.clone(), {"x": "M N"}, "default", layouts="contiguous", values="normal"
    )

    assert (result["status"], max(finished) * 64 <= 2**24) == ("passed", True)


def test_a_dim_that_the_wrapper_keeps_within_one_tile_makes_no_check_too_weak(swept):
    def kernel(x):
        assert x.shape[-1] <= 64
        out = x.new_empty(x.shape)
        _copy_row[(1,)](x.new_zeros(1), x.new_empty(1), 1, 64)
        return out.copy_(x)

    assert swept(kernel, lambda x: x.clone(), {"x": "A B C D"})["status"] == "passed"


def test_sizes_that_fit_no_tensor_do_not_stop_the_growth(swept):
    settings = {"layouts": "contiguous", "values": "normal"}
    args = {"x": "M N", "y": "M-N+1"}

    result = swept(lambda x, y: column_max()(x), lambda x, y: x.amax(0), args, "default", **settings)

    assert (result["status"], result["single_trip_loops"]) == ("passed", [])


@triton.jit
def _one_tile_each(x_ptr, y_ptr):
    i = tl.program_id(0) + tl.arange(0, 256)
    tl.store(y_ptr + i, 2 * tl.load(x_ptr + i, i == tl.program_id(0), 0.0), i == tl.program_id(0))


def test_a_launch_that_is_mostly_padding_covers_its_pair_at_the_smallest_sizes():
    seen = set()

    def kernel(x):
        _one_tile_each[(x.numel(),)](x.contiguous(), y := x.new_empty(x.shape))
        seen.add(tuple(x.shape))
        return y

    plain = {"grad": False, "values": "normal", "layouts": "contiguous", "compile_for": []}
    dims = {"M": kv.Dim(at_most=1024), "N": kv.Dim(at_most=129)}
    assert kv.check(kernel, lambda x: 2 * x, {"x": "M N"}, dims=dims, **plain).run(dtype="fp32", seed=0)
    assert {(257, 16), (257, 17)} <= seen
