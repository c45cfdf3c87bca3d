"""An op's batched form gives what one call for each sample gives."""

import pytest
import torch

from kverify._oracle import batching

aten = torch.ops.aten
SAMPLES = 4


def tensor(*shape):
    return torch.randn(SAMPLES, *shape, generator=torch.Generator().manual_seed(sum(shape))).double()


def sample(value, index):
    return batching.with_samples(value, lambda samples: samples[index])


X = tensor(4, 3, 5)
CALLS = [
    *(
        (func, [X, *rest])
        for func in (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default)
        for rest in ([[0]], [[-1], True], [[0, -2]], [[]])
    ),
    (aten.sum.dim_IntList, [X, None]),
    (aten.amax.default, [X]),
    *((aten.cumsum.default, [X, axis]) for axis in (0, -1, -3)),
    *(
        (func, [[X, X.flip(1)], *axis])
        for func in (aten.cat.default, aten.stack.default)
        for axis in ([], [2], [-1], [-3])
    ),
    (aten.stack.default, [[X, X], -4]),
    (aten.select_backward.default, [X, [2, 4, 3, 5], 0, 1]),
    (aten.select_backward.default, [X, [4, 3, 5, 2], -1, -1]),
    (aten.slice_backward.default, [X, [4, 7, 5], 1, 1, 7, 2]),
    (aten.mm.default, [tensor(3, 4), tensor(5, 4).mT]),
    (aten.mm.default, [tensor(3, 1), tensor(1, 5)]),
    (aten.bmm.default, [X, tensor(4, 5, 2)]),
    (aten.bmm.default, [tensor(4, 3, 1), tensor(4, 1, 2)]),
    (aten.clone.default, [X.mT]),
    (aten._fft_r2c.default, [X, [0, 2], 0, True]),
    (aten._fft_c2c.default, [X * 1j + 1, [1], 1, False]),
    (aten._fft_c2r.default, [X + 0j, [2], 2, 8]),
    (aten.masked_fill.Scalar, [X, tensor(5) > 0, -torch.inf]),
    (aten.masked_fill.Scalar, [tensor(5), X > 0, 2]),
]


@pytest.mark.parametrize(("func", "args"), CALLS)
def test_it_equals_a_call_for_each_sample(func, args):
    form = batching.batched_op(func, sample(args, 0))
    each = [func(*sample(args, index)) for index in range(SAMPLES)]
    torch.testing.assert_close(form(func, *args), torch.stack(each), rtol=0, atol=1e-14)


def test_every_form_is_tested():
    assert {func for func, _ in CALLS} == batching._BATCHED.keys()


@pytest.mark.parametrize(
    ("func", "args"),
    [(aten.sum.dim_IntList, [torch.ones(()), [0]]), (aten.cat.default, [[torch.ones(0), torch.ones(2, 3)]])],
)
def test_scalars_and_empty_tensors_have_none(func, args):
    assert batching.batched_op(func, args) is None
