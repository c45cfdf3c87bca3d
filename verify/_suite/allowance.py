"""Stops a test that is too large for a CPU. Its cost is estimated from sizes, so every machine agrees."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from kverify._suite.threads import one_at_a_time
from kverify._torch.budget import MATMULS, predicted_size
from kverify._torch.dispatch import WrapperMode, tensors_in, traits_of

# Rough seconds on one core: of a torch op, of an element, of a random one, and of a multiply-add.
_OP, _ELEMENT, _DRAW, _PRODUCT = 5e-5, 2e-9, 1e-8, 4e-11
# A test passes over its largest tensor hundreds of times. So its size tells early that time will run out.
_ELEMENTS_PER_SECOND = 2**21


class Allowance:
    """The seconds that the current test may still take. `stop` gets the reason once it would take more."""

    def __init__(self, stop: Callable[[str], NoReturn]) -> None:
        self._stop = stop
        self._seconds = self._left = math.inf

    def reset(self, seconds: float = math.inf) -> None:
        self._seconds = self._left = seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        kept = self._seconds, self._left
        self.reset()
        try:
            yield
        finally:
            self._seconds, self._left = kept

    def spend(self, seconds: float, elements: int = 0) -> None:
        """Take the time of a step, which makes a tensor of so many elements."""
        self._left -= seconds
        if self._left < 0 or elements > self._seconds * _ELEMENTS_PER_SECOND:
            reason = f"it would take over {self._seconds:g} s"
            self.reset()  # for its `finally` blocks
            self._stop(reason)


class SpendingMode(WrapperMode):
    """Spends the time of each torch op, before it runs if its size can be told."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self._allowance = allowance

    @one_at_a_time
    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(func, OpOverload) or (traits := traits_of(func)).is_view:
            self._allowance.spend(_OP)
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if any(x.is_meta for x in tensors_in(args)) or str(kwargs.get("device")) == "meta":
                return func(*args, **kwargs)
            size = predicted_size(traits, args)
            self._allowance.spend(_OP + _PRODUCT * _products(traits.name, args, size), size)
            out = _quickly(func, args, kwargs)
            size = max((x.numel() for x in tensors_in([out, args])), default=0)
            self._allowance.spend(size * (_DRAW if traits.is_random else _ELEMENT))
        return out


def _quickly(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a 16-bit matmul in fp32, which rounds as a GPU does. torch's own can be 100 times slower."""
    is_matmul = func._overloadname == "default" and traits_of(func).name in MATMULS
    if is_matmul and (dtypes := {x.dtype for x in tensors_in(args)}) in ({torch.float16}, {torch.bfloat16}):
        return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs).to(*dtypes)
    return func(*args, **kwargs)


def _products(name: str, args: Sequence[Any], size: int) -> int:
    """The multiply-adds of an op whose result has `size` elements."""
    if name in MATMULS:
        return int(size * tensors_in(args)[-2].shape[-1])
    if name.startswith("_scaled_dot_product"):
        query, key = args[1:3] if name.endswith("backward") else args[:2]
        return int(4 * query.numel() * key.shape[-2])
    if name == "convolution":
        return int(args[0].numel() // args[0].shape[1] * args[1].numel())
    return 0
