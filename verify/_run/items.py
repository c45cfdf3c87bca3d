"""Checks as pytest items: one for each check and dtype."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from kverify._check import Check
from kverify._plugin import OPTIONS
from kverify._report.words import printable
from kverify._run.entries import Checks, Entry, entry_of, held_by
from kverify._run.runner import Progress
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
        options, progress = self.config.stash[OPTIONS], self.config.stash.get(PROGRESS, None)
        try:
            result = self.entry.run(self.dtype, options, progress)
        except UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self.kverify["result"] = result.to_json()
        if result.status == "skipped":
            self._skip(result.notes[0].removeprefix("skipped: "))
        if result.status == "xfailed":
            pytest.xfail("; ".join(problem.message.partition("\n")[0] for problem in result.known_faults))
        if result.status != "passed":
            pytest.fail(printable(result.message), pytrace=False)

    def _skip(self, reason: str) -> None:
        """As a skip mark does, so that pytest shows the check's line and not this one."""
        skipped = pytest.skip.Exception(reason)
        skipped._use_item_location = True
        raise skipped

    def reportinfo(self) -> tuple[Path, int, str]:
        check = self.entry.check
        if isinstance(check, Check) and Path(check._origin.filename) == self.path:
            return self.path, check._origin.line - 1, self.name
        return self.path, 0, self.name


def items(parent: pytest.Collector, name: str, entry: Entry, *, whole_id: bool = False) -> list[CheckItem]:
    """With `whole_id`, an item's node id is its name alone."""
    found = []
    for dtype in entry.dtypes(parent.config.stash[OPTIONS]):
        label = f"{name[:-1]}-{dtype}]" if name.endswith("]") else f"{name}[{dtype}]"
        nodeid = label if whole_id else None
        found.append(CheckItem.from_parent(parent, name=label, nodeid=nodeid, entry=entry, dtype=dtype))
    return found


def collect(collector: pytest.Module | pytest.Class, name: str, obj: object) -> list[CheckItem] | None:
    """The items of a variable that holds checks. None leaves any other to pytest."""
    module = collector.getparent(pytest.Module)
    if module is None or not (contents := list(held_by(obj))):
        return None
    classes = [node.name for node in collector.listchain() if isinstance(node, pytest.Class)]
    found = []
    for held in contents:
        if isinstance(held.item, Checks):
            labelled = [(f"{held.key}.{label}", entry) for label, entry in _labelled(held.item)]
        else:
            variable = ".".join([*classes, name]) + held.key
            labelled = [(held.key, entry_of(held.item, vars(module.obj), variable))]
        for key, entry in labelled:
            for item in items(collector, f"{name}[{key[1:]}]" if key else name, entry):
                for mark in held.marks:
                    item.add_marker(mark)
                found.append(item)
    return found


def _labelled(checks: Checks) -> Iterator[tuple[str, Entry]]:
    """Each under its short name, unless another has that too."""
    counts = Counter(entry.name.partition("::")[2] for entry in checks._entries)
    for entry in checks._entries:
        short = entry.name.partition("::")[2]
        yield short if counts[short] == 1 else entry.name.replace("::", ":"), entry
