"""Finds the results of a Philox generator in the IR, Triton's own or a copy, so that they can be forced.

A round is `mulhi(K, x) ^ c ^ key` and `K * x`, for two fixed multipliers (Salmon et al., 2011).
"""

import re
from collections.abc import Callable, Mapping

import numpy as np

from kverify._torch.draws import FORCED
from kverify._triton.interpreter.ir import Op
from kverify._triton.interpreter.state import Frame
from kverify._triton.interpreter.values import Tainted, plain

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_SPREADS = ("tt.splat", "tt.broadcast", "tt.expand_dims")


def philox_values(functions: Mapping[str, Op]) -> dict[int, bool]:
    """The values of the rounds, each with whether it goes to anything but the next round."""
    ops = [op for function in functions.values() for op in function.walk()]
    multipliers = {op.results[0] for op in ops if _is_multiplier(op)}
    if not multipliers:
        return {}
    origins: dict[int, int] = {}
    xors: dict[int, int] = {}  # by each value of a round: the xors that may still follow it
    found = set()
    for op in ops:
        operands = [origins.get(name, name) for name in op.operands]
        if op.name in _SPREADS:
            origins[op.results[0]] = operands[0]
        elif op.name in ("tt.mulhiui", "arith.muli") and multipliers.intersection(operands):
            xors[op.results[0]] = 2 if op.name == "tt.mulhiui" else 0
        elif op.name == "arith.xori" and (left := max(xors.get(name, 0) for name in operands)):
            xors[op.results[0]] = left - 1
        else:
            found |= {name for name in operands if name in xors}
    # A hash may use one of these multipliers by itself.
    return {name: name in found for name in xors} if any(xors.values()) else {}


def _is_multiplier(op: Op) -> bool:
    if op.name != "arith.constant" or op.result_types[0].element != "i32":
        return False
    number = re.match(r"(?:dense<)?(-?\d+)", op.attributes["value"])
    return number is not None and int(number[1]) % 2**32 in _MULTIPLIERS


def with_forcing(op: Op, step: Callable[[Frame], None], is_result: bool) -> Callable[[Frame], None]:
    """The step of a round's op. While all draws are forced, no round is computed."""
    (name,), shape = op.results, (1,) * (1 + len(op.result_types[0].shape))

    def run(frame: Frame) -> None:
        draws = FORCED.get()
        if draws is not None and draws.takes_all:
            draws.replaced |= {0, 1}
            frame[name] = np.full(shape, draws.end.bits, np.uint32).view(np.int32)
            return
        step(frame)
        if draws is not None and is_result:
            bits = plain(whole := frame[name])
            chosen = draws.choose(bits.astype(np.uint32) / 2**32)
            bits = np.where(chosen, np.uint32(draws.end.bits).astype(bits.dtype), bits)
            frame[name] = Tainted(bits, whole.marks) if type(whole) is Tainted else bits

    return run
