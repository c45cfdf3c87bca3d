"""`--kverify-interpret` and `--kverify-unrounded`: the hooks around a project's tests, and a summary."""

import math
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any, NoReturn

import pytest

from kverify._config import read_project_settings, read_timeout
from kverify._pytest.items import CheckItem
from kverify._report.formatting import one_line, plural, printable
from kverify.errors import MismatchError, UsageError

APPROXIMATE = "kverify_approximate"
SUITE_PLUGIN = "kverify-suite"
_MAX_SECONDS = 20.0
_REASONS = 5  # in each part of the summary, without -v


def add_suite_flags(add: Callable[..., object]) -> None:
    add("--kverify-interpret", action="store_true", help="run CUDA tests on the CPU, with the memory checks")
    add(
        "--kverify-unrounded",
        action="store_true",
        help="the same, with every rounding removed; a comparison fails if its two sides still differ",
    )
    add(
        "--kverify-comparison",
        action="append",
        default=[],
        metavar="NAME",
        help="a function that compares two tensors, such as tests.utils.assert_close (repeatable)",
    )
    add(
        "--kverify-max-seconds",
        type=read_timeout,
        metavar="SECONDS",
        help=f"skip a test that would take longer on the CPU; default: {_MAX_SECONDS:g}, and 0 is no limit",
    )


def start_suite(config: pytest.Config) -> None:
    """Open the stand-in GPU if a flag asks for it. No conftest.py has been imported yet."""
    flags = config.known_args_namespace
    if not (flags.kverify_interpret or flags.kverify_unrounded):
        return
    try:
        settings = read_project_settings(config.rootpath)
    except UsageError as error:
        raise pytest.UsageError(f"kverify: {error}") from None
    seconds = flags.kverify_max_seconds
    seconds = settings.get("max_seconds", _MAX_SECONDS) if seconds is None else seconds
    helpers = [*settings.get("comparisons", ()), *flags.kverify_comparison]
    hooks = SuiteHooks(flags.kverify_unrounded, seconds or math.inf, helpers)
    config.add_cleanup(hooks.stand_in.close)
    hooks.stand_in.open()
    config.pluginmanager.register(hooks, SUITE_PLUGIN)
    config.pluginmanager.register(SuiteSummary(flags.kverify_unrounded), "kverify-suite-summary")


