"""The findings for what goes wrong in a call, other than its values."""

from kverify._core.findings import Finding, FindingKind
from kverify._core.locations import raised_at
from kverify._core.names import SAVED
from kverify._torch.devices import is_out_of_memory
from kverify._triton import GridTooLarge
from kverify.errors import CompileError, KernelFault, MemoryFault


def crashed(error: BaseException, phase: str) -> Finding:
    kind: FindingKind = "crash"
    title = f"the kernel's {phase} pass raised {type(error).__name__}"
    if type(error) in (KernelFault, GridTooLarge):
        title = f"the kernel's {phase} pass failed"
    elif isinstance(error, MemoryFault):
        kind, title = "memory", f"a memory fault in the {phase} pass"
    elif isinstance(error, CompileError):
        kind, title = "compile", f"a kernel of the {phase} pass does not compile"
    pointer = error.stray_read if isinstance(error, MemoryFault) else None
    return Finding(
        kind, None, title, _raised(error), out_of_memory=is_out_of_memory(error), stray_read=pointer
    )


def stray_read(pointer: str, message: str) -> Finding:
    """A read out of bounds past which the call went on, since a known fault names its pointer."""
    return Finding(
        "memory", None, f"{pointer} is read out of bounds", (("error", message),), stray_read=pointer
    )


def not_repeatable(error: BaseException) -> Finding:
    advice = ("if by design", f"declare it with inplace=[{SAVED!r}]")
    title, details = "a second backward pass fails", (*_raised(error), advice)
    return Finding("overwritten", SAVED, title, details, out_of_memory=is_out_of_memory(error))


def no_autograd(output: str, whole: bool) -> Finding:
    setting = "pass grad=False" if whole else f"pass outputs={{{output!r}: kv.Output(grad=False)}}"
    details = (
        ("cause", f"the reference's {output} is differentiable, but the kernel's has no grad_fn"),
        ("what to do", f"give it a backward with torch.autograd.Function, or {setting} if it needs none"),
    )
    return Finding("gradient", output, f"the kernel has no autograd for {output}", details)


def overwritten(name: str, whole: str, count: int, total: int, phase: str) -> Finding:
    """`whole` is the list that the tensor is in, or else its own name."""
    what = f"the upstream gradient {name}" if name.startswith("grad.") else name
    details = (
        ("write", f"the {phase} pass changed {count} of its {total} elements, which others may still read"),
        ("if by design", f"declare it with inplace=[{whole!r}]"),
    )
    return Finding("overwritten", whole, f"{what} is overwritten", details)


def reused(name: str) -> Finding:
    cause = "the kernel keeps the memory that it returns, so a result holds only until the next call"
    finding = Finding("overwritten", name, f"a later call overwrites {name}", (("cause", cause),))
    if name.startswith("out"):
        return finding.with_detail("if by design", f"declare it with inplace=[{name!r}]")
    return finding


def unfinished(phase: str) -> Finding:
    details = (
        ("cause", "work on another CUDA stream still changed its results after it had returned"),
        ("what to do", "end with torch.cuda.current_stream().wait_stream(other)"),
    )
    return Finding("memory", None, f"the {phase} pass returns before its work is done", details)


def _raised(error: BaseException) -> tuple[tuple[str, str], ...]:
    text = str(error) if isinstance(error, KernelFault) else f"{type(error).__name__}: {error}"
    place = raised_at(error)
    label = "launched at" if isinstance(error, KernelFault) else "raised at"
    return (("error", text.strip()[:2000]), *([(label, place)] if place else []))
