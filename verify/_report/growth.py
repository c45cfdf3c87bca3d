"""Whether a tensor's error has grown beyond its noise. benchmarks/noise.py measures these rules.

The worst error of a sweep differs a hundredfold between seeds, since it comes from one ill-conditioned case.
The median ratio over like cases differs by a few percent.
"""

import math
import statistics
from collections.abc import Sequence

from kverify._report.results import TensorResult, severity
from kverify._report.words import number

_GROWN = 1.25  # one more rounding to the input's dtype makes it 1.41
_SURELY = 1.05  # after the noise is taken off
_STANDARD_ERRORS = 3.5
_ENOUGH = 5  # probes
_SAME_ROUNDING = 1.05  # a probe that fell by more shows that the kernel now rounds in another order
_STEADY = 64  # elements
# What the worst case may grow by.
_ROUNDING_ALIKE, _UNKNOWN, _ROUNDING_ANEW = 1.5, 1.9, 30.0


def growth(old: TensorResult, new: TensorResult, same_cases: bool) -> str | None:
    """`same_cases` says that both runs had one seed and one profile."""
    pairs = [(before, new.probes[key]) for key, before in old.probes.items() if key in new.probes]
    # Reports without a digest are from a sweep with other sizes and values, so only like cases tell anything.
    if bool(old.case_digest) != bool(new.case_digest) and len(pairs) < min(_ENOUGH, len(new.probes)):
        return None
    if factor := _typical_growth(old, new, pairs):
        return (
            f"its typical error is {number(factor)} times what it was"
            if factor < 1e50
            else "it was mostly exact"
        )
    if min(len(old.probes), len(new.probes)) < _ENOUGH:
        is_small = 0 < sum(new.ulp_histogram) < _STEADY
        return _worst_growth(old, new, "norm_rel", _ROUNDING_ANEW if is_small else _UNKNOWN)
    if not same_cases or old.probes.keys() != new.probes.keys():
        return None
    # The kernel guides some of the sizes, and the worst of other cases may be any amount worse.
    has_same_worst = old.case_digest == new.case_digest
    if any(before > _SAME_ROUNDING * after for before, after in pairs):
        return _worst_growth(old, new, "norm_rel", _ROUNDING_ANEW) if has_same_worst else None
    # Nothing fell, so what rose is no noise: it is a code path that only some cases take.
    usual = statistics.median(before for before, _ in pairs)
    if risen := [after for before, after in pairs if after > _ROUNDING_ALIKE * max(before, usual)]:
        return (
            f"it rose in {len(risen)} of {len(pairs)} like cases, to {number(max(risen))}, and fell in none"
        )
    if not has_same_worst:
        return None
    return _worst_growth(old, new, "norm_rel", _ROUNDING_ALIKE) or _worst_growth(old, new, "max_ulp", 4)


def _log(error: float) -> float:
    return math.log(min(max(severity(error), 1e-100), 1e100))


def _centre(values: Sequence[float]) -> tuple[float, float]:
    """The median, and its standard error."""
    median = statistics.median(values)
    return median, 1.86 * statistics.median(abs(x - median) for x in values) / math.sqrt(len(values) - 2)


def _typical_growth(old: TensorResult, new: TensorResult, pairs: Sequence[tuple[float, float]]) -> float:
    """The factor, or 0 if it is within the noise."""
    ratios = [_log(after) - _log(before) for before, after in pairs if before or after]
    if len(ratios) >= _ENOUGH:
        (change, noise), least = _centre(ratios), _GROWN
    elif len(pairs) < _ENOUGH <= min(len(old.probes), len(new.probes)):  # other cases have other errors
        before, after = (_centre([_log(error) for error in each.probes.values()]) for each in (old, new))
        change, noise, least = after[0] - before[0], math.hypot(before[1], after[1]), _UNKNOWN
    else:
        return 0
    is_sure = change >= math.log(least) and change - _STANDARD_ERRORS * noise >= math.log(_SURELY)
    return math.exp(change) if is_sure else 0


def _worst_growth(old: TensorResult, new: TensorResult, figure: str, allowed: float) -> str | None:
    before, after = getattr(old, figure), getattr(new, figure)
    if severity(after) <= allowed * severity(before):
        return None
    label = {"norm_rel": "norm-relative error", "max_ulp": "error in ulps"}[figure]
    return f"its worst {label} went from {number(before)} to {number(after)}"
