"""Triton kernels with faults that can be switched on by name. With the fault "" each is correct."""

import torch
import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


def as_rows(x):
    return x.reshape(-1, x.shape[-1])


# Softmax with its lse, online over blocks of a row.


@triton.jit
def softmax_forward(X, Y, LSE, stride_row, stride_col, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    X += row * stride_row
    if FAULT == "inner stride ignored":
        stride_col = 1
    peak, total = -INF, 0.0
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + cols * stride_col, cols < n, other=-INF).to(tl.float32)
        new_peak = tl.maximum(
            peak, tl.max(tl.where(cols < n, x, 0.0) if FAULT == "padding in the max" else x)
        )
        if FAULT == "max not subtracted":
            new_peak = 0.0
        shift = new_peak if FAULT == "no guard for -inf" else tl.where(new_peak == -INF, 0.0, new_peak)
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift))
        peak = new_peak
    tl.store(LSE + row, peak + tl.log(total))
    for start in range(0, n, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(X + cols * stride_col, cols < n, other=0.0).to(tl.float32)
        tl.store(Y + row * n + cols, tl.exp(x - peak) / total, cols < n)


@triton.jit
def softmax_backward(Y, G, GLSE, DX, stride_row, stride_col, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    y = tl.load(Y + row * n + cols, cols < n, other=0.0).to(tl.float32)
    g = tl.load(G + row * stride_row + cols * stride_col, cols < n, other=0.0).to(tl.float32)
    inner = tl.sum(y * g)
    if FAULT == "right for a constant upstream only":
        inner = tl.sum(g) / n
    if FAULT != "gradient of lse dropped":
        inner -= tl.load(GLSE + row).to(tl.float32)
    tl.store(DX + row * n + cols, y * (g - inner), cols < n)


def softmax(fault):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            rows, y, lse = as_rows(x), x.new_empty(x.shape), x.new_empty(x.shape[:-1])
            softmax_forward[(len(rows),)](rows, y, lse, *rows.stride(), rows.shape[1], fault, 1024)
            ctx.save_for_backward(y)
            return y, lse

        @staticmethod
        def backward(ctx, grad, grad_lse):
            (y,), grad = ctx.saved_tensors, as_rows(grad)
            n, dx = y.shape[-1], torch.empty_like(y)
            strides = (n, 1) if fault == "upstream strides ignored" else grad.stride()
            block = triton.next_power_of_2(n)
            softmax_backward[(len(grad),)](y, grad, grad_lse.contiguous(), dx, *strides, n, fault, block)
            return dx

    return Softmax.apply


def softmax_reference(x):
    return x.softmax(-1), x.logsumexp(-1)


# Layer norm, without a bias.


@triton.jit
def norm_forward(X, W, Y, NORMED, RSTD, n, eps, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    mask = cols < n
    if FAULT == "out of bounds, times zero":
        raw = tl.load(X + row * n + cols) * mask.to(X.dtype.element_ty)
    else:
        raw = tl.load(X + row * n + cols, mask, other=0.0)
    x = raw.to(tl.float32)
    mean = tl.sum(x) / n
    centred = x - mean if FAULT == "padding in the variance" else tl.where(mask, x - mean, 0.0)
    squares = centred * centred
    if FAULT == "squares overflow":
        squares = squares.to(raw.dtype).to(tl.float32)
    variance = tl.sum(squares) / n
    if FAULT == "one-pass variance":
        variance = tl.maximum(tl.sum(x * x) / n - mean * mean, 0.0)
    if FAULT == "another path for long rows" and BLOCK > 8192:
        variance = tl.sum(tl.where(cols < 8192, squares, 0.0)) / 8192
    rstd = 1 / (tl.sqrt(variance) + eps) if FAULT == "eps outside the root" else tl.rsqrt(variance + eps)
    tl.store(RSTD + row, rstd)
    tl.store(NORMED + row * n + cols, centred * rstd, mask)
    tl.store(Y + row * n + cols, centred * rstd * tl.load(W + cols, mask, other=0.0), mask)
    if FAULT == "input overwritten":
        tl.store(X + row * n + cols, centred, mask)


@triton.jit
def norm_backward(NORMED, RSTD, W, G, DX, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    mask = cols < n
    normed = tl.load(NORMED + row * n + cols, mask, other=0.0)
    g = tl.load(G + row * n + cols, mask, other=0.0).to(tl.float32) * tl.load(W + cols, mask, other=0.0)
    dx = (g - tl.sum(g) / n - normed * tl.sum(g * normed) / n) * tl.load(RSTD + row)
    tl.store(DX + row * n + cols, dx, mask)
    if FAULT == "saved tensor overwritten":
        tl.store(NORMED + row * n + cols, dx, mask)


def norm(fault):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, eps):
            x, weight, n = x.contiguous(), weight.contiguous(), len(weight)
            y, normed = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
            rstd = normed.new_empty(x.numel() // n)
            norm_forward[(len(rstd),)](x, weight, y, normed, rstd, n, eps, fault, triton.next_power_of_2(n))
            ctx.save_for_backward(normed, rstd, weight)
            return y

        @staticmethod
        def backward(ctx, grad):
            (normed, rstd, weight), grad = ctx.saved_tensors, grad.contiguous()
            n, dweight = len(weight), as_rows(grad * normed).sum(0)
            dx = grad if fault == "upstream overwritten" else torch.empty_like(grad)
            norm_backward[(len(rstd),)](normed, rstd, weight, grad, dx, n, fault, triton.next_power_of_2(n))
            return dx, None if fault == "gradient missing" else dweight, None

    return lambda x, weight, eps: Norm.apply(x, weight, eps)


def norm_reference(x, weight, eps=1e-5):
    return torch.nn.functional.layer_norm(x, weight.shape, weight, eps=eps)


# Matmul.


@triton.jit
def matmul_kernel(A, B, C, M, N, K, FAULT: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, K, STEP):
        ks = start + tl.arange(0, STEP)
        a = tl.load(A + rows * K + ks[None, :], (rows < M) & (ks[None, :] < K), other=0.0)
        b = tl.load(B + ks[:, None] * N + cols, (ks[:, None] < K) & (cols < N), other=0.0)
        total = tl.dot(a, b, total, input_precision="tf32" if FAULT == "tf32" else "ieee")
        if FAULT == "16-bit accumulator":
            total = total.to(a.dtype).to(tl.float32)
    if FAULT == "truncation" and C.dtype.element_ty != tl.float32:
        total = total.to(C.dtype.element_ty, fp_downcast_rounding="rtz").to(tl.float32)
    tl.store(C + rows * N + cols, total, (rows < M) & (cols < N))


def matmul(fault):
    def launch(a, b):
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        grid = triton.cdiv(m, 32), triton.cdiv(n, 32)
        matmul_kernel[grid](a.contiguous(), b.contiguous(), c, m, n, k, fault, 32, 128)
        return c

    class Matmul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return launch(a, b)

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return launch(grad, b.T), launch(a.T, grad)

    return Matmul.apply


# Sums over packed segments.


@triton.jit
def segment_kernel(X, CU, Y, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    segment = tl.program_id(0)
    first, end = tl.load(CU + segment), tl.load(CU + segment + 1)
    if FAULT == "empty segments skipped" and first == end:
        return
    if FAULT == "segments taken as equal":
        length = tl.load(CU + tl.num_programs(0)) // tl.num_programs(0)
        first, end = segment * length, (segment + 1) * length
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(first, end, BLOCK):
        total += tl.load(X + start + tl.arange(0, BLOCK), start + tl.arange(0, BLOCK) < end, other=0.0)
    tl.store(Y + segment, tl.sum(total))


def segment_sum(fault):
    def launch(x, cu_seqlens):
        y = x.new_empty(len(cu_seqlens) - 1)
        segment_kernel[(len(y),)](x.contiguous(), cu_seqlens.contiguous(), y, fault, 256)
        return y

    return launch


def segment_sum_reference(x, cu_seqlens):
    segments = torch.repeat_interleave(cu_seqlens.diff())
    return x.new_zeros(len(cu_seqlens) - 1).index_add(0, segments, x)


# Masked scores of grouped heads. If causal, the last query sees the last key.


@triton.jit
def scores_kernel(Q, K, S, H, G, M, N, causal, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    head, query, keys = tl.program_id(0) // M, tl.program_id(0) % M, tl.arange(0, BLOCK)
    shared = head % H if FAULT == "head groups interleaved" else head // G
    q = tl.load(Q + head * M + query).to(tl.float32)
    scores = q * tl.load(K + shared * N + keys, keys < N, other=0.0)
    if FAULT == "one extra rounding":
        scores = scores.to(S.dtype.element_ty).to(tl.float32)
    scores = scores * 0.3 - q
    if causal and FAULT != "flag ignored":
        scores = tl.where(
            keys <= (query if FAULT == "causal from the top left" else query + N - M), scores, 0.0
        )
    tl.store(S + (head * M + query) * N + keys, scores, keys < N)


def scores(fault):
    def launch(q, k, causal=False):
        (heads, m), (h, n) = q.shape, k.shape
        s = q.new_empty(heads, m, n)
        block = triton.next_power_of_2(n)
        scores_kernel[(heads * m,)](
            q.contiguous(), k.contiguous(), s, h, heads // h, m, n, causal, fault, block
        )
        return s

    return launch


def scores_reference(q, k, causal=False):
    q, k = q[:, :, None], k.repeat_interleave(len(q) // len(k), 0)[:, None, :]
    s = q * k * 0.3 - q
    return s.tril(s.shape[2] - s.shape[1]) if causal else s
