"""Forces one of a kernel's uniform draws to each end of its range, and looks for a result that cannot occur.

No number of calls would show these. fp32 rounds one draw in 2^25 to 1, where a Gumbel sample is infinite, and
a vocabulary of 128,000 then meets that in every 260th token.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from kverify._core.findings import Finding
from kverify._engine.randomness.calls import CallFailed, Calls
from kverify._engine.randomness.outcomes import possible_results
from kverify._judge.distributions.features import Array, Features
from kverify._judge.distributions.messages import at
from kverify._oracle.draws import AtEnd, Draw
from kverify._torch.draws import ENDS, UNIFORM_OPS, End, ForcedDraws, forcing
from kverify.errors import UnsupportedError

_JITTERS = 4
_FLATTER = 32  # a Gumbel sample reaches 37 in float64, and a probability of exp(-745) is still not 0
_HALVINGS = 32
_ADVICE = "clamp the draw away from 0 and 1 after its last rounding, and compare it so that neither end wins"

Wrong = tuple[str, str]  # a result, and what is wrong with it


def at_the_ends(calls: Calls, made: Sequence[Draw], features: Features) -> Finding | None:
    seed = calls.new_seed()

    @cache
    def stays_finite(name: str) -> Array:
        ends = calls.stacked(calls.reference_call(AtEnd(end=end)) for end in ENDS[:2])
        return np.asarray(np.isfinite(ends[name]).all(0))

    @cache
    def barely_possible(name: str) -> Array:
        """The possible results, with those that are too unlikely for a uniform draw of 53 bits to give."""
        if made[0].name not in UNIFORM_OPS:
            return features.possible[name]
        given = {key: tensor.values for key, tensor in calls.inputs.tensors.items()}
        flatter = {key: x.double() / _FLATTER if x.is_floating_point() else x for key, x in given.items()}
        more = possible_results(calls, made, len(features.possible[name]), flatter)[name]
        return np.concatenate([features.possible[name], more])

    @cache
    def is_settled(name: str) -> Array:
        """The elements whose possible results do not depend on a tie, or on a last bit."""
        possible = features.possible[name]
        settled = np.ones(possible.shape[1:], bool)
        for _ in range(_JITTERS):
            other = possible_results(calls, made, len(possible), calls.jittered())[name]
            settled = settled & np.stack([(x == possible).any(0) for x in other]).all(0)
        return settled

    def wrong(forced: ForcedDraws) -> Wrong | None:
        try:
            with forcing(forced):
                got = calls.stacked([calls.kernel_call(seed)])
        except CallFailed as failed:
            return calls.names[0], failed.findings[0].title
        for name in calls.names:
            x, bad = got[name][0], features.judged[name]
            if name not in features.possible:
                bad = bad & ~np.isfinite(x)
                bad = bad & stays_finite(name) if bad.any() else bad
            elif (bad := bad & (x != features.possible[name]).all(0)).any():
                bad = bad & (x != barely_possible(name)).all(0) & is_settled(name)
            if bad.any():
                where = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
                return name, f"{at(name, where)} = {x[where]:g}, which the reference cannot give"
        return None

    for end in ENDS:
        try:
            found = _by_one_draw(end, wrong)
        except UnsupportedError:  # beside a GPU, a kernel that the CPU runner cannot run
            return None
        if found is not None:
            details = (("found", found[1]), ("when", _describe(end)), ("what to do", _ADVICE))
            title = f"{found[0]} has results that can never occur, if one draw is at an end of its range"
            return Finding("values", found[0], title, details, is_marginal=True)
    return None


def _by_one_draw(end: End, wrong: Callable[[ForcedDraws], Wrong | None]) -> Wrong | None:
    """What goes wrong with all draws at this end, if it still does when they are halved down to one."""
    forced = ForcedDraws(end)
    found = wrong(forced)
    for _ in range(_HALVINGS):
        if found is None or not forced.replaced:
            return None
        if len(forced.replaced) == 1 and not forced.takes_all:
            return found
        middle = (forced.low + forced.high) / 2
        for half in (ForcedDraws(end, forced.low, middle), ForcedDraws(end, middle, forced.high)):
            if (found := wrong(half)) is not None:
                forced = half
                break
    return None


def _describe(end: End) -> str:
    rand = "just below 1" if (end.bits >> 31) != (end.bits & 1) else "0"
    of_torch = "just below 1" if end.is_top else "0"
    return f"its random bits are 0x{end.bits:08x}, which makes tl.rand {rand}, or torch.rand is {of_torch}"
