"""Lowers a call to Triton's IR with Triton's own front end, and caches the result."""

import ast
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import triton

from kverify._triton.binding import Call, backend_for
from kverify._triton.internals import LIBRARY, CodeGenerator, get_cache_manager, ir, passes
from kverify._triton.machine.ir import Line, parse_functions
from kverify._triton.machine.kernel import Kernel
from kverify._triton.patching import patched
from kverify._triton.rejection import rejections
from kverify._triton.stock import front_end_restored

_CACHE_FILE = "kverify.json"
_UNVERIFIABLE = "kverify.unverifiable"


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


@dataclass(frozen=True, eq=False)
class Lowered:
    kernel: Kernel
    statements: tuple[Statement, ...]
    call_values: list[Any] = field(repr=False)  # keeps alive the constants that the key names by address


_lowered: dict[str, Lowered] = {}


def lower(call: Call) -> Lowered:
    if call.key not in _lowered:
        stored = _stored(call)
        kernel = Kernel(call.function.__name__, parse_functions(stored["ir"], LIBRARY), stored["entry"])
        statements = tuple(Statement(**fields) for fields in stored["statements"])
        constants = [value for type_, value in call.specialisation if type_ == "constexpr"]
        _lowered[call.key] = Lowered(kernel, statements, constants)
    return _lowered[call.key]


@cache
def _toolchain() -> str:
    return f"{triton.__version__} {LIBRARY} {Path(__file__).read_text()}"


def _stored(call: Call) -> Any:
    """The front end's output, by way of Triton's cache on disk. That is only ever a shortcut."""
    if " at 0x" in call.key:
        return _run_front_end(call)
    store = None
    with suppress(OSError, ValueError):
        store = get_cache_manager(hashlib.sha256((_toolchain() + call.key).encode()).hexdigest())
        if path := store.get_file(_CACHE_FILE):
            return json.loads(Path(path).read_text())
    output = _run_front_end(call)
    if store is not None:
        with suppress(OSError):
            store.put(json.dumps(output), _CACHE_FILE, binary=False)
    return output


def _run_front_end(call: Call) -> dict[str, Any]:
    backend, context = backend_for(call.target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with front_end_restored(), rejections(call.function, "a GPU"), _statements_met() as statements:
        source, options = call.source(aligned=False)
        hooks = backend.get_codegen_implementation(options)
        module = source.make_ir(call.target, options, hooks, backend.get_module_map(), context)
        _simplify(module, context)
    return {
        "entry": module.get_entry_func_name(),
        "ir": _generic_form(module, context),
        "statements": [asdict(statement) for statement in statements.values()],
    }


def _simplify(module: Any, context: Any) -> None:
    """The passes that a GPU build starts with, less those that only help the GPU."""
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # block pointers, until Triton 3.7
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "kverify")


def _generic_form(module: Any, context: Any) -> str:
    """MLIR prints every op in one regular form if the module is invalid. Triton has no switch for it."""
    builder = ir.builder(context)
    signature = builder.get_function_ty([], [])
    function = builder.get_or_insert_function(module, _UNVERIFIABLE, signature, "private", False)
    module.push_back(function)
    function.add_entry_block()
    return str(module.str())


@contextmanager
def _statements_met() -> Iterator[dict[Line, Statement]]:
    """Collects the statements of each function that the front end enters, and notes those it lowers."""
    statements: dict[Line, Statement] = {}
    visit = CodeGenerator.visit

    def statement(generator: Any, node: ast.stmt, *, lowered: bool) -> tuple[Line, Statement]:
        body = getattr(node, "body", None)
        last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        line = Line(generator.file_name, generator.begin_line + node.lineno)
        return line, Statement(*line, generator.begin_line + last, lowered)

    def noting_visit(generator: Any, node: ast.AST | None) -> Any:
        if (
            isinstance(node, ast.stmt)
            and hasattr(node, "lineno")
            and not generator.file_name.startswith(LIBRARY)
        ):
            if isinstance(node, ast.FunctionDef):
                for inner in ast.walk(node):
                    if isinstance(inner, ast.stmt) and not isinstance(inner, ast.FunctionDef | ast.Pass):
                        statements.setdefault(*statement(generator, inner, lowered=False))
            else:
                statements.update([statement(generator, node, lowered=True)])
        return visit(generator, node)

    with patched([(CodeGenerator, "visit", noting_visit)]):
        yield statements
