"""Makes one report of several."""

from collections.abc import Iterable, Sequence

from kverify._report.plain import to_plain
from kverify._report.report import Report
from kverify._report.results import CheckResult, severity
from kverify._report.speeds import withheld
from kverify._report.words import missing_shards, urgency


def worse(results: Iterable[CheckResult]) -> CheckResult:
    """Of several runs of one check, the one to report."""

    def badness(result: CheckResult) -> tuple[int, float]:
        return urgency(result.status), max((severity(t.tolerance_used) for t in result.tensors), default=0)

    return max(results, key=badness)


def by_check(results: Iterable[CheckResult]) -> dict[tuple[str, str], CheckResult]:
    runs: dict[tuple[str, str], list[CheckResult]] = {}
    for result in results:
        runs.setdefault((result.name, result.dtype), []).append(result)
    return {key: worse(each) for key, each in runs.items()}


def merge(reports: Sequence[Report]) -> Report:
    """It is partial if a run was cut short, or if a shard is missing. A later merge may supply that shard."""
    cut_short = any(report._partial and not missing_shards(report._merged) for report in reports)
    shards = {shard for report in reports for shard in (*report._merged, report._shard) if shard}
    held = [] if cut_short else sorted(shards)
    seeds = {report._seed for report in reports}
    packages = dict.fromkeys(package for report in reports for package in report._versions)
    results = list(by_check(result for report in reports for result in report._results).values())
    # Tables stay whole, since only the rows of one run were timed side by side.
    tables = {repr(to_plain(table)): table for report in reports for table in report._speeds}
    return Report(
        results,
        profile=_joined(report._profile for report in reports),
        seed=seeds.pop() if len(seeds) == 1 else None,
        partial=cut_short or bool(missing_shards(held)),
        merged=held if missing_shards(held) else (),
        versions={name: _joined(report._versions.get(name) for report in reports) for name in packages},
        speeds=withheld(tables.values(), results),
    )


def _joined(values: Iterable[str | None]) -> str | None:
    return ", ".join(sorted({part for value in values if value for part in value.split(", ")})) or None
