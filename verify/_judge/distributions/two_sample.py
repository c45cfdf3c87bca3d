"""A test of whether one statistic is larger for the kernel's calls than for the reference's.

It assumes only that the calls are independent. If the two sides have one distribution, each way to share out
the pooled values is equally likely, so the kernel's count above any level is hypergeometric (Fisher's exact
test). Trying each of its values as the level multiplies the chance by their number at most.
"""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]

# Of one test's failing a right kernel. A case makes at most 20, so 50,000 cases stay below one in a million.
CHANCE = 1e-12
REFERENCE_CALLS = 3  # for each of the kernel's
# The kernel's calls so far, and the z-score below which a suspicion is then dropped.
STAGES = ((4, 1.0), (16, 2.2), (32, 3.2), (64, 4.5), (128, math.inf))


@dataclass(frozen=True)
class Evidence:
    """How far the kernel's values lie above the reference's."""

    chance: float  # that a right kernel's would, at most
    z: float
    calls: int  # of the kernel

    @property
    def is_proof(self) -> bool:
        return self.chance < CHANCE


def evidence(kernel: Array, reference: Array) -> Evidence:
    ours, theirs = len(kernel), len(reference)
    levels = np.unique(kernel)
    tails = [_tail(int((kernel >= x).sum()), int((reference >= x).sum()), ours, theirs) for x in levels]
    pooled = np.concatenate([kernel, reference])
    ranks = (pooled[:, None] > pooled).sum(1) - (pooled[:, None] < pooled).sum(1)
    error = float(ranks.std()) * math.sqrt(1 / ours + 1 / theirs)
    z = float(ranks[:ours].mean() - ranks[ours:].mean()) / error if error else 0.0
    return Evidence(min(ours * min(tails), 1.0), z, ours)


def _tail(ours_above: int, theirs_above: int, ours: int, theirs: int) -> float:
    above = ours_above + theirs_above
    counts = range(ours_above, min(above, ours) + 1)
    return sum(math.comb(ours, n) * math.comb(theirs, above - n) for n in counts) / math.comb(
        ours + theirs, above
    )
