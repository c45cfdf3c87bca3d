"""One case, through every stage."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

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


def run_trial(
    pair: Pair,
    inputs: Inputs,
    device: str,
    budget: int | None = None,
    not_fused: Collection[str] = (),
    compile_for: Sequence[str] = (),
) -> Verdict:
    """The reference runs first, and on copies, so that nothing the kernel does can change what is expected."""
    try:
        expected = Expected(pair, inputs, device, budget)
    except OverBudget:
        return Verdict(Outcome.OVERSIZED)
    except OracleError:
        if 0 in (*inputs.case.sizes.values(), *inputs.case.leading):  # such as the max of nothing
            return Verdict(Outcome.UNDEFINED)
        raise
    owed = [name for name, exact in (expected.outputs | expected.gradients).items() if exact is not None]
    if (scope := scope_of(expected)) is None:
        return Verdict(Outcome.UNDEFINED, owed=owed)
    upstream = expected.upstream if scope.gradients else {}
    written = [name for name in expected.outputs if name not in expected.returned]
    observed = execute(pair, inputs, upstream, written, device, compile_for)
    tensors, findings = judge(observed, expected, scope.ignored, not_fused)
    outcome = Outcome.COMPARED
    if observed.refusal is not None:
        outcome = Outcome.REFUSED
    elif observed.outputs is None:
        outcome = Outcome.CRASHED
    return Verdict(
        outcome, [*findings, *observed.findings], tensors, owed, upstream, observed.launches, observed.refusal
    )
