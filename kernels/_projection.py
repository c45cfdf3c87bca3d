"""`(u @ phi) * rms(u)` in fp32, for a thin phi, and its gradients."""

import torch
import triton
import triton.language as tl

from kverify.kernels._tiles import load_column, load_tile, my_rows, store_tile

_TILE = 32
_MAX_PARTIALS = 64  # of phi's gradient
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
    TILE: tl.constexpr,
) -> None:
    rows, part = my_rows(tl.cdiv(n_out, TILE), TILE)
    outs = part * TILE + tl.arange(0, TILE)
    products, squares = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, width, TILE):
        cols = (start + tl.arange(0, TILE)).to(tl.int64)
        u = load_tile(u_ptr, width, rows, cols, n_rows, width)
        products = tl.dot(
            u, load_tile(phi_ptr, n_out, cols, outs, width, n_out), products, input_precision="ieee"
        )
        squares += u * u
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
        direct = tl.dot(dm, tl.trans(phi), direct, input_precision="ieee")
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
    TILE: tl.constexpr,
) -> None:
    cols, part = my_rows(tl.cdiv(n_out, TILE), TILE)
    outs, split = part * TILE + tl.arange(0, TILE), tl.program_id(1).to(tl.int64)
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(split * TILE, n_rows, tl.num_programs(1) * TILE):
        rows = start + tl.arange(0, TILE)
        normed = load_tile(u_ptr, width, rows, cols, n_rows, width) * load_column(rms_ptr, rows, n_rows)
        dm = load_tile(dm_ptr, n_out, rows, outs, n_rows, n_out)
        total = tl.dot(tl.trans(normed), dm, total, input_precision="ieee")
    store_tile(partial_ptr + split * width * n_out, total, n_out, cols, outs, width, n_out)


def _tiles(*sizes: int) -> int:
    return int(triton.cdiv(sizes[0], _TILE) * triton.cdiv(sizes[1], _TILE))


def project(u: torch.Tensor, phi: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Also returns rms(u). Both arguments are dense."""
    (n_rows, width), n_out = u.shape, phi.shape[1]
    m, rms = u.new_empty(n_rows, n_out, dtype=torch.float32), u.new_empty(n_rows, dtype=torch.float32)
    _forward[(_tiles(n_rows, n_out),)](u, phi, m, rms, n_rows, n_out, width, eps, _TILE)
    return m, rms


def gradient_of_u(
    u: torch.Tensor, phi: torch.Tensor, m: torch.Tensor, rms: torch.Tensor, dm: torch.Tensor
) -> torch.Tensor:
    du = torch.empty_like(u)
    _backward[(_tiles(*u.shape),)](u, phi, m, rms, dm, du, *m.shape, u.shape[1], _TILE)
    return du


def gradient_of_phi(u: torch.Tensor, rms: torch.Tensor, dm: torch.Tensor) -> torch.Tensor:
    (n_rows, width), n_out = u.shape, dm.shape[1]
    partials = dm.new_empty(min(triton.cdiv(n_rows, 4 * _TILE), _MAX_PARTIALS), width, n_out)
    _backward_phi[(_tiles(width, n_out), len(partials))](u, rms, dm, partials, n_rows, n_out, width, _TILE)
    return partials.sum(0)
