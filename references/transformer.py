"""The small parts of a transformer."""

import torch

import kverify as kv


@kv.op(args={"x": "... D", "weight": "D", "eps": [1e-6, 0.25]})
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@kv.op(args={"gate": "... D", "up": "... D"})
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * torch.sigmoid(gate) * up


@kv.op(args={"x": "B H T D", "cos": kv.Tensor("T D/2", grad=False), "sin": kv.Tensor("T D/2", grad=False)})
def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate each pair of neighbouring channels. The first members fill the result's first half."""
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos.detach(), sin.detach()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
