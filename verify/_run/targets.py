"""Finds the checks in a file, a folder or a module."""

import hashlib
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from kverify._check import REGISTRY, Check, Origin
from kverify._describe.deferring import deferring_errors
from kverify._dtypes import SWEPT, dtype_name
from kverify._findings import raised_at
from kverify._report.results import CheckResult, errored
from kverify._run.options import Options
from kverify._run.runner import Progress
from kverify._sweep.case import Case
from kverify._triton import importing
from kverify.errors import UsageError

Target = str | os.PathLike[str] | ModuleType
_NOT_SOURCE = ("build", "dist", "node_modules", "site-packages", "__pycache__")
_NOT_TARGETS = ("setup.py", "conftest.py", "__main__.py", "noxfile.py")


@dataclass(frozen=True)
class Entry:
    """A check under its name, or a module that gave none because importing it failed."""

    name: str
    check: Check | BaseException

    @property
    def is_broken(self) -> bool:
        if isinstance(self.check, Check):
            return isinstance(self.check._description, Exception)
        return not isinstance(self.check, pytest.skip.Exception)

    def dtypes(self, options: Options) -> list[str]:
        if isinstance(self.check, Check):
            return self.check._dtypes(options)
        return list(options.dtypes[:1]) or [dtype_name(SWEPT[-1])]

    def run(
        self, dtype: str, options: Options, progress: Progress | None = None, case: Case | None = None
    ) -> CheckResult:
        if isinstance(error := self.check, Check):
            return error._run(self.name, dtype, options, progress, case)
        if isinstance(error, pytest.skip.Exception):
            return CheckResult(self.name, dtype, "skipped", notes=[f"skipped: {error}"])
        details = [
            ("error", f"{type(error).__name__}: {error}"),
            *filter(all, [("raised at", raised_at(error) or "")]),
        ]
        return errored(
            self.name,
            dtype,
            f"{self.name.rpartition('::')[0]} cannot be imported, so its checks did not run",
            details,
        )


@dataclass(frozen=True)
class Checks:
    """What `kv.checks_in` returns."""

    _entries: tuple[Entry, ...]


def checks_in(target: Target) -> Checks:
    """Every check and `implements` kernel in a file, a folder or a module, for pytest to collect."""
    return Checks(tuple(find_checks([target])))


def find_checks(targets: Iterable[Target]) -> list[Entry]:
    found: dict[int, Entry] = {}
    for target in targets:
        entries = [entry for module in _modules(target) for entry in _entries(module)]
        if not entries:
            shown = target.__name__ if isinstance(target, ModuleType) else os.fspath(target)
            raise UsageError(
                f"there are no checks in {shown}. Assign a kv.check(...) to a name at the top level of a "
                "module, or decorate a kernel with @kv.implements(reference)."
            )
        for entry in entries:
            found.setdefault(id(entry.check), entry)
    names: Counter[str] = Counter()
    unique = []
    for entry in found.values():
        names[entry.name] += 1
        unique.append(Entry(entry.name + f"#{names[entry.name]}" * (names[entry.name] > 1), entry.check))
    return unique


def find_check(name: str) -> Entry:
    """The check that a report calls `name`."""
    path, separator, _ = name.partition("::")
    if not separator:
        raise UsageError(
            f"{name!r} is no check's name. That has the form path::name, as `kverify list` prints it."
        )
    module = path.removesuffix("/__init__.py").removesuffix(".py").replace("/", ".")
    entries = find_checks(
        [path if Path(path).exists() or not module.replace(".", "").isidentifier() else module]
    )
    for entry in entries:
        if entry.name.partition("::")[2] == name.partition("::")[2] or not isinstance(entry.check, Check):
            return entry
    raise UsageError(f"there is no check {name}. These are: {', '.join(entry.name for entry in entries)}.")


def _entries(module: ModuleType | Entry) -> Iterator[Entry]:
    if isinstance(module, Entry):
        yield module
        return
    namespace = vars(module)
    path = Origin(namespace, namespace.get("__file__") or module.__name__, 0).path()
    for name, value in list(namespace.items()):
        if name == REGISTRY:
            yield from (Entry(f"{path}::{check._label}", check) for check in value)
        elif isinstance(value, Check):
            imported = value._origin.namespace is not namespace and any(
                v is value for v in value._origin.namespace.values()
            )
            yield Entry(value._name() if imported else f"{path}::{name}", value)
        elif isinstance(value, Checks):
            yield from value._entries
        elif isinstance(value, list | tuple | dict) and not name.startswith("__"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from (
                Entry(f"{path}::{name}.{key}", item) for key, item in items if isinstance(item, Check)
            )


def _modules(target: Target) -> Iterator[ModuleType | Entry]:
    if isinstance(target, ModuleType):
        yield from _package(target.__name__)
        return
    path = Path(target)
    if path.is_dir():
        yield from (_load(str(file), file) for file in _sources(path))
    elif path.is_file():
        if path.suffix != ".py":
            raise UsageError(f"{path} is no Python file.")
        yield _load(str(path), path)
    elif _is_module(name := os.fspath(target)):
        yield from _package(name)
    else:
        raise UsageError(f"there is no file, folder or module named {name!r}.")


def _is_module(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        return False
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with deferring_errors(), importing():  # this imports the packages above it
            return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        return not name.startswith(f"{error.name}.")
    except Exception:
        return True  # it is there and broken, which importing it will report


def _sources(folder: Path) -> Iterator[Path]:
    """Only files that mention kverify are imported: the folder may hold scripts too."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _NOT_SOURCE + _NOT_TARGETS:
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _sources(path)
        elif path.suffix == ".py" and path.is_file() and b"kverify" in path.read_bytes():
            yield path


def _package(name: str) -> Iterator[ModuleType | Entry]:
    yield (module := _load(name.replace(".", "/") + ".py", name))
    for child in sorted(info.name for info in pkgutil.iter_modules(getattr(module, "__path__", []))):
        if child != "__main__":
            yield from _package(f"{name}.{child}")


def _load(shown: str, source: Path | str) -> ModuleType | Entry:
    try:
        with deferring_errors(), importing():
            return (
                _import_file(source.resolve())
                if isinstance(source, Path)
                else importlib.import_module(source)
            )
    except (Exception, SystemExit, pytest.skip.Exception) as error:
        return Entry(f"{shown}::import", error)


def _import_file(file: Path) -> ModuleType:
    """Import it under the name that its neighbours would use, so that it is loaded only once."""
    shipped = Path(str(importlib.util.find_spec("kverify.kernels").origin)).resolve().parent  # type: ignore[union-attr]
    root, parts = file.parent, [file.stem] * (file.stem != "__init__")
    while (root / "__init__.py").exists() and root != shipped:
        root, parts = root.parent, [root.name, *parts]
    if root == shipped:
        return importlib.import_module(".".join(["kverify.kernels", *parts]))
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if str(root) in sys.path:
        sys.path.remove(str(root))
    sys.path.insert(0, str(root))
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts):
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.origin and Path(spec.origin).resolve() == file:
            return importlib.import_module(name)
    name = f"_kverify_target_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"  # its own name is taken
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None, "a .py file always has a spec"
        assert spec.loader is not None, "and a loader"
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
