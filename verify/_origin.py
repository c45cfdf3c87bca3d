"""Where a check is written, and the path that reports give it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class Origin:
    namespace: dict[str, Any]
    filename: str
    line: int
    is_top_level: bool

    def path(self) -> str:
        return shown_path(self.filename, str(self.namespace.get("__name__")))


def origin_of(frame: FrameType) -> Origin:
    filename = frame.f_globals.get("__file__") or frame.f_code.co_filename
    return Origin(frame.f_globals, filename, frame.f_lineno, frame.f_code.co_name == "<module>")


def importer_of(frame: FrameType) -> FrameType:
    """The top level of the module whose import led to `frame`, perhaps through a helper's functions."""
    outer: FrameType | None = frame
    while outer is not None and outer.f_code.co_name != "<module>":
        outer = outer.f_back
    return frame if outer is None or outer.f_globals.get("__name__") == "__main__" else outer


def module_path(namespace: Mapping[str, Any]) -> str:
    return shown_path(namespace.get("__file__") or namespace["__name__"], namespace["__name__"])


def shown_path(filename: str, module: str = "") -> str:
    """From the working directory or, for an installed module, from the root of its package."""
    file = Path(filename).resolve()
    for index, part in reversed(list(enumerate(file.parts))):
        if part in ("site-packages", "dist-packages") and not Path.cwd().is_relative_to(file.parent):
            return "/".join(file.parts[index + 1 :])
    if file.is_relative_to(Path.cwd()):
        return file.relative_to(Path.cwd()).as_posix()
    if module.startswith("kverify."):
        return module.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")
    return file.as_posix()
