"""The report as text. Users' names and messages are never read as markup."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from kverify._core.results import RELATIVE_FLOOR, CheckResult, paragraph
from kverify._report import formatting
from kverify._report.equal_failures import Occurrence, equal_failures
from kverify._report.formatting import (
    LOOSER,
    METRICS,
    STYLES,
    first_few,
    one_line,
    plural,
    printable,
    short_dtype,
)
from kverify._report.run_result import RunResult
from kverify._report.settings_to_paste import paragraph_for
from kverify._report.speeds import cells_of, legend, options_of
from kverify._report.terminal_matrix import matrix

_Row = tuple[str, list[str], str]  # a label, the cells and their style
_UNWRAPPED = 10_000  # columns: the tables fit themselves to the width, and a command must stay in one piece
_LINES = 8  # of notes under a check whose tensors are limited too
_REMARKS = 4  # of each kind, under the matrix
_PIPE_WIDTH = 120
_MATRIX_LEGEND = """\
norm-rel: |error| / |exact|. ulps: the error in steps of the dtype. used: the
share of the tolerance. Each is the worst over the tensors and the cases, and
an ill-conditioned case has both a large error and a large tolerance."""
_LEGEND = f"""\
Metrics are the worst over the cases. norm-rel is |error| / |expected|.
formula error: the norm-rel that is left with the kernel's roundings removed.
used: how much of the tolerance the error takes, by the test that took most.
met: the tightest precision met. "rounded" is within rounding of the
  exact result, and is measured against that bound.
loose: the elements whose tolerance exceeds their value, in the loosest case.
rel divides by at least {RELATIVE_FLOOR:.0%} of the tensor's rms value, and the tolerance.
|got| and |exact| are mean magnitudes. A negative bias is toward zero.
"""


def render_text(
    run: RunResult,
    *,
    verbose: bool = False,
    max_tensors: int | None = None,
    failures: bool = True,
    width: int = 100,
    colour: bool = False,
) -> str:
    """The matrix, the speeds, the failures, the settings that avoid them and a summary line.

    With `verbose`, each check's tables come first, with at most `max_tensors` rows for a dtype, and its
    known faults are printed as failures are.
    """
    checks = run.checks()
    parts = [*(_tables(checks, width, max_tensors) if verbose else _overview(checks, width))]
    parts += _speeds(run, width)
    for check in checks:
        if verbose:
            parts += _paragraphs(check, known=True)
        if failures:
            parts += _paragraphs(check)
    parts += [Text(printable(text) + "\n") for text in map(paragraph_for, checks) if text]
    return _rendered([*parts, _summary(run)], colour)


def render_speeds(run: RunResult, remarks: Sequence[str], *, width: int = 100, colour: bool = False) -> str:
    """The output of `kverify bench`: the speeds and, of the checks, only what went wrong."""
    parts = [*_speeds(run, width), *(Text(printable(each) + "\n") for each in remarks)]
    parts += [text for check in run.checks() for text in _paragraphs(check)]
    return _rendered([*parts, _summary(run)], colour)


def style() -> dict[str, Any]:
    """The `width` and `colour` for `render_text`."""
    return {
        "width": shutil.get_terminal_size((_PIPE_WIDTH, 24)).columns,
        "colour": sys.stdout.isatty() and "NO_COLOR" not in os.environ,
    }


def show(text: str) -> None:
    """Print text, with escapes for the characters that the terminal cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _overview(checks: Sequence[Sequence[CheckResult]], width: int) -> Iterator[Text]:
    """The matrix, and under it a few lines on what qualifies its verdicts."""
    if not checks:
        return
    yield from matrix(checks, width)
    yield Text()
    results = [result for check in checks for result in check]
    yield from _remarks("skipped", results, lambda r: [r.skip_reason] if r.status == "skipped" else [])
    yield from _remarks("declared", results, _weakening)
    yield from _remarks("note", results, lambda r: r.notes[1:] if r.status == "skipped" else r.notes)
    yield from _remarks("limit", results, formatting.limits_in)
    if any(result.tensors for result in results):
        yield Text(f"{_MATRIX_LEGEND}\nA run with -v prints {_left_out(checks)}.\n", "dim")
    else:
        yield Text()


