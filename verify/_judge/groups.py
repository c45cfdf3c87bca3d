"""Joins the verdicts of a list's tensors, or of one result's steps, into one under their common name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from kverify._core.findings import Finding
from kverify._core.names import CUSTOM_JUDGE, PRECISIONS
from kverify._core.results import severity
from kverify._judge.metrics import worst_of
from kverify._judge.tensor import TensorVerdict
from kverify._report.formatting import first_few

_LOOSENESS = [*PRECISIONS, CUSTOM_JUDGE, "by hand", None]


def joined_verdicts(
    judged: Mapping[str, TensorVerdict],
    groups: Mapping[str, Sequence[str]],
    exact: Mapping[str, torch.Tensor | None],
) -> dict[str, TensorVerdict]:
    """`groups` has the members of each name. A group with a failure takes the verdict of its first."""
    joined = {}
    for group, members in groups.items():
        verdicts = {name: judged[name] for name in members if name in judged}
        if failed := next((name for name, each in verdicts.items() if each.finding), None):
            verdict = verdicts[failed]
            if verdict.tolerance is not None and failed != group:
                verdict = replace(verdict, tolerance=_among(verdict.tolerance, failed, members, exact))
            joined[group] = verdict
        elif verdicts:
            joined[group] = verdicts.get(group) or _passing(list(verdicts.values()))
    return joined


def joined_findings(findings: Sequence[Finding], groups: Mapping[str, Sequence[str]]) -> list[Finding]:
    """The first finding of each kind in each group, with the other members that have one."""
    group_of = {name: group for group, members in groups.items() for name in members}
    alike: dict[tuple[str, str | None], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.kind, group_of.get(finding.tensor or "", finding.tensor)), []).append(
            finding
        )
    joined = []
    for (_, group), (first, *others) in alike.items():
        if group is None or group == first.tensor:
            joined += [first, *others]
            continue
        names = first_few([str(each.tensor) for each in (first, *others)])
        where = f"{1 + len(others)} of {len(groups[group])}: {names}"
        joined.append(replace(first, tensor=group).with_detail("wrong in", where))
    return joined


def _passing(verdicts: Sequence[TensorVerdict]) -> TensorVerdict:
    errors = [each.formula_error for each in verdicts if each.formula_error is not None]
    return replace(
        max(verdicts, key=lambda each: severity(each.metrics.tolerance_used)),
        metrics=worst_of([each.metrics for each in verdicts]),
        precision=max((each.precision for each in verdicts), key=_LOOSENESS.index),
        bound=max((each.bound for each in verdicts), key=_LOOSENESS.index),
        has_power=any(each.has_power for each in verdicts),
        is_zero=all(each.is_zero for each in verdicts),
        is_inconclusive=any(each.is_inconclusive for each in verdicts),
        formula_error=max(errors, key=severity, default=None),
        no_formula=next(filter(None, (each.no_formula for each in verdicts)), None),
        loses_small_values=any(each.loses_small_values for each in verdicts),
        idioms=frozenset().union(*(each.idioms for each in verdicts)),
    )


def _among(
    tolerance: torch.Tensor, own: str, members: Sequence[str], exact: Mapping[str, torch.Tensor | None]
) -> torch.Tensor:
    """One member's tolerance, for the group's elements in a row, as an unrounded run gives them."""
    present = {name: x for name in sorted(members) if (x := exact[name]) is not None}
    parts = [
        tolerance if name == own else tolerance.new_full(x.shape, math.inf) for name, x in present.items()
    ]
    return torch.cat([part.flatten() for part in parts])
