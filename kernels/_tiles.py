"""Tiles of rows and columns, read in fp32."""

import triton
import triton.language as tl


@triton.jit
def load_narrow(
    ptr: tl.tensor,
    stride_row: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
) -> tl.tensor:
    """Zeros outside the tensor. `rows` is int64 wherever the tensor may be large."""
    mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    return tl.load(ptr + rows[:, None] * stride_row + cols[None, :], mask, other=0.0)


@triton.jit
def load_tile(
    ptr: tl.tensor,
    stride_row: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
) -> tl.tensor:
    return load_narrow(ptr, stride_row, rows, cols, n_rows, n_cols).to(tl.float32)


@triton.jit
def store_tile(
    ptr: tl.tensor,
    values: tl.tensor,
    stride_row: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
) -> None:
    mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    tl.store(ptr + rows[:, None] * stride_row + cols[None, :], values, mask)


@triton.jit
def load_column(ptr: tl.tensor, rows: tl.tensor, n_rows: tl.tensor) -> tl.tensor:
    """One number for each row, as [rows, 1]."""
    return tl.load(ptr + rows, rows < n_rows, other=0.0).to(tl.float32)[:, None]


@triton.jit
def load_row(ptr: tl.tensor, cols: tl.tensor, n_cols: tl.tensor) -> tl.tensor:
    """One number for each column, as [1, cols]."""
    return tl.load(ptr + cols, cols < n_cols, other=0.0).to(tl.float32)[None, :]


@triton.jit
def my_rows(count: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    """This program's rows, and which of the `count` programs on them it is. Neighbours share the cache."""
    program = tl.program_id(0).to(tl.int64)
    return program // count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), program % count
