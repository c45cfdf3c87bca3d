"""Matrix products, with the operand precision that tensor cores have."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch

from kverify._torch.wide_copies import Site
from kverify._triton.interpreter import fp8_sums, taint
from kverify._triton.interpreter.formats import WIDE, Array, foreign_dtype, format_of
from kverify._triton.interpreter.ir import Op
from kverify._triton.interpreter.state import Effect, Frame
from kverify._triton.interpreter.translation import Translation
from kverify._triton.interpreter.values import Tainted, Value, filled, plain, tainted

# Triton's InputPrecision. The other two, tf32x3 and bf16x6, are about as good as IEEE.
_TF32, _IEEE, _BF16X3 = 0, 2, 3
# Triton's ScaleDotElemType.
_FP8, _FP16 = {0: "f8E4M3FN", 1: "f8E5M2"}, 6
# A tensor core instruction sums this many fp16 products before it rounds to its accumulator.
_INSTRUCTION_DEPTH = 16
_ONE_THREAD_PRODUCTS = 1 << 18  # OpenBLAS's threshold
_FP16_FORMAT = format_of("f16")

Product = Callable[[Array, Array, Array], Array]


def _matmul(a: Array, b: Array) -> Array:
    """a @ b, a few rows at a time so that BLAS starts no threads, which are slow on a busy machine."""
    depth, columns = b.shape[-2:]
    rows = min(a.shape[-2], max(_ONE_THREAD_PRODUCTS // (depth * columns), 1))
    strips: Array = a.reshape(*a.shape[:-2], -1, rows, depth) @ b[..., None, :, :]
    return strips.reshape(*strips.shape[:-3], -1, columns)


def _ieee(a: Array, b: Array, accumulator: Array) -> Array:
    """The sum is made in float64: in fp32, BLAS gives a row other last bits at another place in its tile."""
    product = _matmul(a.astype(np.float64, copy=False), b.astype(np.float64, copy=False))
    return np.asarray(product.astype(accumulator.dtype, copy=False) + accumulator)


def _tf32(a: Array, b: Array, accumulator: Array) -> Array:
    """The product at tf32 precision: tensor cores ignore the low 13 bits of each operand."""
    a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
    return _ieee(a, b, accumulator)


def _bf16x3(a: Array, b: Array, accumulator: Array) -> Array:
    to_bf16 = format_of("bf16").round
    a_high, b_high = to_bf16(a), to_bf16(b)
    small = _matmul(to_bf16(a - a_high), b_high) + _matmul(a_high, to_bf16(b - b_high))
    return _ieee(a_high, b_high, np.where(np.isnan(small), 0, small) + accumulator)


def _into_fp16(
    a: Array, b: Array, accumulator: Array, rounded: Callable[[Array], Array] = _FP16_FORMAT.round
) -> Array:
    for start in range(0, a.shape[-1], _INSTRUCTION_DEPTH):
        part = slice(start, start + _INSTRUCTION_DEPTH)
        accumulator = rounded(_ieee(a[..., part], b[..., part, :], accumulator))
    return accumulator


def _integers(a: Array, b: Array, accumulator: Array) -> Array:
    exact = _matmul(a.astype(np.float64), b.astype(np.float64))
    return np.asarray(exact.astype(np.int64).astype(accumulator.dtype) + accumulator)


def _product(op: Op) -> Product:
    result = op.result_types[0].element
    if result == "f16":
        return _into_fp16
    if not format_of(result).is_float:
        return _integers
    if op.operand_types[0].element != "f32":
        return _ieee
    return {_TF32: _tf32, _BF16X3: _bf16x3}.get(op.integer("inputPrecision", _IEEE), _ieee)


def _narrow_sum(frame: Frame, op: Op, terms: int) -> Product | None:
    """The product of a dot that sums so many fp8 `terms` imprecisely, or in fp16 in an unrounded run."""
    if (copies := frame.run.rules.copies) is not None:
        rounding, line = copies.rounding, op.stack[0] if op.stack else None
        if op.result_types[0].element == WIDE["f16"] and rounding.of_operands:
            site = Site("fp16 sum", torch.float16, line)
            return partial(_into_fp16, rounded=lambda x: rounding.value(torch.from_numpy(x), site).numpy())
        if terms:
            depth = op.operand_types[0].shape[-1]
            terms = min(terms, rounding.imprecise_terms(Site("fp8 sum", torch.float32, line), depth))
    return partial(fp8_sums.product, op, terms) if terms else None


def _dot(op: Op, _: Translation) -> Effect:
    usual, terms = _product(op), fp8_sums.imprecise_terms(op)
    a_shape, b_shape = (type_.shape for type_ in op.operand_types[:2])

    def dot(frame: Frame, a: Value, b: Value, accumulator: Value) -> list[Value]:
        frame.run.trace.tf32 |= usual is _tf32
        imprecise = terms if fp8_sums.has_enough(frame.run.threads.warp_count) else 0
        frame.run.trace.narrow_sums |= imprecise > 0 or usual is _into_fp16
        product = _narrow_sum(frame, op, imprecise) or usual
        result = product(filled(plain(a), a_shape), filled(plain(b), b_shape), plain(accumulator))
        marks = [
            operand.marks.max(axis, keepdims=True)
            for operand, axis in ((a, -1), (b, -2), (accumulator, ()))
            if type(operand) is Tainted
        ]
        return [tainted(result, reduce(np.maximum, marks)) if marks else result]

    return dot


def _unpacked(packed: Array, element: str, kind: int, along_k: bool) -> Array:
    """The values of an operand in a microscaling format, whose last axis is the one summed over."""
    if format_of(element).is_float:
        return packed
    if kind in _FP8:
        return format_of(_FP8[kind]).decode(packed)
    axis, shape = -1 if along_k else -2, list(packed.shape)
    shape[axis] *= 2
    nibbles = np.stack([packed & 15, packed >> 4 & 15], axis=axis).reshape(shape)
    return np.asarray(nibbles.view(foreign_dtype("float4_e2m1fn")), np.float32)


def _scaled(values: Array, scales: Array) -> Array:
    """Integer scales are e8m0 codes, as in MX. NVFP4's are fp8 values."""
    if scales.dtype == np.int8:
        scales = scales.view(foreign_dtype("float8_e8m0fnu")).astype(np.float32)
    return np.asarray(values * scales.repeat(values.shape[-1] // scales.shape[-1], axis=-1))


def _dot_scaled(op: Op, _: Translation) -> Effect:
    """`tl.dot_scaled` as Hopper emulates it: both operands are scaled, rounded to 16 bits, and multiplied."""
    kinds = [op.integer("a_elem_type"), op.integer("b_elem_type")]
    along_k = [op.attributes.get(name) != "false" for name in ("lhs_k_pack", "rhs_k_pack")]
    is_scaled = op.integers("operandSegmentSizes")[3:]
    narrow = format_of("f16" if _FP16 in kinds else "bf16")

    def dot(frame: Frame, *operands: Value) -> list[Value]:
        a, b, accumulator, *scales = (
            filled(taint.defined(frame, op, operand, "a scaled dot"), type_.shape)
            for operand, type_ in zip(operands, op.operand_types, strict=True)
        )
        sides = []
        for side, packed in enumerate((a, b.swapaxes(-1, -2))):
            values = _unpacked(packed, op.operand_types[side].element, kinds[side], along_k[side])
            sides.append(narrow.round(_scaled(values, scales.pop(0)) if is_scaled[side] else values))
        return [_ieee(sides[0], sides[1].swapaxes(-1, -2), accumulator)]

    return dot


EFFECTS = {"tt.dot": _dot, "tt.dot_scaled": _dot_scaled}
