"""Compares all that one call returned with the oracle: its outputs, and the gradients of both passes."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

import torch

from kverify._core.findings import Finding
from kverify._core.names import GRAPHED, SAVED, SECOND, argument_of, covers, without_step
from kverify._execute.execute import Observed
from kverify._judge.groups import joined_findings, joined_verdicts
from kverify._judge.scope import Scope
from kverify._judge.second_order import as_first_derivative, explained
from kverify._judge.structure import output_findings, tensor_findings
from kverify._judge.subgradients import one_sided_gradients
from kverify._judge.tensor import TensorJudge, TensorVerdict
from kverify._judge.unrounded_runs import UnroundedRuns
from kverify._oracle.constants import CLEAR_FAILURE
from kverify._oracle.expected import Expectation, Expected
from kverify._torch.dtypes import bits
from kverify._torch.poison import is_poison

Comparison = tuple[dict[str, TensorVerdict], list[Finding]]  # the verdict of each tensor, and what is wrong

_STALE = "the call before gave the very same result for other values, as a cache or a constant would"


def compare(
    observed: Observed,
    expected: Expected,
    scope: Scope,
    not_fused: Collection[str],
    runs: UnroundedRuns | None = None,
) -> Comparison:
    """Judge each tensor of a call. `not_fused` names those that need no test for that precision."""
    exact = expected.outputs | expected.gradients
    groups = expected.inputs.groups(exact)
    members = [name for group in not_fused for name in groups.get(group, [group])]
    judged, findings = _compare_call(observed, expected, scope, members, runs)
    return joined_verdicts(judged, groups, exact), joined_findings(findings, groups)


def _compare_call(
    observed: Observed,
    expected: Expected,
    scope: Scope,
    not_fused: Collection[str],
    runs: UnroundedRuns | None,
) -> Comparison:
    if observed.outputs is None:
        return {}, []
    # The oracle leaves out what cannot be judged of later steps.
    outputs = {
        name: x
        for name, x in observed.outputs.items()
        if name in expected.outputs or name == without_step(name)
    }
    if findings := list(output_findings(outputs, expected)):
        return {}, findings
    if not_fused and expected.inputs.weights:  # one of so many would nearly always keep the search going
        not_fused = expected.outputs | expected.gradients
    judged, codes = {}, set()
    for name, exact in expected.outputs.items():
        if exact.numel():
            tensor = TensorJudge(name, observed.outputs[name], exact, scope, expected, runs)
            judged[name] = tensor.judge(name not in not_fused)
            if tensor.is_code:
                codes.add(name)
    if observed.gradients is not None:
        gradients, findings = compare_gradients(observed.gradients, expected, scope, not_fused, runs)
        judged |= gradients
    # Codes follow from their scales, and only a float's failure has a cause and lines. So floats come first.
    ordered = [judged[name] for name in sorted(judged, key=lambda name: name in codes or name not in outputs)]
    findings = [result.finding for result in ordered if result.finding] + findings
    findings = [each.stateful(_STALE) if each.tensor in observed.stale else each for each in findings]
    wrong = [each.tensor for each in findings]
    findings = [explained(x, observed.gaps, wrong) if covers(SECOND, x.tensor or "") else x for x in findings]
    if not findings and observed.gradients is not None and observed.second_gradients is not None:
        failed, findings = compare_repeat(
            observed.gradients, observed.second_gradients, expected, scope, runs
        )
        judged |= failed
    return judged, findings


def compare_gradients(
    gradients: Mapping[str, torch.Tensor | None],
    expected: Expectation,
    scope: Scope,
    not_fused: Collection[str],
    runs: UnroundedRuns | None = None,
) -> Comparison:
    """Judge the plain gradients and, while all are right, those with a graph and the second derivatives."""
    graphed = {name: got for name, got in gradients.items() if covers(GRAPHED, name)}
    second = {name: got for name, got in gradients.items() if covers(SECOND, name)}
    plain = {name: got for name, got in gradients.items() if name not in graphed and name not in second}
    judged, findings = _compare_each(plain, expected, scope, not_fused, runs)
    if findings or any(each.finding for each in judged.values()):
        return judged, findings
    spreads = scope.second_spreads or bool(second and runs and runs.plain.gradient_overflowed)
    scope = replace(scope, spreads=scope.spreads or spreads)
    usual = {name: f"grad.{argument_of(name)}" for name in graphed}
    differing = {name: got for name, got in graphed.items() if not _same(plain.get(usual[name]), got)}
    for name, verdict in _compare_each(differing, expected, scope, differing, runs)[0].items():
        if verdict.finding:
            return judged | {usual[name]: replace(verdict, finding=as_first_derivative(verdict.finding))}, []
    more, findings = _compare_each(second, expected, scope, not_fused, runs)
    return judged | more, findings


def _same(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(bits(a), bits(b))


def _compare_each(
    gradients: Mapping[str, torch.Tensor | None],
    expected: Expectation,
    scope: Scope,
    not_fused: Collection[str],
    runs: UnroundedRuns | None,
) -> Comparison:
    judged, findings, present = {}, [], {}
    for name, got in gradients.items():
        exact = expected.gradients[name]
        if got is None:
            findings += (
                [_missing(name, expected.inputs.lists)]
                if exact is not None and bool(exact.nan_to_num(0).any())
                else []
            )
        elif exact is None:
            findings += [_spurious(name)] if bool(got.any()) else []
        elif wrong := tensor_findings(name, got, exact):
            findings += wrong
        elif exact.numel() and not _is_void(name, got, scope):
            present[name] = got, exact
    sides = cache(
        lambda: one_sided_gradients(expected, {n: got.to(x.device) for n, (got, x) in present.items()})
    )
    for name, (got, exact) in present.items():
        own_sides = (lambda name=name: sides()[name]) if expected.has_kinks else None
        judged[name] = TensorJudge(name, got, exact, scope, expected, runs).judge(
            name not in not_fused, own_sides
        )
        if judged[name].finding and expected.is_costly:  # each further failure would take many noise samples
            break
    return judged, findings


def compare_repeat(
    first: Mapping[str, torch.Tensor | None],
    second: Mapping[str, torch.Tensor | None],
    expected: Expectation,
    scope: Scope,
    runs: UnroundedRuns | None = None,
) -> Comparison:
    """Judge a second backward pass like the first, since atomics may change the last bits.

    Only the verdicts of the gradients that fail are returned.
    """
    changed = {name: got for name, got in second.items() if not _same(first[name], got)}
    judged, findings = compare_gradients(changed, expected, scope, not_fused=changed, runs=runs)
    failed = {name: each for name, each in judged.items() if each.finding}
    for each in failed.values():
        is_near_miss = each.metrics.tolerance_used < CLEAR_FAILURE
        if each.finding and each.finding.cause == "rounding" and is_near_miss:  # atomics, in another order
            return failed, [each.finding.with_detail("when", "in a second backward pass")]
    return failed, [
        Finding(
            "overwritten",
            SAVED,
            f"in a second backward pass, {finding.title}",
            (
                *finding.details,
                ("cause", "the first pass overwrote something that it had saved"),
                ("if by design", f"declare it with inplace=[{SAVED!r}]"),
            ),
        )
        for finding in [*(result.finding for result in judged.values() if result.finding), *findings][:1]
    ]


def _is_void(name: str, got: torch.Tensor, scope: Scope) -> bool:
    """Whether a gradient has nothing to judge: it is written, and undefined throughout."""
    return name in scope.undefined and bool(scope.undefined[name].all()) and not is_poison(got).any()


def _missing(name: str, lists: Collection[str]) -> Finding:
    argument = name.removeprefix("grad.")
    whole = argument.partition(".")[0]
    described = f"{whole} as kv.TensorList" if whole in lists else f"{argument} as kv.Tensor"
    details = (
        ("cause", f"the result depends on {argument}, but the kernel's backward gives None for it"),
        (
            "what to do",
            f"return its gradient or, if it needs none, describe {described}(..., grad=False)",
        ),
    )
    return Finding("gradient", name, f"{name} is missing", details)


def _spurious(name: str) -> Finding:
    detail = (
        "error",
        f"it is not zero, but no gradient reaches {name.removeprefix('grad.')} in the reference",
    )
    return Finding("values", name, f"{name} is wrong", (detail,))
