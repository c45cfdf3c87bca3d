"""`(u @ phi) * rms(u)` in fp32, for a thin phi, and its gradients."""

import math

import torch
import triton
import triton.language as tl

from kverify.kernels._operands import cdiv
from kverify.kernels._tiles import load_column, load_narrow, load_tile, my_rows, store_tile

_TILE = 32
_FORWARD_TILE = 16, 128  # of u
_PHI_TILE = 16, 256
_PROGRAMS = 1056  # for phi's gradient: eight for each multiprocessor
_COUNTS = ["n_rows", "n_out"]


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    u_ptr: tl.tensor,
    phi_ptr: tl.tensor,
    m_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_out: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    UNIT: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    n_out = n_out // UNIT * UNIT  # the same, but now the compiler can read rows of 24 in 16-byte pieces
    rows, part = my_rows(tl.cdiv(n_out, TILE), BLOCK_ROWS)
    outs = part * TILE + tl.arange(0, TILE)
    products, squares = (
        tl.zeros([BLOCK_ROWS, TILE], tl.float32),
        tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32),
    )
    for start in range(0, width, BLOCK_COLS):
        cols = (start + tl.arange(0, BLOCK_COLS)).to(tl.int64)
        u = load_narrow(u_ptr, width, rows, cols, n_rows, width)
        phi = load_narrow(phi_ptr, n_out, cols, outs, width, n_out)
        products = tl.dot(u, phi, products, input_precision="ieee")
        squares += u.to(tl.float32) * u
    rms = tl.rsqrt(tl.sum(squares, 1) / width + eps)
    store_tile(m_ptr, products * rms[:, None], n_out, rows, outs, n_rows, n_out)
    tl.store(rms_ptr + rows, rms, (rows < n_rows) & (part == 0))


@triton.jit(do_not_specialize=_COUNTS)
def _backward(
    u_ptr: tl.tensor,
    phi_ptr: tl.tensor,
    m_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    dm_ptr: tl.tensor,
    du_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_out: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    rows, part = my_rows(tl.cdiv(width, TILE), TILE)
    cols = part * TILE + tl.arange(0, TILE)
    direct, along = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, n_out, TILE):
        outs = start + tl.arange(0, TILE)
        dm = load_tile(dm_ptr, n_out, rows, outs, n_rows, n_out)
        phi = load_tile(phi_ptr, n_out, cols, outs, width, n_out)
        direct = tl.dot(dm, tl.trans(phi), direct, input_precision="tf32x3")
        along += tl.sum(dm * load_tile(m_ptr, n_out, rows, outs, n_rows, n_out), 1)
    rms = load_column(rms_ptr, rows, n_rows)
    normed = load_tile(u_ptr, width, rows, cols, n_rows, width) * rms
    store_tile(du_ptr, (direct - normed * along[:, None] / width) * rms, width, rows, cols, n_rows, width)


@triton.jit(do_not_specialize=_COUNTS)
def _backward_phi(
    u_ptr: tl.tensor,
    rms_ptr: tl.tensor,
    dm_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_rows: tl.tensor,
    n_out: tl.tensor,
    width: tl.tensor,
    OUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    cols, part = my_rows(tl.cdiv(n_out, OUTS), BLOCK_COLS)
    outs, split = part * OUTS + tl.arange(0, OUTS), tl.program_id(1).to(tl.int64)
    total = tl.zeros([OUTS, BLOCK_COLS], tl.float32)
    for start in range(split * BLOCK_ROWS, n_rows, tl.num_programs(1) * BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        dm = load_tile(dm_ptr, n_out, rows, outs, n_rows, n_out) * load_column(rms_ptr, rows, n_rows)
        u = load_tile(u_ptr, width, rows, cols, n_rows, width)
        total = tl.dot(tl.trans(dm), u, total, input_precision="ieee")
    store_tile(partial_ptr + split * width * n_out, tl.trans(total), n_out, cols, outs, width, n_out)


def project(u: torch.Tensor, phi: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Also returns rms(u). Both arguments are dense."""
    (n_rows, width), n_out = u.shape, phi.shape[1]
    m, rms = u.new_empty(n_rows, n_out, dtype=torch.float32), u.new_empty(n_rows, dtype=torch.float32)
    if u.dtype != phi.dtype:
        u, phi = u.float(), phi.float()
    _forward[(cdiv(n_rows, _FORWARD_TILE[0]) * cdiv(n_out, _TILE),)](
        u, phi, m, rms, n_rows, n_out, width, eps, math.gcd(n_out, 8), _TILE, *_FORWARD_TILE
    )
    return m, rms


def gradient_of_u(
    u: torch.Tensor, phi: torch.Tensor, m: torch.Tensor, rms: torch.Tensor, dm: torch.Tensor
) -> torch.Tensor:
    du, (n_rows, width) = torch.empty_like(u), u.shape
    _backward[(cdiv(n_rows, _TILE) * cdiv(width, _TILE),)](u, phi, m, rms, dm, du, *m.shape, width, _TILE)
    return du


def gradient_of_phi(u: torch.Tensor, rms: torch.Tensor, dm: torch.Tensor) -> torch.Tensor:
    (n_rows, width), n_out = u.shape, dm.shape[1]
    outs = 16 if n_out <= 16 else _TILE
    tiles = cdiv(width, _PHI_TILE[1]) * cdiv(n_out, outs)
    partials = dm.new_empty(min(cdiv(n_rows, 4 * _PHI_TILE[0]), cdiv(_PROGRAMS, tiles or 1)), width, n_out)
    _backward_phi[(tiles, len(partials))](u, rms, dm, partials, n_rows, n_out, width, outs, *_PHI_TILE)
    return partials.sum(0)
