"""The inputs of one call, as dense values on the CPU plus the layout that the kernel will see."""

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from kverify._core.names import UPSTREAM, argument_of, without_step
from kverify._describe.specs import Tensor
from kverify._inputs import values
from kverify._inputs.case import Case
from kverify._inputs.layouts import CONTIGUOUS, Geometry, dense_strides, geometry
from kverify._torch.dtypes import PACKED_FP4, as_bytes
from kverify._torch.modules import MODULES, ROLES, ModuleArg, saved_buffers
from kverify._torch.trees import leaves, map_leaves

LARGE = 2**20  # elements of a case's inputs, past which threads and a GPU are worth their cost


@dataclass(frozen=True)
class InputTensor:
    """One tensor of a call: its contiguous values on the CPU, and the strides that the kernel gets."""

    values: torch.Tensor
    geometry: Geometry
    requires_grad: bool = False
    padding: torch.Tensor | None = None  # a mask of the elements that are NaN for the kernel alone
    is_fp4: bool = False  # whether its bytes are given as packed fp4


@dataclass(frozen=True)
class OutBuffer:
    """A buffer for the kernel to write a result into."""

    tensor: InputTensor
    result: str


@dataclass(frozen=True)
class Inputs:
    """The arguments of one case's call. `arguments` holds an `InputTensor` wherever the call has a tensor."""

    case: Case
    arguments: Mapping[str, Any]
    differentiable: tuple[str, ...]  # the arguments that a manual backward returns gradients for
    upstream_scale: float = 1.0
    axes: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by independent dim, then by tensor
    others: Mapping[str, InputTensor] = field(default_factory=dict)  # what differs in the case's other calls
    # From a count, another call with the same sizes, and with ordinary values in all but the named tensors.
    # A user's own call has none.
    ordinary: Callable[[int, Collection[str]], "Inputs"] | None = None
    earlier: "Inputs | None" = None  # those of `case.after`
    # By argument, what is sent back through its gradient. It is empty unless second derivatives are checked.
    directions: Mapping[str, InputTensor] = field(default_factory=dict)
    lists: Mapping[str, int] = field(default_factory=dict)  # the length of each `kv.TensorList`
    tensors: dict[str, InputTensor] = field(init=False)

    def __post_init__(self) -> None:
        tensors: dict[str, InputTensor] = {}
        for name, tree in self.arguments.items():
            tensors |= {path: x for path, x in leaves(tree, name).items() if isinstance(x, InputTensor)}
        object.__setattr__(self, "tensors", tensors)

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Inputs":
        return replace(self, arguments={**self.arguments, **arguments})

    @property
    def elements(self) -> int:
        return sum(tensor.values.numel() for tensor in self.tensors.values())

    @property
    def is_large(self) -> bool:
        return self.elements > LARGE

    @cached_property
    def has_nan(self) -> bool:
        return any(x.isnan().any() for x in self._non_finite)

    @cached_property
    def has_infinity(self) -> bool:
        return any(x.isinf().any() for x in self._non_finite)

    @cached_property
    def _non_finite(self) -> list[torch.Tensor]:
        floats = [tensor.values for tensor in self.tensors.values() if tensor.values.is_floating_point()]
        wide = [x if x.itemsize > 1 else x.float() for x in floats]
        return [x for x in wide if x.numel() and not math.isfinite(x.abs().max())]

    @property
    def buffers(self) -> dict[str, OutBuffer]:
        return {name: item for name, item in self.arguments.items() if isinstance(item, OutBuffer)}

    @property
    def given(self) -> dict[str, InputTensor]:
        """All that the kernel gets: `tensors`, and the buffers."""
        return self.tensors | {name: buffer.tensor for name, buffer in self.buffers.items()}

    @cached_property
    def weights(self) -> set[str]:
        """Those of `tensors` that a module holds."""
        modules = self.arguments.get(MODULES)
        names = {key for role in ROLES for key in modules.names(role).values()} if modules else set()
        for name, tree in self.arguments.items():
            for path, leaf in leaves(tree, name, into_modules=False).items():
                if isinstance(leaf, ModuleArg):
                    names |= {f"{path}.{key}" for key in leaf.state}
        return names

    @cached_property
    def module_buffers(self) -> set[str]:
        """The `weights` that are buffers of both sides. A call may update them, as batch norm does."""
        modules = self.arguments.get(MODULES)
        names = modules.shared.intersection(saved_buffers(modules.reference)) if modules else set()
        for name, tree in self.arguments.items():
            for path, leaf in leaves(tree, name, into_modules=False).items():
                if isinstance(leaf, ModuleArg):
                    names |= {f"{path}.{key}" for key in saved_buffers(leaf.module)}
        return names

    @property
    def shown(self) -> dict[str, InputTensor]:
        """The tensors that tell one case from another: buffers too, but no weights and no later steps."""
        first = {name: tensor for name, tensor in self.given.items() if name == without_step(name)}
        return {name: tensor for name, tensor in first.items() if name not in self.weights}

    def groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        """These tensors under the names that the report has: one for a whole list, and for all steps.

        Results count as a list if there are as many as in a list among the arguments.
        """
        plain = {name: without_step(name) for name in names}
        lengths: dict[str, int] = {}
        for name in plain.values() if self.lists else ():
            whole, _, index = name.rpartition(".")
            if index.isdigit():
                lengths[whole] = max(lengths.get(whole, 0), int(index) + 1)
        groups: dict[str, list[str]] = {}
        for name, own in plain.items():
            whole = own.rpartition(".")[0]
            is_list = whole in lengths and (
                argument_of(whole) in self.lists or lengths[whole] in self.lists.values()
            )
            groups.setdefault(whole if is_list else own, []).append(name)
        return groups

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The arguments, with each `InputTensor` replaced by its entry in `tensors`."""
        tensors = self._in_own_dtypes(tensors)
        return {
            name: map_leaves(tensors.get, tree, name) if _holds_tensors(tree) else tree
            for name, tree in self.arguments.items()
        }

    def bind_buffers(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The buffers among `tensors`, as the kernel gets them."""
        return self._in_own_dtypes({name: tensors[name] for name in self.buffers})

    def _in_own_dtypes(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        packed = {name for name, tensor in self.given.items() if tensor.is_fp4}
        return {name: x.view(PACKED_FP4) if name in packed else x for name, x in tensors.items()}

    def scope(self, defaults: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """What the user's small functions may ask for by name."""
        arguments = {name: value for name, value in self.bind(tensors).items() if name not in self.weights}
        return {"dtype": self.case.dtype, **defaults, **self.case.sizes, **arguments}

    def upstream(self, output: str, shape: tuple[int, ...], dtype: torch.dtype) -> InputTensor:
        """The upstream gradient of one output."""
        case = self.case
        pattern = case.values.get(UPSTREAM, values.NORMAL)
        rng = rng_for(case.seed, f"grad.{output}")
        filled = values.fill_floats(Tensor(), shape, dtype, pattern, rng, scale=self.upstream_scale)
        return place(filled, case.layouts.get(UPSTREAM, CONTIGUOUS), rng)


def to_float64(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy on `device`, with floats in float64. It is moved first: torch would widen it on the CPU."""
    return values.to(device).to(dtype=torch.float64 if values.is_floating_point() else None, copy=True)


def rng_for(seed: int, name: str) -> np.random.Generator:
    """The random generator of one named tensor, which is independent of the other tensors'."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def place(
    dense: torch.Tensor,
    layout: str,
    rng: np.random.Generator,
    requires_grad: bool = False,
    dense_dims: int = 0,
) -> InputTensor:
    """Give values a layout. Along an expanded axis, they become copies of the first index."""
    is_fp4, dense = dense.dtype == PACKED_FP4, as_bytes(dense)
    where = geometry(layout, dense.shape, int(rng.integers(2**16)), min(dense_dims, dense.ndim))
    if 0 in where.strides:
        stored = tuple(slice(None) if stride else slice(1) for stride in where.strides)
        dense = dense[stored].expand(dense.shape)
    return InputTensor(dense.contiguous(), where, requires_grad and dense.is_floating_point(), is_fp4=is_fp4)


def contiguous_input(dense: torch.Tensor, requires_grad: bool = False) -> InputTensor:
    where, is_fp4 = Geometry(dense_strides(dense.shape)), dense.dtype == PACKED_FP4
    return InputTensor(as_bytes(dense).contiguous(), where, requires_grad, is_fp4=is_fp4)


def convert_leaves(
    tree: Any,
    name: str,
    tensor: Callable[[torch.Tensor], InputTensor],
    module: Callable[[nn.Module], ModuleArg],
) -> Any:
    """Replace each tensor in `tree` by `tensor(it)`, and each module by `module(it)`."""

    def convert(_: str, leaf: Any) -> Any:
        if isinstance(leaf, nn.Module):
            return module(leaf)
        return tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf

    if not any(isinstance(leaf, torch.Tensor | nn.Module) for leaf in leaves(tree, name).values()):
        return tree
    return map_leaves(convert, tree, name)


def _holds_tensors(tree: Any) -> bool:
    found = leaves(tree, "", into_modules=False).values()
    return any(isinstance(leaf, InputTensor | ModuleArg) for leaf in found)
