"""The torch modes that run a reference in float64 on one device, whatever dtypes and devices it asks for."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from kverify._core.patching import patched
from kverify._oracle.decompositions import hidden_terms, scaled_mm
from kverify._oracle.draws import draw, supplying_draws
from kverify._oracle.grid_sampling import sample_where_finite
from kverify._oracle.real_dtypes import NeedsRealDtypes, is_dtype_getter
from kverify._oracle.supported_ops import KINDS, OpKind
from kverify._torch.budget import Meter, MeterMode
from kverify._torch.dispatch import SEQUENCES, Traits, tensors_in, traits_of
from kverify._torch.dtypes import is_fp8
from kverify._torch.global_state import uncompiled
from kverify.errors import OracleError

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_CASTS: dict[Any, torch.dtype] = {torch.Tensor.half: torch.float16, torch.Tensor.bfloat16: torch.bfloat16}
_WITH_INDICES: dict[Any, tuple[Any, Any]] = {
    torch.max: (torch.amax, torch.return_types.max),
    torch.Tensor.max: (torch.amax, torch.return_types.max),
    torch.min: (torch.amin, torch.return_types.min),
    torch.Tensor.min: (torch.amin, torch.return_types.min),
}
_GRID_SAMPLERS = (F.grid_sample, torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
_STEPS_PER_TERM = 12  # of a decomposition, forward and backward
_SOFTPLUS_IS_LINEAR = 40  # from where it is so in float64. torch's 20 is for fp32
_CASTS_FP8 = ("_to_copy", "copy_")
_MOVES_FP8 = frozenset(
    """
    _index_put_impl _unsafe_view clone constant_pad_nd fill flip gather index index_copy index_put
    index_select repeat roll scatter where zero
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)

aten = torch.ops.aten


class Float64Mode(MeterMode):
    """Runs every op in float64."""

    def __init__(self, device: torch.device, meter: Meter | None = None) -> None:
        super().__init__(meter or Meter())
        self.device, self._on_cpu = device, device.type == "cpu"
        self.ops: set[str] = set()
        self.has_read_dtype = False  # whether the reference has looked at a tensor's
        self.made_nan = False  # whether a step had no defined result
        self._widens = True

    @contextmanager
    def unwidened(self) -> Iterator[None]:
        """In the block, tensors keep their dtypes, and a cast gives the one that it names."""
        self._widens = False
        try:
            yield
        finally:
            self._widens = True

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, traits = dict(kwargs or {}), traits_of(func)
        if traits.is_random:
            drawn, is_defined = draw(self, func, args, kwargs, self.device)
            self.made_nan |= not is_defined
            return drawn
        if not self._widens:
            return self.apply(func, list(args), kwargs, None)
        asked = kwargs.get("dtype")
        if asked in _WIDER:
            kwargs["dtype"] = _WIDER[asked]
        if func is aten.view.dtype and (args[0].dtype == torch.float64 or args[1] in _WIDER):
            raise NeedsRealDtypes("the reference's backward reads a float's bits.")
        written = int(traits.is_mutable and "out" not in kwargs)
        args = [*args[:written], *map(self._widen, args[written:])]
        return self.apply(func, _with_fp8_cast(traits, args), kwargs, asked)

    def apply(
        self, func: OpOverload, args: list[Any], kwargs: dict[str, Any], asked: torch.dtype | None
    ) -> Any:
        """Run one op, whose arguments are widened. `asked` is the dtype that the reference wanted of it."""
        self.ops.add(traits_of(func).name)
        if terms := hidden_terms(func, args):  # each noise sample computes those
            self.meter.work += _STEPS_PER_TERM * terms
            self.meter.largest = max(self.meter.largest, 8 * terms)
        return self.meter.run(func, args, kwargs)

    def rewriting(self) -> AbstractContextManager[object]:
        """A context for the changes that this mode makes to calls before they are dispatched."""
        return nullcontext()

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            is_here = (self._on_cpu and value.is_cpu) or value.device.type == self.device.type
            stray = not is_here and value.ndim > 0
            if value.dtype in _WIDER or stray:
                return value.to(self.device if stray else value.device, _WIDER.get(value.dtype, value.dtype))
        elif isinstance(value, SEQUENCES):
            return type(value)(map(self._widen, value))
        return value


