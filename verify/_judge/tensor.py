"""Judges the values of one tensor: its formula, then its rounding."""

import math
from dataclasses import dataclass, replace

import torch

from kverify._core.findings import Finding
from kverify._core.names import CUSTOM_JUDGE
from kverify._core.results import Metrics
from kverify._describe.calls import call_by_name
from kverify._inputs.tensors import to_float64
from kverify._judge import statistics
from kverify._judge.code_patterns import code_pattern, group_pattern, near_pattern, nibble_pattern
from kverify._judge.codes import code_score
from kverify._judge.diagnosis import ErrorAnalysis, Pattern, analyse_errors
from kverify._judge.formula import FormulaVerdict, NoFormulaVerdict, Sides, judge_formula
from kverify._judge.messages import WRONG_FORMULA, rejected_values, wrong_formula, wrong_values
from kverify._judge.metrics import measure
from kverify._judge.packing import ranks_of
from kverify._judge.rounding import RoundingJudge
from kverify._judge.scope import Scope
from kverify._judge.statistics import Score
from kverify._judge.tensor_error import TensorError
from kverify._judge.unrounded_runs import UnroundedRuns
from kverify._oracle.constants import CLOSE, RESIDUE, SIGMAS, STAGES
from kverify._oracle.expected import Expectation
from kverify._oracle.policy import FINEST
from kverify._torch.dtypes import SWEPT_DTYPES
from kverify.errors import DescriptionError, OracleError


@dataclass(frozen=True)
class TensorVerdict:
    """The result of judging one tensor in one case. It passed if it has no `finding`."""

    metrics: Metrics
    precision: str | None  # the tightest precision that it met
    bound: str  # what its metrics are measured against: a precision, or "by hand"
    has_power: bool  # whether zeros would have failed
    finding: Finding | None
    analysis: ErrorAnalysis | None = None
    is_zero: bool = False  # whether it has no power because its true value is zero
    # Whether its pass alone shows nothing: zeros, or half of each value, would have passed too.
    is_inconclusive: bool = False
    test: str = ""  # the one that used most of its tolerance
    formula_error: float | None = None  # norm-relative, without roundings
    no_formula: str | None = None  # why that could not be measured, if it was tried
    loses_small_values: bool = False  # whether it passed only because its error is far below its usual size
    idioms: frozenset[str] = frozenset()  # those that its tolerance allows for
    tolerance: torch.Tensor | None = None  # of each element, kept after a failure in rounding


