"""mHC's coefficients. A token's n by n matrix stays in registers through all of Sinkhorn's steps."""

from typing import Any

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels import _projection
from kverify.kernels._mixing import LIMITS, as_streams
from kverify.kernels._operands import dense, require, require_floats, require_shapes
from kverify.kernels._tiles import load_tile, store_tile

_COUNTS = ["n_rows", "n", "n_steps"]


@triton.jit
def _cells(rows: tl.tensor, n_rows: tl.tensor, n: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """The offsets within a matrix, and the mask, both for [rows, N, N]."""
    o, i = tl.arange(0, N)[None, :, None], tl.arange(0, N)[None, None, :]
    return o * n + i, (rows[:, None, None] < n_rows) & (o < n) & (i < n)


@triton.jit
def _row_softmax(
    logits_ptr: tl.tensor, rows: tl.tensor, n_rows: tl.tensor, n: tl.tensor, N: tl.constexpr
) -> tl.tensor:
    cells, mask = _cells(rows, n_rows, n, N)
    logits = tl.load(
        logits_ptr + rows[:, None, None] * (n * n + 2 * n) + 2 * n + cells, mask, other=-float("inf")
    )
    weights = tl.exp(logits - tl.max(logits, 2)[:, :, None])
    return tl.where(mask, weights / tl.sum(weights, 2)[:, :, None], 0.0)


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    logits_ptr: tl.tensor,
    pre_ptr: tl.tensor,
    post_ptr: tl.tensor,
    res_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    n_rows: tl.tensor,
    n: tl.tensor,
    n_steps: tl.tensor,
    pre_eps: tl.tensor,
    eps: tl.tensor,
    post_mult: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Even steps divide by the column sums, and odd ones by the row sums. It keeps only those sums."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    streams, stride = tl.arange(0, N), n * n + 2 * n
    pre = tl.sigmoid(load_tile(logits_ptr, stride, rows, streams, n_rows, n))
    post = tl.sigmoid(load_tile(logits_ptr + n, stride, rows, streams, n_rows, n))
    store_tile(pre_ptr, pre + pre_eps, n, rows, streams, n_rows, n)
    store_tile(post_ptr, post * post_mult, n, rows, streams, n_rows, n)
    cells, mask = _cells(rows, n_rows, n, N)
    h = tl.where(mask, _row_softmax(logits_ptr, rows, n_rows, n, N) + eps, 0.0)
    for step in range(n_steps):
        if step % 2 == 0:
            sums = tl.sum(h, 1) + eps
            h = tl.where(mask, h / sums[:, None, :], 0.0)
        else:
            sums = tl.sum(h, 2) + eps
            h = tl.where(mask, h / sums[:, :, None], 0.0)
        store_tile(sums_ptr + step * n, sums, n_steps * n, rows, streams, n_rows, n)
    tl.store(res_ptr + rows[:, None, None] * n * n + cells, h, mask)


@triton.jit
def _sigmoid_slope(z: tl.tensor) -> tl.tensor:
    return tl.sigmoid(z) * tl.sigmoid(-z)


@triton.jit(do_not_specialize=_COUNTS)
def _backward(
    logits_ptr: tl.tensor,
    res_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    dpre_ptr: tl.tensor,
    dpost_ptr: tl.tensor,
    dres_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    n_rows: tl.tensor,
    n: tl.tensor,
    n_steps: tl.tensor,
    post_mult: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """It walks the steps backwards, and gets each matrix again by multiplying with its sums."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    streams, stride = tl.arange(0, N), n * n + 2 * n
    pre = _sigmoid_slope(load_tile(logits_ptr, stride, rows, streams, n_rows, n))
    post = _sigmoid_slope(load_tile(logits_ptr + n, stride, rows, streams, n_rows, n)) * post_mult
    dpre = pre * load_tile(dpre_ptr, n, rows, streams, n_rows, n)
    dpost = post * load_tile(dpost_ptr, n, rows, streams, n_rows, n)
    store_tile(dlogits_ptr, dpre, stride, rows, streams, n_rows, n)
    store_tile(dlogits_ptr + n, dpost, stride, rows, streams, n_rows, n)
    cells, mask = _cells(rows, n_rows, n, N)
    h = tl.load(res_ptr + rows[:, None, None] * n * n + cells, mask, other=0.0)
    dh = tl.load(dres_ptr + rows[:, None, None] * n * n + cells, mask, other=0.0)
    for back in range(n_steps):
        step = n_steps - 1 - back
        sums = load_tile(sums_ptr + step * n, n_steps * n, rows, streams, n_rows, n)
        if step % 2 == 0:
            dh = tl.where(mask, (dh - tl.sum(dh * h, 1)[:, None, :]) / sums[:, None, :], 0.0)
            h *= sums[:, None, :]
        else:
            dh = tl.where(mask, (dh - tl.sum(dh * h, 2)[:, :, None]) / sums[:, :, None], 0.0)
            h *= sums[:, :, None]
    p = _row_softmax(logits_ptr, rows, n_rows, n, N)
    dlogits = p * (dh - tl.sum(dh * p, 2)[:, :, None])
    tl.store(dlogits_ptr + rows[:, None, None] * stride + 2 * n + cells, dlogits, mask)


def _launch(n_rows: int, n: int) -> tuple[tuple[int], int, int]:
    """The grid, the tokens of a program, and the side of its matrices."""
    side = max(triton.next_power_of_2(n), 4)
    return (triton.cdiv(n_rows, 512 // side**2),), 512 // side**2, side


class _Coefficients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, phi: torch.Tensor, b: torch.Tensor, alphas: torch.Tensor, options: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`alphas` has one number for each column of phi."""
        tmax, rms_eps, pre_eps, sinkhorn_eps, post_mult = options
        (n_rows, n, _), u, phi, n_steps = x.shape, dense(x.flatten(1)), dense(phi), 2 * tmax - 1
        m, rms = _projection.project(u, phi, rms_eps)
        logits = torch.addcmul(b, alphas, m)
        pre, post, res, sums = (m.new_empty(n_rows, *shape) for shape in ([n], [n], [n, n], [n_steps, n]))
        grid, *blocks = _launch(n_rows, n)
        _forward[grid](
            logits, pre, post, res, sums, n_rows, n, n_steps, pre_eps, sinkhorn_eps, post_mult, *blocks
        )
        ctx.save_for_backward(u, phi, alphas, m, rms, logits, res, sums)
        ctx.post_mult, ctx.shape = post_mult, x.shape
        return pre, post, res

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        u, phi, alphas, m, rms, logits, res, sums = ctx.saved_tensors
        (n_rows, n_steps, n), dlogits = sums.shape, torch.empty_like(logits)
        grid, *blocks = _launch(n_rows, n)
        _backward[grid](
            logits, res, sums, *map(dense, upstream), dlogits, n_rows, n, n_steps, ctx.post_mult, *blocks
        )
        dm = dlogits * alphas
        dx = (
            _projection.gradient_of_u(u, phi, m, rms, dm).view(ctx.shape) if ctx.needs_input_grad[0] else None
        )
        dphi = _projection.gradient_of_phi(u, rms, dm) if ctx.needs_input_grad[1] else None
        return dx, dphi, dlogits.sum(0), (dlogits * m).sum(0), None


@kv.implements(references.mhc_coeffs, dims=LIMITS, precision="fused")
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
    """Returns h_pre, h_post and h_res, in fp32. x is [..., n, C], with n up to 16."""
    require_floats(x=x, phi=phi, b=b, alpha_pre=alpha_pre, alpha_post=alpha_post, alpha_res=alpha_res)
    streams, (*leading, n, width) = as_streams(x), x.shape
    require_shapes(phi=(phi, (n * width, n * n + 2 * n)), b=(b, (n * n + 2 * n,)))
    require_shapes(alpha_pre=(alpha_pre, ()), alpha_post=(alpha_post, ()), alpha_res=(alpha_res, ()))
    require(tmax >= 1, f"tmax must be at least 1, not {tmax}")
    alphas = torch.cat(
        [alpha_pre.float().expand(n), alpha_post.float().expand(n), alpha_res.float().expand(n * n)]
    )
    options = int(tmax), *map(float, (rms_eps, pre_eps, sinkhorn_eps, post_mult))
    pre, post, res = _Coefficients.apply(streams, phi, b.float(), alphas, options)
    return pre.view(*leading, n), post.view(*leading, n), res.view(*leading, n, n)
