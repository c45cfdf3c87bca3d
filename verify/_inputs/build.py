"""Builds the inputs of a case from the description."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from kverify._core.names import UPSTREAM, in_step
from kverify._describe.arguments import Metadata, is_scale
from kverify._describe.calls import call_by_name
from kverify._describe.constructors import Construction
from kverify._describe.description import Description
from kverify._describe.settings import allowed_by
from kverify._describe.shapes import NoSuchShape, Shape, axes_of
from kverify._describe.signatures import BY_NAME, parameters
from kverify._describe.specs import Buffer, Chosen, CuSeqlens, Example, Index, Lengths, Step, Tensor
from kverify._inputs import metadata, modules, tensors, values
from kverify._inputs.case import Case
from kverify._inputs.layouts import CONTIGUOUS
from kverify._inputs.lists import list_shapes
from kverify._inputs.second_order import with_directions
from kverify._inputs.tensors import LARGE, Inputs, InputTensor, OutBuffer, rng_for, to_float64
from kverify._inputs.values import NORMAL
from kverify._torch.budget import Budget, Meter, MeterMode, OverMemoryLimit, memory_error, total_memory
from kverify._torch.devices import one_thread
from kverify._torch.dtypes import PACKED_FP4, SWEPT_DTYPES
from kverify._torch.global_state import uncompiled
from kverify._torch.modules import MODULES, ModuleArg
from kverify._torch.poison import poisoned_allocations
from kverify._torch.trees import leaves, map_leaves
from kverify._triton import building_context
from kverify.errors import DescriptionError

_CPU = torch.device("cpu")
_ADVICE = "Restrict `dims`, or make the example smaller."
_BYTES_TO_FILL = 32  # for each element of the row that is being filled: a few float64 copies
_SEED_OFFSET = 5003  # between the seeds of a case and of its other calls
_COPIES = 3  # the values, those that the kernel gets, and those to compare them with afterwards


def build_inputs(description: Description, case: Case, budget: Budget | None = None) -> Inputs:
    """Build a case's inputs. Raises `OverBudget` if a module or a built argument exceeds `budget`."""
    return _build(description, case, budget, case.seed)


def _build(description: Description, case: Case, budget: Budget | None, shapes_seed: int) -> Inputs:
    builder = _Builder(description, case, budget, shapes_seed)
    made = builder.made
    with one_thread(unless=sum(builder.elements.values()) > LARGE):
        for name in description.build_order:
            made[name] = builder.argument(name)
        arguments = {name: made[name] for name in description.arguments}
        if description.pair.construction is not None:
            arguments |= builder.module_pair(description.pair.construction)
        if case.has_steps:
            arguments |= builder.steps()
    floats = tuple(n for n in description.differentiable if made[n] is None or _has_floats(made[n]))
    shapes = {name: argument.shape for name, argument in description.arguments.items() if argument.shape}
    sliceable = [name for name in shapes if isinstance(made[name], InputTensor | Chosen)]
    ranks = {name: len(builder.shapes[name]) for name in sliceable}
    axes = {dim: axes_of(dim, shapes, ranks) for dim in description.settings.independent}
    inputs = Inputs(
        case,
        arguments,
        floats,
        builder.example.scales.get(UPSTREAM, 1.0),
        axes,
        ordinary=partial(_ordinary_twin, description, replace(case, after=None)),
        earlier=build_inputs(description, case.after) if case.after else None,
        lists={name: len(each) for name, each in builder.lists.items()},
    )
    inputs = with_directions(description.pair, inputs)
    if case.earlier_calls or case.interleaved:
        alone = replace(case, after=None, earlier_calls=0, interleaved=False, seed=case.seed + _SEED_OFFSET)
        return replace(inputs, others=_other_floats(inputs, _build(description, alone, budget, case.seed)))
    return inputs


