"""The things that are timed, and their inputs.

Each is called as it is in use: with no guards, no poison and its own tuning.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch

from kverify._bench.planning import Setup, is_same
from kverify._describe.arguments import OneOf
from kverify._describe.calls import CallPlan, call_by_name
from kverify._describe.description import Description
from kverify._describe.pair import Pair
from kverify._describe.specs import Chosen, Work
from kverify._inputs.build import build_inputs
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._inputs.upstream_gradients import call_manual_backward, specified_masks, upstream_gradient
from kverify._report.speeds import Table
from kverify._torch.dtypes import bits
from kverify._torch.modules import MODULES
from kverify._torch.trees import named_outputs

Steps = Sequence[Callable[[], object]]
Wrap = Callable[[Any], Any]  # takes a function and returns one, as `torch.compile` does
Upstreams = dict[object, torch.Tensor]  # on the CPU. They are slow to draw, so a table's rows share them.


class Candidate(Protocol):
    """One row of a table: something that can be timed."""

    has_backward: bool

    def steps(self, *, training: bool) -> Steps:
        """The steps of one call: the forward pass and, in training, the backward pass."""

    def release(self) -> None:
        """Give back its memory on the GPU."""


class Copy:
    """A plain copy that reads and writes `traffic` bytes in all."""

    has_backward = False

    def __init__(self, traffic: float, device: str) -> None:
        self._count, self._device = int(traffic) // 8, device
        self._source: torch.Tensor | None = None

    def steps(self, *, training: bool) -> Steps:
        if self._source is None:
            self._source = torch.rand(self._count, dtype=torch.float32, device=self._device)
        return [self._source.clone]

    def release(self) -> None:
        self._source = None


class Implementation:
    """A pair's kernel or, given a `baseline`, its reference wrapped in that."""

    def __init__(
        self, pair: Pair, inputs: Inputs, device: str, upstreams: Upstreams, baseline: Wrap | None = None
    ) -> None:
        self._pair, self._inputs, self._device, self._upstreams = pair, inputs, device, upstreams
        self._call, self._wrap = pair.reference if baseline else pair.kernel, baseline or (lambda x: x)
        manual = pair.settings.reference_backward if baseline else pair.settings.kernel_backward
        self._manual = self._wrap(manual) if manual else None
        self._wanted = [name for name, tensor in inputs.tensors.items() if tensor.requires_grad]
        self.has_backward = bool(self._wanted)
        self._tensors = inputs.tensors | {name: buffer.tensor for name, buffer in inputs.buffers.items()}
        self._written = [name for name in inputs.tensors if pair.settings.may_write(name)]
        self._loaded: dict[bool, dict[str, torch.Tensor]] = {}  # this and the next by `training`
        self._bound: dict[bool, tuple[CallPlan, dict[str, Any]]] = {}
        self._upstream: dict[str, torch.Tensor] | None = None

    def steps(self, *, training: bool) -> Steps:
        return self._steps(training, {})

    def results(self) -> dict[str, torch.Tensor]:
        """The outputs and gradients of one more call, on the CPU."""
        kept: dict[str, Any] = {}
        run(self._steps(self.has_backward, kept))
        found = named_outputs(kept["result"]) | {name: kept["tensors"][name] for name in self._written}
        found |= {f"grad.{name}": gradient for name, gradient in kept.get("gradients", {}).items()}
        return {name: x.detach().cpu() for name, x in found.items() if isinstance(x, torch.Tensor)}

    def release(self) -> None:
        self._loaded, self._bound, self._upstream = {}, {}, None

    def _steps(self, training: bool, kept: dict[str, Any]) -> Steps:
        """Steps that store their results in `kept`. What they may overwrite is a fresh copy each time."""
        upstream = {
            name: gradient.clone() if self._pair.settings.may_write(f"grad.{name}") else gradient
            for name, gradient in (self._gradients_to_send() if training else {}).items()
        }
        loaded = self._load(training)
        with torch.enable_grad():
            tensors = kept["tensors"] = loaded | {name: loaded[name].clone() for name in self._written}
        if self._written or training not in self._bound:
            self._bound[training] = self._bind(tensors)
        call, arguments = self._bound[training]

        def forward() -> None:
            with torch.set_grad_enabled(training):
                kept["result"] = call(arguments)

        def backward() -> None:
            if self._manual is not None:
                kept["gradients"] = call_manual_backward(
                    self._manual, self._pair, self._inputs, tensors, kept["result"], upstream
                )
            else:
                outputs = named_outputs(kept["result"])
                roots, leaves = [outputs[name] for name in upstream], [loaded[name] for name in self._wanted]
                gradients = torch.autograd.grad(roots, leaves, list(upstream.values()), allow_unused=True)
                kept["gradients"] = dict(zip(self._wanted, gradients, strict=True))

        return [forward, backward] if training else [forward]

    def _load(self, training: bool) -> dict[str, torch.Tensor]:
        if not self._loaded:
            plain = {name: x.values.to(self._device, copy=True) for name, x in self._tensors.items()}
            leaves = [] if self._manual else self._wanted
            self._loaded = {
                False: plain,
                True: plain | {name: plain[name].detach().requires_grad_() for name in leaves},
            }
        return self._loaded[training]

    def _bind(self, tensors: dict[str, torch.Tensor]) -> tuple[CallPlan, dict[str, Any]]:
        """The call and its arguments. A module is made here, so that making it is not timed."""
        call, arguments = self._call, self._inputs.bind(tensors)
        arguments |= self._inputs.bind_buffers(tensors)
        function = call.function if call.role is None else arguments[MODULES].bound(call.role, arguments)
        return replace(call, function=self._wrap(function), role=None), arguments

    def _gradients_to_send(self) -> dict[str, torch.Tensor]:
        """The oracle's upstream gradients. Their shapes are known only after a forward pass."""
        if self._upstream is None:
            self._upstream, kept = {}, dict[str, Any]()
            try:
                self._steps(True, kept)[0]()
            finally:
                self._upstream = None
            self._upstream = {
                name: self._drawn(name, output.shape).to(self._device, output.dtype, copy=True)
                for name, output in named_outputs(kept["result"]).items()
                if self._pair.settings.output(name).grad
                and (output.is_floating_point() if self._manual else output.requires_grad)
            }
        return self._upstream

    def _drawn(self, name: str, shape: torch.Size) -> torch.Tensor:
        if (key := (name, shape, self._pair.settings.output(name).where)) not in self._upstreams:
            mask = specified_masks(self._pair, self._inputs, {name: shape}, torch.device("cpu")).get(name)
            self._upstreams[key] = upstream_gradient(self._pair, self._inputs, name, shape, mask).values
        return self._upstreams[key]


