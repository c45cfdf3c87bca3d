"""Checks of flash-linear-attention's norms, attention and linear attention, unmodified."""

import pytest
import torch
import torch.nn.functional as F
from fla.modules.norm.l2norm import l2norm
from fla.ops.attn import parallel_attn
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.simple_gla import fused_recurrent_simple_gla

import kverify as kv

test_l2norm = kv.check(
    l2norm,
    lambda x, eps=1e-6: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps),
    args={"x": "... D", "eps": [1e-6, 0.25]},
)

test_simple_gla = kv.check(
    fused_recurrent_simple_gla,
    kv.references.gated_linear_attention,
    args={"g": kv.Tensor("B T H", high=0)},
)


def with_a_fixed_decay(q, k, v, g_gamma, scale=None):
    return kv.references.gated_linear_attention(q, k, v, g_gamma.expand(q.shape[:3]), scale)


test_simple_gla_with_a_fixed_decay = kv.check(
    lambda q, k, v, g_gamma, scale: fused_recurrent_simple_gla(q, k, v, g_gamma=g_gamma, scale=scale),
    with_a_fixed_decay,
    args={
        "q": "B T H K",
        "k": "B T H K",
        "v": "B T H V",
        "g_gamma": kv.Tensor("H", high=0, dtype=torch.float32),
        "scale": [None, 0.3],
    },
    known_faults=[kv.KnownFault("its backward returns None for g_gamma, silently", tensor="grad.g_gamma")],
)


@pytest.mark.parametrize("op", ["attention", "gla", "delta rule"])
def test_one_call_over_two_chunks(op):
    """long_sweeps.py has the whole checks of these three."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 75, 2, 16, dtype=torch.bfloat16)
    g, beta = -0.05 * torch.rand(k.shape), torch.rand(k.shape[:3], dtype=torch.bfloat16)
    kernel, reference, inputs = {
        "attention": (parallel_attn, kv.references.grouped_query_attention, (q, k[:, :, :1], v[:, :, :1])),
        "gla": (chunk_gla, kv.references.gated_linear_attention, (q, k, v, g)),
        "delta rule": (
            chunk_gated_delta_rule,
            kv.references.gated_delta_rule,
            (q, F.normalize(k, dim=-1), v, g[..., 0], beta),
        ),
    }[op]
    kv.assert_matches(kernel, reference, tuple(x.contiguous().requires_grad_() for x in inputs))
