"""The pytest plugin. It imports neither torch nor Triton, and costs nothing where there are no checks."""

import os
import sys
from collections.abc import Generator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kverify._describe.deferring import deferring_errors
from kverify._names import DEVICE_NAMES, PROFILE_NAMES
from kverify._run.options import Options, make_options
from kverify.errors import UsageError

if TYPE_CHECKING:
    from kverify._report.results import CheckResult

OPTIONS = pytest.StashKey[Options]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kverify", "kverify: checks of Triton kernels").addoption
    add("--kverify-profile", choices=PROFILE_NAMES, default="default", help="how hard each sweep tries")
    add(
        "--kverify-dtype",
        action="append",
        default=[],
        metavar="NAME",
        help="sweep only this dtype (repeatable)",
    )
    add("--kverify-device", choices=DEVICE_NAMES, help="default: cuda where there is one, else cpu")
    add("--kverify-seed", type=int, metavar="N", help="make the run deterministic")
    add("--kverify-report", metavar="DIR", help="write report.json there")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kverify: a check of a kernel against its reference")
    if worker := getattr(config, "workerinput", None):
        config.stash[OPTIONS] = Options(**worker["kverify"])
        return
    given = config.option
    try:
        options = make_options(
            given.kverify_profile, tuple(given.kverify_dtype), given.kverify_device, given.kverify_seed
        )
        validate_report_folder(given.kverify_report)
    except UsageError as error:
        raise pytest.UsageError(f"kverify: {error}") from None
    config.stash[OPTIONS] = options
    config.pluginmanager.register(Recorder(config), "kverify-recorder")


def validate_report_folder(folder: str | None) -> None:
    """Before the run, so that its results are not lost at the end."""
    if folder is not None:
        existing = next(
            path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists()
        )
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UsageError(f"cannot write a report into {folder}: {existing} is no writable folder.")


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["kverify"] = asdict(node.config.stash[OPTIONS])  # so that all workers have one seed


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    with deferring_errors():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> Any:
    if "kverify._check" not in sys.modules or not collector.funcnamefilter(name):
        return None
    from kverify._run.items import collect

    return collect(collector, name, obj)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if (entry := getattr(item, "kverify", None)) is not None:
        report.kverify = dict(entry)  # xdist sends a report's attributes along
    return report


class Recorder:
    """Gathers the results in the controlling process, and reports them at the end."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.partial = False
        self._started: dict[str, dict[str, Any]] = {}
        self._finished: dict[str, CheckResult] = {}
        self._folder = config.option.kverify_report and Path(config.option.kverify_report).absolute()

    @property
    def results(self) -> "list[CheckResult]":
        """In the order of collection, however the work was split."""
        return [
            self._finished[key] for key in sorted(self._finished, key=lambda key: self._started[key]["order"])
        ]

    def result_of(self, nodeid: str) -> "CheckResult | None":
        return self._finished.get(nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry = getattr(report, "kverify", None) or self._started.get(report.nodeid)
        if entry is None or report.nodeid in self._finished:
            return
        from kverify._report.results import CheckResult, errored

        self._started[report.nodeid] = entry
        name, dtype = entry["name"], entry["dtype"]
        if "result" in entry:
            self._finished[report.nodeid] = CheckResult.from_json(entry["result"])
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "skipped"
            self._finished[report.nodeid] = CheckResult(name, dtype, "skipped", notes=[reason])
        elif report.failed:  # a fixture failed, or the worker died
            self._finished[report.nodeid] = errored(
                name, dtype, "it did not finish", [("error", report.longreprtext)]
            )

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        self.partial = cut_short or bool(session.shouldfail or session.shouldstop)
        if (
            self._folder
            and (self._finished or self.partial or exitstatus != pytest.ExitCode.USAGE_ERROR)
            and not self.config.option.collectonly
        ):
            from kverify._report.report import Report

            options = self.config.stash[OPTIONS]
            Report(self.results, profile=options.profile, seed=options.seed, partial=self.partial).write(
                self._folder
            )

    def text(self, **style: Any) -> str:
        from kverify._report.terminal import render_text

        options = self.config.stash[OPTIONS]
        return render_text(
            self.results, profile=options.profile, seed=options.seed, partial=self.partial, **style
        )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._finished:
            writer = self.config.get_terminal_writer()
            terminalreporter.section("kverify")
            terminalreporter.write_line(
                self.text(failures=False, width=writer.fullwidth, colour=writer.hasmarkup)
            )
