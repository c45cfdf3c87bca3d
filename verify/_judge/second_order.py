"""Says why a second derivative is wrong, from the gaps that the backward pass leaves in its graph."""

from collections.abc import Collection
from dataclasses import replace

from kverify._core.findings import Finding
from kverify._core.names import GRAPHED, SECOND, UPSTREAM, argument_of, covers
from kverify._execute.graph_gaps import GraphGaps
from kverify._report.formatting import first_few

_DIFFERENTIABLE = (
    "compute the gradients with torch ops, or in a second autograd.Function whose own backward gives the "
    "second derivatives"
)
_RECOMPUTE = (
    "compute such a value again from the inputs in the backward pass, return it from forward as a "
    "differentiable output, or add its derivative in the double backward"
)


def as_first_derivative(finding: Finding) -> Finding:
    """A finding about a gradient that was taken with `create_graph=True`, under its usual name."""
    name = f"grad.{argument_of(str(finding.tensor))}"
    details = tuple((label, text.replace(f"{GRAPHED}.", "grad.")) for label, text in finding.details)
    title = f"with create_graph=True, {finding.title.replace(f'{GRAPHED}.', 'grad.')}"
    # The lines that round are looked for in the plain backward pass.
    cause = finding.cause if finding.cause == "formula" else None
    return replace(finding, tensor=name, title=title, details=details, cause=cause)


def explained(finding: Finding, gaps: GraphGaps, wrong: Collection[str | None]) -> Finding:
    """A finding about a second derivative, with what that is and its likely cause. `wrong` all failed."""
    source = argument_of(str(finding.tensor))
    source = f"the upstream gradient {source}" if covers(UPSTREAM, source) else source
    finding = finding.with_detail(
        str(finding.tensor), f"the derivative of the gradients, along a random direction, by {source}"
    )
    if finding.cause == "rounding":
        return finding
    if gaps.cuts:
        details = tuple(each for each in finding.details if each[0] != "cause")
        cause, advice = ("cause", "\n".join(dict.fromkeys(gaps.cuts))), ("what to do", _DIFFERENTIABLE)
        title = f"the backward pass is not differentiable, so {finding.title}"
        return replace(finding, title=title, details=(*details, cause, advice))
    suspects = [f"{name}.backward is wrong" for name in dict.fromkeys(gaps.functions)]
    # A backward pass is linear in its upstream gradient, so no constant changes the derivative by that.
    if gaps.constants and not any(covers(f"{SECOND}.{UPSTREAM}", str(name)) for name in wrong):
        saved = first_few(list(dict.fromkeys(gaps.constants)))
        suspects.append(f"a value that forward computed and saved is taken for a constant: {saved}")
        return finding.with_detail("likely cause", "\nor ".join(suspects)).with_detail(
            "what to do", _RECOMPUTE
        )
    suspects.append("a part of the backward pass is detached, or runs under no_grad")
    return finding.with_detail("likely cause", "\nor ".join(suspects))