class NonFiniteMode(Float64Mode):
    """Also notes the steps that have no defined result: NaN from an infinity, or either cast to an integer.

    The first costs a look at every op, so it is done only `for_nan`. With a `cast_result`, such a cast gives
    that number, which shows whether the results depend on it.
    """

    def __init__(
        self,
        device: torch.device,
        meter: Meter | None = None,
        for_nan: bool = False,
        cast_result: int | None = None,
    ) -> None:
        super().__init__(device, meter)
        self.for_nan, self.cast_result = for_nan, cast_result
        self.cast_non_finite = False
        self.scaled_infinity = False  # whether it multiplied one by a factor of each element's own

    def apply(
        self, func: OpOverload, args: list[Any], kwargs: dict[str, Any], asked: torch.dtype | None
    ) -> Any:
        if (index := _cast_to_integer(func, args, asked)) is not None and not args[index].isfinite().all():
            self.cast_non_finite = True
            if self.cast_result is not None:
                args[index] = args[index].nan_to_num(self.cast_result, self.cast_result, self.cast_result)
        may_make_nan = self.for_nan and not self.made_nan and _meets_infinity(func, args)
        out = super().apply(func, args, kwargs, asked)
        if may_make_nan and func is aten.mul.Tensor and len(factors := _floats(args)) == 2:
            self.scaled_infinity |= any(x.numel() == out.numel() and x.isfinite().all() for x in factors)
        if may_make_nan and func is aten._safe_softmax.default:  # it turns its own NaN into zeros
            self.made_nan = bool(args[0].isneginf().all(args[1]).any() or out.isnan().any())
        elif may_make_nan:
            self.made_nan = any(x.isnan().any() for x in _floats(out))
        return out


@contextmanager
def in_float64(mode: Float64Mode) -> Iterator[None]:
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.autograd.set_multithreading_enabled(False),
            uncompiled(),  # or else dynamo meets the mode, and skips the function for good
            _without_checkpoints(),
            _RewriteMode(mode),
            mode.rewriting(),
            mode,
            supplying_draws(),
        ):
            yield
    finally:
        torch.set_default_dtype(default)


def _without_checkpoints() -> AbstractContextManager[None]:
    """In the block, `torch.utils.checkpoint` just calls its function.

    Autograd would compute it again outside the function modes, and so with other ops than the first time.
    """

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def call(function: Any, preserves_rng: bool, *args: Any) -> Any:
        return function(*args)

    return patched(
        [
            (checkpoint, "_checkpoint_without_reentrant_generator", no_hooks),
            (checkpoint.CheckpointFunction, "apply", staticmethod(call)),
        ]
    )


class _RewriteMode(TorchFunctionMode):
    """Rewrites the calls that must change before torch's dispatcher sees them."""

    def __init__(self, mode: Float64Mode) -> None:
        super().__init__()
        self.mode, self.device = mode, mode.device

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if is_dtype_getter(func):
            self.mode.has_read_dtype = True
        if kwargs.get("device") is not None:
            kwargs["device"] = self.device
        if func is torch.Tensor.cuda or func is torch.Tensor.cpu:
            return args[0]
        if func is torch._scaled_mm:
            return scaled_mm(*args, **kwargs)
        if func in _GRID_SAMPLERS:
            return sample_where_finite(*args, using=func, **kwargs)
        if func is torch.Tensor.to:
            args = [self.device if isinstance(arg, str | torch.device) else arg for arg in args]
        elif func is torch.tensor and kwargs.get("dtype") in _WIDER:
            kwargs["dtype"] = _WIDER[kwargs["dtype"]]
        elif func is torch.einsum and isinstance(args[0], str):
            operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
            args = [args[0], *_with_real_contractions(args[0], operands)]
        elif func in (F.rms_norm, torch.rms_norm) and len(args) < 4 and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(torch.float32).eps  # the default follows the dtype of the sum
        elif func is F.softplus and len(args) < 3 and kwargs.get("threshold", 20) == 20:
            kwargs["threshold"] = _SOFTPLUS_IS_LINEAR
        elif func in (torch.Tensor.numpy, torch.Tensor.__array__) and args[0].is_floating_point():
            raise OracleError(
                "the reference hands a float tensor to numpy, where its rounding cannot be modelled. "
                "Write it with torch ops."
            )
        out = func(*args, **kwargs)
        if (narrow := _narrowed_to(func, args, kwargs)) and out.requires_grad:
            out.register_hook(lambda gradient: gradient.to(narrow))  # a gradient has its tensor's dtype
        if isinstance(out, tuple) and func in _WITH_INDICES and out[0].requires_grad:
            # Spread the gradient over ties, so that it marks every element that may validly get it.
            spread, result = _WITH_INDICES[func]
            return result((spread(*args, **kwargs), out[1]))
        return out


