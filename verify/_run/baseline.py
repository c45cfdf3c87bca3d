"""Holds a run against an earlier report. Imports no torch."""

from collections.abc import Collection

from kverify._report.loading import load_report
from kverify._report.regressions import regressions, regressions_text
from kverify._report.report import Report
from kverify._run.plan import Plan
from kverify.errors import UsageError


class Baseline:
    def __init__(self, path: str, plan: Plan) -> None:
        """It is read before the run, which may write its own report over it."""
        self._path, self._plan = path, plan
        try:
            self._old = load_report(path)
        except UsageError as error:
            raise UsageError(f"no baseline: {error}") from None

    def compare(self, new: Report, deselected: Collection[tuple[str, str]]) -> tuple[bool, str]:
        """Whether anything got worse, and the paragraph that says what."""
        ran = {(result.name, result.dtype) for result in new._results}
        dtypes = self._plan.options.dtypes

        def selected(name: str, dtype: str) -> bool:
            wanted = (not dtypes or dtype in dtypes) and (name, dtype) not in deselected
            return (name, dtype) in ran or (self._plan.expects_all and wanted)

        lines = regressions(self._old, new, selected=selected)
        return bool(lines), regressions_text(lines, self._path)
