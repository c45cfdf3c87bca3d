"""Checks of liger-kernel's manifold-constrained hyper-connections, unmodified."""

import functools

import torch
from liger_kernel.transformers import functional as liger

import kverify as kv

STREAMS = {"n": kv.Dim(at_most=8)}
ODD_STREAMS = kv.KnownFault(
    "a number of streams that is no power of two is not refused, and does not compile",
    when=lambda n: n & (n - 1),
)


def fp32(shape):
    return kv.Tensor(shape, dtype=torch.float32)


def coeffs(
    x, phi, b, alpha_pre, alpha_post, alpha_res, tmax=20, rms_eps=1e-6, pre_eps=0.0, sinkhorn_eps=1e-6
):
    n, u = x.shape[-2], x.flatten(-2)
    m = (u @ phi) * torch.rsqrt(u.square().mean(-1, keepdim=True) + rms_eps)
    (m_pre, m_post, m_res), (b_pre, b_post, b_res) = (each.split([n, n, n * n], -1) for each in (m, b))
    h_res = (alpha_res * m_res + b_res).unflatten(-1, (n, n)).softmax(-1) + sinkhorn_eps
    h_res = h_res / (h_res.sum(-2, keepdim=True) + sinkhorn_eps)
    for _ in range(tmax - 1):
        h_res = h_res / (h_res.sum(-1, keepdim=True) + sinkhorn_eps)
        h_res = h_res / (h_res.sum(-2, keepdim=True) + sinkhorn_eps)
    h_pre = torch.sigmoid(alpha_pre * m_pre + b_pre) + pre_eps
    return h_pre, 2 * torch.sigmoid(alpha_post * m_post + b_post), h_res


test_coeffs = kv.check(
    functools.partial(liger.liger_mhc_coeffs, allow_fp32=True),
    coeffs,
    args={
        "x": "... n C",
        "phi": kv.Tensor("n*C n*n+2*n", scale=0.1),
        "b": fp32("n*n+2*n"),
        "alpha_pre": fp32(""),
        "alpha_post": fp32(""),
        "alpha_res": fp32(""),
        "tmax": [3, 1],
        "pre_eps": [0.0, 0.1],
        "sinkhorn_eps": [1e-6, 0.1],
    },
    dims=STREAMS,
    outputs=dict.fromkeys(["out.0", "out.1", "out.2"], torch.float32),
    tf32=True,
    known_faults=[ODD_STREAMS],
)

test_pre = kv.check(
    liger.liger_mhc_pre,
    lambda x, h_pre: (h_pre[..., None] * x).sum(-2).to(x.dtype),
    args={"x": "... n C", "h_pre": fp32("... n")},
    dims=STREAMS,
)

test_post_res = kv.check(
    liger.liger_mhc_post_res,
    lambda x, f_out, h_post, h_res: (h_res @ x.float() + h_post[..., None] * f_out[..., None, :]).to(x.dtype),
    args={"x": "... n C", "f_out": "... C", "h_post": fp32("... n"), "h_res": fp32("... n n")},
    dims=STREAMS,
    known_faults=[ODD_STREAMS],
)
