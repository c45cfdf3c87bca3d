"""Gathers the results of a pytest session in its controlling process, and reports them. Imports no torch."""

from pathlib import Path
from typing import Any

import pytest

from kverify._report.results import CheckResult, errored
from kverify._run.options import Options

_BEST_FIRST = ("skipped", "passed", "xfailed", "error", "failed")


class Recorder:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config, self.options = config, options
        self.partial = False
        self._started: dict[str, dict[str, Any]] = {}
        self._finished: dict[str, CheckResult] = {}
        self._folder = config.option.kverify_report and Path(config.option.kverify_report).absolute()

    @property
    def results(self) -> list[CheckResult]:
        """In the order of collection, however the work was split. Of a check that ran twice, the worse."""
        found: dict[tuple[str, str], list[CheckResult]] = {}
        for nodeid in sorted(self._finished, key=lambda nodeid: self._started[nodeid]["order"]):
            result = self._finished[nodeid]
            found.setdefault((result.name, result.dtype), []).append(result)
        return [max(runs, key=lambda result: _BEST_FIRST.index(result.status)) for runs in found.values()]

    def result_of(self, nodeid: str) -> CheckResult | None:
        return self._finished.get(nodeid)

    def text(self, **style: Any) -> str:
        from kverify._report.terminal import render_text

        profile, seed = self.options.profile, self.options.seed
        return render_text(self.results, profile=profile, seed=seed, partial=self.partial, **style)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.partial |= report.failed  # the file may hold checks

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "kverify", None) or self._started.get(report.nodeid)
        if entry is None or report.nodeid in self._finished:
            return
        self._started[report.nodeid] = entry
        name, dtype = entry["name"], entry["dtype"]
        if "result" in entry:
            self._finished[report.nodeid] = CheckResult.from_json(entry["result"])
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "by a mark"
            note = f"skipped: {reason.removeprefix('Skipped: ')}"
            self._finished[report.nodeid] = CheckResult(name, dtype, "skipped", notes=[note])
        elif report.failed:  # a hook failed, or the worker died
            details = [("error", report.longreprtext)]
            self._finished[report.nodeid] = errored(name, dtype, "it did not finish", details)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.partial |= cut_short or bool(session.shouldfail or session.shouldstop)
        never_ran = self.config.option.collectonly or exitstatus == pytest.ExitCode.USAGE_ERROR
        if self._folder and not never_ran:
            from kverify._report.report import Report

            profile, seed = self.options.profile, self.options.seed
            Report(self.results, profile=profile, seed=seed, partial=self.partial).write(self._folder)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._finished:
            writer = self.config.get_terminal_writer()
            terminalreporter.section("kverify")
            terminalreporter.write_line(
                self.text(failures=False, width=writer.fullwidth, colour=writer.hasmarkup)
            )
