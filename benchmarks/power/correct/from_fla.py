"""Kernels of flash-linear-attention, unmodified."""

import torch
import torch.nn.functional as F
from fla.modules import activations
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.norm import layernorm, layernorm_gated
from fla.modules.token_shift import token_shift as their_token_shift
from fla.ops import utils
from fla.ops.attn import parallel_attn
from fla.ops.hgrn import fused_recurrent_hgrn
from torch import Tensor

import kverify as kv

EPS = [1e-5, 0.25]

log_sigmoid = kv.check(
    activations.logsigmoid,
    lambda x, temperature=1.0: F.logsigmoid(x) / temperature,
    args={"x": "... D", "temperature": [1.0, 16.0]},
)

sigmoid_glu = kv.check(
    activations.sigmoidglu, lambda x, y: x.sigmoid() * y, args={"x": "... D", "y": "... D"}
)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight + bias


layer_norm = kv.check(
    layernorm.layer_norm, _layer_norm, args={"x": "... D", "weight": "D", "bias": "D", "eps": EPS}
)


def _gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float = 1e-5) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight * F.silu(gate)


gated_rms_norm = kv.check(
    lambda x, gate, weight, eps: layernorm_gated.rmsnorm_fn(x, weight, None, gate, eps),
    _gated_rms_norm,
    args={"x": "... D", "gate": "... D", "weight": "D", "eps": EPS},
)

cross_entropy = kv.check(
    lambda logits, target, label_smoothing: cross_entropy_loss(logits, target, label_smoothing)[0],
    lambda logits, target, label_smoothing=0.0: F.cross_entropy(
        logits, target, reduction="none", label_smoothing=label_smoothing
    ),
    args={"logits": "B V", "target": kv.Index("B", below="V", sentinel=-100), "label_smoothing": [0.0, 0.1]},
    outputs={"out": torch.float32},
)

logsumexp = kv.check(
    utils.logsumexp_fwd,
    lambda x: x.logsumexp(-1),
    args={"x": "B D"},  # it raises a TypeError for a single vector
    outputs={"out": torch.float32},
    grad=False,
)

matmul = kv.check(utils.matmul, lambda a, b: a @ b, args={"a": "M K", "b": "K N"}, grad=False)


def _cumsum(x: Tensor, reverse: bool = False) -> Tensor:
    return x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1)


cumsum = kv.check(
    utils.chunk_global_cumsum,
    _cumsum,
    args={"x": "B T H", "reverse": [False, True]},
    outputs={"out": torch.float32},
    grad=False,
)


def _mean_pooling(x: Tensor, chunk_size: int) -> Tensor:
    return torch.stack([chunk.mean(1) for chunk in x.split(chunk_size, 1)], 1)


mean_pooling = kv.check(utils.mean_pooling, _mean_pooling, args={"x": "B T 2 D", "chunk_size": [64]})


def _token_shift(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    is_first = torch.isin(torch.arange(x.shape[1], device=x.device), cu_seqlens)
    return x.roll(1, 1).masked_fill(is_first[:, None], 0) - x


token_shift = kv.check(
    their_token_shift, _token_shift, args={"x": "1 T D", "cu_seqlens": kv.CuSeqlens("B", total="T")}
)


def _gated_scan(x: Tensor, g: Tensor) -> Tensor:
    states = [torch.zeros_like(x[:, 0])]
    for update, decay in zip(x.unbind(1), g.exp().unbind(1), strict=True):
        states.append(decay * states[-1] + update)
    return torch.stack(states[1:], 1)


gated_scan = kv.check(
    lambda x, g: fused_recurrent_hgrn(x, g)[0],
    _gated_scan,
    args={"x": "B T D", "g": kv.Tensor("B T D", high=0)},
    dims={"T": kv.Dim(at_most=64)},  # the reference's loop is slow
)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bmhd,bnhd->bhmn", q, k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhmn,bnhd->bmhd", scores.softmax(-1), v)


causal_attention = kv.check(
    parallel_attn,
    _causal_attention,
    args=dict.fromkeys("qkv", "1 T H D"),
    dims={"D": kv.Dim(at_most=256)},
    dtypes=[torch.float16, torch.bfloat16],
)
