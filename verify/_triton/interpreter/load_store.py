"""Loads and stores. A block of pointers and a mask become checked accesses, the only way to touch memory."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from kverify._triton.interpreter import taint
from kverify._triton.interpreter.formats import Array, ElementFormat, format_of
from kverify._triton.interpreter.ir import Op
from kverify._triton.interpreter.memory import Region
from kverify._triton.interpreter.races import AccessKind, Conflict, Footprint
from kverify._triton.interpreter.state import Effect, Frame
from kverify._triton.interpreter.translation import Translation
from kverify._triton.interpreter.values import (
    CLEAN,
    Pointer,
    Tainted,
    Value,
    is_misaligned,
    marks_of,
    plain,
    tainted,
)
from kverify.errors import MemoryFault

_MASKED = "a masked load has no `other`. Its masked lanes are undefined, though a GPU happens to read 0"
_ORDERING = (
    "\n  To order them, the first needs tl.debug_barrier() and then an atomic that releases, and the second "
    'one that acquires.\n  sem="relaxed" and scope="cta" do neither.'
)


class Access:
    """The live lanes of a load, a store or an atomic that fall in one region, in a flat list."""

    def __init__(
        self,
        frame: Frame,
        op: Op,
        fmt: ElementFormat,
        kind: AccessKind,
        region: Region,
        pointer: Pointer,
        live: Array | None,
    ) -> None:
        self.frame, self.op, self.kind, self.region = frame, op, kind, region
        self.width = pointer.width
        self.shape = pointer.offsets.shape
        self.live = None if live is None else np.ravel(live)  # numpy is slow with a mask of several axes
        self.offsets = self.gather(pointer.offsets)
        if not region.holds_all(self.offsets, self.width):
            self._report_out_of_bounds()
        self.units = region.storage.elements(fmt)

    def gather(self, block: Array) -> Array:
        """The live lanes of a block."""
        lanes = (block if block.shape == self.shape else np.broadcast_to(block, self.shape)).reshape(-1)
        return lanes if self.live is None else lanes[self.live]

    def scatter(self, lanes: Array, background: Array | int) -> Array:
        """Undo `gather`."""
        if self.live is None:
            return lanes.reshape(self.shape)
        block = np.empty(self.shape, lanes.dtype)
        block[...] = background
        block.reshape(-1)[self.live] = lanes
        return block

    @cached_property
    def footprint(self) -> Footprint:
        programs = self.frame.programs[: self.shape[0]]
        lanes = self.gather(programs.reshape(-1, *(1,) * (len(self.shape) - 1)))
        return Footprint(self.region.storage, self.width, self.offsets, lanes)

    def describe(self, lane: int) -> str:
        return f"{self._subject(lane)} {self.region.element(int(self.offsets[lane]), self.width)}"

    def require_no_race(self, *kinds: AccessKind) -> None:
        """Fail if another program has touched one of these elements in one of these ways."""
        for kind in kinds:
            if conflict := self.frame.run.races.earlier(self.footprint, kind):
                raise self.race(conflict, 0)

    def race(self, conflict: Conflict, which: int, remark: str = "") -> MemoryFault:
        run, access = self.frame.run, self.describe(conflict.lanes[which])
        other = f"{run.program(int(conflict.others[which]))} {conflict.kind.value}{remark}"
        text = f"race between programs: {access}, which {other}, in no fixed order"
        return MemoryFault(run.message(self.op, text) + (_ORDERING if run.races.synchronises else ""))

    def require_no_thread_race(self, bits: Array | None = None) -> None:
        """Fail if another warp of the program has touched one of these elements. `bits` are to be stored."""
        threads, op = self.frame.run.threads, self.op
        if not threads.watches(self.region.storage, op):
            return
        block = op.operand_types[0].shape
        lanes = np.arange(math.prod(block), dtype=np.int32).reshape(1, *block)
        lanes = self.gather(lanes[(slice(None), *(slice(size) for size in self.shape[1:]))])
        changes = None if bits is None else self.units[self.footprint.index] != bits
        if race := threads.record(op, self.footprint, lanes, changes):
            lane, earlier = race
            verb = "read" if earlier.name == "tt.load" else "written"
            text = (
                f"race inside a program: {self.describe(lane)}, which another of its warps may not yet have"
            )
            advice = f"{earlier.where}\n  Put tl.debug_barrier() between the two."
            raise MemoryFault(f"{self.frame.run.message(op, f'{text} {verb}')}\n  after {advice}")

    def _subject(self, lane: int) -> str:
        return f"{self.frame.run.program(int(self.footprint.programs[lane]))} {self.kind.value}"

    def _report_out_of_bounds(self) -> None:
        run, region = self.frame.run, self.region
        outside = ~region.holds(self.offsets, self.width)
        if whole := run.rules.view_bases.get(region.storage.source):
            beyond = ~Region(region.name, region.storage, whole, None).holds(self.offsets, self.width)
            if not (outside & beyond).any():
                text = f"{self._first_fault(outside)}, but inside the tensor that {region.name} was cut from"
                run.warn(self.op, "outside a view", text)
                return
            outside &= beyond
        fault = MemoryFault(run.message(self.op, self._first_fault(outside)))
        fault.stray_read = region.name if self.kind is AccessKind.READ else None
        raise fault

    def _first_fault(self, outside: Array) -> str:
        """A description of the first lane that is out of bounds."""
        lane = int(outside.argmax())
        if is_misaligned(self.offsets[lane]):
            return f"{self._subject(lane)} {self.region.name} at a misaligned address"
        return f"{self._subject(lane)} {self.region.describe_outside(int(self.offsets[lane]), self.width)}"


def accesses(
    frame: Frame,
    op: Op,
    fmt: ElementFormat,
    kind: AccessKind,
    pointer: Pointer,
    mask: Array | None,
    *blocks: Array,
) -> Iterator[Access]:
    """One access for each region that live lanes fall in. Their shape also spans `blocks`."""
    if mask is not None:
        count = np.count_nonzero(mask)
        if not count:
            return
        mask = None if count == mask.size else mask
    frame.run.trace.reached.add(op)
    shape = pointer.offsets.shape
    for block in blocks if mask is None else (*blocks, mask):
        shape = tuple(map(max, shape, block.shape))
    regions = pointer.regions
    if len(regions) != 1 or regions[0].storage.may_be_written:
        shape = (len(frame.programs), *shape[1:])
    if shape != pointer.offsets.shape:
        pointer = pointer.at(np.broadcast_to(pointer.offsets, shape))
    if mask is not None and shape != mask.shape:
        mask = np.broadcast_to(mask, shape)
    if len(regions) == 1:
        yield Access(frame, op, fmt, kind, regions[0], pointer, mask)
    else:
        yield from _by_address(
            frame, op, fmt, kind, pointer, np.ones(shape, np.bool_) if mask is None else mask
        )


def addressed(frame: Frame, op: Op, pointer: Value, mask: Value) -> tuple[Pointer, Array | None]:
    """The pointer and the mask of an access, neither of which may be undefined where it counts."""
    mask = taint.defined(frame, op, mask, "a mask")
    return taint.defined(frame, op, pointer, "an address", mask), mask


def read(
    frame: Frame,
    op: Op,
    fmt: ElementFormat,
    pointer: Value,
    mask: Value,
    other: Value,
    *,
    racy: bool = False,
) -> Value:
    """Load a block. A `racy` load is one that is meant to see other programs' writes."""
    (pointer, in_pointer), (mask, in_mask) = map(taint.without_false_hints, (pointer, mask))
    pointer, mask = addressed(frame, op, pointer, mask)
    run = frame.run
    marks = None
    if type(other) is Tainted:
        other, marks = other.value, other.marks * ~mask
    elif other is None and mask is not None and not mask.all():
        marks = ~mask * taint.new_mark(run, op, taint.MASKED, lambda: _MASKED)
    for hinted in (in_mask, in_pointer if mask is None or in_pointer is None else in_pointer * mask):
        if hinted is not None:  # what such a lane loads is undefined too
            marks = hinted if marks is None else np.maximum(marks, hinted)
    result = np.zeros((1,) * pointer.offsets.ndim, fmt.held) if other is None else other
    if len(pointer.regions) == 1 and pointer.regions[0].name in run.rules.stray_reads:
        mask, result = _without_stray_lanes(frame, op, fmt, pointer, mask, result)
    for access in accesses(frame, op, fmt, AccessKind.READ, pointer, mask, result):
        if access.region.storage.may_be_written and run.rules.finds_races and not racy:
            access.require_no_race(AccessKind.UPDATE)
            if writers := run.races.record_read(access.footprint):
                raise access.race(writers, 0)
            access.require_no_thread_race()
        bits = access.units.take(access.offsets, mode="wrap")
        result = access.scatter(fmt.decode(bits), result)
        if (unwritten := unwritten_marks(access, bits)) is not None:
            marks = unwritten if marks is None else np.maximum(marks, unwritten)
    return result if marks is None else tainted(result, marks)


