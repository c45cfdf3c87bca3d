"""The options that `kverify run` and pytest share, and how each is read from its text."""

import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection
from typing import Any

from kverify._names import DEVICE_NAMES, PROFILE_NAMES

DEFAULT_TIMEOUT = 300.0
MAX_WORKERS = 512


def read_timeout(text: str) -> float:
    try:
        if math.isfinite(seconds := float(text)) and seconds >= 0:
            return seconds
    except ValueError:
        pass
    raise ArgumentTypeError(f"give a number of seconds, or 0 for no limit, not {text!r}")


def read_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise ArgumentTypeError(f"give I/N with I from 1 to N, as in 2/4, not {text!r}")
    return int(found[1]), int(found[2])


def read_workers(text: str) -> str:
    if text == "auto":
        return text
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) > MAX_WORKERS:
        raise ArgumentTypeError(f"give a number up to {MAX_WORKERS} or 'auto', not {text!r}")
    return str(int(text))


def read_gateway(text: str) -> str:
    import execnet

    count, spec = found.groups() if (found := re.fullmatch(r"([0-9]{1,6})\*(.*)", text)) else ("1", text)
    try:
        read = execnet.XSpec(spec)
        if (read.popen or read.ssh or read.vagrant_ssh or read.socket) and 1 <= int(count) <= MAX_WORKERS:
            return text
    except (ValueError, AttributeError, IndexError):
        pass
    raise ArgumentTypeError(f"give a worker such as popen, 4*popen or ssh=HOST//chdir=DIR, not {text!r}")


FLAGS: dict[str, dict[str, Any]] = {
    "profile": {"choices": PROFILE_NAMES, "help": "how hard each sweep tries"},
    "dtype": {"action": "append", "metavar": "NAME", "help": "sweep only this dtype (repeatable)"},
    "device": {"choices": DEVICE_NAMES, "help": "default: cuda where there is one, else cpu"},
    "seed": {"type": int, "metavar": "N", "help": "make the run deterministic"},
    "timeout": {
        "type": read_timeout,
        "metavar": "SECONDS",
        "help": f"fail a check if one case takes longer; default: {DEFAULT_TIMEOUT:g}, and 0 is no limit",
    },
    "shard": {"type": read_shard, "metavar": "I/N", "help": "run the I-th of N shares of the checks"},
    "report": {"metavar": "DIR", "help": "write report.json and report.html there"},
    "baseline": {
        "metavar": "PATH",
        "help": "fail if an error has grown, or a check is gone, since that report",
    },
}


def add_flags(add: Callable[..., object], prefix: str = "", only: Collection[str] = FLAGS) -> None:
    for name in only:
        add(f"--{prefix}{name}", **FLAGS[name])


def given_flags(namespace: object, prefix: str = "") -> dict[str, Any]:
    """Those that were given, under the keys of [tool.kverify]."""
    found = {"dtypes" if name == "dtype" else name: getattr(namespace, prefix + name, None) for name in FLAGS}
    return {key: value for key, value in found.items() if value is not None}
