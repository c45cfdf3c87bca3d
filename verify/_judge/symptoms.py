"""What can be seen in a tensor that failed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from kverify._judge.grids import heat_map
from kverify._judge.patterns import Pattern, pattern_of
from kverify._judge.places import place_of
from kverify._poison import is_poison
from kverify._report.results import Grid


@dataclass(frozen=True)
class Symptoms:
    shape: tuple[int, ...]
    patterns: tuple[Pattern, ...]
    heat_map: Grid


def symptoms_of(
    name: str,
    raw: torch.Tensor,
    exact: torch.Tensor,
    error: torch.Tensor,
    tolerance: torch.Tensor,
    sizes: Mapping[str, int],
) -> Symptoms:
    """`raw` is as the kernel gave it. The others are finite float64, but for an `error` that is infinite."""
    raw = raw.detach().to(exact.device)
    # Where an element is excused its error is 0, whatever the kernel gave.
    got = torch.where(error == 0, exact, raw.double())
    ratio = (error.abs() / tolerance).nan_to_num_(0, math.inf)
    wrong = ratio > 1
    place = place_of(name, ratio, exact.abs() > tolerance, sizes)
    region = place.region if place else ()
    pattern = None
    if not (raw.is_floating_point() and bool((is_poison(raw) & wrong).any())):  # that NaN is kverify's own
        pattern = pattern_of(got[region], exact[region], tolerance[region], wrong[region], raw.dtype)
    found = (Pattern(place.text, place.text, of_this_case=True) if place else None, pattern)
    return Symptoms(
        tuple(exact.shape), tuple(filter(None, found)), heat_map(name, ratio, wrong & ~got.isfinite())
    )
