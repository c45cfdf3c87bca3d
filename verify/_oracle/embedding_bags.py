"""`embedding_bag`, forward and backward, in terms of primitive ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
_MEAN, _MAX = 1, 2  # torch's numbers for the modes. 0 is the sum


@dataclass(frozen=True)
class _Entries:
    """The indices that are in a bag, and are no padding."""

    is_kept: torch.Tensor  # a mask over all indices
    rows: torch.Tensor  # of the table
    bags: torch.Tensor

    @classmethod
    def of(cls, indices: torch.Tensor, offsets: torch.Tensor, bags: int, padding_idx: int) -> "_Entries":
        places = torch.arange(len(indices), device=indices.device)
        owners = torch.searchsorted(offsets.long().contiguous(), places, right=True) - 1
        is_kept = (indices != padding_idx) & (owners < bags)
        return cls(is_kept, indices[is_kept].long(), owners[is_kept])

    def weighted(self, terms: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        return terms if weights is None else terms * weights[self.is_kept][:, None]


def _counts(indices: torch.Tensor, size: int) -> torch.Tensor:
    """How often each index below `size` occurs, as a column. At least 1, since it is a divisor."""
    return indices.new_zeros(size).index_add(0, indices, torch.ones_like(indices)).clamp(min=1)[:, None]


def _forward(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[torch.Tensor, ...]:
    zeros = table.new_zeros(len(offsets) - include_last_offset, table.shape[1])
    entries = _Entries.of(indices, offsets, len(zeros), padding_idx)
    terms = entries.weighted(table[entries.rows], per_sample_weights)
    if mode != _MAX:
        total = zeros.index_add(0, entries.bags, terms)
        return (total / _counts(entries.bags, len(zeros)) if mode == _MEAN else total,)
    bags = entries.bags[:, None].expand_as(terms)
    largest = zeros.scatter_reduce(0, bags, terms, "amax", include_self=False)
    # The first row that has it. Where the table has noise, so has that choice.
    places = torch.arange(len(terms), device=terms.device)[:, None]
    places = torch.where(terms == largest[entries.bags], places, len(terms))
    first = places.new_full(zeros.shape, len(terms)).scatter_reduce(0, bags, places, "amin")
    exact = indices.new_empty(0)  # for the two results that depend on no float
    return largest, exact, exact, torch.cat([entries.rows, entries.rows.new_zeros(1)])[first]


def _table_backward(
    gradient: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    offset2bag: torch.Tensor,
    bag_size: torch.Tensor,
    maximum_indices: torch.Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: torch.Tensor | None,
    padding_idx: int = -1,
) -> torch.Tensor:
    zeros = gradient.new_zeros(num_weights, gradient.shape[1])
    entries = _Entries.of(indices, offsets, len(gradient), padding_idx)
    if mode == _MAX:
        filled = entries.bags.unique()
        return zeros.scatter_add(0, maximum_indices[filled].long(), gradient[filled])
    if mode == _MEAN:
        gradient = gradient / _counts(entries.bags, len(gradient))
    total = zeros.index_add(0, entries.rows, entries.weighted(gradient[entries.bags], per_sample_weights))
    return total / _counts(entries.rows, num_weights) if scale_grad_by_freq else total


def _weights_backward(
    gradient: torch.Tensor,
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    offset2bag: torch.Tensor,
    mode: int,
    padding_idx: int = -1,
) -> torch.Tensor:
    entries = _Entries.of(indices, offsets, len(gradient), padding_idx)
    products = (gradient[entries.bags] * table[entries.rows]).sum(1)
    return gradient.new_zeros(len(indices)).masked_scatter(entries.is_kept, products)


_FORWARD = (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {
    **dict.fromkeys(_FORWARD, _forward),
    aten._embedding_bag_backward.default: _table_backward,
    aten._embedding_bag_per_sample_weights_backward.default: _weights_backward,
}
TERMS: dict[OpOverload, Callable[..., int]] = dict.fromkeys(
    _FORWARD, lambda table, indices, *rest: len(indices) * table.shape[1]
)
