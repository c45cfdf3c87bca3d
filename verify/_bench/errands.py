"""What the workers of `kverify bench` do. A clock is named as module:name."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from kverify._bench.contest import Contest, Resize
from kverify._bench.lineup import description_of, line_up
from kverify._bench.play import play
from kverify._bench.stage import Ruined, Stage
from kverify._isolate.child import Tell, answer
from kverify._isolate.messages import Answer, Job
from kverify._run.entries import Entry
from kverify._run.roots import enter

Entries = Mapping[str, Entry]


def lineup(
    job: Job, entries: Entries, tell: Tell, clock: str, keywords: str | None, resizes: Sequence[Resize]
) -> Answer:
    pkgutil.resolve_name(clock)()  # which refuses a machine that it cannot time
    return Answer(found=line_up(entries, job.options, keywords, resizes))


def sweep(job: Job, entries: Entries, tell: Tell) -> Answer:
    swept = answer(replace(job, errand=None), tell)
    if not swept.is_spoilt:
        torch.cuda.empty_cache()  # this worker may idle while another needs the whole GPU
    return swept


def table(job: Job, entries: Entries, tell: Tell, clock: str, contest: Contest, folder: str) -> Answer:
    for root in filter(None, (entries[name].root for name in contest.checks)):
        enter(root)
    op = {name: found for name in contest.checks if (found := description_of(entries[name]))}
    stage = Stage(contest.table, contest.entered[0], pkgutil.resolve_name(clock)(), folder, tell)
    try:
        return Answer(found=play(contest, op, job.options.seed, stage))
    except Ruined as error:
        return Answer(result=error.result, is_spoilt=True)
