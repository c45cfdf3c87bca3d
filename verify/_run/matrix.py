"""The pytest plugin behind `kverify run`: it collects targets in place of test files."""

import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from unittest import mock

import pytest

from kverify._report.progress import Progress
from kverify._run.items import PROGRESS, CheckItem, items
from kverify._run.options import Options
from kverify._run.recorder import Recorder
from kverify._run.targets import find_checks
from kverify.errors import UsageError

_PLUGINS = ("no:cacheprovider", "no:faulthandler", "xdist.plugin", "kverify._plugin", __name__)
# The user's own pytest settings and plugins have no part in the session.
_ISOLATED = ("-c", os.devnull, "--rootdir", ".", "--noconftest", "--capture=no", "--assert=plain")
_ENVIRONMENT = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def run_matrix(
    targets: Sequence[str], options: Options, keywords: str | None, workers: str | None, folder: str | None
) -> Recorder:
    """Run the checks of the targets, showing progress, and write the report into `folder`."""
    arguments = [*_ISOLATED, *(f"-p{plugin}" for plugin in _PLUGINS)]
    arguments += [f"--kverify-target={target}" for target in targets]
    arguments += [f"--kverify-profile={options.profile}"]
    arguments += [f"--kverify-dtype={dtype}" for dtype in options.dtypes]
    optional = {
        "device": options.device,
        "seed": None if options.remember else options.seed,
        "report": folder,
    }
    arguments += [f"--kverify-{name}={value}" for name, value in optional.items() if value is not None]
    if keywords:
        arguments.append(f"-k {keywords}")
    if workers:
        arguments += ["-n", workers, "--dist=worksteal"]
    with Progress() as progress, mock.patch.dict(os.environ, _ENVIRONMENT):
        front = _Front(progress)
        code = pytest.main(arguments, plugins=[front])
    if front.recorder is None or code == pytest.ExitCode.USAGE_ERROR:
        raise UsageError("\n".join(["the run could not be carried out.", *front.errors]))
    for error in front.errors:
        progress.say(error)
    return front.recorder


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


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items: list[CheckItem]) -> Generator[None]:
    """A file that cannot be imported may hold checks that -k asks for, so -k does not hide it."""
    broken = [item for item in items if item.entry.is_broken and not item.entry.is_check]
    yield
    items += [item for item in broken if item not in items]


class _Front:
    """In the controlling process: shows progress, and keeps the results for the command line."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.recorder: Recorder | None = None
        self.errors: list[str] = []
        self._shown: set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.unregister(name="terminalreporter")
        config.stash[PROGRESS] = self.progress.running
        self.recorder = config.pluginmanager.get_plugin("kverify-recorder")

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.progress.total = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self.progress.total = len(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.errors.append(report.longreprtext)

    def pytest_internalerror(self, excrepr: Any) -> bool:
        self.errors.append(str(excrepr))
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self.recorder.result_of(report.nodeid) if self.recorder else None
        if result is None and report.when == "setup":
            entry = getattr(report, "kverify")  # noqa: B009 (the plugin adds it)
            self.progress.started(entry["name"], entry["dtype"])
        elif result is not None and report.nodeid not in self._shown:
            self._shown.add(report.nodeid)
            self.progress.finished(result)
