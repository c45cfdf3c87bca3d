"""Lightning attention's decode step: a state that decays, and takes in one key and value at a time."""

import torch
from torch import nn

import kverify as kv
from kverify.references.transformer import rms_norm

_STATE = kv.Tensor("B H D E", dtype=torch.float32)
_SLOPE = kv.Tensor("H 1 1", dtype=torch.float32, sign=1, scale=0.1)
_NEW_STATE = {"out.1": torch.float32}
_WORK = kv.Work(bytes=lambda q, v, state: 2 * (q.nbytes + v.nbytes + state.nbytes))


def lightning_slopes(heads: int) -> torch.Tensor:
    """The usual slopes, fp32 [heads, 1, 1]."""
    p = 1 << heads.bit_length() - 1
    exponents = [i / p for i in range(1, p + 1)] + [i / (2 * p) for i in range(1, 2 * (heads - p), 2)]
    return torch.tensor([2 ** (-8 * each) for each in exponents], dtype=torch.float32).view(-1, 1, 1)


def _models(options: dict[str, torch.Tensor], **dims: int) -> dict[str, kv.Example]:
    dims |= {"H": 64, "D": 96, "E": 96}
    return {
        f"model-{B}": kv.Example({"B": B, **dims}, options=options, dtypes=[torch.bfloat16]) for B in (1, 64)
    }


def _step(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, state: torch.Tensor, decay: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    new_state = decay * state + k.mT.to(state.dtype) * v
    return (q.to(state.dtype) @ new_state).to(q.dtype), new_state


@kv.op(
    args={"q": "B H 1 D", "k": "B H 1 D", "v": "B H 1 E", "state": _STATE, "slope": _SLOPE},
    outputs=_NEW_STATE,
    grad=False,
    independent=["B", "H"],
    examples=_models({"slope": lightning_slopes(64)}),
    work=_WORK,
)
def lightning_decode(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, state: torch.Tensor, slope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `q new_state`, and `new_state = exp(-slope) * state + k^T v`."""
    return _step(q, k, v, state, torch.exp(-slope))


@kv.op(
    args={"q": "B H T D", "k": "B H T D", "v": "B H T E", "state": _STATE, "slope": _SLOPE},
    dims={"T": [2, 64]},
    outputs=_NEW_STATE,
    grad=False,
    independent=["B", "H"],
    examples=_models({"slope": lightning_slopes(64)}, T=64),
    work=_WORK,
)
def lightning_decode_steps(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, state: torch.Tensor, slope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """T steps in a row. Returns every step's result, and the last state."""
    decay, results = torch.exp(-slope), []
    for q_t, k_t, v_t in zip(q.split(1, 2), k.split(1, 2), v.split(1, 2), strict=True):
        out, state = _step(q_t, k_t, v_t, state, decay)
        results.append(out)
    return torch.cat(results, 2), state


@kv.op(
    args={"x": "B 1 hidden", "state": _STATE, "activation": ["silu", "gelu"]},
    outputs=_NEW_STATE,
    grad=False,
    independent="B",
    examples=_models({}, hidden=6144),
)
class LightningLayer(nn.Module):
    """The layer around one step. It takes x, [B, 1, hidden], and a state, and returns the next of each."""

    slope: torch.Tensor

    def __init__(self, hidden: int, H: int, D: int, E: int, activation: str = "silu") -> None:
        super().__init__()
        self.sizes, self.activation = [D, D, E], {"silu": nn.SiLU, "gelu": nn.GELU}[activation]()
        self.qkv = nn.Linear(hidden, H * (2 * D + E), bias=False)
        self.gate = nn.Linear(hidden, H * E, bias=False)
        self.norm = nn.Parameter(torch.ones(H * E))
        self.project = nn.Linear(H * E, hidden, bias=False)
        self.slope = lightning_slopes(H)  # no buffer, so that it stays fp32 when the module is cast

    def forward(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.activation(self.qkv(x)).unflatten(-1, (len(self.slope), -1)).transpose(1, 2)
        q, k, v = heads.split(self.sizes, -1)
        out, new_state = lightning_decode(q, k, v, state, self.slope.to(x.device))
        normed = rms_norm(out.transpose(1, 2).flatten(-2), self.norm)
        return self.project(normed * torch.sigmoid(self.gate(x))), new_state
