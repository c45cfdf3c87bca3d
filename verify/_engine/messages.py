"""Puts cases, failures and errors into words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kverify._core.findings import Finding
from kverify._core.locations import raised_at
from kverify._core.names import UPSTREAM, without_step
from kverify._core.results import Grid, Problem, paragraph
from kverify._describe.description import Description
from kverify._describe.shapes import NoSuchShape
from kverify._engine.known_faults import Failure
from kverify._engine.prepared_case import CaseVerdict
from kverify._inputs.build import argument_shapes
from kverify._inputs.case import Case
from kverify._inputs.layouts import EXPANDED, dense_strides
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._judge.diagnosis import ErrorAnalysis, Pattern
from kverify._judge.heat_maps import with_dim_names
from kverify._report.formatting import first_few, plural
from kverify._torch.devices import is_out_of_memory
from kverify.errors import DescriptionError, OracleError, UnsupportedError

_NO_HINT = ("changes tried", "no plainer input or rounder size made it pass, of the few that were run")
_VALUE_PATTERNS = {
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
    "neg_nan": "with a NaN whose sign bit is set",
    "codes": "with every finite value of its format",
    "uniform": "over its whole range",
    "ends": "with the ends of its range",
}


@dataclass(frozen=True)
class Diagnosis:
    """The patterns and the heat map that a failure is reported with. They may come from a larger case."""

    patterns: Sequence[Pattern] = ()
    shape: tuple[int, ...] = ()  # of the tensor that they were seen in
    heat_map: Grid | None = None


def analysis_in(verdict: CaseVerdict, finding: Finding) -> ErrorAnalysis | None:
    """The analysis of the finding's tensor in this verdict, if the finding is one of wrong values."""
    tensor_verdict = verdict.tensors.get(finding.tensor or "") if finding.kind == "values" else None
    analysis = tensor_verdict.analysis if tensor_verdict else None
    if analysis is None or not finding.in_slice:
        return analysis
    # The later slices were never judged, so nothing is known of where the errors end.
    general = tuple(pattern for pattern in analysis.patterns if not pattern.is_case_specific)
    heat_map = replace(analysis.heat_map, title=f"a slice of {analysis.heat_map.title}")
    return replace(analysis, patterns=general, heat_map=heat_map)


def diagnose(failure: Failure) -> Diagnosis:
    """What the failing case shows by itself."""
    if (analysis := analysis_in(failure.verdict, failure.finding)) is None:
        return Diagnosis()
    caption = describe_case(failure.inputs, failure.verdict.upstream)
    case = failure.inputs.case
    heat_map = with_dim_names(analysis.heat_map, case.sizes, case.leading)
    return Diagnosis(analysis.patterns, analysis.shape, replace(heat_map, caption=caption))


def describe_argument(name: str) -> str:
    return "the upstream gradient" if name == UPSTREAM else name


def describe_options(inputs: Inputs) -> dict[str, str]:
    return {
        name: f"{value:.3g}" if isinstance(value, float) else f"{value!r:.40}"
        for name, value in inputs.arguments.items()
        if isinstance(value, bool | int | float | str | None) and name == without_step(name)
    }


def describe_values(case: Case) -> str:
    """What is special about a case's values or, failing that, about its sizes."""
    if case.values:
        return first_few(_value_patterns(case))
    single = [f"{name} = 1" for name, size in case.sizes.items() if size == 1]
    expanded = [f"{describe_argument(name)} expanded" for name, x in case.layouts.items() if x == EXPANDED]
    return first_few(single + expanded) or "ordinary values"


def describe_case(inputs: Inputs, upstream: Mapping[str, InputTensor]) -> str:
    """A case's shapes and options, and then whatever is unusual about it."""
    case = inputs.case
    shapes, groups = _shapes(inputs), inputs.groups(inputs.shown)
    options = [f"{name}={text}" for name, text in describe_options(inputs).items()]
    parts = [", ".join([first_few(shapes, 16), *options])]
    for members in groups.values():
        name = max(members, key=lambda member: inputs.given[member].values.numel())
        tensor = inputs.given[name]
        parts += _layout(name, case.layouts.get(name.split(".")[0], ""), tensor)
        if tensor.padding is not None and tensor.padding.any():
            parts.append(f"NaN in the padding of {name}")
        if not tensor.values.is_floating_point() and 0 < tensor.values.numel() <= 8:
            parts.append(f"{name} = {tensor.values.tolist()}")
    if upstream:
        parts += _layout("upstream gradient", case.layouts.get(UPSTREAM, ""), next(iter(upstream.values())))
    calls = "a call" if case.earlier_calls == 1 else f"{case.earlier_calls} calls"
    modes = {
        f"no gradient asked of {first_few(case.frozen)}": case.frozen,
        f"no upstream gradient for {', '.join(case.unused)}": case.unused,
        "under no_grad": case.no_grad,
        "the first call, which tunes": case.first_call,
        f"after {calls} with other values in the same tensors": case.earlier_calls,
        "with another call between forward and backward": case.interleaved,
        f"{case.steps} steps in a row": case.has_steps,
        f"the example {case.example!r}": case.example,
    }
    if inputs.earlier is not None:
        parts.append(f"after a call that tunes, with {describe_case(inputs.earlier, {})}")
    return "; ".join([*parts, *_value_patterns(case), *(text for text, holds in modes.items() if holds)])


