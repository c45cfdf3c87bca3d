"""A digest of what a kernel's IR does, whatever its lines, its names and the order of its pure ops."""

import hashlib
from collections.abc import Mapping

from kverify._triton.machine.ir import Block, Op
from kverify._triton.padding import dead_padding

_PURE = ("arith.", "math.", "ub.")
_PURE_IN_TRITON = {"tt.addptr", "tt.broadcast", "tt.expand_dims", "tt.make_range", "tt.splat", "tt.trans"}
_COMMUTATIVE = {f"arith.{name}" for name in ("addf", "addi", "andi", "mulf", "muli", "ori", "xori")}


def _hashed(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def digest_of(functions: Mapping[str, Op]) -> str:
    return _hashed([_Digest(dead_padding(function)).op(function, "") for function in functions.values()])


class _Digest:
    """Each value is named by how it is computed."""

    def __init__(self, dead_padding: set[Op]) -> None:
        self.dead_padding = dead_padding
        self.names: dict[int, str] = {}

    def op(self, op: Op, place: str) -> str:
        """`place` stands for all effects before it."""
        operands = [self.names.get(operand, str(operand)) for operand in op.operands]
        if op in self.dead_padding:
            del operands[2:]
        if op.name in _COMMUTATIVE:
            operands.sort()
        blocks = [block for region in op.regions for block in region]
        inner = [self._block(block, _hashed(place, index)) for index, block in enumerate(blocks)]
        whole = _hashed(op.name, dict(op.attributes), op.result_types, op.successors, operands, inner, place)
        self.names |= {result: f"{whole}.{index}" for index, result in enumerate(op.results)}
        return whole

    def _block(self, block: Block, place: str) -> str:
        self.names |= {argument: f"{place}.{index}" for index, argument in enumerate(block.arguments)}
        place = _hashed(place, block.argument_types)
        for op in block.ops:
            if op.name.startswith(_PURE) or op.name in _PURE_IN_TRITON:
                self.op(op, "")
            elif op.name == "tt.load" and op.attributes.get("isVolatile") != "true":
                self.op(op, place)
            else:
                place = self.op(op, place)
        return place
