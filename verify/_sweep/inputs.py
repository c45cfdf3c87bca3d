"""The inputs of one call, as dense values on the CPU plus the layout that the kernel will see."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from kverify._describe.arguments import Argument
from kverify._describe.calls import call_by_name
from kverify._describe.description import Description
from kverify._describe.specs import CuSeqlens, Example, Index, Lengths, Tensor
from kverify._dtypes import SWEPT
from kverify._names import UPSTREAM
from kverify._sweep import values
from kverify._sweep.case import Case
from kverify._sweep.layouts import CONTIGUOUS, Geometry, geometry
from kverify._trees import leaves, map_leaves
from kverify.errors import DescriptionError

MAX_ELEMENTS = 2**31


@dataclass(frozen=True)
class Placed:
    values: torch.Tensor
    geometry: Geometry
    requires_grad: bool = False


@dataclass(frozen=True)
class Inputs:
    """`arguments` holds a `Placed` wherever the call has a tensor."""

    case: Case
    arguments: Mapping[str, Any]
    differentiable: tuple[str, ...]  # the arguments that a manual backward returns gradients for
    upstream_scale: float = 1.0
    tensors: dict[str, Placed] = field(init=False)

    def __post_init__(self) -> None:
        found = {
            leaf: item for name, tree in self.arguments.items() for leaf, item in leaves(tree, name).items()
        }
        object.__setattr__(
            self, "tensors", {name: item for name, item in found.items() if isinstance(item, Placed)}
        )

    @property
    def is_large(self) -> bool:
        return sum(placed.values.numel() for placed in self.tensors.values()) > 2**20

    def bind(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """The arguments, with `tensors` in the places of the `Placed`."""
        return {
            name: map_leaves(tensors.get, tree, name) if _holds_tensors(tree) else tree
            for name, tree in self.arguments.items()
        }

    def scope(self, defaults: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """What the user's small functions may ask for by name."""
        return {"dtype": self.case.dtype, **defaults, **self.case.sizes, **self.bind(tensors)}

    def upstream(self, output: str, shape: tuple[int, ...], dtype: torch.dtype) -> Placed:
        """The upstream gradient of one output."""
        case = self.case
        pattern = case.values.get(UPSTREAM, values.NORMAL)
        rng = _generator(case.seed, f"grad.{output}")
        filled = values.fill_floats(Tensor(scale=self.upstream_scale), shape, dtype, pattern, rng)
        return _place(filled, case.layouts.get(UPSTREAM, CONTIGUOUS), rng)


def _holds_tensors(tree: Any) -> bool:
    return any(isinstance(leaf, Placed) for leaf in leaves(tree, "").values())


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _place(dense: torch.Tensor, layout: str, rng: np.random.Generator, requires_grad: bool = False) -> Placed:
    where = geometry(layout, dense.shape, int(rng.integers(2**16)))
    if 0 in where.strides:
        stored = tuple(slice(None) if stride else slice(1) for stride in where.strides)
        dense = dense[stored].expand(dense.shape)
    return Placed(dense.contiguous(), where, requires_grad and dense.is_floating_point())


def argument_shapes(description: Description, case: Case) -> dict[str, tuple[int, ...]]:
    """Raises `NoSuchShape` where the sizes do not fit together."""
    return {
        name: argument.shape.evaluate(case.sizes, case.leading)
        for name, argument in description.arguments.items()
        if argument.shape is not None
    }


