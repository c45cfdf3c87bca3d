"""How far rounding may move each element of a random result, and which elements are judged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from kverify._engine.randomness.calls import Calls
from kverify._judge.distributions.features import Array
from kverify._judge.rounding import policy_for
from kverify._oracle.draws import Draws, drawing
from kverify._oracle.expected import Expected
from kverify._oracle.policy import FINEST, PrecisionPolicy
from kverify._oracle.usual_sizes import UsualSizes
from kverify._torch.budget import Meter
from kverify._torch.formats import ulp
from kverify.errors import OracleError

_LEAST_EPS = 2.0**-20
_ROUNDINGS = 2
_CALLS, _SAMPLES, _SIGMAS = 3, 8, 4
_OF_USUAL = 1e-5  # as for any other result: an error below this share of what it usually holds is no fault
_ROOM = 4  # times its size must fit an element's dtype, as another call's may be larger


def judged_elements(
    calls: Calls, pilot: Mapping[str, Array], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Array]:
    """Those that the check specifies, and that fit their dtype. An overflow may reach any gradient."""
    judged: dict[str, Any] = {}
    overflows = False
    for name, x in pilot.items():
        result = calls.result_of(name)
        if name == result and dtypes[name].is_floating_point:
            room = _ROOM if dtypes[name].itemsize > 1 else 1
            judged[name] = (np.abs(x) <= torch.finfo(dtypes[name]).max / room).all(0)
        else:
            judged[name] = np.isfinite(x).all(0)
        specified = _specified(calls, result)
        overflows |= bool((~judged[name] & specified).any())
        judged[name] &= specified
    return {name: x & (not overflows or calls.is_output(calls.result_of(name))) for name, x in judged.items()}


def _specified(calls: Calls, result: str) -> Array | np.bool_:
    masks, members = calls.oracle.masks, calls.members[result]
    if masks.keys().isdisjoint(members):
        return np.True_
    whole = {x: masks.get(x, torch.tensor(True)).cpu().expand(calls.exact[x].shape) for x in members}
    return calls.array(calls.joined(whole)[result]) > 0


def first_tolerances(
    calls: Calls, pilot: Mapping[str, Array], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Array]:
    """Two roundings of each float, at the scale of its row. What an index picks has none."""
    settings, found = calls.pair.settings, {}
    for name, x in pilot.items():
        if name != calls.result_of(name) or (dtypes[name].is_floating_point and _rounds(x, dtypes[name])):
            found[name] = np.zeros(x.shape[1:])
        elif dtypes[name].is_floating_point:
            limits, size = torch.finfo(dtypes[name]), np.abs(np.nan_to_num(x, posinf=0, neginf=0)).max(0)
            relative = max(_ROUNDINGS * limits.eps / 2, _LEAST_EPS) + settings.approximation
            least = limits.tiny * limits.eps + (settings.atol or 0)
            found[name] = relative * np.maximum(size, _of_row(size)) + (settings.rtol or 0) * size + least
    return found


def widened(calls: Calls, first: Mapping[str, Array]) -> dict[str, Array]:
    """Those tolerances, with the reference's noise under a few draws. This costs far more."""
    oracle, found = calls.oracle, dict(first)
    floats = [name for name in calls.names if name in first and first[name].any()]
    if calls.pair.settings.has_manual_tolerance or not floats:
        return found
    policy, usual = policy_for(calls.pair.settings, calls.case.dtype, "eager"), UsualSizes(oracle)
    for name, noise in _noise(calls, floats, policy):
        found[name] = np.maximum(
            found[name], _SIGMAS * np.maximum(noise, _of_row(np.nan_to_num(noise, posinf=0)))
        )
    sizes = {name: max(map(usual.at_scale, calls.members[name])) for name in floats}
    return found | {name: np.maximum(found[name], _OF_USUAL * size) for name, size in sizes.items()}


def unsettled_elements(calls: Calls) -> dict[str, Array]:
    """Those of each integer result that fp32's rounding decides, as where two probabilities underflow."""
    integers = [name for name in calls.names if not calls.exact[name].is_floating_point()]
    found: dict[str, Array] = {}
    with suppress(OracleError):  # an op whose noise has no model
        for name, noise in _noise(calls, integers, FINEST):
            found[name] = found.get(name, False) | (noise > 0)
    return found


def _noise(calls: Calls, names: Sequence[str], policy: PrecisionPolicy) -> list[tuple[str, Array]]:
    """The rms noise of each element, under each of a few draws. Infinite where a kernel may overflow."""
    oracle, found = calls.oracle, []
    for _ in range(_CALLS if names else 0):
        with drawing(Draws(calls.new_seed())):
            expected = Expected(oracle.pair, oracle.inputs, oracle.device, Meter(), oracle.upstream)
            for name in (name for name in names if name in expected.tensor_names):
                drawn = {x: expected.deviations(x, policy, _SAMPLES) for x in calls.members[name]}
                rms = {x: samples.double().square().mean(0).sqrt() for x, (samples, _) in drawn.items()}
                noise = np.nan_to_num(calls.array(calls.joined(rms)[name]), nan=np.inf, posinf=np.inf)
                overflowed = any(flag for _, flag in drawn.values())
                found.append((name, noise + np.inf if overflowed else noise))
    return found


def _of_row(x: Array) -> Array:
    return np.sqrt(np.square(x).mean(-1, keepdims=True))  # type: ignore[no-any-return]


def _rounds(pilot: Array, dtype: torch.dtype) -> bool:
    """Whether the reference rounds stochastically: each element is one of two neighbours in this dtype."""
    if pilot.flat[-1] != torch.tensor(pilot.flat[-1]).to(dtype).item():
        return False
    values = torch.as_tensor(pilot)
    width = values.amax(0) - values.amin(0)
    is_exact = torch.equal(values.to(dtype).double(), values)
    return is_exact and bool(width.any()) and bool((width <= ulp(values.abs().amax(0), dtype)).all())
