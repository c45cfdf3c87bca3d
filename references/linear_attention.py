"""Gated linear attention, plain and with the delta rule.

Both are recurrences over a state. They are computed 64 steps at a time, as kernels for training do (Yang et
al., "Gated Linear Attention Transformers" and "Gated Delta Networks"). So the tolerance allows for what that
costs: a decay comes from the difference of two running sums of log-gates.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

import kverify as kv

_CHUNK = 64
_ARGS = {
    "q": "B T H K",
    "k": "B T H K",
    "v": "B T H V",
    "scale": [None, 0.3],
    "initial_state": kv.Tensor("B H K V", dtype=torch.float32, optional=True),
    "output_final_state": [False, True],
}
_FINITE = kv.Without("neg_inf")  # an infinity stays one or becomes NaN, by the order of the products
_MODEL = {"model": kv.Example({"B": 2, "T": 1024, "H": 4, "K": 128, "V": 128}, dtypes=[torch.bfloat16])}

Result = tuple[torch.Tensor, torch.Tensor | None]


def _log_gates(shape: str) -> kv.Tensor:
    """Small enough that a state outlasts a chunk. Larger ones would hide a fault between two chunks."""
    return kv.Tensor(shape, dtype=torch.float32, high=0, scale=0.05)


def _unit_keys(B: int, T: int, H: int, K: int) -> torch.Tensor:
    """With longer keys, the delta rule's state grows exponentially."""
    return F.normalize(torch.randn(B, T, H, K), dim=-1)


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Each chunk of all tensors, as fp32 [B, H, steps, channels]. A [B, T, H] tensor has one channel."""
    with_channels = (x if x.ndim == 4 else x[..., None] for x in tensors)
    return zip(*(x.float().transpose(1, 2).split(_CHUNK, 2) for x in with_channels), strict=True)


def _first_state(k: torch.Tensor, v: torch.Tensor, given: torch.Tensor | None) -> torch.Tensor:
    shape = len(k), *k.shape[2:], v.shape[-1]
    return k.new_zeros(shape, dtype=torch.float32) if given is None else given.float()


def _scores(a: torch.Tensor, k: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """Each a_i times each k_j, decayed from step j to step i, or 0 if j is later. `total` sums the g."""
    future = torch.ones(a.shape[2], a.shape[2], dtype=torch.bool, device=a.device).triu(1)
    decay = (total[:, :, :, None] - total[:, :, None]).masked_fill(future[..., None], -torch.inf).exp()
    if total.shape[-1] == 1:
        return a @ k.mT * decay[..., 0]
    return ((k[:, :, None] * decay) @ a[..., None])[..., 0]


def _advance(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, total: torch.Tensor, state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A chunk's results, and the state after it."""
    last = total[:, :, -1:]
    out = (q * total.exp()) @ state + _scores(q, k, total) @ v
    return out, last.mT.exp() * state + (k * (last - total).exp()).mT @ v


def _scaled(q: torch.Tensor, scale: float | None) -> torch.Tensor:
    """In its own dtype, as kernels scale it before a matmul."""
    return q * (q.shape[-1] ** -0.5 if scale is None else scale)


@kv.op(
    args={**_ARGS, "g": _log_gates("B T H K")},
    values=_FINITE,
    independent=["B", "H"],
    examples=_MODEL,
    work=kv.Work(flops=lambda B, T, H, K, V: 4 * B * T * H * K * V),
)
def gated_linear_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
) -> Result:
    """At each step, `state = exp(g) * state + k^T v` and `out = scale * q state`.

    g is [B, T, H, K], or [B, T, H] for one gate a head. Returns out, and the last state in fp32 or None.
    """
    state, parts = _first_state(k, v, initial_state), []
    for q_c, k_c, v_c, g_c in _chunks(_scaled(q, scale), k, v, g):
        out, state = _advance(q_c, k_c, v_c, g_c.cumsum(2), state)
        parts.append(out)
    return torch.cat(parts, 2).transpose(1, 2).to(q.dtype), state if output_final_state else None


@kv.op(
    args={
        **_ARGS,
        "k": kv.Tensor("B T H K", build=_unit_keys),
        "g": _log_gates("B T H"),
        "beta": kv.Tensor("B T H", low=0, high=1),
    },
    values=_FINITE,
    independent=["B", "H"],
    examples=_MODEL,
    work=kv.Work(flops=lambda B, T, H, K, V: 6 * B * T * H * K * V),
)
def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
) -> Result:
    """`gated_linear_attention` that writes `beta * (v - k state)` in place of v, with the decayed state.

    g is [B, T, H], or [B, T, H, K] for one gate a channel. beta is [B, T, H].
    """
    state, parts = _first_state(k, v, initial_state), []
    for q_c, k_c, v_c, g_c, beta_c in _chunks(_scaled(q, scale), k, v, g, beta):
        total = g_c.cumsum(2)
        # What a step writes depends on what the earlier steps of its chunk wrote: a triangular system.
        written = torch.linalg.solve_triangular(
            (beta_c * _scores(k_c, k_c, total)).tril(-1),
            beta_c * (v_c - (k_c * total.exp()) @ state),
            upper=False,
            unitriangular=True,
        )
        out, state = _advance(q_c, k_c, written, total, state)
        parts.append(out)
    return torch.cat(parts, 2).transpose(1, 2).to(q.dtype), state if output_final_state else None
