"""The results of checks, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

Status = Literal["passed", "failed", "xfailed", "skipped", "error"]
RELATIVE_FLOOR = 0.01  # of a tensor's rms value: the least that a relative error is divided by


@dataclass(frozen=True)
class Figures:
    norm_rel: float
    max_abs: float
    mean_abs: float
    max_rel: float
    mean_rel: float
    max_ulp: float
    p99_ulp: float
    p50_ulp: float
    bias: float  # relative; negative is toward zero
    magnitude: float
    expected_magnitude: float
    tolerance: float  # norm-relative
    tolerance_used: float
    loose_share: float  # of the elements, those whose tolerance exceeds their value


@dataclass(frozen=True)
class TensorResult(Figures):
    """Each figure is the worst over the cases, but `tolerance` goes with the worst `norm_rel`."""

    name: str
    cases: int
    median_norm_rel: float
    median_tolerance: float
    precision: str | None  # the tightest level that every case met
    bound: str  # the loosest bound that a case was measured against


@dataclass(frozen=True)
class Problem:
    """One finding, as it is reported."""

    kind: str
    tensor: str | None
    message: str
    case: str | None = None  # the replay string of its smallest case


@dataclass(frozen=True)
class CheckResult:
    name: str
    dtype: str
    status: Status
    cases: int = 0
    tensors: Sequence[TensorResult] = ()
    problems: Sequence[Problem] = ()
    known_faults: Sequence[Problem] = ()
    not_compared: Mapping[str, int] = field(default_factory=dict)  # cases, by the reason
    remembered: int = 0
    declared: Sequence[str] = ()  # what narrows the sweep or loosens the tolerance
    notes: Sequence[str] = ()
    unreached_lines: Sequence[str] = ()  # of the kernels, known on the CPU only
    unreached_configs: Sequence[str] = ()
    device: str = ""
    seconds: float = 0.0

    @property
    def title(self) -> str:
        return title_of(self.name, self.dtype)

    @property
    def message(self) -> str:
        return "\n\n".join(problem.message for problem in self.problems)

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        data["tensors"] = [
            {"name": tensor["name"]} | {key: _finite(value) for key, value in tensor.items()}
            for tensor in data["tensors"]
        ]
        problems = list(data.pop("problems"))
        data["failure"] = {"message": self.message, "findings": problems} if problems else None
        return {key: list(value) if isinstance(value, tuple) else value for key, value in data.items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "CheckResult":
        """The reverse of `to_json`. A figure that was not finite comes back as NaN."""
        numbers = {item.name for item in fields(TensorResult) if item.type is float}
        tensors: list[dict[str, Any]] = [
            {key: math.nan if value is None and key in numbers else value for key, value in tensor.items()}
            for tensor in data["tensors"]
        ]
        nested: dict[str, Any] = {
            "tensors": [TensorResult(**tensor) for tensor in tensors],
            "problems": [Problem(**item) for item in (data["failure"] or {}).get("findings", ())],
            "known_faults": [Problem(**item) for item in data["known_faults"]],
        }
        return cls(**{key: value for key, value in data.items() if key != "failure"} | nested)


def title_of(name: str, dtype: str) -> str:
    return f"{name.split('::', 1)[-1]} [{dtype}]"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def paragraph(headline: str, details: Sequence[tuple[str, str]]) -> str:
    """A failure's text: a headline, and labelled lines under it."""
    lines = [headline]
    for label, text in details:
        first, *rest = text.splitlines() or [""]
        lines += [f"  {label:<15} {first}", *(" " * 18 + line for line in rest)]
    return "\n".join(lines)


def errored(name: str, dtype: str, headline: str, details: Sequence[tuple[str, str]] = ()) -> CheckResult:
    """The result of a check that could not be carried out."""
    message = paragraph(f"{title_of(name, dtype)}: {headline}", details)
    return CheckResult(name, dtype, "error", problems=[Problem("error", None, message)])
