"""Cases with the sizes that models have, for the paths that a kernel takes only when everything lines up.

Such a path needs several sizes to be round, or equal, at once. Pairs of levels seldom lead there, and a
wrapper that copies every other input hides whatever the kernel does with strides.
"""

import itertools
from collections.abc import Iterator, Mapping

from kverify._sweep.case import Case
from kverify._sweep.layouts import SLICED
from kverify._sweep.space import RANK, Space

_ROUND = (64, 32, 128)
_ODD = (5, 3, 2)
_EQUAL = (64, 256)


def aligned_cases(space: Space, template: Case) -> Iterator[tuple[Case, list[str]]]:
    """Each with the dims that should keep their size if the case is too large."""
    outer = [name for name in space.domains if name not in space.innermost]
    inner = [name for name in space.domains if name in space.innermost]
    # One tensor alone lies otherwise in memory, with its rows still dense and aligned.
    apart = [
        {name: layout}
        for name, layouts in space.layouts.items()
        for layout, kin in ((SLICED, "padded"), ("permuted", "permuted"))
        if kin in layouts
    ]
    for turn, layouts in enumerate(apart):
        sizes = dict(zip(outer, itertools.cycle(_ODD))) | dict.fromkeys(inner, _ROUND[turn % len(_ROUND)])
        yield _case(space, template, sizes, layouts, turn), inner
    # No block is ragged, and the sizes are equal: in two outer dims at a time, as for queries and keys.
    pairs = list(itertools.combinations(outer, min(len(outer), 2)))
    for turn in range(max([len(_EQUAL), *space.listed.values()]) if len(pairs) == 1 else len(_EQUAL)):
        for pair in pairs:
            sizes = dict.fromkeys(outer, 2) | dict.fromkeys([*inner, *pair], _EQUAL[turn % len(_EQUAL)])
            yield _case(space, template, sizes, {}, turn + 1), [*inner, *pair]


def _case(
    space: Space, template: Case, sizes: Mapping[str, int], layouts: Mapping[str, str], turn: int
) -> Case:
    """The options take their choices in turn. The values are the plainest that each tensor may have."""
    options = {name: choice for name, choice in space.choices(turn).items() if name not in layouts}
    return space.assemble(
        template,
        {name: space.domains[name].nearest(size) for name, size in sizes.items()},
        int(space.factors.get(RANK, (0,))[:2][-1]),
        {name: allowed[0] for name, allowed in space.layouts.items()} | dict(layouts),
        {name: patterns[0] for name, patterns in space.patterns.items()},
        options,
    )
