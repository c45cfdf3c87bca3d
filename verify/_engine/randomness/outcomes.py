"""Every result that a sampler's reference can give."""

from collections.abc import Sequence

from kverify._engine.randomness.calls import Calls, Tensors
from kverify._judge.distributions.features import Array
from kverify._oracle.draws import Draw, InTurn


def possible_results(
    calls: Calls, made: Sequence[Draw], most_calls: int, values: Tensors | None = None
) -> dict[str, Array]:
    """Each integer result under each winning candidate. Empty unless one draw picks among few enough."""
    integers = [name for name in calls.names if not calls.exact[name].is_floating_point()]
    if len(made) != 1 or not 0 < made[0].candidates <= most_calls:
        return {}
    if made[0].name != "multinomial":  # then it takes a number for each candidate of each result
        rows = made[0].shape[:-1]
        integers = [
            x for x in integers if calls.exact[x].shape in (rows, (*rows, 1)) and made[0].shape[-1] > 1
        ]
    if not integers:
        return {}
    turns = (calls.reference_call(InTurn(turn=turn), values) for turn in range(made[0].candidates))
    return {name: x for name, x in calls.stacked(turns).items() if name in integers}
