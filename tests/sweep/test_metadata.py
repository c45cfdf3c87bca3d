"""Indices, lengths and block tables, as a kernel gets them over a sweep."""

import pytest
import torch

import kverify as kv
from kverify._api import definition_of
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case
from kverify.errors import DescriptionError


def seen(args, **settings):
    """The arguments of each call in a quick sweep."""
    calls = []

    def kernel(x, **others):
        calls.append(others)
        return x * 2

    check = kv.check(
        kernel, lambda x, **others: x * 2, {"x": "4", **args}, dtypes=["fp32"], grad=False, **settings
    )
    assert (report := check.run(seed=0, profile="quick")).passed, report
    return calls


def test_distinct_slots_reach_the_last_and_have_padding():
    calls = [
        x["slots"].tolist() for x in seen({"slots": kv.Index("T", below=70, distinct=True, sentinel=-1)})
    ]
    real = [[slot for slot in slots if slot != -1] for slots in calls]
    assert all(len(set(slots)) == len(slots) and set(slots) <= set(range(70)) for slots in real)
    assert any(69 in slots and len(slots) < 20 for slots in real)
    assert real != calls


def test_sorted_experts_leave_some_empty_and_end_in_their_padding():
    spec = kv.Index("50", below="E", sorted=True, sentinel=-1)
    calls = [x["ids"].tolist() for x in seen({"ids": spec}, dims={"E": [4, 5]})]
    assert all(ids == sorted(ids, key=lambda i: (i == -1, i)) for ids in calls)
    assert any(len(set(ids) - {-1}) <= 2 for ids in calls)
    assert any(ids[-1] == -1 for ids in calls)


PAGED = {
    "table": kv.BlockTable("B M", pages="B*M+3", lengths="lengths", sentinel=-1),
    "lengths": kv.Lengths("B", at_most="16*M", page_size=16, at_least="bounds"),
    "bounds": kv.CuSeqlens("B", total="T"),
}


def test_a_block_table_fits_its_lengths_and_those_their_segments():
    calls, remainders = seen(PAGED), set()
    for call in calls:
        table, lengths = call["table"].cpu(), call["lengths"].cpu()
        used = table[torch.arange(table.shape[1]) * 16 < lengths[:, None]].tolist()
        assert (lengths >= call["bounds"].cpu().diff()).all()
        assert (len(set(used)), min(used) >= 0, max(used)) == (len(used), True, table.numel() + 2)
        remainders |= set((lengths[lengths > 16] % 16).tolist())
    assert remainders >= {15, 0, 1}
    assert any((call["table"] == -1).any() for call in calls)


def test_they_are_contiguous_unless_layouts_names_them():
    args = {"ids": kv.Index("B T", below=9)}
    assert all(call["ids"].is_contiguous() for call in seen(args))
    assert not all(
        call["ids"].is_contiguous() for call in seen(args, layouts={"ids": ["contiguous", "stepped"]})
    )


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        ({"table": kv.BlockTable("B", pages=9)}, "two dims"),
        ({"table": kv.BlockTable("C M", pages=9, lengths="lengths")}, "has C sequences"),
        ({"lengths": kv.Lengths("B", at_most=9)}, "no kv.Lengths with a page_size"),
        (
            {"lengths": kv.Lengths("B", at_most=9, page_size=4, at_least="bonds")},
            "'bonds', which is no kv.CuSeqlens",
        ),
    ],
)
def test_a_tie_that_does_not_fit_is_named(changed, said):
    with pytest.raises(kv.errors.DescriptionError, match=said):
        seen(PAGED | changed)


def test_a_sentinel_names_only_an_int_option():
    args = {"x": kv.Index("T", below=5, sentinel="ignored"), "ignored": [None, 1]}
    with pytest.raises(DescriptionError, match="no int option"):
        kv.check(lambda x, ignored: x, lambda x, ignored: x, args)


def test_a_sentinel_follows_an_examples_option():
    args = {"x": kv.Index("T", below=5, sentinel="ignored"), "ignored": [-100, 0]}
    examples = {"own": kv.Example({"T": 50}, options={"ignored": -7})}
    description = definition_of(
        kv.check(lambda x, ignored: x, lambda x, ignored: x, args, examples=examples)
    ).description
    cases = (Case(torch.float32, {"T": 50}, example="own", seed=seed) for seed in range(8))
    assert min(int(build_inputs(description, case).tensors["x"].values.min()) for case in cases) == -7
