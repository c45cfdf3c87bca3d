"""Kernels for the ops that have a noise model of their own: each correct, or with a `fault`.

"formula" is a wrong formula. "forward sum" and "backward sum" keep that pass's sum in the input dtype.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kverify as kv

BLOCK = tl.constexpr(16)
TAU = tl.constexpr(math.tau)


def _sum_dtype(x, is_narrow):
    return getattr(tl, str(x.dtype).removeprefix("torch.")) if is_narrow else tl.float32


@triton.jit
def _rows(x, rows, columns, R, C):
    mask = (rows[:, None] < R) & (columns < C)
    return tl.load(x + rows[:, None] * C + columns, mask=mask, other=0).to(tl.float32)


@triton.jit
def _cdist(a, b, out, M, N, D, P: tl.constexpr, SUM: tl.constexpr):
    i, j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), SUM)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        size = tl.abs(_rows(a, i, d, M, D)[:, None] - _rows(b, j, d, N, D)[None])
        total += tl.sum(size if P == 1 else size * size, 2).to(SUM)
    total = total.to(tl.float32)
    mask = (i[:, None] < M) & (j < N)
    tl.store(out + i[:, None] * N + j, total if P == 1 else tl.sqrt(total), mask=mask)


@triton.jit
def _cdist_backward(a, b, grad, distances, out, M, N, D, EPS, P: tl.constexpr, SUM: tl.constexpr):
    i, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), SUM)
    for start in range(0, N, BLOCK):
        j = start + tl.arange(0, BLOCK)
        difference = _rows(a, i, d, M, D)[:, None] - _rows(b, j, d, N, D)[None]
        if P == 1:
            slope = tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, 0.0))
        else:
            distance = _rows(distances, i, j, M, N)[:, :, None]
            slope = tl.where(distance == 0, 0.0, difference / (distance + EPS))
        total += tl.sum(slope * _rows(grad, i, j, M, N)[:, :, None], 1).to(SUM)
    tl.store(out + i[:, None] * D + d, total, mask=(i[:, None] < M) & (d < D))


class Cdist(torch.autograd.Function):
    """Its wrong formula guards the gradient's division with an eps."""

    @staticmethod
    def forward(ctx, a, b, p, fault):
        a, b, (M, D), N = a.contiguous(), b.contiguous(), a.shape, len(b)
        out = a.new_empty(M, N, dtype=torch.float32)
        grid = triton.cdiv(M, 16), triton.cdiv(N, 16)
        _cdist[grid](a, b, out, M, N, D, p, _sum_dtype(a, fault == "forward sum"))
        ctx.save_for_backward(a, b, out)
        ctx.p, ctx.fault = p, fault
        return out.to(a.dtype, copy=True)

    @staticmethod
    def backward(ctx, grad):
        def of_first(a, b, grad, distances):
            out, (M, D) = torch.empty_like(a), a.shape
            tensors = a, b, grad.contiguous(), distances.contiguous(), out
            eps, dtype = 1e-3 * (ctx.fault == "formula"), _sum_dtype(a, ctx.fault == "backward sum")
            _cdist_backward[triton.cdiv(M, 16), triton.cdiv(D, 16)](*tensors, M, len(b), D, eps, ctx.p, dtype)
            return out

        a, b, distances = ctx.saved_tensors
        return of_first(a, b, grad, distances), of_first(b, a, grad.T, distances.T), None, None


def cdist(a, b, p):
    return torch.cdist(a, b, p, "donot_use_mm_for_euclid_dist")


