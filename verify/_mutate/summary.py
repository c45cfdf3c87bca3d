"""The text of a mutation run. Imports no torch."""

import ast
import linecache
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from kverify._findings import shown_path
from kverify._mutate.results import Fate, Mutant, Tried, score_of
from kverify._report.results import CheckResult
from kverify._report.words import plural, printable, some, used
from kverify._run.options import Options

_ADVICE = {
    Fate.UNREACHED: "sweep the option or the size that leads there",
    Fate.UNSEEN: "widen `dims`, `layouts` or `values`, unless the change is harmless",
    Fate.TOLERATED: 'drop a hand-set tolerance, sweep fp32, or declare precision="fused"',
    Fate.EXCUSED: "narrow that fault with `tensor` and `when`",
}


def summary(
    tried: Sequence[Tried],
    mutants: Sequence[Mutant],
    results: Sequence[CheckResult],
    options: Options,
    seconds: float,
    min_score: float,
) -> str:
    devices = "/".join(sorted({result.device for result in results if result.device}))
    facts = f"{options.profile} profile, {devices}, seed {options.seed}, {seconds:.0f} s"
    parts = [
        list(
            _survivors(sorted((each for each in tried if each.fate.survives), key=lambda each: each.mutant))
        ),
        list(_by_kind(tried)),
        [*_by_fate(tried), *_left_out(mutants, results)],
        [f"{_score(tried, len(mutants), min_score)} ({facts})"],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts if lines)


def _survivors(survivors: Sequence[Tried]) -> Iterator[str]:
    """Those of a line that no case reaches go together."""
    unreached = Counter(each.mutant.place for each in survivors if each.fate is Fate.UNREACHED)
    for each in survivors:
        mutant = each.mutant
        head = f"{shown_path(mutant.file)}:{mutant.line} in {mutant.function}"
        if each.fate is not Fate.UNREACHED:
            share = f", at up to {used(each.used)} of it" * (each.fate is Fate.TOLERATED)
            yield f"{head}: {mutant.kind}. {each.fate.value.capitalize()}{share}"
            before, after = _change(mutant)
            yield from (f"  - {before}", f"  + {after}")
        elif count := unreached.pop(mutant.place, 0):
            yield f"{head}: {plural(count, 'mutant')}. {each.fate.value.capitalize()}"
            yield f"    {linecache.getline(*mutant.place).strip()}"


def _change(mutant: Mutant) -> tuple[str, str]:
    """A lone name or number may stand more than once in its line, so it is shown there."""
    if not re.fullmatch(r"[\w.]+", mutant.before):
        return mutant.before, mutant.after
    lines = zip(mutant.original.split("\n"), mutant.text.split("\n"), strict=True)
    return next((old.strip(), new.strip()) for old, new in lines if old != new)


def _by_kind(tried: Sequence[Tried]) -> Iterator[str]:
    counted = Counter(each.mutant.kind for each in tried if each.fate.counts)
    caught = Counter(each.mutant.kind for each in tried if each.fate.is_caught)
    rows = [(kind, count, caught[kind], count - caught[kind]) for kind, count in sorted(counted.items())]
    for kind, *cells in [("fault", "mutants", "caught", "survived"), *rows] if rows else []:
        yield f"{kind:<24}" + "".join(f"{cell:>10}" for cell in cells)


def _by_fate(tried: Sequence[Tried]) -> Iterator[str]:
    fates = Counter(each.fate for each in tried)
    for fate in (fate for fate in _ADVICE if fates[fate]):
        yield f"{fates[fate]} survived since {fate.value}: {_ADVICE[fate]}"
    if accidents := [f"{fates[fate]} {fate.value}" for fate in (Fate.HUNG, Fate.CRASHED) if fates[fate]]:
        yield f"Among those caught: {', '.join(accidents)}"
    if uncounted := [f"{fates[fate]} that {fate.value}" for fate in Fate if fates[fate] and not fate.counts]:
        yield f"Not counted: {', '.join(uncounted)}"


def _left_out(mutants: Sequence[Mutant], results: Sequence[CheckResult]) -> Iterator[str]:
    mutated = {(mutant.file, mutant.function) for mutant in mutants}
    files = sorted({file for file, _ in mutated})
    names = [name for file in files for name in _triton_functions(file) if (file, name) not in mutated]
    if names:
        yield f"Not mutated, since no case calls them: {some(names)}"
    if skipped := [result.title for result in results if result.status == "skipped"]:
        yield f"Skipped: {some(skipped)}"


def _triton_functions(file: str) -> list[str]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:  # it has been edited since
        return []
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    return [
        function.name
        for function in functions
        if any(ast.unparse(each).partition("(")[0].endswith("jit") for each in function.decorator_list)
    ]


def _score(tried: Sequence[Tried], total: int, min_score: float) -> str:
    if (score := score_of(tried)) is None:
        return "No score: no mutant counts"
    caught, counted = sum(each.fate.is_caught for each in tried), sum(each.fate.counts for each in tried)
    text = f"{math.floor(1000 * caught / counted) / 10:g}%: {caught} of {plural(counted, 'mutant')} caught"
    if len(tried) < total:
        return f"PARTIAL, with {total - len(tried)} not tried. Score so far {text}"
    return f"Score {text}" + f", which is below --min-score {min_score:g}" * (score < min_score)
