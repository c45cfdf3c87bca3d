"""Causal attention over padded and packed batches, as in inference."""

import itertools

import torch

import kverify as kv

MODEL_DIMS = {"B": 4, "H": 32, "N": 1024, "D": 128}
_MODEL_LENGTHS = torch.tensor([1024, 512, 777, 901], dtype=torch.int32)
MODEL_OPTIONS = {"seqlens": _MODEL_LENGTHS}


def _is_real(seqlens: torch.Tensor, N: int) -> torch.Tensor:
    """[B, 1, N, 1]"""
    return torch.arange(N, device=seqlens.device)[:, None] < seqlens[:, None, None, None]


PADDED_ARGS = {
    **dict.fromkeys("qkv", kv.Tensor("B H N D", where=_is_real)),
    "seqlens": kv.Lengths("B", at_most="N"),
    "scale": [None, 0.3],
}


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seqlens: torch.Tensor,
    scale: float | None,
    allowed: torch.Tensor | None = None,
) -> torch.Tensor:
    """Query i sees key j when j <= i < seqlens[b], and it is `allowed`. A row that sees none is zero."""
    size = q.shape[-2]
    real = _is_real(seqlens, size)
    visible = torch.ones(size, size, dtype=torch.bool, device=q.device).tril() & real
    visible = visible if allowed is None else visible & allowed
    sees = visible.any(-1, keepdim=True)
    q, k, v = (torch.where(real, x, 0) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return torch.where(sees, scores.masked_fill(sees & ~visible, -torch.inf).softmax(-1) @ v, 0)


def _flops(lengths: torch.Tensor, H: int, D: int) -> int:
    return sum(2 * H * D * length * (length + 1) for length in lengths.tolist())


@kv.op(
    args=PADDED_ARGS,
    grad=False,
    independent=["B", "H"],
    examples={"model": kv.Example(MODEL_DIMS, options=MODEL_OPTIONS, dtypes=[torch.float16])},
    work=kv.Work(flops=lambda seqlens, H, D: _flops(seqlens, H, D)),
)
def causal_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [B, H, N, D]. What lies past `seqlens` has no effect, and its rows are zero."""
    return attend(q, k, v, seqlens, scale)


@kv.op(
    args={
        **dict.fromkeys("qkv", "T H D"),
        "cu_seqlens": kv.CuSeqlens("B", total="T"),
        "scale": [None, 0.3],
    },
    grad=False,
    independent="H",
    examples={
        "model": kv.Example(
            {"B": 4, "H": 32, "T": int(_MODEL_LENGTHS.sum()), "D": 128},
            options={"cu_seqlens": torch.cat([torch.zeros(1), _MODEL_LENGTHS.cumsum(0)]).int()},
            dtypes=[torch.float16],
        )
    },
    work=kv.Work(flops=lambda cu_seqlens, H, D: _flops(cu_seqlens.diff(), H, D)),
)
def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """q, k and v are [total, H, D], and segment b has the rows from cu_seqlens[b] up to cu_seqlens[b + 1]."""
    out = torch.zeros_like(v)
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        if start < end:
            q_b, k_b, v_b = (x[start:end].transpose(0, 1)[None] for x in (q, k, v))
            length = cu_seqlens.new_full([1], end - start)
            out[start:end] = attend(q_b, k_b, v_b, length, scale)[0].transpose(0, 1)
    return out
