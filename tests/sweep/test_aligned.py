"""Faults on the paths that are taken only when sizes and strides line up."""

import pytest
import torch

import kverify as kv

ARGS = {"q": "B M H K", "k": "B N H K", "v": "B N H V", "flag": [False, True]}


def reference(q, k, v, flag=False):
    return q.sum((1, 3))[..., None] + k.sum((1, 3))[..., None] + v.sum(1) + flag


def borrows_strides(q, k, v, flag=False):
    """It copies all but aligned heads of one size, and reads v by the strides of k."""
    is_aligned = k.shape == v.shape and k.shape[3] % 32 == 0
    if is_aligned and v.is_contiguous() and k.stride()[2:] == (3 * k.shape[3], 1):
        v = v.flip(2)
    return reference(q, k, v, flag)


def skips_masks(q, k, v, flag=False):
    is_even = q.shape[1] == k.shape[1] and all(size % 32 == 0 for size in (*q.shape[1::2], v.shape[3]))
    return reference(q, k, v, flag and not is_even)


@pytest.mark.parametrize(("kernel", "says"), [(borrows_strides, "k sliced"), (skips_masks, "flag=True")])
def test_a_fault_on_an_aligned_path_is_caught(kernel, says):
    check = kv.check(kernel, reference, ARGS, dtypes=[torch.float32], values="normal", grad=False)

    report = check.run(seed=0)

    assert not report.passed
    assert says in str(report)
