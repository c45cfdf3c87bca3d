"""The GPU's time and memory for one call."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import torch

from kverify.errors import UsageError

Steps = Sequence[Callable[[], object]]
_CALIBRATION = 10**7  # cycles
_CACHES_TO_FLUSH = 4  # L2 does not evict strictly by age


@dataclass(frozen=True)
class Sample:
    """In milliseconds."""

    steps: Sequence[float]  # on the GPU
    host: float
    waited: bool  # whether the GPU began before the host had queued all, and so may have stood idle


class Clock(Protocol):
    device: str
    name: str
    memory: int  # in bytes

    def sample(self, steps: Steps, lead: float) -> Sample:
        """The GPU is held back for `lead` milliseconds, while the host queues the steps."""

    def peak(self, steps: Steps) -> tuple[int, int]:
        """The bytes allocated and reserved, beyond those at the start."""


class GpuClock:
    device = "cuda"

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise UsageError(
                "bench needs a GPU, and torch sees none. The time of a kernel on the CPU says nothing of its "
                "speed. `kverify run` checks it here."
            )
        self._gpu = torch.cuda.get_device_properties()
        self.name, self.memory = self._gpu.name, self._gpu.total_memory

    @cached_property
    def _flushed(self) -> torch.Tensor:
        return torch.zeros(_CACHES_TO_FLUSH * self._gpu.L2_cache_size // 4, device=self.device)

    @cached_property
    def _cycles_a_millisecond(self) -> float:
        for _ in range(2):  # the first loads the kernel
            start = _event()
            torch.cuda._sleep(_CALIBRATION)
            (end := _event()).synchronize()
        return float(_CALIBRATION / start.elapsed_time(end))

    def sample(self, steps: Steps, lead: float) -> Sample:
        cycles = int(lead * self._cycles_a_millisecond)
        marks = [_event() for _ in range(len(steps) + 1)]  # an event is created when it is first recorded
        torch.cuda.synchronize()
        self._flushed.sum()  # a write would leave dirty lines, for the call to write back
        torch.cuda._sleep(cycles)
        marks[0].record()
        host = 0.0
        for step, mark in zip(steps, marks[1:], strict=True):
            started = time.perf_counter()
            step()
            host += time.perf_counter() - started
            mark.record()
        waited = marks[0].query()
        torch.cuda.synchronize()
        return Sample([start.elapsed_time(end) for start, end in pairwise(marks)], 1000 * host, waited)

    def peak(self, steps: Steps) -> tuple[int, int]:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        run(steps)
        return torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved


def run(steps: Steps) -> None:
    for step in steps:
        step()


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
