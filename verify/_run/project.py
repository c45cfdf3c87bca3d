"""The `[tool.kverify]` table of the nearest pyproject.toml."""

import os
import tomllib
from pathlib import Path

from kverify._names import unknown
from kverify.errors import UsageError


def default_targets() -> list[str]:
    """Paths are given from the folder of pyproject.toml, and returned from the working directory."""
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    file = next((file for file in files if file.is_file()), None)
    if file is None or not (targets := _read_targets(file)):
        raise UsageError(
            "name a file, a folder or a module to check, or list them as `targets` under [tool.kverify] in "
            "pyproject.toml. `kverify run kverify.kernels` checks the kernels that ship with kverify."
        )
    return [
        os.path.relpath(file.parent / name) if (file.parent / name).exists() else name for name in targets
    ]


def _read_targets(file: Path) -> list[str]:
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, OSError) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    table = tools.get("kverify", {}) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise UsageError(f"in {file}, [tool.kverify] must be a table.")
    for key in table.keys() - {"targets"}:
        raise UsageError(f"in {file}, under [tool.kverify]: {unknown('key', key, ['targets'])}")
    targets = table.get("targets", [])
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise UsageError(f"in {file}, [tool.kverify] targets must be a list of strings.")
    return targets
