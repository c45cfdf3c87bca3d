"""Random kernels. Each takes the name of a fault to have, and is right with none."""

import itertools
import random

import torch
import triton
import triton.language as tl


def new_seed():
    return int(torch.randint(2**30, ()))


@triton.jit
def _dropout(x_ptr, y_ptr, N, row_stride, step, p, seed, start, FAULT: tl.constexpr):
    row, lane = tl.program_id(0), tl.arange(0, 128)
    column = tl.program_id(1) * 128 + lane
    where = row * row_stride + column * step
    x = tl.load(x_ptr + where, column < N, 0.0).to(tl.float32)
    offset = start + row * N + column
    if FAULT == "rows":
        offset = column
    if FAULT == "tiles":
        offset = row * N + lane
    if FAULT == "strides":
        offset = where
    draw = tl.rand(seed, offset)
    if FAULT == "bf16 draws":
        draw = draw.to(tl.bfloat16, fp_downcast_rounding="rtz").to(tl.float32)
    kept = draw < 1 - (p + 0.01 if FAULT == "rate" else p)
    if FAULT == "last column":
        kept |= column == N - 1
    scale = (1.001 if FAULT == "scale" else 1.0) / (1 - p)
    tl.store(y_ptr + row * N + column, tl.where(kept, x * scale, 0.0), column < N)


def seeded_dropout(x, p, seed, fault="", start=0):
    rows, y = x.reshape(-1, x.shape[-1]), x.new_empty(x.shape)
    grid = (len(rows), triton.cdiv(x.shape[-1], 128))
    _dropout[grid](rows, y, x.shape[-1], *rows.stride(), p, seed, start, fault)
    return y


_STARTS = itertools.count(0, 40)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, fault):
        seeds = {
            "constant seed": lambda: 7,
            "python seed": lambda: random.getrandbits(30),
            "overlap": lambda: 7,
        }
        ctx.call = p, seeds.get(fault, new_seed)(), fault, next(_STARTS) % 2**20 if fault == "overlap" else 0
        return seeded_dropout(x, *ctx.call)

    @staticmethod
    def backward(ctx, grad):
        p, seed, fault, start = ctx.call
        return seeded_dropout(grad, p, seed + (fault == "another mask"), fault, start), None, None


def dropout(fault=""):
    return lambda x, p: _Dropout.apply(x, p, fault)


@triton.jit
def _attention_tile(
    q_ptr, k_ptr, v_ptr, T, D, p, seed, FAULT: tl.constexpr, B: tl.constexpr, E: tl.constexpr
):
    head, t, d = tl.program_id(0), tl.arange(0, B), tl.arange(0, E)
    at, inside = head * T * D + t[:, None] * D + d[None, :], (t[:, None] < T) & (d[None, :] < D)
    q = tl.load(q_ptr + at, inside, 0.0).to(tl.float32)
    k = tl.load(k_ptr + at, inside, 0.0).to(tl.float32)
    v = tl.load(v_ptr + at, inside, 0.0).to(tl.float32)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") / tl.sqrt(D * 1.0)
    scores = tl.where(t[None, :] < T, scores, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    first = 0 if FAULT == "heads" else head * T * T
    kept = tl.rand(seed, first + t[:, None] * T + t[None, :]) > p
    return at, inside, q, k, v, weights / tl.sum(weights, 1)[:, None], tl.where(kept, 1 / (1 - p), 0.0)


@triton.jit
def _attention(
    q_ptr, k_ptr, v_ptr, o_ptr, T, D, p, seed, FAULT: tl.constexpr, B: tl.constexpr, E: tl.constexpr
):
    at, inside, _, _, v, weights, mask = _attention_tile(q_ptr, k_ptr, v_ptr, T, D, p, seed, FAULT, B, E)
    tl.store(o_ptr + at, tl.dot(weights * mask, v, input_precision="ieee"), inside)


@triton.jit
def _attention_backward(
    q_ptr, k_ptr, v_ptr, g_ptr, dq_ptr, dk_ptr, dv_ptr, T, D, p, seed,
    FAULT: tl.constexpr, B: tl.constexpr, E: tl.constexpr,
):  # fmt: skip
    at, inside, q, k, v, weights, mask = _attention_tile(q_ptr, k_ptr, v_ptr, T, D, p, seed, FAULT, B, E)
    g = tl.load(g_ptr + at, inside, 0.0).to(tl.float32)
    tl.store(dv_ptr + at, tl.dot(tl.trans(weights * mask), g, input_precision="ieee"), inside)
    dp = tl.dot(g, tl.trans(v), input_precision="ieee") * (tl.trans(mask) if FAULT == "transposed" else mask)
    ds = weights * (dp - tl.sum(dp * weights, 1)[:, None]) / tl.sqrt(D * 1.0)
    tl.store(dq_ptr + at, tl.dot(ds, k, input_precision="ieee"), inside)
    tl.store(dk_ptr + at, tl.dot(tl.trans(ds), q, input_precision="ieee"), inside)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, p, fault):
        ctx.save_for_backward(*(inputs := [x.contiguous() for x in (q, k, v)]))
        ctx.call = *q.shape[1:], p, new_seed(), fault, 32, 32
        _attention[(len(q),)](*inputs, out := q.new_empty(q.shape), *ctx.call)
        return out

    @staticmethod
    def backward(ctx, grad):
        gradients = [grad.new_empty(grad.shape) for _ in range(3)]
        _attention_backward[(len(grad),)](*ctx.saved_tensors, grad.contiguous(), *gradients, *ctx.call)
        return *gradients, None, None