def _without_stray_lanes(
    frame: Frame, op: Op, fmt: ElementFormat, pointer: Pointer, mask: Array | None, other: Array
) -> tuple[Array | None, Array]:
    """A load's mask and `other`, such that lanes out of bounds get what a check's guards hold on a GPU."""
    try:
        list(accesses(frame, op, fmt, AccessKind.READ, pointer, mask))
    except MemoryFault as fault:
        frame.run.trace.stray_reads.setdefault(pointer.regions[0].name, str(fault))
        inside = pointer.regions[0].holds(pointer.offsets, pointer.width)
        live = np.ones_like(inside) if mask is None else mask
        guard = np.array(np.nan if other.dtype.kind == "f" else 0, other.dtype)
        return live & inside, np.where(live & ~inside, guard, other)
    return mask, other


def write(frame: Frame, op: Op, fmt: ElementFormat, pointer: Value, value: Value, mask: Value) -> None:
    pointer, mask = addressed(frame, op, pointer, mask)
    marks, value = marks_of(value), plain(value)
    for access in accesses(frame, op, fmt, AccessKind.WRITE, pointer, mask, value):
        bits = fmt.encode(access.gather(value))
        if marks is not CLEAN:
            bits = _with_undefined_lanes(access, bits, marks if mask is None else marks * mask)
        if frame.run.rules.finds_races:
            _tracked_write(access, bits)
        else:
            access.units[access.offsets] = bits
        frame.run.writes += 1


