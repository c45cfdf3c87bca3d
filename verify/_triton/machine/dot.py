"""Matrix products, with the operand precision that tensor cores have."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from kverify._triton.machine.formats import Array, format_of
from kverify._triton.machine.ir import Op
from kverify._triton.machine.state import Effect, Frame
from kverify._triton.machine.translation import Translation
from kverify._triton.machine.values import Tainted, Value, filled, plain, tainted

# Triton's InputPrecision. The other two, tf32x3 and bf16x6, are about as good as IEEE.
_TF32, _IEEE, _BF16X3 = 0, 2, 3
# A tensor core instruction sums this many fp16 products before it rounds to its accumulator.
_INSTRUCTION_DEPTH = 16

Product = Callable[[Array, Array, Array], Array]


def _ieee(a: Array, b: Array, accumulator: Array) -> Array:
    return np.asarray(a @ b + accumulator)


def _tf32(a: Array, b: Array, accumulator: Array) -> Array:
    """Tensor cores ignore the low 13 bits of each operand."""
    a, b = ((x.view(np.int32) & -(1 << 13)).view(np.float32) for x in (a, b))
    return _ieee(a, b, accumulator)


def _bf16x3(a: Array, b: Array, accumulator: Array) -> Array:
    to_bf16 = format_of("bf16").round
    a_high, b_high = to_bf16(a), to_bf16(b)
    small = to_bf16(a - a_high) @ b_high + a_high @ to_bf16(b - b_high)
    return _ieee(a_high, b_high, np.where(np.isnan(small), 0, small) + accumulator)


def _into_fp16(a: Array, b: Array, accumulator: Array) -> Array:
    for start in range(0, a.shape[-1], _INSTRUCTION_DEPTH):
        part = slice(start, start + _INSTRUCTION_DEPTH)
        accumulator = format_of("f16").round(_ieee(a[..., part], b[..., part, :], accumulator))
    return accumulator


def _integers(a: Array, b: Array, accumulator: Array) -> Array:
    exact = a.astype(np.float64) @ b.astype(np.float64)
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


def _dot(op: Op, _: Translation) -> Effect:
    product = _product(op)
    a_shape, b_shape = (type_.shape for type_ in op.operand_types[:2])

    def dot(frame: Frame, a: Value, b: Value, accumulator: Value) -> list[Value]:
        frame.run.trace.tf32 |= product is _tf32
        result = product(filled(plain(a), a_shape), filled(plain(b), b_shape), plain(accumulator))
        marks = [
            operand.marks.max(axis, keepdims=True)
            for operand, axis in ((a, -1), (b, -2), (accumulator, ()))
            if type(operand) is Tainted
        ]
        return [tainted(result, reduce(np.maximum, marks)) if marks else result]

    return dot


EFFECTS = {"tt.dot": _dot}
