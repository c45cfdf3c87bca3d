"""The words and numbers that every form of the report shares."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from kverify._core.results import CheckResult, Shard, TensorResult, severity

STYLES = {
    "passed": "green",
    "failed": "bold red",
    "error": "bold yellow",
    "xfailed": "yellow",
    "skipped": "dim",
}
_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_URGENCY = {"failed": 5, "error": 4, "xfailed": 2, "passed": 1, "skipped": 0}
_UNKNOWN_STATUS = 3
_TESTS = {"worst element": "worst", "rms error": "rms", "row scale": "row", "own roundings": "own"}
FORWARD_ONLY = "gradients: not checked"  # a line of `declared`
# How those lines of `declared` start that loosen the tolerance.
LOOSER = (
    "tolerance set by hand",
    "tf32",
    "matmuls may keep",
    "intermediates may round",
    "the formula may be off",
)
# The columns of a tensor's metrics: a heading of two lines, and the cell under it.
METRICS: dict[tuple[str, str], Callable[[TensorResult], str]] = {
    ("", "cases"): lambda t: str(t.cases or "n/a"),
    ("worst", "norm-rel"): lambda t: _worst(t, t.norm_rel),
    ("its", "tolerance"): lambda t: _stored(t.tolerance),
    ("formula", "error"): lambda t: number(t.formula_error) if t.formula_cases else _stored(t.formula_error),
    ("median", "norm-rel"): lambda t: _error(t, t.median_norm_rel),
    ("median", "tolerance"): lambda t: _stored(t.median_tolerance),
    ("", "used"): lambda t: used_by(t),
    ("by", "test"): lambda t: _TESTS.get(t.test, t.test) or "n/a",
    ("", "met"): lambda t: met(t),
    ("", "loose"): lambda t: percentage(t.loose_share),
    ("max", "abs"): lambda t: _error(t, t.max_abs),
    ("mean", "abs"): lambda t: _error(t, t.mean_abs),
    ("max", "rel"): lambda t: _error(t, t.max_rel),
    ("mean", "rel"): lambda t: _error(t, t.mean_rel),
    ("max", "ulps"): lambda t: _worst(t, t.max_ulp),
    ("p99", "ulps"): lambda t: _error(t, t.p99_ulp),
    ("p50", "ulps"): lambda t: _error(t, t.p50_ulp),
    ("", "bias"): lambda t: _error(t, t.bias, sign="+"),
    ("", "|got|"): lambda t: _error(t, t.magnitude),
    ("", "|exact|"): lambda t: _stored(t.expected_magnitude),
}


def short_dtype(dtype: str) -> str:
    return _SHORT.get(dtype, dtype)


def dtype_order(dtype: str) -> tuple[int, str]:
    return list(_SHORT).index(dtype) if dtype in _SHORT else len(_SHORT), dtype


def short_names(names: Iterable[str]) -> dict[str, str]:
    """A label for each name. A check's path is kept only where two would read alike."""
    short = {name: name.split("::", 1)[-1] for name in names}
    counts = Counter(short.values())
    return {name: one_line(label if counts[label] == 1 else name) for name, label in short.items()}


def urgency(status: str) -> int:
    return _URGENCY.get(status, _UNKNOWN_STATUS)


def needs_attention(status: str) -> bool:
    return urgency(status) >= _UNKNOWN_STATUS


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def first_few(names: Sequence[str], limit: int = 8) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def number(value: float, sign: str = "") -> str:
    """A short number. Infinity reads as NaN too, since report.json does not tell them apart."""
    if not math.isfinite(value):
        return "NaN"
    if value == 0:
        return "0"
    if 0.1 <= abs(value) < 1000:
        return f"{value:{sign}.0f}" if abs(value) >= 10 else f"{value:{sign}.2f}"
    mantissa, exponent = f"{value:{sign}.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _stored(value: float, sign: str = "") -> str:
    """A metric that a stored report may lack."""
    return number(value, sign) if math.isfinite(value) else "n/a"


def _worst(tensor: TensorResult, value: float) -> str:
    return number(value) if tensor.has_errors else "n/a"


def _error(tensor: TensorResult, value: float, sign: str = "") -> str:
    """A metric that a stored report may lack, and that is NaN where the tensor's error is."""
    is_nan = tensor.has_errors and not math.isfinite(tensor.norm_rel)
    return number(value, sign) if is_nan else _stored(value, sign)


