"""Manifold-constrained hyper-connections. x is [..., n, C]: n residual streams."""

import torch

import kverify as kv

_MODEL = {"model": kv.Example({"...": (2, 256), "n": 4, "C": 1024}, dtypes=[torch.bfloat16])}


def _fp32(shape: str) -> kv.Tensor:
    return kv.Tensor(shape, dtype=torch.float32)


@kv.op(
    args={
        "x": "... n C",
        "phi": kv.Tensor("n*C n*n+2*n", scale=lambda n, C: max(n * C, 1) ** -0.5),
        "b": _fp32("n*n+2*n"),
        **dict.fromkeys(["alpha_pre", "alpha_post", "alpha_res"], _fp32("")),
        "tmax": [20, 1, 3],
        "rms_eps": [1e-6, 0.25],
        "pre_eps": [0.0, 0.1],
        "sinkhorn_eps": [1e-6, 0.1],
        "post_mult": [2.0, 0.7],
    },
    outputs=dict.fromkeys(["out.0", "out.1", "out.2"], torch.float32),
    independent="...",
    examples=_MODEL,
    work=kv.Work(bytes=lambda x, phi: x.nbytes + phi.nbytes),
)
def mhc_coeffs(
    x: torch.Tensor,
    phi: torch.Tensor,
    b: torch.Tensor,
    alpha_pre: torch.Tensor,
    alpha_post: torch.Tensor,
    alpha_res: torch.Tensor,
    tmax: int = 20,
    rms_eps: float = 1e-6,
    pre_eps: float = 0.0,
    sinkhorn_eps: float = 1e-6,
    post_mult: float = 2.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns h_pre and h_post, [..., n], and the nearly doubly stochastic h_res, [..., n, n]."""
    n, u = x.shape[-2], x.flatten(-2)
    m = u @ phi * torch.rsqrt(u.square().mean(-1, keepdim=True) + rms_eps)
    (m_pre, m_post, m_res), (b_pre, b_post, b_res) = (each.split([n, n, n * n], -1) for each in (m, b))
    h_pre = torch.sigmoid(alpha_pre * m_pre + b_pre) + pre_eps
    h_post = post_mult * torch.sigmoid(alpha_post * m_post + b_post)
    h_res = (alpha_res * m_res + b_res).unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    for axis in [-2, *[-1, -2] * (tmax - 1)]:
        h_res = h_res / (h_res.sum(axis, keepdim=True) + sinkhorn_eps)
    return h_pre, h_post, h_res


@kv.op(
    args={"x": "... n C", "h_pre": _fp32("... n")},
    independent="...",
    examples=_MODEL,
    work=kv.Work(bytes=lambda x, h_pre, n: x.nbytes + h_pre.nbytes + x.nbytes // n),
)
def mhc_pre(x: torch.Tensor, h_pre: torch.Tensor) -> torch.Tensor:
    """The streams' mix that the inner block reads, [..., C]."""
    return (h_pre[..., None] * x).sum(-2).to(x.dtype)


@kv.op(
    args={"x": "... n C", "f_out": "... C", "h_post": _fp32("... n"), "h_res": _fp32("... n n")},
    independent="...",
    examples=_MODEL,
    work=kv.Work(bytes=lambda x, f_out, h_res: 2 * x.nbytes + f_out.nbytes + h_res.nbytes),
)
def mhc_post_res(
    x: torch.Tensor, f_out: torch.Tensor, h_post: torch.Tensor, h_res: torch.Tensor
) -> torch.Tensor:
    """Stream o becomes the sum over i of `h_res[o, i] * x[i]`, plus `h_post[o] * f_out`."""
    mixed = (h_res[..., None] * x[..., None, :, :]).sum(-2)
    return (mixed + h_post[..., None] * f_out[..., None, :]).to(x.dtype)
