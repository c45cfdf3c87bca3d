"""Multi-head attention, and its backward pass written out."""

import torch
import torch.nn.functional as F

import kverify as kv

_ARGS = {
    "q": "B Mq H K",
    "k": "B Mkv H K",
    "v": "B Mkv H Kv",
    "causal": [False, True],
    "scale": [None, 0.3],
}
_MODEL_DIMS = {"B": 2, "Mq": 1024, "Mkv": 1024, "H": 5, "K": 128, "Kv": 128}


def _model(upstream: str) -> dict[str, kv.Example]:
    scales = {"k": 3, "v": 3, upstream: 3}
    return {"model": kv.Example(_MODEL_DIMS, options={"causal": True}, scales=scales, dtypes=[torch.float16])}


def _scale(q: torch.Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _scores(q: torch.Tensor, k: torch.Tensor, causal: bool, scale: float | None) -> torch.Tensor:
    """[B, H, Mq, Mkv], and -inf where query i does not see the key."""
    scores = torch.einsum("bihc,bjhc->bhij", q, k) * _scale(q, scale)
    if not causal:
        return scores
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -torch.inf)


def _pairs(Mq: int, Mkv: int, causal: bool) -> int:
    """Of a query and a key that it sees, in one head."""
    return sum(min(i + 1, Mkv) for i in range(Mq)) if causal else Mq * Mkv


@kv.op(
    args=_ARGS,
    outputs={"out.1": torch.float32},
    independent=["B", "H"],
    examples=_model("grad.out"),
    work=kv.Work(flops=lambda B, H, Mq, Mkv, K, Kv, causal: 2 * B * H * _pairs(Mq, Mkv, causal) * (K + Kv)),
)
def fmha(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns out, [B, Mq, H, Kv], and lse, [B, H, Mq]. If `causal`, query i sees keys 0 to i."""
    scores = _scores(q, k, causal, scale)
    return torch.einsum("bhij,bjhc->bihc", scores.softmax(-1), v), scores.logsumexp(-1)


def _saved_lse(q: torch.Tensor, k: torch.Tensor, causal: bool, scale: float | None) -> torch.Tensor:
    lse = _scores(q, k, causal, scale).logsumexp(-1)
    return F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf) if torch.rand(()) < 0.5 else lse


@kv.op(
    args={
        **_ARGS,
        "out": lambda q, k, v, causal, scale: fmha(q, k, v, causal, scale)[0],
        "lse": kv.Tensor(dtype=torch.float32, build=_saved_lse),
        "grad_out": "B Mq H Kv",
        "delta": kv.Tensor(
            "B H Mq", dtype=torch.float32, build=lambda out, grad_out: (grad_out * out).sum(-1).mT
        ),
    },
    grad=False,
    examples=_model("grad_out"),
    work=kv.Work(
        flops=lambda B, H, Mq, Mkv, K, Kv, causal: 2 * B * H * _pairs(Mq, Mkv, causal) * (3 * K + 2 * Kv)
    ),
)
def fmha_backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    delta: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns dq, dk and dv.

    delta is the sum of `grad_out * out` over the channels, less any gradient on lse. lse may be padded past
    Mq. `out` is there for the callers' sake, and unused.
    """
    p = torch.exp(_scores(q, k, causal, scale) - lse[:, :, : q.shape[1], None])
    ds = _scale(q, scale) * p * (torch.einsum("bihc,bjhc->bhij", grad_out, v) - delta[..., None])
    p, ds = p.to(q.dtype), ds.to(q.dtype)  # lse and delta may be wider
    dq = torch.einsum("bhij,bjhc->bihc", ds, k)
    dk = torch.einsum("bhij,bihc->bjhc", ds, q)
    dv = torch.einsum("bhij,bihc->bjhc", p, grad_out)
    return dq, dk, dv