def percentage(share: float) -> str:
    """A share of some elements. One above 0 never reads as 0%."""
    if not math.isfinite(share):
        return "n/a"
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"


def used(share: float) -> str:
    """A share of a tolerance, as a percentage or a factor. One above 1 never reads as 100%."""
    if not math.isfinite(share):
        return "NaN"
    return f"{max(share, 1.01) if share > 1 else share:.0%}" if share < 10 else f"{number(share)}x"


def used_by(tensor: TensorResult) -> str:
    """The share of its tolerance. A finite error uses an infinite share of a tolerance of 0."""
    is_infinite = math.isfinite(tensor.norm_rel) and not math.isfinite(tensor.tolerance_used)
    return "inf" if is_infinite else used(tensor.tolerance_used)


def most_used(result: CheckResult) -> TensorResult | None:
    """The tensor that uses most of its tolerance."""
    return max(result.tensors, key=lambda tensor: severity(tensor.tolerance_used), default=None)


def met(tensor: TensorResult) -> str:
    """The tightest precision that a tensor met, in words."""
    if not tensor.bound and tensor.precision is None:  # a stored report need not say
        return "n/a"
    by_hand = tensor.bound == "by hand" and tensor.tolerance_used <= 1
    return tensor.precision or ("by hand" if by_hand else "none")


def worst_tensors(tensors: Sequence[TensorResult], limit: int) -> list[TensorResult]:
    """The `limit` tensors that use most of their tolerance, in their own order."""
    ranked = sorted(range(len(tensors)), key=lambda index: -severity(tensors[index].tolerance_used))
    return [tensors[index] for index in sorted(ranked[:limit])]


def counts(result: CheckResult) -> str:
    parts = [plural(result.cases, "case")]
    parts += [f"{count} {reason}" for reason, count in result.not_compared.items()]
    if result.remembered:
        parts.append(f"{result.remembered} remembered")
    largest = " ".join(f"{dim}={size}" for dim, size in result.largest_case.items())
    return ", ".join(parts) + (f"; the largest has {largest}" if largest and result.cases > 1 else "")


def verdicts(results: Iterable[CheckResult]) -> dict[str, str]:
    """By status, how many checks have it, in words."""
    tally = Counter(result.status for result in results)
    return {
        status: plural(tally[status], status) if status == "error" else f"{tally[status]} {status}"
        for status in dict.fromkeys([*STYLES, *tally])
        if status in tally
    }


def headline(results: Sequence[CheckResult], partial: bool) -> str:
    """A run's verdict in one phrase."""
    tally = Counter(result.status for result in results)
    ran = len(results) - tally["skipped"]
    undecided = sum(count for status, count in tally.items() if needs_attention(status))
    if tally["failed"]:
        return f"{tally['failed']} of {plural(ran, 'check')} failed"
    if undecided:
        return f"no verdict on {undecided} of {plural(ran, 'check')}"
    if not ran:
        return "no checks ran"
    if partial:
        return "no failure, but the run is partial"
    skipped = f", and {tally['skipped']} skipped" if tally["skipped"] else ""
    if known := tally["xfailed"]:
        faults = "1 has a known fault" if known == 1 else f"{known} have known faults"
        return f"{tally['passed']} of {plural(ran, 'check')} passed, {faults}{skipped}"
    return f"{plural(ran, 'check')} passed{skipped}"


def limits_in(result: CheckResult) -> list[str]:
    return [limit.message for limit in result.limits]


def unreached_in(result: CheckResult) -> list[str]:
    return [
        *result.unreached_lines,
        *result.unreached_configs,
        *(f"a second trip of {line}" for line in result.single_trip_loops),
        *(f"a second program of {axis}" for axis in result.single_program_axes),
    ]


def unreached(results: Sequence[CheckResult]) -> list[str]:
    """What no dtype of one check reached. A branch that only another dtype takes is no gap."""
    swept = [result for result in results if result.status in ("passed", "xfailed")]
    gaps = [unreached_in(result) for result in swept]
    return [line for line in gaps[0] if all(line in each for each in gaps)] if gaps else []


def missing_shards(merged: Sequence[Shard]) -> list[str]:
    """The shards that a merged report lacks, up to 1000."""
    held, totals = set(merged), sorted({total for _, total in merged})
    lacking = (f"{i}/{total}" for total in totals for i in range(1, total + 1) if (i, total) not in held)
    return list(islice(lacking, 1000))


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a user's text cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
