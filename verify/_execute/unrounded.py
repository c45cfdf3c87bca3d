"""Runs a kernel and its wrapper, forward and backward, with their roundings removed."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kverify._describe.pair import Pair
from kverify._execute.call import kernel_tensors, upstream_tensors
from kverify._execute.graph_gaps import functions_behind
from kverify._execute.guards import GuardedTensor
from kverify._inputs.second_order import graphed_gradients, second_derivatives
from kverify._inputs.steps import call_in_steps, scratch_among
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._inputs.upstream_gradients import call_manual_backward
from kverify._torch.trees import named_outputs
from kverify._torch.unrounded import without_rounding
from kverify._torch.wide_copies import Rounding, WideCopies, is_rounded
from kverify._triton import Tuned, interpret_unrounded
from kverify.errors import UnsupportedError


@dataclass(frozen=True)
class UnroundedResults:
    """The float outputs and gradients of one unrounded run, in float64. It has none if it failed."""

    tensors: Mapping[str, torch.Tensor]
    inexact: str | None = None  # why it failed, or why some values were rounded after all
    hides_roundings: bool = False  # as torch's fused attention does, or a checkpoint around a custom backward
    operands: frozenset[int] = frozenset()  # the storages that hold operands of its matmuls, by number
    matmul_overflowed: bool = False  # whether one that the wrapper leaves to torch overflows fp16
    is_random: bool = False  # whether it drew random integers, which may or may not matter
    # Whether a gradient that one function of the double backward hands to the next overflows fp16.
    gradient_overflowed: bool = False


def run_unrounded(
    pair: Pair,
    inputs: Inputs,
    upstream: Mapping[str, InputTensor],
    written: Sequence[str],
    device: str,
    rounding: Rounding,
    tuned: Tuned,
) -> UnroundedResults:
    """Make one plain call, in which only `rounding` rounds. The arguments in `written` are results too."""
    copies, overflowed = WideCopies(rounding), False
    try:
        with (
            warnings.catch_warnings(),
            interpret_unrounded(device, copies, inputs.case.config, tuned, pair.settings.stray_reads),
            torch.autograd.set_multithreading_enabled(False),
        ):
            warnings.simplefilter("ignore")  # the real call has given them
            tensors = _Call(pair, inputs, device, copies).run(upstream, written)
            if upstream and inputs.directions:
                twice = _Call(pair, inputs, device, copies)
                tensors |= twice.run_twice(upstream)
                overflowed = twice.overflowed
    except (Exception, SystemExit) as error:
        text = " ".join(str(error).partition("\n")[0].split())[:200]
        is_own = isinstance(error, UnsupportedError)
        return UnroundedResults({}, text if is_own else f"its unrounded run raised {type(error).__name__}")
    for group, members in inputs.groups(
        tensors
    ).items():  # for naming the lines that a list's error comes from
        if group not in tensors:
            tensors[group] = torch.cat([tensors[name].flatten() for name in sorted(members)])
    return UnroundedResults(
        tensors,
        copies.inexact,
        copies.hides_roundings,
        frozenset(copies.operands),
        copies.matmul_overflowed,
        copies.is_random,
        overflowed,
    )


class _Call:
    """One call on new tensors, each of which has a float64 copy."""

    def __init__(self, pair: Pair, inputs: Inputs, device: str, copies: WideCopies) -> None:
        self.pair, self.inputs, self.device, self.copies = pair, inputs, device, copies
        self.guarded = {name: self._place(tensor) for name, tensor in inputs.given.items()}
        self.tensors, self.leaves = kernel_tensors(pair, inputs, self.guarded)
        self.overflowed = False  # whether a gradient that was handed on is too large for its dtype

    def run(self, upstream: Mapping[str, InputTensor], written: Sequence[str]) -> dict[str, torch.Tensor]:
        inputs = self.inputs
        arguments = inputs.bind(self.tensors) | inputs.bind_buffers(self.tensors)
        scratch = scratch_among(self.tensors, self.pair.settings.may_write, written)
        with torch.set_grad_enabled(not inputs.case.no_grad), without_rounding(self.copies):
            result, buffers = call_in_steps(self.pair.kernel, inputs, arguments, scratch)
        outputs = named_outputs(result)
        held = {buffer.result: self.guarded[name].contents() for name, buffer in inputs.buffers.items()}
        results = (
            outputs | {name: buffers.get(name, self.guarded[name].contents()) for name in written} | held
        )
        found = self._read(results)
        for name in found.keys() & written:
            if (padding := inputs.tensors[name].padding) is not None:
                untouched = padding.to(self.device) & found[name].isnan()
                found[name] = torch.where(untouched, inputs.tensors[name].values.to(self.device), found[name])
        if not upstream:
            return found
        stored = [*(results[name] for name in found), *self.copies.results]
        self.copies.hides_roundings |= _recomputes_a_function([outputs[name] for name in upstream])
        self.copies.rounding.between_passes(self.copies, [x.detach() for x in stored])
        gradients = {name: self._place(up, outputs[name].dtype).tensor for name, up in upstream.items()}
        with without_rounding(self.copies):
            by_argument = self._backward(result, outputs, gradients)
        return found | self._read({f"grad.{name}": x for name, x in by_argument.items()})

    def run_twice(self, upstream: Mapping[str, InputTensor]) -> dict[str, torch.Tensor]:
        """The second derivatives."""
        inputs, copies = self.inputs, self.copies
        copies.results.clear()  # those of the plain call
        with torch.enable_grad(), without_rounding(copies):
            outputs = named_outputs(
                self.pair.kernel(inputs.bind(self.tensors) | inputs.bind_buffers(self.tensors))
            )
        stored = [x.detach() for x in (*outputs.values(), *copies.results) if isinstance(x, torch.Tensor)]
        copies.rounding.between_passes(copies, [x for x in stored if x.is_floating_point()])
        sent = {name: self._place(up, outputs[name].dtype) for name, up in upstream.items()}
        tensors, varied = upstream_tensors(self.pair, inputs, sent)
        directions = {name: self._place(x).tensor for name, x in inputs.directions.items()}
        with without_rounding(copies):
            gradients = graphed_gradients(outputs, self.leaves, tensors)
        for node in functions_behind(list(gradients.values())):
            node.register_prehook(self._handed_on)
            node.register_hook(lambda returned, _: self._handed_on(returned))
        self._handed_on(list(gradients.values()))
        with without_rounding(copies):
            found = second_derivatives(gradients, directions, self.leaves, varied)
        return self._read(found)

    def _handed_on(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Let the run round these: autograd hands a gradient on in its tensor's dtype."""
        with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
            for x in (x.detach() for x in gradients if x is not None and is_rounded(x) and x.itemsize == 2):
                wide = self.copies.view(x)
                self.overflowed |= bool((wide.to(x.dtype).isinf() & wide.isfinite()).any())
                alone = WideCopies(self.copies.rounding)  # or else every storage is searched for its values
                alone.add(x, self.copies.flat(x.untyped_storage(), x.dtype))
                self.copies.rounding.between_passes(alone, [x])

    def _backward(
        self, result: Any, outputs: Mapping[str, Any], gradients: Mapping[str, torch.Tensor]
    ) -> dict[str, Any]:
        if (manual := self.pair.settings.kernel_backward) is not None:
            return call_manual_backward(manual, self.pair, self.inputs, self.tensors, result, gradients)
        flowing, leaves = [outputs[name] for name in gradients], list(self.leaves.values())
        found = torch.autograd.grad(flowing, leaves, list(gradients.values()), allow_unused=True)
        return dict(zip(self.leaves, found, strict=True))

    def _place(self, tensor: InputTensor, dtype: torch.dtype | None = None) -> GuardedTensor:
        guarded = GuardedTensor(tensor, self.device, dtype)
        if is_rounded(guarded.tensor):
            self.copies.add(guarded.tensor)
        return guarded

    def _read(self, results: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: self.copies.view(x.detach()).to(torch.float64, copy=True)
            for name, x in results.items()
            if isinstance(x, torch.Tensor) and x.is_floating_point()
        }


def _recomputes_a_function(outputs: Sequence[torch.Tensor]) -> bool:
    """Whether a checkpoint computes again, in the backward pass, what an `autograd.Function` has saved."""
    saved = (x for node in functions_behind(outputs) for x in node._raw_saved_tensors)
    return any(each is not None and each.unpack_hook for each in saved)
