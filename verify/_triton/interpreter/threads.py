"""Finds two warps of one program that touch one element, with no barrier between.

The runner moves a program's lanes in step, but a GPU runs each warp at its own pace. So each element
remembers the lane that last wrote it, and two that read it. Where another lane comes to it before a barrier,
the compiled kernel tells whether the two are in different warps, and whether the compiler has put a barrier
of its own between them. Most kernels never need that compile.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from kverify._triton.interpreter.analysis import WARP, WATCHED, Facts
from kverify._triton.interpreter.formats import Array
from kverify._triton.interpreter.ir import Op
from kverify._triton.interpreter.memory import Storage
from kverify._triton.interpreter.races import Footprint

_ACCESS, _PROGRAM, _LANE = range(3)  # the rows of shadow memory. Accesses count from 1


class CompiledLayouts(Protocol):
    """What the compiler has made of a kernel for a GPU."""

    def warps_of(self, op: Op) -> Array | None:
        """For each lane of a load or a store, the first warp that has it. None if that is not known."""

    def is_replicated(self, op: Op) -> bool:
        """Whether several warps have each lane."""

    def has_barrier(self, first: Op, between: Sequence[Op], last: Op) -> bool:
        """Whether the compiler has added a barrier after one access and before another."""


@dataclass(frozen=True)
class Warps:
    """How a launch's programs are split among threads."""

    count: int
    layouts: Callable[[], CompiledLayouts | None]  # compiles the kernel. None if it does not compile


