"""Puts a kernel's source, the inputs of a case and its expected results into one Python file."""

import base64
import os
import textwrap
import zlib
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import torch

from kverify._core.locations import Origin
from kverify._core.names import SAVED
from kverify._describe.calls import CallPlan
from kverify._describe.description import Description
from kverify._describe.signatures import POSITIONAL, autograd_class, parameters
from kverify._discover.targets import find_check
from kverify._engine.prepared_case import PreparedCase
from kverify._execute.kernel_choices import with_choices
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case, decode, encode
from kverify._inputs.second_order import differentiates_upstream
from kverify._inputs.tensors import InputTensor, OutBuffer
from kverify._judge.scope import scope_of
from kverify._oracle.draws import Draws, drawing
from kverify._oracle.expected import Expected
from kverify._report.formatting import printable
from kverify._script.kernel_source import source_of
from kverify._script.pickled_modules import pickled
from kverify._script.tolerances import limits_of
from kverify._torch.budget import Budget, Meter, OverBudget
from kverify._torch.devices import choose_device
from kverify._torch.modules import MODULES, ModuleArg, module_class
from kverify._torch.trees import leaves
from kverify.errors import KverifyError, UsageError

_MARK = "# Written by `kverify replay --script`."
_IMPORTS = ("base64", "contextlib", "sys", "zlib", "torch")  # what the template uses
_FOR_MODULES = ("io", "pickle")
_LARGEST = Budget(2**20)
_READABLE = 256  # elements, up to which a tensor is written as numbers


def write_script(path: str, name: str, case: str, message: str, cause: str | None = None) -> None:
    """Write one case of a check to `path`. `cause` is that of its failure, if all its findings have one.

    Only then is the kernel run, since another case may kill its process.
    """
    entry = find_check(name)
    if isinstance(entry.check, BaseException) or entry.description is None:
        raise UsageError("no script is written, since the check is broken.")
    target = Path(path)
    try:
        if os.path.lexists(target) and not (target.is_file() and _is_ours(target)):
            raise UsageError(f"no script is written, since {path} exists and is no such script.")
        text = _render(entry.description, entry.check.origin, decode(case), message)
        if cause is not None:
            _require_visible(entry.description, decode(case), cause)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OverBudget:
        raise UsageError("no script is written, since the case has more than 2^20 elements.") from None
    except UsageError:
        raise
    except (KverifyError, OSError) as error:
        raise UsageError(f"no script is written: {error}") from None


def _require_visible(description: Description, case: Case, cause: str) -> None:
    """Refuse a failure that shows only beside an unrounded run. A script makes none, and would pass."""
    pair, device = description.pair, choose_device(None)
    prepared = PreparedCase(
        pair, with_choices(pair, build_inputs(description, case), device), device, _LARGEST
    )
    if not prepared.shows_without_formula():
        way_out = (
            f"Try {encode(replace(case, dtype=torch.float32))}" if cause == "formula" else "Use the replay"
        )
        raise UsageError(
            f"no script is written: one would pass, since this fault in the {cause} shows only beside a run "
            f"without roundings. {way_out}."
        )


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MARK)) in (_MARK.encode(), b"")