def inputs_for(setup: Setup, earlier: Sequence[tuple[Setup, Inputs]]) -> Inputs:
    """A check's inputs. Checks whose inputs are equal get one object, and so can share an oracle."""
    for other, inputs in earlier:
        if _are_alike(other.description, setup.description):
            return inputs
    own = build_inputs(setup.description, setup.case)
    return next((inputs for _, inputs in earlier if _are_equal(inputs, own)), own)


def differences(inputs: Mapping[str, Inputs], usual_check: str) -> Iterator[str]:
    """A note for each check that gets other values, and so other work, since it describes a tensor anew."""
    usual = inputs[usual_check].shown
    for check, own in inputs.items():
        if other := [n for n, x in own.shown.items() if n in usual and not _have_equal_values(x, usual[n])]:
            first, second = (name.partition("::")[2] for name in (check, usual_check))
            yield f"{first} and {second} get different values for {', '.join(other)}"


def without_choices(pair: Pair, inputs: Inputs) -> Inputs:
    """The inputs without the kernel's choices. A baseline makes its own, as the kernel has to."""
    own = {name: pair.defaults.get(name) for name, x in inputs.arguments.items() if isinstance(x, Chosen)}
    return replace(inputs, arguments={**inputs.arguments, **own}) if own else inputs


def with_work(table: Table, pairs: Mapping[str, Pair], inputs: Mapping[str, Inputs]) -> Table:
    """The table with the flops and bytes of the first check that declares its `work`."""
    name = next((name for name, pair in pairs.items() if pair.settings.work != Work()), None)
    if name is None:
        return table
    tensors = {leaf: tensor.values for leaf, tensor in inputs[name].tensors.items()}
    scope = inputs[name].scope(pairs[name].defaults, tensors)
    counts: dict[str, Any] = {}
    notes = list(table.notes)
    for kind, function in vars(pairs[name].settings.work).items():
        if function is None:
            continue
        try:
            if not 0 < (count := float(call_by_name(function, scope))) < math.inf:
                raise ValueError(f"{count:g} is no count")
            counts[kind] = count
        except Exception as error:
            notes.append(f"the count of {kind} in `work` gave no number: {error!r}")
    return replace(table, notes=notes, **counts)


def run(steps: Steps) -> None:
    for step in steps:
        step()


def _are_alike(first: Description, second: Description) -> bool:
    """Whether they build equal inputs. Lists of choices do not count, as both have made the same choice."""

    def facts(each: Description) -> Sequence[object]:
        arguments = {name: x for name, x in each.arguments.items() if not isinstance(x.spec, OneOf)}
        return [arguments, each.arguments.keys(), each.settings.grad, each.settings.independent]

    return first.pair.construction is second.pair.construction is None and facts(first) == facts(second)


def _are_equal(first: Inputs, second: Inputs) -> bool:
    def equal(a: Any, b: Any) -> bool:
        if isinstance(a, InputTensor) and isinstance(b, InputTensor):
            return a.requires_grad == b.requires_grad and _have_equal_values(a, b)
        return isinstance(a, str | int | float | None) and is_same(a, b)

    return (first.arguments.keys(), first.axes) == (second.arguments.keys(), second.axes) and all(
        equal(value, second.arguments[name]) for name, value in first.arguments.items()
    )


def _have_equal_values(a: InputTensor, b: InputTensor) -> bool:
    return a is b or (a.values.dtype == b.values.dtype and torch.equal(bits(a.values), bits(b.values)))
