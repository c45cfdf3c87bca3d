"""A case: the small plain data from which one call's tensors are rebuilt, and its replay string."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from urllib.parse import quote, unquote

import torch

from kverify._core.limits import MAX_RANK, MAX_SIZE, RANK_LIMIT
from kverify._core.names import LEADING
from kverify._torch.dtypes import dtype_name, swept_dtype
from kverify.errors import UsageError

_VERSION = "v1"
_AFTER = "after."  # before each word of the case that comes first
_MAPS = {"layout": "layouts", "values": "values", "option": "options", "dim": "sizes"}


@dataclass(frozen=True)
class Case:
    """The sizes, layouts, value patterns and choices of one call, from which its tensors can be rebuilt.

    `layouts`, `values` and `options` hold only what is not contiguous, normal and the first choice.
    """

    dtype: torch.dtype
    sizes: Mapping[str, int]
    leading: tuple[int, ...] = ()
    layouts: Mapping[str, str] = field(default_factory=dict)
    values: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, int] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()  # arguments that do not require a gradient
    unused: tuple[str, ...] = ()  # outputs that get no upstream gradient
    no_grad: bool = False
    config: int = 0  # the autotune config that is forced
    first_call: bool = False  # whether the autotuner's trials run
    compiled: bool = False  # whether its kernels are also compiled for the GPU targets
    earlier_calls: int = 0  # made first on the same tensors, with other values in them
    interleaved: bool = False  # whether a call on other tensors comes between forward and backward
    after: "Case | None" = None  # a call at other sizes that comes first, and fills the autotuners' caches
    steps: int = (
        0  # calls in a row, each of which takes over the state of the one before; 0 for a single call
    )
    dry: bool = False  # whether it only looks for the kernel's limits, on tensors that have no memory
    draws: int = 0  # the calls of a random kernel that are compared, if that is more than one
    example: str = ""
    seed: int = 0

    def size(self, dim: str) -> int:
        """The size of a dim. For "...", that of the last leading dim."""
        return (self.leading or (1,))[-1] if dim == LEADING else self.sizes[dim]

    def has_dim(self, dim: str) -> bool:
        """False only for "..." in a case with no leading dims."""
        return dim != LEADING or bool(self.leading)

    @property
    def has_steps(self) -> bool:
        return self.steps > 1

    @property
    def asks_gradients(self) -> bool:
        return not (self.no_grad or self.has_steps)

    @property
    def all_sizes(self) -> list[int]:
        return [*self.sizes.values(), *self.leading]


class Outcome(Enum):
    """What came of a case."""

    COMPARED = "compared"
    REFUSED = "refused"  # by the kernel's wrapper
    UNCOMPILED = "uncompiled"  # it would have run past torch.compile's limit of recompiles
    CRASHED = "crashed"
    UNDEFINED = "undefined"  # the float64 result is NaN, or overflows
    UNFIT = "unfit"  # no tensors have these sizes
    OVERSIZED = "oversized"  # the reference went past the budget


def encode(case: Case) -> str:
    """The case's replay string: one word that needs no quoting in a shell."""
    fields: dict[str, Any] = {
        "seed": case.seed,
        "leading": "x".join(map(str, case.leading)),
        "frozen": ":".join(map(_escape, case.frozen)),
        "unused": ":".join(map(_escape, case.unused)),
        "no_grad": int(case.no_grad),
        "config": case.config,
        "first_call": int(case.first_call),
        "compiled": int(case.compiled),
        "earlier_calls": case.earlier_calls,
        "interleaved": int(case.interleaved),
        "steps": case.steps,
        "dry": int(case.dry),
        "draws": case.draws,
        "example": _escape(case.example),
    }
    words = [_VERSION, dtype_name(case.dtype)]
    for prefix, attribute in reversed(_MAPS.items()):
        words += [f"{prefix}.{_escape(name)}={value}" for name, value in getattr(case, attribute).items()]
    words += [f"{name}={value}" for name, value in fields.items() if value]
    earlier = encode(case.after).split(",")[2:] if case.after else []
    return ",".join(words + [_AFTER + word for word in earlier])


def decode(text: str) -> Case:
    version, *words = text.strip().split(",")
    if version != _VERSION and version[:1] == "v" and version[1:].isdigit():
        raise UsageError(f"this case is in format {version}, which needs a newer kverify.")
    try:
        if version != _VERSION or (dtype := swept_dtype(words[0])) is None:
            raise ValueError
        fields: dict[str, Any] = {attribute: {} for attribute in _MAPS.values()}
        if earlier := [word.removeprefix(_AFTER) for word in words if word.startswith(_AFTER)]:
            if any(word.startswith(_AFTER) for word in earlier):
                raise ValueError
            fields["after"] = decode(",".join([version, words[0], *earlier]))
        for word in (word for word in words[1:] if not word.startswith(_AFTER)):
            key, value = word.split("=")
            _read_field(fields, key, value)
        if (rank := len(fields.get("leading", ()))) > MAX_RANK:
            raise UsageError(f"this case has {rank} leading dims. {RANK_LIMIT}")
        return Case(dtype, **fields)
    except UsageError:
        raise
    except (ValueError, IndexError):
        raise UsageError(
            f"{text!r:.120} is no case. Copy the whole word that a failure prints after the check's name: "
            f"it starts like {_VERSION},float16,dim.D=3."
        ) from None


def _escape(name: str) -> str:
    return quote(name, safe="")


def _count(text: str) -> int:
    if not text.isdigit():
        raise ValueError
    if len(text) > 100 or int(text) > MAX_SIZE:  # Python cannot read an int of thousands of digits
        raise UsageError(f"this case has a number that is too large, {text:.24}. Each must be below 2^63.")
    return int(text)


def _read_field(fields: dict[str, Any], key: str, value: str) -> None:
    match key.split(".", 1):
        case ["layout" | "values" as prefix, name]:
            fields[_MAPS[prefix]][unquote(name)] = value
        case ["dim" | "option" as prefix, name]:
            fields[_MAPS[prefix]][unquote(name)] = _count(value)
        case ["seed" | "config" | "steps" | "earlier_calls" | "draws"]:
            fields[key] = _count(value)
        case ["no_grad" | "first_call" | "compiled" | "interleaved" | "dry"]:
            fields[key] = bool(_count(value))
        case ["leading"]:
            fields[key] = tuple(map(_count, value.split("x")))
        case ["frozen" | "unused"]:
            fields[key] = tuple(map(unquote, value.split(":")))
        case ["example"]:
            fields[key] = unquote(value)
        case _:
            raise ValueError
