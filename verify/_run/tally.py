"""Sums up the verdicts of one check."""

import statistics
from collections import Counter

from kverify._findings import Finding
from kverify._judge.values import Judged
from kverify._names import LEVELS
from kverify._report.results import TensorResult
from kverify._run.summing import summed
from kverify._run.trial import Verdict
from kverify._sweep.case import Case, Outcome
from kverify._triton import Coverage

_NOT_COMPARED = {
    Outcome.REFUSED: "refused",
    Outcome.UNDEFINED: "without a finite result",
    Outcome.CRASHED: "crashed",
}
_MOSTLY_LOOSE = 0.5
_FEW = 0.1  # of the cases: a wrapper may well answer the trivial ones itself


class Tally:
    def __init__(self) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.judged: dict[str, list[Judged]] = {}
        self.cases: dict[str, list[Case]] = {}  # in step with `judged`
        self.not_fused: set[str] = set()
        self.refusals: Counter[str] = Counter()
        self.warnings: dict[str, None] = {}
        self.without_triton = 0  # compared cases
        self.coverage = Coverage()

    def add(self, case: Case, verdict: Verdict) -> None:
        self.outcomes[verdict.outcome] += 1
        for name in verdict.owed:
            self.judged.setdefault(name, [])
        for name, judged in verdict.tensors.items():
            self.judged[name].append(judged)
            self.cases.setdefault(name, []).append(case)
            if judged.level not in LEVELS[:2]:
                self.not_fused.add(name)
        if verdict.refusal is not None:
            self.refusals[verdict.refusal] += 1
        if verdict.launches is not None:
            self.without_triton += verdict.outcome is Outcome.COMPARED and not verdict.launches.count
            self.coverage = self.coverage.merge(verdict.launches.coverage)
            self.warnings |= dict.fromkeys(verdict.launches.warnings)

    @property
    def compared(self) -> int:
        return self.outcomes[Outcome.COMPARED]

    def not_compared(self) -> dict[str, int]:
        return {
            reason: self.outcomes[outcome]
            for outcome, reason in _NOT_COMPARED.items()
            if self.outcomes[outcome]
        }

    def tensors(self) -> list[TensorResult]:
        return [summed(name, self.cases[name], judged) for name, judged in self.judged.items() if judged]

    def notes(self) -> list[str]:
        notes = [f"warning: {warning}" for warning in list(self.warnings)[:5]]
        if self.without_triton > _FEW * self.compared:
            part = f" in {self.without_triton} of {self.compared} cases"
            part *= self.without_triton < self.compared
            notes.append(f"the kernel launched no Triton code of its own{part}")
        notes += [f"refused with: {message}" for message, _ in self.refusals.most_common(1)]
        for name, judged in self.judged.items():
            if judged and (share := statistics.median(j.figures.loose_share for j in judged)) > _MOSTLY_LOOSE:
                notes.append(f"in a typical case, the tolerance of {share:.0%} of {name} exceeds its value")
        return notes

    def weakness(self, minimum: int, excused: set[str | None]) -> Finding | None:
        """Why a check without findings still shows nothing. `excused` are the tensors with a known fault."""
        counted = ", ".join(
            [f"{self.compared} compared", *(f"{n} {why}" for why, n in self.not_compared().items())]
        )
        if self.compared < minimum:
            return self._weak(None, f"fewer than {minimum} cases were compared", counted)
        for name, judged in self.judged.items():
            if not judged and name not in excused and not (name.startswith("grad.") and excused):
                return self._weak(name, f"{name} was never compared", counted)
            if judged and not any(j.has_power for j in judged):
                cause = "its true value is zero or smaller than its tolerance, whatever the inputs"
                advice = "widen `dims` or `values`, drop a hand-set atol, or rewrite what cancels"
                details = (("cases", counted), ("likely cause", cause), ("what to do", advice))
                return Finding(
                    "weak", name, f"the check is too weak: zeros would pass for {name} in every case", details
                )
        return None

    def _weak(self, tensor: str | None, title: str, counted: str) -> Finding:
        if self.refusals.total() > self.outcomes[Outcome.UNDEFINED]:
            cause = f"the kernel refuses its inputs: {self.refusals.most_common(1)[0][0]}"
            advice = "narrow `dims`, `dtypes` or `layouts` to what it takes. With no backward, set grad=False"
        else:
            cause = "the reference or its gradient is NaN or overflows, or no tensors have these sizes"
            advice = "describe the op's domain, as in kv.Tensor('... D', sign=1), and check `dims`"
        details = (("cases", counted), ("likely cause", cause), ("what to do", advice))
        return Finding("weak", tensor, f"the check is too weak: {title}", details)
