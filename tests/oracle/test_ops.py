"""Ops with a rule or a decomposition of their own: torch passes, and a slight factor does not."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import kverify as kv
from kverify._oracle.interpolation import RESAMPLING

aten = torch.ops.aten
LINE, IMAGE, VOLUME = (2, 3, 31), (2, 3, 31, 20), (1, 2, 9, 31, 12)
BAGS = torch.tensor([[0, 2, 2, 1], [0, 0, 0, 0], [1, 0, 2, 1]])
OPS = {
    "linear": (LINE, partial(F.interpolate, size=9, mode="linear")),
    "bilinear": (IMAGE, partial(F.interpolate, scale_factor=1.7, mode="bilinear")),
    "bicubic": (IMAGE, partial(F.interpolate, size=(13, 40), mode="bicubic", align_corners=True)),
    "trilinear": (VOLUME, partial(F.interpolate, size=(3, 7, 19), mode="trilinear")),
    "nearest": (VOLUME, partial(F.interpolate, scale_factor=2)),
    "nearest-exact": (IMAGE, partial(F.interpolate, scale_factor=2, mode="nearest-exact")),
    "avg_pool3d": (VOLUME, lambda x: F.avg_pool3d(F.pad(x, [1] * 6, "replicate"), 3, 2)),
    "adaptive_avg_pool3d": (VOLUME, partial(F.adaptive_avg_pool3d, output_size=(2, 3, 5))),
    "max_pool3d": (VOLUME, lambda x: F.max_pool3d(x.sin(), 3, 2)),
    "addbmm": (LINE, lambda x: torch.addbmm(x[0, :, :3], x, x.mT, beta=0.3)),
    "masked_scatter": (LINE, lambda x: x.sin().masked_scatter(torch.arange(31) % 3 == 0, x.cos())),
    "log_ndtr": (LINE, torch.special.log_ndtr),
    "i0": (LINE, torch.i0),
    "cdist": (LINE, lambda x: torch.cdist(x[0], x[1], 3)),
    "cdist with itself": (LINE, lambda x: torch.cdist(x, x)),
    "cdist by matmul": (IMAGE, lambda x: torch.cdist(x[0], x[1])),
    "pdist": (LINE, lambda x: torch.pdist(x[0], 1)),
    "weighted bags": (
        LINE,
        lambda x: F.embedding_bag(BAGS, x[0], mode="sum", per_sample_weights=x[1, :, :4]),
    ),
    "largest of a bag": (LINE, lambda x: F.embedding_bag(BAGS, x[0].sin(), mode="max", padding_idx=0)),
    "bicubic grid": (
        IMAGE,
        lambda x: F.grid_sample(x[..., :9, :9], x[..., :2], "bicubic", "reflection", True),
    ),
    "trilinear grid": (
        VOLUME,
        lambda x: F.grid_sample(x[..., :5, :], x[..., :3], "bilinear", "border", False),
    ),
    "spectrum": (LINE, lambda x: torch.fft.rfft(x * torch.hann_window(31), norm="ortho").abs()),
    "correlation": (IMAGE, lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * torch.fft.rfft2(x[0]).conj())),
    "fftn": (IMAGE, lambda x: torch.fft.fftn(torch.view_as_complex(x.unflatten(-1, (-1, 2)))).sum(0).imag),
}


def randn(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def scaled(op, factor):
    return lambda x: op(x) * factor


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_torch_passes_and_a_slight_factor_fails(name):
    shape, op = OPS[name]
    x = randn(*shape)
    kv.assert_matches(op, op, (x,))
    said = str(kv.compare(scaled(op, 1.0002), op, (x,)))
    assert "out is wrong" in said
    assert "also wrong      grad." in said


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("name", ["linear1d", "bilinear2d", "bicubic2d", "trilinear3d"])
def test_the_decomposed_interpolation_is_torchs(name, aligned):
    sizes = [9, 3, 1][: int(name[-2])]
    x = torch.randn(2, 1, *[4, 7, 5][: len(sizes)], dtype=torch.float64)
    gradient = torch.randn(2, 1, *sizes, dtype=torch.float64)
    for suffix, args in (
        ("", (x, sizes, aligned, 2.3)),
        ("_backward", (gradient, sizes, x.shape, aligned, 2.3)),
    ):
        op = getattr(aten, f"upsample_{name}{suffix}").default
        torch.testing.assert_close(RESAMPLING[op](*args), op(*args), rtol=0, atol=1e-6)


def test_a_point_that_is_not_finite_has_no_sample():
    """There, torch's own backward pass can crash the process."""

    def op(x, grid):
        return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)

    grid = randn(1, 4, 4, 2, grad=False)
    grid[0, 0, 0, 0] = torch.nan
    report = kv.compare(lambda x, grid: op(x, grid.nan_to_num(0.3)), op, (randn(1, 2, 5, 5), grid))
    assert "grad.x could not be compared" in str(report)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft"])
