"""Finds a kernel that draws nothing, where the reference's noise is too close to rounding to be ranked."""

import numpy as np
import torch

from kverify._core.findings import Finding
from kverify._engine.randomness.calls import Calls
from kverify._judge.distributions.features import Array, Features
from kverify._judge.distributions.messages import describe_evidence
from kverify._judge.distributions.two_sample import REFERENCE_CALLS, STAGES, evidence
from kverify._torch.formats import ulp

_MOVED = 0.1  # of a result's elements, by over an ulp. No order of rounding loses all of that


def without_draws(calls: Calls, features: Features, dtypes: dict[str, torch.dtype]) -> Finding | None:
    """The finding, if two calls give the same float result far more often than the reference's come close."""
    first = calls.kernel(2)
    for name in calls.names:
        if not dtypes[name].is_floating_point or not _are_equal(first[name]).all():
            continue
        judged, (count, _) = features.judged[name], STAGES[1]
        if _are_close(features.pilot[name], judged, dtypes[name]).any():
            continue
        ours = _are_equal(calls.kernel(2 * count)[name])
        theirs = _are_close(calls.reference(2 * REFERENCE_CALLS * count)[name], judged, dtypes[name])
        if (test := evidence(ours.astype(float), theirs.astype(float))).is_proof:
            details = (("found", "every seed gives the same bits"), ("evidence", describe_evidence(test)))
            return Finding(
                "values", name, f"{name} has none of the reference's noise", details, is_marginal=True
            )
    return None


def _are_equal(results: Array) -> Array:
    """For each two calls."""
    return np.array([np.array_equal(a, b) for a, b in zip(results[0::2], results[1::2], strict=True)])


def _are_close(results: Array, judged: Array, dtype: torch.dtype) -> Array:
    first, second = results[0::2], results[1::2]
    moved = (np.abs(first - second) > ulp(torch.as_tensor(first).abs(), dtype).numpy()) & judged
    return np.asarray(moved.reshape(len(moved), -1).mean(1) < _MOVED)
