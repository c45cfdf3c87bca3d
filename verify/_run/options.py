"""The options of a run, which the CLI, the pytest plugin and `check.run()` share. Imports no torch."""

import os
import random
from dataclasses import dataclass
from pathlib import Path

from kverify._names import DEVICE_NAMES, DTYPE_NAMES, PROFILE_NAMES, unknown
from kverify.errors import UsageError

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Options:
    profile: str
    dtypes: tuple[str, ...]  # empty for all
    device: str | None
    seed: int
    remember: bool


def make_options(
    profile: str = "default",
    dtypes: tuple[object, ...] = (),
    device: object = None,
    seed: int | None = None,
) -> Options:
    """Without a seed, a run takes a new one and remembers its failures. In CI it takes 0 and does not."""
    if profile not in PROFILE_NAMES:
        raise UsageError(unknown("profile", profile, PROFILE_NAMES))
    device = None if device is None else str(device)
    if device is not None and device not in DEVICE_NAMES:
        raise UsageError(unknown("device", device, DEVICE_NAMES))
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    for name in names:
        if name not in DTYPE_NAMES:
            raise UsageError(unknown("dtype", name, DTYPE_NAMES))
    if seed is not None and not (type(seed) is int and 0 <= seed <= MAX_SEED):
        raise UsageError(f"the seed must be a whole number from 0 to {MAX_SEED}, not {seed!r}.")
    in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    fresh = seed is None and not in_ci
    chosen = random.SystemRandom().randrange(100_000) if fresh else seed or 0
    return Options(profile, tuple(dict.fromkeys(DTYPE_NAMES[name] for name in names)), device, chosen, fresh)


def validate_report_folder(folder: str | None) -> None:
    """Before the run, so that its results are not lost at the end."""
    if folder is None:
        return
    path = Path(folder).absolute()
    existing = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"cannot write a report into {folder}: {existing} is no writable folder.")
    if (path / "report.json").is_dir():
        raise UsageError(f"cannot write a report into {folder}: its report.json is a folder.")


def choose_device(wanted: str | None) -> str:
    import torch

    if wanted == "cpu":
        return wanted
    if torch.cuda.is_available():
        return "cuda"
    if wanted == "cuda":
        raise UsageError("torch sees no CUDA device. Leave the device out, and the kernels run on the CPU.")
    return "cpu"
