"""Checks as pytest items: one for each check and dtype."""

import itertools
from pathlib import Path
from typing import Any

import pytest

from kverify._check import Check, Origin
from kverify._plugin import OPTIONS
from kverify._report.terminal import printable
from kverify._run.runner import Progress
from kverify._run.targets import Checks, Entry
from kverify.errors import UsageError

PROGRESS = pytest.StashKey[Progress]()
_order = itertools.count()


class CheckItem(pytest.Item):
    def __init__(self, *, entry: Entry, dtype: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entry, self.dtype = entry, dtype
        self.kverify: dict[str, Any] = {"name": entry.name, "dtype": dtype, "order": next(_order)}
        self.add_marker("kverify")

    def runtest(self) -> None:
        try:
            result = self.entry.run(
                self.dtype, self.config.stash[OPTIONS], self.config.stash.get(PROGRESS, None)
            )
        except UsageError as error:
            pytest.fail(str(error), pytrace=False)
        self.kverify["result"] = result.to_json()
        if result.status == "skipped":
            pytest.skip(result.notes[0].removeprefix("skipped: "))
        if result.status == "xfailed":
            pytest.xfail("; ".join(problem.message.partition("\n")[0] for problem in result.known_faults))
        if result.status != "passed":
            pytest.fail(printable(result.message), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        check = self.entry.check
        own = isinstance(check, Check) and Path(check._origin.filename) == self.path
        return self.path, check._origin.line - 1 if isinstance(check, Check) and own else 0, self.name


def items(parent: pytest.Collector, name: str, entry: Entry, *, whole_id: bool = False) -> list[CheckItem]:
    """With `whole_id`, an item's node id is its name alone."""
    found = []
    for dtype in entry.dtypes(parent.config.stash[OPTIONS]):
        label = f"{name[:-1]}-{dtype}]" if name.endswith("]") else f"{name}[{dtype}]"
        found.append(
            CheckItem.from_parent(
                parent, name=label, nodeid=label if whole_id else None, entry=entry, dtype=dtype
            )
        )
    return found


def collect(collector: pytest.Module | pytest.Class, name: str, obj: object) -> list[CheckItem] | None:
    if isinstance(obj, Check):
        module = collector.getparent(pytest.Module)
        path = Origin(vars(module.obj) if module else {}, str(collector.path), 0).path()
        prefix = f"{collector.name}." if isinstance(collector, pytest.Class) else ""
        return items(collector, name, Entry(f"{path}::{prefix}{name}", obj))
    if isinstance(obj, Checks):
        short = [entry.name.rpartition("::")[2] for entry in obj._entries]
        labels = [
            s if short.count(s) == 1 else e.name.replace("::", ":")
            for s, e in zip(short, obj._entries, strict=True)
        ]
        return [
            item
            for label, entry in zip(labels, obj._entries, strict=True)
            for item in items(collector, f"{name}[{label}]", entry)
        ]
    return None
