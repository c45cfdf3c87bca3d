"""Lightning attention's decode step. It reads the state once and writes it once, and copies nothing."""

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels._operands import cdiv, require, require_floats, require_no_gradient, require_shapes

_BLOCK = 32
# The state is nearly all the traffic. Knowing more of the small tensors would gain nothing but compiles.
_STRIDES = [f"{name}_{axis}" for name in ("q", "k", "v", "out") for axis in ("batch", "head", "channel")]


@triton.jit(
    do_not_specialize=[*_STRIDES, "slope_head", "n_heads", "key_size"],
    do_not_specialize_on_alignment=["q_ptr", "k_ptr", "v_ptr", "slope_ptr", "out_ptr"],
)
def _step(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    state_ptr: tl.tensor,
    new_ptr: tl.tensor,
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_channel: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_channel: tl.tensor,
    v_batch: tl.tensor,
    v_head: tl.tensor,
    v_channel: tl.tensor,
    out_batch: tl.tensor,
    out_head: tl.tensor,
    out_channel: tl.tensor,
    slope_head: tl.tensor,
    state_strides: tl.tuple,
    new_strides: tl.tuple,
    n_heads: tl.tensor,
    key_size: tl.tensor,
    value_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program owns a strip of columns of one head's state, so its part of `out` needs no other's."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(value_size, BLOCK)
    batch, head = program // strips // n_heads, program // strips % n_heads
    cols = program % strips * BLOCK + tl.arange(0, BLOCK)
    decay = tl.exp(-tl.load(slope_ptr + head * slope_head).to(tl.float32))
    v = tl.load(v_ptr + batch * v_batch + head * v_head + cols * v_channel, cols < value_size, other=0.0)
    state_ptr += batch * state_strides[0] + head * state_strides[1] + cols[None, :] * state_strides[3]
    new_ptr += batch * new_strides[0] + head * new_strides[1] + cols[None, :] * new_strides[3]
    out = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, key_size, BLOCK):
        rows = (start + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
        q = tl.load(q_ptr + batch * q_batch + head * q_head + rows * q_channel, rows < key_size, other=0.0)
        k = tl.load(k_ptr + batch * k_batch + head * k_head + rows * k_channel, rows < key_size, other=0.0)
        mask = (rows < key_size) & (cols[None, :] < value_size)
        state = tl.load(state_ptr + rows * state_strides[2], mask, other=0.0)
        state = decay * state + k.to(tl.float32) * v.to(tl.float32)[None, :]
        tl.store(new_ptr + rows * new_strides[2], state, mask)
        out += tl.where(mask, q.to(tl.float32) * state, 0.0)
    tl.store(
        out_ptr + batch * out_batch + head * out_head + cols * out_channel, tl.sum(out, 0), cols < value_size
    )


@kv.implements(
    references.lightning_decode,
    args={
        "out": kv.Buffer("B H 1 E", result="out.0"),
        "new_state": kv.Buffer("B H D E", result="out.1", dtype=torch.float32),
    },
    precision="fused",
)
def lightning_decode_into(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    state: torch.Tensor,
    slope: torch.Tensor,
    out: torch.Tensor,
    new_state: torch.Tensor,
) -> None:
    """`lightning_decode`, into the caller's buffers. `new_state` may be `state` itself."""
    require_floats(q=q, k=k, v=v, state=state, slope=slope, out=out, new_state=new_state)
    require_no_gradient("lightning_decode", q, k, v, state, slope)
    require(state.ndim == 4, "state must be [B, H, D, E], not {}", state)
    require(state.dtype == new_state.dtype == torch.float32, "state and new_state must be float32")
    batch, n_heads, key_size, value_size = state.shape
    keys, values = (batch, n_heads, 1, key_size), (batch, n_heads, 1, value_size)
    require_shapes(q=(q, keys), k=(k, keys), v=(v, values), slope=(slope, (n_heads, 1, 1)))
    require_shapes(out=(out, values), new_state=(new_state, state.shape))
    _step[(batch * n_heads * cdiv(value_size, _BLOCK),)](
        *(q, k, v, out, slope, state, new_state),
        *(x.stride(axis) for x in (q, k, v, out) for axis in (0, 1, 3)),
        *(slope.stride(0), state.stride(), new_state.stride()),
        *(n_heads, key_size, value_size, _BLOCK),
        num_warps=1,  # each thread then has eight loads in flight
    )


@kv.implements(references.lightning_decode, precision="fused")
def lightning_decode(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, state: torch.Tensor, slope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `q new_state`, and the fp32 `new_state = exp(-slope) * state + k^T v`. Forward only."""
    out, new_state = q.new_empty(v.shape), state.new_empty(state.shape)
    lightning_decode_into(q, k, v, state, slope, out, new_state)
    return out, new_state


@kv.implements(references.lightning_decode_steps, precision="fused")
def lightning_decode_steps(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, state: torch.Tensor, slope: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One step for each of the T rows of q, k and v. Returns every step's result, and the last state."""
    require(
        q.ndim == k.ndim == v.ndim == 4 and q.shape[2] == k.shape[2] == v.shape[2] > 0,
        "q, k and v need the same steps, not {}, {} and {}",
        *(q, k, v),
    )
    out, new_state = q.new_empty(v.shape), state.new_empty(state.shape)
    for q_t, k_t, v_t, out_t in zip(*(x.split(1, 2) for x in (q, k, v, out)), strict=True):
        lightning_decode_into(q_t, k_t, v_t, state, slope, out_t, new_state)
        state = new_state
    return out, new_state
