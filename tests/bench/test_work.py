"""The work that ops state."""

import pytest
import torch

import kverify as kv
from kverify._describe.calls import call_by_name
from kverify._describe.description import describe_reference
from kverify._describe.inheritance import op_settings
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case
from kverify._torch.trees import named_outputs
from kverify.errors import DescriptionError

ops = kv.references


def stated(op, kind, sizes, leading=(), **options):
    """The count, and the tensors that it is for."""
    description = describe_reference(op, op_settings(op))
    inputs = build_inputs(description, Case(torch.float32, sizes, leading, options=options, seed=1))
    tensors = {name: placed.values for name, placed in inputs.tensors.items()}
    scope = inputs.scope(description.pair.defaults, tensors)
    return call_by_name(getattr(description.settings.work, kind), scope), tensors


@pytest.mark.parametrize(
    ("op", "sizes", "leading"),
    [
        (ops.rms_norm, {"D": 64}, (30,)),
        (ops.swiglu, {"D": 64}, (30,)),
        (ops.rope, {"B": 2, "H": 3, "T": 5, "D": 8}, ()),
        (ops.lightning_decode, {"B": 2, "H": 3, "D": 16, "E": 8}, ()),
        (ops.quantise_fp8_per_group, {"M": 3, "G": 2}, ()),
        (ops.mhc_coeffs, {"n": 2, "C": 1024}, (30,)),
        (ops.mhc_pre, {"n": 4, "C": 64}, (30,)),
        (ops.mhc_post_res, {"n": 4, "C": 64}, (30,)),
        (ops.attn_res_phase1, {"N": 3, "S": 2, "B": 5, "T": 20, "D": 64}, ()),
        (ops.attn_res_phase2, {"B": 5, "T": 20, "D": 64}, ()),
    ],
)
def test_the_bytes_are_those_of_the_arguments_and_the_results(op, sizes, leading):
    count, tensors = stated(op, "bytes", sizes, leading)
    moved = [*tensors.values(), *named_outputs(op(**tensors)).values()]

    assert count == pytest.approx(sum(x.nbytes for x in moved), rel=0.01)


@pytest.mark.parametrize(("causal", "pairs"), [(0, 15), (1, 12)])
def test_the_flops_of_attention(causal, pairs):
    sizes = {"B": 2, "H": 1, "Mq": 5, "Mkv": 3, "K": 4, "Kv": 6}

    assert stated(ops.fmha, "flops", sizes, causal=causal)[0] == 2 * pairs * (8 + 12)
    assert stated(ops.fmha_backward, "flops", sizes, causal=causal)[0] == 2 * pairs * (3 * 8 + 2 * 12)


@pytest.mark.parametrize(
    ("op", "more"), [(ops.causal_attention, {}), (ops.block_sparse_attention, {"kept": 2})]
)
def test_the_flops_count_the_pairs_that_attend(op, more):
    count, tensors = stated(op, "flops", {"B": 3, "H": 1, "N": 200, "D": 200, **more})
    weights = op(**tensors | {"q": 0 * tensors["q"], "v": torch.eye(200).expand(3, 1, -1, -1)})

    assert count == 4 * 200 * int((weights > 0).sum()) > 0


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda D: D, "expected a kv.Work"),
        (kv.Work(flops=100), "expected a function"),
        (kv.Work(bytes=lambda N: N), "the count of bytes in `work` asks for an unknown dim or argument 'N'"),
    ],
)
def test_a_wrong_statement_fails_where_it_is_written(work, message):
    with pytest.raises(DescriptionError, match=message):
        kv.op({"x": "D"}, work=work)(lambda x: x)
