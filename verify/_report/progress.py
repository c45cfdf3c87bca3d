"""Progress on the error stream: a live line on a terminal, and plain lines in a log."""

import time
from types import TracebackType

from rich.console import Console
from rich.text import Text

from kverify._report.results import CheckResult
from kverify._report.terminal import STYLES, counts

_HEARTBEAT = 20.0  # seconds between the lines about one check, in a log


class Progress:
    def __init__(self) -> None:
        self.total = self.done = 0
        self._console = Console(stderr=True, highlight=False)
        self._status = self._console.status("collecting checks") if self._console.is_terminal else None
        self._last = time.monotonic()

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._status:
            self._status.stop()

    def running(self, title: str, doing: str) -> None:
        line = Text(f"[{self.done}/{self.total}] {title}: {doing}")
        if self._status:
            self._status.update(line)
        elif time.monotonic() - self._last > _HEARTBEAT:
            self._print(line)

    def finished(self, result: CheckResult) -> None:
        self.done += 1
        status = (result.status, STYLES[result.status])
        facts = f" ({counts(result)}, {result.seconds:.1f} s)"
        self._print(Text.assemble(f"[{self.done}/{self.total}] {result.title} ", status, facts))
        if self._status:
            self._status.update(Text(f"[{self.done}/{self.total}] running"))

    def _print(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)
        self._last = time.monotonic()
