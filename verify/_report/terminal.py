"""The report as text. Users' names and messages are never read as markup."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.console import Console, RenderableType
from rich.text import Text

from kverify._report.results import CheckResult
from kverify._report.table import LEGEND, tables
from kverify._report.words import STYLES, counts, plural, printable, short_dtype

_UNWRAPPED = 10_000  # columns: the tables fit themselves to the width, and a command must stay in one piece
_LINES = 8  # of notes under a check; report.json has them all


def _labelled(label: str, by_dtype: Mapping[str, Sequence[str]], limit: int | None = None) -> Iterator[Text]:
    """Each line once, with the dtypes that it holds for unless that is all of them."""
    lines = list(dict.fromkeys(line for each in by_dtype.values() for line in each))
    for line in lines[:limit]:
        dtypes = [short_dtype(dtype) for dtype, each in by_dtype.items() if line in each]
        only = f" ({', '.join(dtypes)})" if len(dtypes) < len(by_dtype) else ""
        yield Text.assemble((f"  {label:<10}", "dim"), printable(line + only).replace("\n", "\n" + " " * 12))
    if limit is not None and len(lines) > limit:
        yield Text(f"  {label:<10}and {len(lines) - limit} more", "dim")


def _unreached(results: Sequence[CheckResult]) -> list[str]:
    """A branch for one dtype is no gap, so this is only what no dtype reached."""
    swept = [result for result in results if result.status in ("passed", "xfailed")]
    gaps = [[*result.unreached_lines, *result.unreached_configs] for result in swept]
    return [line for line in gaps[0] if all(line in each for each in gaps)] if gaps else []


def _check(results: Sequence[CheckResult], width: int) -> Iterator[RenderableType]:
    yield Text(printable(results[0].name), "bold")
    for result in results:
        status = (f"{result.status:<8}", STYLES.get(result.status, ""))
        yield Text.assemble(f"  {short_dtype(result.dtype):<5}", status, counts(result))
    yield from tables(results, width)
    yield from _labelled("declared", {result.dtype: result.declared for result in results})
    yield from _labelled("note", {result.dtype: result.notes for result in results}, _LINES)
    yield from _labelled("unreached", {"": _unreached(results)}, _LINES)
    yield Text()


def _paragraphs(results: Sequence[CheckResult], failures: bool) -> Iterator[Text]:
    """The findings of one check. An error that is the same in several dtypes is told once."""
    told = set()
    for result in results:
        found = [(problem, "xfailed") for problem in result.known_faults]
        if failures:
            found += [(problem, result.status) for problem in result.problems]
        for problem, status in found:
            text = problem.message.removeprefix(result.title)
            if problem.kind == "error" and text in told:
                continue
            told.add(text)
            headline, newline, body = printable(problem.message).partition("\n")
            yield Text.assemble((headline, STYLES.get(status, "")), newline, body, "\n")


def _summary(results: Sequence[CheckResult], profile: str | None, seed: int | None, partial: bool) -> Text:
    tally: Counter[str] = Counter(result.status for result in results)
    verdicts = [
        Text(plural(tally[status], status) if status == "error" else f"{tally[status]} {status}", style)
        for status, style in STYLES.items()
        if status in tally
    ]
    facts = [f"{plural(sum(result.cases for result in results), 'case')} compared"]
    if devices := sorted({result.device for result in results if result.device}):
        facts[0] += f" on {', '.join(devices)}"
    if profile is not None:
        facts.append(f"profile {profile}")
    if seed is not None:
        facts.append(f"seed {seed}")
    if partial:
        facts.append("not every check ran, so this report is partial")
    opening = Text(", ").join(verdicts) if verdicts else "no checks ran"
    return Text.assemble("kverify: ", opening, "; " + "; ".join(facts))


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
    checks = [list(group) for _, group in groupby(results, lambda result: result.name)]
    parts = [part for check in checks for part in _check(check, width)]
    if any(result.tensors for result in results):
        parts.append(Text(LEGEND, "dim"))
    parts += [paragraph for check in checks for paragraph in _paragraphs(check, failures)]
    parts.append(_summary(results, profile, seed, partial))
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
