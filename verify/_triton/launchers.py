"""The replacements for `JITFunction.run`, on the CPU and on a GPU, and their record of the launches."""

import re
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from kverify._core.locations import is_library_code
from kverify._core.patching import patched_variable
from kverify._torch.devices import one_thread
from kverify._torch.wide_copies import WideCopies
from kverify._triton.binding import HOPPER, KernelCall, bind
from kverify._triton.compile import COMPILER_ERRORS, as_compile_errors, require_compiles
from kverify._triton.cost import seconds_of
from kverify._triton.coverage import Coverage, line_coverage
from kverify._triton.extents import Extents, count_trips, extents_of, lanes_of
from kverify._triton.fake_driver import H200
from kverify._triton.internals import JITFunction
from kverify._triton.interpret_env import front_end_restored
from kverify._triton.interpreter.state import LaunchRules, Trace
from kverify._triton.launch_checks import (
    GridTooLarge,
    grid_sizes,
    require_accepted,
    require_few_enough_threads,
    require_grid_fits,
)
from kverify._triton.layouts import warps_of
from kverify._triton.lowering import Lowered, lower
from kverify.errors import CompileError, KverifyError, MemoryFault, UnsupportedError

_TF32_DOT = re.compile(r"tt\.dot .*inputPrecision = tf32\b.* : tensor<[\dx]+xf32>")
_NARROW_DOT = re.compile(r"tt\.dot .*(: tensor<[\dx]+xf8|-> tensor<[\dx]+xf16>)")

_launch_on_gpu = JITFunction.run
# Whether `Launches.lowered` is filled on a GPU too, at the cost of a second run of the front end.
LOWERS_ON_GPU = ContextVar("lowers_on_gpu", default=False)
_MEASURES_ON_GPU = ContextVar("measures_on_gpu", default=False)
_ON_LANES: ContextVar[Callable[[str, int], None]] = ContextVar("on_lanes", default=lambda name, lanes: None)
# By an autotuner and one of its keys: the configs that pruning left at the first such launch.
Tuned = dict[tuple[Any, tuple[Any, ...]], tuple[Any, ...]]


class Launches:
    """The counts, traces and coverage of a block's launches. It is updated while the block runs."""

    def __init__(self) -> None:
        self.count = 0  # launches begun
        self.tf32 = False  # whether one had an fp32 dot at tf32 precision
        self.narrow_sums = False  # whether one had a dot that may sum in fp16, or fp8 products in 14 bits
        self.configs = 0  # the most configs that an autotuner had to choose from
        self.lowered: set[Lowered] = set()
        self.traces: dict[Lowered, Trace] = defaultdict(Trace)
        self.control_traces: dict[Lowered, Trace] = defaultdict(Trace)  # of a GPU: grids and loops alone
        self.tuning = Coverage()
        self.tuned: Tuned = {}
        self.offered: dict[
            tuple[Any, str], frozenset[str]
        ] = {}  # the same by name, which keeps no argument alive
        self.mixed_devices: list[str] = []  # messages on torch ops that got host tensors and the GPU's

    @property
    def warnings(self) -> list[str]:
        """Warnings about what a GPU gets right only by luck: one of each kind for each source line."""
        return list(self.warnings_by_site.values())

    @property
    def warnings_by_site(self) -> dict[tuple[str, str], str]:
        """The same by kind and line. The text differs between calls, as it names programs and elements."""
        return {key: text for trace in self.traces.values() for key, text in trace.warnings.items()}

    @property
    def stray_reads(self) -> dict[str, str]:
        """By pointer, a message on a read out of bounds that was let pass."""
        return {name: text for trace in self.traces.values() for name, text in trace.stray_reads.items()}

    @property
    def extents(self) -> Extents:
        return extents_of(self.traces | self.control_traces, self.configs, self.count)

    @property
    def coverage(self) -> Coverage:
        total = self.tuning
        for lowered, trace in self.traces.items():
            total = total.merge(line_coverage(lowered, frozenset(trace.reached)))
        return total


@dataclass(frozen=True)
class CpuLauncher:
    """Runs launches on the interpreter, and records them in `launches`."""

    launches: Launches
    rules: LaunchRules
    compile_for: Sequence[str] = ()
    emits_warnings: bool = False
    spend: Callable[[float], None] | None = None  # gets the seconds that each launch will take, beforehand

    def run(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, warmup: bool
    ) -> Any:
        __tracebackhide__ = True
        self.launches.count += not warmup
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            call = bind(kernel, HOPPER, args, kwargs)
            require_few_enough_threads(call)
            lowered = lower(call)
            self.launches.lowered.add(lowered)
            for target in self.compile_for:
                require_compiles(kernel, target, args, kwargs)
        if not warmup:
            sizes = grid_sizes(call, grid)
            require_accepted(call, lowered, sizes)
            self._execute(lowered, call, sizes)
        return CompiledStandIn(kernel, call)

    def _execute(self, lowered: Lowered, call: KernelCall, grid: tuple[int, int, int]) -> None:
        __tracebackhide__ = True
        _ON_LANES.get()(lowered.name, lanes_of(lowered, grid))
        trace = self.launches.traces[lowered]
        trace.note_grid(grid)
        known = len(trace.warnings)
        try:
            with plain_torch():
                kernel, arguments = lowered.kernel, list(call.arguments())
                if self.spend is not None:
                    self.spend(seconds_of(lowered, grid, arguments))
                if (copies := self.rules.copies) is not None:
                    copies.note_arguments(argument.value for argument in arguments)
                    copies.note_launch(arguments[index].value for index in kernel.operand_arguments)
                    kernel = kernel.widened(copies.rounding)
                kernel.launch(grid, arguments, self.rules, trace, warps_of(call, lowered))
        except KverifyError as error:
            raise error.with_traceback(None) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            text = f"kverify failed to run {lowered.kernel.name}, which is not the kernel's fault: {error!r}"
            raise UnsupportedError(text) from error
        finally:
            self.launches.tf32 |= trace.tf32
            self.launches.narrow_sums |= trace.narrow_sums
        if self.emits_warnings:
            for text in list(trace.warnings.values())[known:]:
                _warn_at_the_launch(text)


