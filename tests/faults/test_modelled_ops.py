"""Each op with a noise model of its own: a correct Triton kernel passes, and its faulty twins fail."""

import pytest
import torch
from modelled_ops import OPS

import kverify as kv

pytestmark = pytest.mark.slow


def call(name, fault, dtype):
    """The arguments of a call in which the sum that `fault` names is long."""
    torch.manual_seed(0)

    def randn(*shape):
        return torch.randn(shape).to(dtype).requires_grad_()

    if name == "cdist":
        M, N, D = {"formula": (9, 9, 9), "forward sum": (8, 8, 1600), "backward sum": (8, 1600, 8)}[fault]
        return randn(M, D), randn(N, D), 1 if fault == "forward sum" else 2
    if name == "embedding_bag":
        return randn(99, 64), torch.randint(99, [4000]), torch.arange(5) * 1000
    if name == "fft":
        return randn(1, 250), randn(250)
    return randn(1, 40, 5, 7), randn(1, 9, 9, 2)


@pytest.mark.parametrize("name", OPS)
def test_the_correct_kernel_passes_a_sweep(name):
    kernel, reference, args = OPS[name]
    dims = {"B": kv.Dim(at_most=3), "L": kv.Dim(at_most=100)} if name == "fft" else {}  # it is quadratic in L
    assert (
        kv.check(kernel(None), reference, args, dims=dims).run(profile="quick", dtype="fp32", seed=0).passed
    )


@pytest.mark.parametrize(
    ("name", "fault", "tensor"),
    [
        ("cdist", "formula", "grad.a"),
        ("cdist", "forward sum", "out"),
        ("cdist", "backward sum", "grad.a"),
        ("embedding_bag", "formula", "out"),
        ("embedding_bag", "forward sum", "out"),
        ("embedding_bag", "backward sum", "grad.table"),
        ("fft", "formula", "out"),
        ("fft", "forward sum", "out"),
        ("fft", "backward sum", "grad.x"),
        ("grid_sample", "formula", "grad.grid"),
        ("grid_sample", "backward sum", "grad.image"),
    ],
)
def test_a_faulty_twin_fails_where_the_correct_kernel_passes(name, fault, tensor):
    (kernel, reference, _), inputs = OPS[name], call(name, fault, torch.bfloat16)
    kv.assert_matches(kernel(None), reference, inputs)
    (result,) = kv.compare(kernel(fault), reference, inputs).to_dict()["checks"]
    causes = {found["tensor"]: found["cause"] for found in result["failure"]["findings"]}
    assert causes.get(tensor) == ("formula" if fault == "formula" else "rounding")