class TensorJudge(TensorError):
    """Compares one tensor with its exact value, in the elements that `scope` does not ignore."""

    def __init__(
        self,
        name: str,
        got: torch.Tensor,
        exact: torch.Tensor,
        scope: Scope,
        expected: Expectation,
        runs: UnroundedRuns | None = None,
    ) -> None:
        super().__init__(
            name, got, exact, scope, name in expected.gradients, expected.pair.settings.output(name)
        )
        self.expected, self.settings, self.runs = expected, expected.pair.settings, runs
        self.formula: FormulaVerdict | None = None
        self.rejected: torch.Tensor | None = None  # by its own judge

    def judge(self, may_be_fused: bool, sides: Sides | None = None) -> TensorVerdict:
        """The verdict. `sides` gives the one-sided gradients, where the reference has kinks."""
        declared = self.settings.precision_of(self.name)
        precision: str | None
        has_power, is_marginal, idioms = None, False, frozenset[str]()
        no_formula = self._judge_formula(sides)
        formula = self.formula
        rounding = RoundingJudge(self, self.expected, self.runs if formula else None)
        if self.settings.output(self.name).judge is not None:
            score, has_power = self._custom_score()
            precision = bound = CUSTOM_JUDGE
        elif self.settings.has_manual_tolerance:
            atol, rtol = self.settings.atol or 0, self.settings.rtol or 0
            score = statistics.by_hand(self.error, self.exact, atol, rtol)
            precision, bound = None, "by hand"
        elif self.is_code:
            score = code_score(self, self.expected, declared)
            precision = bound = declared if self.error.any() else "rounded"
        elif formula and not formula.is_right:
            return self._wrong_formula(formula, declared)
        elif rounded := statistics.within_rounding(self.error, self.step):
            score, precision, bound = rounded, "rounded", "rounded"
        else:
            score, precision = rounding.score(declared, sides), declared
            bound, has_power = precision, self._has_power(score, rounding.deviations)
            is_marginal = self._is_marginal(score, rounding.deviations)
            if rounding.deviations is not None:
                idioms = self.expected.idioms(self.name, rounding.policy(declared))
            if score.used <= 1 and declared == "eager" and may_be_fused and rounding.meets_fused():
                precision = "fused"
        metrics = measure(self.got, self.exact, self.error + self.excused, self.dtype, score)
        finding = None if score.used <= 1 else self._finding(score, metrics)
        if has_power is None:
            has_power = self._has_power(score, None)
        if formula and formula.has_power:
            has_power, is_marginal = True, False
        analysis = self._analysis(self.raw, self.error, score) if finding else None
        is_zero = not has_power and self._is_zero(score, rounding)
        is_inconclusive = not (finding or is_zero) and (is_marginal or not has_power)
        is_inconclusive = is_inconclusive and not (rounding.deviations is not None and self._is_close())
        return TensorVerdict(
            metrics,
            None if finding else precision,
            bound,
            has_power,
            finding,
            analysis,
            is_zero,
            is_inconclusive,
            score.test,
            formula.norm_rel if formula else None,
            no_formula,
            rounding.loses_small_values and not finding,
            idioms,
            score.tolerance if finding and formula else None,
        )

    def _judge_formula(self, sides: Sides | None) -> str | None:
        """Set `formula` if the question applies and has an answer. Returns the reason if it has none."""
        is_own = self.settings.output(self.name).judge is not None or self.settings.has_manual_tolerance
        if self.runs is None or is_own or self.is_code or self.dtype not in SWEPT_DTYPES:
            return None
        real_error, exact = self.error.abs().maximum(self.step / 2), self.raw_exact.double()
        formula = judge_formula(self.name, exact, self.ignored, real_error, self.runs, self.expected, sides)
        if isinstance(formula, NoFormulaVerdict):
            return formula.reason
        self.formula = formula
        if formula.is_right:  # what it errs by without roundings has been judged
            by_rounding = self.got - formula.values
            is_nearer = by_rounding.abs() < self.error.abs()
            self.error = torch.where(is_nearer, by_rounding, self.error)
            self.excused = torch.where(is_nearer, formula.error, 0)
        return None

    def _wrong_formula(self, formula: FormulaVerdict, declared: str) -> TensorVerdict:
        """The verdict. It shows the unrounded values, unless the real ones are NaN or unwritten."""
        score = formula.score
        if math.isfinite(score.used) and bool(self.error.isfinite().all()):
            finding = wrong_formula(self.name, self.raw_exact, formula)
            metrics = measure(self.got, self.exact, self.error, self.dtype, score)
            analysis = self._analysis(formula.values, formula.error, score)
        else:
            error = torch.where(self.error.isfinite(), formula.error.nan_to_num(0, 0, 0), self.error)
            score = replace(score, used=math.inf)
            metrics = measure(self.got, self.exact, self.error, self.dtype, score)
            finding = wrong_values(self.name, self.raw, self.raw_exact, error, score, metrics)
            finding = replace(finding, cause="formula").with_detail(*WRONG_FORMULA)
            analysis = self._analysis(self.raw, error, score)
        return TensorVerdict(
            metrics, None, declared, True, finding, analysis, test=score.test, formula_error=formula.norm_rel
        )

    def _analysis(self, got: torch.Tensor, error: torch.Tensor, score: Score) -> ErrorAnalysis:
        sizes = self.expected.inputs.case.sizes
        analysis = analyse_errors(self.name, got, self.exact, error, score.tolerance, sizes)
        if not self.is_code:
            text = None if analysis.patterns else group_pattern(got.to(error.device).double(), self.exact)
            return replace(analysis, patterns=(Pattern(text, text),)) if text else analysis
        found, wanted, wrong = got.to(error.device), self.raw_exact, error.abs() > score.tolerance
        text = nibble_pattern(*(self.packed or (found, wanted)))
        if self.packed and (packing := self.settings.output(self.name).packed):
            found, wanted = (ranks_of(x, packing) for x in self.packed)
        text = text or code_pattern(found, wanted, wrong) or group_pattern(self.got, self.exact)
        text = text or near_pattern(found, wanted, wrong)
        return replace(analysis, patterns=(Pattern(text, text),)) if text else analysis

    def _is_close(self) -> bool:
        """Whether the error is within the dtype's epsilon overall, and within a few in each element."""
        eps, size = torch.finfo(self.dtype).eps, self.exact.abs()
        limit = CLOSE * eps * (size + size.mean(-1, keepdim=True)) + self.step
        return bool(self.error.norm() <= eps * size.norm() and (self.error.abs() <= limit).all())

    def _has_power(self, score: Score, deviations: torch.Tensor | None) -> bool:
        """Whether zeros would fail the bound of `score`: in an element or, with noise samples, overall."""
        if self.has_infinity or bool((self.exact.abs() > score.tolerance).any()):
            return True
        return deviations is not None and self._would_fail(-self.exact, deviations)

    def _is_marginal(self, score: Score, deviations: torch.Tensor | None) -> bool:
        """Whether an error of half the tensor would pass, or has: a few tight rows show nothing of others.

        Half, since noise samples give a rough tolerance, and zeros that barely fail it show little.
        """
        if statistics.norm(self.error) > statistics.norm(self.exact) / 2:
            return True
        if self.has_infinity or bool((self.exact.abs() > 2 * score.tolerance).any()):
            return False
        return deviations is not None and not self._would_fail(self.exact / -2, deviations)

    def _would_fail(self, error: torch.Tensor, deviations: torch.Tensor) -> bool:
        return statistics.modelled(error, self.exact, self.step, deviations, self.dtype).used > 1

    def _is_zero(self, score: Score, rounding: RoundingJudge) -> bool:
        """Whether the exact value is zero, to its dtype's ulp or to float64's error in terms that cancel."""
        size = self.exact.abs()
        if self.is_code:
            return not size.any()
        if bool((size <= self.step).all()):
            return True
        noise = score.tolerance
        if rounding.deviations is None:  # its tolerance says nothing of its rounding
            try:
                noise = SIGMAS * statistics.sigma_of(rounding.samples(FINEST, STAGES[0][0]))
            except OracleError:
                return False
        return bool((size <= self.step.maximum(RESIDUE * noise)).all())

    def _custom_score(self) -> tuple[Score, bool]:
        """The score by its own judge, and whether zeros would fail. What that accepts counts as no error."""
        accepted = _accepted(self.name, self.raw, self.raw_exact, self.expected)
        if self.ignored is not None:
            accepted = accepted | self.ignored
        self.error, self.rejected = self.error.masked_fill(accepted, 0), ~accepted
        zeros = _accepted(self.name, torch.zeros_like(self.raw), self.raw_exact, self.expected)
        used = 0 if accepted.all() else math.inf
        return Score(used, CUSTOM_JUDGE, torch.zeros_like(self.error), 0), not zeros.all()

    def _finding(self, score: Score, metrics: Metrics) -> Finding:
        if self.rejected is not None:
            return rejected_values(self.name, self.raw, self.raw_exact, self.rejected)
        finding = wrong_values(self.name, self.raw, self.raw_exact, self.error, score, metrics)
        return replace(finding, cause="rounding") if self.formula else finding


def _accepted(name: str, got: torch.Tensor, exact: torch.Tensor, expected: Expectation) -> torch.Tensor:
    """The mask of the elements that an output's own judge accepts. It gets all floats in float64."""
    judge, inputs = expected.pair.settings.output(name).judge, expected.inputs
    assert judge is not None, "only asked where there is one"
    tensors = {leaf: to_float64(tensor.values, exact.device) for leaf, tensor in inputs.tensors.items()}
    results = {"got": to_float64(got, exact.device), "expected": exact.clone()}
    try:
        mask = torch.as_tensor(call_by_name(judge, inputs.scope(expected.pair.defaults, tensors) | results))
        if mask.dtype != torch.bool:
            raise TypeError(f"it returned {mask.dtype}")
        return mask.to(exact.device).expand(exact.shape)
    except Exception as error:
        if got is not exact:  # such as an index out of range, if the judge does take the reference's result
            return torch.zeros_like(_accepted(name, exact, exact, expected))
        raise DescriptionError(
            f"the judge of {name} gives no boolean mask for the shape {tuple(exact.shape)}: {error!r}"
        ) from error
