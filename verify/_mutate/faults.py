"""The faults that kernels have."""

import ast
from collections.abc import Callable

from kverify._mutate import accesses
from kverify._mutate.roles import arguments_of, called, is_access, names_in
from kverify._mutate.sites import Changes, Site, bracketed, edited, is_constant

_SLIGHTLY = 1.01
_HUGE = 1e4  # a constant from here up stands for infinity


_LOOSER: dict[type, type] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


def _is_about_values(site: Site, *sides: ast.expr) -> bool:
    """As in `tl.where(x > 0, x, 0)`, where a tie may go either way."""
    if any(isinstance(getattr(side, "value", 0), float) for side in sides):
        return True
    choice = site.roles.parents[site.node]
    if not isinstance(choice, ast.Call) or called(choice) != "where":
        return False
    branches = {bracketed(branch) for branch in choice.args[1:] if not is_constant(branch)}
    is_index = names_in(site.node) & site.roles.address_names
    has_bits = any(isinstance(x, ast.BitXor | ast.BitOr | ast.BitAnd | ast.Invert) for x in ast.walk(choice))
    return not (is_index or has_bits) and any(bracketed(side) in branches for side in sides)


def _step_of(site: Site) -> ast.expr | None:
    """For the `i < n` that keeps a while loop going: what `i` grows by, unless that is 1."""
    match site.roles.parents[site.node]:
        case ast.While(ast.Compare(ast.Name(counter), [ast.Lt()]), body):
            for statement in body:
                match statement:
                    case ast.AugAssign(ast.Name(name), ast.Add(), step) if name == counter:
                        return None if ast.unparse(step) == "1" else step
    return None


def _off_by_one(site: Site) -> Changes:
    match node := site.node:
        case ast.Compare(left, [operator], [right]) if type(operator) in _LOOSER:
            if not _is_about_values(site, left, right):
                if _step_of(site) is None:  # the turn that a loop over blocks would gain is all masked
                    yield edited(node, ops=[_LOOSER[type(operator)]()])
                if isinstance(operator, ast.Lt) and not is_constant(right):
                    yield f"{bracketed(left)} < {bracketed(right)} - 1"
        case ast.BinOp(left, ast.Div(), ast.Name(count)) if count in site.roles.parameters:
            yield f"{bracketed(left)} / ({count} - 1)"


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
    return None if begins_anew else (name, bracketed(whole))


def _narrowed(site: Site) -> Changes:
    node, half = site.node, f"{site.source.language}.float16"
    if (carried := _carried(site)) and carried[0] not in site.roles.address_names:
        name, value = carried  # with a rounding mode, Triton refuses all but floats
        yield f"{name} = {value}.to({half}, 'rtne').to({name}.dtype)"
    match node:
        case ast.Attribute(attr="float32") | ast.Name("float32"):
            if not isinstance(site.roles.parents[node], ast.Compare):
                yield half
        case ast.Constant("ieee" | "tf32x3"):
            yield "'tf32'"
        case ast.Constant(False) if getattr(site.roles.parents[node], "arg", "") == "allow_tf32":
            yield "True"


def _is_advance(site: Site, name: str, value: ast.expr) -> bool:
    is_sum = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub)
    return called(value) == "advance" or (is_sum and name in site.roles.address_names)


def _not_accumulated(site: Site) -> Changes:
    match site.node:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub()) if name in site.roles.address_names:
            yield "pass"
        case ast.Assign([ast.Name(name)], value) if _carried(site) and _is_advance(site, name, value):
            yield "pass"
        case ast.AugAssign(target, ast.Add(), value):
            yield f"{ast.unparse(target)} = {bracketed(value)}"
        case ast.Assign([ast.Name(name)], ast.BinOp(left, ast.Add(), right)) if _carried(site):
            yield from (f"{name} = {bracketed(x)}" for x in (left, right) if name not in names_in(x))
        case ast.Call(args=[a, b, _, *_]) as dot if called(dot) == "dot":
            yield edited(dot, args=[a, b, ast.Constant(None), *dot.args[3:]])
        case ast.Call(keywords=keywords) as dot if called(dot) == "dot":
            yield edited(dot, keywords=[keyword for keyword in keywords if keyword.arg != "acc"])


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
_UNDONE = ("abs", "trans")


