"""Judges one call of a kernel whose reference is random, with the further calls that this takes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

import numpy as np
import torch

from kverify._core.findings import Finding
from kverify._core.names import SAVED, covers
from kverify._core.results import BY_DISTRIBUTION, ULP_EDGES, Metrics
from kverify._engine.randomness.calls import CallFailed, Calls, Tensors, results_of
from kverify._engine.randomness.coupling import ForcedCase, draws_masks_only, with_all_kept
from kverify._engine.randomness.derivative import with_other_draws
from kverify._engine.randomness.distributions import DistributionJudge
from kverify._engine.randomness.ends import at_the_ends
from kverify._engine.randomness.frozen import without_draws
from kverify._engine.randomness.outcomes import possible_results
from kverify._execute.execute import Observed
from kverify._inputs.tensors import InputTensor
from kverify._judge.compare import compare_gradients
from kverify._judge.scope import Scope
from kverify._judge.structure import output_findings
from kverify._judge.tensor import TensorVerdict
from kverify._judge.unrounded_runs import UnroundedRuns
from kverify._oracle.draws import Draw, Draws
from kverify._oracle.expected import Expected
from kverify._sweep.repeated import DrawKind
from kverify._torch.draws import ForcedDraws
from kverify._torch.dtypes import bits
from kverify._torch.poison import is_poison

_CANDIDATES = {False: 8, True: 256}  # that are tried in turn, by whether the case makes many calls
_SINGLE_CALL_ELEMENTS = 2**18  # over all the calls that judge a user's own call
_FORCED_ON_GPU = 2**18  # elements of a case, up to which the CPU runner runs it beside a GPU
_TINY = 32  # elements, below which one call says nothing of its masks
_REPEATS = 3
_ALL_KEPT = "both sides' draws were forced, so that every element is kept"


class _Verdict(Protocol):
    @property
    def findings(self) -> Sequence[Finding]: ...
    @property
    def tensors(self) -> Mapping[str, TensorVerdict]: ...
    @property
    def unrounded(self) -> UnroundedRuns | None: ...


V = TypeVar("V", bound=_Verdict)


@dataclass(frozen=True)
class RandomVerdict:
    """What was found. `detectable` holds, by result, the shift in its mean rank that would have been."""

    tensors: dict[str, TensorVerdict]
    findings: list[Finding]
    detectable: Mapping[str, float] = field(default_factory=dict)
    unrounded: UnroundedRuns | None = None
    draw_kind: DrawKind = DrawKind.MASKS


def judge_random(
    observed: Observed,
    oracle: Expected,
    scope: Scope,
    made: Sequence[Draw],
    call: tuple[Mapping[str, InputTensor], Sequence[str], str],
    prepare: Callable[[Draws, ForcedDraws, int], ForcedCase[V]],
) -> RandomVerdict:
    """`oracle` has `made` these draws. `call` is the upstream gradients, what is written and the device."""
    if observed.outputs is None:
        return RandomVerdict({}, [])
    if findings := list(output_findings(observed.outputs, oracle)):
        return RandomVerdict({}, findings)
    exact, results = oracle.outputs | oracle.gradients, results_of(observed)
    alike = {
        name for name, x in results.items() if getattr(exact[name], "shape", None) == getattr(x, "shape", 0)
    }
    odd = {name: x for name, x in (observed.gradients or {}).items() if name not in alike}
    findings = compare_gradients(odd, oracle, scope, odd)[1]
    calls = Calls(oracle, *call, [x for x in alike if results[x].numel()])
    if not calls.names or any(each.ends_sweep for each in (*findings, *observed.findings)):
        return RandomVerdict({}, findings)
    tensors, unrounded = {}, None
    may_force = calls.device == "cpu" or calls.inputs.elements <= _FORCED_ON_GPU
    is_masks = draws_masks_only(calls, made)
    is_forced = not calls.case.draws and may_force and is_masks
    if is_forced and (kept := with_all_kept(calls, made, prepare)):
        tensors, unrounded = dict(kept.tensors), kept.unrounded
        seen = {each.key for each in (*findings, *observed.findings)}
        findings += [x.with_detail("draws", _ALL_KEPT) for x in kept.findings if x.key not in seen]
        is_tiny = (
            calls.inputs.ordinary is not None and max(calls.exact[x].numel() for x in calls.names) < _TINY
        )
        if is_tiny or any(each.ends_sweep for each in findings):
            return RandomVerdict(tensors, findings, unrounded=unrounded)
    try:
        verdict = _by_statistics(calls, observed, made, tensors)
    except CallFailed as failed:
        rare = [x.with_detail("when", "in some calls") for x in failed.findings]
        rare = [replace(x, is_statistical=True, is_marginal=True) for x in rare]
        return RandomVerdict(tensors, [*findings, *rare])
    sizes = {x.numel() for x in oracle.outputs.values()}
    is_summed = any(math.prod(each.shape) not in sizes for each in made)
    kind = DrawKind.SAMPLES if not is_masks else DrawKind.HIDDEN_MASKS if is_summed else DrawKind.MASKS
    return replace(verdict, findings=[*findings, *verdict.findings], unrounded=unrounded, draw_kind=kind)


def _by_statistics(
    calls: Calls, observed: Observed, made: Sequence[Draw], kept: Mapping[str, TensorVerdict]
) -> RandomVerdict:
    """The verdict by the kernel's real draws. A tensor that passes keeps its verdict with all `kept`."""
    count, results = calls.case.draws, calls.joined(results_of(observed))
    if calls.inputs.ordinary is None:
        count = min(max(_SINGLE_CALL_ELEMENTS // max(calls.inputs.elements, 1) // 2 * 2, 4), 64)
    possible = possible_results(calls, made, _CANDIDATES[count > 0])
    with np.errstate(all="ignore"):
        judge = DistributionJudge(calls, results, count + count % 2, possible, bool(kept) and not count)
        finding = next(filter(None, _findings(calls, observed, results, made, judge, count > 0)), None)
        finding = finding and replace(finding, is_statistical=True)
        detectable = judge.detectable() if count and not finding else {}
        tensors = {}
        for name in (name for name in calls.names if judge.features.judged[name].any()):
            own = finding if finding and finding.tensor == name else None
            tensors[name] = kept[name] if name in kept and not own else _tensor_verdict(judge, name, own)
    return RandomVerdict(tensors, [finding] if finding else [], detectable)


def _findings(
    calls: Calls,
    observed: Observed,
    results: Tensors,
    made: Sequence[Draw],
    judge: DistributionJudge,
    is_deep: bool,
) -> Iterator[Finding | None]:
    """The outcome of each test, in the order in which they are made."""
    yield _unwritten(calls, results, judge)
    yield judge.finding()
    hidden = [name for name in calls.names if covers("grad", name) and not judge.shows_mask_in(name)]
    settings = calls.pair.settings
    is_exact = not (settings.approximation or settings.has_manual_tolerance)
    if hidden and is_exact and not calls.case.values and not calls.inputs.is_large:
        yield with_other_draws(calls, hidden, observed.launches.tuned)
    second = {name: x for name, x in (observed.second_gradients or {}).items() if x is not None}
    if name := _first_change(calls, judge, results, calls.joined(second)):
        advice = ("what to do", "let the backward pass use the seed and the offsets of its forward pass")
        yield Finding("overwritten", SAVED, f"a second backward pass gives another {name}", (advice,))
    if is_deep:
        yield _not_reproducible(calls, judge)
        yield without_draws(calls, judge.features, judge.dtypes)
        yield at_the_ends(calls, made, judge.features)


def _unwritten(calls: Calls, results: Tensors, judge: DistributionJudge) -> Finding | None:
    for name in calls.names:
        is_telling = results[name].itemsize > 2 or results[name].is_floating_point()
        poison = is_poison(results[name])
        if (
            is_telling
            and poison.any()
            and (count := (calls.array(poison) * judge.features.judged[name]).sum())
        ):
            detail = ("error", f"{count:.0f} of its elements are never written")
            return Finding("values", name, f"{name} is wrong", (detail,))
    return None


def _not_reproducible(calls: Calls, judge: DistributionJudge) -> Finding | None:
    name = None
    for _ in range(_REPEATS):
        seed = calls.new_seed()
        if not (name := _first_change(calls, judge, calls.kernel_call(seed), calls.kernel_call(seed))):
            return None
    details = (
        ("cause", "its draws come from elsewhere, such as Python's random, the clock or a counter of calls"),
        ("what to do", "draw its seed from torch, as int(torch.randint(2**31, ())) does"),
    )
    return Finding("values", name, f"the same torch seed gives another {name}", details, is_marginal=True)


def _first_change(calls: Calls, judge: DistributionJudge, first: Tensors, second: Tensors) -> str | None:
    """A result that differs between two calls by more than rounding, which atomics may change."""
    for name in (name for name in calls.names if name in second):
        if not torch.equal(bits(first[name]), bits(second[name])):
            tolerance = judge.widen().get(name, 0)
            change = np.abs(calls.array(first[name]) - calls.array(second[name]))
            if (judge.features.judged[name] & (change > 2 * tolerance)).any():
                return name
    return None


def _tensor_verdict(judge: DistributionJudge, name: str, finding: Finding | None) -> TensorVerdict:
    """It has no error to measure. A suspicion that was dropped counts as the whole tolerance."""
    used = max(judge.score(name), 1.01) if finding else min(judge.score(name), 1.0)
    metrics = Metrics(tolerance_used=used, loose_share=0, ulp_histogram=[0] * (len(ULP_EDGES) + 1))
    has_power = judge.has_power(name) or name not in judge.features.tolerance
    precision = None if finding else BY_DISTRIBUTION
    return TensorVerdict(
        metrics, precision, BY_DISTRIBUTION, has_power, finding, is_zero=not has_power, test=BY_DISTRIBUTION
    )
