"""One run of the reference in float64, forward and backward."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from kverify._core.names import in_step, without_step
from kverify._describe.pair import Pair
from kverify._inputs.second_order import differentiates_upstream, graphed_gradients, second_derivatives
from kverify._inputs.steps import call_in_steps
from kverify._inputs.tensors import Inputs, to_float64
from kverify._inputs.upstream_gradients import call_manual_backward
from kverify._oracle.float64 import Float64Mode, NonFiniteMode, in_float64
from kverify._oracle.foreach import ForeachMode
from kverify._oracle.real_dtypes import NeedsRealDtypes, RealDtypes, watching_finfo
from kverify._torch.dtypes import bits, is_fp8
from kverify._torch.trees import named_outputs
from kverify.errors import KverifyError, OracleError

Store = Callable[[torch.Tensor, torch.dtype], object]  # rounds a tensor in place, as if it had this dtype


@dataclass(frozen=True)
class Needs:
    """What a reference has been found to need. Each costs time, so it is off until a run fails without it."""

    saved_copies: bool = False  # it overwrites what autograd has saved
    real_dtypes: bool = False  # it must see the dtypes that its tensors would really have

    def after(self, error: OracleError, mode: Float64Mode) -> "Needs":
        """Those with which a run that raised `error` may get further."""
        if "modified by an inplace operation" in str(error):
            return replace(self, saved_copies=True)
        return replace(
            self, real_dtypes=self.real_dtypes or mode.has_read_dtype or type(error) is NeedsRealDtypes
        )


class ReferenceRun:
    """One call of the reference under `mode`: call `forward`, then `backward`.

    `values` replaces the inputs'.
    """

    def __init__(
        self,
        pair: Pair,
        inputs: Inputs,
        mode: Float64Mode,
        needs: Needs,
        values: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self.pair, self.inputs, self.mode, self.needs = pair, inputs, mode, needs
        self.saving = (
            saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x)
            if needs.saved_copies
            else nullcontext()
        )
        mode.meter.admit(sum(8 * tensor.values.numel() for tensor in inputs.tensors.values()))
        self.sources = {
            name: to_float64(values[name] if values else tensor.values, mode.device)
            for name, tensor in inputs.tensors.items()
        }
        for name, tensor in inputs.tensors.items():  # exact as it is, and what the reference expects
            if is_fp8(tensor.values.dtype) and not (tensor.requires_grad or values):
                self.sources[name] = tensor.values.to(mode.device, copy=True)
        for source in self.sources.values():
            mode.meter.hold(source)
        self.wanted = [name for name, tensor in inputs.tensors.items() if tensor.requires_grad]
        self.directions = {name: to_float64(x.values, mode.device) for name, x in inputs.directions.items()}
        self.manual = pair.settings.reference_backward
        self.first_order_made_nan = False  # whether the forward or the plain backward pass did
        self.result: Any = None
        self.outputs: dict[str, torch.Tensor] = {}

    def forward(self, store: Store | None = None) -> dict[str, torch.Tensor]:
        """The outputs, and the arguments that it has written. `store` gets those between two steps."""
        for name in self.wanted:
            self.sources[name].requires_grad_(self.manual is None)
        with _as_oracle_error("the reference"), torch.enable_grad(), self.saving, in_float64(self.mode):
            copies = {name: source.clone() for name, source in self.sources.items()}  # it may write to them
            arguments = self.inputs.bind(copies)
            between = None if store is None else lambda held: self._store_state(copies | dict(held), store)
            with self._showing_dtypes(copies), ForeachMode():
                self.result, buffers = call_in_steps(
                    self.pair.reference, self.inputs, arguments, None, between
                )
        self.outputs = {name: x for name, x in named_outputs(self.result).items() if self._can_judge(name)}
        for name, output in self.outputs.items():
            if not isinstance(output, torch.Tensor) or output.is_complex():
                found = output.dtype if isinstance(output, torch.Tensor) else type(output).__name__
                raise OracleError(
                    f"the reference's {name} is a {found}. It must return real tensors, or None."
                )
        written = {
            name: held
            for name, copy in copies.items()
            if self._may_be_state(name)
            and ((held := buffers.get(name, copy)) is not copy or _was_written(copy, self.sources[name]))
        }
        if not self.outputs and not written:
            raise OracleError(
                "the reference returned no tensor. If it works in place, name the argument in `inplace`."
            )
        if self.inputs.case.has_steps and not written and any(map(self.pair.settings.may_write, copies)):
            raise OracleError(
                "the reference writes to nothing that `inplace` names, so no state goes from one step to the "
                "next. Have it write the new state with copy_()."
            )
        return self.outputs | written

    def _may_be_state(self, name: str) -> bool:
        return self.pair.settings.may_write(name) or name in self.inputs.module_buffers

    def _store_state(self, tensors: Mapping[str, torch.Tensor], store: Store) -> None:
        for name, tensor in tensors.items():
            if self._may_be_state(name) and tensor.dtype == torch.float64:
                store(tensor, self.inputs.tensors[name].values.dtype)

    def _can_judge(self, name: str) -> bool:
        """A result's own `where` and `judge` know only the first step's arguments."""
        output = self.pair.settings.output(name)
        return name in (plain := without_step(name), in_step(plain, 1)) or not (output.where or output.judge)

    def _showing_dtypes(self, given: Mapping[str, torch.Tensor]) -> AbstractContextManager[object]:
        self.mode.has_read_dtype = False
        if not self.needs.real_dtypes:
            return (
                watching_finfo(lambda: self.mode.has_read_dtype)
                if isinstance(self.mode, NonFiniteMode)
                else nullcontext()
            )
        dtypes = RealDtypes(self.mode.unwidened)
        for name, tensor in given.items():
            dtypes.note(tensor, self.inputs.tensors[name].values.dtype)
        return dtypes

    def flowing(self) -> list[str]:
        """The outputs that get an upstream gradient."""
        floats = [
            name
            for name, output in self.outputs.items()
            if output.dtype == torch.float64 and self.pair.settings.output(name).grad and self.wanted
        ]
        flowing = [name for name in floats if self.manual or self.outputs[name].requires_grad]
        if floats and not flowing and not self.inputs.case.frozen:
            raise OracleError(
                "no gradient flows through the reference. Pass grad=False if the op has none, "
                "or give a reference_backward."
            )
        return [name for name in flowing if name not in self.inputs.case.unused]

    def backward(self, upstream: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor | None]:
        if not upstream:
            return {}
        with _as_oracle_error("the reference's backward"), in_float64(self.mode):
            if self.manual is None:
                outputs = [self.outputs[name] for name in upstream]
                sources = [self.sources[name] for name in self.wanted]
                gradients = torch.autograd.grad(
                    outputs,
                    sources,
                    list(upstream.values()),
                    retain_graph=bool(self.directions),
                    allow_unused=True,
                )
                found = dict(zip(self.wanted, gradients, strict=True))
            else:
                found = call_manual_backward(
                    self.manual, self.pair, self.inputs, self.sources, self.result, upstream
                )
        for name in self.wanted:
            gradient, shape = found.get(name), self.sources[name].shape
            if gradient is not None and getattr(gradient, "shape", None) != shape:
                raise OracleError(
                    f"the reference's gradient of {name} is no tensor of the shape {tuple(shape)}."
                )
        self.first_order_made_nan = isinstance(self.mode, NonFiniteMode) and self.mode.made_nan
        return {f"grad.{name}": found.get(name) for name in self.wanted} | self._second_order(upstream)

    def _second_order(self, upstream: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not self.directions:
            return {}
        leaves = {name: self.sources[name] for name in self.wanted}
        sent = {
            name: x.detach().requires_grad_(differentiates_upstream(self.inputs))
            for name, x in upstream.items()
        }
        with _as_oracle_error("the reference's double backward"), self.saving, in_float64(self.mode):
            gradients = graphed_gradients(self.outputs, leaves, sent)
            varied = {name: x for name, x in sent.items() if x.requires_grad}
            return second_derivatives(gradients, self.directions, leaves, varied)


@contextmanager
def _as_oracle_error(part: str) -> Iterator[None]:
    try:
        yield
    except KverifyError:
        raise
    except Exception as error:
        raise OracleError(f"{part} raised {type(error).__name__}: {error}") from error


def _was_written(copy: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether the reference wrote to `copy`. Batch norm does so without raising the version counter."""
    return bool(copy._version) or not torch.equal(bits(copy), bits(source))
