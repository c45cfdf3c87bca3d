"""Sums up the verdicts of one check, from a sweep or a single call, into its `CheckResult`."""

import math
import statistics
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from kverify._core.findings import Finding, FindingKind
from kverify._core.names import CUSTOM_JUDGE, LEADING, PRECISIONS, UPSTREAM, covers
from kverify._core.results import (
    BY_DISTRIBUTION,
    CheckResult,
    Metrics,
    Problem,
    Status,
    TensorResult,
    paragraph,
    severity,
)
from kverify._describe.declarations import of_settings
from kverify._describe.pair import Pair
from kverify._engine.known_faults import Failure, KnownFaults, match_known_fault
from kverify._engine.messages import describe_case, describe_options, describe_values
from kverify._engine.mix_ups import guessed_pairs, remarks
from kverify._engine.pictures import Pictures
from kverify._engine.prepared_case import CaseVerdict
from kverify._inputs.case import Case, Outcome, encode
from kverify._inputs.layouts import CONTIGUOUS, dense_strides
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._inputs.values import NORMAL
from kverify._judge.metrics import worst_of
from kverify._judge.tensor import TensorVerdict
from kverify._report.formatting import FORWARD_ONLY, first_few, plural
from kverify._sweep.repeated import DrawKind
from kverify._torch.dtypes import dtype_name
from kverify._triton import Coverage, ExtentSite

_NOT_COMPARED = {
    Outcome.UNCOMPILED: "past torch.compile's limit",
    Outcome.REFUSED: "refused",
    Outcome.UNDEFINED: "without a finite result",
    Outcome.CRASHED: "crashed",
}
_MOSTLY_LOOSE = 0.5  # of a tensor's elements
_WITHOUT_TRITON = 0.1  # of the cases may launch nothing, since a wrapper may answer the trivial ones itself
_LOOSENESS = [*PRECISIONS, BY_DISTRIBUTION, CUSTOM_JUDGE, "by hand", None]
_LABELLED = 8  # cases that meet `fused`, after which a tensor is no longer tested for it
_PROBES = 48
_PROBE_ELEMENTS = (256, 32, 0)  # the more elements, the less a norm-relative error depends on the seed

SizePoint = tuple[int, float, float, float]  # size, norm_rel, tolerance and tolerance_used


