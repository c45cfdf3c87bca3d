"""The state of the user's process, which must be the same after a call of kverify as before it."""

import faulthandler
import gc
import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import hypothesis
import numpy as np
import pytest
import torch
import torch._functorch.config
import triton
import triton.language as tl
from torch import nn
from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction

import kverify as kv
from kverify.errors import KernelFault, MismatchError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, offsets < n) * factor, offsets < n)


tuned_kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], key=["n"])(scale_kernel)


def scale(x, factor=2.0, overrun=0):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    scale_kernel[(triton.cdiv(len(x), 64),)](x.contiguous(), out, len(x) + overrun, factor, BLOCK=64)
    return out


def tuned(x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    tuned_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.contiguous(), out, len(x), 2.0)
    return out


def double(x):
    return x * 2


def crashing(x):
    return x[len(x)]


def interrupted(x):
    raise KeyboardInterrupt


def noisy(x):
    """A reference that draws, and then cannot go on."""
    return (x + torch.rand_like(x)).sum().item()


class Layer(nn.Module):
    """A module whose constructor draws random numbers."""

    def __init__(self, N):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(N))

    def forward(self, x):
        return x * self.weight


def drawn(N):
    """An input from each of the global generators."""
    return torch.randn(N) + torch.from_numpy(np.random.randn(N)) + random.random()


def drawing(x):
    """A right kernel that draws numbers, as one does for a dropout of 0."""
    torch.rand(1, device=x.device)
    drawn(1)
    return x * 2


X = torch.linspace(-1, 1, 50, device=DEVICE)
LAYER = Layer(50).to(DEVICE)


def sweep(kernel, reference, x="N", seed=0, **settings):
    report = kv.check(kernel, reference, {"x": x}, **settings).run(profile="quick", dtype="fp32", seed=seed)
    return report.to_dict()["checks"][0]["status"]


def compare(kernel, reference):
    return kv.compare(kernel, reference, X).to_dict()["checks"][0]["status"]


def interpret(kernel):
    with kv.interpret():
        kernel(X)


def raised(function, *args, **kwargs):
    kinds = KernelFault, MismatchError, KeyboardInterrupt
    try:
        function(*args, **kwargs)
    except kinds as error:
        return next(kind for kind in kinds if isinstance(error, kind))
    return None


# Each call, and what it gives.
CALLS = {
    "check passes": (lambda: sweep(scale, double, grad=False), "passed"),
    "check without a seed": (lambda: sweep(double, double, seed=None), "passed"),
    "check fails": (lambda: sweep(lambda x: scale(x, 3.0), double, grad=False), "failed"),
    "check crashes": (lambda: sweep(crashing, double), "failed"),
    "check has an error": (lambda: sweep(double, noisy), "error"),
    "check is interrupted": (lambda: raised(sweep, interrupted, double), KeyboardInterrupt),
    "check of a tuned kernel": (lambda: sweep(tuned, double, grad=False), "passed"),
    "check of modules": (lambda: sweep(Layer, Layer), "passed"),
    "check of built inputs": (lambda: sweep(double, double, kv.Tensor("N", build=drawn)), "passed"),
    "check of a kernel that draws": (lambda: sweep(drawing, double), "passed"),
    "compare of a kernel that draws": (lambda: compare(drawing, double), "passed"),
    "compare passes": (lambda: compare(scale, double), "passed"),
    "compare has an error": (lambda: compare(scale, noisy), "error"),
    "compare of a tuned kernel": (lambda: compare(tuned, double), "passed"),
    "compare of modules": (lambda: compare(LAYER, LAYER), "passed"),
    "assert_matches passes": (lambda: raised(kv.assert_matches, scale, double, X), None),
    "assert_matches fails": (lambda: raised(kv.assert_matches, scale, torch.sin, X), MismatchError),
    "interpret": (lambda: raised(interpret, scale), None),
    "interpret of a tuned kernel": (lambda: raised(interpret, tuned), None),
    "interpret faults": (lambda: raised(interpret, lambda x: scale(x, overrun=5)), KernelFault),
}

PATCHABLE = [
    *(torch, torch.Tensor, torch.cuda, torch.autograd, torch.compiler, nn.functional),
    *(triton, tl, tl.core, tl.tensor, tl.math, triton.compiler.compiler),
    *(triton.JITFunction, Autotuner, InterpretedFunction),
]


def attributes():
    """The attributes that kverify may patch. An import adds a module to its package, which is no patch."""
    return {
        f"{owner.__name__}.{name}": id(value)
        for owner in PATCHABLE
        for name, value in {**vars(owner), "__class__": type(owner)}.items()
        if not isinstance(value, type(sys)) and name not in ("__warningregistry__", "__slotnames__")
    }


