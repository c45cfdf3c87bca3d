"""The pytest plugin behind `kverify run`: it collects targets in place of test files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import pytest

from kverify._plugin import Recorder
from kverify._report.progress import Progress
from kverify._run.items import PROGRESS, items
from kverify._run.targets import find_checks


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--kverify-target", action="append", default=[])


class _Targets(pytest.Collector):
    def collect(self) -> Iterator[pytest.Item]:
        for entry in find_checks(self.config.option.kverify_target):
            yield from items(self, entry.name, entry, whole_id=True)


@pytest.hookimpl(trylast=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    targets = _Targets.from_parent(session, name="", nodeid="")
    session.collect = lambda: iter([targets])  # type: ignore[method-assign]


class Front:
    """In the controlling process: shows progress, and keeps the results for the command line."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack
        self.progress = Progress()
        self.recorder: Recorder | None = None
        self.errors: list[str] = []
        self._shown: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.unregister(name="terminalreporter")
        config.stash[PROGRESS] = self.progress.running
        self.recorder = config.pluginmanager.get_plugin("kverify-recorder")
        self.stack.enter_context(self.progress)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.progress.total = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self.progress.total = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.errors += [report.longreprtext] * report.failed

    def pytest_internalerror(self, excrepr: Any) -> bool:
        self.errors.append(str(excrepr))
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self.recorder.result_of(report.nodeid) if self.recorder else None
        if result is not None and report.nodeid not in self._shown:
            self._shown.add(report.nodeid)
            self.progress.finished(result)
