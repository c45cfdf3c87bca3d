"""Accepts any valid subgradient at a tie or a kink.

The reference is run again with its inputs nudged by far less than an ulp. Where its outputs stay put and a
gradient jumps, the kernel may lie anywhere between the values seen.
"""

import itertools
from collections.abc import Iterator, Mapping

import torch

from kverify._oracle.expected import Expectation

_NUDGE = 1e-10
_JUMP = 1e-6  # a relative change that no smooth function gets from the nudge
_RANDOM_NUDGES = 8
_HUGE = 1e100

Tensors = Mapping[str, torch.Tensor]


def one_sided_gradients(expected: Expectation, got: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For each gradient, the exact one and those at the nudged inputs, stacked."""
    seen = {name: [exact] for name, exact in expected.gradients.items() if exact is not None}
    plain = {name: tensor.values for name, tensor in expected.inputs.tensors.items()}
    floats = {name: exact for name, exact in expected.outputs.items() if exact.is_floating_point()}
    inputs = {name: x.double() for name, x in plain.items() if x.is_floating_point()}

    def add(direction: Tensors, sign: int = 1) -> Mapping[str, torch.Tensor | None]:
        values = {name: _nudged(x, sign * direction[name]) for name, x in inputs.items()}
        outputs, gradients = expected.nudged(plain | values)
        if all(_stays(outputs[name], exact) for name, exact in floats.items()):
            for name, stack in seen.items():
                if (gradient := gradients.get(name)) is not None:
                    stack.append(torch.where(gradient.isfinite(), gradient, stack[0]))
        return gradients

    ramps = {
        name: torch.linspace(0.5, 1, x.numel(), dtype=x.dtype).view(x.shape) for name, x in inputs.items()
    }
    ordered = add(ramps)
    add(ramps, -1)
    add({name: _in_kernel_order(x, ramps[name], ordered, got, f"grad.{name}") for name, x in inputs.items()})
    for direction, sign in itertools.product(_directions(expected, got, ramps), (1, -1)):
        add(direction, sign)
    return {name: torch.stack(stack) for name, stack in seen.items()}


def nearest_valid(
    got: torch.Tensor, sides: torch.Tensor, tolerance: torch.Tensor, eps: float
) -> torch.Tensor:
    """The exact gradient, with the kernel's own choice wherever that is a valid one."""
    exact, low, high = sides[0], sides.amin(0), sides.amax(0)
    size = torch.maximum(low.abs(), high.abs())
    kinked = high - low > _JUMP * size
    room = tolerance + 8 * eps * size * kinked
    valid = kinked & (got >= low - room) & (got <= high + room)
    # Tied elements share one gradient. Where all sides agree on a sum along an axis, the kernel must too.
    for axis in range(got.ndim):
        sums = sides.sum(axis + 1, keepdim=True)
        fixed = sums.amax(0) - sums.amin(0) <= _JUMP * size.sum(axis, keepdim=True)
        valid &= ~(fixed & ((got.sum(axis, keepdim=True) - sums[0]).abs() > room.sum(axis, keepdim=True)))
    return torch.where(valid, got, exact)


def _nudged(x: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    """Infinities tie too, so they become finite first."""
    x = x.nan_to_num(torch.nan, _HUGE, -_HUGE)
    return x + direction * (x.abs().nan_to_num(0) * _NUDGE + 1e-30)


def _in_kernel_order(
    x: torch.Tensor, ramp: torch.Tensor, ramped: Mapping[str, torch.Tensor | None], got: Tensors, name: str
) -> torch.Tensor:
    """The ramp, shuffled among the ties of each row so that a sort gives each the kernel's gradient."""
    if not x.ndim or (exact := ramped.get(name)) is None or name not in got:
        return ramp

    def order(gradient: torch.Tensor) -> torch.Tensor:
        by_gradient = gradient.double().cpu().argsort(dim=-1, stable=True)
        return by_gradient.gather(-1, x.gather(-1, by_gradient).argsort(dim=-1, stable=True))

    return ramp.scatter(-1, order(got[name]), ramp.gather(-1, order(exact)))


def _directions(expected: Expectation, got: Tensors, ramps: Tensors) -> Iterator[Tensors]:
    def kernel_side(name: str, ramp: torch.Tensor) -> torch.Tensor:
        """Favours the elements to which the kernel gave more gradient than the reference did."""
        found, exact = got.get(f"grad.{name}"), expected.gradients.get(f"grad.{name}")
        if found is None or exact is None:
            return torch.zeros_like(ramp)
        return (found.double().abs() - exact.abs()).sign().nan_to_num().cpu()

    yield {name: kernel_side(name, ramp) for name, ramp in ramps.items()}
    if len(ramps) > 1:
        zeros = {name: torch.zeros_like(ramp) for name, ramp in ramps.items()}
        yield from (zeros | {name: ramp} for name, ramp in ramps.items())
    generator = torch.Generator().manual_seed(0)
    for _ in range(_RANDOM_NUDGES // 2):
        yield {name: torch.randn(x.shape, generator=generator, dtype=x.dtype) for name, x in ramps.items()}


def _stays(nudged: torch.Tensor, exact: torch.Tensor) -> bool:
    if nudged.shape != exact.shape or exact.numel() == 0:
        return nudged.shape == exact.shape
    nudged = torch.where(exact.isinf() & (nudged.abs() > _HUGE**0.5), nudged * torch.inf, nudged)
    atol = 100 * _JUMP * float(exact.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    return bool(torch.isclose(nudged, exact, rtol=0, atol=atol, equal_nan=True).all())