class ResultBuilder:
    """Collects the verdicts and the failures of one check in one dtype, and builds its result."""

    def __init__(
        self, name: str, dtype: torch.dtype, pair: Pair, device: str, declared: Sequence[str] = ()
    ) -> None:
        self.pair, self.device = pair, device
        gpu = torch.cuda.get_device_name() if device == "cuda" else None
        self.blank = CheckResult(name, dtype_name(dtype), "error", declared=declared, device=device, gpu=gpu)
        self.title = self.blank.title
        self.tally, self.known, self.pictures = Tally(), KnownFaults(pair, device), Pictures(pair)
        self.failures: dict[object, Failure] = {}  # the first of each kind
        self.remembered = 0  # cases that earlier runs stored
        self.started = time.perf_counter()
        self._shrunk: dict[str, list[tuple[Case, TensorVerdict]]] = {}  # by tensor
        self._guessed: str | None = None  # how the modules' tensors were paired, if not by name

    @property
    def new_failures(self) -> list[Failure]:
        """The failures that match no known fault."""
        return [failure for failure in self.failures.values() if failure.known is None]

    def add(self, inputs: Inputs, verdict: CaseVerdict) -> bool:
        """Record one case, and return whether its verdict ends the sweep."""
        self.tally.add(inputs, verdict)
        self._guessed = self._guessed or guessed_pairs(inputs)
        if verdict.outcome is Outcome.COMPARED:
            self.pictures.add(inputs)
        applicable = self.known.applicable(inputs) if verdict.launches and verdict.refusal is None else []
        self.known.chances.update(applicable)
        ends = False
        for finding in verdict.findings:
            if known := match_known_fault(finding, applicable):
                self.known.seen.add(known)
            elif finding.ends_sweep:
                ends = True
            # Wrong values in several tensors are mostly one fault, and are reported together.
            key = known or (finding.kind if finding.ends_sweep else finding.key)
            self.failures.setdefault(key, Failure(finding, inputs, verdict, known))
        return ends

    def add_shrunk(self, failure: Failure) -> None:
        """Let the metrics cover the case that a failure is reported with. It is no case of the sweep."""
        for name, verdict in failure.verdict.tensors.items():
            self._shrunk.setdefault(name, []).append((failure.inputs.case, verdict))

    def add_refusal(self, message: str) -> None:
        """Record a case that the reference has refused."""
        self.tally.outcomes[Outcome.REFUSED] += 1
        self.tally.refusals[message] += 1
        self.tally.reference_refusals[message] += 1

    def remarked(self, failure: Failure) -> Failure:
        """The failure, with what may have caused it outside the kernel."""
        details = [*failure.finding.details, *remarks(self.pair)]
        if failure.finding.kind == "values" and (guessed := guessed_pairs(failure.inputs)):
            details.append(("weights", guessed))
        return replace(failure, finding=replace(failure.finding, details=tuple(details)))

    def has_reported(self, key: tuple[FindingKind, str | None]) -> bool:
        """Whether there is such a finding that matches no known fault."""
        return key in self.failures

    def overwritten(self) -> set[str]:
        """The arguments that the kernel was seen to write, and `UPSTREAM` if it wrote such a gradient."""
        names = [str(f.finding.tensor) for f in self.failures.values() if f.finding.kind == "overwritten"]
        return {UPSTREAM if covers(UPSTREAM, name) else name.split(".")[0] for name in names}

    def nothing_compared(self) -> Problem | None:
        """The error that says why a single call gave no verdict, if it gave none."""
        missing = ", ".join(
            name
            for name, verdicts in self.tally.verdicts.items()
            if not verdicts and name not in self.tally.waived
        )
        if self.failures or (self.tally.compared and not missing):
            return None
        cause = "the float64 result or a gradient is empty or NaN, or overflows its dtype"
        if self.tally.refusals:
            cause = f"the kernel refused the call: {next(iter(self.tally.refusals))}"
        headline = f"{self.title}: {missing or 'the result'} could not be compared"
        return Problem("error", None, paragraph(headline, [("cause", cause), *remarks(self.pair)]))

    def result(
        self,
        describe: Callable[[Failure], Problem],
        weaknesses: Sequence[Finding] = (),
        error: Problem | None = None,
        notes: Sequence[str] = (),
        complete: bool = False,
    ) -> CheckResult:
        """The result so far. What the cases never reached is listed only after a `complete` sweep."""
        tally = self.tally
        failures = sorted(self.failures.values(), key=lambda failure: not failure.finding.ends_sweep)
        problems = [describe(failure) for failure in failures if failure.known is None]
        known = [describe(failure) for failure in failures if failure.known]
        if not problems and error is None:
            for weak in weaknesses:
                message = paragraph(f"{self.title}: {weak.title}", [*weak.details, *remarks(self.pair)])
                problems.append(Problem(weak.kind, weak.tensor, message))
        inferred = self.pair.inferred.notes if self.pair.inferred else []
        waived = [FORWARD_ONLY] if tally.is_forward_only and not problems else []
        status: Status = "failed" if problems else "error" if error else "xfailed" if known else "passed"
        return replace(
            self.blank,
            status=status,
            declared=[*self.blank.declared, *waived],
            gradients_left_out=[*self._declared_by_grad(), *waived],
            inferred=inferred,
            cases=tally.compared,
            tensors=[self._row(name) for name, each in tally.verdicts.items() if each],
            problems=[*problems, error] if error else problems,
            known_faults=known,
            not_compared=tally.not_compared(),
            remembered=self.remembered,
            notes=[*inferred, *notes, *filter(None, [self._guessed]), *tally.notes(), *self.pictures.notes()],
            unreached_lines=tally.kernel_coverage.unreached_lines() if complete else [],
            unreached_configs=tally.kernel_coverage.unreached_configs() if complete else [],
            single_trip_loops=tally.loops_with(0, 1) if complete else [],
            single_program_axes=tally.single_program_axes() if complete else [],
            largest_case=_sizes_of(tally.largest[1]) if tally.largest else {},
            coverage=tally.sweep_coverage(),
            pictures=self.pictures.drawn(),
            seconds=round(time.perf_counter() - self.started, 2),
        )

    def _declared_by_grad(self) -> list[str]:
        """The declarations that are due to the setting `grad`."""
        settings = self.pair.settings
        own = set(of_settings(settings)) - set(of_settings(replace(settings, grad=True)))
        return [line for line in self.blank.declared if line in own]

    def _row(self, name: str) -> TensorResult:
        cases, verdicts = self.tally.cases[name], self.tally.verdicts[name]
        shrunk = self._shrunk.get(name, [])
        judged = [*zip(cases, verdicts, strict=True), *shrunk]
        measured = [(case, each) for case, each in judged if each.bound != BY_DISTRIBUTION]
        if not measured or any(each.finding and each.bound == BY_DISTRIBUTION for _, each in judged):
            measured = [(case, each) for case, each in judged if each.bound == BY_DISTRIBUTION]
        row = _summed(name, [case for case, _ in measured], [each for _, each in measured])
        if row.bound == BY_DISTRIBUTION:
            row = replace(row, by_size={}, probes={})
        detectable = (self.tally.detectable or {}).get(name, math.nan)
        formula_cases = min(row.formula_cases, len(cases))
        return replace(row, cases=len(cases), formula_cases=formula_cases, detectable=detectable)


