"""Tells the tests that inspect what `torch.compile` made. It is off on the CPU, so they cannot run."""

import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from kverify._core.patching import patched
from kverify._triton.redirect import is_wrapper

# What torch offers to inspect its graphs and its generated code, apart from a backend and `counters`.
_INSPECTORS = frozenset(
    """
    CompileCounter CompileCounterWithBackend generated_kernel_count graph_break_count graph_count
    run_and_get_code run_and_get_kernels run_and_get_triton_code
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)
_INSPECTS = "it inspects the graphs of torch.compile, which is off"
_HAS_BACKEND = "it has a backend for torch.compile, which is off"


class CompileWatch:
    """Gives `stop` the reason as soon as a test inspects a compilation. Outside a test, `stop` returns."""

    def __init__(self, stop: Callable[[str], None]) -> None:
        self._stop, self._counting = stop, ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._counting, patched([(torch, "compile", self._checked(torch.compile))]):
            yield

    def begin_test(self, function: object) -> None:
        if "torch._dynamo.utils" not in sys.modules:
            return
        self._watch_counters()
        if _INSPECTORS.intersection(getattr(getattr(function, "__code__", None), "co_names", ())):
            self._stop(_INSPECTS)

    def _watch_counters(self) -> None:
        """Tests import `counters` by name. It is a defaultdict, so while it is empty each read is seen."""

        def missing() -> Counter[str]:
            if is_wrapper(sys._getframe(1)):
                self._stop(_INSPECTS)
            return Counter()

        counters = sys.modules["torch._dynamo.utils"].counters
        counters.clear()
        self._counting.close()
        self._counting.callback(setattr, counters, "default_factory", counters.default_factory)
        counters.default_factory = missing

    def _checked(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def checked(model: Any = None, **options: Any) -> Any:
            if model is None:
                return functools.partial(checked, **options)
            if is_own := _is_own(options.get("backend", "inductor")):
                self._stop(_HAS_BACKEND)
            compiled = compile_(model, **options)
            self._watch_counters()  # dynamo may have been imported only now
            return self._stopping(compiled) if is_own else compiled

        return checked

    def _stopping(self, compiled: Any) -> Any:
        """What was compiled at import, for the tests that will call it."""
        if isinstance(compiled, torch.nn.Module):
            compiled.register_forward_pre_hook(lambda *_: self._stop(_HAS_BACKEND))
            return compiled

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            self._stop(_HAS_BACKEND)
            return compiled(*args, **kwargs)

        return call


def _is_own(backend: Any) -> bool:
    """Whether a backend is a callable, or the name under which the project has registered one."""
    if not isinstance(backend, str):
        return callable(backend)
    if backend == "inductor":
        return False
    return not getattr(torch._dynamo.lookup_backend(backend), "__module__", "torch").startswith("torch")
