"""kverify's own decompositions compute what torch's ops do, so that their noise is that op's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kverify._oracle import distances, embedding_bags, grid_sampling

TABLE = distances.DECOMPOSITIONS | embedding_bags.DECOMPOSITIONS | grid_sampling.DECOMPOSITIONS
TABLE[torch.ops.aten._euclidean_dist.default] = distances.by_matmul
INDICES, OFFSETS = torch.tensor([3, 0, 1, 3, 0, 4, 2, 2, 1]), torch.tensor([0, 4, 4, 5, 9])


class Comparing(TorchDispatchMode):
    compared = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if func in TABLE:
            self.compared += 1
            parts = TABLE[func](*args, **kwargs or {})
            for part, result in zip(
                *(x if isinstance(x, tuple) else [x] for x in (parts, out)), strict=False
            ):
                if result is not None and result.is_floating_point():
                    torch.testing.assert_close(part, result)
        return out


def compare(op, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with Comparing() as mode:
        out = op(*inputs)
        torch.autograd.grad(out, inputs, torch.randn_like(out))
    assert mode.compared


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, torch.inf])
def test_distances(p):
    compare(partial(torch.cdist, p=p), (2, 1, 5, 3), (3, 4, 3))
    compare(lambda x: torch.cdist(x.round(), x.round(), p), (9, 2))  # with ties, and equal points
    compare(partial(torch.pdist, p=p), (6, 3))


def test_distances_by_matmul():
    compare(torch.cdist, (2, 30, 3), (4, 3))


@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode, last, padding_idx):
    bag = partial(F.embedding_bag, mode=mode, include_last_offset=last, padding_idx=padding_idx)
    compare(lambda table: bag(INDICES, table, OFFSETS), (5, 3))
    compare(lambda table: bag(INDICES.int().view(3, 3), table), (5, 3))
    if mode == "sum":
        compare(lambda table, weights: bag(INDICES, table, OFFSETS, per_sample_weights=weights), (5, 3), (9,))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sampling(mode, padding, aligned):
    def sample(x, grid):
        return F.grid_sample(x, 2 * grid, mode, padding, aligned)

    compare(sample, (2, 3, 4, 5), (2, 6, 7, 2))
    compare(sample, (2, 3, 1, 2), (2, 6, 7, 2))
    compare(lambda grid: sample(torch.ones(2, 1, 4, 5).cumsum(2).double(), grid), (2, 6, 7, 2))
    if mode != "bicubic":
        compare(sample, (2, 3, 4, 1, 5), (2, 3, 6, 7, 3))
