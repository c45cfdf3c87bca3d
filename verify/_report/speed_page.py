"""The tables of speeds, as the page's script takes them."""

import math
from collections.abc import Sequence
from typing import Any

from kverify._report import speed_cells
from kverify._report.results import CheckResult
from kverify._report.speeds import Table
from kverify._report.words import one_line, short_dtype


def speed_groups(tables: Sequence[Table], results: Sequence[CheckResult]) -> list[dict[str, Any]]:
    """Tables that differ only in the swept dim make one group, and one plot."""
    groups: dict[object, list[Table]] = {}
    for number, table in enumerate(tables):
        rest = [item for item in table.sizes.items() if item[0] not in table.swept]
        key = (table.op, table.size, table.dtype, table.gpu, *table.swept, *rest, *table.options.items())
        groups.setdefault(key if table.swept else number, []).append(table)
    return [
        {
            "title": one_line(f"{group[0].op} [{short_dtype(group[0].dtype)}] {group[0].size}"),
            "swept": one_line(" = ".join(group[0].swept)),
            "tables": [_table(table, results) for table in sorted(group, key=_swept_size)],
        }
        for group in groups.values()
    ]


def _swept_size(table: Table) -> int:
    return table.dims.get(table.swept[0], math.prod(table.leading)) if table.swept else 0


def _table(table: Table, results: Sequence[CheckResult]) -> dict[str, Any]:
    cells, label = speed_cells.cells_of(table, results), speed_cells.labels(table)
    facts = [one_line(table.case), speed_cells.options_of(table), one_line(table.gpu or "")]
    return {
        "facts": " · ".join(filter(None, facts)),
        "size": _swept_size(table),
        "headings": cells.headings,
        "rows": list(cells.rows.items()),
        "notes": cells.notes,
        "points": [
            {
                "name": label[row.name],
                "forward": row.forward and row.forward.median,
                "total": row.total and row.total.median,
                "error": speed_cells.worst_error(row),
            }
            for row in table.rows
            if row.forward
        ],
    }
