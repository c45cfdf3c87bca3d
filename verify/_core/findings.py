"""`Finding`: what the execution and the judge report when something is wrong with a call."""

from dataclasses import dataclass, replace
from typing import Literal

FindingKind = Literal["values", "structure", "gradient", "overwritten", "memory", "compile", "crash", "weak"]
Cause = Literal["formula", "rounding"]


@dataclass(frozen=True)
class Finding:
    """One fault in one call. Code reads the fields, never the text."""

    kind: FindingKind
    tensor: str | None
    title: str
    details: tuple[tuple[str, str], ...] = ()  # (label, text)
    is_stateful: bool = False  # whether the result depends on earlier calls
    in_slice: bool = False  # whether it was found in one slice of a large case, and the later ones not judged
    out_of_memory: bool = False
    is_statistical: bool = False  # whether it rests on many calls of a random kernel
    is_marginal: bool = False  # whether the same fault may go unseen with other draws of a random kernel
    cause: Cause | None = None  # of wrong values, where it is known
    stray_read: str | None = None  # the Triton kernel's pointer that was read out of bounds

    @property
    def key(self) -> tuple[FindingKind, str | None]:
        """Equal for the same fault in different cases."""
        return self.kind, self.tensor

    @property
    def ends_sweep(self) -> bool:
        """False for an undeclared write or a missing gradient, which must not hide wrong values."""
        return self.kind not in ("overwritten", "gradient")

    def with_detail(self, label: str, text: str) -> "Finding":
        return replace(self, details=(*self.details, (label, text)))

    def stateful(self, evidence: str) -> "Finding":
        """The same finding, marked as depending on earlier calls."""
        return replace(self.with_detail("other calls", evidence), is_stateful=True)
