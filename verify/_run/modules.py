"""Imports the modules of a target: a file, a folder, or a module with all that lies below it."""

import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from kverify._describe.deferring import deferring_errors
from kverify._origin import shown_path
from kverify._run.roots import import_file, locate
from kverify._triton import importing
from kverify.errors import UsageError

Target = str | os.PathLike[str] | ModuleType
_NOT_SOURCE = ("build", "dist", "node_modules", "site-packages", "__pycache__")
_NOT_TARGETS = ("setup.py", "conftest.py", "__main__.py", "noxfile.py")
# A folder may hold scripts too, which must not be run. So a file is imported only if it may hold a check.
_SIGN_OF_A_CHECK = re.compile(
    rb"kverify|\bkv\.(check|implements)|@[\w.]*implements\b|(=\s*|_)check(s_in)?\(|^\s*test_\w+\s*=", re.M
)
# Entered with the file or the module's name, so that a supervisor learns which import it is that crashes.
AROUND_IMPORT: ContextVar[Callable[[str], AbstractContextManager[object]]] = ContextVar(
    "around_import", default=nullcontext
)


@dataclass(frozen=True)
class Loaded:
    """A module, or what importing it raised."""

    path: str
    module: ModuleType | BaseException
    root: Path | None = None  # the folder that its imports start from, for a module given as a file


def load(target: Target) -> Iterator[Loaded]:
    if isinstance(target, ModuleType):
        yield from _with_children(Loaded(target.__name__, target))
    elif not isinstance(target, str | os.PathLike):
        raise UsageError(f"a target is a file, a folder or a module, not {target!r:.60}.")
    elif os.path.isdir(target):
        yield from map(_load_file, _sources(Path(target)))
    elif os.path.isfile(target):
        if Path(target).suffix != ".py":
            raise UsageError(f"{target} is no Python file.")
        yield _load_file(Path(target))
    elif is_module(name := os.fspath(target)):
        yield from _with_children(load_module(name))
    else:
        advice = " To run one check of a file, add -k NAME." if "::" in name else ""
        raise UsageError(f"there is no file, folder or module named {name!r}.{advice}")


def is_module(name: str) -> bool:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        return False
    if name in sys.modules:
        return True
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with deferring_errors(), importing():  # this imports the packages above it
            return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        return not f"{name}.".startswith(f"{error.name}.")
    except (Exception, SystemExit, pytest.skip.Exception):
        return True  # it is there and broken, which importing it will report


def _sources(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in _NOT_SOURCE + _NOT_TARGETS:
            continue
        if path.is_dir() and not path.is_symlink() and not (path / "pyvenv.cfg").exists():
            yield from _sources(path)
        elif path.suffix == ".py" and path.is_file() and _SIGN_OF_A_CHECK.search(path.read_bytes()):
            yield path


def _with_children(parent: Loaded) -> Iterator[Loaded]:
    yield parent
    if isinstance(package := parent.module, ModuleType):
        for child in sorted(info.name for info in pkgutil.iter_modules(getattr(package, "__path__", []))):
            if f"{child}.py" not in _NOT_TARGETS:
                yield from _with_children(load_module(f"{package.__name__}.{child}"))


def load_module(name: str) -> Loaded:
    return Loaded(name.replace(".", "/") + ".py", _guarded_import(name))


def _load_file(file: Path) -> Loaded:
    file = file.resolve()
    return Loaded(shown_path(str(file)), _guarded_import(file), locate(file)[0])


def _guarded_import(source: Path | str) -> ModuleType | BaseException:
    try:
        with AROUND_IMPORT.get()(str(source)), deferring_errors(), importing():
            return import_file(source) if isinstance(source, Path) else importlib.import_module(source)
    except (Exception, SystemExit, pytest.skip.Exception, pytest.fail.Exception) as error:
        return error
