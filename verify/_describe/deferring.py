"""While checks are being collected, a bad description must not stop the module's other checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

DEFERRING = ContextVar("deferring", default=False)


@contextmanager
def deferring_errors() -> Iterator[None]:
    """Inside, a bad description gives a check that reports it, where it would otherwise raise."""
    token = DEFERRING.set(True)
    try:
        yield
    finally:
        DEFERRING.reset(token)
