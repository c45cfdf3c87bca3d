"""What a default check of dropout costs on the CPU, beside that of the same kernel without its draws.

Usage: python benchmarks/dropout_cost.py

Each check runs in its three dtypes, in turn with the other. Times are the processor's, and the best of three.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import time
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kverify as kv
from kverify._workers.allocator import keep_freed_memory


@triton.jit
def _scale(x_ptr: tl.tensor, y_ptr: tl.tensor, n: tl.tensor, p: tl.tensor, seed: tl.tensor | None) -> None:
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    y = tl.load(x_ptr + i, i < n).to(tl.float32) / (1 - p)
    if seed is not None:
        y = tl.where(tl.rand(seed, i) >= p, y, 0.0)
    tl.store(y_ptr + i, y, i < n)


def _launch(x: torch.Tensor, p: float, seed: int | None) -> torch.Tensor:
    y = x.new_empty(x.shape)
    _scale[(triton.cdiv(x.numel(), 1024),)](x.contiguous(), y, x.numel(), p, seed)
    return y


class Scale(torch.autograd.Function):
    """Divides by 1 - p and, if it has a seed, drops elements."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, p: float, seed: int | None) -> torch.Tensor:
        ctx.call = p, seed
        return _launch(x, p, seed)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _launch(grad, *ctx.call), None, None


ARGS = {"x": "M N", "p": [0.1, 0.5]}
plain = kv.check(lambda x, p: Scale.apply(x, p, None), lambda x, p: x / (1 - p), ARGS)
dropout = kv.check(
    lambda x, p: Scale.apply(x, p, int(torch.randint(2**30, ()))), lambda x, p: F.dropout(x, p), ARGS
)


def seconds(check: kv.Check) -> float:
    started = time.process_time()
    assert check.run(profile="default", device="cpu", seed=0).passed
    return time.process_time() - started


if __name__ == "__main__":
    keep_freed_memory()
    rounds = [(seconds(plain), seconds(dropout)) for _ in range(3)]
    without, with_draws = map(min, zip(*rounds, strict=True))
    print(f"plain {without:.1f} s, dropout {with_draws:.1f} s: {with_draws / without:.2f} times")