@triton.jit
def _bag(table, indices, offsets, out, sizes, D, COUNTS_PADDING: tl.constexpr, SUM: tl.constexpr):
    bag, d = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64)
    first, end = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    total, size = tl.zeros((64,), SUM), 0
    for start in range(first, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        rows = tl.load(indices + places, mask=places < end, other=0)
        terms = tl.load(table + rows[:, None] * D + d, mask=(rows[:, None] != 0) & (d < D), other=0)
        total += tl.sum(terms.to(tl.float32), 0).to(SUM)
        size += tl.sum((places < end if COUNTS_PADDING else rows != 0).to(tl.int32))
    tl.store(out + bag * D + d, total / tl.maximum(size, 1), mask=d < D)
    tl.store(sizes + bag, tl.maximum(size, 1), mask=tl.program_id(1) == 0)


@triton.jit
def _bag_backward(grad, indices, offsets, sizes, out, D):
    bag, d = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64)
    first, end = tl.load(offsets + bag), tl.load(offsets + bag + 1)
    share = tl.load(grad + bag * D + d, mask=d < D).to(tl.float32) / tl.load(sizes + bag)
    for start in range(first, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        rows = tl.load(indices + places, mask=places < end, other=0)[:, None]
        terms = tl.broadcast_to(share[None].to(out.dtype.element_ty), (BLOCK, 64))
        tl.atomic_add(out + rows * D + d, terms, mask=(rows != 0) & (d < D))


class MeanBag(torch.autograd.Function):
    """Row 0 is padding. Its wrong formula counts that in the mean."""

    @staticmethod
    def forward(ctx, table, indices, offsets, fault):
        bags, D = len(offsets) - 1, table.shape[1]
        out, sizes = table.new_empty(bags, D), offsets.new_empty(bags)
        tensors, dtype = (table.contiguous(), indices, offsets), _sum_dtype(table, fault == "forward sum")
        _bag[bags, triton.cdiv(D, 64)](*tensors, out, sizes, D, fault == "formula", dtype)
        ctx.save_for_backward(indices, offsets, sizes)
        ctx.shape, ctx.fault = table.shape, fault
        return out

    @staticmethod
    def backward(ctx, grad):
        out = grad.new_zeros(ctx.shape, dtype=grad.dtype if ctx.fault == "backward sum" else torch.float32)
        bags, D = grad.shape
        _bag_backward[bags, triton.cdiv(D, 64)](grad.contiguous(), *ctx.saved_tensors, out, D)
        return out.to(grad.dtype), None, None, None


def mean_bag(table, indices, offsets):
    return F.embedding_bag(
        indices, table, offsets.long(), mode="mean", include_last_offset=True, padding_idx=0
    )


@triton.jit
def _dft(x, out, GIVEN, WANTED, N, SIGN: tl.constexpr, SUM: tl.constexpr):
    """The first WANTED results of an N-point transform of GIVEN complex values, and then zeros."""
    row, k = tl.program_id(0), tl.program_id(1) * 32 + tl.arange(0, 32)
    real, imag = tl.zeros((32,), SUM), tl.zeros((32,), SUM)
    for start in range(0, GIVEN, 32):
        j = start + tl.arange(0, 32)
        at = x + (row * GIVEN + j) * 2
        a = tl.load(at, mask=j < GIVEN, other=0).to(tl.float32)
        b = tl.load(at + 1, mask=j < GIVEN, other=0).to(tl.float32)
        angle = (k[:, None].to(tl.int64) * j % N).to(tl.float32) * (SIGN * TAU / N)
        cos, sin = tl.cos(angle), tl.sin(angle)
        real += tl.sum(a * cos - b * sin, 1).to(SUM)
        imag += tl.sum(a * sin + b * cos, 1).to(SUM)
    tl.store(out + (row * WANTED + k) * 2, real, mask=k < WANTED)
    tl.store(out + (row * WANTED + k) * 2 + 1, imag, mask=k < WANTED)


class Dft(torch.autograd.Function):
    """Of fp32 [rows, points, 2]. `sums` are the dtypes of the forward and the backward pass's sums."""

    @staticmethod
    def forward(ctx, x, wanted, n, sign, sums):
        ctx.adjoint = x.shape[1], n, -sign, sums[::-1]
        out = x.new_empty(len(x), wanted, 2)
        _dft[len(x), triton.cdiv(wanted, 32)](x.contiguous(), out, x.shape[1], wanted, n, sign, sums[0])
        return out

    @staticmethod
    def backward(ctx, grad):
        return Dft.apply(grad, *ctx.adjoint), None, None, None, None


def fft_convolution(x, taps):
    n = 2 * x.shape[-1]
    spectrum = torch.fft.rfft(x.float(), n) * torch.fft.rfft(taps.float(), n)
    return torch.fft.irfft(spectrum, n)[..., : n // 2].to(x.dtype)


def convolve(x, taps, fault):
    """Its wrong formula counts the highest frequency twice."""
    length, sums = x.shape[1], [_sum_dtype(x, fault == f"{side} sum") for side in ("forward", "backward")]
    pairs = F.pad(torch.cat([x, taps[None]]).float()[..., None], (0, 1))
    spectra = torch.view_as_complex(Dft.apply(pairs, length + 1, 2 * length, -1, sums))
    copies = torch.full([length + 1], 2.0, device=x.device)
    copies[0], copies[-1] = 1, 1 + (fault == "formula")
    product = torch.view_as_real(spectra[:-1] * spectra[-1] * copies)
    return (Dft.apply(product, length, 2 * length, 1, sums)[..., 0] / (2 * length)).to(x.dtype)


@triton.jit
def _position(grid, points, P, size):
    """The pixel below each point on one axis, and how far the point is past it."""
    position = ((tl.load(grid + points * 2, mask=points < P, other=0).to(tl.float32) + 1) * size - 1) / 2
    below = tl.floor(position)
    return tl.clamp(below, -2.0, size + 1.0).to(tl.int32), position - below


@triton.jit
def _sample(
    image, grid, out, of_image, of_grid, C, H, W, P, STRETCH, BACKWARD: tl.constexpr, SUM: tl.constexpr
):
    """Forward it writes `out`, and backward that is the upstream gradient."""
    points = tl.program_id(0) * 64 + tl.arange(0, 64)
    (left, s), (top, t) = _position(grid, points, P, W), _position(grid + 1, points, P, H)
    by_x, by_y = tl.zeros((64,), SUM), tl.zeros((64,), SUM)
    for start in range(0, C, BLOCK):
        channels = start + tl.arange(0, BLOCK)[:, None]
        at, is_real = out + channels * P + points, (channels < C) & (points < P)
        result = (
            tl.load(at, mask=is_real, other=0).to(tl.float32)
            if BACKWARD
            else tl.zeros((BLOCK, 64), tl.float32)
        )
        for corner in tl.static_range(4):
            x, y = left + corner % 2, top + corner // 2
            across, down = s if corner % 2 else 1 - s, t if corner // 2 else 1 - t
            pixel, mask = (channels * H + y) * W + x, is_real & (x >= 0) & (x < W) & (y >= 0) & (y < H)
            value = tl.load(image + pixel, mask=mask, other=0).to(tl.float32)
            if BACKWARD:
                tl.atomic_add(of_image + pixel, (result * across * down).to(SUM), mask=mask)
                total = tl.sum(value * result, 0)
                by_x += (total * down * (corner % 2 * 2 - 1)).to(SUM)
                by_y += (total * across * (corner // 2 * 2 - 1)).to(SUM)
            else:
                result += value * across * down
        if not BACKWARD:
            tl.store(at, result, mask=is_real)
    if BACKWARD:
        tl.store(of_grid + points * 2, by_x * ((W + STRETCH) / 2), mask=points < P)
        tl.store(of_grid + points * 2 + 1, by_y * ((H + STRETCH) / 2), mask=points < P)


class Bilinear(torch.autograd.Function):
    """With zeros around the image. Its wrong formula scales the grid's gradient as for aligned corners."""

    @staticmethod
    def forward(ctx, image, grid, fault):
        image, grid, P = image.contiguous(), grid.contiguous(), grid.shape[1:3].numel()
        out = image.new_empty(*image.shape[:2], *grid.shape[1:3])
        _sample[(triton.cdiv(P, 64),)](
            image, grid, out, None, None, *image.shape[1:], P, 0, False, tl.float32
        )
        ctx.save_for_backward(image, grid)
        ctx.fault = fault
        return out

    @staticmethod
    def backward(ctx, grad):
        (image, grid), P, is_narrow = ctx.saved_tensors, grad.shape[2:].numel(), ctx.fault == "backward sum"
        of_image = image.new_zeros(image.shape, dtype=image.dtype if is_narrow else torch.float32)
        tensors = image, grid, grad.contiguous(), of_image, (of_grid := grid.new_empty(grid.shape))
        options = -int(ctx.fault == "formula"), True, _sum_dtype(image, is_narrow)
        _sample[(triton.cdiv(P, 64),)](*tensors, *image.shape[1:], P, *options)
        return of_image.to(image.dtype), of_grid, None


def bilinear(image, grid):
    return F.grid_sample(image, grid, align_corners=False)


BAGS = {"table": "V D", "indices": kv.Index("T", below="V"), "offsets": kv.CuSeqlens("B", total="T")}
# The kernel with a given fault, its reference, and their arguments.
OPS = {
    "cdist": (
        lambda fault: lambda a, b, p: Cdist.apply(a, b, p, fault),
        cdist,
        {"a": "M D", "b": "N D", "p": [2, 1]},
    ),
    "embedding_bag": (
        lambda fault: lambda table, indices, offsets: MeanBag.apply(table, indices, offsets, fault),
        mean_bag,
        BAGS,
    ),
    "fft": (
        lambda fault: lambda x, taps: convolve(x, taps, fault),
        fft_convolution,
        {"x": "B L", "taps": "L"},
    ),
    "grid_sample": (
        lambda fault: lambda image, grid: Bilinear.apply(image, grid, fault),
        bilinear,
        {"image": "1 C H W", "grid": "1 Y X 2"},
    ),
}
