"""Checks of liger-kernel's ops, unmodified. `pytest examples` and `kverify run examples` both run them.

Each declaration below answers a finding of the plain check. test_liger_faults.py shows those findings.
"""

import torch
import torch.nn.functional as F
from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction
from liger_kernel.transformers import functional as liger

import kverify as kv

test_rms_norm = kv.check(
    liger.liger_rms_norm,
    kv.references.rms_norm,
    known_faults=[kv.KnownFault("in_place=True, the default, writes dx over it", tensor="grad.out")],
)

test_layer_norm = kv.check(liger.liger_layer_norm, kv.references.layer_norm)

# Its backward writes the gradients over the inputs, by design.
test_swiglu = kv.check(liger.liger_swiglu, kv.references.swiglu, inplace=["gate", "up"])

test_softmax = kv.check(liger.liger_softmax, lambda x: x.softmax(-1), args={"x": "... D"})

test_cross_entropy = kv.check(
    liger.liger_cross_entropy,
    kv.references.cross_entropy,
    inplace=["logits"],  # the forward pass leaves the gradient there, by design
    known_faults=[
        kv.KnownFault(
            "it copies strided logits, finds that the copy needs no gradient, and returns the logits as one",
            tensor="grad.logits",
            when=lambda logits: logits.stride(-1) != 1,
        )
    ],
)

test_embedding = kv.check(
    lambda indices, weight: LigerEmbeddingFunction.apply(weight, indices),
    kv.references.embedding,
    known_faults=[
        kv.KnownFault(
            "its atomics sum the gradient in 16 bits",
            tensor="grad.weight",
            when=lambda dtype: dtype != torch.float32,
        )
    ],
)

test_geglu = kv.check(
    liger.liger_geglu,
    lambda a, b: F.gelu(a, approximate="tanh") * b,
    args={"a": "... D", "b": "... D"},
    inplace=["a", "b"],
)


def rope(q, k, cos, sin):
    def rotate(x):
        first, second = x.chunk(2, dim=-1)
        return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]

    return rotate(q), rotate(k)


def rope_table(T, D):
    """Both halves of a row hold the same angles."""
    return (torch.rand(1, T, D // 2) * 2 - 1).repeat(1, 1, 2)


# It rotates in place whatever is already laid out as [B, T, H, D], by design.
test_rope = kv.check(
    liger.liger_rope,
    rope,
    args={
        "q": "B Hq T D",
        "k": "B Hk T D",
        "cos": kv.Tensor("1 T D", build=rope_table, grad=False),
        "sin": kv.Tensor("1 T D", build=rope_table, grad=False),
    },
    # One program holds all heads of a token.
    dims={"D": kv.Dim(multiple_of=2, at_most=256), "Hq": kv.Dim(at_most=64), "Hk": kv.Dim(at_most=64)},
    inplace=["q", "k", "grad.out"],
)
