"""Which elements of each result are specified, and the gradients that are sent back into them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from kverify._describe.calls import call_by_name
from kverify._describe.pair import Pair
from kverify._sweep.layouts import Geometry, dense_strides
from kverify._sweep.placing import Inputs, Placed
from kverify.errors import DescriptionError


def masks_of(
    pair: Pair, inputs: Inputs, shapes: Mapping[str, Sequence[int]], device: torch.device
) -> dict[str, torch.Tensor]:
    """The specified elements, of the tensors that have others too."""
    masks = {}
    for name, shape in shapes.items():
        if (where := pair.settings.output(name).where) is not None:
            values = {leaf: placed.values.clone() for leaf, placed in inputs.tensors.items()}
            try:
                mask = call_by_name(where, inputs.scope(pair.defaults, values))
                masks[name] = mask.to(device, torch.bool).expand(shape)
            except Exception as error:
                raise DescriptionError(
                    f"the `where` of {name} gives no mask for the shape {tuple(shape)}: {error!r}"
                ) from error
    return masks


def upstream_of(
    pair: Pair, inputs: Inputs, name: str, shape: Sequence[int], mask: torch.Tensor | None
) -> Placed:
    """Values that the swept dtype and the output's own can hold, and zeros where it is unspecified."""
    swept = inputs.case.dtype
    placed = inputs.upstream(name, tuple(shape), swept)
    values = placed.values.to(pair.settings.output(name).dtype or swept)
    if mask is None:
        return replace(placed, values=values)
    geometry = Geometry(dense_strides(shape)) if 0 in placed.geometry.strides else placed.geometry
    return Placed(values * mask.cpu(), geometry)
