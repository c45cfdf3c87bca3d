import sys
from pathlib import Path

import pytest
import torch

import kverify as kv

PROGRAM = Path(__file__).with_name("cutlass_program.py")


def adapter(mode, **options):
    return kv.kernels.cutlass_fmha_backward([sys.executable, PROGRAM, mode], **options)


def compare(kernel, dtype=torch.float16, size=8):
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, 3, rows, size, dtype=dtype).transpose(1, 2) for rows in (5, 7, 7, 5))
    out, lse = kv.references.fmha(q.float(), k.float(), v.float(), causal=True)
    inputs = q, k, v, out.to(dtype), lse, grad, (grad * out).sum(-1).mT
    return kv.compare(kernel, kv.references.fmha_backward, inputs, {"causal": True})


def test_one_line_checks_the_program():
    check = kv.check(adapter("right"), kv.references.fmha_backward)
    report = check.run(profile="quick", dtype="bf16", seed=0)
    assert report.passed, report


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_other_dtypes(dtype):
    assert compare(adapter("right"), dtype).passed


def test_wrong_values_fail():
    assert "out.0 is wrong" in str(compare(adapter("not causal")))


def test_status_2_is_a_refusal():
    [result] = compare(adapter("right"), size=136).to_dict()["checks"]
    assert (result["status"], result["not_compared"]) == ("error", {"refused": 1})


@pytest.mark.parametrize(
    ("mode", "said"),
    [
        ("die", "died of the signal 9"),
        ("exit", "exited with status 3"),
        ("hang", "did not finish in 3 s"),
        ("babble", "expected 'OK', and got 'hello'"),
        ("short", "the file of grad_query does not hold"),
    ],
)
def test_a_broken_program_fails_with_its_stderr(mode, said):
    [result] = compare(adapter(mode, timeout=3 if mode == "hang" else 60)).to_dict()["checks"]
    assert result["status"] == "failed"
    assert said in result["failure"]["message"]
    assert "a word on stderr" in result["failure"]["message"]


def test_a_missing_program_fails(tmp_path):
    check = kv.check(kv.kernels.cutlass_fmha_backward(tmp_path / "no such"), kv.references.fmha_backward)
    [result] = check.run(profile="quick", dtype="fp16", seed=0).to_dict()["checks"]
    assert result["status"] == "failed"
    assert "no such' cannot be started: No such file" in result["failure"]["message"]
