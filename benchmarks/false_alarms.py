"""Runs correct kernels through default sweeps, seed after seed, and counts the cases that fail.

Usage: python benchmarks/false_alarms.py [--cases N] [--minutes M] [--seed FIRST] [-n WORKERS] TARGET...

The check that has had least time goes next, in its next dtype and with a new seed. A sweep goes on past a
failure. It leaves out the compiles for a GPU and the search for `fused`, which change no verdict on values.
A case in which a declared known fault shows does not count. The exit status is 1 after an alarm or a mishap.
"""

import argparse
import bisect
import itertools
import multiprocessing
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from kverify._describe.description import Description
from kverify._run.entries import Entry
from kverify._run.known import excuse
from kverify._run.ledger import Ledger
from kverify._run.options import choose_device, make_options
from kverify._run.roots import enter
from kverify._run.runner import Runner
from kverify._run.targets import find_checks
from kverify._run.trial import Verdict
from kverify._sweep.case import Case, Outcome, encode
from kverify._sweep.placing import Inputs
from kverify._sweep.profiles import Budget
from kverify.errors import UsageError

SHARES = (0.25, 0.5, 0.7, 0.85, 1.0)  # of the tolerance
NEAREST = 10


@dataclass(frozen=True)
class Turn:
    name: str
    dtype: str
    seeds: range


@dataclass(frozen=True)
class Seen:
    """One case."""

    seed: int
    case: str
    used: float
    tensor: str  # the one that used most
    alarm: str | None


@dataclass(frozen=True)
class Mishap:
    """A sweep that was too weak, or could not be carried out."""

    message: str


class Streaming(Ledger):
    """Hands each case on, and lets no failure end the sweep."""

    send: Callable[[Seen], None]
    seed: int

    def enter(self, inputs: Inputs, verdict: Verdict) -> bool:
        self.tally.not_fused.update(verdict.owed)
        applicable = self.known.applicable(inputs) if verdict.findings else []
        known = [finding for finding in verdict.findings if excuse(finding, applicable)]
        alarms = [
            f"{each.title}: {each.details[:1]!s:.300}" for each in verdict.findings if each not in known
        ]
        if alarms or (verdict.outcome is Outcome.COMPARED and not known):
            shares = [(judged.figures.tolerance_used, name) for name, judged in verdict.tensors.items()]
            self.send(
                Seen(self.seed, encode(inputs.case), *max(shares, default=(0, "")), next(iter(alarms), None))
            )
        return super().enter(inputs, replace(verdict, findings=known))


class Soaking(Runner):
    def attempt(self, case: Case, budget: Budget | None) -> Outcome:
        return super().attempt(replace(case, compiled=False), budget)


def sweep(entry: Entry, dtype: str, seed: int, device: str, send: Callable[[Seen | Mishap], None]) -> None:
    if entry.root is not None:
        enter(entry.root)
    description = description_of(entry)
    assert description is not None, "only sound checks get a turn"
    runner = Soaking(entry.name, description, getattr(torch, dtype), make_options(device=device, seed=seed))
    runner.ledger = ledger = Streaming(entry.name, runner.dtype, description.pair, device)
    ledger.send, ledger.seed = send, seed
    for problem in runner.run().problems:
        send(Mishap(f"seed {seed}: {problem.message}"))


def description_of(entry: Entry) -> Description | None:
    """None for a check that is broken or skipped."""
    found = getattr(entry.check, "_description", None)
    return found if isinstance(found, Description) and found.settings.skip is None else None


def work(pipe: Connection, targets: Sequence[str], device: str) -> None:
    """Sends None whenever it is ready for a turn."""
    torch.set_num_threads(1)
    entries = {entry.name: entry for entry in find_checks(targets)}
    while True:
        pipe.send(None)
        turn = pipe.recv()
        for seed in turn.seeds:
            sweep(entries[turn.name], turn.dtype, seed, device, pipe.send)
            if device == "cuda":
                torch.cuda.synchronize()  # after a bad access this ends the worker, whose context is lost


class Rota:
    def __init__(self, entries: Sequence[Entry], dtypes: Sequence[str], first_seed: int, seeds: int) -> None:
        options = make_options(dtypes=tuple(dtypes))
        self.dtypes: dict[str, Iterator[str]] = {
            entry.name: itertools.islice(itertools.cycle(own), first_seed % 6 + index, None)
            for index, entry in enumerate(entries)
            if (own := entry.dtypes(options))
        }
        self.spent = dict.fromkeys(self.dtypes, 0.0)
        self.running: dict[Turn, float] = {}
        self.seeds = (range(first, first + seeds) for first in itertools.count(first_seed, seeds))

    def begin(self) -> Turn:
        busy = Counter(turn.name for turn in self.running)
        name = min(self.spent, key=lambda name: (busy[name], self.spent[name]))
        turn = Turn(name, next(self.dtypes[name]), next(self.seeds))
        self.running[turn] = time.monotonic()
        return turn

    def end(self, turn: Turn) -> float:
        seconds = time.monotonic() - self.running.pop(turn)
        self.spent[turn.name] += seconds
        return seconds


