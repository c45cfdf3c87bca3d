"""Deals with `torch.compile`'s limit of recompiles, which a sweep soon reaches.

Past it, torch runs a function uncompiled for the rest of the process, or raises under `fullgraph=True`.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

import torch

from kverify.errors import UnsupportedError

T = TypeVar("T")


def forget_compiled() -> None:
    """So that what ran earlier in this process has not used up the limit."""
    if _counted("stats")["unique_graphs"] or _limits_reached():
        torch.compiler.reset()
    for reason in _limits_reached():
        del _counted("unimplemented")[reason]


def is_out_of_recompiles(error: BaseException) -> bool:
    errors = sys.modules.get("torch._dynamo.exc")
    return errors is not None and isinstance(error, errors.FailOnRecompileLimitHit)


def recompiling(call: Callable[[], T]) -> T:
    """`call` is made again if torch did not compile all of it, so it must start from fresh tensors."""
    if _limits_reached():
        forget_compiled()
    for _ in range(2):
        try:
            result = call()
            if not _limits_reached():
                return result
        except Exception as error:
            if not is_out_of_recompiles(error):
                raise
        forget_compiled()
    raise UnsupportedError(
        "a single case recompiles a function more often than torch._dynamo.config.recompile_limit allows."
    )


def _counted(kind: str) -> Counter[str]:
    """Importing torch's compiler takes seconds, and without it nothing has been compiled."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters[kind] if utils else Counter()


def _limits_reached() -> list[str]:
    return [reason for reason in _counted("unimplemented") if "recompile limit exceeded" in reason]
