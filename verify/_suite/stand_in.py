"""The stand-in GPU for a whole test session, and its record of each test."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.context import SpawnProcess
from typing import Any, NoReturn

import numpy as np
import torch
from torch.jit import _builtins
from torch.utils import _device
from torch.utils._python_dispatch import _disable_current_modes

from kverify import _api
from kverify._core.locations import is_library_code
from kverify._core.patching import Patch, patched, patched_variable
from kverify._engine.single_call import compare_call
from kverify._suite.allowance import Allowance, SpendingMode
from kverify._suite.arrays import wide_arrays
from kverify._suite.comparisons import Comparisons, Seen
from kverify._suite.compiling import CompileWatch
from kverify._suite.cuda_aliases import cuda_aliases
from kverify._suite.threads import ONE_AT_A_TIME, one_at_a_time, sharing_modes
from kverify._torch.poison import poisoned_allocations
from kverify._torch.unrounded import without_rounding
from kverify._torch.wide_copies import Rounding, WideCopies
from kverify._triton import Place, SuiteLauncher, interpret_suite, is_missing_from_the_stand_in, set_place
from kverify._triton.fake_runtime import ON_MEASURING
from kverify._triton.redirect import is_wrapper
from kverify.errors import UnsupportedError, UsageError

TOO_LARGE, CANNOT_RUN = "too large for the CPU", "cannot run on the CPU"
_ASSERTIONS = [
    *((torch.testing, name) for name in ("assert_close", "assert_allclose")),
    *((np.testing, name) for name in ("assert_allclose", "assert_array_equal")),
    *((np.testing, name) for name in ("assert_almost_equal", "assert_array_almost_equal")),
]
_PREDICATES = [
    *((owner, name) for owner in (torch, torch.Tensor) for name in ("allclose", "equal")),
    (np, "allclose"),
]
_MASKS = [(owner, "isclose") for owner in (torch, torch.Tensor, np)]


@dataclass(frozen=True)
class TestRecord:
    """What one test did."""

    launches: int
    comparisons: Seen
    has_measured: bool  # whether it asked for a time, or for the memory in use


class StandIn:
    """While it is open, CUDA code runs on the CPU. `skip` ends a test, given a category and a reason."""

    def __init__(self, is_unrounded: bool, skip: Callable[[str, str], NoReturn]) -> None:
        self._copies = WideCopies(Rounding(), spans_a_test=True) if is_unrounded else None
        self._comparisons = Comparisons(self._copies)
        self._allowance = Allowance(functools.partial(skip, TOO_LARGE))
        self._cannot_run = functools.partial(skip, CANNOT_RUN)
        self._launcher = SuiteLauncher(self._copies, self._allowance.spend, self._cannot_run)
        self._compiles = CompileWatch(self._stop_a_test)
        self._is_in_test = self._has_measured = False
        self._stack, self._helpers = ExitStack(), ExitStack()

    def open(self) -> None:
        # torch fills these tables on first use, and knows its functions in them by identity.
        _device._device_constructors()
        own, builtins = dict(vars(torch)), _builtins._get_builtin_table()
        self._patch()
        for name, function in own.items():
            if (new := vars(torch)[name]) is not function and id(function) in builtins:
                builtins[id(new)] = builtins[id(function)]  # for `torch.jit.script`
                self._stack.callback(builtins.pop, id(new), None)

    def _patch(self) -> None:
        enter, watching = self._stack.enter_context, self._comparisons.watching
        enter(interpret_suite(self._launcher))
        enter(poisoned_allocations() if self._copies is None else without_rounding(self._copies))
        if self._copies is not None:
            enter(patched(wide_arrays(self._copies)))
            enter(
                patched((torch, name, _on_the_host(getattr(torch, name))) for name in ("as_tensor", "tensor"))
            )
        enter(SpendingMode(self._allowance))
        enter(patched([*sharing_modes(), (self._launcher, "run", one_at_a_time(self._launcher.run))]))
        enter(patched_variable(ON_MEASURING, self._note_measuring))
        enter(self._compiles.watching())
        enter(patched(cuda_aliases()))
        # Before any import of the tests', which may take these by name.
        for kind, functions in (("assertion", _ASSERTIONS), ("predicate", _PREDICATES), ("mask", _MASKS)):
            enter(patched((owner, name, watching(getattr(owner, name), kind)) for owner, name in functions))
        enter(patched([(_api, "compare_call", self._compare_call), (SpawnProcess, "start", self._spawn)]))

    def close(self) -> None:
        self._helpers.close()
        self._stack.close()

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._stack.close()
        try:
            yield
        finally:
            self.open()

    def watch_helpers(self, names: Sequence[str]) -> None:
        """Take these functions of the project's for comparisons, under every name that a module has them."""
        self._helpers.close()
        for function in dict.fromkeys(map(_function_named, names)):
            self._helpers.enter_context(
                patched(_everywhere(function, self._comparisons.watching(function, "helper")))
            )

    def begin_test(self, seconds: float, is_approximate: bool) -> None:
        self._is_in_test, self._has_measured = True, False
        self._allowance.reset(seconds)
        self._launcher.reset()
        self._comparisons.seen = Seen(is_approximate=is_approximate)
        if self._copies is not None:
            self._copies.reset()

    def begin_call(self, function: object) -> None:
        """Begin the test's own function, after its fixtures."""
        self._compiles.begin_test(function)

    def end_test(self) -> None:
        """Let whatever follows run to its end, as a teardown must."""
        self._is_in_test = False
        self._allowance.reset()

    def unlimited(self) -> AbstractContextManager[None]:
        """In the block, nothing counts toward the test's time."""
        return self._allowance.paused()

    def record(self) -> TestRecord:
        return TestRecord(self._launcher.launches.count, self._comparisons.seen, self._has_measured)

    def take_memory_fault(self) -> Exception | None:
        """The first that a launch has raised since the last call, even if the code caught it."""
        fault, self._launcher.memory_fault = self._launcher.memory_fault, None
        return fault

    def _note_measuring(self) -> None:
        self._has_measured = True

    def _stop_a_test(self, reason: str) -> None:
        if self._is_in_test:
            self._cannot_run(reason)

    def _spawn(self) -> NoReturn:
        self._cannot_run("it spawns processes, which have no stand-in GPU")

    def _compare_call(self, *args: Any) -> Any:
        """`kv.compare`, which judges the formula by itself and needs the real roundings."""
        self._comparisons.seen.count += 1
        with _disable_current_modes():
            return compare_call(*args)


