"""Patches for what tests ask of "cuda" outside any op: autocast, checkpoints, random states and timing."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton.testing

from kverify._core.patching import Patch
from kverify._triton.fake_runtime import Event


def cuda_aliases() -> list[Patch]:
    """The CPU's autocast stands in for CUDA's. It casts matmuls alike, and keeps fewer other ops in fp32."""
    start, restore = torch.autocast.__init__, torch.serialization.default_restore_location

    @functools.wraps(start)
    def autocast(
        self: Any, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
    ) -> None:
        dtype = dtype or (torch.float16 if device_type == "cuda" else None)
        start(self, _on_cpu(device_type), dtype, *args, **kwargs)

    def asking_the_cpu(function: Callable[[str], Any]) -> Callable[..., Any]:
        return lambda device_type="cuda": function(_on_cpu(device_type))

    return [
        (torch.autocast, "__init__", autocast),
        (torch, "is_autocast_enabled", asking_the_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", asking_the_cpu(torch.get_autocast_dtype)),
        (torch, "get_autocast_gpu_dtype", asking_the_cpu(torch.get_autocast_dtype)),
        (torch.serialization, "default_restore_location", lambda data, place: restore(data, _on_cpu(place))),
        (torch.random, "fork_rng", _fork_rng),
        (triton.testing, "do_bench", _do_bench),
        (triton.testing, "do_bench_cudagraph", _do_bench_cudagraph),
    ]


@contextmanager
def _fork_rng(
    devices: object = None, enabled: bool = True, *args: object, **kwargs: object
) -> Iterator[None]:
    """What is drawn on "cuda" comes from the CPU's generator, so that is all there is to restore."""
    state = torch.get_rng_state()
    try:
        yield
    finally:
        if enabled:
            torch.set_rng_state(state)


def _do_bench(
    fn: Callable[[], object],
    warmup: float = 0,
    rep: float = 0,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> float | list[float]:
    """Call the function once, for its memory checks, and give the time of the stand-in's events."""
    for tensor in grad_to_none or ():
        tensor.grad = None
    fn()
    time = Event().elapsed_time()
    if quantiles is not None:
        return time if len(quantiles) == 1 else [time] * len(quantiles)
    return [time] if return_mode == "all" else time


def _do_bench_cudagraph(fn: Callable[[], object], *args: Any, **kwargs: Any) -> float | list[float]:
    return _do_bench(fn, 0, *args, **kwargs)


def _on_cpu(device: str) -> str:
    return "cpu" if str(device).startswith("cuda") else device
