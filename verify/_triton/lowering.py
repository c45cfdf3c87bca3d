"""Lowers a call to Triton's IR with Triton's own front end, and caches the result."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import triton

from kverify._triton.binding import Call, backend_for
from kverify._triton.identity import digest_of
from kverify._triton.internals import LIBRARY, get_cache_manager, ir, passes
from kverify._triton.machine.ir import Op, parse_functions
from kverify._triton.machine.kernel import Kernel
from kverify._triton.rejection import rejections
from kverify._triton.statements import Source, Statement, reading
from kverify._triton.stock import front_end_restored

_CACHE_FILE = "kverify.json"
_UNVERIFIABLE = "kverify.unverifiable"


@dataclass(frozen=True, eq=False)
class Lowered:
    name: str
    key: str
    ir: str
    entry: str
    statements: tuple[Statement, ...]
    sources: tuple[Source, ...]  # of the kernel and of the helpers that it calls
    named_by_address: tuple[Any, ...]  # kept alive, so that nothing else takes their place in a key

    @cached_property
    def functions(self) -> dict[str, Op]:
        return parse_functions(self.ir, LIBRARY)

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel(self.name, self.functions, self.entry)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.functions)


_lowered: dict[tuple[int, str], Lowered] = {}
_passing: list[str] = []  # the texts of functions that are wanted only for now


def lower(call: Call) -> Lowered:
    key = (id(call.function), call.key)
    if key not in _lowered:
        output = _front_end_output(call)
        _lowered[key] = Lowered(
            call.function.__name__,
            call.key,
            output["ir"],
            output["entry"],
            tuple(Statement(**fields) for fields in output["statements"]),
            tuple(Source(**{**fields, "floats": tuple(fields["floats"])}) for fields in output["sources"]),
            (call.function, call.specialisation),
        )
    return _lowered[key]


@contextmanager
def unstored(text: str) -> Iterator[None]:
    """What is lowered from a function with this text stays off the disk, and is forgotten after the block."""
    _passing.append(text)
    try:
        yield
    finally:
        for key in [key for key, lowered in _lowered.items() if _is_passing(lowered.sources)]:
            del _lowered[key]
        _passing.pop()


def _is_passing(sources: Iterable[Source]) -> bool:
    return any(source.text in _passing for source in sources)


@cache
def _toolchain() -> str:
    sources = [Path(__file__).with_name(name).read_text() for name in ("lowering.py", "statements.py")]
    return f"{triton.__version__} {LIBRARY} {sources}"


def _front_end_output(call: Call) -> Any:
    """By way of Triton's cache on disk, which is only ever a shortcut."""
    store = None
    if " at 0x" not in call.key:
        with suppress(OSError, ValueError):
            store = get_cache_manager(hashlib.sha256((_toolchain() + call.key).encode()).hexdigest())
            if path := store.get_file(_CACHE_FILE):
                return json.loads(Path(path).read_text())
            if _passing:
                Path(store.cache_dir).rmdir()  # which Triton has just made, and nothing may come into
    with front_end_restored(), rejections(call.function, "a GPU"), reading() as seen:
        module = _make_ir(call)
    output = {
        "entry": module.get_entry_func_name(),
        "ir": _generic_form(module),
        "statements": [asdict(statement) for statement in seen.statements.values()],
        "sources": [asdict(source) for source in seen.sources],
    }
    if store is not None and not seen.foreign_namespace and not _is_passing(seen.sources):
        with suppress(OSError):
            store.put(json.dumps(output), _CACHE_FILE, binary=False)
    return output


def _make_ir(call: Call) -> Any:
    backend, context = backend_for(call.target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    source, options = call.source(aligned=False)
    hooks = backend.get_codegen_implementation(options)
    module = source.make_ir(call.target, options, hooks, backend.get_module_map(), context)
    _simplify(module)
    return module


def _simplify(module: Any) -> None:
    """The passes that a GPU build starts with, less those that only help the GPU."""
    manager = ir.pass_manager(module.context)
    passes.common.add_inliner(manager)
    if hasattr(passes.ttir, "add_rewrite_tensor_pointer"):  # block pointers, until Triton 3.7
        passes.ttir.add_rewrite_tensor_pointer(manager)
    passes.common.add_canonicalizer(manager)
    passes.ttir.add_combine(manager)
    passes.common.add_cse(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "kverify")


def _generic_form(module: Any) -> str:
    """MLIR prints every op in one regular form if the module is invalid. Triton has no switch for it."""
    builder = ir.builder(module.context)
    signature = builder.get_function_ty([], [])
    function = builder.get_or_insert_function(module, _UNVERIFIABLE, signature, "private", False)
    module.push_back(function)
    function.add_entry_block()
    return str(module.str())
