"""What `torch.cuda` and `torch.accelerator` give a wrapper: streams, events, generators and answers."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

import torch

from kverify._triton.fake_driver import DEVICE, H200, always

_Generator = torch.Generator
_MEMORY_COUNTS = ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"]
# Called when code asks for a time or for the memory in use, and gets a constant.
ON_MEASURING: ContextVar[Callable[[], None]] = ContextVar("on_measuring", default=lambda: None)


def _unmeasured(answer: float) -> Callable[..., float]:
    def measure(*args: object, **kwargs: object) -> float:
        ON_MEASURING.get()()
        return answer

    return measure


class Event:
    """An event that has always happened: launches finish before they return."""

    device = DEVICE
    cuda_event = 0
    record = wait = synchronize = __init__ = always(None)
    query = always(True)
    elapsed_time = _unmeasured(1.0)  # ms


class Stream(nullcontext["Stream"]):
    """A stream that never has work left. All are the same one."""

    device = DEVICE
    cuda_stream = stream_id = device_index = priority = 0
    synchronize = wait_stream = wait_event = always(None)
    query = always(True)

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return 0


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    """Lets torch's own generators count as instances of the stand-in."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """A generator for "cuda" that draws on the CPU. Its offset is only kept, for kernels that read it."""

    _offset = 0

    def __new__(cls, device: Any = "cpu") -> Any:
        is_gpu = device is DEVICE or torch.device(device).type == "cuda"
        return super().__new__(cls) if is_gpu else _Generator(device)

    def __init__(self, device: Any = "cpu") -> None:
        self._saved: dict[tuple[int, int], torch.Tensor] = {}  # the CPU's state, by the seed and the offset

    @property
    def device(self) -> Any:  # type: ignore[override]
        return DEVICE

    def manual_seed(self, seed: int) -> Self:
        self._offset = 0
        super().manual_seed(seed)
        return self

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> Self:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        """CUDA's state: the seed and the offset, in 16 bytes."""
        seed, own = self.initial_seed(), super().get_state()
        while not torch.equal(self._saved.setdefault((seed, self._offset), own), own):
            self._offset += 4  # something has been drawn
        return torch.tensor([seed, self._offset], dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: torch.Tensor) -> Self:
        seed, self._offset = state.view(torch.uint64).tolist()
        if (seed, self._offset) in self._saved:
            super().set_state(self._saved[seed, self._offset])
        elif seed != self.initial_seed():
            super().manual_seed(seed)
        return self


class _IdleContext(nullcontext[None]):
    """A context manager that takes any arguments and does nothing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()


_SHARED: dict[str, Any] = {
    "is_available": always(True),
    "device_count": always(1),
    "current_stream": always(Stream()),
    **dict.fromkeys(_MEMORY_COUNTS, _unmeasured(0)),
    **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "set_stream", "synchronize"], always(None)),
}
TORCH_ANSWERS: dict[str, Any] = {
    "Event": Event,
    "Generator": Generator,
    "Stream": Stream,
    "get_device_module": lambda device=None: torch.cpu if str(device) == "cpu" else torch.cuda,
}
VERSION_ANSWERS: dict[str, Any] = {"cuda": torch.version.cuda or "13.0"}
ACCELERATOR_ANSWERS: dict[str, Any] = {
    **_SHARED,
    "current_accelerator": always(DEVICE),
    "device_index": _IdleContext,
    "get_memory_info": always((H200.total_memory, H200.total_memory)),
    **dict.fromkeys(["current_device_index", "current_device_idx"], always(0)),
    **dict.fromkeys(["set_device_index", "set_device_idx"], always(None)),
}
CUDA_ANSWERS: dict[str, Any] = {
    **_SHARED,
    **dict.fromkeys(["is_bf16_supported", "is_initialized", "is_tf32_supported"], always(True)),
    "is_current_stream_capturing": always(False),
    "current_device": always(0),
    "get_arch_list": always([f"sm_{H200.major}{H200.minor}"]),
    "get_device_name": always(H200.name),
    "get_device_capability": always((H200.major, H200.minor)),
    "get_device_properties": always(H200),
    "mem_get_info": ACCELERATOR_ANSWERS["get_memory_info"],
    "default_stream": _SHARED["current_stream"],
    **dict.fromkeys(["init", "set_device"], always(None)),
    **dict.fromkeys(["device", "device_of", "stream"], _IdleContext),
    "Event": Event,
    **dict.fromkeys(["ExternalStream", "Stream"], Stream),
    # What is drawn on "cuda" comes from the CPU's generator.
    "default_generators": (Generator(DEVICE),),
    "initial_seed": torch.initial_seed,
    **dict.fromkeys(["manual_seed", "manual_seed_all"], torch.default_generator.manual_seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "nvtx": SimpleNamespace(range=_IdleContext, range_push=always(0), range_pop=always(0), mark=always(None)),
}
