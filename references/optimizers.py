"""One step of an optimizer, in place: for a single tensor, and for lists of them."""

from collections.abc import Sequence

import torch

import kverify as kv

# The later choices are large, so that each term shows in a single step.
_OPTIONS = {
    "step": kv.Step(),
    "lr": [1e-3, 0.5],
    "beta1": [0.9, 0.5],
    "beta2": [0.999, 0.95],
    "eps": [1e-8, 0.25],
    "weight_decay": [1e-2, 0.5, 0.0],
}
_STEPS = 40
_FINITE = kv.Without("neg_inf")  # what an infinite moment becomes depends on how its average is spelled


@kv.op(
    args={
        "param": "... N",
        "grad": "... N",
        "exp_avg": kv.Tensor("... N", dtype=torch.float32),
        "exp_avg_sq": kv.Tensor("... N", dtype=torch.float32, low=0),
        **_OPTIONS,
    },
    grad=False,
    values=_FINITE,
    inplace=["param", "exp_avg", "exp_avg_sq"],
    steps=_STEPS,
    independent="...",
    examples={"model": kv.Example({"...": (14336,), "N": 4096}, dtypes=[torch.bfloat16])},
    work=kv.Work(bytes=lambda param, exp_avg: 3 * param.nbytes + 4 * exp_avg.nbytes),
)
def adamw(
    param: torch.Tensor,
    grad: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
    step: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """As `torch.optim.AdamW`, in fp32 whatever the tensors' dtypes. The first `step` is 1."""
    mean = beta1 * exp_avg.float() + (1 - beta1) * grad.float()
    square = beta2 * exp_avg_sq.float() + (1 - beta2) * grad.float().square()
    update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    param.copy_(param.float() * (1 - lr * weight_decay) - lr * update)
    exp_avg.copy_(mean)
    exp_avg_sq.copy_(square)


@kv.op(
    args={
        "params": kv.TensorList("L"),
        "grads": kv.TensorList("L"),
        "exp_avgs": kv.TensorList("L", dtype=torch.float32),
        "exp_avg_sqs": kv.TensorList("L", dtype=torch.float32, low=0),
        **_OPTIONS,
    },
    grad=False,
    values=_FINITE,
    inplace=["params", "exp_avgs", "exp_avg_sqs"],
    steps=_STEPS,
    work=kv.Work(
        bytes=lambda params, exp_avgs: 3 * sum(x.nbytes for x in params) + 4 * sum(x.nbytes for x in exp_avgs)
    ),
)
def multi_tensor_adamw(
    params: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor],
    exp_avgs: Sequence[torch.Tensor],
    exp_avg_sqs: Sequence[torch.Tensor],
    step: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> None:
    """`adamw` for each position of the lists."""
    for param, grad, exp_avg, exp_avg_sq in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True):
        adamw(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay)
