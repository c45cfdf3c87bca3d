"""One call of the kernel: forward, backward, and backward again."""

import dis
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, TypeVar

import torch

from kverify._core.findings import Finding
from kverify._core.locations import is_library_code, raised_at
from kverify._core.names import SAVED, UPSTREAM
from kverify._describe.pair import Pair
from kverify._execute import messages
from kverify._execute.graph_gaps import GraphGaps, watch_gaps
from kverify._execute.guards import GuardedTensor, differentiable
from kverify._execute.recompiles import is_out_of_recompiles
from kverify._execute.streams import had_finished, side_streams
from kverify._inputs.second_order import differentiates_upstream, graphed_gradients, second_derivatives
from kverify._inputs.steps import call_in_steps, scratch_among
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._inputs.upstream_gradients import call_manual_backward
from kverify._torch.dtypes import bits
from kverify._torch.poison import is_poison, poisoned_allocations
from kverify._torch.trees import named_outputs
from kverify._triton import GridTooLarge, Launches, is_missing_from_the_stand_in
from kverify.errors import CompileError, DescriptionError, KernelFault, UnsupportedError

T = TypeVar("T")
Gradients = dict[str, torch.Tensor | None]
_TORCH_ASSERTIONS = ("_check", "_assert")


@dataclass
class Observed:
    """What one call returned and did. The outputs or gradients of a pass that did not finish are None."""

    launches: Launches
    outputs: dict[str, Any] | None = None
    gradients: Gradients | None = None
    second_gradients: Gradients | None = None  # from a second backward pass
    findings: list[Finding] = field(default_factory=list)
    refusal: str | None = None
    has_autograd: bool = True  # False if none of the outputs that need a backward pass has one
    hit_limit: bool = False  # whether it crashed on a kernel that does not compile, or on too large a grid
    stale: set[str] = field(default_factory=set)  # the results that an earlier call gave for other values
    gaps: GraphGaps = field(default_factory=GraphGaps)  # where second derivatives are taken


class Stopped(Exception):
    """The call was refused, or it crashed."""


