"""Checks of liger-kernel's manifold-constrained hyper-connections, unmodified."""

import functools

from liger_kernel.transformers import functional as liger

import kverify as kv

STREAMS = {"n": kv.Dim(at_most=8)}
ODD_STREAMS = kv.KnownFault(
    "a number of streams that is no power of two is not refused, and does not compile",
    when=lambda n: n & (n - 1),
)


test_coeffs = kv.check(
    functools.partial(liger.liger_mhc_coeffs, allow_fp32=True),
    kv.references.mhc_coeffs,
    args={"tmax": [3, 1]},  # each value is one more compile, with its loop unrolled
    dims=STREAMS,
    tf32=True,
    known_faults=[ODD_STREAMS],
)

test_pre = kv.check(liger.liger_mhc_pre, kv.references.mhc_pre, dims=STREAMS)

test_post_res = kv.check(
    liger.liger_mhc_post_res, kv.references.mhc_post_res, dims=STREAMS, known_faults=[ODD_STREAMS]
)
