"""The expected values of a case and their tolerances, found without running the kernel."""

import math
from dataclasses import dataclass

import torch

from kverify._core.names import argument_of
from kverify._judge import statistics
from kverify._judge.codes import code_policy
from kverify._judge.rounding import policy_for
from kverify._judge.scope import Scope
from kverify._oracle.expected import Expected
from kverify._torch.dtypes import is_fp8

_SAMPLES = 64
_PROBE = 0.25  # tolerances
_NEAR = 0.85  # a smallest case fails only just, and the script weighs its elements a little differently


@dataclass(frozen=True)
class Limits:
    """The exact value of one result, and the limits that a script puts on its error."""

    exact: torch.Tensor
    tolerance: torch.Tensor  # infinite where an element is ignored
    norm: float = math.inf  # of the error
    bias: float = math.inf  # of the mean error away from zero, in tolerances


def limits_of(expected: Expected, scope: Scope) -> dict[str, Limits]:
    """The limits of each result, except one that has a judge of its own."""
    tensors = expected.outputs | (expected.gradients if scope.gradients else {})
    return {
        name: _limits(name, exact, expected, scope.ignored(name))
        for name, exact in tensors.items()
        if exact is not None and exact.numel() and expected.pair.settings.output(name).judge is None
    }


def _limits(name: str, raw_exact: torch.Tensor, expected: Expected, ignored: torch.Tensor | None) -> Limits:
    settings, inputs, given = expected.pair.settings, expected.inputs, raw_exact.dtype
    ignored = torch.zeros_like(raw_exact, dtype=torch.bool) if ignored is None else ignored
    raw_exact = raw_exact.double().masked_fill(ignored, 0) if raw_exact.is_floating_point() else raw_exact
    exact = raw_exact.double().nan_to_num(0, 0, 0)
    if settings.has_manual_tolerance:
        tolerance = (settings.atol or 0) + (settings.rtol or 0) * exact.abs()
        return Limits(raw_exact, tolerance.masked_fill(ignored, math.inf))
    is_code = raw_exact.dtype != torch.float64 or is_fp8(given)
    policy = (code_policy if is_code else policy_for)(
        settings, inputs.case.dtype, settings.precision_of(name)
    )
    deviations = expected.deviations(name, policy, _SAMPLES)[0].masked_fill(ignored, 0)
    if is_code:
        reach = statistics.discrete(torch.zeros_like(exact), torch.ones_like(exact), deviations).tolerance
        return Limits(raw_exact, reach.masked_fill(ignored, math.inf))
    argument = inputs.tensors.get(argument_of(name))
    dtype = argument.values.dtype if argument else settings.output(name).dtype or inputs.case.dtype

    def score(error: torch.Tensor) -> statistics.Score:
        return statistics.modelled(error, exact, statistics.step_of(exact, dtype), deviations, dtype)

    bounds = score(torch.zeros_like(exact))
    # The judge's own limit on a bias, read off from what it makes of a known one.
    used = score(_PROBE * bounds.tolerance * exact.sign()).used
    bias = _NEAR * _PROBE / used if used > 0 else math.inf
    return Limits(raw_exact, bounds.tolerance.masked_fill(ignored, math.inf), bounds.norm_tolerance, bias)
