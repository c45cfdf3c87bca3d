"""Turns each value of `args` into a validated `Argument`."""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from kverify._core.names import covers
from kverify._describe import specs
from kverify._describe.shapes import Shape, parse_shape, parse_size
from kverify._describe.specs import (
    NUMEL,
    BlockTable,
    Buffer,
    Chosen,
    CuSeqlens,
    Index,
    Lengths,
    Scalar,
    Step,
    Tensor,
    TensorList,
)
from kverify._torch.dtypes import PACKED_FP4
from kverify.errors import DescriptionError

SCALAR_STEPS = 96  # a swept scalar takes one of this many steps from its low end to its high end
_MAX_CHOICES = 99
_EVERY_DIM = 64  # torch has no tensors with more

Metadata = Index | Lengths | CuSeqlens | BlockTable  # the specs of integer tensors with a meaning


@dataclass(frozen=True)
class OneOf:
    """The spec of an option that takes each of these values: a list in `args`, or any single plain value."""

    values: tuple[Any, ...]


@dataclass(frozen=True)
class Argument:
    """One entry of `args`: its spec, with the shape strings parsed."""

    spec: Tensor | Metadata | Buffer | Chosen | Scalar | OneOf
    shape: Shape | None = None
    bound: Shape | None = None  # of an integer tensor's values: `below`, `at_most`, `total` or `pages`
    dense: int = 0  # how many of its last dims are contiguous in every case
    page_size: Shape | None = None
    length: Shape | None = None  # of a list, each of whose tensors `spec` and `shape` describe
    same: tuple[str, ...] = ()  # the dims that do not vary along a list
    may_be_empty: bool = False  # whether some of a list's tensors have no elements

    @property
    def is_tensor(self) -> bool:
        return not isinstance(self.spec, Scalar | OneOf | Chosen)

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.spec, Scalar)

    @property
    def is_size(self) -> bool:
        """Whether it is an option that a shape may name, as it would a dim."""
        spec = self.spec
        numbers = (spec.low, spec.high) if isinstance(spec, Scalar) else getattr(spec, "values", [None])
        return all(type(number) is int for number in numbers)

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.spec, OneOf) and len(self.spec.values) == 1

    @property
    def shapes(self) -> list[Shape]:
        """All that its spec says in terms of dims."""
        return [shape for shape in (self.length, self.shape, self.bound, self.page_size) if shape]

    @property
    def dims(self) -> list[str]:
        return [name for shape in self.shapes for name in shape.dims]

    @property
    def tied_to(self) -> str | None:
        """The argument whose values its own must fit."""
        if isinstance(self.spec, Lengths) and isinstance(self.spec.at_least, str):
            return self.spec.at_least
        return self.spec.lengths if isinstance(self.spec, BlockTable) else None

    @property
    def build(self) -> Any:
        return self.spec.build if isinstance(self.spec, Tensor) else None

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """Its spec's functions, by the verb that an error message uses for each."""
        spec = self.spec
        if isinstance(spec, Tensor):
            found = {"builds": spec.build, "scales": spec.scale, "masks": spec.where}
            return {verb: function for verb, function in found.items() if callable(function)}
        return {"chooses": spec.by} if isinstance(spec, Chosen) else {}

    @property
    def is_float(self) -> bool:
        """Whether it is a float tensor or, being built, may turn out to be one."""
        if not isinstance(self.spec, Tensor) or self.spec.dtype == PACKED_FP4:
            return False
        return (self.spec.dtype or torch.float32).is_floating_point

    @property
    def options(self) -> int:
        """How many choices it has. For an optional tensor, choice 1 is None."""
        if isinstance(self.spec, OneOf):
            return len(self.spec.values)
        if isinstance(self.spec, Scalar):
            return SCALAR_STEPS + 1
        return 1 if isinstance(self.spec, Chosen) else 1 + self.spec.optional

    def option(self, number: int) -> Any:
        """The value of an option's choice with this number."""
        spec = self.spec
        if isinstance(spec, OneOf):
            return spec.values[number]
        assert isinstance(spec, Scalar), "a tensor has no value of its own"
        share = number / SCALAR_STEPS
        if isinstance(spec, Step):  # the early steps differ most
            value = spec.low - 1 + (spec.high - spec.low + 1) ** share
        elif spec.log:
            value = spec.low * (spec.high / spec.low) ** share
        else:
            value = spec.low + (spec.high - spec.low) * share
        value = min(max(value, spec.low), spec.high)
        return round(value) if isinstance(spec.low, int) and isinstance(spec.high, int) else float(value)


