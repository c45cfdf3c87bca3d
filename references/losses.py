"""A language model's loss: cross entropy, alone and fused with the projection before it."""

import torch
import torch.nn.functional as F

import kverify as kv

_TARGET = kv.Index("T", below="V", sentinel="ignore_index")
_OPTIONS = {
    "ignore_index": [-100, 0],
    "label_smoothing": [0.0, 0.1],
    "reduction": ["mean", "sum", "none"],
    "softcap": [None, 30.0],
}


def _model(**dims: int) -> dict[str, kv.Example]:
    return {"model": kv.Example({"T": 2048, "V": 32000, **dims}, dtypes=[torch.bfloat16])}


@kv.op(
    args={"logits": "T V", "target": _TARGET, **_OPTIONS},
    examples=_model(),
    work=kv.Work(bytes=lambda logits, target: logits.nbytes + target.nbytes),
)
def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
) -> torch.Tensor:
    """The loss in fp32. A mean is over the targets that are not ignored, and NaN if there is none.

    With a `softcap`, the logits first become `softcap * tanh(logits / softcap)`.
    """
    logits = logits.float()
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(
        logits, target, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )


@kv.op(
    args={
        "x": "T D",
        "weight": kv.Tensor("V D", scale=lambda D: D**-0.5),
        "target": _TARGET,
        "bias": kv.Tensor("V", optional=True),
        **_OPTIONS,
    },
    examples=_model(D=4096),
    work=kv.Work(flops=lambda T, V, D: 2 * T * V * D),
)
def fused_linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
) -> torch.Tensor:
    """The `cross_entropy` of the logits `x @ weight.T + bias`, which have the dtype of x."""
    return cross_entropy(F.linear(x, weight, bias), target, ignore_index, label_smoothing, reduction, softcap)
