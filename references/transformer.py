"""The small parts of a transformer."""

import torch
import torch.nn.functional as F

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
    args={"x": "... D", "weight": "D", "bias": "D", "eps": [1e-5, 0.25]},
    independent="...",
    examples=_model({"...": (16384,), "D": 4096}),
    work=kv.Work(bytes=lambda x, weight: 2 * (x.nbytes + weight.nbytes)),
)
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float = 1e-5
) -> torch.Tensor:
    """Normalise the last dim, with the biased variance."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@kv.op(
    args={"indices": kv.Index("... T", below="V"), "weight": "V D", "padding_idx": [None, 0]},
    examples=_model({"...": (4,), "T": 4096, "V": 32000, "D": 4096}),
    work=kv.Work(bytes=lambda indices, weight: indices.nbytes + 2 * indices.numel() * weight[0].nbytes),
)
def embedding(indices: torch.Tensor, weight: torch.Tensor, padding_idx: int | None = None) -> torch.Tensor:
    """The rows of `weight` at `indices`. The row `padding_idx` is read too, but gets no gradient."""
    return F.embedding(indices, weight, padding_idx)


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
