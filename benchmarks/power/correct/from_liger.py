"""Kernels of liger-kernel, unmodified."""

import torch
from liger_kernel.transformers import functional as liger
from torch import Tensor

import kverify as kv

EPS = [1e-6, 0.25]


def _normed(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


relu_squared = kv.check(liger.liger_relu_squared, lambda x: x.relu().square(), args={"x": "... D"})


def _dynamic_tanh(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return torch.tanh(alpha * x) * gamma + beta


dynamic_tanh = kv.check(
    liger.liger_dyt, _dynamic_tanh, args={"x": "... D", "alpha": "1", "gamma": "D", "beta": "D"}
)


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-6) -> Tensor:
    return (
        weight[0] * _normed(x**3, eps) + weight[1] * _normed(x**2, eps) + weight[2] * _normed(x, eps) + bias
    )


poly_norm = kv.check(
    lambda x, weight, bias, eps: liger.liger_poly_norm(x, weight, bias, eps, in_place=False),
    _poly_norm,
    args={"x": "... D", "weight": "3", "bias": "", "eps": EPS},
)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _normed(total, eps) * weight, total


add_rms_norm = kv.check(
    lambda x, residual, weight, eps: liger.liger_fused_add_rms_norm(x, residual, weight, eps, in_place=False),
    _add_rms_norm,
    args={"x": "... D", "residual": "... D", "weight": "D", "eps": EPS},
)


def _kl_divergence(log_q: Tensor, log_p: Tensor, reduction: str = "batchmean") -> Tensor:
    terms = log_p.exp() * (log_p - log_q)
    return terms if reduction == "none" else terms.sum() / len(terms)


kl_divergence = kv.check(
    lambda log_q, log_p, reduction: liger.liger_kl_div(log_q, log_p, reduction=reduction, log_target=True),
    _kl_divergence,
    args={
        "log_q": kv.Tensor("B V", high=0),
        "log_p": kv.Tensor("B V", high=0, grad=False),
        "reduction": ["batchmean", "none"],
    },
    outputs={"out": torch.float32},
)


def _total_variation(p: Tensor, q: Tensor, reduction: str = "batchmean") -> Tensor:
    terms = (p - q).abs() / 2
    return terms if reduction == "none" else terms.sum() / len(terms)


total_variation = kv.check(
    liger.liger_tvd,
    _total_variation,
    args={"p": "B V", "q": kv.Tensor("B V", grad=False), "reduction": ["batchmean", "none"]},
    dtypes=[torch.bfloat16, torch.float32],  # it sums a row in the input's dtype, which overflows fp16
    outputs={"out": torch.float32},
)


def _jensen_shannon(log_q: Tensor, log_p: Tensor, beta: float = 0.5) -> Tensor:
    log_m = torch.logaddexp(log_p + torch.tensor(beta).log(), log_q + torch.tensor(1 - beta).log())
    terms = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
    return terms.sum() / len(terms)


jensen_shannon = kv.check(
    liger.liger_jsd,
    _jensen_shannon,
    args={
        "log_q": kv.Tensor("B V", high=0),
        "log_p": kv.Tensor("B V", high=0, grad=False),
        "beta": [0.5, 0.1],
    },
)


def _attention_residual(values: Tensor, query: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    shares = (_normed(values, eps) * weight * query).sum(-1, keepdim=True).softmax(0)
    return (shares * values).sum(0)


attention_residual = kv.check(
    liger.liger_attn_res,
    _attention_residual,
    args={"values": "N T D", "query": "D", "weight": "D", "eps": EPS},
    dims={"N": kv.Dim(at_most=4)},  # its loops over N are unrolled
)


def _modulated_norm(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-6) -> Tensor:
    return _normed(x, eps) * weight * (1 + scale[:, None]) + shift[:, None]


modulated_norm = kv.check(
    lambda x, weight, scale, shift, eps: liger.liger_modulated_rms_norm(
        x, weight, scale, shift, eps, in_place=False
    ),
    _modulated_norm,
    args={"x": "B T D", "weight": "D", "scale": "B D", "shift": "B D", "eps": EPS},
    dims={"T": [1, 3, 32]},  # a constexpr
)
