"""Checks of flash-linear-attention's l2norm and fused recurrent simple GLA, unmodified."""

import torch
from fla.modules.norm.l2norm import l2norm
from fla.ops.simple_gla import fused_recurrent_simple_gla

import kverify as kv

test_l2norm = kv.check(
    l2norm,
    lambda x, eps=1e-6: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + eps),
    args={"x": "... D", "eps": [1e-6, 0.25]},
)


def simple_gla(q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False):
    """state = exp(g) * state + k^T v, and out = scale * q state, for each step in turn."""
    batch, steps, heads, key_size = q.shape
    decay = torch.exp(g if g is not None else g_gamma.expand(batch, steps, heads))
    state = q.new_zeros(batch, heads, key_size, v.shape[-1]) if initial_state is None else initial_state
    states = []
    for factor, update in zip(
        decay[..., None, None].unbind(1), (k[..., None] * v[..., None, :]).unbind(1), strict=True
    ):
        states.append(state := factor * state + update)
    out = torch.einsum("bthk,bthkv->bthv", q.float(), torch.stack(states, 1).float())
    return (out * (scale or key_size**-0.5)).to(q.dtype), state.float() if output_final_state else None


GLA_ARGS = {
    "q": "B T H K",
    "k": "B T H K",
    "v": "B T H V",
    "scale": [None, 0.3],
    "initial_state": kv.Tensor("B H K V", dtype=torch.float32, optional=True),
    "output_final_state": [False, True],
}

test_simple_gla = kv.check(
    fused_recurrent_simple_gla,
    simple_gla,
    args={**GLA_ARGS, "g": kv.Tensor("B T H", high=0)},
)

test_simple_gla_with_a_fixed_decay = kv.check(
    fused_recurrent_simple_gla,
    simple_gla,
    args={**GLA_ARGS, "g_gamma": kv.Tensor("H", high=0, dtype=torch.float32)},
    known_faults=[kv.KnownFault("its backward returns None for g_gamma, silently", tensor="grad.g_gamma")],
)