def build_inputs(description: Description, case: Case) -> Inputs:
    example = description.settings.examples[case.example] if case.example else Example({})
    shapes = argument_shapes(description, case)
    for name, shape in shapes.items():
        if math.prod(shape) > MAX_ELEMENTS:
            raise DescriptionError(
                f"{name} would have the shape {shape}. The limit is 2^31 elements: narrow `dims`."
            )
    differentiable = description.differentiable
    made: dict[str, Any] = {}
    for name in description.build_order:
        argument, option = description.arguments[name], case.options.get(name, 0)
        rng = _generator(case.seed, name)
        if name in example.options:
            value = example.options[name]
        elif not argument.is_tensor:
            value = argument.option(option)
        elif option:
            value = None
        elif argument.build is not None:
            value = _build(name, argument, shapes.get(name), Inputs(case, made, ()), description, rng)
        else:
            value = _fill(name, description, shapes[name], case, rng, example.scales.get(name, 1.0))
        wanted = name in differentiable and name not in case.frozen and not case.no_grad
        made[name] = place_tensors(
            value,
            name,
            lambda dense: _place(dense, case.layouts.get(name, CONTIGUOUS), rng, wanted),  # noqa: B023
        )
    arguments = {name: made[name] for name in description.arguments}
    is_number = {name for name in differentiable if made[name] is not None and not _has_floats(made[name])}
    kept = tuple(name for name in differentiable if name not in is_number)
    return Inputs(case, arguments, kept, example.scales.get(UPSTREAM, 1.0))


def _has_floats(tree: Any) -> bool:
    return any(
        isinstance(leaf, Placed) and leaf.values.is_floating_point() for leaf in leaves(tree, "").values()
    )


def place_tensors(tree: Any, name: str, place: Callable[[torch.Tensor], Placed]) -> Any:
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves(tree, name).values()):
        return tree
    return map_leaves(lambda _, leaf: place(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree, name)


def _fill(
    name: str,
    description: Description,
    shape: tuple[int, ...],
    case: Case,
    rng: np.random.Generator,
    scale: float,
) -> torch.Tensor:
    argument = description.arguments[name]
    spec = argument.spec
    bound = argument.bound.evaluate(case.sizes)[0] if argument.bound else 0
    if isinstance(spec, Index):
        return values.fill_indices(spec, shape, bound, rng, values.NEG_INF in case.values.values())
    if isinstance(spec, Lengths):
        return values.fill_lengths(spec, shape, bound, rng)
    if isinstance(spec, CuSeqlens):
        return values.fill_boundaries(spec, shape[0] - 1, bound, rng)
    assert isinstance(spec, Tensor), "options are not filled"
    dtype = spec.dtype or case.dtype
    if not dtype.is_floating_point:
        return values.fill_integers(spec, shape, dtype, rng)
    mirrored = list(description.arguments).index(name) % 2 == 1
    pattern = case.values.get(name, values.NORMAL)
    return values.fill_floats(replace(spec, scale=spec.scale * scale), shape, dtype, pattern, rng, mirrored)


def _build(
    name: str,
    argument: Argument,
    shape: tuple[int, ...] | None,
    earlier: Inputs,
    description: Description,
    rng: np.random.Generator,
) -> Any:
    """Call the user's function, with torch's generator seeded and float arguments in float64."""
    assert isinstance(argument.spec, Tensor), "only a Tensor spec has a build function"
    own_dtype, case = argument.spec.dtype, earlier.case
    tensors = {
        leaf: placed.values.to(torch.float64 if placed.values.is_floating_point() else None, copy=True)
        for leaf, placed in earlier.tensors.items()
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(int(rng.integers(2**62)))
        try:
            built = call_by_name(argument.build, earlier.scope(description.pair.defaults, tensors))
        except Exception as error:
            raise DescriptionError(f"the function that builds {name} raised {error!r}.") from error
    if shape is not None and tuple(getattr(built, "shape", ())) != shape:
        found = tuple(built.shape) if isinstance(built, torch.Tensor) else type(built).__name__
        raise DescriptionError(f"the function that builds {name} returned {found}, but its shape is {shape}.")

    def cast(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        swept = leaf.dtype in (*SWEPT, torch.float64)
        return leaf.detach().to("cpu", own_dtype or (case.dtype if swept else leaf.dtype))

    return map_leaves(cast, built, name)