def snapshot():
    cuda, root = torch.backends.cuda, logging.getLogger()
    knobs = {name: x for name, x in vars(triton.knobs).items() if isinstance(x, triton.knobs.base_knobs)}
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return {
        "torch's generator": hash(bytes(torch.get_rng_state().tolist())),
        "CUDA's generators": [state.tolist() for state in torch.cuda.get_rng_state_all()],
        "numpy's generator": hash((np.random.get_state()[1].tobytes(), np.random.get_state()[2:])),
        "Python's generator": hash(random.getstate()),
        "torch's threads": (torch.get_num_threads(), torch.__config__.parallel_info()),
        "Python's threads": threading.enumerate(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device()),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autograd": (torch.is_anomaly_enabled(), torch.autograd.is_multithreading_enabled()),
        "autocast": torch.is_autocast_enabled(DEVICE),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "dispatch mode flag": torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        "deterministic": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic),
        "tf32": (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32),
        "attention": (
            *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
            *(cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled(), torch._C._get_sdp_priority_order()),
        ),
        "donated buffers": torch._functorch.config.donated_buffer,
        "compiler stance": dynamo._stance.stance if dynamo else "default",
        **{f"${name}": value for name, value in os.environ.items()},
        "folder": os.getcwd(),
        "import system": (sys.path[:], sys.meta_path[:]),
        "streams": (sys.stdout, sys.stderr),
        "hooks": (sys.excepthook, sys.gettrace(), sys.getprofile(), faulthandler.is_enabled()),
        "warnings": (warnings.filters[:], warnings.showwarning),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "recursion limit": sys.getrecursionlimit(),
        "numpy": (np.geterr(), np.get_printoptions()),
        "logging": (root.level, root.handlers[:], root.manager.disable),
        "Hypothesis": (hypothesis.settings.get_current_profile_name(), repr(hypothesis.settings.default)),
        **{f"knobs.{name}": (dict(vars(group)), group.knobs) for name, group in knobs.items()},
        # Beside a GPU, Triton creates its driver at the first launch.
        "driver": triton.runtime.driver.active if DEVICE == "cuda" else dict(vars(triton.runtime.driver)),
        "tuner": (
            dict(tuned_kernel.cache),
            tuned_kernel.configs[:],
            id(vars(tuned_kernel).get("best_config")),
        ),
        **attributes(),
    }


def changes(name):
    """What a call changed, with the values before and after it."""
    call, outcome = CALLS[name]
    before = snapshot()
    assert call() == outcome
    after = snapshot()
    return {
        key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)
    }


@pytest.fixture(scope="module", autouse=True)
def imported():
    """What torch imports at its first use sets a warnings filter and a variable, whoever calls it."""
    import torch._dynamo  # noqa: F401


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unusual_settings():
    """Settings that differ from the defaults, so that a reset to those shows."""
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    torch.set_num_threads(threads + 1)
    torch.set_float32_matmul_precision("high")
    torch.set_default_dtype(torch.bfloat16)
    with (
        torch.no_grad(),
        torch.autograd.set_multithreading_enabled(False),
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION),
        torch.compiler.set_stance("eager_on_recompile"),
        np.errstate(all="warn"),
    ):
        yield
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision(precision)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_changes_nothing(name):
    assert changes(name) == {}


@pytest.mark.parametrize("name", ["check fails", "check has an error", "compare passes", "interpret faults"])
@pytest.mark.usefixtures("unusual_settings")
def test_a_call_keeps_settings_that_are_not_the_defaults(name):
    assert changes(name) == {}


@pytest.mark.slow
def test_the_first_calls_of_a_process_change_nothing():
    script = f"""
import runpy
import sympy  # torch's autograd imports it, and it adds a filter for its own warnings
changes = runpy.run_path({__file__!r})["changes"]
for name in ("interpret", "compare passes", "check passes", "check without a seed"):
    assert not (found := changes(name)), (name, found)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_tuner_keeps_its_own_best_config(monkeypatch):
    monkeypatch.setattr(tuned_kernel, "best_config", tuned_kernel.configs[1], raising=False)
    assert changes("compare of a tuned kernel") == {}


@pytest.mark.parametrize("caller", ["reference", "build"])
def test_a_compiled_function_that_runs_beside_the_kernel_is_still_compiled_afterwards(caller):
    factor = torch.compile(lambda x: x * (3 if torch.compiler.is_compiling() else 2), backend="eager")
    try:
        if caller == "reference":
            assert compare(double, lambda x: factor(x)) == "passed"
        else:
            assert sweep(double, double, kv.Tensor("N", build=lambda N: factor(torch.randn(N)))) == "passed"
        assert factor(torch.ones(1)).item() == 3
    finally:
        torch.compiler.reset()