def kernel_tensors(
    pair: Pair, inputs: Inputs, guarded: Mapping[str, GuardedTensor]
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The tensors that the kernel is given, and the leaves that get their gradients."""
    tensors, leaves = {name: item.tensor for name, item in guarded.items()}, {}
    for name, tensor in inputs.tensors.items():
        if tensor.requires_grad and pair.settings.kernel_backward is None:
            tensors[name], leaves[name] = differentiable(guarded[name], pair.settings.may_write(name))
    return tensors, leaves


def upstream_tensors(
    pair: Pair, inputs: Inputs, guarded: Mapping[str, GuardedTensor]
) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The same for the upstream gradients of a backward pass that is to be differentiated."""
    tensors, leaves = {name: item.tensor for name, item in guarded.items()}, {}
    for name, item in guarded.items() if differentiates_upstream(inputs) else ():
        tensors[name], leaves[name] = differentiable(item, pair.settings.may_write(f"grad.{name}"))
    return tensors, leaves


class Execution:
    """Runs the passes of one call on guarded tensors, and records them in `observed`."""

    def __init__(
        self, pair: Pair, inputs: Inputs, guarded: dict[str, GuardedTensor], device: str, launches: Launches
    ) -> None:
        self.pair, self.inputs, self.guarded, self.device = pair, inputs, guarded, device
        self.observed = Observed(launches)
        self.manual = pair.settings.kernel_backward
        self.tensors, self.leaves = kernel_tensors(pair, inputs, guarded)
        self.result: Any = None
        self.outputs: dict[str, torch.Tensor] = {}  # the very tensors that were returned, not copies
        self.gradients: dict[str, torch.Tensor] = {}  # likewise
        self.upstream: dict[str, GuardedTensor] = {}  # the upstream gradients
        self.changed: set[str] = set()  # the tensors that were seen to be overwritten

    def forward(self, written: Sequence[str]) -> None:
        buffers = self.inputs.bind_buffers(self.tensors)
        arguments = self.inputs.bind(self.tensors) | buffers
        scratch = scratch_among(self.tensors, self.pair.settings.may_write, written)
        with torch.set_grad_enabled(not self.inputs.case.no_grad):
            self.result, held = self._call(
                "forward", lambda: call_in_steps(self.pair.kernel, self.inputs, arguments, scratch)
            )
        outputs = named_outputs(self.result)
        plain = (torch.Tensor, torch.nn.Parameter)
        self.outputs = {name: x for name, x in outputs.items() if type(x) in plain}
        copies = {name: output.detach().clone() for name, output in self.outputs.items()}
        self.observed.outputs = outputs | copies | {name: self._contents(name) for name in written}
        self._read_buffers(self.observed.outputs)
        self._read_assigned(held, written, self.observed.outputs)
        self.changed |= self.inputs.module_buffers.intersection(written)  # as the reference does
        self._check_guards(self.guarded, "forward")

    def _read_assigned(
        self, held: Mapping[str, torch.Tensor], written: Sequence[str], outputs: dict[str, Any]
    ) -> None:
        """Count it as a write where a module has assigned another tensor to one of its buffers."""
        for name in sorted(self.inputs.module_buffers & held.keys()):
            new, old = held[name].detach(), self.tensors[name]
            if held[name] is old:
                continue
            if name in written:
                outputs[name] = new.clone()
            elif new.shape == old.shape and (count := int((bits(new.to(old)) != bits(old)).sum())):
                self._overwritten(name, count, old.numel(), "forward")

    def _contents(self, name: str) -> torch.Tensor:
        """What an in-place argument holds. Padding that is still NaN, so unwritten, gets the reference's."""
        contents, tensor = self.guarded[name].contents().clone(), self.inputs.tensors[name]
        if tensor.padding is None:
            return contents
        untouched = tensor.padding.to(self.device) & contents.isnan()
        return torch.where(untouched, tensor.values.to(self.device), contents)

    def _read_buffers(self, outputs: dict[str, Any]) -> None:
        """Take each buffer's contents as its result. If that is returned too, it must be the same."""
        for name, buffer in self.inputs.buffers.items():
            held, returned = self.guarded[name].contents().clone(), outputs.get(buffer.result)
            outputs[buffer.result] = held
            if is_poison(held).all() or returned is None:
                continue
            if not (isinstance(returned, torch.Tensor) and torch.equal(bits(returned), bits(held))):
                title = f"the {buffer.result} that is returned differs from what the buffer {name} holds"
                self.observed.findings.append(Finding("structure", buffer.result, title))

    def backward(self, upstream: Mapping[str, InputTensor]) -> None:
        unreturned = [x.result for x in self.inputs.buffers.values() if x.result not in self.outputs]
        if missing := [name for name in unreturned if name in upstream]:
            self.observed.findings.append(messages.no_autograd(missing[0], upstream.keys() <= set(missing)))
        fits = all(
            name in self.outputs and self.outputs[name].shape == up.values.shape
            for name, up in upstream.items()
        )
        if not upstream or not fits:  # the judge reports the wrong shape
            return
        detached = [name for name in upstream if not self.outputs[name].requires_grad]
        if detached and self.manual is None:
            self.observed.has_autograd = len(detached) < len(upstream)
            self.observed.findings.append(messages.no_autograd(detached[0], len(detached) == len(upstream)))
            return
        self.observed.gradients = self._backward(upstream, "backward")

    def backward_again(self, upstream: Mapping[str, InputTensor]) -> None:
        settings = self.pair.settings
        # After a write to an input or an output, declared or not, a second pass can say nothing new.
        names = [*self.guarded, *self.outputs, SAVED]
        changed = self.changed - self.inputs.module_buffers
        if self.observed.gradients is None or any(settings.may_write(n) or n in changed for n in names):
            return
        self.observed.second_gradients = self._backward(upstream, "second backward")

    def backward_twice(self, upstream: Mapping[str, InputTensor]) -> None:
        """A backward pass that builds a graph, and one through that graph."""
        sent = {name: GuardedTensor(x, self.device, self.outputs[name].dtype) for name, x in upstream.items()}
        tensors, varied = upstream_tensors(self.pair, self.inputs, sent)
        outputs, launches = [self.outputs[name] for name in upstream], self.observed.launches
        self.observed.gaps = watch_gaps(outputs, list(self.tensors.values()), lambda: launches.count)
        phase = "create_graph=True backward"
        gradients = self._call(phase, lambda: graphed_gradients(self.outputs, self.leaves, tensors))
        guarded = self.guarded | {f"grad.{name}": item for name, item in sent.items()}
        self._check_guards(guarded, phase)
        directions = {name: GuardedTensor(x, self.device) for name, x in self.inputs.directions.items()}
        along, phase = {name: item.tensor for name, item in directions.items()}, "double backward"
        found = self._call(phase, lambda: second_derivatives(gradients, along, self.leaves, varied))
        # A direction is the upstream gradient of this pass, and is declared as that.
        self._check_guards(guarded | {f"{UPSTREAM}.{name}": x for name, x in directions.items()}, phase)
        self.observed.gradients = {name: x.clone() for name, x in found.items()}

    def _backward(self, upstream: Mapping[str, InputTensor], phase: str) -> Gradients:
        for name, tensor in upstream.items():
            if name in self.upstream:
                self.upstream[name].fill(tensor)
            else:
                self.upstream[name] = GuardedTensor(tensor, self.device, self.outputs[name].dtype)
        gradients = {name: item.tensor for name, item in self.upstream.items()}
        wanted = [name for name, tensor in self.inputs.tensors.items() if tensor.requires_grad]

        def run() -> dict[str, Any]:
            if self.manual is not None:
                return call_manual_backward(
                    self.manual, self.pair, self.inputs, self.tensors, self.result, gradients
                )
            outputs = [self.outputs[name] for name in gradients]
            leaves = [self.leaves[name] for name in wanted]
            found = torch.autograd.grad(
                outputs, leaves, list(gradients.values()), retain_graph=True, allow_unused=True
            )
            return dict(zip(wanted, found, strict=True))

        found = self._call(phase, run)
        if self.inputs.case.earlier_calls:
            self.gradients = {f"grad.{name}": x for name, x in found.items() if type(x) is torch.Tensor}
        copies = {name: x.detach().clone() if type(x) is torch.Tensor else x for name, x in found.items()}
        sent = {f"grad.{name}": item for name, item in self.upstream.items()}
        self._check_guards(self.guarded | sent, phase)
        self._check_outputs(phase)
        return {f"grad.{name}": copies.get(name) for name in wanted}

    def _call(self, phase: str, function: Callable[[], T]) -> T:
        before = self.observed.launches.count
        try:
            with side_streams(self.device) as others, poisoned_allocations():
                result = function()
            # Plain torch need not be meant for a GPU.
            if (launches := self.observed.launches).mixed_devices and launches.count:
                raise KernelFault(launches.mixed_devices[0])
            if self.device == "cuda" and not had_finished([named_outputs(result), self.tensors], others):
                self.observed.findings.append(messages.unfinished(phase))
        except (UnsupportedError, DescriptionError):
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_recompiles(error):
                raise
            is_fault = isinstance(error, KernelFault)
            if (
                self.device == "cpu"
                and not (is_fault or is_own_raise(error))
                and is_missing_from_the_stand_in(error)
            ):
                text = " ".join(str(error).split())[:200]
                raise UnsupportedError(f"the stand-in GPU lacks what the wrapper needs: {text}") from error
            refused = self.observed.launches.count == before and not is_fault and is_own_raise(error)
            if phase == "second backward" and not is_fault:
                if not refused:
                    self.observed.findings.append(messages.not_repeatable(error))
            elif refused:
                self.observed.refusal = " ".join(str(error).split())[:200] or raised_at(error) or repr(error)
            else:
                self.observed.findings.append(messages.crashed(error, phase))
                self.observed.hit_limit = isinstance(error, CompileError | GridTooLarge)
            raise Stopped from None
        return result

    def _check_guards(self, guarded: Mapping[str, GuardedTensor], phase: str) -> None:
        for name, item in guarded.items():
            inside, around = item.changes()
            if around:
                detail = ("memory", f"{around} elements outside {name} changed in the {phase} pass")
                title = f"it writes out of the bounds of {name}"
                self.observed.findings.append(Finding("memory", None, title, (detail,)))
                raise Stopped
            if inside and name not in self.inputs.buffers:
                self._overwritten(name, inside, item.tensor.numel(), phase)

    def allocated(self, results: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The results that lie in memory of the kernel's own, and not in what it was given."""
        given = [*self.guarded.values(), *self.upstream.values()]
        shared = {item.tensor.untyped_storage().data_ptr() for item in given}
        return {name: x for name, x in results.items() if x.untyped_storage().data_ptr() not in shared}

    def _check_outputs(self, phase: str) -> None:
        for name, output in self.allocated(self.outputs).items():
            before = (self.observed.outputs or {})[name]
            if not torch.equal(bits(output), bits(before)):
                self._overwritten(name, int((bits(output) != bits(before)).sum()), output.numel(), phase)

    def _whole(self, name: str) -> str:
        """The name that stands for a tensor, for the others of its list, and for its other steps."""
        known = [name, *self.guarded, *self.outputs, *(f"grad.{each}" for each in self.outputs)]
        return next(group for group, members in self.inputs.groups(known).items() if name in members)

    def _overwritten(self, name: str, count: int, total: int, phase: str) -> None:
        if name not in self.changed and not self.pair.settings.may_write(name):
            whole = self._whole(name)
            if ("overwritten", whole) not in (finding.key for finding in self.observed.findings):
                self.observed.findings.append(messages.overwritten(name, whole, count, total, phase))
        self.changed.add(name)


def is_own_raise(error: BaseException) -> bool:
    """Whether it is a refusal and no crash: the user's own `raise`, `assert` or `torch._check`.

    Triton's assertions count too where a wrapper makes a tensor descriptor, as they state what TMA can take.
    """
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return False
    steps: list[TracebackType] = []
    step = error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    if steps and _is_raise(steps[-1]) and any(map(_makes_descriptor, steps)):
        return True
    asserted = False
    while steps and is_library_code((code := steps[-1].tb_frame.f_code).co_filename):
        if not code.co_name.startswith(_TORCH_ASSERTIONS):
            return False
        asserted = True
        steps.pop()
    return bool(steps) and (asserted or _is_raise(steps[-1]))


def _is_raise(step: TracebackType) -> bool:
    return dis.opname[step.tb_frame.f_code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


def _makes_descriptor(step: TracebackType) -> bool:
    code = step.tb_frame.f_code
    return code.co_qualname.startswith("TensorDescriptor") and is_library_code(code.co_filename)