def why_it_cannot_run(error: BaseException, record: TestRecord) -> str | None:
    """The reason, if a test's error comes from what the CPU lacks."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    is_own = trace is not None and not is_library_code(trace.tb_frame.f_code.co_filename)
    if is_own and isinstance(error, AssertionError | ZeroDivisionError):  # its message may hold any text
        is_about_cost = record.has_measured and not record.comparisons.has_failed
        return "it measures a GPU's time or memory" if is_about_cost else None
    is_lacking = isinstance(error, UnsupportedError) or is_missing_from_the_stand_in(error)
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__ if is_lacking else None


def _on_the_host(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`torch.tensor` or its like, whose caller an unrounded run's patches hide from `Redirect`."""

    @functools.wraps(factory)
    def make(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        with ONE_AT_A_TIME:  # it reads the default dtype outside any op
            made = factory(data, *args, **kwargs)
        has_device = len(args) > 1 or kwargs.get("device") is not None or _device.CURRENT_DEVICE is not None
        is_placed = has_device or kwargs.get("pin_memory") or isinstance(data, torch.Tensor)
        if not is_placed and is_wrapper(sys._getframe(1)):
            set_place(made, Place.HOST)
        return made

    return make


def _function_named(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"the comparison {name!r} was not found: {error}. Name it as the tests import it, such as "
            "tests.utils.assert_close."
        ) from None
    if not callable(function):
        raise UsageError(f"the comparison {name!r} is no function.")
    return function  # type: ignore[no-any-return]


def _everywhere(function: object, replacement: Callable[..., Any]) -> list[Patch]:
    """Patches for each module, or class of a module, that holds `function`."""
    found: list[Patch] = []
    for module in list(sys.modules.values()):
        members = getattr(module, "__dict__", {})
        classes = [x for x in members.values() if type(x) is type and x.__module__ == members.get("__name__")]
        for owner in (module, *classes):
            held = getattr(owner, "__dict__", {})
            found += [(owner, name, replacement) for name, value in held.items() if value is function]
            static = [name for name, x in held.items() if type(x) is staticmethod and x.__func__ is function]
            found += [(owner, name, staticmethod(replacement)) for name in static]
    return found
