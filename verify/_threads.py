"""Keeps small work off torch's threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def one_thread(*, unless: bool = False) -> Iterator[None]:
    """Threads gain nothing on small tensors, and after each op they spin on cores that other workers want."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if unless else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