def read_argument(name: str, value: Any) -> Argument:
    try:
        return _read(value)
    except DescriptionError as error:
        raise DescriptionError(f"args[{name!r}]: {error}") from None
    except OverflowError:
        raise DescriptionError(f"args[{name!r}] has a number that is too large for a float.") from None


def validate_ties(arguments: Mapping[str, Argument]) -> None:
    """Refuse a spec that is tied to an argument of another kind, or with another number of sequences."""
    for name, argument in arguments.items():
        if isinstance(argument.spec, Index) and isinstance(option := argument.spec.sentinel, str):
            named = arguments.get(option)
            if not (named and isinstance(named.spec, OneOf) and named.is_size):
                raise DescriptionError(
                    f"the sentinel of args[{name!r}] is {option!r}, which is no int option in args."
                )
        if argument.tied_to is None:
            continue
        spec, other = argument.spec, getattr(arguments.get(argument.tied_to), "spec", None)
        if isinstance(spec, BlockTable) and isinstance(other, Lengths) and other.page_size is not None:
            own, theirs = spec.shape.split()[0], other.shape
        elif isinstance(spec, Lengths) and isinstance(other, CuSeqlens):
            own, theirs = spec.shape, str(other.segments)
        else:
            kind = "kv.Lengths with a page_size" if isinstance(spec, BlockTable) else "kv.CuSeqlens"
            raise DescriptionError(f"args[{name!r}] names {argument.tied_to!r}, which is no {kind} in args.")
        if own != theirs or other.optional:
            raise DescriptionError(
                f"args[{name!r}] has {own} sequences, so {argument.tied_to} must have as many, in every case."
            )


def is_scale(value: Any) -> bool:
    return _is_number(value) and value > 0


def _read(value: Any) -> Argument:
    match value:
        case str():
            return Argument(Tensor(value), parse_shape(value))
        case Tensor():
            _validate_tensor(value)
            return _read_shaped(value)
        case TensorList():
            return _read_list(value)
        case Index(shape, below=bound) | Lengths(shape, at_most=bound) | BlockTable(shape, pages=bound):
            page = getattr(value, "page_size", None)
            page_size = None if page is None else parse_size(page)
            return Argument(_validated_integers(value), parse_shape(shape), parse_size(bound), 0, page_size)
        case CuSeqlens():
            boundaries = parse_shape(f"({parse_size(value.segments).text})+1")
            return Argument(_validated_integers(value), boundaries, parse_size(value.total))
        case Buffer():
            if not (isinstance(value.result, str) and covers("out", value.result)):
                raise DescriptionError(f"a kv.Buffer holds a result such as 'out.0', not {value.result!r}.")
            if not isinstance(value.dtype, torch.dtype | None):
                raise DescriptionError("in kv.Buffer, dtype must be a torch.dtype.")
            parse_shape(value.shape)
            return _read_shaped(value)
        case Chosen():
            if not callable(value.by):
                raise DescriptionError(f"kv.Chosen takes a function, not {value.by!r:.60}.")
            return Argument(value, None if value.shape is None else parse_shape(value.shape))
        case Step(low, high) if not (type(low) is type(high) is int and low <= high):
            raise DescriptionError(f"kv.Step takes two ints with low <= high, not {low!r} and {high!r}.")
        case Scalar(low, high):
            if not (_is_number(low) and _is_number(high) and low <= high and (low > 0 or not value.log)):
                raise DescriptionError(f"{value} needs finite numbers with low <= high, above 0 if log=True.")
            return Argument(value)
        case list():
            if not 0 < len(value) <= _MAX_CHOICES:
                raise DescriptionError(f"a list holds 1 to {_MAX_CHOICES} choices, not {len(value)}.")
            return Argument(OneOf(tuple(value)))
        case specs.Dim() | specs.Output() | specs.Example() | specs.KnownFault():
            name = type(value).__name__
            raise DescriptionError(f"kv.{name} describes no argument. It belongs in a setting.")
        case type() if value.__module__ == specs.__name__:
            raise DescriptionError(f"kv.{value.__name__} must be called, with its own arguments.")
        case torch.Tensor():
            raise DescriptionError(
                "give a shape string, not a tensor. like= takes examples. kv.compare judges your own tensors."
            )
        case torch.nn.Module():
            return Argument(Tensor(build=lambda: value))
    return Argument(Tensor(build=value) if callable(value) else OneOf((value,)))


