"""The wording of a difference between two distributions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kverify._core.findings import Finding
from kverify._judge.distributions.features import Array, Calls
from kverify._judge.distributions.suspects import Suspect
from kverify._judge.distributions.two_sample import REFERENCE_CALLS, Evidence

_SHOWN = 3  # standard errors, from which a figure is worth a line
_SEED_ADVICE = (
    "draw a new seed from torch in each call, as int(torch.randint(2**31, ())) does. If the seed is an "
    "argument, have `seed` in its name, and each call gets another"
)


def at(name: str, where: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(':' if x is None else str(x) for x in where)}]" if where else name


def describe_evidence(evidence: Evidence) -> str:
    calls = evidence.calls
    return (
        f"{calls} samples against {REFERENCE_CALLS * calls} of the reference. A right kernel would differ so "
        f"much with a chance below {evidence.chance:.0e}"
    )


def wrong_distribution(
    suspect: Suspect, result: str, evidence: Evidence, ours: Calls, theirs: Calls, possible: Calls
) -> Finding:
    """The finding for a suspect that has been proved. `result` is the tensor that its feature comes from."""
    feature, name = suspect.feature, suspect.feature.tensor
    if suspect.lag is not None:
        title, details = _shared(suspect, result, ours[name])
    elif feature.other:
        title = f"{result} does not use the draws of {feature.other}"
        zeros = [np.mean((x[name] == 0) != (x[feature.other] == 0)) for x in (ours, theirs)]
        found = f"just one of the two is zero in {zeros[0]:.2%} of the elements, and {zeros[1]:.2%} should be"
        details = [("found", found), ("what to do", "save the mask, or the seed and the offsets, for both")]
        if not any(zeros):
            details = [("found", "the two do not vary together as the reference's do")]
    elif feature.kind == "impossible":
        title = f"{result} has results that can never occur"
        is_impossible = np.stack([(x != possible[name]).all(0) for x in ours[name]])
        details = [("found", f"{_example(name, ours[name], is_impossible)}, which has probability 0")]
    else:
        title, where = f"{result} has the wrong distribution", suspect.index
        details = [("where", at(name, suspect.where))] if suspect.where else []
        is_local = feature.kind == "far" or not (figures := list(_figures(name, ours, theirs, where)))
        details += _outlier(name, ours[name], theirs[name]) if is_local else figures
    return Finding("values", result, title, (*details, ("evidence", describe_evidence(evidence))))


def _shared(suspect: Suspect, result: str, ours: Array) -> tuple[str, list[tuple[str, str]]]:
    lag, shape = abs(suspect.lag or 0), ours.shape[1:]
    if suspect.across and not lag:
        same = "give the same result" if (ours[0::2] == ours[1::2]).all() else "are correlated"
        found = f"two calls in a row {same}, as with a constant seed or no draws at all"
        return f"calls share their draws, in {result}", [("found", found), ("what to do", _SEED_ADVICE)]
    if suspect.across:
        found = f"one call is correlated with the next, {lag} elements further on"
        advice = "advance the offset by all that a call draws, or draw a new seed"
        return f"calls share their draws, in {result}", [("found", found), ("what to do", advice)]
    pair = [at(result, tuple(map(int, np.unravel_index(index, shape)))) for index in (0, lag)]
    if suspect.sign < 0:
        found = f"elements {lag} apart, such as {pair[0]} and {pair[1]}, have too low a correlation"
        return f"the elements of {result} draw differently from the reference's", [("found", found)]
    found = f"elements {lag} apart are correlated, such as {pair[0]} and {pair[1]}"
    advice = "give each element an offset of its own, with every program id and loop index in it"
    return f"elements of {result} share their draws", [("found", found), ("what to do", advice)]


def _figures(name: str, ours: Calls, theirs: Calls, where: tuple[Any, ...]) -> Iterator[tuple[str, str]]:
    """The familiar statistics that differ."""
    kernel, reference = (np.nan_to_num(x[name][where], posinf=0, neginf=0) for x in (ours, theirs))
    kernel, reference = (x.reshape(len(x), -1) for x in (kernel, reference))
    # A third of the reference's calls gives the mean, so that the others stand to it as the kernel's do.
    centre, reference = reference[::3].mean(0), np.concatenate([reference[1::3], reference[2::3]])
    statistics = {
        "zeros": (lambda x: (x == 0).mean(1), "{:.2%} of the elements, and {:.2%} in the reference"),
        "mean": (lambda x: x.mean(1), "{:.4g}, and {:.4g} in the reference"),
        "magnitude": (lambda x: np.abs(x).mean(1), "{:.4g} on average, and {:.4g} in the reference"),
        "variance": (lambda x: np.square(x - centre).mean(1), "{:.4g}, and {:.4g} in the reference"),
        "kurtosis": (lambda x: _kurtosis(x - centre), "{:.3g}, and {:.3g} in the reference"),
    }
    for label, (statistic, text) in statistics.items():
        mine, other = statistic(kernel), statistic(reference)
        error = np.sqrt(mine.var() / len(mine) + other.var() / len(other))
        if abs(mine.mean() - other.mean()) > _SHOWN * error:
            subject = f"of {name}: " if "[" in name else ""
            yield label, subject + text.format(mine.mean(), other.mean())
    largest = np.abs(kernel).max(0), np.abs(reference).max(0)
    if (both := (largest[0] > 0) & (largest[1] > 0)).any() and (kernel == 0).any():
        low, ratio, high = np.quantile(largest[0][both] / largest[1][both], (0.1, 0.5, 0.9))
        if not low <= 1 <= high:
            yield "scale", f"what is kept is {ratio:.4g} times as large as in the reference"


def _kurtosis(deviations: Array) -> Array:
    return (deviations**4).mean(1) / np.square(deviations).mean(1) ** 2  # type: ignore[no-any-return]


def _outlier(name: str, ours: Array, theirs: Array) -> list[tuple[str, str]]:
    low, high = theirs.min(0), theirs.max(0)
    outside = np.nan_to_num(np.maximum(ours - high, low - ours), nan=np.inf) * np.isfinite(high - low)
    call, *index = np.unravel_index(np.nan_to_num(outside).argmax(), ours.shape)
    where = tuple(map(int, index))
    usual = f"the reference's was from {low[where]:.6g} to {high[where]:.6g}"
    return [("found", f"{at(name, where)} = {ours[call][where]:.6g}, and {usual}")]


def _example(name: str, ours: Array, chosen: Array) -> str:
    call, *index = np.unravel_index(chosen.argmax(), ours.shape)
    return f"{at(name, tuple(map(int, index)))} = {ours[call][tuple(index)]:.0f}"
