"""Keeps freed memory for the next tensor.

By default glibc hands it back, and the next tensor faults each of its pages in again. For the oracle's many
short-lived tensors that takes longer than their arithmetic, and far longer in a sandbox.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The limits at which glibc arrives by itself, once a program has freed a large block.
_FROM_THE_HEAP = 2**25
_USUALLY_KEPT = 2**26
_KEPT = 2**30


def _glibc() -> ctypes.CDLL | None:
    """None too if the user has tuned it."""
    library = ctypes.CDLL(None)
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    return library if hasattr(library, "gnu_get_libc_version") and not is_tuned else None


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    if (library := _glibc()) is None:
        yield
        return
    library.mallopt(_M_MMAP_THRESHOLD, _FROM_THE_HEAP)
    library.mallopt(_M_TRIM_THRESHOLD, _KEPT)
    try:
        yield
    finally:
        library.mallopt(_M_TRIM_THRESHOLD, _USUALLY_KEPT)
        library.malloc_trim(0)
