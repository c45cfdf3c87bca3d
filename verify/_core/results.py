"""The results of checks, as plain data. docs/report-format.md says what each field means."""

import json
import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

from kverify._core.serialise import from_plain, to_plain, with_path

Status = Literal["passed", "failed", "xfailed", "skipped", "error"]
Shard = tuple[int, int]  # I of N, from 1
CheckKey = tuple[str, str]  # a check's name and dtype
_SKIPPED = "skipped: "
_OLD_GRADIENTS = ("gradients: not ", "gradients: only ")  # in reports from before `gradients_left_out`
BY_DISTRIBUTION = "distribution"  # the bound of a random tensor, which has no error to measure
RELATIVE_FLOOR = 0.01  # of a tensor's rms value: the least that a relative error is divided by
ULP_EDGES = tuple(2.0**power for power in range(-1, 11))  # each ends a bin, and one more bin takes the rest
HEAT_EDGES = (0.25, 1, 4, 16, 64, 256)  # in tolerances, likewise. One more bin is for NaN and infinity.


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """One tensor's errors. NaN stands for a metric that is not finite, or that a stored report lacks."""

    norm_rel: float = math.nan
    max_abs: float = math.nan
    mean_abs: float = math.nan
    max_rel: float = math.nan
    mean_rel: float = math.nan
    max_ulp: float = math.nan
    p99_ulp: float = math.nan
    p50_ulp: float = math.nan
    bias: float = math.nan  # relative; negative is toward zero
    magnitude: float = math.nan
    expected_magnitude: float = math.nan
    tolerance: float = math.nan  # norm-relative
    tolerance_used: float = math.nan
    loose_share: float = math.nan  # of the elements, those whose tolerance exceeds their value
    ulp_histogram: Sequence[int] = ()  # elements, in the bins of ULP_EDGES


@dataclass(frozen=True, kw_only=True)
class TensorResult(Metrics):
    """One tensor's worst metrics over all cases. `tolerance` goes with the worst `norm_rel`."""

    name: str
    cases: int = 0
    median_norm_rel: float = math.nan
    median_tolerance: float = math.nan
    precision: str | None = None  # the tightest precision that every case met
    bound: str = ""  # the loosest bound that a case was measured against
    test: str = ""  # the one that set `tolerance_used`
    formula_error: float = math.nan  # the worst norm-relative error without roundings
    formula_cases: int = 0  # those in which it could be measured
    detectable: float = math.nan  # if it is random, the least shift in its mean rank that would have failed
    idioms: Sequence[str] = ()  # the patterns in the reference that its tolerance allows for
    # By dim: size, norm_rel, tolerance and tolerance_used.
    by_size: Mapping[str, Sequence[tuple[int, float, float, float]]] = field(default_factory=dict)
    probes: Mapping[str, float] = field(default_factory=dict)  # norm_rel, in cases that every seed runs
    case_digest: str = ""  # equal for equal lists of cases

    @property
    def has_errors(self) -> bool:
        """False if only its distribution was judged."""
        return self.bound != BY_DISTRIBUTION


@dataclass(frozen=True)
class Grid:
    """A picture of a tensor, with one digit for each cell."""

    title: str
    shape: tuple[int, int]  # of what it pictures, which may be larger than `rows`
    rows: Sequence[str]
    cell: tuple[int, int] = (1, 1)  # the elements that one cell stands for
    axes: tuple[str, str] = ("", "")
    caption: str = ""


@dataclass(frozen=True)
class Problem:
    """One finding, as it is reported."""

    kind: str
    tensor: str | None
    message: str
    case: str | None = None  # the replay string of its smallest case
    heat_map: Grid | None = None
    out_of_memory: bool = field(default=False, metadata={"stored": False})
    cause: str | None = None  # of wrong values: "formula" or "rounding"


@dataclass(frozen=True)
class Limit:
    """A size from which the kernel breaks."""

    message: str
    kind: str = ""  # "offset", "argument", "grid" or "compile"


@dataclass(frozen=True)
class Exclusion:
    """A setting, or one entry of it, that leaves out the cause of a failure."""

    setting: str
    key: str | None
    # How `items`, which are Python source, make its value: a list that allows "only" those, or that names
    # "each"; a `kv.Without` of them, "without"; a `kv.Dim`, "dim"; or the one item that it "is".
    form: str
    items: Sequence[str]


