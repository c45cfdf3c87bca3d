"""The error figures of one tensor in one case."""

import math

import torch

from kverify._dtypes import ulp
from kverify._judge.scores import Score, norm
from kverify._report.results import RELATIVE_FLOOR, Figures


def measure(
    got: torch.Tensor, exact: torch.Tensor, error: torch.Tensor, dtype: torch.dtype, score: Score
) -> Figures:
    """A value smaller than its own tolerance is noise, so that tolerance stands in for it as a divisor."""
    got, exact, error, tolerance = (x.flatten() for x in (got, exact, error, score.tolerance))
    count, size, magnitude = len(exact), error.abs(), exact.abs()
    floored = torch.maximum(magnitude, tolerance.nan_to_num(0, 0, 0))
    divisor = max(norm(exact), norm(tolerance.nan_to_num(0, 0, 0)), 1e-300)
    relative = size / floored.clamp(min=RELATIVE_FLOOR * divisor / math.sqrt(count))
    ulps = size / ulp(floored, dtype) if dtype.is_floating_point else size
    middle, high = (ulps.kthvalue(math.ceil(share * count)).values for share in (0.5, 0.99))
    bias = (error * exact.sign()).sum() / floored.sum().clamp(min=1e-300)
    loose = ((tolerance > magnitude) & (magnitude > 0)).sum() / count
    values = [size.max(), size.mean(), relative.max(), relative.mean(), ulps.max(), high, middle, bias]
    values += [got.abs().mean(), magnitude.mean(), loose.double()]
    *errors, kernel_magnitude, expected_magnitude, loose_share = torch.stack(values).tolist()
    return Figures(
        norm(error) / divisor,
        *errors,
        magnitude=kernel_magnitude,
        expected_magnitude=expected_magnitude,
        tolerance=score.norm_tolerance / divisor,
        tolerance_used=score.used,
        loose_share=loose_share,
    )
