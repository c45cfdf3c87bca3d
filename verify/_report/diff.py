"""What got worse between two reports, for `kverify diff` and for `--baseline`."""

import math
import os
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from kverify._core.plan import Plan
from kverify._core.results import CheckKey, CheckResult, TensorResult, severity
from kverify._report.formatting import first_few, needs_attention, number, one_line, plural
from kverify._report.merging import by_check, recorded
from kverify._report.run_result import Recorded, RunResult
from kverify._report.storage import load_report, report_file
from kverify.errors import UsageError

Selected = Callable[[str, str], bool]  # by name and dtype, whether a run was meant to include a check
_STAYS = "A check that is gone stays in the baseline until a run with no baseline writes it anew."
_PASSING = ("passed", "xfailed")
_GROWN = 1.25  # one more rounding to the input's dtype makes it 1.41
_SURELY = 1.05  # after the noise is taken off
_STANDARD_ERRORS = 3.5
_ENOUGH = 5  # probes, which are the errors in cases that every seed runs
_SAME_ROUNDING = 1.05  # a probe that fell by more shows that the kernel now rounds in another order
_STEADY = 64  # elements
# What the worst case may grow by.
_ROUNDING_ALIKE, _UNKNOWN, _ROUNDING_ANEW = 1.5, 1.9, 30.0


def regressions(old: RunResult, new: RunResult, *, selected: Selected = lambda *key: True) -> list[str]:
    """One line for each thing that got worse. An old check that was not `selected` is not missed."""
    before, after = recorded(old), recorded(new)
    found = []
    for key in before | after:
        if now := after.get(key):
            was = before.get(key)
            same_cases = was is not None and (was.seed, was.profile) == (now.seed, now.profile)
            found += [(key, x) for x in _changes(was.result if was else None, now.result, same_cases)]
        elif not (new.partial or new.shard) and selected(*key):
            found.append((key, "the check is gone"))
    return [one_line(f"{_label(key)}: {change}") for key, change in found]


def in_common(old: RunResult, new: RunResult) -> int:
    """How many of the new run's checks the old report has."""
    return len(recorded(old).keys() & by_check(new.results).keys())


def remarks(old: RunResult, new: RunResult) -> list[str]:
    """What differs and is no regression, or might explain one."""
    before, after = {key: each.result for key, each in recorded(old).items()}, by_check(new.results)
    lines = [f"{plural(in_common(old, new), 'check')} in both reports"]
    devices = [first_few(sorted({r.gpu or r.device for r in each.results} - {""})) for each in (old, new)]
    settings = [("profile", old.profile, new.profile), ("device", *devices)]
    settings += [(name, version, new.versions.get(name)) for name, version in old.versions.items()]
    lines += [f"{name}: {was} before, {now} now" for name, was, now in settings if was and now and was != now]
    if old.partial or old.shard:
        lines.append("the old report holds only a part of its run")
    if new.kept:
        lines.append(f"the new report keeps {plural(len(new.kept), 'check')} from an earlier run")
    if (new.partial or new.shard) and (absent := before.keys() - recorded(new).keys()):
        kind, count = "partial" if new.partial else "one shard", plural(len(absent), "check")
        lines.append(f"the new report is {kind}, so the {count} that it lacks may be fine")
    for key, result in after.items():
        if earlier := before.get(key):
            if needs_attention(earlier.status):
                lines.append(f"{_label(key)}: {earlier.status} before, {result.status} now")
            added = [line for line in result.declared if line not in earlier.declared]
            lines += [f"{_label(key)}: newly declared: {line}" for line in added]
        elif not needs_attention(result.status):
            lines.append(f"{_label(key)}: new")
    return [one_line(line) for line in lines]


def regressions_text(found: Sequence[str], baseline: object) -> str:
    against = f"against {one_line(str(baseline))}"
    if not found:
        return f"kverify: no regression {against}"
    return "\n".join([f"kverify: {plural(len(found), 'regression')} {against}", *(f"  {x}" for x in found)])


class Baseline:
    """The report that a run is compared with. It is read before the run, which may write over it."""

    def __init__(self, path: str, plan: Plan) -> None:
        self._path, self._plan = path, plan
        self._file = report_file(path).absolute()  # a test may change the working directory
        written = os.path.realpath(Path(plan.report, "report.json")) if plan.report else None
        self._is_replaced = os.path.realpath(self._file) == written
        self._old = self._read(path)

    def refresh(self) -> None:
        """Read it again once the report's folder is locked: until then, another run may replace it."""
        if self._is_replaced:
            self._old = self._read(self._file)

    def _read(self, path: str | Path) -> RunResult:
        try:
            return load_report(path)
        except UsageError as error:
            raise UsageError(f"no baseline: {error}") from None

    def compare(self, new: RunResult, deselected: Collection[CheckKey]) -> tuple[bool, str]:
        """Whether anything got worse, and the paragraph that says what."""
        lines = regressions(self._old, new, selected=lambda *key: self._expects(key, deselected))
        text = regressions_text(lines, self._path)
        kept = [each.result.key for each in self.kept(new, deselected)]
        if not (new.partial or new.shard) and any(self._expects(key, deselected) for key in kept):
            text += f"\n{_STAYS}"
        return bool(lines), text

    def kept(self, new: RunResult, deselected: Collection[CheckKey]) -> list[Recorded]:
        """The results that `new` must store beside its own, because it replaces the baseline's file."""
        if not self._is_replaced:
            return []
        ran = {result.key for result in new.results}
        names = {name for name, _ in ran}
        has_errors = any(result.status == "error" for result in new.results)
        # pytest has many ways to leave a file out without telling a plugin.
        is_whole = not (new.partial or new.shard or deselected or has_errors or self._plan.under_pytest)

        def is_deleted(key: CheckKey) -> bool:
            file = key[0].partition("::")[0]
            was_read = self._is_targeted(file) and f"{file}::import" not in names
            return is_whole and was_read and self._expects(key, deselected)

        return [each for key, each in recorded(self._old).items() if key not in ran and not is_deleted(key)]

    def _expects(self, key: CheckKey, deselected: Collection[CheckKey]) -> bool:
        """Whether the run was meant to include this check of the baseline."""
        dtypes = self._plan.options.dtypes
        return self._plan.expects_all and (not dtypes or key[1] in dtypes) and key not in deselected

    def _is_targeted(self, file: str) -> bool:
        path = Path(os.path.abspath(file))
        return not self._plan.names_targets or any(
            path.is_relative_to(os.path.abspath(target)) for target in self._plan.targets
        )


