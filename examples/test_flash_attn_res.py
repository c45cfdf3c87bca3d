"""Checks of flash-attn-res's two phases, unmodified. The first always returns bf16."""

import pytest
import torch
import triton

import kverify as kv

if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9):
    pytest.skip(
        "flash-attn-res 0.1.12 does not import on Triton 3.9: an autotune key is no argument",
        allow_module_level=True,
    )

from flash_attn_res import phase_1_batched_attention_triton_op as their_phase1
from flash_attn_res import phase_2_online_softmax_merge_triton_op as their_phase2

phase1, phase2 = kv.references.attn_res_phase1, kv.references.attn_res_phase2

WIDTHS = {"D": kv.Dim(power_of_two=True, at_most=4096)}
PHASE1 = {
    "dims": {**WIDTHS, "N": kv.Dim(at_most=16), "S": kv.Dim(at_most=8)},
    "outputs": {"out.0": torch.bfloat16},
}

test_phase1 = kv.check(their_phase1, phase1, layouts="contiguous", **PHASE1)
test_phase2 = kv.check(
    their_phase2,
    phase2,
    dims=WIDTHS,
    layouts="contiguous",
    known_faults=[
        kv.KnownFault(
            "it rounds to bf16 whatever its result's dtype",
            tensor="out",
            when=lambda dtype: dtype != torch.bfloat16,
        )
    ],
)

# Neither phase reads its inputs' strides, or refuses a strided input.
test_phase1_with_strides = kv.check(
    their_phase1,
    phase1,
    **PHASE1,
    dtypes=[torch.bfloat16],
    layouts={"values": ["contiguous", "transposed"], "queries": "contiguous"},
    grad=False,
    known_faults=[
        kv.KnownFault("strides are ignored", tensor="out", when=lambda values: not values.is_contiguous())
    ],
)

test_phase2_with_strides = kv.check(
    their_phase2,
    phase2,
    dims=WIDTHS,
    dtypes=[torch.bfloat16],
    layouts={"partial": ["contiguous", "transposed"], **dict.fromkeys(["query", "out", "lse"], "contiguous")},
    grad=False,
    known_faults=[
        kv.KnownFault("strides are ignored", tensor="out", when=lambda partial: not partial.is_contiguous())
    ],
)