@dataclass(frozen=True)
class CheckResult:
    """The result of one check in one dtype: one item of report.json's `checks`."""

    name: str
    dtype: str
    status: str  # a `Status`, or whatever a stored report has
    cases: int = 0
    tensors: Sequence[TensorResult] = ()
    problems: Sequence[Problem] = ()
    known_faults: Sequence[Problem] = ()
    not_compared: Mapping[str, int] = field(default_factory=dict)  # cases, by the reason
    remembered: int = 0
    declared: Sequence[str] = ()  # what restricts the sweep or loosens the tolerance
    gradients_left_out: Sequence[str] = ()  # those of `declared` that say so
    notes: Sequence[str] = ()
    inferred: Sequence[str] = ()  # those of `notes` that come from `like=`
    limits: Sequence[Limit] = ()
    exclusions: Sequence[Exclusion] = ()
    passes_without: bool = False  # whether a whole sweep passed under those
    unreached_lines: Sequence[str] = ()  # of the kernels, known on the CPU only
    unreached_configs: Sequence[str] = ()
    single_trip_loops: Sequence[str] = ()  # those that never went round twice
    single_program_axes: Sequence[str] = ()  # the grid axes that a kernel reads, and that never had two
    largest_case: Mapping[str, int] = field(default_factory=dict)  # its sizes, by dim
    device: str = ""
    seconds: float = 0.0
    gpu: str | None = None
    # Compared cases, as in coverage["layouts"]["x"]["transposed"].
    coverage: Mapping[str, Mapping[str, Mapping[str, int]]] = field(default_factory=dict)
    pictures: Sequence[Grid] = ()

    @property
    def title(self) -> str:
        return title_of(self.name, self.dtype)

    @property
    def key(self) -> CheckKey:
        return self.name, self.dtype

    @property
    def headline(self) -> str:
        """The first line of its message, without its title."""
        return self.message.partition("\n")[0].removeprefix(f"{self.title}: ")

    @property
    def skip_reason(self) -> str:
        """The reason that `skipped_result` was given. The stored format holds it as the first note."""
        return self.notes[0].removeprefix(_SKIPPED) if self.notes else ""

    @property
    def out_of_memory(self) -> bool:
        return any(problem.out_of_memory for problem in self.problems)

    @property
    def message(self) -> str:
        return "\n\n".join(problem.message for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        data: dict[str, Any] = to_plain(self)
        data["tensors"] = [{"name": tensor["name"]} | tensor for tensor in data["tensors"]]
        problems = data.pop("problems")
        data["failure"] = {"message": self.message, "findings": problems} if problems else None
        return data

    @cached_property
    def json_text(self) -> str:
        """`to_json` as text. Cached, because a run rewrites its whole report after each check."""
        return json.dumps(self.to_json(), allow_nan=False)

    @classmethod
    def from_json(cls, data: Any) -> "CheckResult":
        """The reverse of `to_json`. Raises `SchemaError`."""
        if isinstance(data, dict):
            problems: Sequence[Problem] = ()
            if data.get("failure") is not None:
                failure = with_path(".failure", partial(from_plain, _StoredFailure), data["failure"])
                problems = failure.findings or [Problem("failure", None, failure.message)]
            data = data | {"problems": to_plain(problems)}
        result = from_plain(cls, data)
        if "gradients_left_out" in data:
            return result
        return replace(
            result, gradients_left_out=[x for x in result.declared if x.startswith(_OLD_GRADIENTS)]
        )


@dataclass(frozen=True)
class _StoredFailure:
    """A check's `failure` in report.json."""

    message: str
    findings: Sequence[Problem] = ()


def title_of(name: str, dtype: str) -> str:
    return f"{name.split('::', 1)[-1]} [{dtype}]"


def severity(value: float) -> float:
    """A metric's size, for comparing: one that is not finite is the worst."""
    return math.inf if math.isnan(value) else abs(value)


def paragraph(headline: str, details: Sequence[tuple[str, str]]) -> str:
    """A failure's text: a headline, and labelled lines under it."""
    lines = [headline]
    for label, text in details:
        first, *rest = text.splitlines() or [""]
        lines += [f"  {label:<15} {first}", *(" " * 18 + line for line in rest)]
    return "\n".join(lines)


def error_result(
    name: str, dtype: str, headline: str, details: Sequence[tuple[str, str]] = ()
) -> CheckResult:
    """The result of a check that could not be carried out."""
    message = paragraph(f"{title_of(name, dtype)}: {headline}", details)
    return CheckResult(name, dtype, "error", problems=[Problem("error", None, message)])


def skipped_result(name: str, dtype: str, reason: object) -> CheckResult:
    return CheckResult(name, dtype, "skipped", notes=[f"{_SKIPPED}{reason}"])


def ended_early(found: CheckResult | None, ending: CheckResult) -> CheckResult:
    """The result of a check that had `found` failures, and then crashed or was stopped with `ending`."""
    if found is None:
        return ending
    seconds = max(found.seconds, ending.seconds)
    return replace(found, problems=[*found.problems, *ending.problems], seconds=seconds)


def replay_command(name: str, case: str, device: str | None) -> str:
    """The command that runs one case again. `device` is the one that the user asked for, if any."""
    return f"kverify replay {shlex.quote(name)} {case}" + (f" --device {device}" if device else "")
