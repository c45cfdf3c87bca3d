"""Puts a failing case into words, and finds the one change under which it passes."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kverify._describe.pair import Pair
from kverify._describe.settings import EVERY
from kverify._findings import Finding, raised_at
from kverify._names import UPSTREAM
from kverify._report.results import Problem, paragraph
from kverify._run.trial import Verdict
from kverify._sweep.case import Case
from kverify._sweep.inputs import Inputs, Placed
from kverify._sweep.layouts import dense_strides
from kverify._sweep.shrinking import plainer_cases
from kverify._sweep.space import Space
from kverify.errors import DescriptionError, OracleError, UnsupportedError

_PATTERNS = {
    "negative": "near -120",
    "opposed": "near 5 or -5",
    "shifted": "near 300",
    "tiny": "at scale 1e-4",
    "large": "at scale 30",
    "huge": "at scale 2000",
    "rows": "with rows of very different scale",
    "spike": "with one dominant value in each row",
    "zeros": "with zeros",
    "constant": "with constant rows",
    "neg_inf": "with leading runs of -inf",
    "nan": "with a NaN",
}


def _spoken(name: str) -> str:
    return "the upstream gradient" if name == UPSTREAM else name


def _layout(name: str, layout: str, placed: Placed) -> list[str]:
    strides, offset = placed.geometry.strides, placed.geometry.offset
    if strides == dense_strides(placed.values.shape):
        return [f"{name} starts {offset} element{'s' * (offset != 1)} off an aligned address"] * bool(offset)
    return [f"{name} {layout}{', ' * bool(layout)}strides {strides}"]


def describe_case(inputs: Inputs, upstream: dict[str, Placed]) -> str:
    case = inputs.case
    plain = [
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value!r:.40}"
        for name, value in inputs.arguments.items()
        if isinstance(value, bool | int | float | str | None)
    ]
    parts = [", ".join([*(f"{name} {tuple(p.values.shape)}" for name, p in inputs.tensors.items()), *plain])]
    for name, placed in inputs.tensors.items():
        parts += _layout(name, case.layouts.get(name.split(".")[0], ""), placed)
        if not placed.values.is_floating_point() and 0 < placed.values.numel() <= 8:
            parts.append(f"{name} = {placed.values.tolist()}")
    for placed in list(upstream.values())[:1]:
        parts += _layout("upstream gradient", case.layouts.get(UPSTREAM, ""), placed)
    parts += [f"{_spoken(name)} {_PATTERNS.get(pattern, pattern)}" for name, pattern in case.values.items()]
    parts += [f"no gradient asked of {', '.join(case.frozen)}"] * bool(case.frozen)
    parts += [f"no upstream gradient for {', '.join(case.unused)}"] * bool(case.unused)
    parts += ["under no_grad"] * case.no_grad + ["the first call, which tunes"] * case.first_call
    parts += [f"the example {case.example!r}"] * bool(case.example)
    return "; ".join(parts)


def plainer_remedies(space: Space, case: Case, passes: Callable[[Case], bool]) -> Iterator[str]:
    """The single changes to a case that make it pass."""
    for (field, name), plainer in plainer_cases(space, case):
        if passes(plainer):
            argument = space.description.arguments.get(name)
            if field == "options" and argument is not None:
                yield f"{name} is given" if argument.is_tensor else f"{name} is {argument.option(0)!r:.40}"
            else:
                yield {
                    "layouts": f"{_spoken(name)} is contiguous",
                    "values": f"{_spoken(name)} is unit-normal",
                    "frozen": "every argument requires a gradient",
                    "unused": "every output is used",
                    "no_grad": "gradients are on",
                    "first_call": "no tuning trials run first",
                    "config": "the first autotune config is used",
                }[field]


def looser_remedies(
    pair: Pair, verdict: Verdict, finding: Finding, passes: Callable[[Pair], bool]
) -> Iterator[str]:
    """The declarations under which the same values would pass."""
    settings = pair.settings
    if finding.kind != "values":
        return
    used_tf32 = verdict.launches is not None and verdict.launches.tf32
    if used_tf32 and not settings.tf32 and passes(replace(pair, settings=replace(settings, tf32=True))):
        yield "tf32=True is declared. An fp32 tl.dot is tf32 unless it is given input_precision='ieee'"
    eager = replace(settings, precision={EVERY: "eager"})
    if settings.level(finding.tensor or "") == "fused" and passes(replace(pair, settings=eager)):
        yield "precision='eager' is declared: the kernel rounds on the way"


def problem(
    title: str,
    finding: Finding,
    inputs: Inputs,
    verdict: Verdict,
    *,
    label: str = "case",
    remedies: list[str] | None = None,
    replay: tuple[str, str] | None = None,
) -> Problem:
    """`replay` is the case's string, and the command that runs it."""
    details = [(label, describe_case(inputs, verdict.upstream)), *finding.details]
    others = [
        str(f.tensor)
        for f in verdict.findings
        if f.kind == finding.kind == "values" and f.tensor != finding.tensor
    ]
    details += [("also wrong", ", ".join(others))] * bool(others)
    warnings = verdict.launches.warnings if verdict.launches and finding.kind == "values" else []
    details += [("warning", warning) for warning in warnings[:2]]
    details += [("passes when", "\nor ".join(remedies))] if remedies else []
    details += [("replay", replay[1])] if replay else []
    return Problem(
        finding.kind, finding.tensor, paragraph(f"{title}: {finding.title}", details), replay and replay[0]
    )


def error_problem(title: str, error: BaseException, case: str | None = None) -> Problem:
    """Says whose fault it is that a check could not be carried out, and what to do."""
    cause = error.__cause__
    advice = None
    if isinstance(error, DescriptionError):
        headline = "the check's description is wrong, so the kernel was not judged"
    elif isinstance(error, OracleError):
        headline = "the reference is at fault, so the kernel was not judged"
        if cause is not None:
            advice = "mend the reference or, if it cannot take this case, narrow `args` or `dims`"
    elif isinstance(error, UnsupportedError):
        headline, advice = (
            "the kernel cannot be run on a CPU, so there is no verdict",
            "run this check on a GPU",
        )
    elif isinstance(error, SystemExit):
        headline, cause = "the reference or one of the check's functions exits, so there is no verdict", error
    else:
        headline, cause = "kverify itself failed, so there is no verdict", error
        advice = "please report it, with this case"
    place = cause and raised_at(cause)
    details = [
        ("case", case),
        ("error", f"{type(error).__name__}: {error}" if cause is error else str(error)),
        ("raised at", place),
        *(
            ("written at", note)
            for note in getattr(error, "__notes__", ())
            if isinstance(error, DescriptionError)
        ),
        ("what to do", advice),
    ]
    return Problem("error", None, paragraph(f"{title}: {headline}", [(k, v) for k, v in details if v]))
