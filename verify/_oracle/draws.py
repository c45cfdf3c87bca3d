"""Supplies the random numbers of a reference."""

from contextlib import AbstractContextManager, nullcontext

from kverify.errors import OracleError


class IsRandom(OracleError):
    """The reference has called a random op, and nothing supplies its draws."""


def supplying_draws() -> AbstractContextManager[object]:
    return nullcontext()