def describe_unbuilt(description: Description, case: Case) -> str | None:
    """A case in words, without building its tensors, which may be the very thing that crashes."""
    try:
        shapes = argument_shapes(description, case)
    except NoSuchShape:
        return None
    lists = [name for name, argument in description.arguments.items() if argument.length]
    parts = [", ".join(f"{name} {'up to ' * (name in lists)}{shape}" for name, shape in shapes.items())]
    parts += [f"{name} {layout}" for name, layout in case.layouts.items()]
    parts += [f"{name} with {pattern!r} values" for name, pattern in case.values.items()]
    return "; ".join(parts)


def problem(
    title: str,
    failure: Failure,
    label: str = "case",
    hints: Sequence[str] | None = None,
    replay: tuple[str, str] | None = None,
    diagnosis: Diagnosis | None = None,
) -> Problem:
    """A failure as it is reported. `replay` is the case's replay string, and the command that runs it.

    `hints` are the changes under which it passes, or None if too few were tried to say that there is none.
    """
    finding, verdict, diagnosis = failure.finding, failure.verdict, diagnosis or diagnose(failure)
    details = [("known fault", failure.known.reason)] if failure.known else []
    details += [(label, describe_case(failure.inputs, verdict.upstream)), *finding.details]
    if patterns := "\n".join(pattern.text for pattern in diagnosis.patterns):
        own = analysis_in(verdict, finding)  # of the case that the message describes, which may be smaller
        if own and own.shape != diagnosis.shape and any(p.is_case_specific for p in diagnosis.patterns):
            patterns = f"at the shape {diagnosis.shape}, {patterns}"
        details.append(("pattern", patterns))
    if finding.kind == "values":
        others = [f for f in verdict.findings if f.kind == "values" and f.tensor != finding.tensor]
        if others:
            details.append(("also wrong", first_few([str(other.tensor) for other in others])))
        if verdict.launches:
            details += [("warning", warning) for warning in verdict.launches.warnings[:2]]
    if hints:
        details.append(("passes when", "\nor ".join(hints)))
    elif hints is not None and replay:
        details.append(_NO_HINT)
    if replay:
        details.append(("replay", replay[1]))
    message, case = paragraph(f"{title}: {finding.title}", details), replay[0] if replay else None
    return Problem(
        finding.kind, finding.tensor, message, case, diagnosis.heat_map, finding.out_of_memory, finding.cause
    )


def error_problem(title: str, error: BaseException, case: str | None = None) -> Problem:
    """Why a check could not be carried out: whose fault it is, and what to do."""
    cause, advice = error.__cause__, None
    notes: Sequence[str] = ()
    if isinstance(error, DescriptionError):
        headline = "the check's description is wrong, so the kernel was not judged"
        notes = getattr(error, "__notes__", ())
    elif isinstance(error, OracleError):
        headline = "the reference is at fault, so the kernel was not judged"
        if cause is not None:
            advice = "fix the reference or, if it cannot take this case, restrict `args` or `dims`"
    elif isinstance(error, UnsupportedError):
        headline = "the kernel cannot be run on a CPU, so there is no verdict"
        advice = "run this check on a GPU"
    elif isinstance(error, SystemExit):
        headline, cause = "the reference or one of the check's functions exits, so there is no verdict", error
    else:
        headline, cause = "kverify itself failed, so there is no verdict", error
        advice = "please report it, with this case"
    details = [
        ("case", case),
        ("error", f"{type(error).__name__}: {error}" if cause is error else str(error)),
        ("raised at", raised_at(cause) if cause else None),
        *(("written at", note) for note in notes),
        ("what to do", advice),
    ]
    message = paragraph(f"{title}: {headline}", [(label, text) for label, text in details if text])
    return Problem("error", None, message, out_of_memory=is_out_of_memory(error))


def _shapes(inputs: Inputs) -> list[str]:
    """Each tensor's shape. Lists with equal shapes are named together."""
    shown, alike, singles = inputs.shown, dict[tuple[str, ...], list[str]](), []
    for group, members in inputs.groups(shown).items():
        shapes = tuple(str(tuple(shown[name].values.shape)) for name in members)
        if group in inputs.lists:
            alike.setdefault(shapes, []).append(group)
        else:
            singles += [f"{name} {shape}" for name, shape in zip(members, shapes, strict=True)]
    return [f"{' and '.join(names)} [{first_few(shapes, 9)}]" for shapes, names in alike.items()] + singles


def _layout(name: str, layout: str, tensor: InputTensor) -> list[str]:
    strides, offset = tensor.geometry.strides, tensor.geometry.offset
    if strides != dense_strides(tensor.values.shape):
        return [f"{name} {layout}, strides {strides}" if layout else f"{name} strides {strides}"]
    return [f"{name} starts {plural(offset, 'element')} off an aligned address"] if offset else []


def _value_patterns(case: Case) -> list[str]:
    return [f"{describe_argument(name)} {_VALUE_PATTERNS.get(x, x)}" for name, x in case.values.items()]
