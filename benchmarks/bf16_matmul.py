"""torch's bf16 matmul, to time beside the block-scaled fp8 one at the same size.

Usage: kverify bench kverify.kernels benchmarks/bf16_matmul.py -k matmul --profile quick
"""

import torch

import kverify as kv


def bf16_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b.T


test_torch = kv.check(
    bf16_matmul,
    bf16_matmul,
    {"a": "M K", "b": "N K"},
    dtypes="bf16",
    layouts="contiguous",
    values="normal",
    grad=False,
    independent="M",
    examples={"model": kv.Example(dict.fromkeys("MNK", 8192))},
    work=kv.Work(flops=lambda M, N, K: 2 * M * N * K),
)
