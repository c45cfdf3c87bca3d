"""Changes to torch's global state that last for one block: the random generators, and `torch.compile`."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch

from kverify._core.patching import patched


def default_generators() -> list[torch.Generator]:
    """torch's own. The GPUs have none until CUDA is initialized, which this must not cause."""
    return [torch.default_generator, *torch.cuda.default_generators]


@contextmanager
def keeping_random_states() -> Iterator[None]:
    """Restore the global generators of Python, numpy and torch after the block.

    kverify draws from its own, but a kernel, a build function or an imported module may draw from these.
    """
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    of_torch = [(generator, generator.get_state()) for generator in default_generators()]
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for generator, state in of_torch:
            generator.set_state(state)


@contextmanager
def uncompiled() -> Iterator[None]:
    """In the block, a function under `torch.compile` runs uncompiled, and dynamo keeps no record of it.

    Turning `torch.compile` off imports it, which takes seconds, so that waits for its first use.
    """
    real, waiting = torch.compile, "torch._dynamo" not in sys.modules

    @wraps(real)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        nonlocal waiting
        if waiting:
            waiting = False
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return real(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(
            patched([(torch, "compile", compile_)]) if waiting else torch.compiler.set_stance("force_eager")
        )
        try:
            yield
        finally:
            waiting = False  # a module may have imported the stand-in
