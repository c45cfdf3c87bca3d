"""Finds where a custom backward pass leaves autograd's graph, to explain a wrong second derivative.

A gap alone is no fault: the mask that a ReLU saves is rightly a constant.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from kverify._torch.dtypes import dtype_name

_ONCE_DIFFERENTIABLE = "torch::autograd::Error"  # the node that this decorator puts behind each gradient


@dataclass
class GraphGaps:
    """What the backward passes of one call keep from autograd, in words."""

    cuts: list[str] = field(default_factory=list)  # gradients that are computed outside the graph
    constants: list[str] = field(default_factory=list)  # saved floats that have no history
    functions: list[str] = field(default_factory=list)  # the `autograd.Function`s that those passes call


def nodes_behind(tensors: Sequence[torch.Tensor]) -> set[Any]:
    """The autograd nodes that these tensors come from."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def functions_behind(outputs: Sequence[torch.Tensor]) -> list[Any]:
    """The nodes of each `autograd.Function` that these outputs come from, in the backward pass's order."""
    functions: list[Any] = [node for node in nodes_behind(outputs) if isinstance(node, BackwardCFunction)]
    return sorted(functions, key=lambda node: -node._sequence_nr())


def watch_gaps(
    outputs: Sequence[torch.Tensor], given: Collection[torch.Tensor], launches: Callable[[], int]
) -> GraphGaps:
    """The gaps behind these outputs. Its `cuts` are filled in by a backward pass with `create_graph=True`."""
    gaps = GraphGaps()
    for node in functions_behind(outputs):
        gaps.constants += _constants(node, given)
        _watch(node, launches, gaps)
    return gaps


def _name(node: Any) -> str:
    return str(node.name()).removesuffix("Backward")


def _constants(node: Any, given: Collection[torch.Tensor]) -> Iterator[str]:
    held = {f"ctx.{name}": value for name, value in vars(node).items()}
    if not any(each is not None and each.unpack_hook for each in node._raw_saved_tensors):
        try:
            held |= {f"ctx.saved_tensors[{index}]": x for index, x in enumerate(node.saved_tensors)}
        except RuntimeError:  # the backward pass will raise the same
            return
    for place, x in held.items():
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        if is_float and x.grad_fn is None and not any(x is each for each in given):
            yield f"{place} of {_name(node)}, {dtype_name(x.dtype)} {tuple(x.shape)}"


def _watch(node: Any, launches: Callable[[], int], gaps: GraphGaps) -> None:
    name, start = _name(node), [0, 0]  # the launches, and autograd's nodes, before this one's backward

    def before(_: Any) -> None:
        start[:] = launches(), torch._C._autograd._get_sequence_nr()

    def after(returned: Sequence[torch.Tensor | None], received: Sequence[torch.Tensor | None]) -> None:
        if not torch.is_grad_enabled():
            return
        gradients = [x for x in returned if x is not None]
        own = [each for each in nodes_behind(gradients) if each._sequence_nr() >= start[1]]
        functions = sorted(_name(each) for each in own if isinstance(each, BackwardCFunction))
        gaps.functions += functions
        if any(each.name() == _ONCE_DIFFERENTIABLE for each in own):
            gaps.cuts.append(f"{name}.backward is marked @once_differentiable")
        elif launches() > start[0] and not functions:
            gaps.cuts.append(f"{name}.backward launches a Triton kernel, which autograd cannot see into")
        elif any(x is not None and x.requires_grad for x in received) and not all(
            x.requires_grad for x in gradients
        ):
            gaps.cuts.append(
                f"{name}.backward returns a gradient with no grad_fn, as after detach(), under no_grad or "
                "from a raw kernel"
            )

    node.register_prehook(before)
    node.register_hook(after)
