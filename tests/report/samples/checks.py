"""The checks behind format_1.json, which stands for what users have stored, and so never changes."""

import torch

import kverify as kv


def double(x):
    return 2 * x


def skips_the_last_tile(x):
    out = 2 * x
    out[:, max(x.shape[1] // 32 * 32, 32) :] = 0
    return out


def broken_reference(x):
    raise RuntimeError("not written yet")


def window(M, N):
    return torch.ones(M, N, dtype=torch.bool).tril()


ARGS = {"x": "M N"}
right = kv.check(
    double, double, ARGS, dtypes=["bf16", "fp32"], pictures={"mask": window}, dims={"M": [3, 40]}
)
wrong = kv.check(skips_the_last_tile, double, ARGS, dtypes="bf16", grad=False)
known = kv.check(
    skips_the_last_tile,
    double,
    ARGS,
    dtypes="bf16",
    grad=False,
    known_faults=kv.KnownFault("the last tile", tensor="out", when=lambda N: N > 32),
)
broken = kv.check(double, broken_reference, ARGS, dtypes="bf16")
later = kv.check(double, double, ARGS, dtypes="bf16", skip="not ready")
