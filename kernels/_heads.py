"""What the attention kernels share: tensors of [B, M, H, channels], read a block of rows at a time."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kverify as kv
from kverify.kernels._operands import require, require_floats, require_integers

MAX_CHANNELS = 256
LIMITS = {"K": kv.Dim(at_most=MAX_CHANNELS), "Kv": kv.Dim(at_most=MAX_CHANNELS)}
SQUARE_LIMITS = {"D": kv.Dim(at_most=MAX_CHANNELS)}
LOG2_E = tl.constexpr(1.4426950408889634)
# Sizes change from call to call, and knowing more of them would gain nothing but compiles.
UNSPECIALISED = ["n_heads", "n_queries", "n_keys"]


@triton.jit
def load_rows(
    ptr: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    start = ptr + batch * strides[0] + head * strides[2]
    offsets = rows.to(tl.int64)[:, None] * strides[1] + tl.arange(0, CHANNELS)[None, :]
    return tl.load(start + offsets, rows[:, None] < n_rows, other=0.0)


@triton.jit
def store_rows(
    ptr: tl.tensor,
    values: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    n_heads: tl.tensor,
    rows: tl.tensor,
    n_rows: tl.tensor,
) -> None:
    """Into a dense tensor."""
    CHANNELS: tl.constexpr = values.shape[1]
    offsets = ((batch * n_rows + rows[:, None]) * n_heads + head) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    tl.store(ptr + offsets, values, rows[:, None] < n_rows)


@triton.jit
def my_block(n_rows: tl.tensor, n_heads: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's batch, head and first row. Only a grid's first axis may pass 65,535 programs."""
    blocks = tl.cdiv(n_rows, BLOCK)
    pair = (tl.program_id(0) // blocks).to(tl.int64)
    return pair // n_heads, pair % n_heads, tl.program_id(0) % blocks * BLOCK


@triton.jit
def is_visible(queries: tl.tensor, keys: tl.tensor, n_keys: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    visible = keys < n_keys
    if CAUSAL:
        visible = visible & (keys <= queries)
    return visible


def validate(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    require_floats(q=q, k=k, v=v)
    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    require(
        q.ndim == k.ndim == v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and k.shape == (q.shape[0], k.shape[1], *q.shape[2:]),
        f"expected q [B, Mq, H, K], k [B, Mkv, H, K] and v [B, Mkv, H, Kv], not {shapes}",
    )
    require(
        q.dtype == k.dtype == v.dtype,
        f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}",
    )
    require(
        0 < q.shape[3] <= MAX_CHANNELS and v.shape[3] <= MAX_CHANNELS,
        f"head sizes run from 1 to {MAX_CHANNELS}: {shapes}",
    )


def channels_for(q: torch.Tensor, v: torch.Tensor) -> int:
    """A dot needs a power of two from 16."""
    return int(triton.next_power_of_2(max(q.shape[3], v.shape[3], 16)))


def aligned(x: torch.Tensor, channels: int) -> torch.Tensor:
    """With zeros up to `channels`, and rows that 16-byte loads can read. The usual tensors need no copy."""
    if (
        x.shape[3] == channels
        and x.stride(3) == 1
        and not any(n % 16 for n in (x.data_ptr(), *x.stride()[:3]))
    ):
        return x
    return F.pad(x, (0, channels - x.shape[3])).clone(memory_format=torch.contiguous_format)


def block_size(x: torch.Tensor, n_rows: int) -> int:
    """The rows of a tile. Wide or fp32 heads take fewer, to fit the registers, and so do short sequences."""
    if n_rows <= 16:
        return 16
    return 32 if x.dtype == torch.float32 or x.shape[3] > 128 else 64


def padded_operands(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, seqlens: torch.Tensor
) -> list[torch.Tensor]:
    """Tensors of [B, H, N, D], seen as [B, N, H, channels]."""
    require_integers(seqlens=seqlens)
    require(
        q.ndim == 4 and q.shape == k.shape == v.shape and seqlens.shape == q.shape[:1],
        "expected q, k and v of one shape [B, H, N, D], and seqlens [B], not "
        + ", ".join(str(tuple(x.shape)) for x in (q, k, v, seqlens)),
    )
    validate(q, k, v)
    return [aligned(x.transpose(1, 2), channels_for(q, v)) for x in (q, k, v)]