def argument_shapes(description: Description, case: Case) -> dict[str, tuple[int, ...]]:
    """The shape of each argument that declares one, or of a list's largest tensor. Raises `NoSuchShape`."""
    sizes = _sizes(description, case)
    if not meets_condition(description, case):
        raise NoSuchShape("the sizes do not meet the check's condition")
    return {
        name: argument.shape.evaluate(sizes, case.leading)
        for name, argument in description.arguments.items()
        if argument.shape is not None
    }


def meets_condition(description: Description, case: Case) -> bool:
    return description.settings.condition is None or _admits(description, _sizes(description, case))


def _admits(description: Description, sizes: Mapping[str, int]) -> bool:
    if (condition := description.settings.condition) is None:
        return True
    try:
        return bool(call_by_name(condition, sizes))
    except Exception as error:
        if 0 in sizes.values():  # as in `M % N`
            return False
        raise DescriptionError(f"the condition raised {error!r} at {sizes}.") from error


def argument_elements(description: Description, case: Case) -> dict[str, int]:
    """The element count of each argument that declares a shape. Raises `NoSuchShape`."""
    return _elements(argument_shapes(description, case), _lists(description, case, case.seed))


def _elements(
    shapes: Mapping[str, Sequence[int]], lists: Mapping[str, Sequence[Sequence[int]]]
) -> dict[str, int]:
    return {name: sum(map(math.prod, lists.get(name, [shape]))) for name, shape in shapes.items()}


def _lists(description: Description, case: Case, seed: int) -> dict[str, list[tuple[int, ...]]]:
    """The shapes in each `kv.TensorList`."""
    return {
        name: list_shapes(
            description, name, _sizes(description, case), case.leading, seed, partial(_admits, description)
        )
        for name, argument in description.arguments.items()
        if argument.length is not None
    }


def _sizes(description: Description, case: Case) -> dict[str, int]:
    """The sizes that a shape may name: the case's dims, and its int options."""
    given = description.settings.examples[case.example].options if case.example else {}
    options = {
        name: given.get(name, argument.option(case.options.get(name, 0)))
        for name, argument in description.arguments.items()
        if argument.is_size
    }
    return {**options, **case.sizes}


def _ordinary_twin(description: Description, case: Case, index: int, patterned: Collection[str]) -> Inputs:
    """The case at another seed, with value patterns only for `patterned`, and where its check asks."""
    settings = description.settings
    kept = {
        name: pattern
        for name, pattern in case.values.items()
        if name in patterned or NORMAL not in allowed_by(settings.restriction("values", name), [NORMAL])
    }
    twin = replace(
        case, values=kept, layouts={}, earlier_calls=0, interleaved=False, seed=case.seed + 1 + index
    )
    return build_inputs(description, twin)


def _other_floats(inputs: Inputs, other: Inputs) -> dict[str, InputTensor]:
    """The float tensors of `inputs`, with the values of `other`.

    Indices, lengths and a module's weights stay: libraries rightly cache what they derive from those.
    """
    found = {}
    for name, own in inputs.tensors.items():
        values = other.tensors.get(name, own).values
        if values.is_floating_point() and values.shape == own.values.shape and name not in inputs.weights:
            found[name] = replace(own, values=values)
    return found


def _module_inputs(state: Mapping[str, torch.Tensor], trained: Collection[str]) -> dict[str, InputTensor]:
    return {name: tensors.contiguous_input(x, name in trained) for name, x in state.items()}


def _has_floats(tree: Any) -> bool:
    return any(isinstance(x, InputTensor) and x.values.is_floating_point() for x in leaves(tree, "").values())


def _holds_module(tree: Any) -> bool:
    return any(isinstance(x, ModuleArg) for x in leaves(tree, "", into_modules=False).values())


def _require_memory(
    shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int], dtype: torch.dtype
) -> None:
    widest = max((shape[-1] for shape in shapes.values() if shape), default=0)
    needed = _COPIES * sum(sizes.values()) * dtype.itemsize + widest * _BYTES_TO_FILL
    if needed > 2**28 and needed > total_memory(_CPU):
        name = max(sizes, key=sizes.__getitem__)
        raise memory_error(f"{name} has the shape {shapes[name]}, so its inputs take", needed, _CPU, _ADVICE)


