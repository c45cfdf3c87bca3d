"""Sees a test's comparisons and, in an unrounded run, holds their two sides to the formula's limit."""

import ast
import functools
import inspect
import linecache
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kverify._core.locations import source_line
from kverify._core.results import paragraph
from kverify._suite.sides import Sides
from kverify._torch.wide_copies import WideCopies
from kverify.errors import MismatchError

_APPROXIMATE = re.compile(r"#\s*kverify:\s*approximate\b")
_BOUND = re.compile(
    r"tol|eps|thresh|err|diff", re.IGNORECASE
)  # in the names of a bound and of what it bounds
_SIDES = ("actual", "desired", "expected")
_ADVICE = "fix the formula or, if it is meant to be approximate, end the line with `# kverify: approximate`"


@dataclass
class Seen:
    """The comparisons of one test."""

    count: int = 0
    of_floats: int = 0  # in an unrounded run
    loose: str | None = None  # why one of them was left to its own tolerance
    mismatch: str | None = None  # the message of the last one whose sides differed
    has_failed: bool = False  # whether one has raised, or returned False
    is_approximate: bool = False  # whether the whole test is marked so


class Comparisons:
    """Makes the stand-ins for comparing functions. Without `copies` they only count."""

    def __init__(self, copies: WideCopies | None) -> None:
        self.seen, self._copies = Seen(), copies

    def watching(self, function: Callable[..., Any], kind: str) -> Callable[..., Any]:
        """`function`, which is an "assertion", a "predicate", a "mask" or a project's own "helper".

        A predicate such as `torch.equal` counts only in tests, since wrappers branch on it too. A mask such
        as `torch.isclose` counts only in their `assert` statements, since references compute with it too.
        """

        @functools.wraps(function)
        def compare(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if kind == "predicate" and not _is_test_code(sys._getframe(1)):
                return function(*args, **kwargs)
            if kind == "mask" and not _is_asserting(sys._getframe(1)):
                return function(*args, **kwargs)
            self.seen.count += 1
            result = False
            try:
                result = self._compare(function, kind, args, kwargs)
            finally:
                self.seen.has_failed |= result is False
            return result

        return compare

    def _compare(
        self, function: Callable[..., Any], kind: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if self._copies is None:
            return function(*args, **kwargs)
        values = [*args, *kwargs.values()]
        positions = _positions(values, list(kwargs))
        if len(positions) < 2:
            self._leave("its two sides were not found")
            return function(*args, **kwargs)
        sides, before = Sides(values[positions[0]], values[positions[1]], self._copies), self.seen.of_floats
        if kind != "helper" and not self._holds(sides, raises=kind == "assertion"):
            self.seen.has_failed = True
            return sides.false_where_they_differ(function(*args, **kwargs)) if kind == "mask" else False
        with sides.without_float64_noise() as values[positions[1]]:
            result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        # What a helper compares in its turn says more than its arguments do.
        if kind == "helper" and self.seen.of_floats == before:
            if len(positions) > 2:
                self._leave("a helper gets more than two tensors")
            elif result is not False and not self._holds(sides, raises=result is not True):
                return False
        return result

    def _holds(self, sides: Sides, raises: bool) -> bool:
        """Whether the sides agree, or need not."""
        __tracebackhide__ = True
        assert self._copies is not None, "only an unrounded run judges them"
        self.seen.of_floats += bool(sides.floats)
        if sides.is_unpaired:
            self._leave("its sides cannot be paired")
        if (details := sides.difference) is None:
            return True
        is_marked = self.seen.is_approximate or any(_APPROXIMATE.search(text) for text in _calling_lines())
        if reason := "it is marked as approximate" if is_marked else self._copies.inexact or sides.rounded:
            self._leave(reason)
            return True
        frame = next(filter(_is_test_code, _callers()), None)
        place = [("compared at", source_line(frame.f_code.co_filename, frame.f_lineno))] if frame else []
        headline = "the two sides differ with every rounding removed"
        self.seen.mismatch = paragraph(headline, [*place, *details, ("what to do", _ADVICE)])
        if raises:
            raise MismatchError(self.seen.mismatch)
        return False

    def _leave(self, reason: str) -> None:
        self.seen.loose = self.seen.loose or reason


def compares_by_hand(test: object) -> bool:
    """Whether a test's source asserts a bound on a difference, or uses `math.isclose` or `approx`."""
    code = getattr(inspect.unwrap(test), "__code__", None) if callable(test) else None
    return code is not None and _has_own_bound(code, code.co_filename)


@functools.cache
def _has_own_bound(code: CodeType, file: str) -> bool:
    """Cached, since each set of a test's parameters asks. Code of two files can be equal."""
    with suppress(OSError, SyntaxError, TypeError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        asserted = (x for node in ast.walk(tree) if isinstance(node, ast.Assert) for x in ast.walk(node.test))
        return any(map(_is_approximate, asserted))
    return False


def _is_approximate(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(attr="approx") | ast.Name("approx" | "isclose")):
            return True
        case ast.Call(ast.Attribute(ast.Name("math"), "isclose")):
            return True
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
            return any(map(_is_part_of_a_bound, (left, right)))
    return False


def _is_part_of_a_bound(side: ast.expr) -> bool:
    if isinstance(side, ast.Constant):
        return isinstance(side.value, float) and side.value != 0
    names = (each.id for each in ast.walk(side) if isinstance(each, ast.Name))
    return any(isinstance(each, ast.Sub) for each in ast.walk(side)) or any(map(_BOUND.search, names))


def _positions(values: Sequence[Any], keys: Sequence[str]) -> list[int]:
    """Where the compared arguments are: all that hold arrays, or else the first two.

    The last of `values` were passed by these `keys`. A label does not count, and nor does a tolerance.
    """
    arrays = (torch.Tensor, np.ndarray)
    holding = [i for i, x in enumerate(values) if any(isinstance(y, arrays) for y in tree_leaves(x))]
    names = [*[None] * (len(values) - len(keys)), *keys]
    others = [i for i, x in enumerate(values) if not isinstance(x, str) and names[i] in (None, *_SIDES)]
    return holding if len(holding) >= 2 else others[:2]


def _is_test_code(frame: FrameType) -> bool:
    """Whether pytest has rewritten the frame's module, or that lies in a package of tests."""
    parts = (frame.f_globals.get("__name__") or "").split(".")
    if parts[0] in ("kverify", "numpy", "torch"):  # pytest rewrites its plugins too
        return False
    return "@pytest_ar" in frame.f_globals or not {"test", "tests", "testing"}.isdisjoint(parts)


def _is_asserting(frame: FrameType) -> bool:
    return _is_test_code(frame) and frame.f_lineno in _asserting_lines(frame.f_code.co_filename)


@functools.cache
def _asserting_lines(file: str) -> set[int]:
    with suppress(SyntaxError):
        tests = [
            x.test
            for x in ast.walk(ast.parse("".join(linecache.getlines(file))))
            if isinstance(x, ast.Assert)
        ]
        return {line for test in tests for line in range(test.lineno, (test.end_lineno or test.lineno) + 1)}
    return set()


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _calling_lines() -> Iterator[str]:
    """Every line of each call that has led here, as a call may span several."""
    for frame in filter(_is_test_code, _callers()):
        positions = inspect.getframeinfo(frame, 0).positions
        last = positions.end_lineno if positions and positions.end_lineno else frame.f_lineno
        yield from (linecache.getline(frame.f_code.co_filename, n) for n in range(frame.f_lineno, last + 1))
