"""One call of the kernel: forward, backward, and backward again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch._functorch.config

from kverify._describe.pair import Pair
from kverify._describe.settings import DEFAULT_TARGET
from kverify._execute.guards import Guarded, bits, differentiable
from kverify._execute.refusals import is_own_raise
from kverify._findings import Finding, Kind, raised_at
from kverify._names import SAVED
from kverify._oracle.evaluate import call_manual_backward
from kverify._poison import is_poison, poisoned_allocations
from kverify._sweep.placing import Inputs, Placed
from kverify._trees import named_outputs
from kverify._triton import Launches, watch
from kverify.errors import CompileError, DescriptionError, KernelFault, MemoryFault, UnsupportedError

T = TypeVar("T")
Gradients = dict[str, torch.Tensor | None]


@dataclass
class Observed:
    """`outputs` is None if the forward pass did not finish, and likewise for the gradients."""

    launches: Launches
    outputs: dict[str, Any] | None = None
    gradients: Gradients | None = None
    repeated: Gradients | None = None  # from a second backward pass
    findings: list[Finding] = field(default_factory=list)
    refusal: str | None = None


class _Stopped(Exception):
    """The call was refused, or it crashed."""


def execute(
    pair: Pair,
    inputs: Inputs,
    upstream: Mapping[str, Placed],
    written: Sequence[str],
    device: str,
) -> Observed:
    """`written` names the arguments whose contents afterwards are results."""
    case = inputs.case
    # A real GPU compiles every launch by itself, and stands in for the default target.
    compile_for = [
        name
        for name in pair.settings.compile_for
        if case.compiled and (name, device) != (DEFAULT_TARGET, "cuda")
    ]
    guarded = {name: Guarded(placed, device) for name, placed in inputs.tensors.items()}
    guarded |= {name: Guarded(blank.placed, device) for name, blank in inputs.buffers.items()}
    with (
        watch(device, config=case.config, first_call=case.first_call, compile_for=compile_for) as launches,
        torch.autograd.set_multithreading_enabled(False),
        # Or else a compiled backward pass reuses what was saved for it, and cannot run twice.
        torch._functorch.config.patch(donated_buffer=False),
    ):
        execution = _Execution(pair, inputs, guarded, device, Observed(launches))
        try:
            execution.forward(written)
            execution.backward_twice(upstream)
        except _Stopped:
            pass
    return execution.observed


class _Execution:
    def __init__(
        self, pair: Pair, inputs: Inputs, guarded: dict[str, Guarded], device: str, observed: Observed
    ) -> None:
        self.pair, self.inputs, self.guarded, self.device, self.observed = (
            pair,
            inputs,
            guarded,
            device,
            observed,
        )
        self.manual = pair.settings.kernel_backward
        self.tensors = {name: item.tensor for name, item in guarded.items()}
        self.leaves: dict[str, torch.Tensor] = {}
        for name, placed in inputs.tensors.items():
            if placed.requires_grad and self.manual is None:
                self.tensors[name], self.leaves[name] = differentiable(
                    guarded[name], pair.settings.may_write(name)
                )
        self.result: Any = None
        self.live: dict[str, torch.Tensor] = {}
        self.changed: set[str] = set()

    def forward(self, written: Sequence[str]) -> None:
        arguments = self.inputs.bind(self.tensors) | {
            name: self.tensors[name] for name in self.inputs.buffers
        }
        with torch.set_grad_enabled(not self.inputs.case.no_grad):
            self.result = self._call("forward", lambda: self.pair.kernel(arguments))
        outputs = named_outputs(self.result)
        self.live = {name: x for name, x in outputs.items() if type(x) in (torch.Tensor, torch.nn.Parameter)}
        copies = {name: output.detach().clone() for name, output in self.live.items()}
        self.observed.outputs = outputs | copies | {name: self._contents(name) for name in written}
        self._read_buffers(self.observed.outputs)
        self._inspect(self.guarded, "forward")

    def _contents(self, name: str) -> torch.Tensor:
        """Padding that is still NaN was left alone, and so has the values that the reference was given."""
        contents, placed = self.guarded[name].contents().clone(), self.inputs.tensors[name]
        if placed.padding is None:
            return contents
        untouched = placed.padding.to(self.device) & contents.isnan()
        return torch.where(untouched, placed.values.to(self.device), contents)

    def _read_buffers(self, outputs: dict[str, Any]) -> None:
        """What a buffer holds is the result. If that is returned too, it must be the same."""
        for name, blank in self.inputs.buffers.items():
            held, returned = self.guarded[name].contents().clone(), outputs.get(blank.result)
            outputs[blank.result] = held
            if is_poison(held).all() or returned is None:
                continue
            if not (isinstance(returned, torch.Tensor) and torch.equal(bits(returned), bits(held))):
                title = f"the {blank.result} that is returned differs from what the buffer {name} holds"
                self.observed.findings.append(Finding("structure", blank.result, title))

    def backward_twice(self, upstream: Mapping[str, Placed]) -> None:
        unreturned = [blank.result for blank in self.inputs.buffers.values() if blank.result not in self.live]
        for name in [name for name in unreturned if name in upstream][:1]:
            self.observed.findings.append(_no_autograd(name, upstream.keys() <= set(unreturned)))
        fits = all(
            name in self.live and self.live[name].shape == up.values.shape for name, up in upstream.items()
        )
        if not upstream or not fits:  # the judge reports the wrong shape
            return
        if self.manual is None and (
            detached := [name for name in upstream if not self.live[name].requires_grad]
        ):
            self.observed.findings.append(_no_autograd(detached[0], len(detached) == len(upstream)))
            return
        self.observed.gradients = self._backward(upstream, "backward")
        settings = self.pair.settings
        # After a write to an input or an output, declared or not, a second pass can say nothing new.
        spent = [*self.guarded, *self.live, SAVED]
        if any(settings.may_write(name) or name in self.changed for name in spent):
            return
        self.observed.repeated = self._backward(upstream, "second backward")

    def _backward(self, upstream: Mapping[str, Placed], phase: str) -> Gradients:
        guarded = {
            name: Guarded(placed, self.device, self.live[name].dtype) for name, placed in upstream.items()
        }
        gradients = {name: item.tensor for name, item in guarded.items()}
        wanted = [name for name, placed in self.inputs.tensors.items() if placed.requires_grad]

        def run() -> dict[str, Any]:
            if self.manual is not None:
                return call_manual_backward(
                    self.manual, self.pair, self.inputs, self.tensors, self.result, gradients
                )
            outputs, leaves = [self.live[name] for name in gradients], [self.leaves[name] for name in wanted]
            found = torch.autograd.grad(
                outputs, leaves, list(gradients.values()), retain_graph=True, allow_unused=True
            )
            return dict(zip(wanted, found, strict=True))

        found = self._call(phase, run)
        copies = {name: x.detach().clone() if type(x) is torch.Tensor else x for name, x in found.items()}
        self._inspect(self.guarded | {f"grad.{name}": item for name, item in guarded.items()}, phase)
        self._inspect_outputs(phase)
        return {f"grad.{name}": copies.get(name) for name in wanted}

    def _call(self, phase: str, function: Callable[[], T]) -> T:
        before = self.observed.launches.count
        try:
            with poisoned_allocations():
                result = function()
            if self.device == "cuda":
                torch.cuda.synchronize()
        except (UnsupportedError, DescriptionError):
            raise
        except (Exception, SystemExit) as error:
            is_fault = isinstance(error, KernelFault)
            refused = self.observed.launches.count == before and not is_fault and is_own_raise(error)
            if phase == "second backward" and not is_fault:
                self.observed.findings += [] if refused else [_spent(error)]
            elif refused:
                self.observed.refusal = " ".join(str(error).split())[:200] or raised_at(error) or repr(error)
            else:
                self.observed.findings.append(_crash(error, phase))
            raise _Stopped from None
        return result

    def _inspect(self, guarded: Mapping[str, Guarded], phase: str) -> None:
        for name, item in guarded.items():
            inside, around = item.changes()
            if around:
                detail = ("memory", f"{around} elements outside {name} changed in the {phase} pass")
                self.observed.findings.append(
                    Finding("memory", None, f"it writes out of the bounds of {name}", (detail,))
                )
                raise _Stopped
            if inside and name not in self.inputs.buffers:
                self._overwritten(name, inside, item.tensor.numel(), phase)

    def _inspect_outputs(self, phase: str) -> None:
        shared = {item.tensor.untyped_storage().data_ptr() for item in self.guarded.values()}
        for name, output in self.live.items():
            before = (self.observed.outputs or {})[name]
            if output.untyped_storage().data_ptr() not in shared and not torch.equal(
                bits(output), bits(before)
            ):
                self._overwritten(name, int((bits(output) != bits(before)).sum()), output.numel(), phase)

    def _overwritten(self, name: str, count: int, total: int, phase: str) -> None:
        if name not in self.changed and not self.pair.settings.may_write(name):
            what = f"the upstream gradient {name}" if name.startswith("grad.") else name
            details = (
                (
                    "write",
                    f"the {phase} pass changed {count} of its {total} elements, which others may still read",
                ),
                ("if by design", f"declare it with inplace=[{name!r}]"),
            )
            self.observed.findings.append(Finding("overwritten", name, f"{what} is overwritten", details))
        self.changed.add(name)


def _raised(error: BaseException) -> tuple[tuple[str, str], ...]:
    text = str(error) if isinstance(error, KernelFault) else f"{type(error).__name__}: {error}"
    place = raised_at(error)
    label = "launched at" if isinstance(error, KernelFault) else "raised at"
    return (("error", text.strip()[:2000]), *([(label, place)] if place else []))


def _crash(error: BaseException, phase: str) -> Finding:
    kind: Kind = "crash"
    title = f"the kernel's {phase} pass raised {type(error).__name__}"
    if type(error) is KernelFault:
        title = f"the kernel's {phase} pass failed"
    elif isinstance(error, MemoryFault):
        kind, title = "memory", f"a memory fault in the {phase} pass"
    elif isinstance(error, CompileError):
        kind, title = "compile", f"a kernel of the {phase} pass does not compile"
    return Finding(kind, None, title, _raised(error))


def _spent(error: BaseException) -> Finding:
    advice = ("if by design", f"declare it with inplace=[{SAVED!r}]")
    return Finding("overwritten", SAVED, "a second backward pass fails", (*_raised(error), advice))


def _no_autograd(output: str, whole: bool) -> Finding:
    way_out = "pass grad=False" if whole else f"pass outputs={{{output!r}: kv.Output(grad=False)}}"
    details = (
        ("cause", f"the reference's {output} is differentiable, but the kernel's has no grad_fn"),
        ("what to do", f"give it a backward with torch.autograd.Function, or {way_out} if it needs none"),
    )
    return Finding("gradient", output, f"the kernel has no autograd for {output}", details)
