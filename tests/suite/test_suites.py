"""`--kverify-interpret` and `--kverify-unrounded`, on a test suite that was written for a GPU."""

import re
from xml.etree import ElementTree

import pytest
import torch

KERNELS = """
import torch
import triton
import triton.language as tl

@triton.jit
def _silu(x_ptr, y_ptr, n, scale, FAULT: tl.constexpr):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(x_ptr + i, i < n + (FAULT == "overrun"), 0.0).to(tl.float32)
    y = scale * x / (1 + tl.exp2(-1.442695 * x))
    if FAULT == "race":
        tl.store(y_ptr, tl.sum(y))
    if FAULT == "assembly":
        y = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [y], tl.float32, True, 1)
    tl.store(y_ptr + i, y, i < n - (FAULT == "unwritten"))

def silu(x, scale=1.0, fault=None):
    assert x.is_cuda
    y = torch.empty_like(x)
    _silu[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), scale, fault)
    return y
"""
CONFTEST = """
import torch

assert torch.cuda.get_device_capability() >= (8, 0)
"""
HELPERS = """
import torch

def assert_second_halves(a, b):
    torch.testing.assert_close(a[200:], b[200:], atol=5e-2, rtol=5e-2)

def assert_near(name, got, expected, ratio):
    assert (got - expected).float().norm() < ratio * expected.float().norm(), name
"""
TESTS = """
import copy
import math
import multiprocessing
import unittest
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
from torch.testing import assert_close

import kverify as kv
from helpers import assert_near, assert_second_halves
from kernels import _silu, silu

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
X = torch.linspace(-3, 3, 200, device="cuda").bfloat16()
LOOSE = {"atol": 5e-2, "rtol": 5e-2}

def assert_all_close(a, b):
    assert torch.isclose(a, b, **LOOSE).all()

def through_numpy(a, b):
    values = b.half().cpu().numpy()
    assert values.dtype == np.float16
    values = np.concatenate([values[:9], (3 * values[9:].astype(np.float32) / 3).astype(values.dtype)])
    assert_close(a.half(), torch.from_numpy(values).cuda(), **LOOSE)

def by_element(a, b):
    copied = b.new_tensor(b[:9].tolist())
    copied[0] = b[0].item()
    assert_close(a[:9], copied, **LOOSE)

COMPARE = {
    "isclose": assert_all_close,
    "through_numpy": through_numpy,
    "by_element": by_element,
    "assert_close": lambda a, b: assert_close(actual=a, expected=b, **LOOSE),
    "nested": lambda a, b: torch.testing.assert_close({"x": X, "y": [a]}, {"y": [b], "x": X}, **LOOSE),
    "allclose": lambda a, b: torch.allclose(a, b, **LOOSE) or pytest.fail("not close"),
    "method": lambda a, b: a.allclose(b, **LOOSE) or pytest.fail("not close"),
    "numpy": lambda a, b: np.testing.assert_allclose(*(x.float().cpu().numpy() for x in (a, b)), **LOOSE),
    "number": lambda a, b: assert_close(a.sum().item(), b.sum().item(), **LOOSE),
    "list": lambda a, b: np.testing.assert_allclose(a.float().cpu().numpy(), b.tolist(), **LOOSE),
    "literal": lambda a, b: assert_close(a, torch.tensor(b.tolist(), dtype=b.dtype, device="cuda"), **LOOSE),
    "inside": lambda a, b: assert_second_halves(torch.cat([X, a]), torch.cat([-X, b])),
    "helper": lambda a, b: assert_near("y", a, b, 5e-2),
}

@pytest.mark.parametrize("how", COMPARE)
def test_right(how):
    x = torch.randn(200).to("cuda", torch.bfloat16)
    COMPARE[how](silu(x), F.silu(x))

@pytest.mark.parametrize("how", COMPARE)
def test_slightly_off(how):
    x = torch.randn(200, device="cuda", dtype=torch.bfloat16)
    COMPARE[how](silu(x, 1.0001), F.silu(x))

def test_slightly_off_beside_a_mask():
    masked = lambda y: y.masked_fill(X < 0, -1e4)
    assert_close(masked(silu(X, 1.001)), masked(F.silu(X)), **LOOSE)

def test_slightly_off_with_a_copied_module():
    layer = torch.nn.Linear(200, 8).to(X.device, X.dtype)
    assert_close(silu(layer(X), 1.001), F.silu(copy.deepcopy(layer)(X)), **LOOSE)

@torch.inference_mode()
def test_slightly_off_in_inference_mode():
    x = X.view(10, 20).T.reshape(-1).float().bfloat16()
    assert_close(silu(x, 1.001), F.silu(x), **LOOSE)

def test_slightly_off_in_threads():
    test_right_in_threads(1.0001)

def test_right_in_threads(scale=1.0):
    def work(size):
        x = torch.randn(size, device="cuda")
        assert x.dtype == torch.float32
        assert_close(silu(x, scale), F.silu(x), **LOOSE)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [200] * 6))

def test_right_with_a_forked_generator():
    with torch.random.fork_rng(devices=[X.device]):
        x = torch.randn(200, device="cuda")
    assert torch.equal(x, torch.randn(200, device="cuda"))

def test_right_and_timed():
    assert len(triton.testing.do_bench(lambda: silu(X), quantiles=[0.5, 0.2])) == 2
    assert_close(silu(X), F.silu(X), **LOOSE)

def test_wrong_and_timed():
    triton.testing.do_bench(lambda: silu(X))
    assert torch.allclose(silu(X, 2.0), F.silu(X), **LOOSE)

def test_right_with_a_mask_in_the_reference():
    near = torch.isclose(X, X.round(), atol=0.25)
    assert_close(near, (X - X.round()).abs() <= 0.25)

def test_right_at_the_limit_of_its_dtype():
    x = X.half().masked_fill(X > 0, math.inf)
    assert_close(x.nan_to_num(), x.clamp(max=65504))

def test_right_with_torchscript():
    def shifted(x):
        return x + torch.tensor(1.0)

    assert_close(torch.jit.script(shifted)(X), X + 1)

def test_right_to_the_bit():
    assert_close(silu(X * 0 + 2), F.silu(X * 0 + 2), atol=0, rtol=0)

def test_right_and_different():
    assert not torch.allclose(silu(X), X)

def test_right_in_place_of_a_host_copy():
    host = torch.ones(4)
    host.cuda().zero_()
    assert_close(silu(host.cuda()).cpu(), F.silu(torch.ones(4)))

def test_right_without_a_gradient():
    assert_close(X.grad, X.grad, **{"atol": 1.0, "rtol": 1e-6})

def test_right_with_another_gpu(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
        assert torch.cuda.get_device_capability() == (7, 0)
    assert_close(torch.cuda.get_device_capability(), (9, 0))

def test_right_with_a_wider_result():
    assert_close(torch.mm(X[None], X[:, None], out_dtype=torch.float32), X.float().square().sum().view(1, 1))

def test_right_by_kverify():
    kv.assert_matches(silu, F.silu, X)

def test_wrong_by_kverify():
    kv.assert_matches(lambda x: silu(x, 1.001), F.silu, X)

def test_wrong_strides():
    assert_close(silu(X).view(10, 20), F.silu(X).view(10, 20).T.contiguous().T, check_stride=True, **LOOSE)

def test_right_under_autocast():
    with torch.autocast("cuda", dtype=torch.bfloat16):
        y = F.linear(X.view(10, 20), torch.ones(4, 20, device="cuda"))
    assert_close(silu(y), F.silu(y).bfloat16(), **LOOSE)

def test_partly_unseen():
    assert torch.equal(silu(X), silu(X))
    assert (silu(X, 1.001) - F.silu(X)).abs().max() < 0.1

def test_partly_unseen_by_name():
    assert torch.equal(silu(X), silu(X))
    error, tolerance = (silu(X, 1.001) - F.silu(X)).abs().max(), 0.1
    assert tolerance > error

def test_wrong_dtype():
    assert_close(silu(X).float(), F.silu(X), **LOOSE)

def test_marked_line():
    assert_close(
        silu(X, 1.001), F.silu(X), **LOOSE
    )  # kverify: approximate

@pytest.mark.kverify_approximate
def test_marked():
    assert_close(silu(X, 1.001), F.silu(X), **LOOSE)

@pytest.mark.kverify_approximate
def test_wrong_though_marked():
    assert_close(silu(X, 2.0), F.silu(X), **LOOSE)

def test_unseen():
    assert (silu(X) - F.silu(X)).abs().max() < 0.1

@pytest.mark.parametrize("fault", ["overrun", "race", "unwritten"])
def test_wrong_memory(fault):
    assert_close(silu(X, fault=fault)[1:], F.silu(X)[1:], **LOOSE)

def test_wrong_and_caught():
    try:
        silu(X, fault="overrun")
    except Exception:
        pytest.skip("no kernel for this shape")

@pytest.fixture
def overruns_later():
    yield
    with pytest.raises(Exception):
        silu(X, fault="overrun")

def test_erring_in_teardown(overruns_later):
    test_right_to_the_bit()

@pytest.mark.parametrize("make", [lambda: torch.ones(4), lambda: torch.tensor([1.0] * 4)])
def test_wrong_device(make):
    _silu[(1,)](make(), X.clone(), 4, 1.0, None)

def test_wrong_with_words_of_torch():
    raise AssertionError("this accelerator is off")

def test_skipped_large_tensor():
    torch.randn(2**20, 2**20, device="cuda")

def test_skipped_large_matmul():
    x = torch.zeros(1, device="cuda").expand(4096, 2**20)
    x @ x.T

def test_skipped_large_launch():
    _silu[(2**30,)](X, X, 0, 1.0, None)

def test_skipped_graph():
    torch.cuda.CUDAGraph()

def test_skipped_backend():
    torch.compile(silu, backend=lambda graph, inputs: graph)

def test_skipped_count_of_graphs():
    from torch._dynamo.utils import counters

    torch.compile(silu)(X)
    assert counters["stats"]["unique_graphs"] == 1

def test_skipped_speed():
    assert triton.testing.do_bench(lambda: silu(X)) < triton.testing.do_bench(lambda: F.silu(X))

def test_skipped_process():
    multiprocessing.get_context("spawn").Process(target=print).start()

class TestOld(unittest.TestCase):
    def test_skipped_assembly(self):
        with self.assertRaises(Exception):
            silu(X, fault="assembly")

test_right_check = kv.check(
    lambda x: x.sigmoid(), lambda x: 1 / (1 + (-x).exp()), {"x": "8"}, dtypes="bf16", values="normal"
)
"""


