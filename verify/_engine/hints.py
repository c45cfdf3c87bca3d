"""Finds what would mend a failing case: the single changes under which it passes, and the lines to blame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kverify._core.names import LEADING
from kverify._describe.pair import Pair
from kverify._describe.settings import ALL_TENSORS
from kverify._describe.shapes import NoSuchShape
from kverify._engine.known_faults import Failure
from kverify._engine.messages import describe_argument
from kverify._inputs.build import argument_elements
from kverify._inputs.case import Case
from kverify._judge.blame import with_blame
from kverify._sweep.shrinking import plainer_cases
from kverify._sweep.space import Space, resized
from kverify._torch.budget import Budget

Passes = Callable[
    [Case], bool | None
]  # whether a case passes, or None if it shows neither that nor the failure
TILE = 64
ENLARGED = Budget(2**17)  # for a case whose sizes are rounded up
_PLAIN_MODES = {
    "frozen": "every argument requires a gradient",
    "unused": "every output is used",
    "no_grad": "gradients are on",
    "first_call": "no tuning trials run first",
    "interleaved": "no other call comes before the backward pass",
    "after": "that call does not come first. An autotuner's `key` may lack what its pruning depends on",
    "config": "the first autotune config is used",
}


@dataclass(frozen=True)
class LooserPrecision:
    """A setting that declares a looser precision."""

    setting: str
    value: Any  # as `Settings` holds it
    source: str  # as the user writes it
    reason: str


_TF32 = LooserPrecision(
    "tf32", True, "True", ". An fp32 tl.dot is tf32 unless it is given input_precision='ieee'"
)
_FAST_ACCUM = LooserPrecision("fast_accum", True, "True", ": a tl.dot sums in fewer bits than fp32 has")
_EAGER = LooserPrecision("precision", {ALL_TENSORS: "eager"}, "'eager'", ": the kernel rounds on the way")


def reseeded(case: Case) -> Case:
    return replace(case, seed=case.seed + 1)


def blamed(failure: Failure) -> Failure:
    """A failure that rounding causes, with the lines that it comes from. Any other is returned as it is."""
    finding, verdict = failure.finding, failure.verdict
    if finding.cause != "rounding" or verdict.unrounded is None:
        return failure
    if finding.is_stateful:
        return replace(failure, finding=replace(finding, cause=None))
    tensor, dtype = verdict.tensors[str(finding.tensor)], failure.inputs.case.dtype
    return replace(failure, finding=with_blame(finding, verdict.unrounded, tensor, dtype))


def simplification_hints(space: Space, case: Case, passes: Passes) -> Iterator[str]:
    """The plainer layouts, values, options and modes that pass. Two seeds must, to rule out luck."""
    for (field, name), plainer in plainer_cases(space, case):
        if passes(plainer) and passes(reseeded(plainer)):
            if field == "options":
                argument = space.description.arguments[name]
                yield f"{name} is given" if argument.is_tensor else f"{name} is {argument.option(0)!r:.40}"
            elif field == "layouts":
                yield f"{describe_argument(name)} is contiguous"
            elif field == "values":
                yield f"{describe_argument(name)} is {'small' if name in space.integers else 'unit-normal'}"
            else:
                yield _PLAIN_MODES[field]


def size_hints(space: Space, case: Case, passes: Passes) -> list[str]:
    """The dims that pass at a round size: each alone or, failing that, all together."""
    ragged = [dim for dim in space.domains if case.size(dim) % TILE and (dim != LEADING or case.leading)]
    ragged = [dim for dim in ragged if dim not in space.lengths]

    def hint(dims: Sequence[str]) -> list[str]:
        names = ["the last leading dim" if dim == LEADING else dim for dim in dims]
        subject = f"{names[0]} is" if len(names) == 1 else f"each of {', '.join(names)} is"
        return [f"{subject} {kind}"] if (kind := _roundness(space, case, dims, passes)) else []

    alone = [text for dim in ragged for text in hint([dim])]
    return alone or (hint(ragged) if len(ragged) > 1 else [])


def passing_precisions(
    pair: Pair, failure: Failure, passes: Callable[[Pair], bool | None]
) -> Iterator[LooserPrecision]:
    """The declarations under which the same values would pass."""
    settings, finding, launches = pair.settings, failure.finding, failure.verdict.launches
    if finding.kind != "values":
        return
    may_help = (
        (_TF32, launches is not None and launches.tf32 and not settings.tf32),
        (_FAST_ACCUM, launches is not None and launches.narrow_sums and not settings.fast_accum),
        (_EAGER, settings.precision_of(finding.tensor or "") == "fused"),
    )
    for looser, applies in may_help:
        if applies and passes(replace(pair, settings=replace(settings, **{looser.setting: looser.value}))):
            yield looser


def precision_hints(pair: Pair, failure: Failure, passes: Callable[[Pair], bool | None]) -> Iterator[str]:
    """The same in words."""
    for looser in passing_precisions(pair, failure, passes):
        yield f"{looser.setting}={looser.source} is declared{looser.reason}"


def _roundness(space: Space, case: Case, dims: Sequence[str], passes: Passes) -> str | None:
    """The round sizes at which these dims pass, in words.

    Some faults merely fade as a dim grows, so a ragged size just past the round one must fail again.
    """

    def at(size: int, ragged: bool = False) -> bool | None:
        other = case
        for dim in dims:
            nearest = space.domains[dim].nearest(size)
            if nearest < size or (nearest % TILE != 0) != ragged:
                return None
            other = resized(other, dim, nearest)
        try:
            largest = max(argument_elements(space.description, other).values(), default=0)
        except NoSuchShape:
            return None
        return passes(other) if largest <= ENLARGED.elements else None

    size = max(case.size(dim) for dim in dims)
    if len(dims) == 1 and (listed := space.domains[dims[0]].listed):
        rounder = [each for each in listed if each > size and each % TILE == 0][:3]
        return " or ".join(map(str, rounder)) if rounder and all(map(at, rounder)) else None
    power = max(TILE, 1 << size.bit_length())
    if not at(power) or not any(at(power + extra, ragged=True) is False for extra in (1, 31)):
        return None
    odd_multiple = at(max(3 * TILE, (size // TILE + 1 | 1) * TILE))
    if odd_multiple is False:
        nearest = 1 << (size - 1).bit_length()
        lower_too = nearest > size and (nearest == power or at(nearest, ragged=True))
        kind = "a power of two" if lower_too else f"a power of two from {power}"
        return kind if at(2 * power) else None
    return f"a multiple of {TILE}" if odd_multiple else str(power)
