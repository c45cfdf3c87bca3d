"""Sums that go one term at a time, as a GPU's fp32 dot does, with small equal terms after large ones."""

import pytest
import torch
import torch.nn.functional as F

import kverify as kv

TERMS = 500


def running(x):
    return torch.from_numpy(x.numpy().cumsum(-1))


def serial(x):
    return running(x)[:, -1:]


def ones(x, *shape):
    return x.new_ones(shape)


SUMS = {
    "sum": (serial, lambda x: x.sum(1, keepdim=True)),
    "mm": (serial, lambda x: x @ ones(x, TERMS, 1)),
    "mm, on the right": (serial, lambda x: (ones(x, 1, TERMS) @ x.T).T),
    "mv": (serial, lambda x: (x @ ones(x, TERMS))[:, None]),
    "bmm": (serial, lambda x: (x[:, None] @ ones(x, len(x), TERMS, 1))[:, 0]),
    "conv": (serial, lambda x: F.conv1d(x[:, :, None], ones(x, 1, TERMS, 1))[:, 0]),
    "index_add": (serial, lambda x: x.new_zeros(len(x), 1).index_add(1, torch.zeros(TERMS).long(), x)),
    "cumsum": (running, lambda x: x.cumsum(1)),
    "pool": (lambda x: serial(x) / TERMS, lambda x: F.avg_pool1d(x, TERMS)),
}


def late_terms():
    """They sum to just over 1. The small ones are 0.49 or 0.51 ulp of that, so each errs by half an ulp."""
    x = torch.tensor([0.49, 0.51]).repeat(8)[:, None].repeat(1, TERMS) * 2.0**-23
    x[:, :16] = 1.01 / 16
    return x


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("name", SUMS)
def test_the_worst_drift_passes(name, alike):
    x = late_terms()[:1].repeat(16, 1) if alike else late_terms()
    assert ((serial(x) - x.double().sum(1, keepdim=True)).abs() > 230 * 2.0**-23).all()
    kv.assert_matches(*SUMS[name], x, grad=False)


@pytest.mark.parametrize("name", SUMS)
def test_a_few_times_that_error_fails(name):
    kernel, reference = SUMS[name]
    assert not kv.compare(lambda x: kernel(x) * (1 - 2e-4), reference, late_terms(), grad=False).passed


@pytest.mark.parametrize("draw", [torch.rand, torch.ones])
def test_other_terms_get_no_such_room(draw):
    """Random terms do not repeat, and equal ones start from a small running sum."""
    x = draw(16, TERMS, generator=torch.Generator().manual_seed(0)) if draw is torch.rand else draw(16, TERMS)
    reference = SUMS["mm"][1]
    assert not kv.compare(lambda x: reference(x) * (1 - 250 * 2.0**-23), reference, x, grad=False).passed