class Tally:
    """Counts over the cases of one check: their outcomes, what they covered, and each tensor's verdicts."""

    def __init__(self) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.verdicts: dict[str, list[TensorVerdict]] = {}  # by tensor
        self.cases: dict[str, list[Case]] = {}  # in step with `verdicts`
        self.tensor_names: Counter[str] = Counter()  # the compared cases in which the reference has a tensor
        self.not_fused: set[str] = set()  # the tensors that need no more tests for that precision
        self._met_fused: Counter[str] = Counter()  # cases, by tensor
        self.no_formula: Counter[str] = Counter()  # cases whose formula was not judged, by the reason
        self.refusals: Counter[str] = Counter()
        self.reference_refusals: Counter[str] = Counter()  # those of `refusals` that are not the kernel's
        self.waived: dict[str, None] = {}  # the gradients that were missing by right in some case
        self.warnings: dict[tuple[str, str], str] = {}  # the first of each kind and line
        self.without_triton = 0  # compared cases
        self.levels: Counter[tuple[str, str, str]] = Counter()  # compared cases, by group, factor and level
        self.kernel_coverage = Coverage()
        self.extents: dict[ExtentSite, int] = {}  # the most programs or trips, in a compared case
        self.largest: tuple[int, Case] | None = None  # the compared case with the most elements
        self.reference_nan: dict[str, Counter[str]] = {}  # by tensor: cases, by their finite inputs in words
        self.detectable: dict[str, float] | None = None  # by tensor, once the reference has been random
        self.draw_kind = DrawKind.MASKS
        self.nan_gradients: dict[str, str] = {}  # by tensor: a case of ordinary inputs, in words

    @property
    def compared(self) -> int:
        return self.outcomes[Outcome.COMPARED]

    @property
    def unchecked(self) -> list[str]:
        """The gradients that the kernel has never given, and need not."""
        return [name for name in self.waived if name in self.verdicts and not self.verdicts[name]]

    @property
    def is_forward_only(self) -> bool:
        """Whether that holds for all gradients."""
        return bool(self.unchecked) and not any(name.startswith("grad.") for name in self.cases)

    def add(self, inputs: Inputs, verdict: CaseVerdict) -> None:
        self.outcomes[verdict.outcome] += 1
        if verdict.outcome is Outcome.COMPARED:
            self._add_compared(inputs, verdict)
        if names := verdict.reference_nan:
            self.reference_nan.setdefault(names[0], Counter())[describe_values(inputs.case)] += 1
        if verdict.nan_gradient:
            self.nan_gradients.setdefault(verdict.nan_gradient, describe_case(inputs, {}))
        for name in verdict.tensor_names:
            self.verdicts.setdefault(name, [])
        for name, tensor_verdict in verdict.tensors.items():
            self.verdicts[name].append(self._labelled(name, tensor_verdict))
            self.cases.setdefault(name, []).append(inputs.case)
        self.no_formula.update({each.no_formula for each in verdict.tensors.values() if each.no_formula})
        self.waived |= dict.fromkeys(verdict.waived)
        if verdict.refusal is not None:
            self.refusals[verdict.refusal] += 1
        if verdict.launches is not None:
            self.kernel_coverage = self.kernel_coverage.merge(verdict.launches.coverage)
            for site, text in verdict.launches.warnings_by_site.items():
                self.warnings.setdefault(site, text)

    def _labelled(self, name: str, verdict: TensorVerdict) -> TensorVerdict:
        """The verdict with its `met` label, for which only a tensor's first cases are tested."""
        if verdict.bound == BY_DISTRIBUTION:
            return verdict
        if self._met_fused[name] >= _LABELLED and verdict.precision == "eager":
            return replace(verdict, precision="fused")
        self._met_fused[name] += verdict.precision == "fused" and name not in self.not_fused
        if verdict.precision not in PRECISIONS[:2] or self._met_fused[name] >= _LABELLED:
            self.not_fused.add(name)
        return verdict

    def _add_compared(self, inputs: Inputs, verdict: CaseVerdict) -> None:
        self.tensor_names.update(verdict.tensor_names)
        if verdict.detectable is not None:
            least = self.detectable or {}
            self.detectable = least | {n: min(x, least.get(n, x)) for n, x in verdict.detectable.items()}
            self.draw_kind = max(self.draw_kind, verdict.draw_kind)
        self.levels.update(dict.fromkeys(_levels(inputs, verdict.upstream), 1))
        if verdict.launches and not verdict.launches.count:
            self.without_triton += 1
        if self.largest is None or inputs.elements > self.largest[0]:
            self.largest = inputs.elements, inputs.case
        for site, extent in verdict.extents.sites.items():
            self.extents[site] = max(self.extents.get(site, 0), extent.count)

    def not_compared(self) -> dict[str, int]:
        return {reason: n for outcome, reason in _NOT_COMPARED.items() if (n := self.outcomes[outcome])}

    def loops_with(self, *trips: int) -> list[str]:
        """The loops that peaked at `trips`, as `file:line: source`. A helper's loop counts per caller."""
        return sorted({str(site.stack[0]) for site, n in self.extents.items() if site.stack and n in trips})

    def single_program_axes(self) -> list[str]:
        sites = [site for site, programs in self.extents.items() if not site.stack and programs < 2]
        return [f"{site.kernel}, axis {site.axis}" for site in sites]

    def sweep_coverage(self) -> dict[str, dict[str, dict[str, int]]]:
        """The compared cases by group, factor and level. Only the levels are sorted."""
        groups: dict[str, dict[str, dict[str, int]]] = {}
        for (group, factor, level), count in self.levels.items():
            groups.setdefault(group, {}).setdefault(factor, {})[level] = count
        for group, factors in groups.items():
            for factor, cases in factors.items():
                factors[factor] = {x: cases[x] for x in sorted(cases, key=int if group == "sizes" else None)}
        return groups

    def notes(self) -> list[str]:
        notes = [f"warning: {warning}" for warning in list(self.warnings.values())[:5]]
        if self.unchecked:
            names = first_few(self.unchecked)
            notes.append(f"{names}: not checked, since the kernel gives none and its example requires none")
        if (count := self.without_triton) > _WITHOUT_TRITON * self.compared:
            part = f" in {count} of {self.compared} cases" if count < self.compared else ""
            notes.append(f"the kernel launched no Triton code of its own{part}")
        for reason, count in self.no_formula.most_common(2):
            notes.append(
                f"the formula was not judged in {count} of {plural(self.compared, 'case')}: {reason}"
            )
        if small := [name for name, each in self.verdicts.items() if any(x.loses_small_values for x in each)]:
            notes.append(
                f"{first_few(small)}: loses relative accuracy near 0, by under 1e-5 of what it usually holds"
            )
        if self.detectable:
            shifts = first_few([f"{shift:.2g} in {name}" for name, shift in self.detectable.items()])
            notes.append(f"it is random. The least error in a rate or a mean rank that would fail: {shifts}")
        if idioms := {idiom for each in self.verdicts.values() for x in each for idiom in x.idioms}:
            notes.append(f"the tolerance allows for these idioms: {', '.join(sorted(idioms))}")
        of_kernel, of_reference = self.refusals - self.reference_refusals, self.reference_refusals
        notes += [f"refused with: {message}" for message, _ in of_kernel.most_common(1)]
        for message, _ in of_reference.most_common(1):
            notes.append(f"the reference refused {plural(of_reference.total(), 'case')}, as with: {message}")
        notes += [f"this loop never made a third trip: {line}" for line in self.loops_with(2)]
        for name, cases in self.reference_nan.items():
            inputs = "; ".join(text for text, _ in cases.most_common(3))
            notes.append(
                f"the reference's {name} is NaN for finite inputs, and not judged there, in "
                f"{plural(cases.total(), 'case')}: {inputs}"
            )
        for name, verdicts in self.verdicts.items():
            shares = [each.metrics.loose_share for each in verdicts]
            if shares and (share := statistics.median(shares)) > _MOSTLY_LOOSE:
                notes.append(f"in a typical case, the tolerance of {share:.0%} of {name} exceeds its value")
        return notes


