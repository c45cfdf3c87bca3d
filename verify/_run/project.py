"""The `[tool.kverify]` table of the nearest pyproject.toml."""

import os
import tomllib
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from kverify._names import unknown
from kverify._run.flags import read_timeout, read_workers
from kverify._run.options import make_options
from kverify.errors import UsageError

_KINDS: dict[str, tuple[tuple[type, ...], str]] = {
    "targets": ((list,), "a list of strings"),
    "profile": ((str,), "a string"),
    "dtypes": ((list,), "a list of strings"),
    "device": ((str,), "a string"),
    "seed": ((int,), "a whole number"),
    "timeout": ((int, float), "a number of seconds"),
    "workers": ((int, str), 'a whole number or "auto"'),
    "report": ((str,), "a path"),
    "baseline": ((str,), "a path"),
}
_OF_ONE_RUN = {"shard": "--shard", "tx": "--tx", "k": "-k"}


def read_settings(start: Path) -> dict[str, Any]:
    """Paths are given from the folder of pyproject.toml, and returned from the working directory."""
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    if (file := next((file for file in files if os.path.isfile(file)), None)) is None:
        return {}
    table = _table(file)
    try:
        settings = {key: _value(key, value, file.parent) for key, value in table.items()}
        make_options(**{key: table[key] for key in ("profile", "dtypes", "device", "seed") if key in table})
    except UsageError as error:
        raise UsageError(f"in {file}, under [tool.kverify]: {error}") from None
    return settings


def targets_of(settings: dict[str, Any]) -> list[str]:
    if not settings.get("targets"):
        raise UsageError(
            "name a file, a folder or a module to check, or list them as `targets` under [tool.kverify] in "
            "pyproject.toml. `kverify run kverify.kernels` checks the kernels that ship with kverify."
        )
    return list(settings["targets"])


def _table(file: Path) -> dict[str, Any]:
    try:
        content = file.read_bytes()
        # A project that does not use kverify is never stopped by it. The zeros are those of UTF-16.
        if b"kverify" not in content.replace(b"\0", b""):
            return {}
        tools = tomllib.loads(content.decode("utf-8-sig")).get("tool", {})
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {file}: it is not UTF-8, as TOML must be.") from None
    except (tomllib.TOMLDecodeError, OSError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    table = tools.get("kverify", {}) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise UsageError(f"in {file}, [tool.kverify] must be a table.")
    return table


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in _OF_ONE_RUN:
        raise UsageError(
            f"{key} differs from run to run, so give it on the command line, as {_OF_ONE_RUN[key]}."
        )
    if key not in _KINDS:
        raise UsageError(unknown("key", key, _KINDS))
    types, kind = _KINDS[key]
    texts = value if isinstance(value, list) else [value] * isinstance(value, str)
    if type(value) not in types or not all(
        isinstance(text, str) and text and "\0" not in text for text in texts
    ):
        raise UsageError(f"{key} must be {kind}, not {value!r:.60}.")
    try:
        match key:
            case "targets":
                return [os.path.relpath(folder / t) if os.path.exists(folder / t) else t for t in value]
            case "report" | "baseline":
                return os.path.relpath(folder / value)
            case "timeout":
                return read_timeout(str(value))
            case "workers":
                return read_workers(str(value))
    except ArgumentTypeError as error:
        raise UsageError(f"for {key}, {error}.") from None
    return value
