"""Gathers the results of a pytest session in its controlling process, and reports them. Imports no torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kverify._report.results import CheckResult, errored
from kverify._run.plan import Plan

# Reports are imported where they are used: they load Rich, which a session without checks has no need of.
if TYPE_CHECKING:
    from kverify._report.report import Recorded, Report


class Recorder:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.partial = False
        self.regressed, self.comparison = False, ""
        self.unwritten: str | None = None  # why the report is not on disk
        self.deselected: set[tuple[str, str]] = set()
        self.selection: str | None = None  # of a shard
        self.started: dict[str, dict[str, Any]] = {}
        self._finished: dict[str, CheckResult] = {}
        self._awaited: set[str] = set()
        self._folder = Path(plan.report).absolute() if plan.report else None
        self._baseline = None
        if plan.baseline:
            from kverify._run.baseline import Baseline

            self._baseline = Baseline(plan.baseline, plan)

    def report(self, *, is_over: bool = True) -> "Report":
        """The run's results, and those that it keeps of a baseline which it replaces."""
        own = self._report(is_over)
        return self._report(is_over, self._baseline.kept(own, self.deselected)) if self._baseline else own

    def _report(self, is_over: bool, kept: Sequence["Recorded"] = ()) -> "Report":
        """Of a check that ran twice, it has the worse result."""
        from kverify._report.merging import by_check
        from kverify._report.report import Report

        return Report(
            list(by_check(self._finished.values()).values()),
            profile=self.plan.options.profile,
            seed=self.plan.options.seed,
            partial=self.partial or not is_over,
            shard=self.plan.shard,
            selections=[self.selection] if self.selection else (),
            kept=kept,
        )

    def result_of(self, nodeid: str) -> CheckResult | None:
        return self._finished.get(nodeid)

    def text(self, **style: Any) -> str:
        from kverify._report.terminal import render_text

        report = self.report()
        parts = [render_text(report._results, **report._facts(), **style), self.comparison, self.unwritten]
        return "\n\n".join(part for part in parts if part)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.partial |= report.failed  # the file may hold checks

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._awaited = {item.nodeid for item in session.items}

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        if not self._awaited and not self.started:  # a later worker replaces one that died
            self._awaited = set(ids)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._awaited.discard(report.nodeid)
        if (entry := getattr(report, "kverify", None)) is None:
            return
        is_first = not self.started
        self.started[report.nodeid] = entry
        result = None if report.nodeid in self._finished else _result(report, entry)
        if result is not None:
            self._finished[report.nodeid] = result
        if is_first or result is not None:  # so that a kill leaves neither less than this nor an older run
            self._write(is_over=False)

    @pytest.hookimpl(tryfirst=True)  # before xdist waits for its workers
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if session.config.option.collectonly or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.partial |= cut_short or bool(self._awaited or self.started.keys() - self._finished.keys())
        if self.started or (self.plan.shard and self.deselected):
            self._write(is_over=True)
        if self._baseline and (self.started or self.plan.expects_all):
            self.regressed, self.comparison = self._baseline.compare(
                self._report(is_over=True), self.deselected
            )
        is_content = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if is_content and (self.regressed or self.unwritten):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._finished or self.regressed:
            writer = terminalreporter.config.get_terminal_writer()
            terminalreporter.section("kverify")
            terminalreporter.write_line(
                self.text(failures=False, width=writer.fullwidth, colour=writer.hasmarkup)
            )

    def _write(self, *, is_over: bool) -> None:
        """A full disk must not cost the run, whose results are still printed."""
        if self._folder is None:
            return
        try:
            self.report(is_over=is_over).write(self._folder, html=is_over)
            self.unwritten = None
        except OSError as error:
            self.unwritten = f"kverify: cannot write the report into {self.plan.report}: {error.strerror}."


RECORDER = pytest.StashKey[Recorder]()


def _result(report: pytest.TestReport, entry: dict[str, Any]) -> CheckResult | None:
    name, dtype = entry["name"], entry["dtype"]
    if "result" in entry:
        return CheckResult.from_json(entry["result"])
    if report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "by a mark"
        return CheckResult(name, dtype, "skipped", notes=[f"skipped: {reason.removeprefix('Skipped: ')}"])
    if report.failed:  # as when a hook failed
        return errored(name, dtype, "it did not finish", [("error", report.longreprtext)])
    return None
