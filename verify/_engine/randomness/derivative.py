"""Tests that a backward pass is the derivative of the forward pass under the same draws.

With the seed fixed and the roundings removed, a kernel is a smooth function, and a central difference must
match its gradient. That needs no view of the mask, so it holds inside attention or a fused norm. What the
difference misses by itself, at a kink or a sharp bend, is measured on the reference.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from kverify._core.findings import Finding
from kverify._engine.randomness.calls import Calls, Tensors, seeded
from kverify._execute.unrounded import run_unrounded
from kverify._inputs.tensors import InputTensor
from kverify._judge.distributions.messages import describe_evidence
from kverify._judge.distributions.two_sample import REFERENCE_CALLS, STAGES, evidence
from kverify._oracle.draws import Draws
from kverify._torch.trees import map_leaves
from kverify._torch.wide_copies import Rounding
from kverify._triton import Tuned

_LEAST_STEP = 2.0**-12  # relative
_FLOOR = 1e-4  # of the terms' norm, as for a formula
_CANCELS = 1e-6  # of the outputs' terms, for the kernel's fp32 constants
_SPARE = 4  # times what the reference's difference misses
_CLEAR = 0.05

# From a seed, other input values and whether gradients are wanted: the results.
Call = Callable[[int, Tensors, bool], Tensors]


class _NotExact(Exception):
    """The kernel cannot run without its roundings."""


def with_other_draws(calls: Calls, gradients: Sequence[str], tuned: Tuned) -> Finding | None:
    """The finding, if one of these gradients does not belong to the call's own forward pass."""
    names = [name.removeprefix("grad.") for name in gradients]
    names = [x for x in names if x in calls.inputs.tensors and calls.inputs.tensors[x].values.itemsize > 1]

    def kernel(seed: int, values: Tensors, backward: bool) -> Tensors:
        def changed(path: str, leaf: object) -> object:
            is_changed = isinstance(leaf, InputTensor) and path in values
            return replace(leaf, values=values[path]) if is_changed else leaf  # type: ignore[type-var]

        roots = {name: x for name, x in calls.inputs.arguments.items() if name in values}
        inputs = calls.inputs.with_arguments(
            {name: map_leaves(changed, x, name) for name, x in roots.items()}
        )
        upstream = calls.upstream if backward else {}
        results = run_unrounded(
            calls.pair, seeded(inputs, seed), upstream, calls.written, calls.device, Rounding(), tuned
        )
        if results.inexact:
            raise _NotExact
        return results.tensors

    def reference(seed: int, values: Tensors, backward: bool) -> Tensors:
        given = {name: tensor.values for name, tensor in calls.inputs.tensors.items()}
        return calls.reference_call(Draws(seed), {**given, **values})

    def misses(call: Call, moved: Sequence[str], count: int) -> list[float]:
        return [_miss(calls, call, moved) for _ in range(count)]

    names = [name for name in names if name in calls.inputs.arguments]
    try:
        if not names or (seen := _miss(calls, kernel, names)) <= _SPARE * _FLOOR:
            return None
        if seen <= _SPARE * max(misses(reference, names, 4)):
            return None
        excess = {x: min(misses(kernel, [x], 2)) / max(_FLOOR, *misses(reference, [x], 2)) for x in names}
        worst, ours, theirs = max(names, key=excess.__getitem__), list[float](), list[float]()
        for wanted, least_z in STAGES[:3]:
            ours += misses(kernel, [worst], wanted - len(ours))
            theirs += misses(reference, [worst], REFERENCE_CALLS * wanted - len(theirs))
            test = evidence(np.array(ours) / _SPARE - _FLOOR, np.array(theirs))
            if test.is_proof or test.z < least_z:
                break
    except _NotExact:
        return None
    if not test.is_proof:
        return None
    details = (
        ("error", f"with one seed and no roundings, it misses a central difference by {np.median(ours):.2g}"),
        (
            "likely cause",
            "the backward pass draws another mask, or the passes apply it at other points",
        ),
        ("evidence", describe_evidence(test)),
    )
    title = f"grad.{worst} is not the gradient of what the same call returned"
    return Finding("values", f"grad.{worst}", title, details, is_marginal=min(ours) < _FLOOR * _SPARE)


def _miss(calls: Calls, call: Call, moved: Sequence[str]) -> float:
    """How far the gradients miss the central difference along a random step, relative to its terms."""
    seed = calls.new_seed()
    ends = {name: _stepped(calls, calls.inputs.tensors[name]) for name in moved}
    results = call(seed, {}, True)
    up, down = (call(seed, {name: pair[side] for name, pair in ends.items()}, False) for side in (0, 1))
    change = scale = 0.0
    for name, gradient in calls.upstream.items():
        weights = gradient.values.double()
        change += float((weights * (up[name] - down[name]).cpu()).sum())
        scale += float((weights * (up[name] - down[name]).cpu()).norm())
        scale += _CANCELS / _FLOOR * _LEAST_STEP * float((weights * up[name].cpu()).norm())
    for name, (above, below) in ends.items():
        terms = _gradient(results, name) * (above.double() - below.double())
        change, scale = change - float(terms.sum()), scale + float(terms.norm())
    return abs(change) / scale if scale > 0 and np.isfinite(change) else 0.0


def _gradient(results: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    return results.get(f"grad.{name}", torch.zeros(())).cpu()


def _stepped(calls: Calls, tensor: InputTensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values a step up and a step down, in their own dtype. Zeros stay, as they may be on a kink."""
    x = tensor.values
    shape = [size if stride else 1 for size, stride in zip(x.shape, tensor.geometry.strides, strict=True)]
    signs = torch.as_tensor(calls.rng.choice([-1.0, 1.0], shape))
    step = signs * max(torch.finfo(x.dtype).eps, _LEAST_STEP) * x.double().abs().log2().floor().exp2()
    return (x.double() + step).to(x.dtype), (x.double() - step).to(x.dtype)
