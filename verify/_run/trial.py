"""One case, through every stage."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from kverify._describe.description import Description
from kverify._describe.pair import Pair
from kverify._execute.choices import with_choices
from kverify._execute.execute import Observed, execute
from kverify._findings import Finding
from kverify._judge.scope import Scope, nan_from_finite, nan_over_a_range, scope_of
from kverify._judge.slices import judge_slices
from kverify._judge.values import Judged
from kverify._judge.verdict import judge
from kverify._oracle.expected import PASS_BYTES, Expected
from kverify._oracle.slices import Slices, cuttable
from kverify._sweep.case import Case, Outcome
from kverify._sweep.fitting import Attempt
from kverify._sweep.inputs import build_inputs
from kverify._sweep.limits import Meter, OverMemory, memory_of, too_large
from kverify._sweep.placing import Inputs, Placed
from kverify._sweep.profiles import Budget, OverBudget
from kverify._threads import one_thread
from kverify._triton import Extents, Launches, limiting_lanes
from kverify.errors import DescriptionError, OracleError, UnsupportedError

_PROBED_LANES = 2**24  # of one launch, or `_PADDING` times the case's largest tensor
_PADDING = 16
_WITH_REPLAYS = 5  # times the memory of the reference alone


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    findings: Sequence[Finding] = ()
    tensors: dict[str, Judged] = field(default_factory=dict)
    owed: Sequence[str] = ()  # the tensors that the reference has, judged here or not
    upstream: dict[str, Placed] = field(default_factory=dict)
    launches: Launches | None = None
    refusal: str | None = None
    observed: Observed | None = None  # unless the case is large
    reference_nan: Sequence[str] = ()  # the tensors in which the reference gives NaN for these finite inputs
    nan_gradient: str | None = None  # one of those that is NaN over a whole range of ordinary inputs

    @property
    def extents(self) -> Extents:
        return self.launches.extents if self.launches else Extents()


def run_trial(
    pair: Pair,
    inputs: Inputs,
    device: str,
    budget: Budget | None = None,
    not_fused: Collection[str] = (),
) -> Verdict:
    """The reference runs first, or on values that the kernel never sees, and so cannot change."""
    with one_thread(unless=inputs.is_large):
        inputs = with_choices(pair, inputs, device)
        try:
            with fitting(inputs, device):
                oracle = oracle_for(pair, inputs, device, budget)
                if isinstance(oracle, Slices):
                    return _hold_against_slices(oracle, device, not_fused)
                return hold_against(oracle, device, not_fused)
        except OverBudget:
            return Verdict(Outcome.OVERSIZED)
        except OracleError:
            if 0 in (*inputs.case.sizes.values(), *inputs.case.leading):  # such as the max of nothing
                return Verdict(Outcome.UNDEFINED)
            raise


def probe_case(description: Description, case: Case, device: str, budget: Budget) -> Attempt:
    """Run the reference and the kernel, and judge no value. Raises `OverBudget` and `NoSuchShape`.

    A size that a GPU cannot launch or compile is the kernel's limit, and counts as refused. So does one
    whose launches are nearly all padding, such as a million tiles of one element each.
    """
    pair = description.pair
    try:
        inputs = build_inputs(description, case, budget)
        with one_thread(unless=inputs.is_large):
            expected = _within(budget, pair, with_choices(pair, inputs, device), device)
            if (scope := scope_of(expected)) is None:
                return Attempt(case, Outcome.UNDEFINED)
            tensors = [*(each.values for each in inputs.tensors.values()), *expected.outputs.values()]
            with limiting_lanes(max([_PROBED_LANES, *(_PADDING * x.numel() for x in tensors)])):
                observed = observe(expected, scope, device)
    except (DescriptionError, OracleError, UnsupportedError):
        return Attempt(case, Outcome.UNDEFINED)
    verdict = _verdict(observed, {}, [], (), {})
    if observed.hit_limit:
        return Attempt(case, Outcome.REFUSED)
    is_broken = any(finding.ends_sweep for finding in observed.findings)
    return Attempt(case, Outcome.CRASHED if is_broken else verdict.outcome, verdict.extents)


def _within(budget: Budget, pair: Pair, inputs: Inputs, device: str) -> Expected:
    place = _place(inputs, device)
    try:
        return Expected(pair, inputs, place, Meter(budget, _room(place) if inputs.is_large else None))
    except OverMemory:
        raise OverBudget from None


def oracle_for(pair: Pair, inputs: Inputs, device: str, budget: Budget | None = None) -> Expected | Slices:
    if budget is not None:
        return _within(budget, pair, inputs, device)
    place = _place(inputs, device)
    if not cuttable(inputs):
        return Expected(pair, inputs, place, Meter(room=_room(place)))
    with suppress(OverMemory):
        meter = Meter(room=PASS_BYTES[place.type] // _WITH_REPLAYS)
        if (whole := Expected(pair, inputs, place, meter)).demand <= PASS_BYTES[place.type]:
            return whole
        del whole
    place = torch.device(device)
    return Slices(pair, inputs, place, _room(place))


@contextmanager
def fitting(inputs: Inputs, device: str) -> Iterator[None]:
    """Around the oracle's work, to say what to do if that does not fit in memory."""
    try:
        yield
    except OverMemory as over:
        place = torch.device(device) if cuttable(inputs) else _place(inputs, device)
        advice = "Name the dims that it can be cut along, as in independent=['B'], or make it smaller."
        raise too_large("its float64 reference takes", _WITH_REPLAYS * over.args[0], place, advice) from None


