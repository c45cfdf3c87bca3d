"""Checks that take a minute or more each, since their kernels have many autotune configs.

`kverify run examples` runs them. pytest does so only if it is given this file by name.
"""

from fla.ops.attn import parallel_attn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from liger_kernel.transformers import functional as liger

import kverify as kv

test_fused_linear_cross_entropy = kv.check(
    liger.liger_fused_linear_cross_entropy,
    kv.references.fused_linear_cross_entropy,
    inplace=["ctx.saved"],  # the backward pass scales the gradients that the forward pass saved, by design
    known_faults=[
        kv.KnownFault("with a frozen input, it silently gives no gradient", tensor=name, frozen="x")
        for name in ("grad.weight", "grad.bias")
    ],
)

# Each number of heads and each head size compiles these kernels again. Their fp32 dots use tf32.
HEADS = {"H": 2, "K": 16, "V": 32}

test_attention = kv.check(
    parallel_attn, kv.references.grouped_query_attention, dims={"H": 2, "D": 32}, tf32=True
)

test_gla = kv.check(chunk_gla, kv.references.gated_linear_attention, dims=HEADS, tf32=True)

test_gated_delta_rule = kv.check(
    chunk_gated_delta_rule, kv.references.gated_delta_rule, dims=HEADS, tf32=True
)
