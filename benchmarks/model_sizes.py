"""Checks the shipped kernels at their model sizes, on a GPU, and prints a table of their errors.

Usage: python benchmarks/model_sizes.py [--planted] [NAME...]

A time covers the whole case, from making its inputs to the verdict, with the kernels compiled. The memory is
the most that torch had allocated outside the kernel's own passes. `--planted` makes one kernel 3% too large
in each of the two deep models, where the check must fail: phase 2's backward, and SwiGLU's forward.
"""

import argparse
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch

from kverify._describe.description import Description
from kverify._describe.settings import read_dtypes
from kverify._discover.targets import find_checks
from kverify._engine.prepared_case import CaseVerdict, PreparedCase, run_case
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case
from kverify.kernels import mhc_model, residual_merge

DEVICE = "cuda"
FACTOR = 1.03


def _scaled_forward(owner: Any, name: str) -> AbstractContextManager[Any]:
    function = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: function(*args) * FACTOR)


def _scaled_backward(function: Any) -> AbstractContextManager[Any]:
    backward = function.backward
    return mock.patch.object(function, "backward", lambda ctx, grad: backward(ctx, grad * FACTOR))


PLANTED: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "block_attn_res_recomputed": lambda: _scaled_backward(residual_merge._Phase2),
    "MhcLanguageModel": lambda: _scaled_forward(mhc_model, "swiglu"),
}


def cases(description: Description) -> Iterator[Case]:
    for title, example in description.settings.examples.items():
        sizes = dict(example.dims)
        leading = sizes.pop("...", ())
        yield Case(read_dtypes(example.dtypes)[0], sizes, leading, example=title)


class Measurement:
    """A `CaseHook` that calls the kernel once more beforehand, to compile it, and measures the rest."""

    def __init__(self) -> None:
        self.compiling = 0.0  # the seconds of that call
        self.peak_bytes = 0  # outside the kernel's passes

    def __call__(self, prepared: PreparedCase, not_fused: Collection[str]) -> CaseVerdict:
        _ = prepared.oracle, prepared.scope  # or the first call would compute them
        before, started = torch.cuda.max_memory_allocated(), time.perf_counter()
        prepared.run()
        self.compiling = time.perf_counter() - started
        observed = prepared.run()
        torch.cuda.reset_peak_memory_stats()
        verdict = prepared.judge(observed, not_fused)
        self.peak_bytes = max(before, torch.cuda.max_memory_allocated())
        return verdict


def measure(name: str, description: Description, case: Case) -> bool:
    """Prints a row, and returns whether the case passed."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    measured, started = Measurement(), time.perf_counter()
    verdict = run_case(description.pair, build_inputs(description, case), DEVICE, hook=measured)
    seconds = time.perf_counter() - started - measured.compiling
    errors = [
        [each.metrics.norm_rel for tensor, each in verdict.tensors.items() if tensor.startswith(kind)]
        for kind in ("out", "grad")
    ]
    used = max((each.metrics.tolerance_used for each in verdict.tensors.values()), default=0)
    passed = not verdict.findings and verdict.tensors.keys() == set(verdict.tensor_names)
    cells = [
        f"`{name}` {case.example}",
        *(f"{max(each):.1e}" if each else "" for each in errors),
        f"{used:.0%}",
    ]
    cells += [f"{seconds:.0f}", f"{measured.peak_bytes / 2**30:.1f}", "passed" if passed else "failed"]
    print("|", " | ".join(cells), "|", flush=True)
    for finding in verdict.findings[:3]:
        print(f"    {finding.title}: {'; '.join(text for _, text in finding.details)}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--planted", action="store_true")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the model sizes need a GPU")
    print(f"| {torch.cuda.get_device_name()} | outputs | gradients | used | seconds | GiB | verdict |")
    as_expected = []
    for entry in find_checks(["kverify.kernels"]):
        name, description = entry.name.partition("::")[2], entry.description
        if name in (given.names or [name]) and (name in PLANTED or not given.planted):
            for case in cases(description):
                with PLANTED[name]() if given.planted else nullcontext():
                    as_expected.append(measure(name, description, case) != given.planted)
    return 0 if as_expected and all(as_expected) else 1


if __name__ == "__main__":
    sys.exit(main())
