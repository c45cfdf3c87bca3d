"""Gives the threads that a test starts the stand-in GPU too. torch's modes belong to one thread."""

import contextvars
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import overrides
from torch.utils import _python_dispatch

from kverify._core.patching import Patch

# Held for each torch op and each launch. While those run they change the process, as its default dtype.
ONE_AT_A_TIME = threading.RLock()


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def locked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with ONE_AT_A_TIME:
            return function(*args, **kwargs)

    return locked


def sharing_modes() -> list[Patch]:
    """Patches under which a new thread runs in the modes that are on now."""
    start = threading.Thread.start
    stacks: list[tuple[Any, list[Any]]] = [
        (overrides, overrides._get_current_function_mode_stack()),
        (_python_dispatch, _python_dispatch._get_current_dispatch_mode_stack()),
    ]

    def in_modes(run: Callable[[], None]) -> None:
        with ExitStack() as stack:
            for module, modes in stacks:
                for mode in modes:  # to enter one would set flags that all threads share
                    module._push_mode(mode)
                    stack.callback(module._pop_mode)
            run()

    @functools.wraps(start)
    def start_in_modes(thread: threading.Thread) -> None:
        vars(thread)["run"] = functools.partial(contextvars.copy_context().run, in_modes, thread.run)
        start(thread)

    return [(threading.Thread, "start", start_in_modes)]