class _Builder:
    """Builds one case's arguments, one at a time. `made` holds those that later ones may ask for."""

    def __init__(self, description: Description, case: Case, budget: Budget | None, shapes_seed: int) -> None:
        self.description, self.case, self.budget = description, case, budget
        self.example = description.settings.examples[case.example] if case.example else Example({})
        self.shapes = argument_shapes(description, case)
        self.lists = _lists(description, case, shapes_seed)
        self.elements = _elements(self.shapes, self.lists)
        self.made: dict[str, Any] = {}
        if not case.dry:
            _require_memory(
                self.shapes, {name: n * max(case.steps, 1) for name, n in self.elements.items()}, case.dtype
            )

    def steps(self) -> dict[str, Any]:
        """The arguments that are new in each later step: all tensors but the state, and the counters."""
        first, arguments, found = dict(self.made), self.description.arguments, {}
        fresh = [
            name
            for name in self.description.build_order
            if arguments[name].is_tensor
            and not (self.description.may_write(name) or _holds_module(first[name]))
        ]
        counters = [name for name, argument in arguments.items() if isinstance(argument.spec, Step)]
        for step in range(2, self.case.steps + 1):
            for name in counters:
                self.made[name] = found[in_step(name, step)] = first[name] + step - 1
            for name in fresh:
                self.made[name] = found[in_step(name, step)] = self.argument(name, step)
        self.made.update(first)
        return found

    def argument(self, name: str, step: int = 1) -> Any:
        case, argument = self.case, self.description.arguments[name]
        choice, layout = case.options.get(name, 0), case.layouts.get(name, CONTIGUOUS)
        rng = rng_for(case.seed, name if step == 1 else in_step(name, step))
        place = partial(tensors.place, layout=layout, rng=rng, dense_dims=argument.dense)
        if name in self.example.options:
            value = self.example.options[name]
        elif isinstance(argument.spec, Chosen):
            return argument.spec
        elif not argument.is_tensor:
            value = argument.option(choice)
        elif choice:  # of an optional tensor
            return None
        elif isinstance(argument.spec, Buffer):
            with poisoned_allocations():
                empty = torch.empty(self.shapes[name], dtype=argument.spec.dtype or case.dtype)
            result = argument.spec.result
            return OutBuffer(place(empty), in_step(result, step) if case.has_steps else result)
        elif argument.build is not None:
            value = self._built(name, rng)
        elif name in self.lists:
            return self._list(name, layout, rng)
        else:
            value = self._filled(name, self.shapes[name], rng)
        needs_grad = self._needs_grad(name)

        def module_arg(module: nn.Module) -> ModuleArg:
            with self._seeded(rng, f"the module {name} takes"):
                state = modules.fresh_values(module, case.dtype, module.state_dict())
            is_choice = not argument.is_tensor and self.description.settings.checks_gradient(name)
            trained = modules.trainable(module) if needs_grad or (is_choice and case.asks_gradients) else ()
            return ModuleArg(module, _module_inputs(state, trained))

        tree = tensors.convert_leaves(value, name, partial(place, requires_grad=needs_grad), module_arg)
        has_padding = isinstance(argument.spec, Tensor) and argument.spec.where is not None
        return self._padded(name, tree) if has_padding and isinstance(tree, InputTensor) else tree

    def _needs_grad(self, name: str) -> bool:
        case = self.case
        return name in self.description.differentiable and name not in case.frozen and case.asks_gradients

    def _list(self, name: str, layout: str, rng: np.random.Generator) -> list[InputTensor]:
        """The largest tensor has the layout, and about half of the others, if they may do without it."""
        shapes, dense = self.lists[name], self.description.arguments[name].dense
        may_mix = CONTIGUOUS in allowed_by(
            self.description.settings.restriction("layouts", name), [CONTIGUOUS]
        )
        largest, needs_grad, found = max(map(math.prod, shapes), default=0), self._needs_grad(name), []
        for shape in shapes:
            is_plain = rng.random() < 0.5 and may_mix and math.prod(shape) < largest
            filled = self._filled(name, shape, rng)
            found.append(tensors.place(filled, CONTIGUOUS if is_plain else layout, rng, needs_grad, dense))
        return found

    def module_pair(self, construction: Construction) -> dict[str, Any]:
        """Both modules, and the tensors that they share."""
        case, settings = self.case, self.description.settings
        with self._seeded(rng_for(case.seed, MODULES), "its modules take"):
            pair = modules.construct(construction, self._scope(construction.options), settings.weights)
            state = modules.shared_values(pair, None if construction.sets_dtypes else case.dtype)
        modules.validate_weight_names(pair, settings, self.made)
        trained = set(filter(settings.checks_gradient, modules.trainable(pair.reference)))
        if isinstance(pair.kernel, nn.Module):
            keys = pair.names("kernel")
            if frozen := trained - {keys[name] for name in modules.trainable(pair.kernel)}:
                raise DescriptionError(
                    f"{min(frozen)} requires a gradient in the reference's module, and not in the kernel's. "
                    "Make them agree, or leave it out of `grad`."
                )
        weights = _module_inputs(state, trained if case.asks_gradients else ())
        return {MODULES: pair, **modules.require_distinct_names(weights, self.made)}

    def _filled(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> torch.Tensor:
        case, argument = self.case, self.description.arguments[name]
        spec = argument.spec
        if case.dry:
            return self._at_its_end(name, shape)
        if isinstance(spec, Metadata):
            return self._metadata(name, spec, rng)
        assert isinstance(spec, Tensor), "options are not filled"
        dtype = spec.dtype or case.dtype
        if dtype == PACKED_FP4:
            pattern = case.values.get(name, values.NORMAL)
            return values.fill_integers(Tensor(), shape, torch.uint8, pattern, rng).view(dtype)
        if not dtype.is_floating_point:
            return values.fill_integers(spec, shape, dtype, case.values.get(name, values.NORMAL), rng)
        mirrored = list(self.description.arguments).index(name) % 2 == 1
        scale: Any = self._call(name, "scales") if callable(spec.scale) else spec.scale
        if not is_scale(scale):
            raise DescriptionError(
                f"the function that scales {name} returned {scale!r:.60}, no positive number."
            )
        pattern, scale = case.values.get(name, values.NORMAL), scale * self.example.scales.get(name, 1.0)
        return values.fill_floats(spec, shape, dtype, pattern, rng, mirrored, scale)

    def _at_its_end(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """For a dry run: indices and lengths at the top of their range. Floats get no values there."""
        argument = self.description.arguments[name]
        spec, bound = argument.spec, self._size(argument.bound)
        if isinstance(spec, CuSeqlens):
            return (torch.arange(shape[0]) * bound // max(shape[0] - 1, 1)).to(spec.dtype)
        assert isinstance(spec, Tensor | Metadata), "options are not filled"
        if (dtype := spec.dtype or self.case.dtype).is_floating_point or dtype == torch.bool:
            return torch.ones(shape, dtype=dtype)
        if isinstance(spec, Tensor):
            return torch.full(
                shape, int(1 if spec.high is None else min(spec.high, torch.iinfo(dtype).max)), dtype=dtype
            )
        if (largest := bound - (not isinstance(spec, Lengths))) > torch.iinfo(dtype).max:
            raise NoSuchShape(f"{name} cannot hold {largest}")
        return torch.full(shape, largest, dtype=dtype)

    def _metadata(self, name: str, spec: Metadata, rng: np.random.Generator) -> torch.Tensor:
        arguments, shape = self.description.arguments, self.shapes[name]
        argument, bound = arguments[name], self._size(arguments[name].bound)
        if isinstance(spec, Index):
            if isinstance(spec.sentinel, str):
                spec = replace(spec, sentinel=_sizes(self.description, self.case)[spec.sentinel])
            return metadata.fill_indices(spec, shape, bound, rng, values.NEG_INF in self.case.values.values())
        if isinstance(spec, CuSeqlens):
            return metadata.fill_boundaries(spec, shape[0] - 1, bound, rng)
        tied = argument.tied_to
        given = None if tied is None else self.made[tied].values.long().numpy()
        if isinstance(spec, Lengths):
            least = None if given is None else np.diff(given)
            return metadata.fill_lengths(spec, shape, bound, rng, self._size(argument.page_size), least)
        needed = None if given is None else -(-given // max(self._size(arguments[str(tied)].page_size), 1))
        return metadata.fill_block_table(spec, shape, bound, rng, needed)

    def _size(self, size: Shape | None) -> int:
        return size.evaluate(_sizes(self.description, self.case))[0] if size else 0

    def _padded(self, name: str, tensor: InputTensor) -> InputTensor:
        """Mark the padding as NaN, in every second case. The others keep numbers, as a max skips a NaN."""
        if (
            self.case.dry
            or self.case.seed % 2
            or 0 in tensor.geometry.strides
            or not tensor.values.is_floating_point()
        ):
            return tensor
        mask, shape = self._call(name, "masks"), tuple(tensor.values.shape)
        try:
            return replace(tensor, padding=~mask.bool().expand(shape))
        except (AttributeError, RuntimeError) as error:
            raise DescriptionError(f"the `where` of {name} gives no mask for the shape {shape}.") from error

    def _call(self, name: str, verb: str) -> Any:
        function = self.description.arguments[name].functions[verb]
        scope = self._scope(parameters(function, *BY_NAME))
        try:
            return call_by_name(function, scope)
        except Exception as error:
            raise DescriptionError(f"the function that {verb} {name} raised {error!r}.") from error

    def _scope(self, names: Collection[str]) -> dict[str, Any]:
        """The dims, and these of the arguments made so far, with their floats in float64."""
        earlier = Inputs(self.case, {name: x for name, x in self.made.items() if name in names}, ())
        wide = {leaf: to_float64(x.values, _CPU) for leaf, x in earlier.tensors.items()}
        return earlier.scope(self.description.pair.defaults, wide)

    @contextmanager
    def _seeded(self, rng: np.random.Generator, what: str) -> Iterator[None]:
        """Run the user's code with torch's generator seeded from `rng`, within the budget and the memory."""
        meter = Meter(self.budget, None if self.case.dry else total_memory(_CPU))
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.no_grad(),
                uncompiled(),
                building_context(),
                MeterMode(meter),
            ):
                torch.default_generator.manual_seed(int(rng.integers(2**62)))
                yield
        except OverMemoryLimit as over:
            raise memory_error(what, over.args[0], _CPU, _ADVICE) from None

    def _built(self, name: str, rng: np.random.Generator) -> Any:
        """What the argument's build function returns, cast to the argument's dtype."""
        argument, shape, case = self.description.arguments[name], self.shapes.get(name), self.case
        assert isinstance(argument.spec, Tensor), "only a Tensor spec has a build function"
        own_dtype = argument.spec.dtype
        with self._seeded(rng, f"building {name} takes"):
            built = self._call(name, "builds")
        if shape is not None and tuple(getattr(built, "shape", ())) != shape:
            found = tuple(built.shape) if isinstance(built, torch.Tensor) else type(built).__name__
            raise DescriptionError(
                f"the function that builds {name} returned {found}, but its shape is {shape}."
            )

        def cast(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            swept = leaf.dtype in (*SWEPT_DTYPES, torch.float64)
            return leaf.detach().to("cpu", own_dtype or (case.dtype if swept else leaf.dtype))

        return map_leaves(cast, built, name)
