"""The faults that kernels have. Each function here gives the changes of one kind that fit one node."""

import ast
import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kverify._mutate.roles import Roles, arguments_of, called, is_access, names_in
from kverify._triton import Source

_SLIGHTLY = 1.01
_HUGE = 1e4  # a constant from here up stands for infinity


class Site(NamedTuple):
    node: ast.AST
    roles: Roles
    source: Source


Changes = Iterator[ast.AST | str]  # what may stand in the node's place


def _text(node: ast.AST) -> str:
    """In brackets, to go inside any expression. They are dropped again where they are not needed."""
    return f"({ast.unparse(node)})"


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _access(call: ast.Call, arguments: dict[str, ast.expr], name: str = "") -> ast.AST:
    function = _with(call.func, attr=name, id=name) if name else call.func
    given = [ast.keyword(key, value) for key, value in arguments.items()]
    leading = [keyword.value for keyword in given if keyword.arg in ("pointer", "value", "val")]
    return _with(call, func=function, args=leading, keywords=given[len(leading) :])


def _mask_dropped(site: Site) -> Changes:
    match node := site.node:
        case ast.Call() if is_access(node):
            arguments = arguments_of(node)
            for dropped in (("mask", "other"), ("boundary_check", "padding_option")):
                if dropped[0] in arguments:
                    yield _access(node, {key: x for key, x in arguments.items() if key not in dropped})
        case ast.Call(args=[_, kept, other]) if called(node) == "where":
            yield other if _is_constant(kept) else kept
        case ast.BinOp(left, ast.BitAnd(), right) | ast.BoolOp(ast.And(), [left, right]):
            yield from (part for part in (left, right) if not _is_constant(part))


_LOOSER: dict[type, type] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


def _off_by_one(site: Site) -> Changes:
    match node := site.node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _LOOSER:
            if not any(isinstance(getattr(x, "value", 0), float) for x in (left, right)):
                yield _with(node, ops=[_LOOSER[type(operator)]()])
                if isinstance(operator, ast.Lt) and not _is_constant(right):
                    yield f"{_text(left)} < {_text(right)} - 1"
        case ast.BinOp(left, ast.Div(), ast.Name(count)) if count in site.roles.parameters:
            yield f"{_text(left)} / ({count} - 1)"


def _wrong_other(site: Site) -> Changes:
    node = site.node
    if isinstance(node, ast.Call) and is_access(node) and "other" in (arguments := arguments_of(node)):
        wrong = {"0": "1", "0.0": "-float('inf')"}.get(ast.unparse(arguments["other"]), "0")
        yield _access(node, arguments | {"other": ast.parse(wrong, mode="eval").body})


def _stride_is_one(site: Site) -> Changes:
    if site.node in site.roles.strides:
        yield "1"


def _stride_swapped(site: Site) -> Changes:
    """For another in the same statement, or else for the one that is used next."""
    node, roles = site.node, site.roles
    if node in roles.strides:
        at = roles.strides.index(node)
        others = [x for x in roles.strides[at:] + roles.strides[:at] if _text(x) != _text(node)]
        beside = [x for x in others if roles.statement_of(x) is roles.statement_of(node)]
        yield from (beside or others)[:1]


def _carried(site: Site) -> tuple[str, str] | None:
    """The name and the new value of what a loop's statement builds up from turn to turn."""
    if (loop := site.roles.loop_around(site.node)) is None:
        return None
    match site.node:
        case ast.AugAssign(ast.Name(name) as target, operator, value):
            whole: ast.expr = ast.BinOp(target, operator, value)
        case ast.Assign([ast.Name(name)], whole) if name in names_in(whole):
            pass
        case _:
            return None
    uses = [x for x in ast.walk(loop) if isinstance(x, ast.Name) and x.id == name]
    stores = [site.roles.statement_of(x) for x in uses if isinstance(x.ctx, ast.Store)]
    begins_anew = any(isinstance(x, ast.Assign) and name not in names_in(x.value) for x in stores)
    return None if begins_anew else (name, _text(whole))


def _narrowed(site: Site) -> Changes:
    node, half = site.node, f"{site.source.language}.float16"
    if (carried := _carried(site)) and carried[0] not in site.roles.address_names:
        name, value = carried  # with a rounding mode, Triton refuses all but floats
        yield f"{name} = {value}.to({half}, 'rtne').to({name}.dtype)"
    match node:
        case ast.Attribute(attr="float32") if not isinstance(site.roles.parents[node], ast.Compare):
            yield half
        case ast.Constant("ieee" | "tf32x3"):
            yield "'tf32'"
        case ast.Constant(False) if getattr(site.roles.parents[node], "arg", "") == "allow_tf32":
            yield "True"


def _not_accumulated(site: Site) -> Changes:
    match site.node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub()) if name in site.roles.address_names:
            yield "pass"
        case ast.AugAssign(target, ast.Add(), value):
            yield f"{ast.unparse(target)} = {_text(value)}"
        case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)) if _carried(site):
            yield from (f"{name} = {_text(x)}" for x in (left, right) if name not in names_in(x))
        case ast.Call(args=[a, b, _, *_]) as dot if called(dot) == "dot":
            yield _with(dot, args=[a, b, ast.Constant(None), *dot.args[3:]])
        case ast.Call(keywords=keywords) as dot if called(dot) == "dot":
            yield _with(dot, keywords=[keyword for keyword in keywords if keyword.arg != "acc"])


