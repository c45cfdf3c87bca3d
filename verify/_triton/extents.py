"""How far a call's launches went: the programs along each grid axis, and the trips of each loop."""

import linecache
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from kverify._triton.lowering import Lowered
from kverify._triton.machine.ir import Line, Op
from kverify._triton.machine.state import Trace

_RANGE_LOOP = re.compile(r"\s*for \w+ in (?:\w+\.)*range\(")


@dataclass(frozen=True)
class Site:
    """A grid axis that a kernel reads, or one of its loops."""

    kernel: str
    axis: int | None = None
    stack: tuple[Line, ...] = ()  # a loop's line, then those of the calls that lead to it


@dataclass(frozen=True)
class Extent:
    """The most programs along an axis, or the most trips that one program made of a loop."""

    count: int
    # What a loop's count came from, which changes with a size before the count does: the distance between
    # its bounds or, if those are constexprs, the kernel's specialisation. None where the count tells as much.
    source: int | str | None = None


@dataclass(frozen=True)
class Extents:
    """The extents of all launches of one call."""

    sites: Mapping[Site, Extent] = field(default_factory=dict)
    tile: int = 0  # the longest edge of any block
    configs: int = 0  # the most that an autotuner had to choose from


@dataclass(frozen=True)
class _Outline:
    """What one specialisation's IR has that can go round."""

    axes: frozenset[int]
    loops: tuple[Op, ...]
    folded: tuple[Line, ...]  # loops of at most one trip, which the compiler has dissolved
    tile: int


@lru_cache(maxsize=1024)
def _outline(lowered: Lowered) -> _Outline:
    ops = [op for function in lowered.functions.values() for op in function.walk()]
    loops = tuple(op for op in ops if op.name in ("scf.for", "scf.while") and op.stack)
    kept = {op.stack[0] for op in loops}
    folded = tuple(
        each.lines[0]
        for each in lowered.statements
        if each.lowered
        and kept.isdisjoint(each.lines)
        and _RANGE_LOOP.match(linecache.getline(*each.lines[0]))
    )
    return _Outline(
        frozenset(op.integer("axis") for op in ops if op.name == "tt.get_program_id"),
        loops,
        folded,
        max((size for op in ops for type_ in op.result_types for size in type_.shape), default=1),
    )


def _found(lowered: Lowered, trace: Trace) -> Iterator[tuple[Site, Extent]]:
    outline, name = _outline(lowered), lowered.name
    yield from ((Site(name, axis), Extent(trace.grid[axis])) for axis in sorted(outline.axes))
    yield from ((Site(name, stack=(line,)), Extent(1, lowered.key)) for line in outline.folded)
    for loop in outline.loops:
        if loop.stack in trace.loops:
            trips, distance = trace.loops[loop.stack]
            extent = Extent(trips, distance if distance > trips else None)
            # Also under its line alone, which is all that is known of it where it is folded.
            yield from ((Site(name, stack=stack), extent) for stack in (loop.stack, loop.stack[:1]))


def extents_of(traces: Mapping[Lowered, Trace], configs: int) -> Extents:
    """A loop that no program reached has no extent."""
    sites: dict[Site, Extent] = {}
    for lowered, trace in traces.items():
        for site, extent in _found(lowered, trace):
            if site not in sites or extent.count > sites[site].count:
                sites[site] = extent
    return Extents(sites, max((_outline(lowered).tile for lowered in traces), default=0), configs)
