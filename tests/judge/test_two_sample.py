"""The chance that the test of two samples reports is a true bound, and a tight one."""

import math
from itertools import combinations

import numpy as np
import pytest

from kverify._judge.distributions.two_sample import evidence


@pytest.mark.parametrize("pooled", [range(12), [0] * 8 + [1] * 4, [0, 0, 1, 1, 1, 2, 2, 2, 2, 3, 5, 5]])
def test_no_more_splits_reach_a_chance_than_it_says(pooled):
    values = np.array(pooled, float)
    splits = [list(each) for each in combinations(range(12), 4)]
    chances = np.array([evidence(values[each], np.delete(values, each)).chance for each in splits])
    assert chances.min() < 0.1
    for chance in np.unique(chances):
        assert (chances <= chance).mean() <= chance + 1e-12


def test_complete_separation():
    found = evidence(np.ones(16), np.zeros(48))
    assert found.chance == pytest.approx(16 / math.comb(64, 16))
    assert found.is_proof
    assert not evidence(np.zeros(16), np.ones(48)).is_proof
