"""Cuts a large case along its independent dims, so that the oracle's memory does not grow with them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kverify._core.names import GRAPHED, LEADING, SECOND, argument_of
from kverify._describe.pair import Pair
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._inputs.upstream_gradients import specified_masks, upstream_gradient
from kverify._oracle.expected import PASS_BYTES, Expectation, Expected, Results
from kverify._oracle.policy import PrecisionPolicy
from kverify._torch.budget import Meter
from kverify.errors import DescriptionError

Window = Mapping[str, slice]  # by dim
_DERIVATIVES = ("grad", GRAPHED, SECOND)


def sliceable_dims(inputs: Inputs) -> dict[str, int]:
    """The sizes of the independent dims that are longer than 1."""
    sizes = {
        dim: inputs.tensors[name].values.shape[axis]
        for dim, axes in inputs.axes.items()
        for name, axis in axes.items()
        if name in inputs.tensors
    }
    return {dim: size for dim, size in sizes.items() if size > 1}


class Slices:
    """A case as an iterable of (window, `Expected`). The reference may hold `room` bytes for one slice."""

    def __init__(self, pair: Pair, inputs: Inputs, device: torch.device, room: int) -> None:
        self.pair, self.inputs, self.device, self.room = pair, inputs, device, room
        self.sizes = sliceable_dims(inputs)
        self.axes = {
            dim: {f"{kind}.{name}": axis for name, axis in inputs.axes[dim].items() for kind in _DERIVATIVES}
            for dim in self.sizes
        }
        single = dict.fromkeys(self.sizes, slice(0, 1))
        unit = self._evaluate(single, None)
        self.returned, self.tensor_names, growth = unit.returned, unit.tensor_names, 1
        self.shapes = {name: list(output.shape) for name, output in unit.outputs.items()}
        for dim, size in self.sizes.items():
            double = self._evaluate({**single, dim: slice(0, 2)}, None)
            second = self._evaluate({**single, dim: slice(1, 2)}, {})
            growth = max(growth, double.peak_bytes - unit.peak_bytes)
            for name, output in unit.outputs.items():
                axis = _result_axis(dim, name, [output, second.outputs[name]], double.outputs[name])
                self.axes[dim][name] = self.axes[dim][f"{SECOND}.grad.{name}"] = axis
                self.shapes[name][axis] = size
        fixed = max(unit.peak_bytes - growth, 0)  # what the weights take, however small the slice
        self.steps = self._steps(max(PASS_BYTES[device.type] - fixed, fixed // 4) // growth)
        masks = specified_masks(pair, inputs, {name: self.shapes[name] for name in unit.upstream}, device)
        self.upstream = {
            name: upstream_gradient(pair, inputs, name, self.shapes[name], masks.get(name))
            for name in unit.upstream
        }

    def _steps(self, units: int) -> dict[str, int]:
        """The length of a slice in each dim that is cut: evenly, and the last dims only if need be."""
        steps = {}
        for dim, size in reversed(self.sizes.items()):
            parts = -(-size // max(units, 1))
            steps[dim] = -(-size // parts)
            units //= steps[dim]
        return {dim: steps[dim] for dim in self.sizes if steps[dim] < self.sizes[dim]}

    def __iter__(self) -> Iterator[tuple[Window, Expected]]:
        cuts = [
            [slice(start, min(start + step, self.sizes[dim])) for start in range(0, self.sizes[dim], step)]
            for dim, step in self.steps.items()
        ]
        for chosen in itertools.product(*cuts):
            window = dict(zip(self.steps, chosen, strict=True))
            upstream = {
                name: replace(tensor, values=self.cut(name, tensor.values, window))
                for name, tensor in self.upstream.items()
            }
            part = self._evaluate(window, upstream)
            part.slice_count = math.prod(map(len, cuts))
            yield window, part

    def is_shared(self, gradient: str) -> bool:
        """Whether several slices add to its elements."""
        return any(gradient not in self.axes[dim] for dim in self.steps)

    def cut(self, name: str, whole: torch.Tensor, window: Window, skipped: int = 0) -> torch.Tensor:
        """A view of a result or a gradient, which has `skipped` more axes in front."""
        for dim, part in window.items():
            if name in self.axes[dim]:
                whole = whole.narrow(self.axes[dim][name] + skipped, part.start, part.stop - part.start)
        return whole

    def cut_argument(self, name: str, whole: torch.Tensor, window: Window) -> torch.Tensor:
        return self.cut(f"grad.{name}", whole, window)

    def _evaluate(self, window: Window, upstream: Mapping[str, InputTensor] | None) -> Expected:
        case, lengths = self.inputs.case, {dim: part.stop - part.start for dim, part in window.items()}
        leading = (lengths.pop(LEADING), *case.leading[1:]) if LEADING in lengths else case.leading
        arguments = {
            name: replace(x, values=self.cut_argument(name, x.values, window))
            if isinstance(x, InputTensor)
            else x
            for name, x in self.inputs.arguments.items()
        }
        case = replace(case, sizes={**case.sizes, **lengths}, leading=leading)
        directions = {
            name: replace(x, values=self.cut_argument(name, x.values, window))
            for name, x in self.inputs.directions.items()
        }
        inputs = replace(self.inputs, case=case, arguments=arguments, directions=directions)
        return Expected(self.pair, inputs, self.device, Meter(room=self.room), upstream)


class SharedGradients(Expectation):
    """The gradients that the slices share. `add` each slice to it."""

    def __init__(self, slices: Slices) -> None:
        self.slices, self.pair, self.inputs = slices, slices.pair, slices.inputs
        self.gradients, self.work, self.has_kinks = {}, 0, False
        self.outputs = {}  # only the sum of their sizes, which tells a kink from a jump
        self._drawn: dict[tuple[PrecisionPolicy, str], torch.Tensor] = {}
        self._overflowed: set[tuple[PrecisionPolicy, str]] = set()

    def add(
        self, window: Window, part: Expected, policies: Mapping[str, PrecisionPolicy], count: int
    ) -> None:
        """Add a slice, and draw `count` noise samples of the gradients in `policies` while it is at hand."""
        self.work += part.work
        self.has_kinks |= part.has_kinks
        self._sum((self.outputs, self.gradients), window, (part.outputs, part.gradients))
        self._draw(window, part, policies, count)

    def nudged(self, values: Mapping[str, torch.Tensor]) -> Results:
        totals: Results = {}, {}
        for window, part in self.slices:
            cut = {name: self.slices.cut_argument(name, x, window) for name, x in values.items()}
            self._sum(totals, window, part.nudged(cut))
        return totals

    def _sum(self, totals: Results, window: Window, part: Results) -> None:
        sizes, gradients = totals
        for name, output in part[0].items():
            sizes[name] = output.double().nan_to_num(0, 0, 0).abs().sum() + sizes.get(name, 0)
        for name, gradient in part[1].items():
            if self.slices.is_shared(name):
                whole = gradients.setdefault(name, None)
                if gradient is not None:
                    whole = gradients[name] = self._zeros(name, gradient) if whole is None else whole
                    self.slices.cut(name, whole, window).add_(gradient)

    def _zeros(self, name: str, like: torch.Tensor, *front: int) -> torch.Tensor:
        return like.new_zeros((*front, *self.inputs.tensors[argument_of(name)].values.shape))

    def _draw(
        self, window: Window, part: Expected, policies: Mapping[str, PrecisionPolicy], count: int
    ) -> None:
        """Add a slice's deviations. With one seed, all slices round a shared weight alike, like a kernel."""
        for name, policy in policies.items():
            if part.gradients.get(name) is not None:
                deviations, overflowed = part.deviations(name, policy, count)
                if (policy, name) not in self._drawn:
                    self._drawn[policy, name] = self._zeros(name, deviations, count)
                self.slices.cut(name, self._drawn[policy, name], window, 1).add_(deviations)
                if overflowed:
                    self._overflowed.add((policy, name))

    def deviations(self, name: str, policy: PrecisionPolicy, count: int) -> tuple[torch.Tensor, bool]:
        if len(self._drawn.get((policy, name), ())) < count:
            room = PASS_BYTES[self.slices.device.type] // 32 // count  # for the others, which may ask next
            policies = {name: policy}
            for other, gradient in self.gradients.items():
                if gradient is not None and gradient.numel() <= room:
                    policies[other], room = policy, room - gradient.numel()
            for other in policies:
                self._drawn.pop((policy, other), None)
            for window, part in self.slices:
                self._draw(window, part, policies, count)
        return self._drawn[policy, name][:count], (policy, name) in self._overflowed


def _result_axis(dim: str, name: str, singles: list[torch.Tensor], double: torch.Tensor) -> int:
    """The axis of a result that follows `dim`, from what the reference gave for two indices and for each."""
    first, second = singles
    if double.ndim == first.ndim and first.shape == second.shape:
        grown = [axis for axis in range(first.ndim) if double.shape[axis] != first.shape[axis]]
        if [(first.shape[axis], double.shape[axis]) for axis in grown] == [(1, 2)]:
            joined = torch.cat(singles, grown[0]).double()
            atol = 1e-6 * float(torch.linalg.vector_norm(joined.nan_to_num(0, 0, 0)))
            if torch.allclose(double.double(), joined, rtol=0, atol=atol, equal_nan=True):
                return grown[0]
    raise DescriptionError(
        f"in the setting independent: {name} is not one result for each index of {dim}, each from that "
        f"index alone. Take {dim} out of the setting."
    )
