"""What limits the trust in a result: loose tolerances, few comparisons, and what never ran."""

from collections.abc import Iterator

from kverify._core.results import CheckResult
from kverify._report.formatting import first_few, percentage, plural, unreached_in

_LOOSE = 0.1  # of a tensor's elements. Below that, they are mostly values that happen to lie near 0.


def caveats(result: CheckResult) -> dict[str, list[str]]:
    """The lines of each kind of caveat that the result has."""
    found = {
        "declared": list(result.declared),
        "loose tolerance": list(_loose(result)),
        "comparisons": list(_comparisons(result)),
        "never ran": list(_never_ran(result)),
    }
    return {kind: lines for kind, lines in found.items() if lines}


def _loose(result: CheckResult) -> Iterator[str]:
    loose = sorted((t for t in result.tensors if t.loose_share >= _LOOSE), key=lambda t: -t.loose_share)
    if loose:
        shares = first_few([f"{percentage(tensor.loose_share)} of {tensor.name}" for tensor in loose])
        yield f"in the loosest case, the tolerance exceeds the value in {shares}"


def _comparisons(result: CheckResult) -> Iterator[str]:
    by_count: dict[int, list[str]] = {}
    for tensor in result.tensors:
        if 0 < tensor.cases < result.cases:  # a stored report need not say
            by_count.setdefault(tensor.cases, []).append(tensor.name)
    for count, names in sorted(by_count.items()):
        yield f"{first_few(names)}: compared in {count} of {result.cases} cases"
    for tensor in (tensor for tensor in result.tensors if tensor.detectable > 0):
        yield f"{tensor.name} is random: its rate or mean rank may be off by {tensor.detectable:.2g}"
    for reason, count in result.not_compared.items():
        yield f"{plural(count, 'case')} not compared: {reason}"


def _never_ran(result: CheckResult) -> Iterator[str]:
    if result.status in ("failed", "error"):
        yield "the sweep may have ended early, so other faults may remain"
    elif result.device == "cuda":
        yield "which kernel lines ran is known only on a CPU"
    if result.device == "cpu" and result.cases:
        yield "the kernel on a GPU: these cases ran on the CPU"
    yield from unreached_in(result)