def _levels(inputs: Inputs, upstream: Mapping[str, InputTensor]) -> Iterator[tuple[str, str, str]]:
    """The sizes, layouts, values, options and modes that a case covers, as (group, factor, level)."""
    case = inputs.case
    yield from (("sizes", dim, str(size)) for dim, size in _sizes_of(case).items())
    tensors = [(name.split(".")[0], tensor) for name, tensor in inputs.shown.items()]
    for name, tensor in tensors + [(UPSTREAM, tensor) for tensor in upstream.values()]:
        # A layout that the shape was too small for has not been covered.
        geometry = tensor.geometry
        is_dense = geometry.strides == dense_strides(tensor.values.shape) and not geometry.offset
        yield "layouts", name, CONTIGUOUS if is_dense else case.layouts.get(name, "as given")
        if tensor.values.is_floating_point() or name in case.values:
            yield "values", name, case.values.get(name, NORMAL)
    yield from (("options", name, text) for name, text in describe_options(inputs).items())
    modes = {
        "with gradients": upstream,
        "forward only": not upstream and not case.no_grad,
        "under no_grad": case.no_grad,
        "some gradients not asked for": case.frozen,
        "some outputs unused": case.unused,
        "tuning trials first": case.first_call,
        "after other calls": case.earlier_calls or case.interleaved,
        f"example {case.example!r}": case.example,
    }
    yield from (("modes", "call", mode) for mode, holds in modes.items() if holds)


