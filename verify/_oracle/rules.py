"""The noise that each kind of op adds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kverify._oracle import sums
from kverify._oracle.batching import Batcher, OpCall, is_inexact
from kverify._oracle.constants import ROUTE, STEP_GAIN
from kverify._oracle.exact_steps import exact_elements
from kverify._oracle.fourier import transform_error
from kverify._oracle.policy import PrecisionPolicy
from kverify._oracle.rounding import Noise, flush, round_plainly
from kverify._oracle.shadows import Shadows
from kverify._oracle.supported_ops import OpKind
from kverify._torch.dispatch import tensors_in
from kverify._torch.formats import APPROXIMATE, FP32_EPS, SINGLE, FloatFormat

Samples = Sequence[torch.Tensor | None]  # for each result of an op; None where it is exact

_FLUSHED_SHARE = 2.0**-48  # of the exact value: what float64 may leave of a sample that was flushed to 0
_POWER_LIKE = ("div", "reciprocal", "rsqrt", "sqrt")  # noise in the argument is only more noise in the result
_LIMITED_DOMAIN = ("acos", "acosh", "asin", "atanh", "log", "log10", "log1p", "log2", "pow", "rsqrt", "sqrt")
_ROUNDING = (OpKind.MULTIPLY, OpKind.FUNCTION, OpKind.SUM)
_POINTWISE = (OpKind.ADD, OpKind.MULTIPLY, OpKind.FUNCTION)
_WIDE_INTEGERS = (torch.int32, torch.int64, torch.uint32, torch.uint64)
_FAR_RANGE = 1e30  # the formats with fp32's exponent reach past this


class NoiseRules:
    """One rule for each `OpKind`, from the samples of an op's arguments to those of its results."""

    def __init__(self, policy: PrecisionPolicy, noise: Noise, shadows: Shadows) -> None:
        self.policy, self.noise, self.shadows = policy, noise, shadows
        self.backward = False
        self.batch = Batcher(shadows, noise.device)
        self.overflowed = False  # whether a matmul so far had a value too large for its dtype
        self._rules: dict[OpKind, Callable[[OpCall], Samples]] = {
            OpKind.SELECT: self._select,
            OpKind.MOVE: self._move,
            OpKind.STEP: self._step,
            OpKind.EQUAL: self._equal,
            OpKind.ADD: self._add,
            OpKind.MULTIPLY: self._multiply,
            OpKind.FUNCTION: self._function,
            OpKind.SUM: self._sum,
            OpKind.PRODUCT: self._product,
            OpKind.CHAIN: self._chain,
            OpKind.SOLVE: self._solve,
            OpKind.TRANSFORM: self._transform,
        }

    def apply(self, kind: OpKind, op: OpCall) -> Samples:
        if not all(result.numel() for result in op.results):
            return [None] * len(op.results)
        drawn = self._rules[kind](op)
        if self.policy.keeps_exact and drawn[0] is not None and kind in _POINTWISE:
            dtype = (op.narrow and self.policy.constants) or torch.float32
            if (is_exact := exact_elements(op, self.shadows, dtype)) is not None:
                return [torch.where(is_exact, op.results[0], drawn[0])]
        return drawn

    def deepens(self, kind: OpKind | None) -> bool:
        """Whether it is a step of the backward pass that joins routes, or rounds as coarsely as any."""
        is_coarse = self.policy.inner.bits <= self.policy.operand.bits
        return self.backward and (kind in (OpKind.ADD, OpKind.PRODUCT) or (is_coarse and kind in _ROUNDING))

    def _round(self, op: OpCall, samples: torch.Tensor, at_least: FloatFormat = SINGLE) -> torch.Tensor:
        """Round a result. What comes from constants and fp32 tensors alone always stays in fp32."""
        inner = self.policy.inner if op.narrow else SINGLE
        rounded = self.noise.round(samples, inner if inner.bits < at_least.bits else at_least)
        if op.narrow and self.policy.constants is not None:
            round_plainly(rounded, samples, self.policy.constants)
        return rounded

    def _rescaled(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its samples, rounded in fp32: a kernel may rescale any operand, as in `exp2(x * log2(e))`."""
        return self.noise.round(self.shadows.read(tensor), SINGLE)

    def _constant(self, op: OpCall) -> torch.Tensor | None:
        """A scalar second argument, which some samples round as a 16-bit kernel would."""
        scalar = op.args[1] if len(op.args) == 2 and not op.kwargs else None
        if self.policy.constants is None or not op.narrow or not isinstance(scalar, float):
            return None
        rounded = torch.tensor(scalar, dtype=torch.float64).to(self.policy.constants).item()
        if rounded == scalar or rounded == 0 or not math.isfinite(rounded):
            return None
        return self.noise.either(scalar, rounded)

    def _magnified(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its samples with `STEP_GAIN` times the noise, except whole numbers, as in `x.floor().long()`."""
        samples = self.shadows.read(tensor)
        if len(samples) == 1 or not samples.is_floating_point():
            return samples
        samples = samples.masked_fill(samples.abs() < _FLUSHED_SHARE * tensor.abs(), 0)
        magnified = tensor + STEP_GAIN * (samples - tensor).nan_to_num_(0, 0, 0)
        return torch.where(samples.frac() == 0, samples, magnified)  # whole ones come from a step already

    def _mirrored(self, tensor: torch.Tensor) -> torch.Tensor:
        """Its samples with the opposite errors, to replace one that has left a function's domain.

        Its NaN would spread to every sum that it enters, and leave those without any tolerance.
        """
        return 2 * tensor - self.shadows.read(tensor)

    def _select(self, op: OpCall) -> Samples:
        if not op.noisy:
            return [None]
        samples = self.batch.pointwise(op)
        if op.name == "relu" and is_inexact(samples):  # its gradient is a step, taken from its result
            samples = torch.where(self._magnified(op.args[0]) > 0, samples.clamp(min=1e-300), 0)
        return [samples]

    def _move(self, op: OpCall) -> Samples:
        if op.name == "_to_copy":
            return [self._cast(op)]
        return self.batch.each(op) if op.noisy else [None] * len(op.results)

    def _cast(self, op: OpCall) -> torch.Tensor | None:
        source, result = op.args[0], op.results[0]
        if op.asked in (torch.float16, torch.bfloat16):  # the reference allows this at every precision
            if self.backward and not op.noisy and torch.equal(source.to(op.asked).double(), source):
                return None  # an upstream gradient that has this dtype already
            return self.noise.round(self.shadows.read(source).double(), self.policy.format_of(op.asked))
        if result.dtype == torch.float64 and source.dtype in _WIDE_INTEGERS and not op.noisy:
            return self._from_integers(result)
        if not op.noisy:
            return None
        quantises = is_inexact(source) and not is_inexact(result)
        samples = self._magnified(source) if quantises else self.shadows.read(source)
        if quantises and result.dtype != torch.bool:
            limits = torch.finfo(result.dtype) if result.is_floating_point() else torch.iinfo(result.dtype)
            samples = samples.clamp(limits.min, limits.max)
        return samples.to(result.device, result.dtype, copy=True)

    def _from_integers(self, exact: torch.Tensor) -> torch.Tensor | None:
        """The samples of a cast from integers, which fp32 rounds past 2^24."""
        if not (rounded := exact.float() != exact).any():
            return None
        return torch.where(rounded, self.noise.round(exact[None], SINGLE), exact)

    def _step(self, op: OpCall) -> Samples:
        return [self.batch.pointwise(op, self._magnified) if op.noisy else None]

    def _equal(self, op: OpCall) -> Samples:
        """Two values are equal when their noise could make them so: near ties in a max."""
        if len(tensors_in(op.args)) < 2 or not all(map(is_inexact, op.args)):
            return self._select(op)
        a, b = torch.broadcast_tensors(*op.args)
        noisy_a, noisy_b = self.shadows.read(a), self.shadows.read(b)
        room = (STEP_GAIN - 1) * ((noisy_a - a).abs() + (noisy_b - b).abs())
        equal = (noisy_a == noisy_b) | ((noisy_a - noisy_b).abs() <= room.nan_to_num(0, 0, 0))
        return [equal if op.name == "eq" else ~equal]

    def _add(self, op: OpCall) -> Samples:
        other = op.args[1]
        if not isinstance(other, torch.Tensor):
            if other == 0:
                return self._select(op)
            constant = self._constant(op) if op.name != "rsub" else None
            return [self._round(op, self.batch.pointwise(op, self._rescaled, constant))]
        second = self._rescaled(other) if is_inexact(other) else self.shadows.read(other)
        if self.backward and is_inexact(other):
            second = self._by_another_route(other, second)
        return [self._round(op, self.batch.pointwise(op, self._rescaled, second.to(self.noise.device)))]

    def _by_another_route(self, exact: torch.Tensor, samples: torch.Tensor) -> torch.Tensor:
        """The samples of a term of the backward pass, each with another sample's error.

        A kernel often gets two terms by different routes, as flash attention does its delta. Errors that
        cancel in autograd's formula then do not. That holds only for the last few roundings. What came from
        further upstream is the same on both routes, and would else be multiplied in every layer of a deep
        model.
        """
        share = ROUTE / max(self.shadows.of(exact).depth, ROUTE)
        if share == 1:
            return samples.roll(1, 0)
        # A rotation within each pair of samples, which keeps the errors' size however often it is made.
        even, odd = (samples - exact).unflatten(0, (-1, 2)).unbind(1)
        own, other = math.sqrt(1 - share), math.sqrt(share)
        pairs = (even * own).add_(odd, alpha=other), (odd * own).sub_(even, alpha=other)
        return torch.stack(pairs, 1).flatten(0, 1).add_(exact)

    def _multiply(self, op: OpCall) -> Samples:
        if _is_power_of_two(op.args[1]) and not (op.narrow and self.policy.inner.underflow):
            return self._select(op)
        return [self._round(op, self.batch.pointwise(op, second=self._constant(op)))]

    def _function(self, op: OpCall) -> Samples:
        if op.kwargs.get("rounding_mode") is not None:
            return self._step(op)
        if op.name == "div" and not isinstance(op.args[1], torch.Tensor):
            return self._multiply(op)
        if op.name == "pow" and isinstance(op.args[1], int | float) and op.args[1] in (1, 2):
            return self._select(op) if op.args[1] == 1 else [self._round(op, self.batch.pointwise(op))]
        samples = self.batch.pointwise(op, None if op.name in _POWER_LIKE else self._rescaled)
        if op.name in _LIMITED_DOMAIN and op.noisy and (is_nan := samples.isnan()).any():
            samples = torch.where(is_nan, self.batch.pointwise(op, self._mirrored), samples)
        samples = flush(self._round(op, samples, APPROXIMATE))
        if op.name in ("sigmoid", "tanh") and op.results[0].dtype == torch.float64:
            _unsaturate(samples, op.args[0], op.results[0])
        return [samples]

    def _sum(self, op: OpCall) -> Samples:
        if not sums.accumulates(op.name, op.args, op.kwargs):
            return self._move(op)
        exact, samples = op.results[0], self.batch.each(op)[0]
        if not exact.is_complex():
            spread = sums.sum_spread(op.func, op.args, op.kwargs, exact)
            return [self._round(op, spread.added_to(samples, exact, self.noise))]
        parts = []
        for part in (torch.real, torch.imag):
            args = [part(x) if isinstance(x, torch.Tensor) and x.is_complex() else x for x in op.args]
            kwargs = {key: value for key, value in op.kwargs.items() if key != "dtype"}
            spread = sums.sum_spread(op.func, args, kwargs, part(exact))
            parts.append(spread.added_to(part(samples), part(exact), self.noise))
        return [self._round(op, torch.complex(*parts))]

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """The samples of a matmul's operand, in the format that tensor cores take."""
        samples, shadow = self.shadows.read(tensor), self.shadows.of(tensor)
        if shadow.samples is not None or self.backward or self.policy.rounds_inputs or not shadow.narrow:
            return self.noise.round(samples, self.policy.operand)
        return samples

    def _product(self, op: OpCall) -> Samples:
        self._note_overflow(op)
        if self.policy.matmuls_overflow and op.narrow:
            self.overflowed |= any(_largest(x) > self.policy.operand_max for x in op.results)
        spreads = sums.product_spreads(op.func, op.args, op.results)
        if self.policy.fp8_terms and op.name in ("mm", "bmm"):
            spreads = [sums.fp8_spread(op.args[0], op.args[1], op.results[0], self.policy.fp8_terms)]
        products = zip(op.results, self.batch.each(op, self._operand), spreads, strict=True)
        return [self._round(op, spread.added_to(x, exact, self.noise)) for exact, x, spread in products]

    def _note_overflow(self, op: OpCall) -> None:
        if self.policy.operand_max < _FAR_RANGE:
            computed = (x for x in tensors_in(op.args) if self.shadows.is_noisy(x) and x.numel())
            self.overflowed |= any(_largest(self.shadows.read(x)) > self.policy.operand_max for x in computed)

    def _chain(self, op: OpCall) -> Samples:
        source, exact = op.args[0], op.results[0]
        if op.name == "prod":
            length = source.numel() // exact.numel()
        else:
            length = source.shape[op.args[1]] if source.ndim else 1
        size = exact.abs() + 1 if op.name == "logcumsumexp" else exact.abs()
        error = size.nan_to_num(0, 0, 0) * (FP32_EPS / 2 * math.sqrt(length)) * self.noise.normal(exact.shape)
        return [self._round(op, self.batch.each(op)[0] + error, APPROXIMATE)]

    def _solve(self, op: OpCall) -> Samples:
        def operand(tensor: torch.Tensor) -> torch.Tensor:
            rows = math.sqrt(tensor.shape[-1]) if tensor.ndim else 1
            return self._operand(tensor) * (1 + FP32_EPS * rows * self.noise.normal(tensor.shape).double())

        self._note_overflow(op)
        return [self._round(op, x) if is_inexact(x) else x for x in self.batch.each(op, operand)]

    def _transform(self, op: OpCall) -> Samples:
        error = transform_error(op.args[0], op.results[0], op.args[1], self.policy.operand, self.noise)
        return [self._round(op, self.batch.each(op)[0] + error)]


def _unsaturate(samples: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    """Tell apart the results that even float64 has rounded to 1, in place.

    Their true gradients differ, as a kernel may find. As equal values, their errors could cancel in a sum.
    """
    if not all(abs(end) < 1 for end in torch.stack(y.aminmax()).tolist()):
        samples *= x.double().frac().nan_to_num_(0).mul_(y.abs() == 1).mul_(2.0**-40).add_(1)


def _is_power_of_two(value: Any) -> bool:
    return isinstance(value, int | float) and abs(math.frexp(value)[0]) == 0.5


def _largest(samples: torch.Tensor) -> float:
    """The largest finite magnitude. Mostly all are finite, and one read finds it."""
    if not samples.is_complex():
        low, high = torch.stack(samples.aminmax()).tolist()
        if math.isfinite(high - low):
            return float(max(-low, high))
    return float(samples.abs().nan_to_num_(0, 0, 0).max())
