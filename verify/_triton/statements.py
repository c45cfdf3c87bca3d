"""Watches Triton's front end read a kernel, to learn what the IR does not say."""

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from kverify._triton.internals import LIBRARY, CodeGenerator
from kverify._triton.machine.ir import Line
from kverify._triton.patching import patched


@dataclass(frozen=True)
class Statement:
    """A simple statement of a kernel, or the head of a compound one."""

    file: str
    first: int
    last: int
    lowered: bool  # false in a branch that a constexpr ruled out

    @property
    def lines(self) -> list[Line]:
        return [Line(self.file, number) for number in range(self.first, self.last + 1)]


@dataclass
class Reading:
    statements: dict[Line, Statement] = field(default_factory=dict)
    # Whether the kernel looks into a module or a class of the user's, whose constants no cache key holds.
    foreign_namespace: bool = False

    def note(self, generator: Any, node: ast.stmt, *, lowered: bool) -> None:
        body = getattr(node, "body", None)
        last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        line = Line(generator.file_name, generator.begin_line + node.lineno)
        if lowered or line not in self.statements:
            self.statements[line] = Statement(*line, generator.begin_line + last, lowered)


@contextmanager
def reading() -> Iterator[Reading]:
    seen, visit = Reading(), CodeGenerator.visit

    def noting_visit(generator: Any, node: ast.AST | None) -> Any:
        if generator.file_name.startswith(LIBRARY):
            return visit(generator, node)
        if isinstance(node, ast.FunctionDef):
            for inner in ast.walk(node):
                if isinstance(inner, ast.stmt) and not isinstance(inner, ast.FunctionDef | ast.Pass):
                    seen.note(generator, inner, lowered=False)
        elif isinstance(node, ast.stmt) and hasattr(node, "lineno"):  # the front end makes up some
            seen.note(generator, node, lowered=True)
        result = visit(generator, node)
        if isinstance(result, ModuleType | type):
            home = result.__name__ if isinstance(result, ModuleType) else result.__module__
            seen.foreign_namespace |= home.partition(".")[0] not in ("builtins", "math", "triton")
        return result

    with patched([(CodeGenerator, "visit", noting_visit)]):
        yield seen