def _sizes_of(case: Case) -> dict[str, int]:
    """A case's sizes by dim, with the leading dims as one."""
    return dict(case.sizes) | ({LEADING: math.prod(case.leading)} if case.leading else {})


def _summed(name: str, cases: Sequence[Case], verdicts: Sequence[TensorVerdict]) -> TensorResult:
    """One tensor's metrics over all its cases."""
    metrics = [each.metrics for each in verdicts]
    by_case = list(zip(cases, metrics, strict=True))
    formula_errors = [each.formula_error for each in verdicts if each.formula_error is not None]
    return TensorResult(
        **vars(worst_of(metrics)),
        name=name,
        cases=len(verdicts),
        median_norm_rel=_median(metrics, "norm_rel"),
        median_tolerance=_median(metrics, "tolerance"),
        precision=max((each.precision for each in verdicts), key=_LOOSENESS.index),
        bound=max((each.bound for each in verdicts), key=_LOOSENESS.index),
        test=max(verdicts, key=lambda each: severity(each.metrics.tolerance_used)).test,
        formula_error=max(formula_errors, key=severity, default=math.nan),
        formula_cases=len(formula_errors),
        idioms=sorted({idiom for each in verdicts for idiom in each.idioms}),
        by_size=_by_size(by_case),
        probes=_probes(by_case),
        case_digest=_crc(" ".join(map(encode, cases))),
    )


def _by_size(by_case: Sequence[tuple[Case, Metrics]]) -> dict[str, list[SizePoint]]:
    """For each dim whose sizes span several powers of two, one point for each of those."""
    groups: dict[str, dict[int, list[tuple[int, Metrics]]]] = {}
    for case, metrics in by_case:
        for dim, size in _sizes_of(case).items():
            groups.setdefault(dim, {}).setdefault(size.bit_length(), []).append((size, metrics))
    return {dim: [_point(each[n]) for n in sorted(each)] for dim, each in groups.items() if len(each) > 1}


def _point(group: Sequence[tuple[int, Metrics]]) -> SizePoint:
    """The medians of a group of cases. If some failed only those count, or a median would hide them."""
    failed = [(size, metrics) for size, metrics in group if not metrics.tolerance_used <= 1]
    sizes, shown = zip(*(failed or group), strict=True)
    used = max(severity(metrics.tolerance_used) for metrics in shown)
    error, tolerance = _short(_median(shown, "norm_rel")), _short(_median(shown, "tolerance"))
    return max(sizes), error, tolerance, max(_short(used), 1.01) if used > 1 else _short(used)


def _probes(by_case: Sequence[tuple[Case, Metrics]]) -> dict[str, float]:
    """The errors of the earliest cases: the covering set, in which only the values depend on the seed."""
    for least in _PROBE_ELEMENTS:
        large = [(case, metrics) for case, metrics in by_case if sum(metrics.ulp_histogram) >= least]
        if len(large) >= 8:
            break
    return {
        _crc(encode(replace(case, seed=0, compiled=False))): _short(metrics.norm_rel)
        for case, metrics in large[:_PROBES]
    }


def _median(metrics: Sequence[Metrics], name: str) -> float:
    return statistics.median(severity(getattr(each, name)) for each in metrics)


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
