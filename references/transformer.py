"""The small parts of a transformer."""

import torch

import kverify as kv


def _model(dims: dict[str, int | tuple[int]]) -> dict[str, kv.Example]:
    return {"model": kv.Example(dims, dtypes=[torch.bfloat16])}


@kv.op(
    args={"x": "... D", "weight": "D", "eps": [1e-6, 0.25]},
    independent="...",
    examples=_model({"...": (16384,), "D": 4096}),
    work=kv.Work(bytes=lambda x, weight: 2 * x.nbytes + weight.nbytes),
)
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@kv.op(
    args={"gate": "... D", "up": "... D"},
    independent="...",
    examples=_model({"...": (8192,), "D": 14336}),
    work=kv.Work(bytes=lambda gate: 3 * gate.nbytes),
)
def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return gate * torch.sigmoid(gate) * up


@kv.op(
    args={"x": "B H T D", "cos": kv.Tensor("T D/2", grad=False), "sin": kv.Tensor("T D/2", grad=False)},
    independent=["B", "H"],
    examples=_model({"B": 4, "H": 32, "T": 4096, "D": 128}),
    work=kv.Work(bytes=lambda x, cos: 2 * x.nbytes + 2 * cos.nbytes),
)
def rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate each pair of neighbouring channels. The first members fill the result's first half."""
    a, b, cos, sin = x[..., 0::2], x[..., 1::2], cos.detach(), sin.detach()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
