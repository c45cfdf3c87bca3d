"""The pytest plugin. It imports neither torch nor Triton, and costs nothing where there are no checks."""

import sys
from collections.abc import Generator
from dataclasses import asdict
from typing import Any

import pytest

from kverify._describe.deferring import deferring_errors
from kverify._names import DEVICE_NAMES, PROFILE_NAMES
from kverify._run.options import Options, make_options, validate_report_folder
from kverify._run.recorder import Recorder
from kverify.errors import UsageError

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
    config.pluginmanager.register(Recorder(config, options), "kverify-recorder")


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
