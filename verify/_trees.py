"""Names for the leaves of nested arguments and results: `out`, `out.0`, `out.loss`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from kverify._modules import Mounted, rebound


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """Rebuild the tuples, lists, dicts and mounted modules of `tree` around `function(name, leaf)`."""
    if isinstance(tree, Mounted):
        return rebound(tree.module, map_leaves(function, tree.state, name))
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item, f"{name}.{key}") for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item, f"{name}.{i}") for i, item in enumerate(tree)]
        if hasattr(tree, "_make"):
            return tree._make(items)
        return type(tree)(items)
    return function(name, tree)


def leaves(tree: Any, name: str, *, into_modules: bool = True) -> dict[str, Any]:
    if into_modules and isinstance(tree, Mounted):
        tree = tree.state
    if not isinstance(tree, Mapping | tuple | list):
        return {name: tree}
    found: dict[str, Any] = {}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        found |= leaves(child, f"{name}.{key}", into_modules=into_modules)
    return found


def _plain(result: Any) -> Any:
    """A dataclass counts as a dict."""
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return result


def named_outputs(result: Any) -> dict[str, Any]:
    """What a call returned, by name, without the Nones."""
    return {name: leaf for name, leaf in leaves(_plain(result), "out").items() if leaf is not None}


def with_leaves(result: Any, named: Mapping[str, Any]) -> Any:
    """The structure of what a call returned, around other leaves."""
    return map_leaves(lambda name, _: named.get(name), _plain(result), "out")
