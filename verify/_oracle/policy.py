"""The rounding that a correct kernel may do, at each precision."""

from dataclasses import dataclass, replace

import torch

from kverify._oracle.constants import OPERAND_SCALE
from kverify._torch.formats import SINGLE, TF32_BITS, FloatFormat


@dataclass(frozen=True)
class PrecisionPolicy:
    """The formats that noise samples are rounded to."""

    inner: FloatFormat  # elementwise intermediates
    operand: FloatFormat  # matmul operands
    operand_max: float  # a matmul operand past this overflows in a correct kernel too
    constants: torch.dtype | None  # what a scalar constant may be rounded to
    rounds_inputs: bool  # whether an input may be rescaled, and so rounded again, on its way into a matmul
    as_written: bool = False  # whether a value after `.float()`, or inside one of torch's ops, stays in fp32
    fp8_terms: int = 0  # of a matmul, that may be summed as Hopper sums fp8 products
    keeps_exact: bool = False  # whether arithmetic that needs no rounding gets no noise
    matmuls_overflow: bool = False  # whether a matmul's 16-bit result may, as the kernel's in torch did
    stores_state: bool = True  # whether state is rounded to its dtype between two steps
    casts_round: bool = True  # whether the reference's casts to 16 bits do, and those of its stored results

    @property
    def guesses_operands(self) -> bool:
        """Whether a matmul's operands round below fp32 in the samples, and not only in measured runs."""
        return self.operand.bits < SINGLE.bits

    def format_of(self, dtype: torch.dtype) -> FloatFormat:
        """What a cast to `dtype` rounds to."""
        return FloatFormat.of(dtype) if self.casts_round else SINGLE


def make_policy(
    precision: str, dtype: torch.dtype, tf32: bool = False, inner_dtype: torch.dtype | None = None
) -> PrecisionPolicy:
    """The policy for "fused" or "eager" and inputs of `dtype`. `inner_dtype` is a declared narrower one."""
    if inner_dtype is not None and torch.finfo(inner_dtype).eps > torch.finfo(dtype).eps:
        dtype, precision = inner_dtype, "eager"
    native = FloatFormat.of(dtype)
    operand = replace(native, leeway=OPERAND_SCALE)
    if tf32 and operand.bits >= TF32_BITS:
        operand = replace(operand, bits=TF32_BITS, truncates=True)
    eager = precision == "eager"
    return PrecisionPolicy(
        inner=native if eager else SINGLE,
        operand=operand,
        operand_max=torch.finfo(dtype).max / OPERAND_SCALE,
        constants=dtype if eager and native != SINGLE else None,
        rounds_inputs=eager or native == SINGLE,
    )


def as_written(policy: PrecisionPolicy, tf32: bool) -> PrecisionPolicy:
    """The policy for a kernel whose own tensor-core roundings are measured, so that none is guessed."""
    operand = make_policy("fused", torch.float32, tf32).operand
    return replace(policy, operand=operand, rounds_inputs=True, as_written=policy.constants is not None)


FINEST = make_policy("fused", torch.float32)
