"""Puts into words whatever restricts a sweep or loosens its tolerance, for the report."""

from collections.abc import Iterator

from kverify._describe.arguments import Argument, OneOf
from kverify._describe.calls import required_names
from kverify._describe.settings import ALL_TENSORS, Settings, names_in
from kverify._describe.specs import Buffer, Chosen, CuSeqlens, Index, Lengths, Tensor, Without
from kverify._report.formatting import FORWARD_ONLY
from kverify._torch.dtypes import SWEPT_DTYPES, dtype_name


def of_argument(name: str, argument: Argument) -> Iterator[str]:
    if isinstance(argument.spec, Tensor | Buffer) and argument.dense:
        yield f"{name}: dense in {argument.spec.dense}"
    if argument.length is not None and not argument.may_be_empty:
        yield f"{name}: no empty tensors"
    match spec := argument.spec:
        case Tensor():
            limits: dict[str, float | None] = {"sign": spec.sign, "low": spec.low, "high": spec.high}
            if callable(spec.scale):
                yield f"{name}: scaled by a function"
            elif spec.scale != 1:
                limits["scale"] = spec.scale
            if given := [f"{key}={value:g}" for key, value in limits.items() if value is not None]:
                yield f"{name}: {', '.join(given)}"
            if spec.build is not None:
                yield f"{name}: built by a function"
            if not spec.grad:
                yield f"{name}: no gradient"
        case Lengths() if spec.at_least:
            yield f"{name}: at least {spec.at_least}"
        case Index():
            yield from (f"{name}: {trait}" for trait in ("distinct", "sorted") if getattr(spec, trait))
        case CuSeqlens(empty=False):
            yield f"{name}: no empty segments"
        case Chosen():
            yield f"{name}: the reference takes the kernel's own"
        case OneOf((value,)):
            yield f"{name} is always {getattr(value, '__name__', None) or repr(value):.40}"


def of_settings(settings: Settings) -> Iterator[str]:
    """The declarations of every setting but `dims`, for which each `Domain` gives its own."""
    if settings.condition is not None:
        yield f"only sizes that meet a condition on {', '.join(required_names(settings.condition))}"
    if set(settings.dtypes) != set(SWEPT_DTYPES):
        yield "dtypes: only " + ", ".join(map(dtype_name, settings.dtypes))
    for label, restricted in (("layouts", settings.layouts), ("values", settings.values)):
        for name, allowed in restricted.items():
            yield f"{_scoped(label, name)}: {_listing(allowed)}"
    if not settings.grad:
        yield FORWARD_ONLY
    elif isinstance(settings.grad, Without):
        yield f"gradients: not of {', '.join(settings.grad.names)}"
    elif settings.grad is not True:
        yield f"gradients: only of {', '.join(settings.grad)}"
    if settings.kernel_backward is not None:
        yield "gradients: from kernel_backward, and not through autograd"
    for name, output in settings.outputs.items():
        if output.where is not None:
            yield f"{name}: partly unspecified"
        if output.judge is not None:
            yield f"{name}: has a judge of its own"
        if not output.grad:
            yield f"{name}: no gradient flows through it"
    if settings.inplace:
        yield "may overwrite: " + ", ".join(settings.inplace)
    if not settings.compile_for:
        yield "not compiled for any GPU target"
    for name, precision in settings.precision.items():
        yield f"{_scoped('precision', name)}: {precision}"
    if settings.tf32:
        yield "tf32 matmuls allowed"
    if settings.fast_accum:
        yield "matmuls may keep their whole sum on the tensor cores, in 14 bits or in fp16"
    if settings.inner_dtype is not None:
        yield f"intermediates may round to {dtype_name(settings.inner_dtype)}"
    if settings.approximation:
        yield f"the formula may be off by {settings.approximation:g}"
    if settings.has_manual_tolerance:
        yield f"tolerance set by hand: atol={settings.atol or 0:g}, rtol={settings.rtol or 0:g}"


def _listing(restriction: tuple[str, ...] | Without) -> str:
    return ("all but " if isinstance(restriction, Without) else "only ") + ", ".join(names_in(restriction))


def _scoped(setting: str, tensor: str) -> str:
    return setting if tensor == ALL_TENSORS else f"{setting} of {tensor}"
