"""One thing that is wrong with one call."""

import linecache
import os
import traceback
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

Kind = Literal["values", "structure", "gradient", "overwritten", "memory", "compile", "crash", "weak"]
HISTORY = "other calls"  # the label of a detail that says how a result depends on those


@dataclass(frozen=True)
class Finding:
    kind: Kind
    tensor: str | None
    title: str
    details: tuple[tuple[str, str], ...] = ()  # (label, text)

    @property
    def key(self) -> tuple[Kind, str | None]:
        return self.kind, self.tensor

    @property
    def ends_sweep(self) -> bool:
        """An undeclared write or a missing gradient must not hide wrong values."""
        return self.kind not in ("overwritten", "gradient")

    def adding(self, label: str, text: str) -> "Finding":
        return replace(self, details=(*self.details, (label, text)))


@cache
def _folder(package: str) -> str:
    spec = find_spec(package)
    return f"{Path(spec.origin).parent}{os.sep}" if spec and spec.origin else "\0"


def is_machinery(filename: str) -> bool:
    """Whether a file belongs to Python, torch, Triton or kverify's framework, and so is not the user's."""
    if filename.startswith((_folder("kverify.kernels"), _folder("kverify.references"))):
        return False
    standard = filename.startswith((_folder("ast"), "<frozen")) and "-packages" not in filename
    return standard or filename.startswith((_folder("torch"), _folder("triton"), _folder("kverify")))


def raised_at(error: BaseException) -> str | None:
    """The innermost line of the user's code that an exception passed through."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not is_machinery(frame.filename)
    ]
    return source_line(frames[-1].filename, frames[-1].lineno or 0) if frames else None


def shown_path(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def source_line(filename: str, number: int) -> str:
    return f"{shown_path(filename)}:{number}: {linecache.getline(filename, number).strip()}".removesuffix(
        ": "
    )
