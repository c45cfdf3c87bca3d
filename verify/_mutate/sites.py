"""A place where a fault may go, and the means to spell one. A fault gives the changes that fit one site."""

import ast
import copy
from collections.abc import Iterator
from typing import NamedTuple

from kverify._mutate.roles import Roles, called, names_in
from kverify._triton import Source


class Site(NamedTuple):
    node: ast.AST
    roles: Roles
    source: Source


Changes = Iterator[ast.AST | str]  # what may stand in the node's place


def bracketed(node: ast.AST) -> str:
    """In brackets, to go inside any expression. They are dropped again where they are not needed."""
    return f"({ast.unparse(node)})"


def edited(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def is_constant(node: ast.AST) -> bool:
    if isinstance(node, ast.UnaryOp):
        return is_constant(node.operand)
    return isinstance(node, ast.Constant) or (called(node) == "float" and names_in(node) == {"float"})
