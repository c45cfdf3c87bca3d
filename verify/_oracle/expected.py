"""What a kernel should give for one set of inputs: exact values at once, and their noise on demand."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from kverify._core.names import GRAPHED, covers
from kverify._describe.pair import Pair
from kverify._inputs.tensors import Inputs, InputTensor, to_float64
from kverify._inputs.upstream_gradients import specified_masks, upstream_gradient
from kverify._oracle.evaluate import Needs, ReferenceRun
from kverify._oracle.float64 import Float64Mode, NonFiniteMode
from kverify._oracle.noise_mode import NoiseMode
from kverify._oracle.policy import PrecisionPolicy
from kverify._oracle.real_roundings import in_eager_pytorch, with_stored_state
from kverify._oracle.supported_ops import KINKED
from kverify._torch.budget import Meter
from kverify._torch.trees import named_outputs
from kverify.errors import OracleError

Results = tuple[dict[str, torch.Tensor], dict[str, torch.Tensor | None]]
PASS_BYTES = {"cpu": 2**31, "cuda": 2**34}  # what one pass of the reference may hold, with its samples
COSTLY_WORK = 2**24  # elements computed, from which the memory and the number of noise samples matter
_ELEMENTS_PER_PASS = 2**27
_KEPT_ELEMENTS = 2**28  # of deviations that nobody has asked for yet. Past that, they are drawn again.
_SMALL = 2**16  # elements of a tensor whose deviations are always kept
_BYTES_TO_JUDGE = 512  # for each element


class Expectation:
    """What the judge asks of the oracle."""

    pair: Pair
    inputs: Inputs
    gradients: dict[str, torch.Tensor | None]
    outputs: dict[str, torch.Tensor]
    work: int  # elements that the reference computes
    has_kinks: bool  # whether it calls an op whose gradient can jump
    slice_count = 1  # the number of slices in its case

    @property
    def is_costly(self) -> bool:
        return self.work * self.slice_count > COSTLY_WORK

    def deviations(self, name: str, policy: PrecisionPolicy, count: int) -> tuple[torch.Tensor, bool]:
        """`count` noise samples minus the exact result, and whether a correct kernel could overflow."""
        raise NotImplementedError

    def idioms(self, name: str, policy: PrecisionPolicy) -> frozenset[str]:
        """The names of the idioms that have changed those samples."""
        return frozenset()

    def nudged(self, values: Mapping[str, torch.Tensor]) -> Results:
        """The outputs and gradients at other input values."""
        raise NotImplementedError


class Expected(Expectation):
    """The float64 outputs and gradients of the reference for one case, or for one slice of it."""

    def __init__(
        self,
        pair: Pair,
        inputs: Inputs,
        device: torch.device,
        meter: Meter,
        upstream: Mapping[str, InputTensor] | None = None,
    ) -> None:
        self.pair, self.inputs, self.device = pair, inputs, device
        self._drawn: dict[tuple[PrecisionPolicy, str], _Samples] = {}
        self._needs = Needs()
        while True:
            mode = NonFiniteMode(device, meter, for_nan=inputs.has_infinity)
            try:
                self._evaluate(mode, upstream)
                return
            except OracleError as error:
                if (needs := self._needs.after(error, mode)) == self._needs:
                    raise
                self._needs, meter = needs, Meter(meter.budget, meter.room)

    def _evaluate(self, mode: NonFiniteMode, upstream: Mapping[str, InputTensor] | None) -> None:
        pair, inputs, device, meter = self.pair, self.inputs, self.device, mode.meter
        run = ReferenceRun(pair, inputs, mode, self._needs)
        self.outputs = {name: output.detach() for name, output in run.forward().items()}
        self.returned = list(run.outputs)
        self.masks = specified_masks(
            pair, inputs, {name: x.shape for name, x in self.outputs.items()}, device
        )
        # Whether the outputs come from a NaN that an infinite input made, or from an undefined cast.
        self.rests_on_nan = mode.made_nan or (mode.cast_non_finite and self._depends_on_cast())
        self.scales_infinity = mode.scaled_infinity
        if upstream is None:
            upstream = {
                name: upstream_gradient(pair, inputs, name, self.outputs[name].shape, self.masks.get(name))
                for name in run.flowing()
            }
        self.upstream = dict(upstream)
        self.gradients = run.backward(self._float64_upstream())
        self.backward_made_nan, self.any_pass_made_nan = run.first_order_made_nan, mode.made_nan
        shapes = {name: x.shape for name, x in self.gradients.items() if x is not None}
        self.masks |= specified_masks(pair, inputs, shapes, device)
        self.work = meter.work
        # The bytes that one sample adds to a pass, in which an op holds a few copies of its result.
        self.footprint = meter.peak + 3 * meter.largest
        self.has_kinks = bool(mode.ops & KINKED)

    def _depends_on_cast(self) -> bool:
        """Whether a cast of NaN or infinity to an integer reaches an output. A reference may discard it."""
        if self.inputs.has_infinity:
            return True
        run = ReferenceRun(self.pair, self.inputs, NonFiniteMode(self.device, cast_result=1), self._needs)
        for name, other in run.forward().items():
            other, exact = other.double(), self.outputs[name].double()
            if other.shape != exact.shape:
                return True
            differs = (other != exact) & ~(other.isnan() & exact.isnan())
            if (differs & self.masks.get(name, True)).any():
                return True
        return False

    @property
    def tensor_names(self) -> list[str]:
        """The tensors that the reference has, as the report names them."""
        found = [name for name, exact in (self.outputs | self.gradients).items() if exact is not None]
        return list(self.inputs.groups(name for name in found if not covers(GRAPHED, name)))

    @property
    def peak_bytes(self) -> int:
        """The bytes that judging it may take: a pass with two samples, or all samples of its outputs."""
        return 3 * self.footprint + _BYTES_TO_JUDGE * sum(x.numel() for x in self.outputs.values())

    @property
    def nbytes(self) -> int:
        """About what it holds now, with its inputs."""
        held = [x for x in (self.outputs | self.gradients).values() if x is not None]
        held += [tensor.values for tensor in (self.inputs.tensors | self.upstream).values()]
        return sum(x.nbytes for x in (*held, *(part for each in self._drawn.values() for part in each.parts)))

    def _float64_upstream(self) -> dict[str, torch.Tensor]:
        return {name: to_float64(tensor.values, self.device) for name, tensor in self.upstream.items()}

    def native_outputs(self) -> dict[str, torch.Tensor]:
        """What the reference returns when it is given the kernel's own dtypes, if it takes those."""
        values = {name: x.values.to(self.device, copy=True) for name, x in self.inputs.tensors.items()}
        try:
            with torch.no_grad():
                outputs = named_outputs(self.pair.reference(self.inputs.bind(values)))
            return {name: output.to(self.device) for name, output in outputs.items()}
        except Exception:
            return {}

    def nudged(self, values: Mapping[str, torch.Tensor]) -> Results:
        run = ReferenceRun(self.pair, self.inputs, Float64Mode(self.device), self._needs, values)
        outputs = {name: output.detach() for name, output in run.forward().items()}
        return outputs, run.backward(self._float64_upstream())

    def deviations(self, name: str, policy: PrecisionPolicy, count: int) -> tuple[torch.Tensor, bool]:
        drawn = self._drawn.setdefault((policy, name), _Samples())
        while (first := drawn.count) < count:
            found = self._draw_pass(policy, first, min(count - first, self._samples_per_pass()))
            kept = sum(part.numel() for each in self._drawn.values() for part in each.parts)
            for other, new in found.items():
                stored, (part,) = self._drawn.setdefault((policy, other), _Samples()), new.parts
                fits = kept < _KEPT_ELEMENTS or part[0].numel() <= _SMALL
                if stored is drawn or (stored.count == first and fits):
                    stored.parts.append(part.float() if self.is_costly and not policy.keeps_exact else part)
                    stored.overflowed |= new.overflowed
                    stored.idioms |= new.idioms
        if len(drawn.parts) > 1:
            drawn.parts[:] = [torch.cat(drawn.parts)]
        return drawn.parts[0][:count], drawn.overflowed

    def idioms(self, name: str, policy: PrecisionPolicy) -> frozenset[str]:
        return self._drawn.get((policy, name), _Samples()).idioms

    def _samples_per_pass(self) -> int:
        affordable = _ELEMENTS_PER_PASS // max(self.work, 1)
        if self.is_costly and self.footprint:
            affordable = PASS_BYTES[self.device.type] // self.footprint - 1
        return max(affordable // 2 * 2, 2)

    def _start_pass(
        self, policy: PrecisionPolicy, first: int, samples: int, for_gradients: bool
    ) -> tuple[NoiseMode, ReferenceRun]:
        seed = self.inputs.case.seed % 2**50 * 1024 + first
        mode = NoiseMode(policy, samples, seed, self.device, for_gradients)
        run = ReferenceRun(self.pair, self.inputs, mode, self._needs)
        for name, source in run.sources.items():
            shadow, given = mode.shadows.edit(source), self.inputs.tensors[name].values
            shadow.narrow = given.is_floating_point() and given.itemsize <= self.inputs.case.dtype.itemsize
            shadow.wide = policy.as_written and given.is_floating_point() and not shadow.narrow
        return mode, run

    def _draw_pass(self, policy: PrecisionPolicy, first: int, samples: int) -> dict[str, "_Samples"]:
        """New samples of every tensor."""
        mode, run = self._start_pass(policy, first, samples, for_gradients=bool(self.upstream))
        outputs, gradients = _samples_of(mode, _noisy_forward(mode, run)), self._draw_backward(mode, run)
        if any(idiom.widens_outputs for idiom in mode.idioms):
            mode, run = self._start_pass(policy, first, samples, for_gradients=False)
            outputs = _samples_of(mode, _noisy_forward(mode, run))
        drawn = outputs | gradients
        self._add_real_roundings(drawn, policy, first)
        return drawn

    def _add_real_roundings(
        self, drawn: Mapping[str, "_Samples"], policy: PrecisionPolicy, first: int
    ) -> None:
        """Add the error of a run that really rounds to each sample. Runs and signs take turns."""
        runs = [self._with_stored_state] if self.inputs.case.has_steps and policy.stores_state else []
        if policy.constants is not None and (self.inputs.case.has_steps or self.inputs.directions):
            runs.append(self._in_eager_pytorch)
        for name, samples in drawn.items() if runs else ():
            exact, (part,) = (self.outputs | self.gradients)[name], samples.parts
            if exact is None or exact.dtype != torch.float64:
                continue
            errors = [
                run[name].double() - exact for run in runs if name in run and run[name].shape == exact.shape
            ]
            if errors:
                if name in self.gradients:  # as torch's own formula for a GELU does in fp16, from 256
                    samples.overflowed |= bool((exact.isfinite() & ~errors[-1].isfinite()).any())
                turns = [errors[i // 2 % len(errors)] * (-1) ** i for i in range(first, first + len(part))]
                samples.parts = [part + torch.stack(turns).nan_to_num_(0, 0, 0)]

    @cached_property
    def _with_stored_state(self) -> dict[str, torch.Tensor]:
        return with_stored_state(self.pair, self.inputs, self.device, self._needs)

    @cached_property
    def _in_eager_pytorch(self) -> dict[str, torch.Tensor]:
        return in_eager_pytorch(self.pair, self.inputs, self.upstream, self.device)

    def _draw_backward(self, mode: NoiseMode, run: ReferenceRun) -> dict[str, "_Samples"]:
        for idiom in mode.idioms:
            idiom.between_passes()
        for name, output in run.outputs.items():
            dtype = self.pair.settings.output(name).dtype or self.inputs.case.dtype
            mode.round_stored(output.detach(), dtype)
        upstream = self._float64_upstream()
        for gradient in (*upstream.values(), *run.directions.values()):
            mode.shadows.edit(gradient).narrow = True
        mode.rules.backward = True
        return _samples_of(mode, run.backward(upstream))


@dataclass
class _Samples:
    """One tensor's deviations so far: its noise samples minus its exact value."""

    parts: list[torch.Tensor] = field(default_factory=list)
    overflowed: bool = False  # whether it comes after a matmul operand too large for its dtype
    idioms: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        return sum(map(len, self.parts))


def _noisy_forward(mode: NoiseMode, run: ReferenceRun) -> dict[str, torch.Tensor]:
    return run.forward(mode.round_stored if run.inputs.case.has_steps and mode.policy.stores_state else None)


def _samples_of(mode: NoiseMode, tensors: Mapping[str, torch.Tensor | None]) -> dict[str, _Samples]:
    deviations = mode.deviations(tensors)
    return {name: _Samples([x], mode.rules.overflowed, mode.fired) for name, x in deviations.items()}
