"""Supplies the random numbers of a reference, so that each of its passes makes the same draws."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from kverify._core.patching import patched_variable
from kverify._torch.dispatch import WrapperMode, tensors_in, traits_of
from kverify._torch.draws import (
    BERNOULLI_OPS,
    UNIFORM_OPS,
    End,
    dropout_by_bernoulli,
    probability_of,
    range_of,
)
from kverify.errors import OracleError

_TOP = 1 - 2.0**-53
_TINY = 1e-300
_COMPARISONS = ("gt", "ge", "lt", "le")


@dataclass(frozen=True)
class Draw:
    """One call of a random op."""

    name: str
    shape: tuple[int, ...]
    is_mask: bool  # whether it is a Bernoulli draw with one probability for all elements
    candidates: int  # the turns in which `InTurn` gives each outcome; 0 if it cannot


@dataclass
class Draws:
    """Draws as torch does, from `seed`. `made` lists those of the first pass that had any."""

    seed: int = 0
    made: list[Draw] = field(default_factory=list)

    def values(self, func: OpOverload, args: Sequence[Any], drawn: torch.Tensor) -> torch.Tensor:
        """What to give in place of `drawn`."""
        return drawn

    def watching(self) -> AbstractContextManager[object]:
        return nullcontext()


@dataclass(kw_only=True)
class AtEnd(Draws):
    """Gives all uniform and Bernoulli draws the same extreme value."""

    end: End

    def values(self, func: OpOverload, args: Sequence[Any], drawn: torch.Tensor) -> torch.Tensor:
        name = traits_of(func).name
        if name in UNIFORM_OPS:
            low, high = range_of(args)
            return drawn.fill_(low + (high - low) * _TOP * self.end.is_top)
        if name in BERNOULLI_OPS:
            p = torch.as_tensor(probability_of(func, args))
            return drawn.copy_(p > 0 if self.end.is_one else p >= 1)
        return drawn


@dataclass(kw_only=True)
class InTurn(Draws):
    """Lets candidate number `turn` of each row win a sample, if it can."""

    turn: int

    def values(self, func: OpOverload, args: Sequence[Any], drawn: torch.Tensor) -> torch.Tensor:
        name = traits_of(func).name
        if name == "multinomial":
            counts: torch.Tensor = (args[0] > 0).cumsum(-1)
            return (counts <= self.turn % counts[..., -1:]).sum(-1, keepdim=True).expand_as(drawn)
        if name == "exponential_":
            drawn.fill_(1)[..., self.turn] = _TINY
        elif name in UNIFORM_OPS:
            low, high = range_of(args)
            drawn.fill_((low + high) / 2)[..., self.turn // 2] = low + (high - low) * _TOP * (self.turn % 2)
        return drawn


@dataclass
class Watched(Draws):
    """Also finds whether a uniform draw is used for more than a comparison with a number."""

    has_other_uses: bool = False
    uniform: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)

    def watching(self) -> AbstractContextManager[object]:
        return _UsesMode(self)


class _UsesMode(WrapperMode):
    """Follows uniform draws through views and copies."""

    def __init__(self, draws: Watched) -> None:
        super().__init__()
        self._draws = draws

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        out, traits, draws = func(*args, **kwargs), traits_of(func), self._draws
        given = tensors_in(args)
        is_used = any(x.untyped_storage() in draws.uniform for x in given)
        if traits.name in UNIFORM_OPS or (is_used and traits.name in ("_to_copy", "clone")):
            draws.uniform.add(out.untyped_storage())
        elif is_used and not traits.is_view:
            draws.has_other_uses |= traits.name not in _COMPARISONS or sum(x.ndim > 0 for x in given) > 1
        return out


_DRAWS: ContextVar[Draws | None] = ContextVar("draws", default=None)
_PASS: ContextVar[tuple[Draws, Iterator[int]]] = ContextVar("pass")


def drawing(draws: Draws) -> AbstractContextManager[None]:
    """In the block, references get these draws. Outside, they get those of seed 0."""
    return patched_variable(_DRAWS, draws)


@contextmanager
def supplying_draws() -> Iterator[None]:
    """The context of one pass of the reference."""
    draws = _DRAWS.get() or Draws()
    with patched_variable(_PASS, (draws, count())), draws.watching():
        yield


def draw(
    mode: TorchDispatchMode, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], device: Any
) -> tuple[Any, bool]:
    """The result of a random op under `mode`, and whether its arguments define one. It has no noise."""
    traits = traits_of(func)
    if traits.name == "native_dropout":
        with mode:
            return dropout_by_bernoulli(*args), True
    if "out" in kwargs or traits.name.startswith("rrelu") or len(func._schema.returns) != 1:
        raise OracleError(f"the reference calls {func}, whose draws kverify cannot model.")
    draws, numbers = _PASS.get()
    number = next(numbers)
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        own = list(tree_map_only(torch.Tensor, _on_cpu, args))
        is_defined = _make_valid(func, own)
        drawn = _run_seeded(func, own, kwargs, draws.seed * 1024 + number)
        if number == len(draws.made):
            draws.made.append(_describe(func, own, drawn))
        values = draws.values(func, own, drawn).to(device)
    with mode:
        return args[0].copy_(values) if traits.is_mutable else values.clone(), is_defined


def _on_cpu(x: torch.Tensor) -> torch.Tensor:
    dtype = torch.float64 if x.is_floating_point() else x.dtype
    return x.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def _run_seeded(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], seed: int) -> torch.Tensor:
    """Run the op on the CPU, in float64. Not every op takes a generator, so it borrows the global one."""
    dtype = kwargs.get("dtype")
    changes: dict[str, Any] = {"device": torch.device("cpu"), "generator": None}
    changes |= {"dtype": torch.float64} if dtype and dtype.is_floating_point else {}
    state = torch.default_generator.get_state()
    try:
        torch.default_generator.manual_seed(_mixed(seed))
        return func(*args, **{key: changes.get(key, value) for key, value in kwargs.items()})  # type: ignore[no-any-return]
    finally:
        torch.default_generator.set_state(state)


def _mixed(seed: int) -> int:
    """The CPU's generator reads only the low 32 bits of a seed, so they must depend on all."""
    return (seed * 0x9E37_79B9_7F4A_7C15 % 2**64) >> 32


def _make_valid(func: OpOverload, args: list[Any]) -> bool:
    """Replace probabilities that torch would refuse, such as a row of NaN. Returns False if it did."""
    name = traits_of(func).name
    if name == "multinomial":
        is_valid = args[0].isfinite().all() and (args[0] >= 0).all() and args[0].any(-1).all()
        probabilities = args[0]
    elif name in BERNOULLI_OPS and isinstance(probabilities := probability_of(func, args), torch.Tensor):
        is_valid = ((probabilities >= 0) & (probabilities <= 1)).all()
    else:
        return True
    if not is_valid:
        probabilities.fill_(1)
    return bool(is_valid)


def _describe(func: OpOverload, args: Sequence[Any], drawn: torch.Tensor) -> Draw:
    name, candidates, is_mask = traits_of(func).name, 0, False
    if name in BERNOULLI_OPS:
        p = torch.as_tensor(probability_of(func, args))
        is_mask = not p.numel() or bool(p.min() == p.max())
    elif name == "multinomial" and drawn.numel() and drawn.shape[-1] == 1:
        candidates = int((args[0] > 0).sum(-1).max())
    elif (name == "exponential_" or name in UNIFORM_OPS) and drawn.ndim:
        candidates = drawn.shape[-1] * (2 if name in UNIFORM_OPS else 1)
    return Draw(name, tuple(drawn.shape), is_mask, candidates)