_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.BitOr: ast.BitAnd,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
}
_TWINS = (("max", "min"), ("maximum", "minimum"), ("argmax", "argmin"), ("sin", "cos"), ("sqrt", "rsqrt"))
_FUNCTIONS = {
    **{a: b for pair in (*_TWINS, ("exp", "exp2"), ("log", "log2")) for a, b in (pair, pair[::-1])},
    "sum": "max",
}


def _operator_changed(site: Site) -> Changes:
    match node := site.node:
        case ast.BinOp(op=operator) | ast.AugAssign(op=operator) if type(operator) in _OPERATORS:
            yield _with(node, op=_OPERATORS[type(operator)]())
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as operator]):
            yield _with(node, ops=[ast.NotEq() if isinstance(operator, ast.Eq) else ast.Eq()])
        case ast.UnaryOp(operand=operand) if not _is_constant(operand):
            yield operand
        case ast.Call(function) if called(node) in _FUNCTIONS:
            name = _FUNCTIONS[called(node)]
            yield _with(node, func=_with(function, attr=name, id=name))
        case ast.Call(args=[operand]) if called(node) in ("abs", "trans"):
            yield operand
    parent = site.roles.parents[node]
    if isinstance(parent, ast.If | ast.IfExp) and node is parent.test and isinstance(node, ast.Name):
        yield f"not {node.id}"


def _is_constant(node: ast.AST) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_constant(node.operand)
    return isinstance(node, ast.Constant) or (called(node) == "float" and names_in(node) == {"float"})


def _constant_changed(site: Site) -> Changes:
    node, roles = site.node, site.roles
    outer = next(each for each in roles.ancestors(node) if not isinstance(each, ast.keyword | ast.UnaryOp))
    if is_access(outer) and isinstance(outer, ast.Call):
        arguments = arguments_of(outer)
        if node is arguments.get("value", arguments.get("val")) and not _is_constant(node):
            yield f"{_text(node)} * {_SLIGHTLY}"
        if node in ast.walk(arguments.get("other", ast.Pass())):
            return
    match node:
        case ast.Constant(bool() | str() | None):
            pass
        case ast.Constant(int(value)) if called(outer) not in ("arange", "max", "min", "sum"):
            yield str(value + 1)
        case ast.Constant(float(value)):
            yield "1.0" if value == 0 else "0.0" if value >= _HUGE else f"{value * _SLIGHTLY:.6g}"
        case ast.Call() if _is_constant(node):
            yield "0.0"
        case ast.Name(name) if name in site.source.floats:
            yield f"{name} * {_SLIGHTLY}"


def _max_not_subtracted(site: Site) -> Changes:
    if called(site.node) == "max" and site.roles.exponentiates and site.node not in site.roles.addresses:
        yield f"{site.source.language}.zeros_like({_text(site.node)})"


def _cut_short(site: Site) -> Changes:
    match node := site.node:
        case ast.Call(args=[count, size]) if called(node) == "cdiv":
            yield f"{_text(count)} // {_text(size)}"
        case ast.Call(args=[*bounds]) if called(node) in ("range", "static_range") and bounds:
            at, step = min(len(bounds) - 1, 1), bounds[2] if len(bounds) > 2 else ast.Constant(1)
            yield _with(node, args=[*bounds[:at], ast.BinOp(bounds[at], ast.Sub(), step), *bounds[at + 1 :]])


def _store_dropped(site: Site) -> Changes:
    if isinstance(site.node, ast.Expr) and called(site.node.value).startswith(("store", "atomic_")):
        yield "pass"


_COMBINED = {"add": "{old} + {new}", "max": "{tl}.maximum({old}, {new})", "min": "{tl}.minimum({old}, {new})"}


def _atomic_made_plain(site: Site) -> Changes:
    node = site.node
    if not isinstance(node, ast.Call) or not is_access(node) or not called(node).startswith("atomic_"):
        return
    given, tl = {key: _text(x) for key, x in arguments_of(node).items()}, site.source.language
    pointer, new, mask = given["pointer"], given["val"], f", {given['mask']}" if "mask" in given else ""
    yield f"{tl}.store({pointer}, {new}{mask})"
    if combined := _COMBINED.get(called(node).removeprefix("atomic_")):
        value = combined.format(old=f"{tl}.load({pointer}{mask})", new=new, tl=tl)
        yield f"{tl}.store({pointer}, {value}{mask})"


FAULTS: dict[str, Callable[[Site], Changes]] = {
    "a mask dropped": _mask_dropped,
    "off by one": _off_by_one,
    "a wrong other": _wrong_other,
    "a stride taken as 1": _stride_is_one,
    "a stride swapped": _stride_swapped,
    "precision narrowed": _narrowed,
    "= for +=": _not_accumulated,
    "the max not subtracted": _max_not_subtracted,
    "a loop cut short": _cut_short,
    "an atomic made plain": _atomic_made_plain,
    "a store dropped": _store_dropped,
    "an operator changed": _operator_changed,
    "a constant changed": _constant_changed,
}
