"""Controls the random numbers of a kernel: seeds torch's generators, and forces draws to an end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from kverify._core.patching import patched_variable
from kverify._torch.dispatch import WrapperMode, traits_of
from kverify._torch.global_state import default_generators

aten = torch.ops.aten

UNIFORM_OPS = ("rand", "rand_like", "uniform_")
BERNOULLI_OPS = ("bernoulli", "bernoulli_")


@dataclass(frozen=True)
class End:
    """An extreme value for each kind of draw."""

    bits: int  # the 32 that Triton's generator gives
    is_top: bool  # whether a uniform draw of torch's is just below 1, and not 0
    is_one: bool  # whether a Bernoulli draw of torch's is 1


# `tl.rand` is just below 1 at the first and the last, and 0 at the others. A kernel that reads the bits in
# its own way, as signed or unsigned, has its ends among these too.
ENDS = (
    End(0x7FFF_FFFF, is_top=True, is_one=True),
    End(0x0000_0000, is_top=False, is_one=True),
    End(0xFFFF_FFFF, is_top=True, is_one=False),
    End(0x8000_0000, is_top=False, is_one=False),
)


@dataclass
class ForcedDraws:
    """Replaces by `end` the draws that would have been from `low` to `high`, as shares of their range.

    A draw is chosen by its value, so a backward pass that makes it again gets the same replacement.
    """

    end: End
    low: float = 0.0
    high: float = 1.0
    replaced: set[float] = field(default_factory=set)  # the least and the largest of each block

    @property
    def takes_all(self) -> bool:
        return (self.low, self.high) == (0, 1)

    def choose(self, shares: npt.NDArray[np.float64]) -> npt.NDArray[np.bool_]:
        chosen = (shares >= self.low) & (shares < self.high)
        if chosen.any():
            self.replaced |= {shares[chosen].min(), shares[chosen].max()}
        return chosen


FORCED: ContextVar[ForcedDraws | None] = ContextVar("forced", default=None)


def seed_torch(seed: int, others: Sequence[torch.Generator] = ()) -> None:
    """Like `torch.manual_seed`, which would also leave a seed behind for a GPU that is not in use yet."""
    for generator in default_generators():
        generator.manual_seed(seed % 2**63)
    for offset, generator in enumerate(others, 1):
        generator.manual_seed(seed + offset)


@contextmanager
def forcing(draws: ForcedDraws) -> Iterator[None]:
    """In the block, Triton's draws and torch's uniform and Bernoulli ones are forced."""
    with patched_variable(FORCED, draws), _Innermost(_ForcingMode(draws)):
        yield


def probability_of(func: OpOverload, args: Sequence[Any]) -> Any:
    """The number or the tensor from which a Bernoulli op draws."""
    if len(args) > 1:
        return args[1]
    return 0.5 if traits_of(func).is_mutable else args[0]


def range_of(args: Sequence[Any]) -> tuple[float, float]:
    """From where to where a uniform op draws."""
    return args[1] if len(args) > 1 else 0.0, args[2] if len(args) > 2 else 1.0


def dropout_by_bernoulli(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """`native_dropout`, in the steps that torch takes on a CPU."""
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0.0), mask


class _Innermost(TorchFunctionMode):
    """Enters a dispatch mode around each call, so that it sees an op before any that were entered since."""

    def __init__(self, mode: WrapperMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not any(word in getattr(func, "__name__", "") for word in _MAY_DRAW):
            return func(*args, **kwargs or {})
        with self._mode:
            return func(*args, **kwargs or {})


_MAY_DRAW = ("rand", "uniform", "bernoulli", "dropout", "attention", "grad")


class _ForcingMode(WrapperMode):
    """Forces the draws of torch's own ops."""

    def __init__(self, draws: ForcedDraws) -> None:
        super().__init__()
        self._draws = draws

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = traits_of(func).name if isinstance(func, OpOverload) and "out" not in kwargs else ""
        if name in UNIFORM_OPS:
            return self._uniform(func, args, kwargs)
        if name in BERNOULLI_OPS and self._draws.takes_all:
            self._draws.replaced.add(0)
            p = torch.as_tensor(probability_of(func, args), device=args[0].device)
            target = args[0] if traits_of(func).is_mutable else torch.empty_like(args[0])
            return target.copy_(p > 0 if self._draws.end.is_one else p >= 1)
        if name == "native_dropout" and self._draws.takes_all:
            with self:
                return dropout_by_bernoulli(*args)
        return func(*args, **kwargs)

    def _uniform(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        draws, name, (low, high) = self._draws, traits_of(func).name, range_of(args)
        if not draws.takes_all:
            out = func(*args, **kwargs)
            shares = (out.detach().double().cpu().numpy() - low) / (high - low)
            chosen = torch.as_tensor(draws.choose(np.asarray(shares)))
            return out.masked_fill_(chosen.to(out.device), self._value(out.dtype, low, high))  # type: ignore[no-any-return]
        draws.replaced |= {0, 1}
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        make = {"rand": aten.zeros.default, "rand_like": aten.zeros_like.default}.get(name)
        target: torch.Tensor = make(*args, **options) if make else args[0]
        return target.fill_(self._value(target.dtype, low, high))

    def _value(self, dtype: torch.dtype, low: float, high: float) -> float:
        return low + (high - low) * (1 - torch.finfo(dtype).eps / 2) if self._draws.end.is_top else low
