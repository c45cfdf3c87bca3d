"""Counts the results, and writes them as Markdown."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.power.campaign import Results
from benchmarks.power.corpus import DTYPES
from benchmarks.power.faults.equivalents import EQUIVALENTS
from benchmarks.power.faults.fault import HALF, SLIGHT, Fault
from benchmarks.power.records import IDENTICAL, LABELLED, SAME, SWEEP, USUAL, Catches
from benchmarks.power.rules import FUSED, KVERIFY, NAMES

_TITLES = {USUAL: "On one round shape, with unit-normal inputs", SWEEP: "On kverify's cases"}


@dataclass(frozen=True)
class _Tried:
    fault: Fault
    on: dict[str, Catches]  # by set of cases

    @property
    def changed(self) -> set[str]:
        return {dtype for each in self.on.values() for dtype in each.changed}

    @property
    def void(self) -> str | None:
        """Why it is no fault. No rule's verdict has a say in that."""
        reasons = [self.on[SWEEP].void, self.on[USUAL].void]
        if barred := [why for why in reasons if why not in (None, SAME, IDENTICAL)]:
            return barred[0]
        if not self.changed:
            return reasons[0]
        return LABELLED if self.fault.name in EQUIVALENTS else None


def _share(count: int, total: int) -> str:
    return f"{count} ({count / total:.1%})" if total else "0"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |"
    yield "|---|" + "--:|" * (len(header) - 1)
    yield from (f"| {' | '.join(map(str, row))} |" for row in rows)
    yield ""


def _told_apart(faults: Sequence[_Tried], cases: str, rule: str, dtypes: Collection[str] = DTYPES) -> int:
    return sum(each.on[cases].told_apart.get(rule) in dtypes for each in faults)


def _by_rule(results: Results, faults: Sequence[_Tried], cases: str) -> Iterator[str]:
    alarms = [each for each in results.alarms if each.cases == cases]
    slight = [each for each in faults if each.fault.kind in SLIGHT]
    narrow = [each for each in slight if each.changed & set(HALF)]
    coarse = [each for each in slight if DTYPES[0] in each.changed]
    header = [
        "Rule",
        f"False alarms, of {len(alarms)}",
        f"Faults caught, of {len(faults)}",
        "Told apart",
        f"Slight, of {len(slight)}",
        f"in 16 bits, of {len(narrow)}",
        f"in bf16, of {len(coarse)}",
    ]
    rows = [
        [
            rule,
            sum(rule in each.rejected for each in alarms),
            _share(sum(rule in each.on[cases].caught for each in faults), len(faults)),
            _share(_told_apart(faults, cases, rule), len(faults)),
            _told_apart(slight, cases, rule),
            _told_apart(narrow, cases, rule, HALF),
            _told_apart(coarse, cases, rule, DTYPES[:1]),
        ]
        for rule in NAMES
    ]
    rows[NAMES.index(FUSED)][3:] = [""] * 4
    yield f"{_TITLES[cases]} ({sum(each.compared for each in alarms):,} cases of correct kernels):\n"
    yield from _markdown(header, rows)


def _by_kind(faults: Sequence[_Tried]) -> Iterator[str]:
    rows = []
    for kind, count in Counter(each.fault.kind for each in faults).most_common():
        own = [each for each in faults if each.fault.kind == kind]
        best = max(_told_apart(own, USUAL, rule) for rule in NAMES if KVERIFY not in rule)
        rows.append([kind, count, _told_apart(own, SWEEP, KVERIFY), best])
    return _markdown(["Kind", "Faults", "kverify", "The best other rule, on the round shape"], rows)


def summary(results: Results) -> Iterator[str]:
    tried = [
        _Tried(fault, {cases: results.catches[fault.name, cases] for cases in _TITLES})
        for fault in sorted(results.faults, key=lambda fault: fault.name)
        if all((fault.name, cases) in results.catches for cases in _TITLES)
    ]
    faults = [each for each in tried if each.void is None]
    for cases in _TITLES:
        yield from _by_rule(results, faults, cases)
    yield from _by_kind(faults)
    for why, count in Counter(each.void for each in tried if each.void).most_common():
        yield f"Left out: {count} that {why}."
    died = sum(each.on[SWEEP].has_died for each in faults)
    yield f"{died} hung or ended their process, which counts as caught for every rule."
    for alarms in results.alarms:
        if KVERIFY in alarms.rejected:
            yield f"False alarm: {alarms.subject} {alarms.rejected[KVERIFY]}"
    for each in faults:
        if KVERIFY not in (found := each.on[SWEEP]).told_apart:
            others = "; ".join(found.told_apart) or "no rule"
            yield f"Missed: {each.fault.name} (told apart by {others}) {found.evidence}"
    if unfinished := len(results.faults) - len(tried):
        yield f"{unfinished} faults were not finished. A miss takes longest, so the shares are too high."
    yield from (f"Not carried out: {message}" for message in results.mishaps)