@dataclass
class Record:
    cases: dict[Turn, list[Seen]] = field(default_factory=dict)
    mishaps: list[str] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(map(len, self.cases.values()))

    def add(self, turn: Turn, event: Seen | Mishap) -> None:
        if isinstance(event, Mishap):
            self.mishaps.append(f"MISHAP {turn.name} [{turn.dtype}] {event.message}")
            print(self.mishaps[-1], flush=True)
            return
        self.cases.setdefault(turn, []).append(event)
        if event.alarm:
            print(f"ALARM {line(turn, event)}\n    {event.alarm}", flush=True)

    def progress(self, turn: Turn, seconds: float) -> str:
        seen = self.cases.get(turn, [])
        worst = max((each.used for each in seen), default=0)
        figures = f"{len(seen)} cases, {seconds:.0f} s, up to {worst:.0%}"
        return f"{self.count:>7} {turn.name} [{turn.dtype}]: {figures}"

    def summary(self) -> tuple[list[str], int]:
        """Its lines, and the number of alarms."""
        rows = [(turn, each) for turn, seen in self.cases.items() for each in seen]
        alarms = [row for row in rows if row[1].alarm]
        passed = sorted((row for row in rows if not row[1].alarm), key=lambda row: -row[1].used)
        counts = Counter((turn.name.partition("::")[0], turn.dtype) for turn, _ in rows)
        dtypes = sorted({dtype for _, dtype in counts})
        lines = [f"{'cases':<50}" + "".join(f"{dtype:>10}" for dtype in dtypes)]
        for source in sorted({source for source, _ in counts}):
            lines.append(f"{source:<50}" + "".join(f"{counts[source, dtype]:>10}" for dtype in dtypes))
        bins = Counter(bisect.bisect_left(SHARES, each.used) for _, each in passed)
        lines += ["tolerance used"] + [f"  up to {top:>4.0%}{bins[i]:>8}" for i, top in enumerate(SHARES)]
        lines += ["nearest to an alarm", *(f"  {line(*row)}" for row in passed[:NEAREST])]
        lines += [f"ALARM {line(*row)}" for row in alarms] + self.mishaps
        seeds = {each.seed for _, each in rows}
        lines.append(
            f"{len(alarms)} alarms and {len(self.mishaps)} mishaps in {len(rows)} cases of "
            f"{len({turn.name for turn in self.cases})} checks, with {len(seeds)} seeds "
            f"from {min(seeds, default=None)} to {max(seeds, default=None)}"
        )
        return lines, len(alarms)


def line(turn: Turn, seen: Seen) -> str:
    return f"{seen.used:.0%} in {seen.tensor}: kverify replay {turn.name} {seen.case}"


def soak(given: argparse.Namespace, rota: Rota, record: Record) -> None:
    context = multiprocessing.get_context("spawn")
    workers: dict[Any, multiprocessing.process.BaseProcess] = {}
    turns: dict[Any, Turn] = {}

    def hire() -> None:
        ours, theirs = context.Pipe()
        workers[ours] = context.Process(target=work, args=(theirs, given.targets, given.device))
        workers[ours].start()
        theirs.close()

    def hear(pipe: Any) -> None:
        try:
            event = pipe.recv()
            if event is not None:
                return record.add(turns[pipe], event)
            if (turn := turns.pop(pipe, None)) is not None:
                print(record.progress(turn, rota.end(turn)), flush=True)
            turns[pipe] = rota.begin()
            pipe.send(turns[pipe])
        except (EOFError, OSError):
            workers.pop(pipe).join()
            if (turn := turns.pop(pipe, None)) is not None:  # one that cannot even start is not replaced
                rota.end(turn)
                record.add(turn, Mishap(f"its worker died, with the seeds {list(turn.seeds)}"))
                hire()

    deadline = time.monotonic() + 60 * given.minutes
    try:
        for _ in range(given.n):
            hire()
        while workers and record.count < given.cases and time.monotonic() < deadline:
            for pipe in wait(list(workers), timeout=1):
                hear(pipe)
    finally:
        for worker in workers.values():
            worker.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--cases", type=int, default=20_000, help="stop after so many")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="or after so long")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument(
        "--in-a-row", type=int, default=1, help="seeds in each turn, to share a GPU's compiles"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", action="append", default=[])
    parser.add_argument("-k", type=re.compile, default="", help="a regular expression for the checks' names")
    parser.add_argument("-n", type=int, default=multiprocessing.cpu_count(), help="workers")
    given = parser.parse_args()
    try:
        given.device = choose_device(given.device)
        entries = [entry for entry in find_checks(given.targets) if given.k.search(entry.name)]
        rota = Rota(list(filter(description_of, entries)), given.dtype, given.seed, given.in_a_row)
    except UsageError as error:
        parser.error(str(error))
    for entry in itertools.filterfalse(description_of, entries):
        print(f"left out, as broken or skipped: {entry.name}")
    if not rota.spent or min(given.n, given.in_a_row) < 1:
        parser.error("there is nothing to run: see -k, --dtype, -n and --in-a-row.")
    record = Record()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        soak(given, rota, record)
    except KeyboardInterrupt:
        print("stopped early")
    lines, alarms = record.summary()
    print(*lines, f"on {torch.cuda.get_device_name() if given.device == 'cuda' else 'the CPU'}", sep="\n")
    return 1 if alarms or record.mishaps or not record.count else 0


if __name__ == "__main__":
    sys.exit(main())