def attention(fault=""):
    """For up to 32 tokens and channels."""
    return lambda q, k, v, p: _Attention.apply(q, k, v, p, fault)


@triton.jit
def _gumbel(logits_ptr, out_ptr, V, temperature, seed, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, token = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * V + token, token < V, -float("inf")).to(tl.float32)
    draw = 1 - tl.rand(seed, token if FAULT == "rows" else row * V + token)
    if FAULT != "unclamped":
        draw = tl.minimum(draw, 1 - 2**-24)
    noise = -tl.log(-tl.log(draw)) * (1.1 if FAULT == "too hot" else 1.0)
    scaled = (logits - tl.max(logits)) / temperature
    tl.store(out_ptr + row, tl.argmax(tl.where(token < V, scaled + noise, -float("inf")), 0))


@triton.jit
def _inverse_cdf(logits_ptr, out_ptr, V, temperature, seed, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, token = tl.program_id(0), tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + row * V + token, token < V, -float("inf")).to(tl.float32)
    weights = tl.exp((logits - tl.max(logits)) / temperature)
    sums = tl.cumsum(weights / tl.sum(weights), 0)
    found = tl.sum((sums <= tl.rand(seed, row)).to(tl.int32))
    last = V if FAULT == "past the end" else tl.max(tl.where(weights > 0, token, 0))
    tl.store(out_ptr + row, tl.minimum(found, last))


def sampler(fault="", by_sums=False):
    def sample(logits, temperature=1.0):
        out, size = logits.new_empty(len(logits), dtype=torch.int64), logits.shape[1]
        kernel, block = _inverse_cdf if by_sums else _gumbel, triton.next_power_of_2(size)
        kernel[(len(out),)](logits.contiguous(), out, size, temperature, new_seed(), fault, block)
        return out

    return sample


def top_k_sampler(fault=""):
    def sample(logits, k, temperature):
        least = logits.topk(min(k + (fault == "one more"), logits.shape[-1])).values[:, -1:]
        return sampler()(logits.masked_fill(logits < least, -torch.inf), temperature)

    return sample


def top_p_sampler(fault=""):
    def sample(logits, p, temperature):
        ordered, tokens = logits.float().sort(descending=True)
        shares = ((ordered - ordered[:, :1]) / temperature).softmax(-1)
        is_cut = shares.cumsum(-1) - (0 if fault == "one fewer" else shares) >= p
        is_cut[:, 0] = False
        picks = sampler()(ordered.masked_fill(is_cut, -torch.inf), temperature)
        return tokens.gather(-1, picks[:, None])[:, 0]

    return sample


@triton.jit
def _add_noise(x_ptr, y_ptr, n, seed, FAULT: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    noise = tl.randn(seed, i)
    if FAULT == "uniform":
        noise = (tl.rand(seed, i) - 0.5) * 12**0.5
    if FAULT == "log of zero":
        noise = tl.sqrt(-2 * tl.log(tl.rand(seed, i))) * tl.cos(6.283185307 * tl.rand(seed, i + n))
    tl.store(y_ptr + i, tl.load(x_ptr + i, i < n).to(tl.float32) + noise, i < n)


def add_noise(fault=""):
    def run(x):
        y = x.new_empty(x.shape)
        _add_noise[(triton.cdiv(x.numel(), 256),)](x.contiguous(), y, x.numel(), new_seed(), fault)
        return y

    return run
