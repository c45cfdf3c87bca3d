"""Names for the leaves of nested arguments and results: `out`, `out.0`, `out.loss`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kverify._core.limits import MAX_DEPTH, MAX_RANK, RANK_LIMIT
from kverify._torch.dtypes import as_bytes
from kverify._torch.modules import ModuleArg, copy_with_tensors
from kverify.errors import DescriptionError

_Ancestors = tuple[tuple[int, str], ...]  # the id and the name of each container around a node


class NamedOutputs(dict[str, Any]):
    """Results that have their names already."""


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str, above: _Ancestors = ()) -> Any:
    """Rebuild the tuples, lists, dicts and `ModuleArg`s of `tree` around `function(name, leaf)`."""
    if isinstance(tree, ModuleArg):
        return copy_with_tensors(tree.module, map_leaves(function, tree.state, name, above))
    if isinstance(tree, Mapping):
        above = _descend(tree, name, above)
        return {key: map_leaves(function, item, f"{name}.{key}", above) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        above = _descend(tree, name, above)
        items = [map_leaves(function, item, f"{name}.{i}", above) for i, item in enumerate(tree)]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(name, tree)


def leaves(tree: Any, name: str, *, into_modules: bool = True, above: _Ancestors = ()) -> dict[str, Any]:
    """The leaves by name. Raises `DescriptionError` for a cycle, or a tree or a tensor past the limits."""
    if into_modules and isinstance(tree, ModuleArg):
        tree = tree.state
    if not isinstance(tree, Mapping | tuple | list):
        if isinstance(tree, torch.Tensor) and tree.ndim > MAX_RANK:
            raise DescriptionError(f"{name.lstrip('.') or 'a tensor'} has {tree.ndim} dims. {RANK_LIMIT}")
        return {name: tree}
    above = _descend(tree, name, above)
    found: dict[str, Any] = {}
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        found |= leaves(child, f"{name}.{key}", into_modules=into_modules, above=above)
    return found


def named_outputs(result: Any) -> dict[str, Any]:
    """What a call returned, by name, without the Nones."""
    if isinstance(result, NamedOutputs):
        return dict(result)
    try:
        found = leaves(_dataclass_as_dict(result), "out")
    except DescriptionError as error:
        raise DescriptionError(f"in what the kernel or the reference returned, {error}") from None
    return {name: as_bytes(leaf) for name, leaf in found.items() if leaf is not None}


def with_leaves(result: Any, named: Mapping[str, Any]) -> Any:
    """The structure of what a call returned, with the `named` leaves in place of its own."""
    return map_leaves(lambda name, _: named.get(name), _dataclass_as_dict(result), "out")


def _descend(container: object, name: str, above: _Ancestors) -> _Ancestors:
    name = name.lstrip(".")
    for identity, outer in above:
        if identity == id(container):
            raise DescriptionError(
                f"{outer or 'a value'} contains itself, as {name}. Arguments and results must have no cycle."
            )
    if len(above) == MAX_DEPTH:
        raise DescriptionError(f"{name:.24}... is nested too deeply. The depth limit is {MAX_DEPTH}.")
    return (*above, (id(container), name))


def _dataclass_as_dict(result: Any) -> Any:
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return result