def _operator_changed(site: Site) -> Changes:
    match node := site.node:
        case ast.BinOp(op=operator) | ast.AugAssign(op=operator) if type(operator) in _OPERATORS:
            yield edited(node, op=_OPERATORS[type(operator)]())
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as operator]):
            yield edited(node, ops=[ast.NotEq() if isinstance(operator, ast.Eq) else ast.Eq()])
        case ast.UnaryOp(operand=operand) if not is_constant(operand):
            yield operand
        case ast.Call(ast.Attribute(attr=name) as function) if name in _FUNCTIONS:
            yield edited(node, func=edited(function, attr=_FUNCTIONS[name]))
        case ast.Call(ast.Name(name), args) if name in _FUNCTIONS:
            is_builtin = name in ("max", "min") and len(args) > 1  # any other twin may not be imported
            home = "" if is_builtin else f"{site.source.language}."
            yield edited(node, func=ast.Name(home + _FUNCTIONS[name]))
        case ast.Call(args=[operand]) | ast.Call(ast.Attribute(operand), []) if called(node) in _UNDONE:
            yield operand
        case ast.Attribute(operand, "T"):
            yield operand
    parent = site.roles.parents[node]
    if isinstance(parent, ast.If | ast.IfExp) and node is parent.test and isinstance(node, ast.Name):
        yield f"not {node.id}"


def _constant_changed(site: Site) -> Changes:
    node, roles = site.node, site.roles
    outer = next(each for each in roles.ancestors(node) if not isinstance(each, ast.keyword | ast.UnaryOp))
    if is_access(outer) and isinstance(outer, ast.Call):
        arguments = arguments_of(outer)
        if node is arguments.get("value", arguments.get("val")) and not is_constant(node):
            yield f"{bracketed(node)} * {_SLIGHTLY}"
        if node in ast.walk(arguments.get("other", ast.Pass())):
            return
    match outer:
        case ast.Call(args=[ast.List() | ast.Tuple(), tile]) if called(outer) == "store" and node is tile:
            yield f"{bracketed(node)} * {_SLIGHTLY}"
    match node:
        case ast.Constant(bool() | str() | None):
            pass
        case ast.Constant(int(value)) if called(outer) not in ("arange", "max", "min", "sum"):
            yield str(value + 1)
        case ast.Constant(float(value)):
            yield "1.0" if value == 0 else "0.0" if value >= _HUGE else f"{value * _SLIGHTLY:.6g}"
        case ast.Call() if is_constant(node):
            yield "0.0"
        case ast.Name(name) if name in site.source.floats:
            yield f"{name} * {_SLIGHTLY}"


def _max_not_subtracted(site: Site) -> Changes:
    if called(site.node) == "max" and site.roles.exponentiates and site.node not in site.roles.addresses:
        yield f"{site.source.language}.zeros_like({bracketed(site.node)})"


def _cut_short(site: Site) -> Changes:
    match node := site.node:
        case ast.Call(args=[count, size]) if called(node) == "cdiv":
            yield f"{bracketed(count)} // {bracketed(size)}"
        case ast.Call(args=[*bounds]) if called(node) in ("range", "static_range") and bounds:
            at, step = min(len(bounds) - 1, 1), bounds[2] if len(bounds) > 2 else ast.Constant(1)
            yield edited(node, args=[*bounds[:at], ast.BinOp(bounds[at], ast.Sub(), step), *bounds[at + 1 :]])
        case ast.Compare(counter, _, [end]) if growth := _step_of(site):
            yield f"{bracketed(counter)} < {bracketed(end)} - {bracketed(growth)}"


FAULTS: dict[str, Callable[[Site], Changes]] = {
    "a mask dropped": accesses.mask_dropped,
    "off by one": _off_by_one,
    "a wrong other": accesses.wrong_other,
    "a stride taken as 1": accesses.stride_is_one,
    "a stride swapped": accesses.stride_swapped,
    "precision narrowed": _narrowed,
    "= for +=": _not_accumulated,
    "the max not subtracted": _max_not_subtracted,
    "a loop cut short": _cut_short,
    "an atomic made plain": accesses.atomic_made_plain,
    "a store dropped": accesses.store_dropped,
    "an operator changed": _operator_changed,
    "a constant changed": _constant_changed,
}