def _place(inputs: Inputs, device: str) -> torch.device:
    """For small tensors, launching float64 ops on a GPU takes longer than a CPU needs for them."""
    return torch.device(device if inputs.is_large else "cpu")


def _room(device: torch.device) -> int:
    return memory_of(device) // _WITH_REPLAYS


def hold_against(expected: Expected, device: str, not_fused: Collection[str]) -> Verdict:
    if (scope := scope_of(expected)) is None:
        return Verdict(Outcome.UNDEFINED, owed=expected.owed, reference_nan=nan_from_finite(expected))
    verdict = verdict_on(observe(expected, scope, device), expected, scope, not_fused)
    if not scope.undefined or verdict.outcome is not Outcome.COMPARED:
        return verdict
    names = nan_from_finite(expected)
    ranged = (name for name in names if _is_ordinary(expected.inputs) and nan_over_a_range(expected, name))
    return replace(verdict, reference_nan=names, nan_gradient=next(ranged, None))


def _is_ordinary(inputs: Inputs) -> bool:
    """With no value pattern, and no dim of 1, along which there is no variance."""
    case = inputs.case
    return not case.values and min([*case.sizes.values(), *case.leading], default=2) > 1


def observe(expected: Expected, scope: Scope, device: str) -> Observed:
    written = [name for name in expected.outputs if name not in expected.returned]
    return execute(expected.pair, expected.inputs, _upstream(expected, scope), written, device)


def verdict_on(observed: Observed, expected: Expected, scope: Scope, not_fused: Collection[str]) -> Verdict:
    tensors, findings = judge(observed, expected, scope, not_fused)
    verdict = _verdict(observed, tensors, findings, expected.owed, _upstream(expected, scope))
    return verdict if expected.inputs.is_large or expected.is_costly else replace(verdict, observed=observed)


def _upstream(expected: Expected, scope: Scope) -> dict[str, Placed]:
    return expected.upstream if scope.gradients else {}


def _hold_against_slices(slices: Slices, device: str, not_fused: Collection[str]) -> Verdict:
    observed = observe_whole(slices, device)
    return verdict_on_slices(observed, slices, *judge_slices(observed, slices, not_fused))


def observe_whole(slices: Slices, device: str) -> Observed:
    written = [name for name in slices.shapes if name not in slices.returned]
    observed = execute(slices.pair, slices.inputs, slices.upstream, written, device)
    if device == "cuda":
        torch.cuda.empty_cache()  # what the kernel held, which other workers may need
    return observed


def verdict_on_slices(
    observed: Observed, slices: Slices, tensors: dict[str, Judged], findings: Sequence[Finding]
) -> Verdict:
    if observed.outputs is not None and not tensors and not findings:
        return Verdict(Outcome.UNDEFINED, observed.findings, owed=slices.owed)
    return _verdict(observed, tensors, findings, slices.owed, slices.upstream)


def _verdict(
    observed: Observed,
    tensors: dict[str, Judged],
    findings: Sequence[Finding],
    owed: Sequence[str],
    upstream: dict[str, Placed],
) -> Verdict:
    outcome = Outcome.COMPARED
    if observed.refusal is not None:
        outcome = Outcome.REFUSED
    elif observed.outputs is None:
        outcome = Outcome.CRASHED
    return Verdict(
        outcome, [*findings, *observed.findings], tensors, owed, upstream, observed.launches, observed.refusal
    )
