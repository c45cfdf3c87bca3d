"""Kernels here are plain torch, which checks accept and which is far cheaper than Triton on a CPU."""

import json
from pathlib import Path

import pytest
import torch

import kverify as kv
from kverify._cli import main

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def sample():
    """A fresh copy of the stored report, to edit."""
    return json.loads((SAMPLES / "format_1.json").read_text())


@pytest.fixture
def minimal():
    """A report with only the fields that every report has."""
    tensor = {"name": "out", "norm_rel": 1e-3, "max_ulp": 0.5, "tolerance_used": 0.25}
    check = {"name": "a.py::k", "dtype": "float16", "status": "passed", "cases": 20}
    return {"format": 1, "checks": [check | {"tensors": [tensor], "failure": None}]}


@pytest.fixture
def store(tmp_path):
    def store(data, name="report.json"):
        path = tmp_path / name
        path.write_text(json.dumps(data.to_dict() if isinstance(data, kv.Report) else data))
        return str(path)

    return store


@pytest.fixture
def cli(capsys):
    def cli(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return cli


@pytest.fixture(scope="session")
def swept():
    """Sweeps a kernel against doubling, or another reference, and returns its entry in report.json."""

    def swept(kernel, reference=lambda x: 2 * x, shape="M N", dtype="bf16", profile="quick", **settings):
        check = kv.check(kernel, reference, {"x": shape}, **{"grad": False} | settings)
        report = check.run(profile=profile, dtype=dtype, device="cpu", seed=0)
        return report.to_dict()["checks"][0] | {"text": str(report)}

    return swept


@pytest.fixture
def randn():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape, generator=generator).to(dtype)
