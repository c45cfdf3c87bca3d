"""Elementwise arithmetic and comparisons."""

from collections.abc import Callable

import numpy as np
import torch

from kverify._triton.machine.formats import Array, format_of, through_torch, unsigned
from kverify._triton.machine.ir import Op

Function = Callable[..., Array]

_PROPAGATE_NAN = 0xFFFF  # Triton's PropagateNan.ALL

_exp2 = through_torch(torch.exp2)


def _exp(x: Array) -> Array:
    """A GPU scales by log2(e) in fp32 first, so its error grows with the argument."""
    return np.exp(x) if x.dtype == np.float64 else _exp2(x * np.float32(np.log2(np.e)))


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    wide = np.longdouble if a.dtype == np.float64 else np.float64
    result: Array = (a.astype(wide) * b + c).astype(a.dtype)
    return result


def _divide_toward_zero(a: Array, b: Array) -> Array:
    return np.floor_divide(a - np.fmod(a, b), b)


def multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the product of two unsigned integers."""
    if a.itemsize < 8:
        return np.right_shift(a.astype(np.uint64) * b, 8 * a.itemsize).astype(a.dtype)
    (a_high, a_low), (b_high, b_low) = divmod(a, 1 << 32), divmod(b, 1 << 32)
    middle = a_high * b_low + (a_low * b_low >> 32)
    result: Array = a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & 0xFFFF_FFFF) >> 32)
    return result


# Results that a narrow float must round.
_ROUNDED: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": np.divide,
    "tt.precise_divf": np.divide,
    "tt.approx_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "math.sqrt": np.sqrt,
    "math.rsqrt": lambda x: 1 / np.sqrt(x),
    "math.exp": _exp,
    "math.exp2": _exp2,
    "math.log": np.log,
    "math.log2": np.log2,
    "math.sin": np.sin,
    "math.cos": np.cos,
    "math.erf": through_torch(torch.erf),
    "math.fma": fused_multiply_add,
}
_EXACT: dict[str, Function] = {
    "arith.negf": np.negative,
    "arith.remf": np.fmod,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
}
_SIGNED: dict[str, Function] = {
    "arith.addi": np.add,
    "arith.subi": np.subtract,
    "arith.muli": np.multiply,
    "arith.divsi": _divide_toward_zero,
    "arith.remsi": np.fmod,
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.shrsi": np.right_shift,
    "math.absi": np.abs,
}
_UNSIGNED: dict[str, Function] = {
    "arith.divui": np.floor_divide,
    "arith.remui": np.remainder,
    "arith.maxui": np.maximum,
    "arith.minui": np.minimum,
    "arith.shli": np.left_shift,
    "arith.shrui": np.right_shift,
    "tt.mulhiui": multiply_high,
}

# In the order of MLIR's CmpIPredicate: equality, then signed, then unsigned.
_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_INTEGER_TESTS = (np.equal, np.not_equal, *_ORDERINGS, *_ORDERINGS)
_FIRST_UNSIGNED_TEST = 6
# The first half of MLIR's CmpFPredicate, all false on NaN. Predicate 15 - n is the negation of n.
_ORDERED_TESTS: tuple[Function, ...] = (
    lambda a, b: (a < b) & (a > b),
    np.equal,
    np.greater,
    np.greater_equal,
    np.less,
    np.less_equal,
    lambda a, b: (a < b) | (a > b),
    lambda a, b: (a == a) & (b == b),
)


def signed(values: Array) -> Array:
    """The values as a signed operation sees them: a true bit is -1."""
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def _rounded(op: Op) -> Function:
    function, form = _ROUNDED[op.name], format_of(op.result_types[0].element)
    return (lambda *operands: form.round(function(*operands))) if form.is_narrow else function


def _integer(op: Op) -> Function:
    function, view = (_SIGNED[op.name], signed) if op.name in _SIGNED else (_UNSIGNED[op.name], unsigned)
    held = format_of(op.result_types[0].element).held
    if held == np.bool_:
        return lambda *operands: function(*map(view, operands)) & 1 != 0
    return function if view is signed else lambda a, b: function(unsigned(a), unsigned(b)).view(held)


def _compare_integers(op: Op) -> Function:
    predicate = op.integer("predicate")
    test = _INTEGER_TESTS[predicate]
    if predicate >= _FIRST_UNSIGNED_TEST:
        return lambda a, b: test(unsigned(a), unsigned(b))
    return (lambda a, b: test(signed(a), signed(b))) if op.operand_types[0].element == "i1" else test


def _compare_floats(op: Op) -> Function:
    predicate = op.integer("predicate")
    if predicate < len(_ORDERED_TESTS):
        return _ORDERED_TESTS[predicate]
    opposite = _ORDERED_TESTS[15 - predicate]
    return lambda a, b: ~opposite(a, b)


def _clamp(op: Op) -> Function:
    if op.integer("propagateNan") == _PROPAGATE_NAN:
        return lambda x, low, high: np.minimum(np.maximum(x, low), high)
    return lambda x, low, high: np.fmin(np.fmax(x, low), high)


LANEWISE: dict[str, Callable[[Op], Function]] = {
    **dict.fromkeys(_ROUNDED, _rounded),
    **dict.fromkeys(_EXACT, lambda op: _EXACT[op.name]),
    **dict.fromkeys([*_SIGNED, *_UNSIGNED], _integer),
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "tt.clampf": _clamp,
}
