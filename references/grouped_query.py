"""Grouped-query attention, as in training: several query heads share each head of keys and values."""

import torch

import kverify as kv


def _flops(q: torch.Tensor, T: int, causal: bool) -> int:
    return 2 * q.numel() * (T + 1 if causal else 2 * T)


@kv.op(
    args={"q": "B T H*G D", "k": "B T H D", "v": "B T H D", "causal": [True, False], "scale": [None, 0.3]},
    dims={"G": [2, 1, 3, 8]},
    independent="B",
    examples={"model": kv.Example({"B": 2, "T": 1024, "H": 4, "G": 8, "D": 128}, dtypes=[torch.bfloat16])},
    work=kv.Work(flops=_flops),
)
def grouped_query_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = True, scale: float | None = None
) -> torch.Tensor:
    """q is [B, T, H * G, D], and k and v are [B, T, H, D]. Query head h reads head `h // G` of k and v."""
    groups = q.unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("bihgc,bjhc->bhgij", groups, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    return torch.einsum("bhgij,bjhc->bihgc", scores.softmax(-1), v).flatten(2, 3)
