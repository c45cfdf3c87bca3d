"""Times `kv.interpret()`, with its memory checks on, against `TRITON_INTERPRET=1`.

Usage: python benchmarks/interpreter.py [WORKLOAD...]

Both run the same fp32 kernels on one thread, and each result is checked against PyTorch. A time is the best
of a few runs after one that is not timed, so it leaves out lowering the kernel. Triton 3.6's own
interpreter cannot run the loops here under numpy 2.4.
"""

import os

os.environ.update(TRITON_INTERPRET="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import math
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kverify as kv

# A function that launches a kernel and returns its result, and what that should be.
Workload = tuple[Callable[[], torch.Tensor], torch.Tensor]


@triton.jit
def _swiglu(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(a_ptr + i, mask=i < n), tl.load(b_ptr + i, mask=i < n)
    tl.store(out_ptr + i, a * tl.sigmoid(a) * b, mask=i < n)


def elementwise(n: int = 500_000) -> Workload:
    a, b = torch.randn(2, n).unbind()

    def run() -> torch.Tensor:
        out = torch.empty(n)
        _swiglu[(triton.cdiv(n, 1024),)](a, b, out, n, 1024)
        return out

    return run, F.silu(a) * b


@triton.jit
def _softmax(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * width
    x = tl.load(x_ptr + row + i, mask=i < width, other=-float("inf"))
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(out_ptr + row + i, weights / tl.sum(weights, 0), mask=i < width)


def row_softmax(rows: int = 512, width: int = 781) -> Workload:
    x = torch.randn(rows, width)

    def run() -> torch.Tensor:
        out = torch.empty_like(x)
        _softmax[(rows,)](x, out, width, triton.next_power_of_2(width))
        return out

    return run, x.softmax(-1)


@triton.jit
def _rms_norm_backward(dy_ptr, x_ptr, w_ptr, dx_ptr, dw_ptr, rows, width, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    w = tl.load(w_ptr + i, mask=i < width, other=0.0)
    dw = tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x = tl.load(x_ptr + row * width + i, mask=i < width, other=0.0)
        dy = tl.load(dy_ptr + row * width + i, mask=i < width, other=0.0)
        rstd = tl.rsqrt(tl.sum(x * x, 0) / width + 1e-6)
        normed = x * rstd
        dx = rstd * (dy * w - normed * tl.sum(dy * w * normed, 0) / width)
        tl.store(dx_ptr + row * width + i, dx, mask=i < width)
        dw += dy * normed
    tl.store(dw_ptr + tl.program_id(0) * width + i, dw, mask=i < width)


def rms_norm_backward(rows: int = 600, width: int = 768, programs: int = 256) -> Workload:
    x, w = torch.randn(rows, width, requires_grad=True), torch.randn(width, requires_grad=True)
    dy = torch.randn(rows, width)

    def run() -> torch.Tensor:
        dx, dw = torch.empty(rows, width), torch.empty(programs, width)
        _rms_norm_backward[(programs,)](dy, x.detach(), w.detach(), dx, dw, rows, width, 1024)
        return torch.cat([dx, dw.sum(0, keepdim=True)])

    return run, torch.vstack(torch.autograd.grad(F.rms_norm(x, (width,), w, 1e-6), (x, w), dy))


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr, n, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    k = tl.arange(0, BLOCK_K)
    a_ptrs, b_ptrs = a_ptr + rows * n + k[None, :], b_ptr + k[:, None] * n + columns
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, n, BLOCK_K):
        a = tl.load(a_ptrs, mask=(rows < n) & (k[None, :] < n - start), other=0.0)
        b = tl.load(b_ptrs, mask=(k[:, None] < n - start) & (columns < n), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * n
    tl.store(out_ptr + rows * n + columns, total, mask=(rows < n) & (columns < n))


def tiled_matmul(n: int = 500) -> Workload:
    a, b = torch.randn(2, n, n).unbind()

    def run() -> torch.Tensor:
        out = torch.empty(n, n)
        _matmul[(triton.cdiv(n, 64), triton.cdiv(n, 64))](a, b, out, n, 64, 32)
        return out

    return run, a @ b


@triton.jit
def _attention(q_ptr, k_ptr, v_ptr, out_ptr, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1) * n * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + head + rows[:, None] * D, mask=rows[:, None] < n, other=0.0)
    peak = tl.full([BLOCK], -float("inf"), tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    total = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + head + keys[:, None] * D, mask=keys[:, None] < n, other=0.0)
        v = tl.load(v_ptr + head + keys[:, None] * D, mask=keys[:, None] < n, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(rows[:, None] >= keys[None, :], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = tl.dot(weights, v, total * decay[:, None], input_precision="ieee")
        mass, peak = mass * decay + tl.sum(weights, 1), new_peak
    tl.store(out_ptr + head + rows[:, None] * D, total / mass[:, None], mask=rows[:, None] < n)


def causal_attention(heads: int = 8, n: int = 500, d: int = 64) -> Workload:
    q, k, v = torch.randn(3, heads, n, d).unbind()

    def run() -> torch.Tensor:
        out = torch.empty_like(q)
        _attention[(triton.cdiv(n, 64), heads)](q, k, v, out, n, d**-0.5, d, 64)
        return out

    return run, F.scaled_dot_product_attention(q, k, v, is_causal=True)


@triton.jit
def _cumsum(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0) * width
    carry = 0.0
    for start in range(0, width, BLOCK):
        i = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + i, mask=i < width, other=0.0)
        tl.store(out_ptr + row + i, carry + tl.cumsum(x, 0), mask=i < width)
        carry += tl.sum(x, 0)


def scan(rows: int = 256, width: int = 1000) -> Workload:
    x = torch.randn(rows, width)

    def run() -> torch.Tensor:
        out = torch.empty_like(x)
        _cumsum[(rows,)](x, out, width, 256)
        return out

    return run, x.cumsum(-1)


WORKLOADS = [elementwise, row_softmax, rms_norm_backward, tiled_matmul, causal_attention, scan]


def best_time(workload: Workload, context: Callable[[], AbstractContextManager[None]], runs: int) -> float:
    run, expected = workload
    best = math.inf
    for number in range(1 + runs):
        start = time.perf_counter()
        with context():
            result = run()
        if number:
            best = min(best, time.perf_counter() - start)
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    return best


def main() -> None:
    torch.manual_seed(0)
    print(f"Triton {triton.__version__}\n{'':20}{'TRITON_INTERPRET':>18}{'kv.interpret':>14}{'ratio':>8}")
    ratios = []
    for make in WORKLOADS:
        if make.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            workload = make()
            stock, ours = best_time(workload, nullcontext, 3), best_time(workload, kv.interpret, 3)
            ratios.append(stock / ours)
            print(f"{make.__name__:20}{stock * 1e3:15.0f} ms{ours * 1e3:11.1f} ms{ratios[-1]:8.1f}")
    print(f"{'geometric mean':52}{statistics.geometric_mean(ratios):8.1f}")


if __name__ == "__main__":
    main()
