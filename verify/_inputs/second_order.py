"""Second derivatives, as the kernel and the reference both take them.

With `g = grad(out, x, grad_out, create_graph=True)` and a random direction `w` for each gradient, they are
the derivatives of `sum(w * g)` with respect to each input and to each upstream gradient.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from kverify._core.names import GRAPHED, SECOND, UPSTREAM
from kverify._describe.pair import Pair
from kverify._inputs.tensors import Inputs
from kverify._inputs.upstream_gradients import specified_masks, upstream_gradient

Tensors = Mapping[str, torch.Tensor]


def with_directions(pair: Pair, inputs: Inputs) -> Inputs:
    """The inputs with a direction for each gradient, if the check asks for second derivatives."""
    if pair.settings.grad_order < 2 or inputs.case.dry:
        return inputs
    wanted = {name: tensor.values for name, tensor in inputs.tensors.items() if tensor.requires_grad}
    shapes = {f"grad.{name}": values.shape for name, values in wanted.items()}
    masks = specified_masks(pair, inputs, shapes, torch.device("cpu"))
    directions = {}
    for name, values in wanted.items():
        if (gradient := f"grad.{name}") not in inputs.case.unused:
            drawn = upstream_gradient(pair, inputs, gradient, values.shape, masks.get(gradient))
            directions[name] = replace(drawn, values=drawn.values.to(values.dtype))
    return replace(inputs, directions=directions)


def differentiates_upstream(inputs: Inputs) -> bool:
    """Whether the upstream gradients require a gradient. That of a network's last layer does not."""
    return UPSTREAM not in inputs.case.frozen


def graphed_gradients(outputs: Tensors, leaves: Tensors, upstream: Tensors) -> dict[str, torch.Tensor]:
    """The gradients by argument, each with its own graph. Those that are None are left out."""
    roots, sent = [outputs[name] for name in upstream], list(upstream.values())
    found = torch.autograd.grad(roots, list(leaves.values()), sent, create_graph=True, allow_unused=True)
    return {name: gradient for name, gradient in zip(leaves, found, strict=True) if gradient is not None}


def second_derivatives(
    gradients: Tensors, directions: Tensors, leaves: Tensors, upstream_leaves: Tensors
) -> dict[str, torch.Tensor]:
    """By their names in the report, with zeros where no graph leads. The graphed `gradients` come along."""
    sources = {**leaves, **{f"grad.{name}": leaf for name, leaf in upstream_leaves.items()}}
    flowing = [name for name in directions if name in gradients and gradients[name].requires_grad]
    found: tuple[torch.Tensor | None, ...] = (None,) * len(sources)
    if flowing:
        roots, sent = [gradients[name] for name in flowing], [directions[name] for name in flowing]
        found = torch.autograd.grad(roots, list(sources.values()), sent, allow_unused=True)
    named = {f"{GRAPHED}.{name}": (gradients.get(name), leaf) for name, leaf in leaves.items()}
    named |= {f"{SECOND}.{name}": (x, sources[name]) for name, x in zip(sources, found, strict=True)}
    # torch may give a tensor of zeros that has no memory.
    return {
        name: torch.zeros_like(like) if x is None or x._is_zerotensor() else x.detach()
        for name, (x, like) in named.items()
    }
