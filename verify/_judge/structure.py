"""Checks the type, shape and dtype of what the kernel returned, before any value is read."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kverify._core.findings import Finding
from kverify._core.names import covers, without_step
from kverify._oracle.expected import Expected
from kverify._torch.dtypes import dtype_name


def tensor_findings(name: str, got: Any, exact: torch.Tensor) -> list[Finding]:
    if type(got) is not torch.Tensor:
        prefix = "tensor subclass " if isinstance(got, torch.Tensor) else ""
        return [_wrong(name, "is no plain tensor", f"the kernel returned a {prefix}{type(got).__name__}")]
    if got.shape != exact.shape:
        found = f"the kernel returned {tuple(got.shape)}, and the reference {tuple(exact.shape)}"
        advice = "fix the shape that the kernel's wrapper allocates or returns"
        return [_wrong(name, "has the wrong shape", found, advice)]
    return []


def output_findings(outputs: Mapping[str, Any], expected: Expected) -> Iterator[Finding]:
    if outputs.keys() != expected.outputs.keys():
        returned = [name for name in outputs if covers("out", without_step(name))]
        kernel, reference = (", ".join(names) or "None" for names in (returned, expected.returned))
        found = f"the kernel returned {kernel}, and the reference {reference}"
        advice = "wrap one of them, so that both return the same"
        yield _wrong("out", "has the wrong structure", found, advice)
        return
    for name, exact in expected.outputs.items():
        got = outputs[name]
        if findings := tensor_findings(name, got, exact):
            yield from findings
        elif name in expected.returned and got.dtype not in (allowed := _dtypes(name, got.dtype, expected)):
            wanted = " or ".join(map(dtype_name, allowed))
            found = f"the kernel returned {dtype_name(got.dtype)}, not {wanted}"
            advice = f"cast it in the kernel or, if that is meant, declare outputs={{{name!r}: {got.dtype}}}"
            yield _wrong(name, "has the wrong dtype", found, advice)


def _wrong(name: str, title: str, found: str, advice: str | None = None) -> Finding:
    finding = Finding("structure", name, f"{name} {title}", (("found", found),))
    return finding.with_detail("what to do", advice) if advice else finding


def _dtypes(name: str, got: torch.dtype, expected: Expected) -> list[torch.dtype]:
    """The allowed dtypes: the declared one, or else the reference's and the one of all float inputs."""
    exact, swept = expected.outputs[name], expected.inputs.case.dtype
    if (declared := expected.pair.settings.output(name).dtype) is not None:
        return [declared]
    for buffer in expected.inputs.buffers.values():
        if buffer.result == name:
            return [buffer.tensor.values.dtype]
    if exact.dtype != torch.float64:
        return [exact.dtype]
    floats = {p.values.dtype for p in expected.inputs.tensors.values() if p.values.is_floating_point()}
    if floats <= {swept} and got == swept:
        return [swept]
    native = expected.native_outputs().get(without_step(name), exact).dtype
    if native == torch.float64:  # the reference works in float64 by itself, or takes no other dtype
        return sorted(floats | {swept}, key=str)
    return [swept, native] if floats <= {swept} and native != swept else [native]
