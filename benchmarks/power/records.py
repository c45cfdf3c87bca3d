"""What became of one kernel on one set of cases."""

from dataclasses import dataclass, field

USUAL, SWEEP = "usual", "sweep"  # the two sets of cases

# Why a changed kernel is no fault.
REJECTED = "do not compile"
UNSUPPORTED = "cannot be run on the CPU"
SAME = "compile to the same code"
IDENTICAL = "give the same bits on the wider search"
LABELLED = "are model-labelled equivalent"


@dataclass(frozen=True)
class Alarms:
    """Of a correct kernel."""

    subject: str
    dtype: str
    cases: str
    compared: int
    rejected: dict[str, str]  # by rule, the first case that it rejected


@dataclass(frozen=True)
class Catches:
    """Of a faulty one. A rule's dtype is the first in which it succeeded."""

    fault: str
    cases: str
    caught: dict[str, str] = field(default_factory=dict)
    told_apart: dict[str, str] = field(default_factory=dict)  # on a case where it passes the correct kernel
    changed: list[str] = field(default_factory=list)  # the dtypes in which a result was seen to differ
    void: str | None = None  # why it is no fault
    evidence: str = ""
    has_died: bool = False  # whether it hung, or brought its process down


@dataclass(frozen=True)
class Mishap:
    """The benchmark itself failed."""

    message: str
