"""One case, through every stage."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from kverify._describe.pair import Pair
from kverify._execute.execute import execute
from kverify._findings import Finding
from kverify._judge.scope import scope_of
from kverify._judge.values import Judged
from kverify._judge.verdict import judge
from kverify._oracle.expected import Expected
from kverify._oracle.lifting import OverBudget
from kverify._sweep.case import Outcome
from kverify._sweep.inputs import Inputs, Placed
from kverify._sweep.profiles import Budget
from kverify._triton import Launches
from kverify.errors import OracleError


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    findings: Sequence[Finding] = ()
    tensors: dict[str, Judged] = field(default_factory=dict)
    owed: Sequence[str] = ()  # the tensors that the reference has, judged here or not
    upstream: dict[str, Placed] = field(default_factory=dict)
    launches: Launches | None = None
    refusal: str | None = None


@contextmanager
def _threads_for(inputs: Inputs) -> Iterator[None]:
    """Threads gain nothing on small tensors, and cost much when other workers want the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if inputs.is_large else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_trial(
    pair: Pair,
    inputs: Inputs,
    device: str,
    budget: Budget | None = None,
    not_fused: Collection[str] = (),
) -> Verdict:
    """The reference runs first, on copies, so that nothing the kernel does can change what is expected."""
    with _threads_for(inputs):
        try:
            expected = Expected(pair, inputs, device, budget)
        except OverBudget:
            return Verdict(Outcome.OVERSIZED)
        except OracleError:
            if 0 in (*inputs.case.sizes.values(), *inputs.case.leading):  # such as the max of nothing
                return Verdict(Outcome.UNDEFINED)
            raise
        return _hold_against(expected, device, not_fused)


def _hold_against(expected: Expected, device: str, not_fused: Collection[str]) -> Verdict:
    owed = [name for name, exact in (expected.outputs | expected.gradients).items() if exact is not None]
    if (scope := scope_of(expected)) is None:
        return Verdict(Outcome.UNDEFINED, owed=owed)
    upstream = expected.upstream if scope.gradients else {}
    written = [name for name in expected.outputs if name not in expected.returned]
    observed = execute(expected.pair, expected.inputs, upstream, written, device)
    tensors, findings = judge(observed, expected, scope.ignored, not_fused)
    outcome = Outcome.COMPARED
    if observed.refusal is not None:
        outcome = Outcome.REFUSED
    elif observed.outputs is None:
        outcome = Outcome.CRASHED
    return Verdict(
        outcome, [*findings, *observed.findings], tensors, owed, upstream, observed.launches, observed.refusal
    )
