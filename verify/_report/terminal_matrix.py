"""The terminal's matrix: a row for each check, with its worst errors in each dtype."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.text import Text

from kverify._core.results import CheckResult, severity
from kverify._report import formatting
from kverify._report.formatting import STYLES, number, one_line, short_dtype

_HEADINGS = ("norm-rel", "ulps", "used")
_GAP = "  "


def matrix(checks: Sequence[Sequence[CheckResult]], width: int) -> Iterator[Text]:
    """The lines of the matrix. A name for which `width` has no room takes a line of its own."""
    if not checks:
        return
    names = list(formatting.short_names(check[0].name for check in checks).values())
    statuses = [one_line(max((each.status for each in check), key=formatting.urgency)) for check in checks]
    dtypes = sorted({result.dtype for check in checks for result in check}, key=formatting.dtype_order)
    columns = [_column(dtype, checks) for dtype in dtypes]
    top, headings, *rows = (Text(_GAP) + Text(_GAP).join(cells) for cells in zip(*columns, strict=True))

    indent = max(map(cell_len, statuses)) + 1
    room = width - indent - headings.cell_len
    start = indent + max((size for size in map(cell_len, names) if size <= room), default=0)
    yield Text(" " * start) + top
    yield Text(" " * start) + headings
    for status, name, row in zip(statuses, names, rows, strict=True):
        label = Text.assemble((status.ljust(indent), STYLES.get(status, "")), name)
        if label.cell_len > start:
            yield label
            label = Text()
        yield Text.assemble(label, " " * (start - label.cell_len), row)


def _column(dtype: str, checks: Sequence[Sequence[CheckResult]]) -> list[Text]:
    """One dtype's two lines of headings, and its cell for each check, all of one width."""
    results = [next((result for result in check if result.dtype == dtype), None) for check in checks]
    metrics = [_metrics(result) if result else None for result in results]
    widths = [max(map(len, texts)) for texts in zip(_HEADINGS, *filter(None, metrics), strict=True)]

    def aligned(texts: Sequence[str]) -> str:
        return " ".join(map(str.rjust, texts, widths))

    title = f" {one_line(short_dtype(dtype))} ".center(len(aligned(_HEADINGS)), "-")
    cells = [Text(title, "bold"), Text(aligned(_HEADINGS), "dim")]
    for result, texts in zip(results, metrics, strict=True):
        if result is None:
            cells.append(Text("not run", "dim"))
        else:
            style = "" if result.status == "passed" else STYLES.get(result.status, "")
            cells.append(Text(aligned(texts) if texts else one_line(result.status), style))
    width = max(cell.cell_len for cell in cells)
    return [Text.assemble(" " * (width - cell.cell_len), cell) for cell in cells]


def _metrics(result: CheckResult) -> tuple[str, str, str] | None:
    """The worst of each metric over the tensors. None where they would not show the status."""
    if (worst := formatting.most_used(result)) is None:
        return None
    if result.status != ("passed" if worst.tolerance_used <= 1 else "failed"):
        return None
    if not (measured := [tensor for tensor in result.tensors if tensor.has_errors]):
        return "random", "n/a", formatting.used_by(worst)
    error = max((tensor.norm_rel for tensor in measured), key=severity)
    ulps = max((tensor.max_ulp for tensor in measured), key=severity)
    return number(error), number(ulps), formatting.used_by(worst)