def _read_list(spec: TensorList) -> Argument:
    shared = {name: value for name, value in vars(spec).items() if name not in ("length", "same", "empty")}
    shared["shape"] = NUMEL if spec.shape is None else spec.shape
    each = Tensor(**shared)
    try:
        length = parse_size(spec.length)
    except DescriptionError as error:
        raise DescriptionError(f"a kv.TensorList takes its length first, and then a shape: {error}") from None
    if spec.shape is None and spec.dense is not None:
        raise DescriptionError("dense names dims of the shape, so give a shape too.")
    _validate_tensor(each, "kv.TensorList")
    argument, same = _read_shaped(each), tuple(parse_shape(spec.same).dims)
    if strange := [dim for dim in same if dim not in argument.dims]:
        raise DescriptionError(f"same names {strange[0]}, which is no dim of the shape {each.shape!r}.")
    return replace(argument, length=length, same=same, may_be_empty=bool(spec.empty))


def _read_shaped(spec: Tensor | Buffer) -> Argument:
    shape = None if spec.shape is None else parse_shape(spec.shape)
    if spec.dense is None:
        return Argument(spec, shape)
    if shape is None:
        raise DescriptionError("dense names dims of the shape, so give a shape too.")
    dense = parse_shape(spec.dense)
    own, named = ([ast.unparse(size) for size in each.sizes] for each in (shape, dense))
    is_whole = shape.leading and own == named
    if not (is_whole or (not dense.leading and named and own[-len(named) :] == named)):
        raise DescriptionError(
            f"dense is {spec.dense!r}, which is not the end of the shape {spec.shape!r}. Name its last dims. "
            "For another order in memory, use `layouts`."
        )
    return Argument(spec, shape, dense=_EVERY_DIM if dense.leading else len(named))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _validated_integers(spec: Metadata) -> Metadata:
    if not isinstance(spec.dtype, torch.dtype) or spec.dtype.is_floating_point or spec.dtype.is_complex:
        raise DescriptionError(f"kv.{type(spec).__name__} needs an integer dtype, not {spec.dtype!r}.")
    allowed = int | str | None if isinstance(spec, Index) else int | None
    if isinstance(spec, Index | BlockTable) and not isinstance(spec.sentinel, allowed):
        raise DescriptionError(
            f"the sentinel of a kv.{type(spec).__name__} must be an int, not {spec.sentinel!r}."
        )
    least = spec.at_least if isinstance(spec, Lengths) else 0
    if not (isinstance(least, str) or (isinstance(least, int) and least >= 0)):
        raise DescriptionError(
            f"at_least of a kv.Lengths must be an int from 0, or the name of a kv.CuSeqlens, not {least!r}."
        )
    if isinstance(spec, BlockTable) and ((shape := parse_shape(spec.shape)).leading or len(shape.sizes) != 2):
        raise DescriptionError(f"a kv.BlockTable has two dims, sequences and pages, not {spec.shape!r}.")
    return spec


def _validate_tensor(spec: Tensor, kind: str = "kv.Tensor") -> None:
    bounds = [bound for bound in (spec.low, spec.high) if bound is not None]
    shapes_values = bool(bounds) or spec.sign is not None or spec.scale != 1
    problems = {
        "it needs a shape or a build function": spec.shape is None and spec.build is None,
        "build must be a function": spec.build is not None and not callable(spec.build),
        "build makes the values, so drop scale, sign, low and high": spec.build is not None and shapes_values,
        "dtype must be a torch.dtype": not isinstance(spec.dtype, torch.dtype | None),
        "dtype must be real": isinstance(spec.dtype, torch.dtype) and spec.dtype.is_complex,
        "scale must be a positive number, or a function": not (callable(spec.scale) or is_scale(spec.scale)),
        "where must be a function": spec.where is not None and not callable(spec.where),
        "sign must be 1 or -1": spec.sign not in (None, 1, -1),
        "give either sign, or low and high": spec.sign is not None and bool(bounds),
        "low and high must be finite, with low <= high": not all(map(_is_number, bounds))
        or bounds != sorted(bounds),
    }
    for problem, found in problems.items():
        if found:
            raise DescriptionError(f"in {kind}, {problem}.")
