"""The report of a run."""

import json
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from kverify._report.results import RELATIVE_FLOOR, CheckResult
from kverify._report.terminal import render_text

FORMAT = 1


class Report:
    """What `check.run()` and `kv.compare` return. Print it for the tables and the failures."""

    def __init__(
        self,
        results: Sequence[CheckResult],
        *,
        profile: str | None = None,
        seed: int | None = None,
        partial: bool = False,
    ) -> None:
        self._results = tuple(results)
        self._profile, self._seed, self._partial = profile, seed, partial

    @property
    def passed(self) -> bool:
        """Whether every check passed, apart from its declared known faults. A skipped one did not pass."""
        statuses = {result.status for result in self._results}
        return bool(statuses) and statuses <= {"passed", "xfailed"} and not self._partial

    def to_dict(self) -> dict[str, Any]:
        """The contents of report.json."""
        return {
            "format": FORMAT,
            "profile": self._profile,
            "seed": self._seed,
            "partial": self._partial,
            "relative_floor": RELATIVE_FLOOR,
            "versions": _versions(),
            "checks": [result.to_json() for result in self._results],
        }

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write report.json into `folder`. An earlier one stays whole until the new one is."""
        path = Path(folder, "report.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n", encoding="utf-8")
        draft.replace(path)

    def __bool__(self) -> bool:
        return self.passed  # so that `assert kv.compare(...)` is no check that cannot fail

    def __str__(self) -> str:
        return render_text(self._results, profile=self._profile, seed=self._seed, partial=self._partial)

    __repr__ = __str__


def exit_status(results: Sequence[CheckResult], partial: bool = False) -> int:
    statuses = {result.status for result in results}
    if "failed" in statuses:
        return 1
    has_verdicts = statuses <= {"passed", "xfailed", "skipped"} and bool(statuses - {"skipped"})
    return 0 if has_verdicts and not partial else 2


def _versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version()} | {
        name: version(name) for name in ("kverify", "torch", "triton")
    }
