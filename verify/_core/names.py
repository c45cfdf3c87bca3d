"""The names that users type, and the message for one that is not known."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

DTYPE_NAMES = {
    "float16": "float16",
    "fp16": "float16",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float32": "float32",
    "fp32": "float32",
}
PROFILE_NAMES = ("quick", "default", "full")
DEVICE_NAMES = ("cpu", "cuda")
PRECISIONS = ("rounded", "fused", "eager")  # tightest first
CUSTOM_JUDGE = "own judge"  # reported in place of a precision
LEADING = "..."  # the leading dims, in a shape
UPSTREAM = "grad.out"  # the upstream gradient
GRAPHED = "grad1"  # in `grad1.x`, the gradient as a backward pass with `create_graph=True` gives it
SECOND = "grad2"  # in `grad2.x` and `grad2.grad.out`, a second derivative
SAVED = "ctx.saved"  # the tensors that are saved for the backward pass
# The GPUs that `compile_for` takes, with the shared memory that one program may use there, in KiB.
SHARED_MEMORY = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_103": 227,
    "sm_120": 99,
    "sm_121": 99,
    "gfx90a": 64,
    "gfx942": 64,
    "gfx950": 160,
    "gfx1100": 64,
    "gfx1200": 64,
    "gfx1201": 64,
}


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a `name` that is no known `kind`, with the closest match and the choices."""
    known = list(known)
    close = get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listing = f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
    return f"unknown {kind} {name!r}.{guess} {listing}"


def is_gradient(tensor: str) -> bool:
    """Whether it is the name of a first or a second derivative."""
    return tensor.startswith(("grad.", f"{GRAPHED}.", f"{SECOND}."))


def argument_of(tensor: str) -> str:
    """What a derivative is taken by: `x` for `grad.x` and `grad2.x`. Any other name is returned as it is."""
    return tensor.partition(".")[2] if is_gradient(tensor) else tensor


def in_step(name: str, step: int) -> str:
    """The name of an argument or a result in one of several steps."""
    return f"{name}@{step}"


def without_step(name: str) -> str:
    return re.sub(r"@\d+", "", name) if "@" in name else name


def covers(declared: str, tensor: str) -> bool:
    """Whether a declared name means this tensor: `out` stands for `out.0` too."""
    return tensor == declared or tensor.startswith(declared + ".")
