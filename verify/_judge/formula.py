"""The first question: is the formula right? It compares a kernel's unrounded result with the reference's.

An element may differ by 1e-5 of itself, and by 1e-8 of its row or of what the tensor usually holds, since
float64 cancels too. Where that fails the limit follows the conditioning: it grows by what the last digits of
the kernel's constants cost, and by the noise that fp32 would give the reference.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from kverify._judge import statistics
from kverify._judge.statistics import Score, norm, row_scale
from kverify._judge.subgradients import nearest_valid
from kverify._judge.unrounded_runs import UnroundedRuns
from kverify._oracle.constants import (
    CONSTANTS_MARGIN,
    FORMULA_FLOOR,
    FORMULA_RELATIVE,
    FORMULA_VISIBLE,
    LEAST_STEP,
    SIGMAS,
    UNFAITHFUL,
)
from kverify._oracle.expected import Expectation
from kverify._oracle.policy import FINEST
from kverify.errors import OracleError

_SAMPLES, _COSTLY_SAMPLES = 8, 2
# An unrounded run makes no cast to 16 bits, so the noise of one would only hide a wrong formula.
_IN_FP32 = replace(FINEST, stores_state=False, casts_round=False)

Sides = Callable[[], torch.Tensor]  # gives a gradient's one-sided values


@dataclass(frozen=True)
class FormulaVerdict:
    """A tensor's unrounded values, and how far they lie from the reference's."""

    values: torch.Tensor
    error: torch.Tensor  # zero where an element is not judged, or holds a valid subgradient
    score: Score
    norm_rel: float
    has_power: bool  # whether half of each value would have failed

    @property
    def is_right(self) -> bool:
        return self.score.used <= 1


@dataclass(frozen=True)
class NoFormulaVerdict:
    """Why the question could not be answered for a tensor."""

    reason: str


def judge_formula(
    name: str,
    exact: torch.Tensor,
    ignored: torch.Tensor | None,
    real_error: torch.Tensor,
    runs: UnroundedRuns,
    expected: Expectation,
    sides: Sides | None,
) -> FormulaVerdict | NoFormulaVerdict:
    """`real_error` is the size of the real run's error in each element, and at least half an ulp."""
    values = runs.plain.tensors.get(name)
    if values is None or values.shape != exact.shape:
        return NoFormulaVerdict(runs.plain.inexact or "its unrounded run gives other tensors")
    values = values.to(exact.device)
    is_settled = values == exact if ignored is None else (values == exact) | ignored
    error = (values - exact).masked_fill_(is_settled, 0).nan_to_num_(math.inf, math.inf, -math.inf)
    exact = (
        exact.nan_to_num(0, 0, 0) if ignored is None else exact.nan_to_num(0, 0, 0).masked_fill_(ignored, 0)
    )
    scale = row_scale(exact)
    limit = FORMULA_RELATIVE * exact.abs() + FORMULA_FLOOR * scale + LEAST_STEP
    if _used(error, limit) > 1:
        scale = scale.clamp(min=runs.usual.ordinary(name))
        allowed = expected.pair.settings.approximation
        for more in _widenings(name, scale * max(FORMULA_FLOOR, allowed), runs, expected):
            if _used(error, limit := limit + more) <= 1:
                break
        if sides is not None and _used(error, limit) > 1:
            error = error.masked_fill(nearest_valid(values, sides(), limit, FORMULA_RELATIVE) == values, 0)
        if _used(error, limit) <= 1:
            if norm(error) > max(FORMULA_VISIBLE, allowed) * norm(scale):
                return NoFormulaVerdict("the last digits of its constants or inputs decide too much")
        elif reason := runs.why_inexact(name):
            return NoFormulaVerdict(reason)
        elif norm(error) > UNFAITHFUL * norm(real_error):
            return NoFormulaVerdict("it errs more without its roundings than with them")
    score = Score(_used(error, limit), "formula", limit, norm(limit))
    norm_rel = norm(error) / max(norm(exact), norm(limit))
    return FormulaVerdict(values, error, score, norm_rel, bool((exact.abs() > 2 * limit).any()))


def _widenings(
    name: str, floor: torch.Tensor, runs: UnroundedRuns, expected: Expectation
) -> Iterator[torch.Tensor]:
    """What the limit may grow by, the cheapest first."""
    yield floor
    yield CONSTANTS_MARGIN * row_scale(runs.constants_cost(name).to(floor.device))
    with suppress(OracleError):  # an op whose noise has no model
        count = _COSTLY_SAMPLES if expected.is_costly else _SAMPLES
        deviations, _ = expected.deviations(name, _IN_FP32, count)
        yield SIGMAS * statistics.sigma_of(deviations)
    yield floor.new_tensor(FORMULA_FLOOR * runs.usual.at_scale(name))


def _used(error: torch.Tensor, limit: torch.Tensor) -> float:
    return float((error.abs() / limit).nan_to_num_(math.inf, math.inf).max())
