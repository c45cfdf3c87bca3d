"""Reads from a compiled kernel which warp has each lane of an access, and where barriers were added."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kverify._core.locations import Line
from kverify._triton.binding import KernelCall
from kverify._triton.compile import compiled_for_gpu
from kverify._triton.internals import LIBRARY
from kverify._triton.interpreter.analysis import BARRIERS
from kverify._triton.interpreter.formats import Array
from kverify._triton.interpreter.ir import Op, stack_at
from kverify._triton.interpreter.threads import Warps
from kverify._triton.lowering import Lowered
from kverify.errors import CompileError

_ACCESS = re.compile(
    r"\b(tt\.load|tt\.store|tt\.atomic_rmw) .* : "
    r"\(?tensor<([\dx]+)x!tt\.ptr<[^>]*>, (.*?)>(?:, tensor.*)? loc\((.*)\)$",
    re.M,
)
_SLICE = re.compile(r"#ttg\.slice<\{dim = (\d+), parent = (.*)\}>")
_INSTRUCTION = re.compile(
    r"^\s.*?(?:(?P<b>call .*(?:llvm\.nvvm\.barrier|bar\.sync ))"
    r"|(?P<a>\b(?:atom|red)\.[\w.:]*global|\batomicrmw .*addrspace\(1\))"
    r"|(?P<l>ld\.[\w.:]*global|\bload .*addrspace\(1\))"
    r"|(?P<s>st\.[\w.:]*global|\bstore .*addrspace\(1\)))"
    r".*?(?:!dbg (?P<location>!\d+).*)?$",
    re.M,
)
_BARRIER = "b"  # it and the next are the names of those groups
_EVENTS = {"tt.load": "l", "tt.store": "s", "tt.atomic_rmw": "a", "tt.atomic_cas": "a"}
_NODE = re.compile(r"^(!\d+) = (?:distinct )?!DI\w+\((.*)\)$", re.M)
_FIELD = re.compile(r'(\w+): "?((?<=")[^"]*|[^,"]+)')

_layouts: WeakKeyDictionary[Lowered, dict[str, "Layouts | None"]] = WeakKeyDictionary()


@dataclass(frozen=True)
class _Blocked:
    """A blocked layout. Along each axis, a warp has `span` lanes, and then the next of `warps` has."""

    span: list[int]
    warps: list[int]
    order: list[int]  # the axes, the fastest first
    sliced: list[int]  # the axes that the tensor lacks, the last to be removed first

    def whole(self, shape: tuple[int, ...]) -> list[int]:
        sizes = list(shape)
        for axis in self.sliced:
            sizes.insert(axis, 1)
        return sizes


class Layouts:
    """The layouts of one compiled kernel. An op of the runner's is found by its line and its shape."""

    def __init__(self, compiled: Any, ops: list[Op]) -> None:
        text = compiled.asm["ttgir"]
        aliases = dict(line.split(" = ", 1) for line in text.splitlines() if line.startswith("#"))
        self._layouts: dict[tuple[str, tuple[Line, ...], tuple[int, ...]], list[_Blocked | None]]
        self._layouts = defaultdict(list)
        for name, shape, encoding, location in _ACCESS.findall(text):
            key = name, tuple(stack_at(location, aliases, LIBRARY)), tuple(map(int, shape.split("x")))
            self._layouts[key].append(_blocked(encoding, aliases))
        self._events = _events_by_line(compiled.asm["llir"])
        for line in filter(None, (_line_of(op) for op in ops if op.name in BARRIERS)):
            self._events[line] = self._events[line].replace(_BARRIER, "")  # the runner meets these itself

    def warps_of(self, op: Op) -> Array | None:
        if not (shape := op.operand_types[0].shape):
            return np.zeros(1, np.int64)
        if (layout := self._layout(op)) is None:
            return None
        indices = np.indices(layout.whole(shape)).reshape(len(layout.warps), -1)
        warps = np.zeros(math.prod(shape), np.int64)
        for axis in reversed(layout.order):
            warps = warps * layout.warps[axis] + indices[axis] // layout.span[axis] % layout.warps[axis]
        return warps

    def is_replicated(self, op: Op) -> bool:
        if not (shape := op.operand_types[0].shape):
            return True
        layout = self._layout(op)
        sizes = zip(layout.whole(shape), layout.span, layout.warps, strict=True) if layout else ()
        return any(warps > 1 and size < span * warps for size, span, warps in sizes)

    def has_barrier(self, first: Op, between: Sequence[Op], last: Op) -> bool:
        if _BARRIER in self._events[None]:
            return True
        start, end = _line_of(first), _line_of(last)
        lines = {_line_of(op) for op in between}
        if start == end or first in between or last in between:
            return any(_BARRIER in self._events[line] for line in lines | {start, end})
        after = self._events[start].split(_EVENTS[first.name], 1)[-1]
        before = self._events[end].rsplit(_EVENTS.get(last.name, "?"), 1)[0]
        return _BARRIER in "".join([after, before, *(self._events[line] for line in lines - {start, end})])

    def _layout(self, op: Op) -> _Blocked | None:
        """None also if the compiler has made several accesses of it, in different layouts."""
        found = self._layouts.get((op.name, op.stack, op.operand_types[0].shape), [None])
        return found[0] if all(each == found[0] for each in found) else None


def warps_of(call: KernelCall, lowered: Lowered) -> Warps:
    """The warps of a launch. Its layouts depend on which arguments are aligned, which the IR does not."""

    def layouts() -> Layouts | None:
        known = _layouts.setdefault(lowered, {})
        if (key := repr([each for _, each in call.specialisation if isinstance(each, str)])) not in known:
            known[key] = None
            with suppress(CompileError):
                known[key] = Layouts(compiled_for_gpu(call, "sm_90"), lowered.kernel.ops)
        return known[key]

    return Warps(call.warps, layouts)


def _blocked(encoding: str, aliases: dict[str, str]) -> _Blocked | None:
    sliced = []
    while match := _SLICE.fullmatch(encoding := aliases.get(encoding, encoding)):
        sliced.append(int(match[1]))
        encoding = match[2]
    if not encoding.startswith("#ttg.blocked"):
        return None
    fields = {
        name: list(map(int, x.split(","))) for name, x in re.findall(r"(\w+) = \[([\d, ]+)\]", encoding)
    }
    span = [a * b for a, b in zip(fields["sizePerThread"], fields["threadsPerWarp"], strict=True)]
    return _Blocked(span, fields["warpsPerCTA"], fields["order"], sliced)


def _place(line: Line) -> tuple[str, int]:
    return os.path.basename(line.file), line.number


def _line_of(op: Op) -> tuple[str, int] | None:
    return _place(op.stack[0]) if op.stack else None


def _events_by_line(llvm: str) -> dict[tuple[str, int] | None, str]:
    """The barriers and accesses of LLVM's IR in order, a letter each, by the user's line."""
    nodes = {name: dict(_FIELD.findall(fields)) for name, fields in _NODE.findall(llvm)}

    def place(name: str | None) -> tuple[str, int] | None:
        if name not in nodes:
            return None
        location = nodes[name]
        file = nodes[nodes[location["scope"]]["file"]]
        path = os.path.join(file["directory"], file["filename"])
        if path.startswith(LIBRARY):
            return place(location.get("inlinedAt"))
        return _place(Line(path, int(location["line"]))) if location["line"] != "0" else None

    events: dict[tuple[str, int] | None, str] = defaultdict(str)
    for match in _INSTRUCTION.finditer(llvm):
        events[place(match["location"])] += next(letter for letter in "bals" if match[letter])
    return events