def _with_fp8_cast(traits: Traits, args: list[Any]) -> list[Any]:
    """The arguments in dtypes that the op takes: fp8 stays so only where it is moved, as in real torch."""
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    if not (codes := [x for x in tensors if is_fp8(x.dtype)]) or traits.is_view or traits.name in _CASTS_FP8:
        return args
    is_moved = traits.name.rstrip("_") in _MOVES_FP8 or KINDS.get(traits.name) is OpKind.CONSTANT
    if is_moved and traits.is_mutable and codes[0] is args[0]:
        return [x.to(args[0].dtype) if any(x is wide for wide in _floats(tensors)) else x for x in args]
    if is_moved and not _floats(tensors):
        return args
    return [x.double() if any(x is code for code in codes) else x for x in args]


def _narrowed_to(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """The dtype of a cast to 16 bits."""
    if func in (torch.Tensor.to, torch.Tensor.type):
        given = (*args[1:], *kwargs.values())
        return next((dtype for dtype in _CASTS.values() if any(arg is dtype for arg in given)), None)
    return _CASTS.get(func)


def _with_real_contractions(equation: str, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The operands, with each contracted axis of size 1 padded by a zero, so that einsum stays a matmul.

    einsum would make it a plain product, but a kernel's matmul still rounds its operands.
    """
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms, padded = inputs.split(","), list(operands)
    if len(terms) != len(padded):
        return padded
    for letter in sorted(set(inputs) - set(output) - set(".,")):
        axes = [(i, _axis(term, letter)) for i, term in enumerate(terms) if letter in term]
        if len(axes) == inputs.count(letter) > 1 and all(padded[i].shape[axis] == 1 for i, axis in axes):
            for i, axis in axes:
                padded[i] = torch.cat([padded[i], torch.zeros_like(padded[i])], axis)
    return padded


def _axis(term: str, letter: str) -> int:
    position = term.index(letter)
    return position - len(term) if "..." in term[:position] else position


def _floats(values: Any) -> list[torch.Tensor]:
    return [x for x in tensors_in(values) if x.dtype == torch.float64 and x.layout == torch.strided]


def _meets_infinity(func: OpOverload, args: list[Any]) -> bool:
    """Whether an op computes with an infinity, and with no NaN that it would only pass on."""
    traits = traits_of(func)
    if traits.is_view or KINDS.get(traits.name) is OpKind.CONSTANT:
        return False
    non_finite = [x for x in _floats(args) if not x.isfinite().all()]
    return bool(non_finite) and not any(x.isnan().any() for x in non_finite)


def _cast_to_integer(func: OpOverload, args: list[Any], asked: torch.dtype | None) -> int | None:
    """Which argument is a float that the op casts to an integer or to fp8, if one is."""
    if func is aten._to_copy.default:
        index, target = 0, asked
    elif func is aten.copy_.default:
        index, target = 1, args[0].dtype
    else:
        return None
    if target is None or target.is_complex or target == torch.bool:
        return None
    return index if (is_fp8(target) or not target.is_floating_point) and _floats(args[index]) else None