def _label(key: CheckKey) -> str:
    return "{} [{}]".format(*key)


def _changes(old: CheckResult | None, new: CheckResult, same_cases: bool) -> Iterator[str]:
    if old is None:
        if needs_attention(new.status):
            yield f"a new check, whose status is {new.status}"
    elif old.status not in _PASSING:
        if needs_attention(new.status) and old.status not in (new.status, "failed"):
            yield f"its status went from {old.status} to {new.status}"
    elif new.status not in (old.status, "passed"):
        yield f"its status went from {old.status} to {new.status}"
    else:
        tensors = {tensor.name: tensor for tensor in new.tensors}
        if gone := [tensor.name for tensor in old.tensors if tensor.name not in tensors]:
            yield f"no longer compared: {first_few(gone)}"
        for before in old.tensors:
            # The size of a known fault is noise.
            if (after := tensors.get(before.name)) is None or before.tolerance_used > 1:
                continue
            if not (before.has_errors and after.has_errors):
                continue
            if grown := _growth(before, after, same_cases and old.device == new.device):
                was, now = before.precision, after.precision
                met = f"; it met {was}, and now {now}" if was and now and was != now else ""
                yield f"the error of {before.name} has grown: {grown}{met}"


def _growth(old: TensorResult, new: TensorResult, same_cases: bool) -> str | None:
    """How a tensor's error has grown beyond its noise, if it has. `same_cases`: one seed and one profile."""
    pairs = [(before, new.probes[key]) for key, before in old.probes.items() if key in new.probes]
    # Reports without a digest are from a sweep with other sizes and values, so only like cases tell anything.
    if bool(old.case_digest) != bool(new.case_digest) and len(pairs) < min(_ENOUGH, len(new.probes)):
        return None
    if factor := _typical_growth(old, new, pairs):
        if factor < 1e50:
            return f"its typical error is {number(factor)} times what it was"
        return "it was mostly exact"
    if min(len(old.probes), len(new.probes)) < _ENOUGH:
        is_small = 0 < sum(new.ulp_histogram) < _STEADY
        return _worst_growth(old, new, "norm_rel", _ROUNDING_ANEW if is_small else _UNKNOWN)
    if not same_cases or old.probes.keys() != new.probes.keys():
        return None
    # The kernel guides some of the sizes, and the worst of other cases may be any amount worse.
    has_same_worst = old.case_digest == new.case_digest
    if any(before > _SAME_ROUNDING * after for before, after in pairs):
        return _worst_growth(old, new, "norm_rel", _ROUNDING_ANEW) if has_same_worst else None
    # Nothing fell, so what rose is no noise: it is a code path that only some cases take.
    usual = statistics.median(before for before, _ in pairs)
    if risen := [after for before, after in pairs if after > _ROUNDING_ALIKE * max(before, usual)]:
        worst = number(max(risen))
        return f"it rose in {len(risen)} of {len(pairs)} like cases, to {worst}, and fell in none"
    if not has_same_worst:
        return None
    return _worst_growth(old, new, "norm_rel", _ROUNDING_ALIKE) or _worst_growth(old, new, "max_ulp", 4)


def _log(error: float) -> float:
    return math.log(min(max(severity(error), 1e-100), 1e100))


def _median(values: Sequence[float]) -> tuple[float, float]:
    """The median, and its standard error for normal data: 1.253 * 1.483 * MAD / sqrt(n - 2)."""
    median = statistics.median(values)
    return median, 1.86 * statistics.median(abs(x - median) for x in values) / math.sqrt(len(values) - 2)


def _typical_growth(old: TensorResult, new: TensorResult, pairs: Sequence[tuple[float, float]]) -> float:
    """The factor by which the median error has grown, or 0 if that is within the noise."""
    ratios = [_log(after) - _log(before) for before, after in pairs if before or after]
    if len(ratios) >= _ENOUGH:
        (change, noise), least = _median(ratios), _GROWN
    elif len(pairs) < _ENOUGH <= min(len(old.probes), len(new.probes)):  # other cases have other errors
        before, after = (_median([_log(error) for error in each.probes.values()]) for each in (old, new))
        change, noise, least = after[0] - before[0], math.hypot(before[1], after[1]), _UNKNOWN
    else:
        return 0
    is_sure = change >= math.log(least) and change - _STANDARD_ERRORS * noise >= math.log(_SURELY)
    return math.exp(change) if is_sure else 0


def _worst_growth(old: TensorResult, new: TensorResult, metric: str, allowed: float) -> str | None:
    before, after = getattr(old, metric), getattr(new, metric)
    if severity(after) <= allowed * severity(before):
        return None
    label = {"norm_rel": "norm-relative error", "max_ulp": "error in ulps"}[metric]
    return f"its worst {label} went from {number(before)} to {number(after)}"
