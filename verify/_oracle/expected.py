"""What a kernel should give for one set of inputs: exact values at once, and their noise on demand."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from kverify._describe.calls import call_by_name
from kverify._describe.pair import Pair
from kverify._oracle.evaluate import Run, lifted
from kverify._oracle.gates import cancellation
from kverify._oracle.kinds import KINKED
from kverify._oracle.lifting import Lift
from kverify._oracle.model import Model
from kverify._oracle.replay import Replay
from kverify._sweep.inputs import Inputs, Placed
from kverify._sweep.layouts import Geometry, dense_strides
from kverify._sweep.profiles import Budget
from kverify._trees import named_outputs
from kverify.errors import DescriptionError

_ELEMENTS_PER_PASS = 2**27  # of noisy copies, which bounds the memory of a replay


@dataclass
class Deviations:
    """How far the replays so far fell from the exact result."""

    count: int = 0
    parts: dict[str, list[torch.Tensor]] = field(default_factory=dict)
    overflowed: set[str] = field(
        default_factory=set
    )  # tensors after a matmul operand too large for its dtype


class Expected:
    def __init__(self, pair: Pair, inputs: Inputs, device: str, budget: Budget | None = None) -> None:
        self.pair, self.inputs = pair, inputs
        # For small tensors, launching float64 ops on a GPU takes longer than a CPU needs for them.
        self.device = torch.device(device if inputs.is_large else "cpu")
        mode = Lift(self.device, budget)
        run = Run(pair, inputs, mode)
        self.outputs = {name: output.detach() for name, output in run.forward().items()}
        self.returned = list(run.outputs)
        self.masks = self._masks(self.outputs)
        self.upstream = {name: self._upstream(name) for name in run.flowing()}
        self.gradients = run.backward(self._lifted_upstream())
        self.masks |= self._masks(self.gradients)
        self.work = mode.work
        self.has_kinks = bool(mode.ops & KINKED)
        self.has_matmul = bool(mode.ops & {"mm", "bmm", "addmm", "baddbmm", "convolution"})
        self._deviations: dict[Model, Deviations] = {}

    def _masks(self, tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
        """The specified elements, of the tensors that have others too."""
        masks = {}
        for name, tensor in tensors.items():
            if tensor is not None and (where := self.pair.settings.output(name).where) is not None:
                values = {leaf: placed.values.clone() for leaf, placed in self.inputs.tensors.items()}
                try:
                    mask = call_by_name(where, self.inputs.scope(self.pair.defaults, values))
                    masks[name] = mask.to(self.device, torch.bool).expand(tensor.shape)
                except Exception as error:
                    raise DescriptionError(
                        f"the `where` of {name} gives no mask for the shape {tuple(tensor.shape)}: {error!r}"
                    ) from error
        return masks

    def _upstream(self, name: str) -> Placed:
        """Values that the swept dtype and the output's own can hold, and zeros where it is unspecified."""
        shape, swept = tuple(self.outputs[name].shape), self.inputs.case.dtype
        placed = self.inputs.upstream(name, shape, swept)
        values = placed.values.to(self.pair.settings.output(name).dtype or swept)
        if name not in self.masks:
            return replace(placed, values=values)
        geometry = Geometry(dense_strides(shape)) if 0 in placed.geometry.strides else placed.geometry
        return Placed(values * self.masks[name].cpu(), geometry)

    def _lifted_upstream(self) -> dict[str, torch.Tensor]:
        return {name: lifted(placed.values, self.device) for name, placed in self.upstream.items()}

    def native_dtypes(self) -> dict[str, torch.dtype]:
        """The dtypes that the reference returns when it is given the kernel's own, if it takes those."""
        values = {
            name: placed.values.to(self.device, copy=True) for name, placed in self.inputs.tensors.items()
        }
        try:
            with torch.no_grad():
                outputs = named_outputs(self.pair.reference(self.inputs.bind(values)))
            return {name: output.dtype for name, output in outputs.items()}
        except Exception:
            return {}

    def nudged(
        self, values: Mapping[str, torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor | None]]:
        """The outputs and gradients at other input values."""
        run = Run(self.pair, self.inputs, Lift(self.device), values)
        outputs = {name: output.detach() for name, output in run.forward().items()}
        return outputs, run.backward(self._lifted_upstream())

    def deviations(self, name: str, model: Model, count: int) -> tuple[torch.Tensor, bool]:
        """`count` noisy results minus the exact one, and whether an honest kernel could overflow."""
        drawn = self._deviations.setdefault(model, Deviations())
        while drawn.count < count:
            affordable = max(_ELEMENTS_PER_PASS // max(self.work, 1) // 2 * 2, 2)
            self._replay(model, drawn, min(count - drawn.count, affordable))
        return torch.cat(drawn.parts[name])[:count], name in drawn.overflowed

    def _replay(self, model: Model, drawn: Deviations, samples: int) -> None:
        swept = self.inputs.case.dtype
        mode = Replay(model, samples, self.inputs.case.seed % 2**50 * 1024 + drawn.count, self.device)
        run = Run(self.pair, self.inputs, mode)
        upstream = self._lifted_upstream()
        for name, source in run.sources.items():
            shadow, given = mode.shadows.own(source), self.inputs.tensors[name].values
            shadow.narrow = given.is_floating_point() and given.itemsize <= swept.itemsize
            shadow.argument = name
        for gradient in upstream.values():
            mode.shadows.own(gradient).narrow = True

        found = mode.deviations(run.forward())
        if mode.rules.operand_overflowed:
            drawn.overflowed |= found.keys()
        for name, output in run.outputs.items():
            mode.round_stored(output.detach(), self.pair.settings.output(name).dtype or swept)

        mode.rules.backward = True
        gradients = mode.deviations(run.backward(upstream))
        if mode.rules.operand_overflowed:
            drawn.overflowed |= gradients.keys()
        by_argument = {name.removeprefix("grad."): deviation for name, deviation in gradients.items()}
        for gate in sorted(mode.gates & by_argument.keys()):
            gradients[f"grad.{gate}"] = by_argument[gate] + cancellation(
                gate, run.sources, by_argument, mode.rules.noise
            )

        for name, deviation in (found | gradients).items():
            drawn.parts.setdefault(name, []).append(deviation)
        drawn.count += samples
