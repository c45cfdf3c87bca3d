"""The context managers inside which Triton launches are intercepted."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from kverify._core.patching import patched
from kverify._torch.draws import FORCED
from kverify._torch.dry import IS_DRY, BeforeStep
from kverify._torch.global_state import uncompiled
from kverify._torch.poison import poisoned_allocations
from kverify._torch.wide_copies import WideCopies
from kverify._triton.autotune import USE_REAL_AUTOTUNER, Tuning
from kverify._triton.compile import fully_keyed, target_named
from kverify._triton.dry_launcher import DryLauncher
from kverify._triton.fake_cuda import faking_cuda
from kverify._triton.fake_runtime import CUDA_ANSWERS
from kverify._triton.internals import Autotuner, JITFunction
from kverify._triton.interpret_env import FORWARD_TO_JIT
from kverify._triton.interpreter.state import LaunchRules
from kverify._triton.launchers import CpuLauncher, GpuLauncher, Launches, SuiteLauncher, Tuned
from kverify._triton.redirect import VIEW_BASES
from kverify.errors import UsageError

STAND_IN_GENERATORS: Sequence[torch.Generator] = CUDA_ANSWERS["default_generators"]
_Launcher = CpuLauncher | DryLauncher | GpuLauncher | SuiteLauncher
# Innermost last. It is shared by all threads, as CUDA runs a backward pass in a thread of its own.
_launchers: list[_Launcher] = []


@contextmanager
def interpret(*, batched: bool = True) -> Iterator[None]:
    """Run every Triton launch in the block on the CPU, with the memory checks on.

    Wrappers see an H200. A fault raises `kverify.errors.KernelFault` from the launch, and what a GPU would
    get right only by luck is a `RuntimeWarning`. With `batched=False` the programs of a grid run one after
    another, which is slower and gives the same results.
    """
    outer = _launchers[-1] if _launchers else None
    if isinstance(outer, SuiteLauncher) or (
        isinstance(outer, CpuLauncher) and outer.rules.batched == batched
    ):
        yield
        return
    launches = Launches()
    launcher = CpuLauncher(launches, LaunchRules(batched=batched), emits_warnings=True)
    taken_over = _taken_over(launcher, Tuning(config=0, first_call=False, launches=launches))
    # Beside a real GPU, "cuda" keeps its meaning: a launch copies such tensors to the CPU and back.
    with taken_over, faking_cuda(redirects=not torch.cuda.is_available()), poisoned_allocations():
        yield


@contextmanager
def interpret_suite(launcher: SuiteLauncher) -> Iterator[None]:
    """Run the launches of a whole test session on the CPU, whether or not the machine has a GPU."""
    with _taken_over(launcher, Tuning(0, False, Launches())), faking_cuda(redirects=True, on_mix=str):
        yield


def import_context() -> AbstractContextManager[object]:
    """Give a module that is being imported a GPU's answers, on a machine that has no GPU."""
    return fully_keyed() if torch.cuda.is_available() else watch("cpu")


def building_context() -> AbstractContextManager[object]:
    """Let the user's build functions and constructors ask for "cuda", on a machine that has no GPU."""
    return nullcontext() if torch.cuda.is_available() and not IS_DRY.get() else faking_cuda(redirects=True)


@contextmanager
def watch(
    device: str,
    *,
    config: int = 0,
    first_call: bool = False,
    compile_for: Sequence[str] = (),
    stray_reads: Collection[str] = (),
) -> Iterator[Launches]:
    """Record the launches of one call of a kernel, and run them on the CPU or let them run on CUDA.

    Autotuners take their config number `config`, after trials if this is to be a `first_call`. Each kernel
    must also compile for the targets in `compile_for`. The caller is to poison allocations, and to look for
    poison in the results. A read out of bounds from a pointer in `stray_reads` is recorded, and not raised.
    """
    if device not in ("cpu", "cuda"):
        raise UsageError(f"unknown device {device!r}. The devices are: cpu, cuda")
    for name in compile_for:
        target_named(name)
    launches = Launches()
    tuning = Tuning(config, first_call, launches)
    launcher = CpuLauncher(
        launches, LaunchRules(VIEW_BASES, results_are_checked=True, stray_reads=stray_reads), compile_for
    )
    if device == "cuda" and FORCED.get() is not None:  # only the CPU runner can force a draw
        with _taken_over(launcher, tuning), uncompiled():
            yield launches
    elif device == "cuda":
        with _taken_over(GpuLauncher(launches, compile_for), tuning), fully_keyed():
            yield launches
    else:
        with _taken_over(launcher, tuning), faking_cuda(redirects=True, on_mix=launches.mixed_devices.append):
            yield launches


@contextmanager
def interpret_unrounded(
    device: str, copies: WideCopies, config: int, tuned: Tuned, stray_reads: Collection[str]
) -> Iterator[None]:
    """Run every launch in the block on the CPU, in float64, on the `copies` of its tensors.

    On "cuda" the wrapper keeps its real device, since it may cache what it makes there for the next call.
    Autotuners start from what the real call has `tuned`.
    """
    launches = Launches()
    launches.tuned.update(tuned)
    launcher = CpuLauncher(
        launches, LaunchRules(VIEW_BASES, results_are_checked=True, stray_reads=stray_reads, copies=copies)
    )
    with (
        _taken_over(launcher, Tuning(config, False, launches)),
        faking_cuda(redirects=True, on_mix=str) if device == "cpu" else uncompiled(),
    ):
        yield


@contextmanager
def watch_dry(config: int, before_launch: BeforeStep) -> Iterator[DryLauncher]:
    """Find the limits of the launches in the block, and run none. On either device, no GPU is used."""
    launcher = DryLauncher(before_launch)
    with _taken_over(launcher, Tuning(config, False, launcher.launches)), faking_cuda(redirects=True):
        yield launcher


@contextmanager
def _taken_over(launcher: _Launcher, tuning: Tuning) -> Iterator[None]:
    def launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return launcher.run(kernel, args, kwargs, grid, warmup)

    def tune(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(tuner) not in tuners:  # a forced config is its `best_config` only until the block ends
            tuners.add(id(tuner))
            stack.enter_context(patched([(tuner, "best_config", getattr(tuner, "best_config", None))]))
        return tuning.run(tuner, args, kwargs)

    stack = ExitStack()
    tuners: set[int] = set()
    _launchers.append(launcher)
    try:
        forced = [] if USE_REAL_AUTOTUNER.get() else [(Autotuner, "run", tune)]
        with stack, patched([(JITFunction, "run", launch), *forced, FORWARD_TO_JIT]):
            yield
    finally:
        _launchers.pop()
