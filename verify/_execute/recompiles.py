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

_GIVEN_UP = (
    "torch.compile reached its limit of recompiles, and ran later kinds of case uncompiled. "
    "With fullgraph=True it compiles every case"
)


def forget_compiled() -> None:
    """So that what ran earlier in this process has not used up the limit."""
    if _counted("stats")["unique_graphs"]:
        torch.compiler.reset()
    for reason in _limits_reached():
        del _counted("unimplemented")[reason]


def notes_on_compiles() -> list[str]:
    """About what has run since `forget_compiled`."""
    return [_GIVEN_UP] if _limits_reached() else []


def is_out_of_recompiles(error: BaseException) -> bool:
    errors = sys.modules.get("torch._dynamo.exc")
    return errors is not None and isinstance(error, errors.FailOnRecompileLimitHit)


def recompiling(call: Callable[[], T]) -> T:
    """`call` is made again if torch refuses to compile, so it must start from fresh tensors."""
    for _ in range(2):
        try:
            return call()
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
