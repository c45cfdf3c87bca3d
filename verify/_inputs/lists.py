"""The shape of each tensor in a `kv.TensorList`.

A case gives each dim one size. Where a dim varies along a list, that is its largest, and each position takes
its own from the case's seed. It depends on the dim and the position alone, so all lists agree on it, and a
shorter list starts as a longer one does.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import numpy as np

from kverify._describe.description import Description
from kverify._describe.shapes import NoSuchShape
from kverify._describe.specs import NUMEL
from kverify._inputs.tensors import rng_for

Sizes = Mapping[str, int]

# From the largest size and the power of two below it, which is a multiple of any smaller tile or chunk.
_SMALLER: tuple[Callable[[int, int, np.random.Generator], int], ...] = (
    lambda most, power, rng: power,
    lambda most, power, rng: power + 1,
    lambda most, power, rng: power - 1,
    lambda most, power, rng: 1,
    lambda most, power, rng: int(rng.integers(2, 9)),
    lambda most, power, rng: 1 << int(rng.integers(power.bit_length())),
    lambda most, power, rng: int(most ** rng.random()),
)
EVERY_KIND = len(_SMALLER) + 2  # the length from which a list has those, the largest and an empty one
_EARLY = 3  # positions, one of which has the largest sizes
_FACTORS = (2, 3, 4, 5, 7, 8, 16)


def list_shapes(
    description: Description,
    name: str,
    sizes: Sizes,
    leading: tuple[int, ...],
    seed: int,
    admits: Callable[[Sizes], bool],
) -> list[tuple[int, ...]]:
    """A position whose own sizes fit no tensor, or are not what `admits` takes, has the case's."""
    argument = description.arguments[name]
    assert argument.length is not None, "it is a list"
    assert argument.shape is not None, "a list has a shape"
    (length,) = argument.length.evaluate(sizes)
    largest = seed % max(min(length, _EARLY), 1)
    own = {dim: _smaller_sizes(description, dim, sizes[dim], seed) for dim in description.varying}
    others = [{**sizes, **{dim: next(each) for dim, each in own.items()}} for _ in range(length - 1)]
    positions = [each if admits(each) and _fits(description, each) else sizes for each in others]
    positions.insert(largest, sizes)
    shapes = [argument.shape.evaluate(each, leading) for each in positions[:length]]
    if argument.shape.text != NUMEL:
        return shapes
    rng = rng_for(seed, "ranks")
    return [_with_any_rank(elements, rng) for (elements,) in shapes]


def _smaller_sizes(description: Description, dim: str, most: int, seed: int) -> Iterator[int]:
    domain, rng = description.domains[dim], rng_for(seed, f"sizes of {dim}")
    power = 1 << max((most - 1).bit_length() - 1, 0)
    lists = [each for each in description.arguments.values() if each.length and dim in each.dims]
    may_be_empty = domain.admits_empty and all(each.may_be_empty for each in lists)
    while True:
        sizes = [min(domain.nearest(kind(most, power, rng)), most) for kind in _SMALLER]
        yield from map(int, rng.permutation([*sizes, 0 if may_be_empty else most]))


def _fits(description: Description, sizes: Sizes) -> bool:
    with suppress(NoSuchShape):
        for argument in description.arguments.values():
            if argument.length and argument.shape:
                argument.shape.evaluate(sizes)
        return True
    return False


def _with_any_rank(elements: int, rng: np.random.Generator) -> tuple[int, ...]:
    """A shape of up to four dims with so many elements."""
    rank, *picks = (int(each) for each in rng.integers(2**16, size=4))
    if elements == 1 and rank % 2:
        return ()
    shape: list[int] = []
    for pick in islice(picks, (0, 1, 1, 2, 3)[rank % 5]):
        factors = [each for each in _FACTORS if elements % each == 0] or [1]
        shape.append(factors[pick % len(factors)])
        elements //= shape[-1]
    return (*shape, elements)
