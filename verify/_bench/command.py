"""`kverify bench`: the sweeps, then the tables of those that pass. Imports no torch."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from kverify._bench.contest import Contest, Lineup, Played, Resize
from kverify._isolate.messages import Errand, Job
from kverify._isolate.pool import Pool
from kverify._report.console import show, style
from kverify._report.progress import Progress
from kverify._report.report import Report, exit_status
from kverify._report.results import CheckResult
from kverify._report.speeds import BASELINES, Row, Table, withheld
from kverify._report.terminal import render_speeds
from kverify._report.words import urgency
from kverify._run.plan import Plan
from kverify._run.session import term_as_interrupt
from kverify.errors import UsageError

_ERRANDS = "kverify._bench.errands"
_GPU_CLOCK = "kverify._bench.clock:GpuClock"


def bench(
    plan: Plan,
    keywords: str | None,
    resizes: Sequence[Resize],
    without: Sequence[str],
    clock: str = _GPU_CLOCK,
) -> int:
    _validate(resizes)
    with (
        term_as_interrupt(),
        tempfile.TemporaryDirectory(prefix="kverify-") as folder,
        closing(Pool(plan.workers or "auto", plan.timeout, plan.options.device)) as pool,
        Progress() as progress,
    ):
        meeting = _Meeting(pool, Job(plan.options, plan.targets), progress, clock, folder)
        lineup = meeting.line_up(keywords, resizes)
        partial = False
        try:
            meeting.sweep(lineup)
            meeting.time(lineup.contests, [name for flag, name in BASELINES.items() if flag not in without])
        except KeyboardInterrupt:
            progress.say("Interrupted")
            partial = True
    results = list((pool.found | meeting.results).values())
    tables = withheld([meeting.tables[index] for index in sorted(meeting.tables)], results)
    report = Report(
        results, profile=plan.options.profile, seed=plan.options.seed, partial=partial, speeds=tables
    )
    show("\n" + render_speeds(tables, report._results, lineup.unsized, **report._facts(), **style()))
    if plan.report:
        try:
            report.write(plan.report)
        except OSError as error:
            raise UsageError(f"cannot write a report into {plan.report}: {error.strerror}.") from None
    return exit_status(results, partial)


def _validate(resizes: Sequence[Resize]) -> None:
    dims = [dim for each in resizes for dim in each.dims]
    if twice := [dim for dim in dims if dims.count(dim) > 1]:
        raise UsageError(f"--dim gives {twice[0]} twice. To sweep it, write --dim {twice[0]}=1024,8192.")
    if sum(len(each.sizes) > 1 for each in resizes) > 1:
        raise UsageError(
            "only one --dim may have several sizes. To move two dims, write --dim M=N=1024,8192."
        )


class _Meeting:
    """It keeps what it has so far, for the report after an interrupt."""

    def __init__(self, pool: Pool, job: Job, progress: Progress, clock: str, folder: str) -> None:
        self.results: dict[tuple[str, str], CheckResult] = {}
        self.tables: dict[int, Table] = {}
        self._pool, self._job, self._progress, self._clock, self._folder = pool, job, progress, clock, folder

    def _errand(self, name: str, *arguments: object) -> Job:
        return replace(self._job, errand=Errand(f"{_ERRANDS}:{name}", arguments))

    def line_up(self, keywords: str | None, resizes: Sequence[Resize]) -> Lineup:
        ((_, answer),) = self._pool.answers([self._errand("lineup", self._clock, keywords, resizes)])
        lineup: Lineup = answer.found
        if not lineup.contests and not lineup.broken:
            raise UsageError("\n".join(lineup.unsized))
        return lineup

    def sweep(self, lineup: Lineup) -> None:
        entered = [(name, each.table.dtype) for each in lineup.contests for name in each.entered]
        checks = dict.fromkeys([*lineup.broken, *entered])
        self._progress.total = len(checks) + len(lineup.contests)
        jobs = [replace(self._errand("sweep"), name=name, dtype=dtype) for name, dtype in checks]
        for _, answer in self._pool.answers(jobs):
            assert answer.result is not None, "a sweep has the check's result"
            self.results[answer.result.name, answer.result.dtype] = answer.result
            self._progress.finished(answer.result)

    def time(self, contests: Sequence[Contest], baselines: Sequence[str]) -> None:
        """A table whose worker was brought down starts again, without the row that did it."""
        waiting = {
            index: replace(each, entered=(*each.entered, *baselines)) for index, each in enumerate(contests)
        }
        while waiting := self._still_open(waiting):
            order = list(waiting)
            jobs = [self._errand("table", self._clock, waiting[index], self._folder) for index in order]
            for number, answer in self._pool.answers(jobs):
                contest = waiting.pop(index := order[number])
                if isinstance(answer.found, Played):
                    self._close(index, contest, answer.found)
                else:
                    assert answer.result is not None, "an accident has a result"
                    waiting[index] = self._after(contest, answer.result)

    def _still_open(self, contests: dict[int, Contest]) -> dict[int, Contest]:
        """Without the checks that have not passed, and the tables that this leaves no kernel in."""
        found = {}
        for index, contest in contests.items():
            for name in set(contest.entered) & set(contest.checks):
                if self.results[name, contest.table.dtype].status not in ("passed", "xfailed"):
                    contest = _without(contest, Row(name))
            if set(contest.entered) & set(contest.checks):
                found[index] = contest
            else:
                self._close(index, contest, Played(contest.table, ()))
        return found

    def _after(self, contest: Contest, accident: CheckResult) -> Contest:
        self._progress.say(accident.message.partition("\n")[0])
        if accident.name in contest.checks:
            self._enter(accident)
            return contest
        said = accident.message.removeprefix(f"{accident.title}: ").partition("\n")[0]
        return _without(contest, Row(accident.name, status="error", note=said))

    def _close(self, index: int, contest: Contest, played: Played) -> None:
        for result in played.results:
            self._enter(result)
        rows = {row.name: row for row in played.table.rows}
        rows |= {name: Row(name) for name in contest.entered if name in contest.checks and name not in rows}
        order = [*contest.checks, *BASELINES.values()]
        self.tables[index] = replace(played.table, rows=[rows[name] for name in order if name in rows])
        self._progress.done += 1
        self._progress.say(f"[{self._progress.done}/{self._progress.total}] {played.table.title}")

    def _enter(self, timed: CheckResult) -> None:
        """A timed case counts as one more of the check's. Its figures are in its table."""
        swept = self.results[timed.name, timed.dtype]
        self.results[timed.name, timed.dtype] = replace(
            swept,
            status=max(swept.status, timed.status, key=urgency),
            cases=swept.cases + timed.cases,
            problems=[*swept.problems, *timed.problems],
            known_faults=swept.known_faults or timed.known_faults,
        )


def _without(contest: Contest, row: Row) -> Contest:
    entered = tuple(name for name in contest.entered if name != row.name)
    return replace(contest, table=replace(contest.table, rows=[*contest.table.rows, row]), entered=entered)