def _weakening(result: CheckResult) -> list[str]:
    """The declarations that loosen the tolerance or leave out gradients."""
    return [x for x in result.declared if x.startswith(LOOSER) or x in result.gradients_left_out]


def _remarks(
    label: str, results: Sequence[CheckResult], lines_of: Callable[[CheckResult], Sequence[str]]
) -> Iterator[Text]:
    """Each line once, with its checks: all that were inferred or go with a failure, and a few others."""
    names = formatting.short_names(result.name for result in results)
    holders: dict[str, dict[str, None]] = {}
    needed = set()
    for result in results:
        for line in lines_of(result):
            holders.setdefault(line, {})[names[result.name]] = None
            if formatting.needs_attention(result.status) or line in result.inferred:
                needed.add(line)
    ranked = sorted(holders, key=lambda line: line not in needed)
    lines = [f"{first_few(list(holders[line]), 4)}: {line}" for line in ranked]
    yield from _labelled(label, {"": lines}, max(len(needed), _REMARKS))


def _left_out(checks: Sequence[Sequence[CheckResult]]) -> str:
    """What only the verbose report has, in words."""
    known = sum(len(_grouped(check, known=True)) for check in checks)
    unreached = sum(len(formatting.unreached(check)) for check in checks)
    parts = ["each tensor"]
    if known:
        parts.append(plural(known, "known fault"))
    if unreached:
        parts.append(f"{plural(unreached, 'path')} that never ran")
    return ", and ".join(parts)


def _tables(
    checks: Sequence[Sequence[CheckResult]], width: int, max_tensors: int | None
) -> Iterator[RenderableType]:
    """Each check's tensors and notes and, of several checks, the matrix."""
    for check in checks:
        yield from _check(check, width, max_tensors)
    if any(result.tensors for check in checks for result in check):
        yield Text(_LEGEND, "dim")
    if len(checks) > 1:
        yield from (*matrix(checks, width), Text())


def _labelled(label: str, by_dtype: Mapping[str, Sequence[str]], limit: int | None = None) -> Iterator[Text]:
    """Each line once, with the dtypes that it holds for unless that is all of them."""
    lines = list(dict.fromkeys(line for each in by_dtype.values() for line in each))
    for line in lines[:limit]:
        dtypes = [short_dtype(dtype) for dtype, each in by_dtype.items() if line in each]
        only = f" ({', '.join(dtypes)})" if len(dtypes) < len(by_dtype) else ""
        yield Text.assemble((f"  {label:<10}", "dim"), printable(line + only).replace("\n", "\n" + " " * 12))
    if limit is not None and len(lines) > limit:
        yield Text(f"  {label:<10}and {len(lines) - limit} more", "dim")


def _check(results: Sequence[CheckResult], width: int, max_tensors: int | None) -> Iterator[RenderableType]:
    yield Text(one_line(results[0].name), "bold")
    for result in results:
        dtype, status = one_line(short_dtype(result.dtype)), one_line(result.status)
        counts = one_line(formatting.counts(result))
        yield Text.assemble(f"  {dtype:<4} ", (f"{status:<7} ", STYLES.get(status, "")), counts)
    most = max(len(result.tensors) for result in results)
    limit = max_tensors or most
    yield from _fitted(list(METRICS), list(_metric_rows(results, limit)), width)
    if most > limit:
        note = f"these {limit} of {most} tensors use most of their tolerance"
        yield Text(f"  {note}; `kverify report` prints all", "dim")
    yield from _labelled("declared", {result.dtype: result.declared for result in results})
    lines = _LINES if max_tensors else None
    yield from _labelled("note", {result.dtype: result.notes for result in results}, lines)
    yield from _labelled("limit", {each.dtype: formatting.limits_in(each) for each in results}, lines)
    yield from _labelled("unreached", {"": formatting.unreached(results)}, lines)
    yield Text()


