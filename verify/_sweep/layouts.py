"""Memory layouts: where the elements of a tensor lie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

CONTIGUOUS = "contiguous"
EXPANDED = "expanded"
FAR = "far"  # the last row starts more than 2^31 elements after the first
SLICED = "sliced"  # a third of each row, as of a fused projection
KINDS_OF_PADDED = (FAR, SLICED)
LAYOUTS = (CONTIGUOUS, "transposed", "permuted", "stepped", "padded", "offset", EXPANDED)


@dataclass(frozen=True)
class Geometry:
    strides: tuple[int, ...]
    offset: int = 0  # in elements, from an aligned address


def layouts_for(rank: int) -> tuple[str, ...]:
    """The layouts that differ from each other at this rank."""
    needs = {"transposed": 2, "permuted": 3, "padded": 2, "stepped": 1, EXPANDED: 1}
    return tuple(layout for layout in LAYOUTS if rank >= needs.get(layout, 0))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def geometry(layout: str, shape: Sequence[int], seed: int = 0) -> Geometry:
    """`seed` picks the axes of an expanded tensor. A layout that the shape is too small for is dense."""
    rank, strides = len(shape), list(dense_strides(shape))
    if layout not in (*layouts_for(rank), *KINDS_OF_PADDED):
        return Geometry(tuple(strides))
    match layout:
        case "transposed":
            strides = _swapped(shape, rank - 2)
        case "permuted":
            strides = _swapped(shape, rank - 3)
        case "stepped":
            strides = [2 * stride for stride in strides]
        case "padded":  # half of the time, rows that were aligned stay so
            strides = list(dense_strides([*shape[:-1], shape[-1] + (3, 16)[seed % 2]]))
        case "sliced" if rank > 1:
            strides = list(dense_strides([*shape[:-1], 3 * shape[-1]]))
        case "expanded":
            long = [axis for axis in range(rank) if shape[axis] > 1]
            pick = seed % (len(long) + 1)
            spread = long[pick : pick + 1] or long  # all of them is what `.sum().backward()` sends
            stored = dense_strides([1 if axis in spread else size for axis, size in enumerate(shape)])
            strides = [0 if axis in spread else stride for axis, stride in enumerate(stored)]
        case "far":
            for axis in [axis for axis in range(rank) if shape[axis] > 2][:1]:
                strides[axis] = (2**31 // (shape[axis] - 1) + math.prod(shape) + 16) // 16 * 16
    return Geometry(tuple(strides), int(layout == "offset"))


def _swapped(shape: Sequence[int], axis: int) -> list[int]:
    order = [*range(axis), axis + 1, axis, *range(axis + 2, len(shape))]
    stored = dense_strides([shape[i] for i in order])
    return [stored[i] for i in order]
