"""Each op with a noise model of its own: a correct Triton kernel passes, and its faulty twins fail."""

import pytest
from modelled_ops import CHECKS

pytestmark = pytest.mark.slow


def run(name, fault=None):
    return CHECKS[name](fault).run(profile="quick", dtype="bf16", seed=0).to_dict()["checks"][0]


@pytest.mark.parametrize("name", CHECKS)
def test_the_correct_kernel_passes(name):
    assert run(name)["status"] == "passed"


@pytest.mark.parametrize(
    ("name", "fault", "tensor", "cause"),
    [
        ("cdist", "formula", "grad.a", "formula"),
        ("cdist", "forward sum", "out", "rounding"),
        ("embedding_bag", "formula", "out", "formula"),
        ("embedding_bag", "backward sum", "grad.table", "rounding"),
        ("fft", "formula", "out", "formula"),
        ("fft", "forward sum", "out", "rounding"),
        ("grid_sample", "formula", "grad.grid", "formula"),
        ("grid_sample", "backward sum", "grad.image", "rounding"),
    ],
)
def test_a_faulty_twin_fails(name, fault, tensor, cause):
    findings = run(name, fault)["failure"]["findings"]
    assert (tensor, cause) in [(found["tensor"], found["cause"]) for found in findings]
