"""Imports a file as its neighbours would: from its root, the first folder above it that is no package."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.", re.M)
# For each root that was entered, its modules that have made way for another root's of the same name.
_set_aside: dict[Path, dict[str, ModuleType]] = {}


def locate(file: Path) -> tuple[Path | None, list[str]]:
    """A file's root, and the parts of its module's name. The kernels that ship with kverify need no root."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    shipped = importlib.util.find_spec("kverify.kernels")
    if shipped and shipped.origin and Path(shipped.origin).resolve().parent == root:
        return None, ["kverify", "kernels", *parts]
    if not (root / "__init__.py").exists() and _RELATIVE_IMPORT.search(file.read_bytes()):
        root, parts = root.parent, [root.name, *parts]
    while (root / "__init__.py").exists() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    return root, parts


def enter(root: Path) -> None:
    """Make imports start from `root`.

    Two folders may each have a `kernel.py`. Python would give the second the module of the first, and its
    check would pass for the wrong kernel.
    """
    for folder in (Path.cwd(), root):
        _set_aside.setdefault(folder, {})
        if str(folder) in sys.path:
            sys.path.remove(str(folder))
        sys.path.insert(0, str(folder))
    offered = {path.stem for path in root.iterdir() if path.suffix == ".py" or path.is_dir()} - {"kverify"}
    namesakes = {name: module for name, module in sys.modules.copy().items() if _top(name) in offered}
    owners = {
        _top(name): owner
        for name, module in namesakes.items()
        if (owner := _root_of(name, module)) in _set_aside and owner is not None and owner != root
    }
    for name in namesakes:
        if _top(name) in owners:
            _set_aside[owners[_top(name)]][name] = sys.modules.pop(name)
    sys.modules.update(_set_aside[root])
    _set_aside[root].clear()
    importlib.invalidate_caches()


def import_file(file: Path) -> ModuleType:
    root, parts = locate(file)
    if root is None:
        return importlib.import_module(".".join(parts))
    enter(root)
    for module in list(sys.modules.values()):  # pytest may have imported it, under any name
        loaded = _file_of(module)
        if loaded.endswith(file.name) and Path(loaded).resolve() == file:
            return module
    top = root / parts[0] if len(parts) > 1 or file.stem == "__init__" else file
    if not _is_found_by_name(parts[0], top):
        parts[0] = _under_another_name(top)
    return importlib.import_module(".".join(parts))


def _top(name: str) -> str:
    return name.partition(".")[0]


def _file_of(module: object) -> str:
    """Lazy modules import things when they are asked for an attribute, so this does not ask."""
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def _root_of(name: str, module: ModuleType) -> Path | None:
    file = Path(_file_of(module))
    depth = name.count(".") + (file.stem == "__init__")
    return file.parents[depth].resolve() if depth < len(file.parents) else None


def _is_found_by_name(name: str, top: Path) -> bool:
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except ValueError:  # a module of that name is loaded, and has no spec
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).resolve() == top for place in places)


def _under_another_name(top: Path) -> str:
    """Import a file or a package whose own name is taken, or is no name."""
    name = f"_kverify_target_{hashlib.sha256(os.fsencode(top)).hexdigest()[:12]}"
    if name in sys.modules:
        return name
    source = top / "__init__.py" if top.is_dir() else top
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None, "a .py file always has a spec"
    assert spec.loader is not None, "and a loader"
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        if source.exists():
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return name
