"""Judges a kernel with dropout as any other, by making both sides keep every element.

A mask compares a draw with a rate. So one end of the draws' range keeps all, and both sides are then
functions of their inputs alone. Which end that is depends on how each is written, and is found by trying.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

import torch

from kverify._core.findings import Finding
from kverify._engine.randomness.calls import Calls, Tensors, results_of
from kverify._execute.execute import Observed
from kverify._oracle.draws import AtEnd, Draw, Draws, Watched
from kverify._torch.draws import ENDS, UNIFORM_OPS, End, ForcedDraws
from kverify.errors import UnsupportedError

# Of the way from a result with all elements kept to one with none.
_SURELY_KEEPS, _MAY_KEEP = 0.02, 0.75
_NEAR_ENDS = (0x1, 0x3, 0x7, 0xE)  # changes to the lowest bits, which no comparison with a rate sees


class _Verdict(Protocol):
    @property
    def findings(self) -> Sequence[Finding]: ...


V = TypeVar("V", bound=_Verdict, covariant=True)


class ForcedCase(Protocol, Generic[V]):
    """A case in which both sides' draws are forced."""

    def run(self) -> Observed | None: ...

    def verdict(self, observed: Observed) -> V: ...


def draws_masks_only(calls: Calls, made: Sequence[Draw]) -> bool:
    if not all(each.is_mask or each.name in UNIFORM_OPS for each in made):
        return False
    if all(each.is_mask for each in made):
        return True
    calls.reference_call(watched := Watched())
    return not watched.has_other_uses


def with_all_kept(
    calls: Calls, made: Sequence[Draw], prepare: Callable[[Draws, ForcedDraws, int], ForcedCase[V]]
) -> V | None:
    """The verdict, or None if the kernel's draws cannot be forced. `prepare` takes a seed for torch, too."""
    kept, dropped, end = _reference_ends(calls, made)
    tried: list[tuple[float, float, int, End, ForcedCase[V], Observed, V | None]] = []
    for forced in map(ForcedDraws, ENDS):
        case = prepare(AtEnd(end=end), forced, calls.new_seed())
        if (observed := _run(case, forced, kept)) is None:
            return None
        gaps = sorted(_gaps(results_of(observed), kept, dropped)) or [0.0]
        verdict = case.verdict(observed) if gaps[0] <= _SURELY_KEEPS else None
        if verdict is not None and not verdict.findings:
            return verdict
        tried.append((round(gaps[0], 2), sum(gaps), len(tried), forced.end, case, observed, verdict))
    gap, _, _, best, case, observed, verdict = min(tried)
    if gap > _MAY_KEEP:
        return None
    verdict = verdict or case.verdict(observed)
    for change in (
        _NEAR_ENDS if verdict.findings else ()
    ):  # a hash of the draws, or others that are not forced
        forced = ForcedDraws(replace(best, bits=best.bits ^ change))
        other = _run(prepare(AtEnd(end=end), forced, calls.new_seed()), forced, kept)
        if other is None or _differs(results_of(other), results_of(observed), calls.oracle.outputs):
            return None
    return verdict


def _reference_ends(calls: Calls, made: Sequence[Draw]) -> tuple[Tensors, Tensors, End]:
    """The reference's results with all kept and with none, and the end that keeps."""
    ends = [ENDS[0], ENDS[3]]
    if len({each.is_mask for each in made}) > 1:
        ends += [ENDS[1], ENDS[2]]
    results = [(calls.reference_call(AtEnd(end=end)), end) for end in ends]
    results.sort(key=lambda each: -sum(int(x.double().count_nonzero()) for x in each[0].values()))
    return results[0][0], results[-1][0], results[0][1]


def _run(case: ForcedCase[V], forced: ForcedDraws, exact: Tensors) -> Observed | None:
    try:
        observed = case.run()
    except UnsupportedError:  # beside a GPU, a kernel that the CPU runner cannot run
        return None
    if observed is None or observed.outputs is None or not forced.replaced:
        return None
    fits = all(name not in exact or x.shape == exact[name].shape for name, x in results_of(observed).items())
    return observed if fits else None


def _gaps(got: Tensors, kept: Tensors, dropped: Tensors) -> Iterator[float]:
    for name in got.keys() & kept.keys():
        if span := _distance(dropped[name], kept[name]):
            yield _distance(got[name], kept[name]) / span


def _distance(x: torch.Tensor, y: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm((x.to(y.device, torch.float64) - y.double()).nan_to_num(0, 0, 0)))


def _differs(first: Tensors, second: Tensors, outputs: Tensors) -> bool:
    """By more than the order of atomic adds would make them."""
    for name in outputs:
        x, y = first[name].double(), second[name].double()
        eps = torch.finfo(first[name].dtype).eps if first[name].is_floating_point() else 0
        if not torch.allclose(x, y, 4 * eps, 4 * eps * float(y.nan_to_num(0, 0, 0).abs().mean()), True):
            return True
    return False
