"""Errors that are measured in a run of the reference, since noise samples do not have them.

- State that is stored after each step loses a small update every time, where random errors would average out.
- torch's double backward formulas round saved statistics to 16 bits, by casts that do nothing in float64.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kverify._describe.pair import Pair
from kverify._inputs.second_order import differentiates_upstream, graphed_gradients, second_derivatives
from kverify._inputs.steps import call_in_steps
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._oracle.evaluate import Needs, ReferenceRun
from kverify._oracle.float64 import Float64Mode
from kverify._torch.dispatch import WrapperMode, traits_of
from kverify._torch.global_state import uncompiled
from kverify._torch.poison import poisoned_allocations
from kverify._torch.trees import named_outputs

Tensors = dict[str, torch.Tensor]


def with_stored_state(pair: Pair, inputs: Inputs, device: torch.device, needs: Needs) -> Tensors:
    """The results of all steps in float64, with the state rounded to its dtype between them."""
    run = ReferenceRun(pair, inputs, Float64Mode(device), needs)
    return run.forward(lambda state, dtype: state.copy_(state.to(dtype)))


def in_eager_pytorch(
    pair: Pair, inputs: Inputs, upstream: Mapping[str, InputTensor], device: torch.device
) -> Tensors:
    """The results of all steps, or the second derivatives, in the kernel's dtypes, if it takes those."""
    given = {name: x.values.to(device, copy=True) for name, x in inputs.tensors.items()}
    leaves = {name: given[name].requires_grad_() for name, x in inputs.tensors.items() if x.requires_grad}
    try:
        with (
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            sdpa_kernel(SDPBackend.MATH),
            uncompiled(),
            poisoned_allocations(),  # which gives the CPU's norms a GPU's fp32 statistics
            _WithoutDraws(),
        ):
            copies = {name: x.clone() for name, x in given.items()}
            result, buffers = call_in_steps(pair.reference, inputs, inputs.bind(copies))
            outputs = named_outputs(result)
            if inputs.case.has_steps:
                return copies | buffers | outputs
            sent = {
                name: x.values.to(outputs[name], copy=True).requires_grad_(differentiates_upstream(inputs))
                for name, x in upstream.items()
            }
            directions = {name: x.values.to(device) for name, x in inputs.directions.items()}
            varied = {name: x for name, x in sent.items() if x.requires_grad}
            return second_derivatives(graphed_gradients(outputs, leaves, sent), directions, leaves, varied)
    except Exception:
        return {}


class _WithoutDraws(WrapperMode):
    """Ends a run that draws random numbers: they would not be the oracle's."""

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if traits_of(func).is_random:
            raise RuntimeError("the reference is random")
        return func(*args, **kwargs)