def synchronise(frame: Frame, op: Op, programs: Array, *, releases: bool, acquires: bool) -> None:
    """Let these programs release what they have done, or acquire what others have released."""
    races = frame.run.races
    if releases and races.synchronises:
        races.note_barrier(frame.run.threads.past_a_barrier(op, programs))
    races.synchronise(programs, releases=releases, acquires=acquires)


def unwritten_marks(access: Access, bits: Array) -> Array | None:
    """Marks for the lanes that found poison in memory, if any did."""
    region = access.region
    if not region.may_hold_poison(access.width) or not (found := bits == region.poison).any():
        return None

    def describe() -> str:
        return f"{access.describe(found.argmax())}, which was never written"

    mark = taint.new_mark(access.frame.run, access.op, taint.UNWRITTEN, describe, region.storage)
    return access.scatter(found * mark, 0)


def _by_address(
    frame: Frame, op: Op, fmt: ElementFormat, kind: AccessKind, pointer: Pointer, left: Array
) -> Iterator[Access]:
    width = pointer.width
    lanes = np.flatnonzero(left)
    addresses = pointer.offsets[left]
    while len(lanes):
        first = addresses[:1]
        candidates = pointer.regions or [frame.run.memory.region_at(int(first[0]) * width, width)]
        for region in filter(None, candidates):
            origin = region.storage.address // width
            if region.holds(first - origin, width)[0]:
                break
        else:
            left = np.zeros(left.shape, np.bool_)
            left.reshape(-1)[lanes] = True
            if not pointer.regions and (found := candidates[0]) and not is_misaligned(first)[0]:
                place = found.describe_outside(int(first[0]) - found.storage.address // width, width)
                raise MemoryFault(frame.run.message(op, f"{frame.program_at(left)} {kind.value} {place}"))
            names = " and ".join(region.name for region in pointer.regions) or "every live tensor"
            place = "a misaligned address" if is_misaligned(first)[0] else f"out of bounds of {names}"
            raise MemoryFault(frame.run.message(op, f"{frame.program_at(left)} {kind.value} {place}"))
        inside, live = region.holds(addresses - origin, width), np.zeros(left.shape, np.bool_)
        live.reshape(-1)[lanes[inside]] = True
        yield Access(frame, op, fmt, kind, region, Pointer((region,), pointer.offsets - origin, width), live)
        lanes, addresses = lanes[~inside], addresses[~inside]


def _tracked_write(access: Access, bits: Array) -> None:
    run, footprint = access.frame.run, access.footprint
    access.require_no_race(AccessKind.READ, AccessKind.UPDATE)
    _compare_writes(access, run.races.earlier(footprint, AccessKind.WRITE), bits)
    by_warps = run.races.synchronises and run.threads.note_store(access.op, footprint.programs)
    run.races.record(footprint, AccessKind.WRITE, by_warps=by_warps)
    access.require_no_thread_race(bits)
    access.units[footprint.index] = bits
    _compare_writes(access, run.races.simultaneous(footprint, AccessKind.WRITE), bits)


def _compare_writes(access: Access, conflict: Conflict | None, bits: Array) -> None:
    """Fail if two programs wrote different values to one element, and warn if they wrote the same."""
    if conflict is None:
        return
    differ = access.units[access.offsets[conflict.lanes]] != bits[conflict.lanes]
    if differ.any():
        raise access.race(conflict, int(differ.argmax()), " with another value")
    run = access.frame.run
    run.races.note_agreement(access.footprint, conflict)
    text = f"{access.describe(conflict.lanes[0])}, and so does {run.program(int(conflict.others[0]))}"
    run.warn(access.op, "same value", f"{text}. That is harmless only while their values are the same")


def _with_undefined_lanes(access: Access, bits: Array, marks: Array) -> Array:
    """The bits to store, after reporting undefined lanes. If that is no fault, unwritten ones stay poison."""
    run, region = access.frame.run, access.region
    worst = int(marks.max())
    carried = (
        taint.UNWRITTEN <= worst < taint.FALSE_HINT
        and run.rules.results_are_checked
        and run.causes[worst].storage is not region.storage
        and region.poison is not None
        and region.layout.width == access.width
    )
    taint.report(access.frame, access.op, marks, "a store", warn_only=carried)
    if not carried:
        return bits
    region.note_poison()
    return np.where(access.gather(marks) >= taint.UNWRITTEN, bits.dtype.type(region.poison), bits)


def _load(op: Op, _: Translation) -> Effect:
    fmt = format_of(op.result_types[0].element)
    volatile = op.attributes.get("isVolatile") == "true"

    def load(frame: Frame, pointer: Value, mask: Value = None, other: Value = None) -> list[Value]:
        if volatile:
            frame.run.races.synchronise(frame.programs, releases=False, acquires=True)
        return [read(frame, op, fmt, pointer, mask, other, racy=volatile)]

    return load


def _store(op: Op, translation: Translation) -> Effect:
    fmt = format_of(op.operand_types[1].element)
    # Kernels free locks and set flags with plain stores too.
    may_set_a_flag = translation.facts.may_wait and math.prod(op.operand_types[1].shape) == 1

    def store(frame: Frame, pointer: Value, value: Value, mask: Value = None) -> list[Value]:
        write(frame, op, fmt, pointer, value, mask)
        if may_set_a_flag:
            synchronise(frame, op, frame.programs, releases=True, acquires=False)
        return []

    return store


EFFECTS = {"tt.load": _load, "tt.store": _store}
