"""The tensor that each guarded buffer holds. The rest of its storage is margin, which nothing may touch."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch


@dataclass(frozen=True)
class GuardedView:
    """A tensor's name and place. `start` and `strides` count elements of `width` bytes."""

    name: str
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    width: int


GUARDED_VIEWS: WeakKeyDictionary[torch.UntypedStorage, GuardedView] = WeakKeyDictionary()
