"""The state of a launch in progress, and of a batch of its programs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from kverify._core.locations import Line
from kverify._torch.wide_copies import WideCopies
from kverify._triton.interpreter.analysis import Facts
from kverify._triton.interpreter.formats import Array
from kverify._triton.interpreter.ir import Block, Op
from kverify._triton.interpreter.memory import LaunchMemory, Layout, Storage
from kverify._triton.interpreter.races import Races
from kverify._triton.interpreter.threads import Threads
from kverify._triton.interpreter.values import Value, rows_of


@dataclass
class Trace:
    """The warnings, coverage and extents that one specialisation's launches have shown so far."""

    warnings: dict[tuple[str, str], str] = field(default_factory=dict)  # the first of each kind and line
    reached: set[Block | Op] = field(default_factory=set)  # blocks entered, and accesses with a live lane
    tf32: bool = False
    narrow_sums: bool = False
    stray_reads: dict[str, str] = field(default_factory=dict)  # by pointer: the first that was let pass
    grid: tuple[int, ...] = (0, 0, 0)  # the most programs along each axis
    # By a loop's stack of lines: the most trips of one program, and the longest distance between its bounds.
    loops: dict[tuple[Line, ...], tuple[int, int]] = field(default_factory=dict)

    def note_grid(self, grid: Sequence[int]) -> None:
        self.grid = tuple(map(max, self.grid, grid))

    def note_loop(self, op: Op, trips: int, distance: int = 0) -> None:
        most, longest = self.loops.get(op.stack, (0, 0))
        self.loops[op.stack] = max(most, trips), max(longest, distance)


@dataclass(frozen=True)
class LaunchRules:
    """How a grid is run, and which faults are only warnings."""

    # The tensors that the caller took views of. An access outside a view but inside these is a warning.
    view_bases: Mapping[torch.UntypedStorage, Layout] = field(default_factory=dict)
    # The caller will look for poison in the results, so it may be carried from one buffer to another.
    results_are_checked: bool = False
    batched: bool = True
    stray_reads: Collection[str] = ()  # the pointers from which a read out of bounds gives NaN, or 0
    copies: WideCopies | None = None  # those of an unrounded run, whose kernels are widened

    @property
    def finds_races(self) -> bool:
        """Not in an unrounded run that comes after the real one."""
        return self.copies is None or self.copies.spans_a_test


class Cause(NamedTuple):
    """Why some lanes are undefined."""

    op: Op
    text: str
    storage: Storage | None  # where never-written memory was read


@dataclass
class LaunchState:
    """The state of one attempt at a launch, which all its batches share."""

    kernel_name: str
    grid: tuple[int, int, int]
    memory: LaunchMemory
    races: Races
    threads: Threads
    facts: Facts
    rules: LaunchRules
    trace: Trace
    loop_budget: int
    writes: int = 0  # grows whenever memory may have changed
    causes: dict[int, Cause] = field(default_factory=dict)  # by mark
    printed: list[str] = field(default_factory=list)

    def program(self, number: int) -> str:
        x, y, z = self.grid
        ids = (number % x, number // x % y, number // (x * y))
        shown = ids if z > 1 else ids[:2] if y > 1 else ids[0]
        return f"program {shown}"

    def note_barrier(self, programs: Array) -> None:
        self.races.note_barrier(programs)
        self.threads.note_barrier(programs)

    def message(self, op: Op, text: str) -> str:
        return f"{self.kernel_name}: {text}\n  {op.where}"

    def warn(self, op: Op, kind: str, text: str) -> None:
        self.trace.warnings.setdefault((kind, op.where), self.message(op, text))


class Frame(dict[int, Value]):
    """The variables of a batch of programs. A subset of a batch fetches its share of them on first use."""

    __slots__ = ("_parent", "_rows", "programs", "run")
    _parent: "Frame"
    _rows: Array

    def __init__(self, run: LaunchState, programs: Array) -> None:
        self.run = run
        self.programs = programs

    def subset(self, rows: Array) -> "Frame":
        frame = Frame(self.run, self.programs[rows])
        frame._parent, frame._rows = self, rows
        return frame

    def __missing__(self, name: int) -> Value:
        value = self[name] = rows_of(self._parent[name], self._rows)
        return value

    def program_at(self, lanes: Array) -> str:
        """The name of the first program that has a true lane."""
        return self.run.program(int(self.programs[np.argwhere(lanes)[0][0]]))


# A translated region: from a frame and the region's arguments to what it yields.
Body = Callable[[Frame, Sequence[Value]], Sequence[Value]]
# A translated op that needs its frame: from that and the operands to the results.
Effect = Callable[..., Sequence[Value]]
