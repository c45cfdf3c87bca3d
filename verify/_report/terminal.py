"""The report as text. Users' names and messages are never read as markup."""

import io
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from kverify._report.results import RELATIVE_FLOOR, CheckResult, TensorResult

STYLES = {
    "passed": "green",
    "failed": "bold red",
    "error": "bold yellow",
    "xfailed": "yellow",
    "skipped": "dim",
}
_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_WIDTH = 1000  # a table takes the room it needs: a wrapped or cut figure is of no use
_LEGEND = f"""\
Figures are the worst over the cases. norm-rel is |error| / |expected|, beside its tolerance.
used: the share of the tolerance taken beyond the last rounding. met: the tightest precision level;
"rounded" is within rounding of the exact result, and is measured against that bound.
rel divides by at least {RELATIVE_FLOOR:.0%} of the tensor's rms value, and by at least the tolerance.
|got| and |exact| are mean magnitudes. A negative bias is toward zero.
"""
_LINES = 8  # of one kind under a check; report.json has them all


def number(value: float, signed: bool = False) -> str:
    if not math.isfinite(value):
        return "n/a"
    sign = "+" * signed
    if value == 0:
        return "0"
    if 0.1 <= abs(value) < 1000:
        return f"{value:{sign}.0f}" if abs(value) >= 10 else f"{value:{sign}.2f}"
    mantissa, exponent = f"{value:{sign}.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def _share(value: float) -> str:
    return f"{value:.0%}" if value < 10 else "n/a" if not math.isfinite(value) else f"{number(value)}x"


_COLUMNS = [
    *(f"{figure}\n{of}" for of in ("worst", "median") for figure in ("norm-rel", "tolerance")),
    *("\nused", "\nmet"),
    *(f"{figure}\n{of}" for figure in ("abs", "rel") for of in ("max", "mean")),
    *(f"ulps\n{of}" for of in ("max", "p99", "p50")),
    *("\nbias", "\n|got|", "\n|exact|"),
]
_FIRST_TABLE = 6  # columns, where the terminal is too narrow for all


def _cells(tensor: TensorResult) -> list[Text]:
    t = tensor
    style = "" if t.tolerance_used <= 1 else STYLES["failed"]
    first = map(number, (t.norm_rel, t.tolerance, t.median_norm_rel, t.median_tolerance))
    met = t.precision or ("by hand" if t.bound == "by hand" and not style else "none")
    rest = map(number, (t.max_abs, t.mean_abs, t.max_rel, t.mean_rel, t.max_ulp, t.p99_ulp, t.p50_ulp))
    last = [number(t.bias, signed=True), number(t.magnitude), number(t.expected_magnitude)]
    return [Text(cell, style) for cell in (*first, _share(t.tolerance_used), met, *rest, *last)]


def _table(results: Sequence[CheckResult], columns: slice) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 1), header_style="dim")
    table.add_column("")
    table.add_column("")
    for title in _COLUMNS[columns]:
        table.add_column(Text(title), justify="right")
    for result in results:
        for index, tensor in enumerate(result.tensors):
            label = _SHORT.get(result.dtype, result.dtype) if index == 0 else ""
            table.add_row(Text(f"  {label}"), Text(tensor.name), *_cells(tensor)[columns])
    return table


def _shared_lines(results: Sequence[CheckResult], label: str, attribute: str) -> Iterator[Text]:
    """Each line once, with the dtypes that it holds for unless that is all of them."""
    lines = dict.fromkeys(line for result in results for line in getattr(result, attribute))
    for line in list(lines)[:_LINES]:
        dtypes = [
            _SHORT.get(result.dtype, result.dtype) for result in results if line in getattr(result, attribute)
        ]
        only = f" ({', '.join(dtypes)})" if len(dtypes) < len(results) else ""
        yield Text.assemble((f"  {label:<10}", "dim"), printable(line + only).replace("\n", "\n" + " " * 12))
    if len(lines) > _LINES:
        yield Text(f"  {label:<10}and {len(lines) - _LINES} more", "dim")


def counts(result: CheckResult) -> str:
    parts = [f"{result.cases} case{'s' * (result.cases != 1)}"]
    parts += [f"{count} {reason}" for reason, count in result.not_compared.items()]
    parts += [f"{result.remembered} remembered"] * bool(result.remembered)
    return ", ".join(parts)


def _check(results: Sequence[CheckResult], width: int) -> Iterator[RenderableType]:
    yield Text(results[0].name, "bold")
    for result in results:
        status = (f"{result.status:<8}", STYLES.get(result.status, ""))
        yield Text.assemble(f"  {_SHORT.get(result.dtype, result.dtype):<5}", status, counts(result))
    if any(result.tensors for result in results):
        parts = [slice(None)] if width >= 160 else [slice(_FIRST_TABLE), slice(_FIRST_TABLE, None)]
        yield from (_table(results, part) for part in parts)
    yield from _shared_lines(results, "declared", "declared")
    yield from _shared_lines(results, "note", "notes")
    # A branch for one dtype is no gap, so only what no dtype reached is shown.
    swept = [result for result in results if result.status in ("passed", "xfailed")]
    unreached = [{*result.unreached_lines, *result.unreached_configs} for result in swept]
    for first in swept[:1]:
        lines = [
            line
            for line in (*first.unreached_lines, *first.unreached_configs)
            if all(line in each for each in unreached)
        ]
        yield from _shared_lines([replace(first, notes=lines)], "unreached", "notes")
    yield Text()


def summary(results: Sequence[CheckResult], profile: str | None, seed: int | None, partial: bool) -> Text:
    tally: Counter[str] = Counter(result.status for result in results)
    line = Text(", ").join(
        Text(f"{tally[status]} {status}", STYLES[status]) for status in STYLES if status in tally
    )
    devices = sorted({result.device for result in results if result.device})
    facts = [
        f"{sum(result.cases for result in results)} cases compared"
        + f" on {', '.join(devices)}" * bool(devices)
    ]
    facts += [f"profile {profile}"] * (profile is not None) + [f"seed {seed}"] * (seed is not None)
    facts += ["the run was cut short, so this report is partial"] * partial
    return Text.assemble("kverify: ", line if tally else "no checks ran", "; " + "; ".join(facts))


def render_text(
    results: Sequence[CheckResult],
    *,
    profile: str | None = None,
    seed: int | None = None,
    partial: bool = False,
    failures: bool = True,
    width: int = 100,
    colour: bool = False,
) -> str:
    console = Console(
        file=(out := io.StringIO()),
        width=_WIDTH,
        force_terminal=colour,
        force_jupyter=False,
        highlight=False,
        color_system="standard" if colour else None,
    )
    for _, group in groupby(results, lambda result: result.name):
        for part in _check(list(group), width):
            console.print(part, soft_wrap=isinstance(part, Text))
    if any(result.tensors for result in results):
        console.print(Text(_LEGEND, "dim"))
    for result in results:
        for problem in (*result.known_faults, *(result.problems if failures else ())):
            headline, _, body = printable(problem.message).partition("\n")
            style = STYLES["xfailed" if problem in result.known_faults else result.status]
            console.print(Text.assemble((headline, style), "\n" * bool(body), body, "\n"), soft_wrap=True)
    console.print(summary(results, profile, seed, partial), soft_wrap=True)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def printable(text: str) -> str:
    """Control characters in a user's message must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
