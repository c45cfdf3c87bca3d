"""report.html: one file that works offline. Its scripts draw only what is looked at."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Sequence
from importlib import resources
from itertools import groupby
from typing import Any

import jinja2

from kverify._report import speed_cells, words
from kverify._report.plain import to_plain
from kverify._report.report import Report, exit_status
from kverify._report.results import HEAT_EDGES, ULP_EDGES, CheckResult, Problem, TensorResult, severity
from kverify._report.speed_page import speed_groups
from kverify._report.table import HEADINGS, cells

_SCRIPTS = ("dom.js", "charts.js", "grids.js", "tensors.js", "detail.js", "speeds.js", "matrix.js")
_WITHOUT_SCRIPTS = 200  # messages for a viewer that runs no scripts


def render_page(report: Report) -> str:
    results = report._results
    checks = [list(group) for _, group in groupby(results, lambda result: result.name)]
    data = {
        "dtypes": [
            words.short_dtype(dtype) for dtype in sorted({r.dtype for r in results}, key=words.dtype_order)
        ],
        "headings": [" ".join(heading).strip() for heading in HEADINGS],
        "ulpEdges": ULP_EDGES,
        "heatEdges": HEAT_EDGES,
        "checks": [_check(check) for check in checks],
        "speeds": speed_groups(report._speeds, results),
    }
    # Packed, a large report is a fifth of the size, and no user's text meets the HTML parser.
    packed = gzip.compress(json.dumps(to_plain(data), separators=(",", ":")).encode(), 6, mtime=0)
    script = "\n".join(['"use strict";', *map(_part, _SCRIPTS)])
    urgent = sorted(results, key=lambda result: -words.urgency(result.status))
    status = exit_status(results, report._partial)
    return (
        jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
        .from_string(_part("report.html.jinja"), globals={"printable": words.printable})
        .render(
            headline=words.headline(results, report._partial),
            tone=("passed", "failed", "error")[status],
            facts=words.run_facts(results, **report._facts()),
            partial=report._partial,
            versions={name: version for name, version in report._versions.items() if version},
            results=urgent,
            messages=[p.message for r in urgent for p in (*r.problems, *r.known_faults)][:_WITHOUT_SCRIPTS],
            speeds_legend=speed_cells.legend(report._speeds),
            style=_part("report.css"),
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            data=base64.b64encode(packed).decode(),
        )
    )


def _part(name: str) -> str:
    return resources.files("kverify._report.web").joinpath(name).read_text(encoding="utf-8")


def _check(results: Sequence[CheckResult]) -> dict[str, Any]:
    path, separator, name = words.one_line(results[0].name).partition("::")
    return {
        "path": path * bool(separator),
        "name": name if separator else path,
        "unreached": len(words.unreached(results)),
        "results": [_result(result) for result in results],
    }


def _result(result: CheckResult) -> dict[str, Any]:
    most = max((severity(tensor.tolerance_used) for tensor in result.tensors), default=None)
    lines = {
        "declared": result.declared,
        "notes": result.notes,
        "unreached": words.unreached_in(result),
    }
    return {name: [words.printable(line) for line in each] for name, each in lines.items()} | {
        "dtype": words.short_dtype(result.dtype),
        "status": words.one_line(result.status),
        "urgency": words.urgency(result.status),
        "used": None if most is None else _rounded(min(most, 1e300)),
        "usedText": "" if most is None else words.used(most),
        "counts": words.counts(result),
        "cases": result.cases,
        "notCompared": result.not_compared,
        "device": result.gpu or result.device,
        "seconds": result.seconds,
        "findings": [_finding(result, p, known=False) for p in result.problems]
        + [_finding(result, p, known=True) for p in result.known_faults],
        "tensors": [_tensor(tensor) for tensor in result.tensors],
        "coverage": {
            group: [[name, list(levels.items())] for name, levels in names.items()]
            for group, names in result.coverage.items()
        },
        "pictures": result.pictures,
    }


def _rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def _tensor(tensor: TensorResult) -> dict[str, Any]:
    used = severity(tensor.tolerance_used)
    return {
        "name": words.one_line(tensor.name),
        "cells": cells(tensor),
        "used": _rounded(used),
        "over": used > 1,
        "cases": tensor.cases,
        "ulps": tensor.ulp_histogram,
        "sizes": [
            [
                dim,
                [[size, _rounded(a, 2), _rounded(b, 2), int(not share <= 1)] for size, a, b, share in points],
            ]
            for dim, points in tensor.by_size.items()
        ],
    }


def _finding(result: CheckResult, problem: Problem, *, known: bool) -> dict[str, Any]:
    """The reverse of `paragraph`. A line of any other form is kept whole, with no label."""
    headline, *rest = words.printable(problem.message).split("\n")
    details: list[list[str]] = []
    for line in rest:
        if details and line.startswith(" " * 18):
            details[-1][1] += "\n" + line[18:]
        elif match := re.fullmatch(r"  (\S.{14}) (.*)", line):
            details.append([match[1].rstrip(), match[2]])
        else:
            details.append(["", line])
    return {
        "headline": headline.removeprefix(f"{result.title}: "),
        "details": details,
        "known": known,
        "heatMap": problem.heat_map,
    }