class Threads:
    """The detector of one launch. `shared` are the storages that more than one op accesses."""

    def __init__(
        self, ops: Sequence[Op], facts: Facts, warps: Warps | None, shared: Collection[Storage], programs: int
    ) -> None:
        self._ops, self._facts, self._shared = ops, facts, shared
        self.warp_count = warps.count if warps else None
        self._warps = warps if warps and warps.count > 1 else None
        self._accesses: list[Op] = []
        self._shadows: dict[tuple[Storage, int, str], Array] = {}
        count = programs if self._warps and (shared or facts.synchronises) else 0
        self._barrier = np.zeros(count, np.int32)  # for each program, the last access before its last barrier
        self._wide_store = np.zeros(count, np.int32)  # and its last store by several warps

    def watches(self, storage: Storage, op: Op) -> bool:
        return self._warps is not None and storage in self._shared and op.name in WATCHED

    def note_barrier(self, programs: Array) -> None:
        if len(self._barrier):
            self._barrier[programs] = len(self._accesses)

    def note_store(self, op: Op, programs: Array) -> bool:
        """Note a store that a release may have to cover, and return whether several warps make it."""
        if self._warps is None or op.name != "tt.store" or _lanes(op) <= WARP:
            return False
        self._accesses.append(op)
        self._wide_store[programs] = len(self._accesses)
        return True

    def past_a_barrier(self, op: Op, programs: Array) -> Array:
        """Those programs in which all warps have finished their stores when one comes to `op`."""
        if self._warps is None:
            return programs
        last = self._wide_store[programs]
        is_open = last > self._barrier[programs]
        for number in np.unique(last[is_open]).tolist():
            if self._is_ordered(number, op):
                is_open &= last != number
        done: Array = programs[~is_open]
        return done

    def record(
        self, op: Op, footprint: Footprint, lanes: Array, changes: Array | None
    ) -> tuple[int, Op] | None:
        """Record a load, or a store that `changes` some elements. Returns a racing lane and its other op.

        An atomic must come after the stores before it, and is not recorded.
        """
        for table in ("written",) if changes is None else ("written", "read", "read before"):
            for number, mine, theirs in self._since_the_barrier(footprint, table):
                if changes is not None:
                    mine, theirs = mine[changes[mine]], theirs[changes[mine]]
                if len(mine) and (lane := self._racing(number, theirs, op, lanes[mine])) is not None:
                    return int(mine[lane]), self._accesses[number - 1]
        if op.name == "tt.atomic_rmw":
            return None
        self._accesses.append(op)
        shadow = self._shadow(footprint, "read" if changes is None else "written")
        if changes is None and shadow[_ACCESS][footprint.index].any():
            before = shadow[:, footprint.index]
            kept = np.flatnonzero((before[_ACCESS] != 0) & (before[_LANE] != lanes))
            if len(kept):
                self._shadow(footprint, "read before")[:, footprint.offsets[kept]] = before[:, kept]
        for row, value in zip(shadow, (len(self._accesses), footprint.programs, lanes), strict=True):
            row[footprint.index] = value
        return None

    def _since_the_barrier(self, footprint: Footprint, table: str) -> Iterator[tuple[int, Array, Array]]:
        """For each earlier access to these elements: its number, their places here, and its lanes."""
        shadow = self._shadows.get((footprint.storage, footprint.width, table))
        if shadow is None or not (numbers := shadow[_ACCESS][footprint.index]).any():
            return
        programs = footprint.programs
        is_open = (shadow[_PROGRAM][footprint.index] == programs) & (numbers > self._barrier[programs])
        places = np.flatnonzero(is_open)
        numbers, lanes = numbers[places], shadow[_LANE][footprint.index][places]
        if len(places) and (numbers == numbers[0]).all():
            yield int(numbers[0]), places, lanes
        else:
            yield from ((n, places[numbers == n], lanes[numbers == n]) for n in np.unique(numbers).tolist())

    def _racing(self, number: int, theirs: Array, op: Op, mine: Array) -> int | None:
        """The first of the lanes `mine` that races with its counterpart in access `number`."""
        assert self._warps is not None, "one warp has no race"
        earlier = self._accesses[number - 1]
        # Each warp that has a copy of a lane loads it, but only the first one stores it.
        loads = [
            each for each in (earlier, op) if each.name == "tt.load" and each.results[0] in self._facts.spread
        ]
        loads = [each for each in loads if _lanes(each) < self._warps.count * WARP]
        is_alike = earlier.operand_types[0].shape == op.operand_types[0].shape and (theirs == mine).all()
        in_one_warp = max(_lanes(earlier), _lanes(op)) == 1
        if (not loads and (is_alike or in_one_warp)) or self._is_ordered(number, op):
            return None
        layouts = self._warps.layouts()
        assert layouts is not None, "else the two count as ordered"
        first, second = layouts.warps_of(earlier), layouts.warps_of(op)
        if first is None or second is None:
            return None
        differ = (first[theirs] != second[mine]) | any(map(layouts.is_replicated, loads))
        return int(differ.argmax()) if differ.any() else None

    def _is_ordered(self, number: int, op: Op) -> bool:
        """Whether a barrier of the compiler's may lie between access `number` and `op`."""
        assert self._warps is not None, "one warp has no race"
        between = self._between(number, op)
        if any(map(_joins_the_warps, between)):
            return True
        layouts = self._warps.layouts()
        return layouts is None or layouts.has_barrier(self._accesses[number - 1], between, op)

    def _between(self, number: int, op: Op) -> Sequence[Op]:
        """The ops that may have run from access `number` to `op`. A whole trip includes the two."""
        ran = [*self._accesses[number - 1 :], op]
        places = {each: self._ops.index(each) for each in set(ran)}
        first, last = places[ran[0]], places[op]
        if first < last and all(first <= places[each] <= last for each in ran) and ran.count(op) == 1:
            return self._ops[first + 1 : last]
        loops = [each for each in self._ops if each.name in ("scf.for", "scf.while")]
        around = [loop for loop in loops if places.keys() <= set(loop.walk())]
        if not around:
            return self._ops
        body = list(around[-1].walk())  # of the innermost
        is_direct = {ran[0], op} <= {each for region in around[0].regions for each in region[0].ops}
        if is_direct and last < first and ran.count(op) == ran.count(ran[0]) == 1:  # in the next trip
            return [*body[body.index(ran[0]) + 1 :], *body[: body.index(op)]]
        return body

    def _shadow(self, footprint: Footprint, table: str) -> Array:
        key = (footprint.storage, footprint.width, table)
        if key not in self._shadows:
            self._shadows[key] = np.zeros((3, footprint.storage.nbytes // footprint.width), np.int32)
        return self._shadows[key]


def _lanes(access: Op) -> int:
    return math.prod(access.operand_types[0].shape)


def _joins_the_warps(op: Op) -> bool:
    """Whether an op goes through shared memory in all but the smallest blocks, which saves the compile."""
    return op.name == "tt.dot" or (op.name == "tt.reduce" and not op.result_types[0].shape)