def run(project, *flags):
    for name, text in {
        "kernels": KERNELS,
        "conftest": CONFTEST,
        "helpers": HELPERS,
        "test_it": TESTS,
    }.items():
        project.write(f"{name}.py", text, prelude="")
    project.write(
        "pyproject.toml",
        '[tool.kverify]\ncomparisons = ["helpers.assert_near", "helpers.assert_second_halves"]',
    )
    out = project.spawn("pytest", "--junitxml=out.xml", "--tb=short", "--kverify-profile=quick", *flags).out
    cases = ElementTree.parse(project.path / "out.xml").iter("testcase")
    tags = {each.get("name"): {child.tag for child in each} - {"properties"} for each in cases}
    return {name: tag.pop() if tag else "passed" for name, tag in tags.items()}, out


def expected(names, slightly_off):
    by_prefix = {"test_wrong": "failure", "test_skipped": "skipped", "test_slightly_off": slightly_off}
    by_prefix["test_erring"] = "error"
    return {
        name: next((status for prefix, status in by_prefix.items() if name.startswith(prefix)), "passed")
        for name in names
    }


def count(out, heading):
    return int(re.search(rf"^(\d+) {heading}$", out, re.M)[1])


@pytest.mark.slow
def test_a_suite_for_a_gpu_runs_with_the_memory_checks_in_workers(project):
    found, out = run(project, "--kverify-interpret", "-n1")
    assert len(found) == 72
    assert found == expected(found, slightly_off="passed")
    assert count(out, "skipped: too large for the CPU") == 3
    assert count(out, "skipped: cannot run on the CPU") == 6
    assert count(out, "passed, with no comparison seen") == 1
    assert "tolerance of their own" not in out


@pytest.mark.slow
def test_unrounded_a_formula_fault_fails_a_loose_comparison(project):
    found, out = run(project, "--kverify-unrounded")
    assert len(found) == 72
    assert found == expected(found, slightly_off="failure")
    assert count(out, "passed by a tolerance of their own") == 5
    assert count(out, "passed, with no comparison seen") == 1
    assert "compared at     test_it.py:" in out
    assert out.count("norm-relative 0.0001,") >= 7


def test_a_memory_fault_that_an_import_catches_fails_its_file(project):
    text = KERNELS + 'try: silu(torch.ones(3, device="cuda"), fault="overrun")\nexcept Exception: pass'
    project.write("test_it.py", text, prelude="")
    outcome = project.pytest("--kverify-interpret")
    assert outcome.status == pytest.ExitCode.INTERRUPTED
    assert "out of bounds" in outcome.out


def test_an_unknown_comparison_is_named_and_the_process_is_restored(project):
    real = torch.allclose
    project.write("test_it.py", "def test_it(): assert True", prelude="")
    outcome = project.pytest("--kverify-unrounded", "--kverify-comparison=nowhere.close")
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "'nowhere.close' was not found" in outcome.err
    assert torch.allclose is real
    assert not torch.ones(1).is_cuda
