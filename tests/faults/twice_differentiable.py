"""Triton kernels with second derivatives, and the usual ways to get those wrong."""

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable


@triton.jit
def _row(pointer, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    return tl.load(pointer + tl.program_id(0) * n + columns, columns < n, 0).to(tl.float32)


@triton.jit
def _store_row(pointer, values, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.store(pointer + tl.program_id(0) * n + columns, values, columns < n)


@triton.jit
def _norm(x_ptr, y_ptr, rstd_ptr, n, BLOCK: tl.constexpr):
    x = _row(x_ptr, n, BLOCK)
    rstd = tl.rsqrt(tl.sum(x * x) / n + 1e-2)
    tl.store(rstd_ptr + tl.program_id(0), rstd)
    _store_row(y_ptr, x * rstd, n, BLOCK)


@triton.jit
def _norm_backward(x_ptr, rstd_ptr, dy_ptr, dx_ptr, n, BLOCK: tl.constexpr):
    r, dy = tl.load(rstd_ptr + tl.program_id(0)), _row(dy_ptr, n, BLOCK)
    y = _row(x_ptr, n, BLOCK) * r
    _store_row(dx_ptr, r * (dy - y * tl.sum(y * dy) / n), n, BLOCK)


@triton.jit
def _norm_double_backward(
    x_ptr, rstd_ptr, dy_ptr, w_ptr, dx_ptr, n, THREE: tl.constexpr, BLOCK: tl.constexpr
):
    r, dy, w = tl.load(rstd_ptr + tl.program_id(0)), _row(dy_ptr, n, BLOCK), _row(w_ptr, n, BLOCK)
    y = _row(x_ptr, n, BLOCK) * r
    a, b, c = tl.sum(y * dy) / n, tl.sum(y * w) / n, tl.sum(dy * w) / n
    _store_row(dx_ptr, r * r * (y * (THREE * a * b - c) - a * w - b * dy), n, BLOCK)


def _launch(kernel, x, *others, **constants):
    result, n = torch.empty_like(x), x.shape[-1]
    others = [each.contiguous() for each in others]
    kernel[(x.numel() // n,)](x, *others, result, n, **constants, BLOCK=triton.next_power_of_2(n))
    return result


def rms_norm(x):
    return (x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-2)).to(x.dtype)


def norm_with(backward):
    """An RMS norm whose backward pass is `backward(x, rstd, dy)`."""

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y, n = torch.empty_like(x), x.shape[-1]
            rstd = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
            _norm[(x.numel() // n,)](x, y, rstd, n, BLOCK=triton.next_power_of_2(n))
            ctx.save_for_backward(x, rstd)
            return y

        @staticmethod
        def backward(ctx, dy):
            return backward(*ctx.saved_tensors, dy)

    return lambda x: Norm.apply(x.contiguous())


def raw_launch(x, rstd, dy):
    return _launch(_norm_backward, x, rstd, dy)


def as_function(three=3.0):
    class NormBackward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, rstd, dy):
            ctx.save_for_backward(x, rstd, dy)
            return raw_launch(x, rstd, dy)

        @staticmethod
        def backward(ctx, w):
            x, rstd, dy = ctx.saved_tensors
            return _launch(_norm_double_backward, x, rstd, dy, w, THREE=three), None, raw_launch(x, rstd, w)

    return NormBackward.apply


def with_saved_rstd(x, rstd, dy):
    y = x * rstd
    return (rstd * (dy - y * (y * dy).mean(-1, keepdim=True))).to(x.dtype)


def with_new_rstd(x, rstd, dy):
    wide = x.float()
    return with_saved_rstd(wide, torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-2), dy.float()).to(
        x.dtype
    )


def marked_once(x, rstd, dy):
    return once_differentiable(lambda _, *tensors: with_new_rstd(*tensors))(None, x, rstd, dy)


def detached(x, rstd, dy):
    return with_new_rstd(x, rstd, dy).detach()


def raw_for_a_constant_upstream(x, rstd, dy):
    return (as_function() if dy.requires_grad else raw_launch)(x, rstd, dy)


def offset_under_create_graph(x, rstd, dy):
    return as_function()(x, rstd, dy) + 0.1 * torch.is_grad_enabled()
