"""Faults in loads, stores and atomics, and in their masks and strides."""

import ast

from kverify._mutate.roles import arguments_of, called, is_access
from kverify._mutate.sites import Changes, Site, bracketed, edited, is_constant

_POSITIONAL = ("pointer", "value", "val")


def _access(call: ast.Call, arguments: dict[str, ast.expr]) -> ast.AST:
    keywords = [ast.keyword(key, value) for key, value in arguments.items() if key not in _POSITIONAL]
    return edited(call, args=[arguments[key] for key in _POSITIONAL if key in arguments], keywords=keywords)


def mask_dropped(site: Site) -> Changes:
    match node := site.node:
        case ast.Call() if is_access(node):
            arguments = arguments_of(node)
            for dropped in (("mask", "other"), ("boundary_check", "padding_option")):
                if dropped[0] in arguments:
                    yield _access(node, {key: x for key, x in arguments.items() if key not in dropped})
        case ast.Call(args=[_, kept, other]) if called(node) == "where":
            yield other if is_constant(kept) and not is_constant(other) else kept
        case ast.BinOp(left, ast.BitAnd(), right) | ast.BoolOp(ast.And(), [left, right]):
            yield from (part for part in (left, right) if not is_constant(part))
        case ast.BoolOp(ast.And(), parts):
            yield from (edited(node, values=[x for x in parts if x is not dropped]) for dropped in parts)
        case ast.AugAssign(target, ast.BitAnd(), right) if not is_constant(right):
            yield from ("pass", f"{ast.unparse(target)} = {bracketed(right)}")


def wrong_other(site: Site) -> Changes:
    node = site.node
    if isinstance(node, ast.Call) and is_access(node) and "other" in (arguments := arguments_of(node)):
        wrong = {"0": "1", "0.0": "-float('inf')"}.get(ast.unparse(arguments["other"]), "0")
        yield _access(node, arguments | {"other": ast.parse(wrong, mode="eval").body})
    if isinstance(node, ast.Constant) and getattr(site.roles.parents[node], "arg", "") == "padding_option":
        yield repr("zero" if node.value == "nan" else "nan")


def stride_is_one(site: Site) -> Changes:
    if site.node in site.roles.strides:
        yield "1"


def stride_swapped(site: Site) -> Changes:
    """For another in the same statement, or else for the one that is used next."""
    node, roles = site.node, site.roles
    if node in roles.strides:
        at = roles.strides.index(node)
        others = [x for x in roles.strides[at:] + roles.strides[:at] if bracketed(x) != bracketed(node)]
        beside = [x for x in others if roles.statement_of(x) is roles.statement_of(node)]
        yield from (beside or others)[:1]


def store_dropped(site: Site) -> Changes:
    if isinstance(site.node, ast.Expr) and called(site.node.value).startswith(("store", "atomic_")):
        yield "pass"


_COMBINED = {"add": "{old} + {new}", "max": "{tl}.maximum({old}, {new})", "min": "{tl}.minimum({old}, {new})"}


def atomic_made_plain(site: Site) -> Changes:
    node, tl = site.node, site.source.language
    if not isinstance(node, ast.Call) or not called(node).startswith("atomic_"):
        return
    match node:
        case ast.Call(ast.Attribute() as method, [ast.List() | ast.Tuple(), _]):  # through a descriptor
            yield edited(node, func=edited(method, attr="store"))
        case ast.Call(args=[lock, _, _, *_]) if called(node) == "atomic_cas":
            yield f"{tl}.load({bracketed(lock)})"
        case _ if is_access(node) and "val" in (arguments := arguments_of(node)):
            given = {key: bracketed(x) for key, x in arguments.items()}
            pointer, mask = given["pointer"], f", {given['mask']}" if "mask" in given else ""
            old, values = f"{tl}.load({pointer}{mask})", [given["val"]]
            if combined := _COMBINED.get(called(node).removeprefix("atomic_")):
                values.append(combined.format(old=old, new=given["val"], tl=tl))
            is_used = not isinstance(site.roles.parents[node], ast.Expr)
            for store in (f"{tl}.store({pointer}, {value}{mask})" for value in values):
                yield f"({old}, {store})[0]" if is_used else store
