"""The two phases of the attention residuals as PyTorch, under `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_DENSE = torch.contiguous_format


def _logits(x: torch.Tensor, query: torch.Tensor, eps: float) -> torch.Tensor:
    return (x * query).sum(-1, keepdim=True) * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)


def _mix(values: torch.Tensor, queries: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    wide = values.float()
    logits = _logits(wide, queries.float()[:, None, None], eps)
    return (logits.softmax(1) * wide).sum(1).to(values.dtype), logits.logsumexp(1)[..., 0]


def _merge(
    partial: torch.Tensor, query: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, eps: float
) -> torch.Tensor:
    wide = partial.float()
    share = torch.sigmoid(_logits(wide, query.float(), eps) - lse[:, None])
    return torch.lerp(out.float(), wide, share).to(out.dtype)


@functools.cache
def _compiled(phase: Callable[..., Any]) -> Callable[..., Any]:
    """On first use, since `torch.compile` takes seconds to import."""
    return torch.compile(phase, dynamic=True)


class _Bare(torch.autograd.Function):
    """The same memory as a tensor that is no view. torch would compile again for each new kind of base."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        """If the anchor requires a gradient, so does the result."""
        return x.detach() if x.is_contiguous() and x.storage_offset() == 0 else x.clone(memory_format=_DENSE)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def _call(phase: Callable[..., Any], tensors: list[torch.Tensor], eps: float) -> Any:
    """Each new kind of call costs a compile, so all but a few are made alike. One row is not worth any."""
    if min(tensors[0].shape[-2:]) <= 1:
        return phase(*tensors, eps)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    tensors = [_Bare.apply(x, torch.empty(0, requires_grad=trains)) for x in tensors]
    for x in tensors:  # or else sizes that happen to be equal are taken for one
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim)))
    with torch.set_grad_enabled(trains):
        return _compiled(phase)(*tensors, eps)


def phase1(values: torch.Tensor, queries: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    out, lse = _call(_mix, [values.flatten(1, 2), queries], eps)
    return out.unflatten(1, values.shape[1:3]), lse.unflatten(1, values.shape[1:3])


def phase2(
    partial: torch.Tensor, query: torch.Tensor, out: torch.Tensor, lse: torch.Tensor, eps: float
) -> torch.Tensor:
    merged: torch.Tensor = _call(
        _merge, [partial.flatten(0, 1), query, out.flatten(0, 1), lse.flatten()], eps
    )
    return merged.view(out.shape)