class SuiteHooks:
    """Keeps the stand-in's record of each test, and adds it to the test's report as `kverify_suite`."""

    def __init__(self, is_unrounded: bool, seconds: float, helpers: list[str]) -> None:
        from kverify._suite.stand_in import StandIn

        self.stand_in, self._seconds, self._helpers = StandIn(is_unrounded, self._skip), seconds, helpers
        self._is_unrounded = is_unrounded
        self._skipped: tuple[str, str] | None = None  # the category and the reason
        self._helper_error: str | None = None

    def _skip(self, category: str, reason: str) -> NoReturn:
        self._skipped = category, reason
        skip = pytest.skip.Exception(f"kverify: {category}: {reason}", allow_module_level=True)
        skip._use_item_location = True
        raise skip

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        report = yield
        self._fail_for_a_caught_fault(report)
        return report

    def _fail_for_a_caught_fault(self, report: Any) -> bool:
        fault = self.stand_in.take_memory_fault()
        if fault is None or report.failed or hasattr(report, "wasxfail"):
            return False
        report.outcome = "failed"
        report.longrepr = printable(f"kverify: a memory fault was caught and ignored\n{fault}")
        return True

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            self.stand_in.watch_helpers(self._helpers)
        except UsageError as error:
            if not hasattr(session.config, "workerinput"):
                raise pytest.UsageError(f"kverify: {error}") from None
            self._helper_error = f"kverify: {error}"  # xdist takes a worker's usage error for a crash

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if not isinstance(item, CheckItem):
            return (yield)
        with self.stand_in.closed():
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._skipped = None
        self.stand_in.begin_test(self._seconds, item.get_closest_marker(APPROXIMATE) is not None)
        if self._helper_error:
            item.session.shouldfail = self._helper_error
            pytest.fail(self._helper_error, pytrace=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if isinstance(item, pytest.Function):
            self.stand_in.begin_call(item.obj)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self.stand_in.end_test()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        from kverify._suite.comparisons import compares_by_hand
        from kverify._suite.stand_in import CANNOT_RUN, why_it_cannot_run

        if isinstance(item, CheckItem) or (call.when == "setup" and not call.excinfo):
            return (yield)
        with self.stand_in.unlimited():  # a traceback prints tensors
            report = yield
        if call.when == "teardown":
            self._fail_for_a_caught_fault(report)
            return report
        record, error = self.stand_in.record(), call.excinfo and call.excinfo.value
        seen = record.comparisons
        if report.failed and error and (reason := why_it_cannot_run(error, record)):
            self._skipped = CANNOT_RUN, reason
        if self._skipped and not report.skipped:  # also if the skip was caught, or ended only a thread
            path, line, _ = item.reportinfo()
            report.outcome = "skipped"
            report.longrepr = str(path), (line or 0) + 1, f"Skipped: kverify: {': '.join(self._skipped)}"
        is_told = self._fail_for_a_caught_fault(report) or isinstance(error, MismatchError)
        if report.failed and seen.mismatch and not is_told:
            report.sections.append(("kverify", printable(seen.mismatch)))
        loose = seen.loose or (seen.mismatch and "two sides differed, and the test went on")
        if (
            self._is_unrounded
            and report.passed
            and seen.count
            and compares_by_hand(getattr(item, "obj", None))
        ):
            loose = loose or "it also asserts a bound of its own"
        report.kverify_suite = {  # plain data, which xdist sends along
            "launches": record.launches,
            "comparisons": seen.count,
            "loose": loose,
            "skipped": self._skipped if report.skipped else None,
        }
        self._skipped = None  # another subtest may follow
        return report


class SuiteSummary:
    """Counts what limits trust in a session: tests that were skipped, or that passed and showed little."""

    def __init__(self, is_unrounded: bool) -> None:
        self._is_unrounded = is_unrounded
        self._passed: set[str] = set()  # a test with subtests has several reports
        self._found: dict[
            str, list[tuple[str, str]]
        ] = {}  # by heading: each test, and the reason if it has one

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (record := getattr(report, "kverify_suite", None)) is None:
            return
        headings = {}
        if record["skipped"]:
            headings[f"skipped: {record['skipped'][0]}"] = record["skipped"][1]
        elif report.passed:
            self._passed.add(report.nodeid)
            if not record["launches"]:
                headings["passed, and launched no Triton kernel"] = ""
            if not record["comparisons"]:
                headings["passed, with no comparison seen"] = ""
            if record["loose"]:
                headings["passed by a tolerance of their own"] = record["loose"]
        for heading, reason in headings.items():
            self._found.setdefault(heading, []).append((report.nodeid, reason))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write, is_verbose = terminalreporter.write_line, terminalreporter.verbosity > 0
        terminalreporter.section("kverify: on the CPU" + (", unrounded" if self._is_unrounded else ""))
        write(f"{plural(len(self._passed), 'test')} passed")
        for heading, tests in sorted(self._found.items()):
            write(f"{len(tests)} {heading}")
            reasons = Counter(reason for _, reason in tests if reason)
            for reason, count in reasons.most_common(None if is_verbose else _REASONS):
                write(f"  {count:>5}  {one_line(reason)}")
            for name in dict.fromkeys(test.partition("[")[0] for test, _ in tests) if is_verbose else ():
                write(f"         {one_line(name)}")
        if "passed, with no comparison seen" in self._found:
            write("Name the project's own comparing functions with --kverify-comparison. -v lists the tests.")
