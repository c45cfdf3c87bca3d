"""What each result of a case usually holds: its rms when some or all of the inputs have ordinary values."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch

from kverify._describe.specs import Chosen
from kverify._inputs.layouts import EXPANDED
from kverify._oracle.expected import Expected
from kverify._torch.budget import Meter
from kverify.errors import KverifyError

_ENOUGH = 32  # elements: fewer may all be near zero by chance
_MOST_TWINS = 8
_MOST_PATTERNS = 8  # that are tried one by one


@dataclass(frozen=True)
class _Sizes:
    """How large one call's tensors are."""

    squares: dict[str, tuple[float, int]]  # each result's sum of squares, and its number of elements
    inputs: dict[str, float]  # the rms of each input and upstream gradient

    def rms(self, name: str) -> float:
        squares, count = self.squares.get(name, (0.0, 0))
        return math.sqrt(squares / max(count, 1))


class UsualSizes:
    """Runs the reference on a case's twins, which have fewer value patterns. A single call has none."""

    def __init__(self, expected: Expected) -> None:
        self.expected = expected
        self._twins: dict[tuple[int, frozenset[str]], _Sizes] = {}

    def ordinary(self, name: str) -> float:
        """With no pattern, over as many twins as it takes.

        Where the sizes alone make a result zero, as one step does a gate's gradient, a kernel may get it from
        terms that cancel. Those are about as large as the other results.
        """
        own = _sizes(self.expected).squares[name]
        case = self.expected.inputs.case
        squares, count = (0.0, 0) if case.values or EXPANDED in case.layouts.values() else own
        for index in range(_MOST_TWINS):
            if count >= _ENOUGH:
                break
            more = self._twin(index, ()).squares.get(name, (0.0, 0))
            squares, count = squares + more[0], count + more[1]
        squares, count = (squares, count) if count else own
        if squares == 0:
            return max(map(self._twin(0, ()).rms, self._twin(0, ()).squares), default=0.0)
        return math.sqrt(squares / count)

    def at_scale(self, name: str) -> float:
        """The largest with all of the case's patterns, with all but one, or with only one.

        Where one input makes a result vanish, as a closed gate does its gradient, the others still set the
        size of the terms that cancel. It grows by their squares at most: an exponential would excuse all.
        """
        patterns, usual = list(self.expected.inputs.case.values), self.ordinary(name)
        sizes, plain, largest = [_sizes(self.expected)], self._twin(0, ()).inputs, usual
        for one in patterns[:_MOST_PATTERNS] if len(patterns) > 1 else ():
            sizes += [self._twin(0, {one}), self._twin(0, set(patterns) - {one})]
        twin = self._twin(0, ())
        is_zero = name in twin.squares and twin.rms(name) == 0  # by the sizes alone, as in `ordinary`
        for each in sizes:
            growth = math.prod(max(x / plain[key], 1) for key, x in each.inputs.items() if plain.get(key))
            size = max(map(each.rms, each.squares), default=0.0) if is_zero else each.rms(name)
            largest = max(largest, min(size, usual * growth * growth))
        return largest

    def _twin(self, index: int, kept: Collection[str]) -> _Sizes:
        key = index, frozenset(kept)
        if key not in self._twins:
            self._twins[key] = self._evaluate(*key)
        return self._twins[key]

    def _evaluate(self, index: int, kept: Collection[str]) -> _Sizes:
        case = self.expected
        if case.inputs.ordinary is None:
            return _Sizes({}, {})
        try:
            twin = case.inputs.ordinary(index, kept)
            chosen = {
                key: case.inputs.arguments[key] for key, x in twin.arguments.items() if type(x) is Chosen
            }
            return _sizes(Expected(case.pair, twin.with_arguments(chosen), case.device, Meter()))
        except KverifyError:
            return _Sizes({}, {})


def _sizes(expected: Expected) -> _Sizes:
    """The sizes over the specified and finite elements."""
    squares, inputs = {}, {}
    for name, exact in (expected.outputs | expected.gradients).items():
        if exact is not None:
            kept = exact.double()[exact.double().isfinite() & expected.masks.get(name, True)]
            squares[name] = float(torch.linalg.vector_norm(kept)) ** 2, len(kept)
    upstream = {f"upstream.{name}": x for name, x in expected.upstream.items()}
    for name, tensor in (expected.inputs.tensors | upstream).items():
        if tensor.values.is_floating_point() and tensor.values.numel():
            inputs[name] = float(tensor.values.double().nan_to_num_(0, 0, 0).square_().mean().sqrt())
    return _Sizes(squares, inputs)
