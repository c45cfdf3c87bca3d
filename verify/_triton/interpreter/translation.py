"""Translates the IR, once, into closures that run it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from kverify._triton.interpreter import taint
from kverify._triton.interpreter.analysis import facts_of
from kverify._triton.interpreter.hints import hint_checks
from kverify._triton.interpreter.ir import Block, Op
from kverify._triton.interpreter.philox import philox_values, with_forcing
from kverify._triton.interpreter.state import Body, Effect, Frame
from kverify._triton.interpreter.values import Tainted, Value, merge_rows
from kverify.errors import UnsupportedError

Step = Callable[[Frame], None]
Pure = Callable[..., Value]


@dataclass(frozen=True)
class Instructions:
    """For each kind of op, how to build its function."""

    lanewise: Mapping[str, Callable[[Op], Pure]]  # never given tainted operands
    structural: Mapping[str, Callable[[Op], Pure]]  # move lanes about, and their taint with them
    effects: Mapping[str, Callable[[Op, "Translation"], Effect]]


class Translation:
    """The closures of a kernel's functions, each built on first use, and the constants folded on the way."""

    def __init__(self, functions: Mapping[str, Op], instructions: Instructions) -> None:
        self.facts = facts_of(functions)
        self.constants: dict[int, Value] = {}
        self._functions = functions
        self._instructions = instructions
        self._bodies: dict[str, Body] = {}
        self._philox = philox_values(functions)
        self._uses = Counter(name for f in functions.values() for op in f.walk() for name in op.operands)

    def function(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = self.region(self._functions[name].regions[0])
        return self._bodies[name]

    def region(self, blocks: Sequence[Block]) -> Body:
        if not blocks:
            return lambda frame, arguments: ()
        bodies: dict[str, Body] = {}
        for block in blocks:
            bodies[block.label] = self._block(block, _exit(block.ops[-1], bodies))
        return bodies[blocks[0].label]

    def _block(self, block: Block, leave: Callable[[Frame], Sequence[Value]]) -> Body:
        # Dropping values after their last use keeps a batch's arrays in the processor's cache.
        left = {name: self._uses[name] for op in block.ops for name in op.results}
        steps = []
        for op in block.ops[:-1]:
            step = self._step(op)
            dead = []
            for name in (name for inner in op.walk() for name in inner.operands if name in left):
                left[name] -= 1
                if not left[name] and name not in self.constants:
                    dead.append(name)
            if step is not None and op.results and op.results[0] in self._philox:
                step = with_forcing(op, step, self._philox[op.results[0]])
            if step is not None:
                steps.append((step, dead))
            steps += [(check, []) for check in hint_checks(op)]
        parameters = block.arguments

        def run(frame: Frame, arguments: Sequence[Value]) -> Sequence[Value]:
            frame.run.trace.reached.add(block)
            frame.update(zip(parameters, arguments, strict=True))
            for step, dead in steps:
                step(frame)
                for name in dead:
                    del frame[name]
            return leave(frame)

        return run

    def _step(self, op: Op) -> Step | None:
        """The op as a step, or None if its result is a constant."""
        lanewise = self._instructions.lanewise.get(op.name)
        pure = lanewise or self._instructions.structural.get(op.name)
        try:
            if op.name in self._instructions.effects:
                return _effect_step(op, self._instructions.effects[op.name](op, self))
            if pure is None:
                raise UnsupportedError(f"{op.name} is not modelled on the CPU")
            function = pure(op)
        except UnsupportedError as error:
            return _unsupported_step(op, str(error))
        if all(name in self.constants for name in op.operands):
            with np.errstate(all="ignore"):
                self.constants[op.results[0]] = function(*(self.constants[name] for name in op.operands))
            return None
        return _lanewise_step(op, function) if lanewise else _structural_step(op, function)


def branch(frame: Frame, op: Op, condition: Value, taken: Body, not_taken: Body) -> Sequence[Value]:
    """Send each program of a batch down its own side of a branch."""
    condition = taint.defined(frame, op, condition, "a branch")
    count = np.count_nonzero(condition)
    if count in (0, len(condition)):
        return (taken if count else not_taken)(frame, ())
    sides = ((np.flatnonzero(condition), taken), (np.flatnonzero(~condition), not_taken))
    return merge_rows([(rows, body(frame.subset(rows), ())) for rows, body in sides])


def _unsupported_step(op: Op, reason: str) -> Step:
    """A step that raises: an op that is not modelled matters only if a program reaches it."""

    def step(frame: Frame) -> NoReturn:
        raise UnsupportedError(frame.run.message(op, f"{reason}, so this kernel needs a GPU"))

    return step


def _lanewise_step(op: Op, function: Pure) -> Step:
    (result,), names = op.results, op.operands

    def binary(frame: Frame) -> None:
        left, right = frame[names[0]], frame[names[1]]
        if type(left) is Tainted or type(right) is Tainted:
            frame[result] = taint.lanewise(op, function, (left, right))
        else:
            frame[result] = function(left, right)

    def general(frame: Frame) -> None:
        operands = [frame[name] for name in names]
        if Tainted in map(type, operands):
            frame[result] = taint.lanewise(op, function, operands)
        else:
            frame[result] = function(*operands)

    return binary if len(names) == 2 else general


def _structural_step(op: Op, function: Pure) -> Step:
    (result,), names = op.results, op.operands

    def step(frame: Frame) -> None:
        frame[result] = function(*[frame[name] for name in names])

    return step


def _effect_step(op: Op, effect: Effect) -> Step:
    results, names = op.results, op.operands

    def step(frame: Frame) -> None:
        frame.update(zip(results, effect(frame, *[frame[name] for name in names]), strict=True))

    return step


def _exit(op: Op, bodies: Mapping[str, Body]) -> Callable[[Frame], Sequence[Value]]:
    """A block's terminator. Triton's jumps only go forward, so a jump runs the rest of the region."""
    names = op.operands
    if not op.successors:
        return lambda frame: [frame[name] for name in names]
    if op.name == "cf.br":
        return lambda frame: bodies[op.successors[0]](frame, [frame[name] for name in names])
    if op.name != "cf.cond_br":
        raise UnsupportedError(f"{op.name} is not modelled on the CPU\n  {op.where}")
    split = 1 + op.integers("operandSegmentSizes")[1]

    def jump(label: str, passed: Sequence[int]) -> Body:
        return lambda frame, _: bodies[label](frame, [frame[name] for name in passed])

    taken, not_taken = jump(op.successors[0], names[1:split]), jump(op.successors[1], names[split:])
    return lambda frame: branch(frame, op, frame[names[0]], taken, not_taken)