class SuiteLauncher:
    """Runs the launches of a project's own tests. `skip` gets the reason if one cannot run on the CPU."""

    def __init__(
        self, copies: WideCopies | None, spend: Callable[[float], None], skip: Callable[[str], NoReturn]
    ) -> None:
        self._rules, self._spend, self._skip = LaunchRules(copies=copies), spend, skip
        self.reset()

    def reset(self) -> None:
        """Begin another test."""
        self.launches = Launches()
        self.memory_fault: MemoryFault | None = None

    def run(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, warmup: bool
    ) -> Any:
        __tracebackhide__ = True
        launcher = CpuLauncher(self.launches, self._rules, emits_warnings=True, spend=self._spend)
        try:
            return launcher.run(kernel, args, kwargs, grid, warmup)
        except MemoryFault as fault:
            self.memory_fault = self.memory_fault or fault
            raise
        except UnsupportedError as error:  # a wrapper or a test may catch any `Exception`
            self._skip(str(error).partition("\n")[0])


@dataclass(frozen=True)
class GpuLauncher:
    """Passes launches on to Triton, and records them in `launches`."""

    launches: Launches
    compile_for: Sequence[str]

    def run(
        self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, warmup: bool
    ) -> Any:
        self.launches.count += not warmup
        if LOWERS_ON_GPU.get():
            self.launches.lowered.add(lower(bind(kernel, HOPPER, args, kwargs)))
        for target in self.compile_for:
            require_compiles(kernel, target, args, kwargs)
        if _MEASURES_ON_GPU.get() and not warmup:
            self._measure(kernel, args, kwargs, grid)
        with front_end_restored(), as_compile_errors(kernel, "this GPU", COMPILER_ERRORS):
            compiled = _launch_on_gpu(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if compiled is not None and not warmup:
            self.launches.tf32 |= _contains(compiled, _TF32_DOT)
            self.launches.narrow_sums |= _contains(compiled, _NARROW_DOT)
        return compiled

    def _measure(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> None:
        """Record the launch's extents. A kernel that cannot be lowered here, as in Gluon, gets none."""
        with suppress(CompileError, UnsupportedError), plain_torch():
            call = bind(kernel, HOPPER, args, kwargs)
            lowered, sizes = lower(call), grid_sizes(call, grid)
            require_grid_fits(lowered.name, sizes)
            _ON_LANES.get()(lowered.name, lanes_of(lowered, sizes))
            trace = self.launches.control_traces[lowered]
            trace.note_grid(sizes)
            # A copy to the host would wait for another stream, and so hide a race with it.
            if torch.cuda.current_stream() == torch.cuda.default_stream():
                count_trips(lowered, sizes, list(call.arguments()), trace)


class CompiledStandIn:
    """The result of a CPU launch. Wrappers size grids by its metrics, which are a typical kernel's."""

    n_regs = 32
    n_spills = 0
    n_max_threads = H200.max_threads_per_block

    def __init__(self, kernel: Any, call: KernelCall) -> None:
        self._kernel = kernel
        self._launch_options = call.launch_options
        self._constants = {
            name: value
            for name, (type_, value) in zip(call.values, call.specialisation, strict=True)
            if type_ == "constexpr"
        }
        self.name = call.function.__name__
        self.asm: dict[str, str] = {}
        defaults = {"name": self.name, "shared": 1024, "num_warps": 4, "num_stages": 3, "num_ctas": 1}
        self.metadata = SimpleNamespace(**{**defaults, **call.launch_options})

    def _init_handles(self) -> None:
        """Triton's tutorials call this before they read `n_regs`."""

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        def launch(*args: Any, stream: object = None) -> None:
            given = dict(zip(self._kernel.arg_names, args, strict=False))
            self._kernel[grid](**{**self._constants, **given, **self._launch_options})

        return launch


def watching_lanes(callback: Callable[[str, int], None]) -> AbstractContextManager[None]:
    """In the block, `callback` gets each launch's kernel name and lanes, and may raise to stop it."""
    return patched_variable(_ON_LANES, callback)


def limiting_lanes(most: int) -> AbstractContextManager[None]:
    """In the block, a launch whose programs' blocks have more elements in all raises `GridTooLarge`."""

    def require(name: str, lanes: int) -> None:
        if lanes > most:
            raise GridTooLarge(f"{name}: a launch of {lanes:,} lanes costs too much")

    return watching_lanes(require)


def measuring_extents() -> AbstractContextManager[None]:
    """In the block, `Launches.extents` is filled on a GPU too, at the cost of running the front end again."""
    return patched_variable(_MEASURES_ON_GPU, True)


def _warn_at_the_launch(text: str) -> None:
    """Attribute a warning to the innermost line of the user's code, which says `kernel[grid](...)`."""
    frames = enumerate(reversed(traceback.extract_stack()), start=1)
    depth = next((depth for depth, frame in frames if not is_library_code(frame.filename)), 1)
    warnings.warn(text, RuntimeWarning, stacklevel=depth)


@contextmanager
def plain_torch() -> Iterator[None]:
    """The few torch calls of a launch are hidden from modes, and too small to gain from threads."""
    with one_thread(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@lru_cache(maxsize=1024)
def _contains(compiled: Any, op: re.Pattern[str]) -> bool:
    return op.search(compiled.asm["ttir"]) is not None
