"""Upstream gradients, the masks of the results' specified elements, and the call of a manual backward."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from kverify._core.names import SECOND, UPSTREAM, argument_of, covers
from kverify._describe.calls import call_by_name, read_gradients
from kverify._describe.pair import Pair
from kverify._inputs.layouts import Geometry, dense_strides
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._torch.trees import named_outputs, with_leaves
from kverify.errors import DescriptionError


def specified_masks(
    pair: Pair, inputs: Inputs, shapes: Mapping[str, Sequence[int]], device: torch.device
) -> dict[str, torch.Tensor]:
    """The mask of specified elements, for each result whose `kv.Output` has a `where`."""
    masks = {}
    for name, shape in shapes.items():
        if (where := _where(pair, name)) is not None:
            values = {leaf: tensor.values.clone() for leaf, tensor in inputs.tensors.items()}
            try:
                mask = call_by_name(where, inputs.scope(pair.defaults, values))
                masks[name] = mask.to(device, torch.bool).expand(shape)
            except Exception as error:
                raise DescriptionError(
                    f"the `where` of {name} gives no mask for the shape {tuple(shape)}: {error!r}"
                ) from error
    return masks


def _where(pair: Pair, name: str) -> Callable[..., torch.Tensor] | None:
    """A second derivative is unspecified where the gradient is, or the output, that it has the shape of."""
    if (own := pair.settings.output(name).where) is not None or not covers(SECOND, name):
        return own
    source = argument_of(name)
    return pair.settings.output(argument_of(source) if covers(UPSTREAM, source) else f"grad.{source}").where


def upstream_gradient(
    pair: Pair, inputs: Inputs, name: str, shape: Sequence[int], mask: torch.Tensor | None
) -> InputTensor:
    """An output's upstream gradient: exact in the swept dtype and its own, and zero outside `mask`."""
    swept = inputs.case.dtype
    tensor = inputs.upstream(name, tuple(shape), swept)
    values = tensor.values.to(pair.settings.output(name).dtype or swept)
    if mask is None:
        return replace(tensor, values=values)
    geometry = Geometry(dense_strides(shape)) if 0 in tensor.geometry.strides else tensor.geometry
    return InputTensor(values * mask.cpu(), geometry)


def call_manual_backward(
    backward: Callable[..., Any],
    pair: Pair,
    inputs: Inputs,
    tensors: Mapping[str, torch.Tensor],
    result: Any,
    upstream: Mapping[str, torch.Tensor],
) -> dict[str, Any]:
    """Return its gradients by argument. An unused output gets an upstream gradient of zeros."""
    zeros = {
        name: torch.zeros_like(leaf)
        for name, leaf in named_outputs(result).items()
        if name not in upstream and isinstance(leaf, torch.Tensor)
    }
    scope = inputs.scope(pair.defaults, tensors) | {
        "out": result,
        "grad_out": with_leaves(result, {**zeros, **upstream}),
    }
    return read_gradients(call_by_name(backward, scope), inputs.differentiable)
