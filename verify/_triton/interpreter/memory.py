"""The memory that a launch may touch: storages, and the views of them that it was given."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from weakref import WeakSet

import numpy as np
import torch

from kverify._torch.guarded_views import GUARDED_VIEWS
from kverify._torch.poison import POISON_BITS
from kverify._torch.wide_copies import WideCopies, flat_view
from kverify._triton.interpreter.formats import Array, ElementFormat, bits_of_width

# Storages whose address was asked for, as it is to build a pointer table. It saves a search of the heap.
ADDRESSED: WeakSet[torch.UntypedStorage] = WeakSet()


@dataclass(frozen=True)
class Layout:
    """Where a view's elements lie in its storage. `start` and `strides` count elements."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.itemsize)

    def extent(self) -> tuple[int, bool]:
        """How many elements lie from the first to the last, and whether some may not be the view's."""
        if 0 in self.shape:
            return 0, False
        span, gaps = 1, False
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            gaps |= size > 1 and stride > span
            span += stride * (size - 1)
        return span, gaps

    def coverage(self, nbytes: int, width: int) -> Array:
        """For each unit of `width` bytes in a storage, whether all of it belongs to the view."""
        unit = min(width, self.width)
        scale = self.width // unit
        owned = np.zeros(nbytes // unit, np.bool_)
        if 0 not in self.shape:
            strides = (*(stride * scale for stride in self.strides), 1)
            np.ndarray((*self.shape, scale), np.bool_, owned, self.start * scale, strides)[...] = True
        group = width // unit
        if group == 1:
            return owned
        return np.asarray(owned[: len(owned) // group * group].reshape(-1, group).all(axis=1))

    def index(self, offset: int) -> tuple[int, ...] | None:
        """The index of the element that lies `offset` elements after the first, if one is found."""
        index = [0] * len(self.shape)
        for axis in sorted(range(len(index)), key=lambda axis: -self.strides[axis]):
            if self.strides[axis] and offset > 0:
                index[axis] = min(offset // self.strides[axis], self.shape[axis] - 1)
                offset -= index[axis] * self.strides[axis]
        return tuple(index) if offset == 0 and 0 not in self.shape else None


class Storage:
    """A torch storage as numpy sees it. One that lives on a GPU is copied, until `write_back`."""

    def __init__(self, source: torch.UntypedStorage) -> None:
        self.source = source
        self.address = source.data_ptr()
        self.nbytes = source.nbytes()
        self.may_be_written = False
        self._host = source if source.device.type == "cpu" else source.cpu()
        self._units: dict[int, Array] = {}
        self._saved: list[tuple[Array, Array]] = []  # memory, and what it held

    def units(self, width: int) -> Array:
        """The storage's own memory, as integers of `width` bytes."""
        if width not in self._units:
            interface = {
                "version": 3,
                "data": (self._host.data_ptr(), False),
                "shape": (self.nbytes // width,),
                "typestr": bits_of_width(width).str,
            }
            memory = SimpleNamespace(__array_interface__=interface, owner=self._host)
            self._units[width] = np.asarray(memory) if self.nbytes else np.empty(0, bits_of_width(width))
        return self._units[width]

    def elements(self, fmt: ElementFormat) -> Array:
        """The bits that an access of this type reads and writes."""
        return self.units(fmt.width)

    def save(self) -> None:
        self._saved.append((self.units(1), self.units(1).copy()))

    def undo(self) -> None:
        """Undo all writes since `save`, if that was called."""
        for memory, original in self._saved:
            memory[:] = original

    def write_back(self) -> None:
        if self.may_be_written and self._host is not self.source:
            self.source.copy_(self._host)


class WideStorage(Storage):
    """A storage in an unrounded run, whose floats are read from and written to its float64 copy."""

    def __init__(self, source: torch.UntypedStorage, copies: WideCopies) -> None:
        super().__init__(source)
        self._copies = copies
        self._wide: dict[torch.dtype, torch.Tensor] = {}  # the copy on the host, once it has been accessed
        self._as_bits = False

    def elements(self, fmt: ElementFormat) -> Array:
        if (dtype := fmt.nominal) is None:
            self._as_bits = True
            return self.units(fmt.width)
        if dtype not in self._wide:
            self._wide[dtype] = wide = self._copies.flat(self.source, dtype).cpu()
            if self._saved:
                self._saved.append((wide.numpy(), wide.numpy().copy()))
        return self._wide[dtype].numpy().view(np.int64)

    def write_back(self) -> None:
        super().write_back()
        if self._as_bits and self.source in self._copies:
            self._copies.note_inexact("it reads a float's bits")
            if self.may_be_written and not self._wide:
                self._copies.forget(self.source)
        for dtype, wide in self._wide.items() if self.may_be_written else ():
            self._copies.flat(self.source, dtype).copy_(wide)
            flat_view(self.source, dtype).copy_(wide)


class Region:
    """A tensor argument: the part of a storage that pointers derived from it may reach."""

    def __init__(self, name: str, storage: Storage, layout: Layout, dtype: torch.dtype | None) -> None:
        self.name = name
        self.storage = storage
        self.layout = layout
        span, self._has_gaps = layout.extent()
        self._first_byte = layout.start * layout.width
        self._end_byte = min(self._first_byte + span * layout.width, storage.nbytes)
        self._coverage: dict[int, Array] = {}
        self.poison: int | None = None
        # Real data holds a short integer's poison pattern too often for it to prove anything.
        if dtype is not None and (dtype.is_floating_point or dtype.itemsize >= 4):
            self.poison = POISON_BITS.get(dtype)
        self._holds_poison: bool | None = None

    def holds_all(self, offsets: Array, width: int) -> bool:
        if int(offsets.min()) * width < self._first_byte or (int(offsets.max()) + 1) * width > self._end_byte:
            return False
        return not self._has_gaps or bool(self._owned(width).take(offsets).all())

    def holds(self, offsets: Array, width: int) -> Array:
        inside: Array = (offsets >= -(-self._first_byte // width)) & (offsets < self._end_byte // width)
        if self._has_gaps:
            inside &= self._owned(width).take(offsets, mode="clip")
        return inside

    def may_hold_poison(self, width: int) -> bool:
        if self.poison is None or width != self.layout.width:
            return False
        if self._holds_poison is None:
            units = self.storage.units(width)[self._first_byte // width : self._end_byte // width]
            self._holds_poison = bool((units == self.poison).any())
        return self._holds_poison

    def note_poison(self) -> None:
        self._holds_poison = True

    def element(self, offset: int, width: int) -> str:
        """A name for what lies at an offset into the storage: `x[2, 5]`, or `x + 40` if no element does."""
        distance = (offset * width - self._first_byte) // self.layout.width
        if (index := self.layout.index(distance)) is not None:
            return f"{self.name}[{', '.join(map(str, index)) or '0'}]"
        return f"{self.name} {'-' if distance < 0 else '+'} {abs(distance)}"

    def describe_outside(self, offset: int, width: int) -> str:
        """Where an offset outside the region lies, in words for an error message."""
        if offset * width < self._first_byte:
            place = "out of bounds, before the start of"
        elif (offset + 1) * width > self._end_byte:
            place = "out of bounds, past the end of"
        else:
            place = "in a gap between the elements of"
        layout = f"shape {self.layout.shape}, strides {self.layout.strides}"
        return f"{self.element(offset, width)}, {place} {self.name} ({layout})"

    def _owned(self, width: int) -> Array:
        if width not in self._coverage:
            self._coverage[width] = self.layout.coverage(self.storage.nbytes, width)
        return self._coverage[width]


class LaunchMemory:
    """The storages of one launch."""

    def __init__(
        self, *, writes_through_tables: bool, undoable: bool, copies: WideCopies | None = None
    ) -> None:
        self._storages: dict[int, Storage] = {}
        self._undoable = undoable
        self._copies = copies
        self._writes_through_tables = writes_through_tables
        self._found: dict[Storage, Region] = {}

    def region(self, name: str, tensor: torch.Tensor, dtype: torch.dtype | None, *, written: bool) -> Region:
        storage = self._storage(tensor.untyped_storage(), written)
        return Region(name, storage, Layout.of(tensor), dtype)

    def region_at(self, address: int, width: int) -> Region | None:
        """The input, or else the whole storage, at an address that a kernel made from an integer."""
        for source in self._live_storages():
            if source.device.type != "meta" and 0 <= address - source.data_ptr() < source.nbytes():
                storage = self._storage(source, self._writes_through_tables)
                if storage not in self._found:
                    name, layout = "<tensor in a table>", Layout(0, (storage.nbytes // width,), (1,), width)
                    if (view := GUARDED_VIEWS.get(source)) is not None:
                        name, layout = view.name, Layout(view.start, view.shape, view.strides, view.width)
                    self._found[storage] = Region(name, storage, layout, None)
                return self._found[storage]
        return None

    def undo(self) -> None:
        for storage in self._storages.values():
            storage.undo()

    def write_back(self) -> None:
        for storage in self._storages.values():
            storage.write_back()

    def _storage(self, source: torch.UntypedStorage, written: bool) -> Storage:
        if id(source) not in self._storages:
            self._storages[id(source)] = (
                Storage(source) if self._copies is None else WideStorage(source, self._copies)
            )
        storage = self._storages[id(source)]
        if written and not storage.may_be_written:
            storage.may_be_written = True
            if self._undoable:
                storage.save()
        return storage

    def _live_storages(self) -> Iterator[torch.UntypedStorage]:
        yield from [storage.source for storage in self._storages.values()]
        yield from list(ADDRESSED)
        for found in gc.get_objects():
            if type(found) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(found):
                ADDRESSED.add(found.untyped_storage())
        yield from list(ADDRESSED)