def test_a_small_frequency_errs_with_its_whole_transform(name):
    def op(x):
        return getattr(torch.fft, name)(x).real

    x = randn(4, 1031, grad=False) + 300
    kv.assert_matches(op, op, (x,))
    assert not kv.compare(lambda x: op(x.half().float()), op, (x,)).passed


def test_a_position_may_fall_just_short_of_an_element():
    op = partial(F.interpolate, size=(1, 7, 1), mode="trilinear")
    kv.assert_matches(op, op, (randn(1, 1, 1, 31, 1),))


def test_a_decomposition_that_is_off_gives_no_tolerance(monkeypatch):
    monkeypatch.setattr("kverify._oracle.noise_mode.decomposition", {aten.silu.default: torch.sin}.get)
    x = randn(64, 64, grad=False)
    assert not kv.compare(scaled(F.silu, 1.01), F.silu, (x,)).passed


def test_a_floor_that_becomes_an_index_flips_by_one():
    def lookup(x):
        return (x * 0.1 * 10).floor().long()

    x = torch.arange(100.0, 356.0)
    assert kv.compare(lambda x: x.long() - 1, lookup, (x,)).passed
    assert not kv.compare(lambda x: x.long() - 2, lookup, (x,)).passed


@pytest.mark.parametrize(
    ("rows", "shape"), [(1, (8, 8, 40, 65)), (5, (16, 16, 5, 1024))], ids=["equal", "runs"]
)
def test_an_average_may_add_its_window_serially(rows, shape):
    op = partial(F.adaptive_avg_pool2d, output_size=(2, 3))
    x = torch.randn(*shape[:2], rows, 1).expand(shape)
    kv.assert_matches(op, op, (x,))
    assert not kv.compare(scaled(op, 1.0002), op, (x,)).passed


def test_sums_of_equal_terms_drift_apart():
    def response(x, total=lambda x: x.sum(0)):
        size = total(x * x).sqrt()
        return x * (size / size.mean()) + x

    x = randn(64, grad=False).expand(1000, 64)
    kv.assert_matches(lambda x: response(x, lambda x: sum(x.unbind())), response, (x,))
    assert not kv.compare(scaled(response, 1.0002), response, (x,)).passed


def test_a_product_with_the_number_below_one_may_round_toward_zero():
    def op(x, w):
        return x * w * w

    x = randn(300, 64, dtype=torch.float16, grad=False)
    kv.assert_matches(op, op, (x, torch.full([64], 1 - 2**-11).half()))


@pytest.mark.parametrize(
    "op",
    [lambda x: x.sin().bfloat16(), lambda x: x.sin().to(torch.float16).float() * 1.3],
    ids=["last", "inner"],
)
def test_a_cast_rounds_its_gradient_too(op):
    kv.assert_matches(op, op, (randn(64, 64),))


def test_but_not_one_that_has_its_dtype_already():
    class Stepwise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x.float() * 1.3 * 1.1).bfloat16()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 1.3 * 1.7 * 0.9 * (1.1 / 1.7 / 0.9)

    x = randn(64, 64, dtype=torch.bfloat16)
    said = str(kv.compare(Stepwise.apply, lambda x: (x * 1.3 * 1.1).bfloat16(), (x,), precision="fused"))
    assert "grad.x is wrong" in said