def _grouped(results: Sequence[CheckResult], known: bool) -> list[list[Occurrence]]:
    return equal_failures(
        Occurrence(result, problem)
        for result in results
        for problem in (result.known_faults if known else result.problems)
    )


def _paragraphs(results: Sequence[CheckResult], known: bool = False) -> Iterator[Text]:
    """One check's failures, or its `known` faults. One that other dtypes have too adds a line for each."""
    for first, *others in _grouped(results, known):
        same = [(f"same in {short_dtype(x.result.dtype)}", x.command) for x in others if x.command]
        if others and not same:
            same = [("same in", ", ".join(short_dtype(x.result.dtype) for x in others))]
        headline, newline, body = printable(paragraph(first.problem.message, same)).partition("\n")
        status = "xfailed" if known else first.result.status
        yield Text.assemble((headline, STYLES.get(status, "")), newline, body, "\n")


def _speeds(run: RunResult, width: int) -> Iterator[RenderableType]:
    for table in run.speeds:
        cells, options = cells_of(table, run.results), options_of(table)
        yield Text(one_line(table.title), "bold")
        if options:
            yield Text(f"  {options}", "dim")
        rows = [(f"  {label}", texts, "") for label, texts in cells.rows.items()]
        yield from min((list(_fitted(cells.headings, rows, width, gap)) for gap in (2, 1)), key=len)
        yield from (Text(f"  {line}", STYLES.get(status, "")) for status, line in cells.notes)
        yield Text()
    if any(row.forward for table in run.speeds for row in table.rows):
        yield Text(legend(run.speeds), "dim")


def _summary(run: RunResult) -> Text:
    verdicts = formatting.verdicts(run.results)
    found = [Text(one_line(text), STYLES.get(status, "")) for status, text in verdicts.items()]
    opening = Text(", ").join(found) if found else "no checks ran"
    return Text.assemble("kverify: ", opening, one_line("; " + "; ".join(run.facts())))


def _rendered(parts: Sequence[RenderableType], colour: bool) -> str:
    console = Console(
        file=(out := io.StringIO()),
        width=_UNWRAPPED,
        force_terminal=colour,
        force_jupyter=False,
        highlight=False,
        color_system="standard" if colour else None,
    )
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())


def _metric_rows(results: Sequence[CheckResult], limit: int) -> Iterator[_Row]:
    for result in results:
        for index, tensor in enumerate(formatting.worst_tensors(result.tensors, limit)):
            label = one_line(f"  {short_dtype(result.dtype) if index == 0 else '':<4} {tensor.name}")
            cells = [one_line(cell(tensor)) for cell in METRICS.values()]
            yield label, cells, "" if tensor.tolerance_used <= 1 else STYLES["failed"]


def _fitted(headings: list[tuple[str, str]], rows: list[_Row], width: int, gap: int = 1) -> Iterator[Table]:
    """The columns in as few tables as the width allows. A wrapped or cut number would be of no use."""
    if not rows:
        return
    labels, cells, _ = zip(*rows, strict=True)
    widths = [gap + max(map(len, (*top, *texts))) for top, *texts in zip(headings, *cells, strict=True)]
    room = width - max(map(len, labels))
    groups = [[0]]
    for column in range(1, len(widths)):
        if sum(widths[each] for each in (*groups[-1], column)) > room:
            groups.append([])
        groups[-1].append(column)
    for group in groups:
        table = Table("", box=None, pad_edge=False, padding=(0, 0, 0, gap), header_style="dim")
        for column in group:
            table.add_column(Text("\n".join(headings[column])), justify="right")
        for label, row, row_style in rows:
            if any(row[column] for column in group):
                table.add_row(Text(label), *(Text(row[column], row_style) for column in group))
        yield table
