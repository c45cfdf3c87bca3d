"""Makes the calls of a case that has several steps. What a call writes in place is the next one's state.

The arguments that are new in step 3 have names such as `x@3`, and so do its results.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kverify._core.names import in_step
from kverify._describe.calls import CallPlan
from kverify._inputs.tensors import Inputs
from kverify._torch.trees import NamedOutputs, leaves, map_leaves, named_outputs

Tensors = Mapping[str, torch.Tensor]


def call_in_steps(
    call: CallPlan,
    inputs: Inputs,
    arguments: Mapping[str, Any],
    scratch: Tensors | None = None,
    between: Callable[[Tensors], None] | None = None,
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The result of a case's one call or of all its steps, and what its modules then hold as buffers.

    Each step finds the `scratch` tensors as the first did. `between` gets the modules' buffers after each
    step but the last, and runs outside torch's modes.
    """
    if not inputs.case.has_steps:
        return call.with_buffers(arguments)
    function, results = call.bound(arguments), NamedOutputs()
    unwritten = {name: tensor.clone() for name, tensor in (scratch or {}).items()}
    for step in range(1, inputs.case.steps + 1):
        own = {name: arguments.get(in_step(name, step), arguments[name]) for name in call.names}
        if step > 1:
            own = {name: _restored(tree, name, unwritten) for name, tree in own.items()}
        for name, result in named_outputs(call.call(function, own)).items():
            # It may be the state itself.
            results[in_step(name, step)] = result.clone() if isinstance(result, torch.Tensor) else result
        if between is not None and step < inputs.case.steps:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                between(call.buffers(function, arguments))
    return results, call.buffers(function, arguments)


def scratch_among(tensors: Tensors, may_write: Callable[[str], bool], written: Collection[str]) -> Tensors:
    """Those that the kernel may overwrite, though they are no state: the reference leaves them alone."""
    return {name: tensor for name, tensor in tensors.items() if may_write(name) and name not in written}


def _restored(tree: Any, name: str, unwritten: Tensors) -> Any:
    if unwritten.keys().isdisjoint(leaves(tree, name)):
        return tree
    return map_leaves(lambda path, x: unwritten[path].clone() if path in unwritten else x, tree, name)
