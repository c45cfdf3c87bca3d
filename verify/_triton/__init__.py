"""Runs and observes Triton launches. The only folder that may touch Triton's private names."""

from kverify._triton.coverage import Coverage
from kverify._triton.record import Launches
from kverify._triton.session import importing, interpret, watch
from kverify._triton.targets import SHARED_MEMORY

TARGETS = tuple(SHARED_MEMORY)

__all__ = ["TARGETS", "Coverage", "Launches", "importing", "interpret", "watch"]
