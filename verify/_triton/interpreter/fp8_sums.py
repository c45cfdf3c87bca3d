"""How Hopper's tensor cores sum fp8 products: toward zero, with 13 bits below the largest term's first.

The rule is that of MMA-Sim, and of Khattak and Mikaitis. For each group of 32 terms along k, in order:

1. Multiply exactly. A product's exponent is the sum of its operands', and is not renormalised.
2. Take the largest exponent E among the nonzero products and the accumulator.
3. Cut each of them toward zero to a multiple of 2^(E - 13), and add them exactly.
4. Cut the sum toward zero to 13 fraction bits. That is the next accumulator.

A subnormal operand or accumulator counts with the exponent of its format's smallest normal number.
"""

import numpy as np
import triton

from kverify._triton.interpreter.formats import Array
from kverify._triton.interpreter.ir import Op

GROUP = 32
_BITS = 13
_LEAST_EXPONENTS = {"f8E4M3FN": -6, "f8E5M2": -14}
_LEAST_FP32 = -126
_ROWS, _WARPS = 64, 4  # of one wgmma instruction
_COLUMNS = 16 if triton.__version__.startswith(("3.6.", "3.7.")) else 8  # the fewest for which Triton uses it
_SPREAD = 6  # 2 to this is more than GROUP
_IN_CACHE = 2**16  # elements


def imprecise_terms(op: Op) -> int:
    """The terms that a dot sums in this way before it adds them in fp32. 0 if it uses no fp8 wgmma."""
    a, result = op.operand_types[0], op.result_types[0]
    if a.element not in _LEAST_EXPONENTS or not result.element.endswith("f32") or len(result.shape) != 2:
        return 0
    is_whole = not (result.shape[0] % _ROWS or result.shape[1] % _COLUMNS or a.shape[1] % GROUP)
    return terms if is_whole and (terms := op.integer("maxNumImpreciseAcc", 0)) >= GROUP else 0


def has_enough(warps: int | None) -> bool:
    """Whether a program of so many warps can use wgmma. None stands for the usual number."""
    return warps is None or warps % _WARPS == 0


def product(op: Op, terms: int, a: Array, b: Array, accumulator: Array) -> Array:
    """a @ b + accumulator. With more `terms` than the operands have, the accumulator is one of them."""
    least = [_LEAST_EXPONENTS[type_.element] for type_ in op.operand_types[:2]]
    depth, held = a.shape[-1], accumulator.dtype
    if terms > depth:
        return _summed(a, b, accumulator, least).astype(held)
    for start in range(0, depth, terms):
        part = slice(start, start + terms)
        accumulator = accumulator + _summed(a[..., part], b[..., part, :], np.zeros((1, 1)), least).astype(
            held
        )
    return accumulator


def _summed(a: Array, b: Array, total: Array, least: list[int]) -> Array:
    """A tile's last rows are often padding. They all have one result, which is worked out once."""
    rows = a.shape[-2]
    is_used = (a.any(-1) | total.any(-1)).reshape(-1, rows).any(0)
    kept = min(int(np.flatnonzero(is_used).max(initial=-1)) + 2, rows)
    a, total = a[..., :kept, :], total[..., :kept, :]
    powers = _powers(a, least[0]), _powers(b, least[1])
    for start in range(0, a.shape[-1], GROUP):
        part = slice(start, start + GROUP)
        largest = _exponent(powers[0][..., part] @ powers[1][..., part, :], _SPREAD * _LEAST_FP32) // _SPREAD
        scale = np.ldexp(1.0, _BITS - np.maximum(largest, _exponent(total, _LEAST_FP32)))
        total = (_sum_of_cut(a[..., part], b[..., part, :], scale) + np.trunc(total * scale)) / scale
        scale = np.ldexp(1.0, _BITS - _exponent(total, _LEAST_FP32))
        total = np.trunc(total * scale) / scale
    return total.take(range(rows), -2, mode="clip")


def _powers(x: Array, least: int) -> Array:
    """64 to each exponent, or 0. A sum of 32 of their products shows the largest, so a matmul finds it."""
    return np.asarray(np.ldexp((x != 0).astype(np.float64), _SPREAD * _exponent(x, least)))


def _sum_of_cut(a: Array, b: Array, scale: Array) -> Array:
    """The sum of the products, each times `scale` and cut to an integer. All of that is exact in fp32."""
    factors = scale.clip(max=2.0**100).astype(np.float32)  # past that, all products are 0
    total, step = np.zeros_like(factors), max(_IN_CACHE // factors.size, 1)
    for start in range(0, GROUP, step):
        terms = a[..., start : start + step, None] * factors[..., None, :]
        terms *= b[..., None, start : start + step, :]
        total += np.trunc(terms, out=terms).sum(-2)
    return total


def _exponent(x: Array, least: int) -> Array:
    """That of a zero is `least` too."""
    return np.asarray(np.frexp(np.maximum(np.abs(x), 2.0**least))[1] - 1)
