"""`kverify mutate`: the checks as they are, then each mutant in turn. Imports no torch."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from kverify._isolate.messages import Answer, Errand, Job
from kverify._isolate.pool import Pool
from kverify._mutate.results import Fate, Mutant, Tried, score_of
from kverify._mutate.summary import summary
from kverify._report.console import show, style
from kverify._report.progress import Progress
from kverify._report.report import exit_status
from kverify._report.results import CheckResult
from kverify._report.terminal import render_text
from kverify._report.words import plural
from kverify._run.choosing import chosen_jobs
from kverify._run.plan import Plan
from kverify._run.session import term_as_interrupt
from kverify.errors import UsageError

_ERRANDS = "kverify._mutate.errands"


def mutate(plan: Plan, keywords: str | None, min_score: float) -> int:
    started = time.monotonic()
    tried: list[Tried] = []
    surveyed: dict[tuple[str, str], CheckResult] = {}
    with (
        term_as_interrupt(),
        tempfile.TemporaryDirectory(prefix="kverify-") as folder,
        closing(Pool(plan.workers or "auto", plan.timeout, plan.options.device)) as pool,
        Progress() as progress,
    ):
        jobs = chosen_jobs(pool, plan, keywords)
        mutants = _survey(pool, jobs, folder, progress, surveyed)
        if mutants and not exit_status(list(surveyed.values())):
            _hunt(pool, Job(plan.options, plan.targets), mutants, folder, progress, tried)
    known = pool.found | surveyed
    results = [known[key] for job in jobs if (key := (str(job.name), job.dtype)) in known]
    if status := exit_status(results, partial := len(surveyed) < len(jobs)):
        show(
            render_text(
                [each for each in results if exit_status([each])] or results, partial=partial, **style()
            )
        )
        show("Nothing was mutated: a score needs checks that pass.")
        return status
    if not mutants:
        raise UsageError("these checks launch no Triton code, so there is nothing to mutate.")
    show("\n" + summary(tried, mutants, results, plan.options, time.monotonic() - started, min_score))
    if len(tried) < len(mutants) or (score := score_of(tried)) is None:
        return 2
    return int(score < min_score)


def _survey(
    pool: Pool,
    jobs: Sequence[Job],
    folder: str,
    progress: Progress,
    results: dict[tuple[str, str], CheckResult],
) -> list[Mutant]:
    """Fills `results`, as far as it gets before an interrupt. After one there are no mutants."""
    progress.total = len(jobs)
    mutants: set[Mutant] = set()
    errand = Errand(f"{_ERRANDS}:survey", (folder,))
    try:
        for index, answer in pool.answers([replace(job, errand=errand) for job in jobs]):
            assert answer.result is not None, "a survey has the check's result"
            mutants.update(answer.found or ())
            progress.finished(answer.result)
            results[str(jobs[index].name), jobs[index].dtype] = answer.result
    except KeyboardInterrupt:
        progress.say("Interrupted")
        return []
    return sorted(mutants)


def _hunt(
    pool: Pool, job: Job, mutants: Sequence[Mutant], folder: str, progress: Progress, tried: list[Tried]
) -> None:
    """Fills `tried`, as far as it gets before an interrupt."""
    progress.total, progress.done = len(mutants), 0
    progress.say(f"Trying {plural(len(mutants), 'mutant')}")
    jobs = [replace(job, errand=Errand(f"{_ERRANDS}:hunt", (folder, mutant))) for mutant in mutants]
    try:
        for index, answer in pool.answers(jobs):
            tried.append(_tried(mutants[index], answer))
            survivors = sum(each.fate.survives for each in tried)
            progress.advanced(f"{mutants[index].function}: {plural(survivors, 'survivor')} so far")
    except KeyboardInterrupt:
        progress.say("Interrupted")


def _tried(mutant: Mutant, answer: Answer) -> Tried:
    if isinstance(answer.found, Tried):
        return answer.found
    return Tried(mutant, Fate.HUNG if answer.has_hung else Fate.CRASHED)
