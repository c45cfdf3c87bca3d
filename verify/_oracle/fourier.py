"""The rounding error of a discrete Fourier transform, whose algorithm is the kernel's choice.

Every input enters every result. So each result errs with the rms of its whole transform, however small it is
itself (Higham, Accuracy and Stability of Numerical Algorithms, chapter 24). Over n points, with rms r:

    twiddles   TWIDDLE * sqrt(log2(2 n)) * r       butterflies, and their sines and cosines
    sums       those of a matmul over n terms, whose drift stops growing at DIRECT_TERMS
    operands   STAGED_OPERANDS * eps * r           in a format below fp32, for transforms on tensor cores
"""

import math
from collections.abc import Sequence

import torch

from kverify._oracle.constants import DIRECT_TERMS, STAGED_OPERANDS, SUM_ONE_WAY, SUM_RANDOM, TWIDDLE
from kverify._oracle.rounding import Noise
from kverify._torch.formats import FloatFormat


def transform_error(
    source: torch.Tensor, exact: torch.Tensor, axes: Sequence[int], operand: FloatFormat, noise: Noise
) -> torch.Tensor:
    """Samples of the error of `exact`, which is the transform of `source` along `axes`."""
    points = math.prod(max(source.shape[axis], exact.shape[axis]) for axis in axes)  # one side may be halved
    exact = exact.nan_to_num(0, 0, 0)
    size, eps = exact.abs(), 2.0**-operand.bits
    rms = size.square().mean(list(axes), keepdim=True).sqrt() if axes else size
    drift = SUM_ONE_WAY * min(points, DIRECT_TERMS)
    of_rms = TWIDDLE * math.sqrt(math.log2(2 * points)) + drift + STAGED_OPERANDS * eps
    sigma = of_rms * rms + SUM_RANDOM * math.sqrt(points) * size.hypot(rms)
    random = sigma * noise.normal(exact.shape)
    if exact.is_complex():
        random = torch.complex(random, sigma * noise.normal(exact.shape)) * math.sqrt(0.5)
    shared = drift + (eps if operand.truncates else 0)  # truncated twiddles are all too small
    return random + exact * (shared * noise.shared_normal(exact.ndim + 1))
