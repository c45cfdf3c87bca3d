"""Fails a check that found nothing but could not have: it had too few cases, or hardly judged a tensor."""

from collections.abc import Collection, Iterator, Sequence

from kverify._core.findings import Finding
from kverify._core.names import SECOND, UPSTREAM, covers, is_gradient
from kverify._engine.result_builder import Tally
from kverify._inputs.case import Outcome
from kverify._sweep.growth import CappedDim

_SHARE = 4  # a tensor that few cases have must be compared in one of so many of those


def weakness(
    tally: Tally, minimum: int, known_wrong: Collection[str | None], capped_dims: Sequence[CappedDim]
) -> Finding | None:
    """Why a sweep is too weak, if it is. `known_wrong` are the tensors with a known fault."""
    if tally.compared < minimum:
        return _too_few(tally, None, f"fewer than {minimum} cases were compared")
    if undefined := [name for name in tally.nan_gradients if name not in tally.unchecked]:
        return _nan_gradient(tally, undefined[0], tally.nan_gradients[undefined[0]])
    for name, verdicts in tally.verdicts.items():
        if name in tally.unchecked:
            continue
        count = len(verdicts)
        if name in known_wrong or (is_gradient(name) and known_wrong):
            needed = min(count, 1)
        else:
            needed = max(min(minimum, tally.tensor_names[name] // _SHARE), 1)
        if count < needed:
            how_often = f"compared in {count} cases, and needs {needed}" if count else "never compared"
            return _too_few(tally, name, f"{name} was {how_often}")
        with_power = sum(each.has_power for each in verdicts)
        # A linear map has no second derivative by its input, though it has one by its upstream gradient.
        may_vanish = covers(SECOND, name) and not covers(f"{SECOND}.{UPSTREAM}", name)
        if may_vanish and all(each.is_zero for each in verdicts):
            continue
        if needed and (not with_power or sum(each.has_power or each.is_zero for each in verdicts) < needed):
            where = f"all but {with_power} of {count} cases" if with_power else "every case"
            cause = "its true value is zero or smaller than its tolerance, whatever the inputs"
            advice = "widen `dims` or `values`, drop a hand-set atol, or rewrite what cancels"
            return _weak(tally, name, f"zeros would pass for {name} in {where}", cause, advice)
    if capped_dims:
        dim, size = capped_dims[0].dim, capped_dims[0].size
        cause = f"the other sizes are so large that {dim} = {size} is all that the cap on cost allows"
        advice = (
            f"list a smaller size beside each large one in `dims`, or list sizes for {dim}, which then "
            "run whatever they cost"
        )
        return _weak(tally, None, f"{dim} stayed within one tile", cause, advice)
    return None


def single_call_weaknesses(tally: Tally) -> Iterator[Finding]:
    """Why a single call is too weak. It has no other cases to make up for a tensor that it cannot judge."""
    for name, case in tally.nan_gradients.items():
        yield _nan_gradient(tally, name, case)
    cause = "at these inputs its tolerance is as large as its value, and the kernel meets no tighter one"
    advice = "keep intermediates in fp32, use inputs that cancel less, or drop a hand-set atol"
    for name, verdicts in tally.verdicts.items():
        if inconclusive := [each for each in verdicts if each.is_inconclusive]:
            passing = "an error of half its value" if inconclusive[0].has_power else "zeros"
            yield _weak(tally, name, f"{passing} would pass for {name}", cause, advice)


def _nan_gradient(tally: Tally, name: str, case: str) -> Finding:
    return _weak(
        tally,
        name,
        f"the reference's {name} is NaN on ordinary inputs, so it is never judged there",
        "a step whose result is discarded, such as the other branch of a torch.where, has no finite "
        f"derivative. One such case is {case}",
        "give that step a safe input, as in torch.where(x > 1, x.clamp(min=1).sqrt(), x), or describe the "
        f"op's domain. If those elements mean nothing, pass outputs={{{name!r}: kv.Output(where=...)}}",
    )


def _too_few(tally: Tally, tensor: str | None, title: str) -> Finding:
    if tally.refusals.total() > tally.outcomes[Outcome.UNDEFINED]:
        message = tally.refusals.most_common(1)[0][0]
        who = "reference" if message in tally.reference_refusals else "kernel"
        cause = f"the {who} refuses its inputs: {message}"
        advice = "restrict `dims`, `dtypes` or `layouts` to what it takes. With no backward, set grad=False"
    else:
        cause = "the reference or its gradient is NaN or overflows, or no tensors have these sizes"
        advice = "describe the op's domain, as in kv.Tensor('... D', sign=1), and check `dims`"
    return _weak(tally, tensor, title, cause, advice)


def _weak(tally: Tally, tensor: str | None, title: str, cause: str, advice: str) -> Finding:
    counts = [f"{n} {outcome}" for outcome, n in {"compared": tally.compared, **tally.not_compared()}.items()]
    details = (("cases", ", ".join(counts)), ("likely cause", cause), ("what to do", advice))
    return Finding("weak", tensor, f"the check is too weak: {title}", details)
