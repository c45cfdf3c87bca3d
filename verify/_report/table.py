"""The figures of one check, in as few tables as the terminal's width allows."""

import math
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from kverify._report.results import RELATIVE_FLOOR, CheckResult, TensorResult
from kverify._report.words import STYLES, printable, short_dtype

LEGEND = f"""\
Figures are the worst over the cases. norm-rel is |error| / |expected|.
used: how much of the tolerance the error takes, beyond the last rounding.
met: the tightest precision level met. "rounded" is within rounding of the
  exact result, and is measured against that bound.
rel divides by at least {RELATIVE_FLOOR:.0%} of the tensor's rms value, and the tolerance.
|got| and |exact| are mean magnitudes. A negative bias is toward zero.
"""
_HEADINGS = [
    ("worst", "norm-rel"),
    ("its", "tolerance"),
    ("median", "norm-rel"),
    ("median", "tolerance"),
    ("", "used"),
    ("", "met"),
    ("max", "abs"),
    ("mean", "abs"),
    ("max", "rel"),
    ("mean", "rel"),
    ("max", "ulps"),
    ("p99", "ulps"),
    ("p50", "ulps"),
    ("", "bias"),
    ("", "|got|"),
    ("", "|exact|"),
]


def number(value: float, sign: str = "") -> str:
    if not math.isfinite(value):
        return "n/a"
    if value == 0:
        return "0"
    if 0.1 <= abs(value) < 1000:
        return f"{value:{sign}.0f}" if abs(value) >= 10 else f"{value:{sign}.2f}"
    mantissa, exponent = f"{value:{sign}.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _used(share: float) -> str:
    if not math.isfinite(share):
        return "n/a"
    return f"{share:.0%}" if share < 10 else f"{number(share)}x"


def _cells(t: TensorResult) -> list[str]:
    return [
        *map(number, (t.norm_rel, t.tolerance, t.median_norm_rel, t.median_tolerance)),
        _used(t.tolerance_used),
        t.precision or ("by hand" if t.bound == "by hand" and t.tolerance_used <= 1 else "none"),
        *map(number, (t.max_abs, t.mean_abs, t.max_rel, t.mean_rel, t.max_ulp, t.p99_ulp, t.p50_ulp)),
        number(t.bias, sign="+"),
        number(t.magnitude),
        number(t.expected_magnitude),
    ]


def _groups(widths: Sequence[int], room: int) -> Iterator[list[int]]:
    """The columns of each table. A wrapped or cut figure would be of no use."""
    group: list[int] = []
    for column in range(len(widths)):
        if group and sum(widths[each] + 1 for each in (*group, column)) > room:
            yield group
            group = []
        group.append(column)
    yield group


def tables(results: Sequence[CheckResult], width: int) -> Iterator[Table]:
    labels, rows, styles = [], [], []
    for result in results:
        for index, tensor in enumerate(result.tensors):
            dtype = short_dtype(result.dtype) if index == 0 else ""
            labels.append(f"  {dtype:<4} {printable(tensor.name)}")
            rows.append(_cells(tensor))
            styles.append("" if tensor.tolerance_used <= 1 else STYLES["failed"])
    if not rows:
        return
    widths = [max(map(len, (*heading, *cells))) for heading, *cells in zip(_HEADINGS, *rows, strict=True)]
    for group in _groups(widths, width - max(map(len, labels))):
        table = Table("", box=None, pad_edge=False, padding=(0, 0, 0, 1), header_style="dim")
        for column in group:
            table.add_column(Text("\n".join(_HEADINGS[column])), justify="right")
        for label, cells, style in zip(labels, rows, styles, strict=True):
            table.add_row(Text(label), *(Text(cells[column], style) for column in group))
        yield table