def _render(description: Description, origin: Origin, case: Case, message: str) -> str:
    pair, settings = description.pair, description.settings
    if settings.kernel_backward is not None:
        raise UsageError("no script is written: one cannot hold a kernel_backward.")
    if case.earlier_calls or case.interleaved or case.has_steps:
        raise UsageError("no script is written: one holds a single call, and this case makes several.")
    inputs = build_inputs(description, case, _LARGEST)
    if inputs.directions and settings.inplace:
        raise UsageError("no script is written: one cannot take second derivatives beside `inplace`.")
    if sum(tensor.values.numel() for tensor in inputs.tensors.values()) > _LARGEST.elements:
        raise OverBudget
    if any(tensor.padding is not None and tensor.padding.any() for tensor in inputs.tensors.values()):
        raise UsageError("no script is written: one cannot hold the NaN in this case's padding.")
    modules = {
        path: pickled(leaf, path)
        for name, tree in inputs.arguments.items()
        for path, leaf in leaves(tree, name, into_modules=False).items()
        if isinstance(leaf, ModuleArg)
    }
    source = source_of(pair.kernel.function, origin, [x for each in modules.values() for x in each.named])
    call, constructor = _call(pair.kernel, inputs.arguments), ""
    if pair.construction is not None and module_class(pair.kernel.function) is not None:
        known = {"dtype": case.dtype, **pair.defaults, **case.sizes, **inputs.arguments}
        constructor = f"({_call(pair.construction.kernel, known)})"
    weights = inputs.arguments[MODULES].names("kernel") if pair.construction else {}
    held = {name: x for name, x in inputs.given.items() if not name.startswith("reference.") or not weights}
    with drawing(draws := Draws(case.seed)):
        expected = Expected(pair, inputs, torch.device("cpu"), Meter(_LARGEST))
    if draws.made:
        raise UsageError("no script is written: one holds expected values, and this reference is random.")
    if (scope := scope_of(expected)) is None:
        raise UsageError("no script is written, since this case has no finite float64 result.")
    imports = source.imports | {
        f"import {module}" for module in (*_IMPORTS, *(_FOR_MODULES if modules else ()))
    }
    template = resources.files("kverify._script").joinpath("script.py.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    given = [*held, *(f"grad.{name}" for name in expected.upstream)]
    results = {*inputs.buffers, *expected.outputs}
    functions = {"data": _data, "packed": _packed, "placement": _placement, "repr": repr}
    return environment.from_string(template, globals=functions).render(
        mark=_MARK,
        message=[line.rstrip() for line in printable(message).splitlines()],
        imports=sorted(imports, key=lambda line: ("__future__" not in line, line.startswith("from"), line)),
        source=source,
        call=call,
        case=case,
        constructor=constructor,
        weights=weights,
        modules=modules,
        buffers={buffer.result: name for name, buffer in inputs.buffers.items()},
        inputs=held,
        writable=[name for name in given if settings.may_write(name) or name in results],
        upstream=expected.upstream if scope.gradients else {},
        passes=1 if any(map(settings.may_write, [*inputs.tensors, *expected.outputs, SAVED])) else 2,
        limits=limits_of(expected, scope),
        directions=inputs.directions if scope.gradients else {},
        differentiates_upstream=differentiates_upstream(inputs),
    )


def _call(call: CallPlan, arguments: Mapping[str, Any]) -> str:
    values = [_literal(arguments[name], name) for name in call.positional]
    keywords = {name: _literal(value, name) for name, value in call.defaults.items()}
    keywords |= {name: _literal(arguments[name], name) for name in call.keywords}
    if autograd_class(call.function) is not None:  # `apply` takes no keywords
        for name, parameter in list(parameters(call.function, *POSITIONAL).items())[len(values) :]:
            if keywords:
                values.append(keywords.pop(name, "") or _literal(parameter.default, name))
    return ", ".join([*values, *(f"{name}={value}" for name, value in keywords.items())])


def _literal(value: Any, name: str) -> str:
    if isinstance(value, InputTensor | OutBuffer):
        return f"given[{name!r}]"
    if isinstance(value, ModuleArg):
        return f"modules[{name!r}]"
    if type(value) in (list, tuple):
        items = "".join(f"{_literal(item, f'{name}.{i}')}, " for i, item in enumerate(value)).rstrip()
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, Mapping):
        pairs = (f"{key!r}: {_literal(item, f'{name}.{key}')}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if type(value) in (bool, int, float, str, type(None), torch.dtype):
        return repr(value)
    raise UsageError(f"no script is written: one cannot hold {name}, which is no tensor and no plain value.")


def _data(values: torch.Tensor) -> str:
    flat = values.detach().flatten().contiguous()
    if len(flat) <= _READABLE:
        lines = textwrap.wrap(repr(flat.tolist()), 96, break_on_hyphens=False)
    else:
        lines = _packed(flat.view(torch.uint8).numpy().tobytes())
    indent = "\n" + " " * 16
    body = indent + indent.join(lines) if len(lines) > 1 or len(lines[0]) > 50 else " " + lines[0]
    return f"data({tuple(values.shape)}, {values.dtype},{body})"


def _packed(data: bytes) -> list[str]:
    """Compressed bytes, as the lines of one string literal."""
    text = base64.b64encode(zlib.compress(data)).decode()
    return [repr(text[start : start + 96]) for start in range(0, len(text), 96)]


def _placement(tensor: InputTensor) -> str:
    where = f"strides={tensor.geometry.strides}, offset={tensor.geometry.offset}"
    return f"{_data(tensor.values)},\n{' ' * 12}{where}"
