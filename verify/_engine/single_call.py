"""Judges one call on the user's own tensors, for `kv.compare` and `kv.assert_matches`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from kverify._core.names import unknown
from kverify._core.results import CheckResult, Problem
from kverify._describe import declarations
from kverify._describe.arguments import read_argument
from kverify._describe.calls import plan_calls, require_function
from kverify._describe.constructors import plan_construction
from kverify._describe.inheritance import merge_settings, op_settings
from kverify._describe.pair import Pair, make_pair
from kverify._describe.settings import Settings, SettingsDict, read_settings
from kverify._describe.shapes import Shape, axes_of
from kverify._describe.signatures import function_name, positional_names
from kverify._engine import messages
from kverify._engine.hints import blamed, precision_hints
from kverify._engine.known_faults import Failure
from kverify._engine.prepared_case import CaseVerdict, run_case
from kverify._engine.result_builder import ResultBuilder
from kverify._engine.too_weak import single_call_weaknesses
from kverify._execute.recompiles import releasing_recompiles
from kverify._inputs.case import Case
from kverify._inputs.layouts import Geometry
from kverify._inputs.modules import require_distinct_names, validate_weight_names
from kverify._inputs.pairing import pair_modules
from kverify._inputs.second_order import with_directions
from kverify._inputs.tensors import Inputs, InputTensor, contiguous_input, convert_leaves
from kverify._torch.dtypes import SWEPT_DTYPES, as_bytes
from kverify._torch.global_state import keeping_random_states
from kverify._torch.modules import MODULES, ROLES, ModuleArg, module_class, state_of
from kverify._torch.trees import leaves
from kverify.errors import DescriptionError, KverifyError, OracleError, UnsupportedError

_ALIGNMENT = 256  # bytes
_SWEEP_SETTINGS = ("args", "dims", "condition", "dtypes", "layouts", "values", "steps", "examples", "skip")


def compare_call(
    path: str,
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    kwargs: Mapping[str, Any] | None,
    given: Mapping[str, Any],
) -> tuple[CheckResult, KverifyError | None]:
    """The result of one call that is written in `path`, and the error if it could not be judged."""
    __tracebackhide__ = True
    try:
        with torch.inference_mode(False):
            pair, copies, device = _prepare(kernel, reference, inputs, kwargs or {}, given)
            return _judge(f"{path}::{function_name(kernel)}", pair, copies, device)
    except DescriptionError as error:
        raise DescriptionError(*error.args) from error.__cause__


def _prepare(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Any,
    kwargs: Mapping[str, Any],
    given: Mapping[str, Any],
) -> tuple[Pair, Inputs, str]:
    """Validate a call, and return its pair, copies of its inputs, and their device."""
    require_function("kernel", kernel)
    require_function("reference", reference)
    if not isinstance(kwargs, Mapping):
        raise DescriptionError("kwargs must be a dict. Pass all positional arguments in one tuple.")
    settings = _settings(reference, given)
    positional = inputs if isinstance(inputs, tuple | list) else (inputs,)
    names = positional_names(reference, len(positional))
    arguments = dict(zip(names, positional, strict=True)) | dict(kwargs)
    tensors = [x for x in leaves(arguments, "").values() if isinstance(x, torch.Tensor)]
    if not tensors:
        raise DescriptionError(
            "kv.compare found no tensor among the inputs. Pass one, or a tuple of arguments."
        )
    if module_class(kernel) or module_class(reference):
        raise DescriptionError("kv.compare takes two instances of modules, not their classes.")
    shapes = _shapes(reference, arguments)
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        sizes |= shape.solve(arguments[name].shape)
    construction = plan_construction(kernel, reference, (), ())
    pair = make_pair(plan_calls(kernel, reference, names, list(kwargs)), settings, sizes, construction)
    copies = {name: _copy_all(tree, name, settings.checks_gradient(name)) for name, tree in arguments.items()}
    if isinstance(kernel, nn.Module) and isinstance(reference, nn.Module):
        copies |= _module_inputs(kernel, reference, settings, arguments)
        tensors += kernel.parameters()
    floats = [name for name, tree in arguments.items() if any(map(_is_float, leaves(tree, name).values()))]
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in SWEPT_DTYPES]
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
    case = Case(coarsest, sizes, compiled="compile_for" in given)
    device = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    made = with_directions(pair, Inputs(case, copies, tuple(floats), axes=_axes(settings, shapes, arguments)))
    if settings.grad_order > 1 and not made.directions:
        raise DescriptionError("grad_order=2 differentiates the gradients, and no input requires one.")
    return pair, made, device


def _copy(tensor: torch.Tensor, checks_gradient: bool) -> InputTensor:
    """A tensor's values on the CPU, with its strides and its distance from an aligned address."""
    if tensor.dtype == torch.float64 or tensor.is_complex() or tensor.layout != torch.strided:
        raise DescriptionError(
            f"kv.compare takes dense real tensors up to float32, not {tensor.layout} {tensor.dtype}: "
            "the float64 reference must be more exact than the kernel."
        )
    geometry = Geometry(tensor.stride(), int(tensor.storage_offset()) % (_ALIGNMENT // tensor.itemsize))
    values = tensor.detach().to("cpu", copy=True).contiguous()
    return InputTensor(values, geometry, tensor.requires_grad and checks_gradient)


def _copy_all(tree: Any, name: str, checks_gradient: bool) -> Any:
    def copy_module(module: nn.Module) -> ModuleArg:
        return ModuleArg(module, {key: _copy(x, checks_gradient) for key, x in state_of(module).items()})

    return convert_leaves(tree, name, lambda x: _copy(x, checks_gradient), copy_module)


def _module_inputs(
    kernel: nn.Module, reference: nn.Module, settings: Settings, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """The two modules and copies of their weights. Where both have a weight, the kernel's values win."""
    modules = pair_modules(kernel, reference, settings.weights)
    state: dict[str, torch.Tensor] = {}
    for role in ROLES:
        keys = modules.names(role)
        state |= {keys[name]: x for name, x in state_of(getattr(modules, role)).items()}
    validate_weight_names(modules, settings, arguments)
    weights = {
        name: _copy(x, settings.checks_gradient(name))
        if isinstance(x, nn.Parameter)
        else contiguous_input(x.detach().to("cpu", copy=True))
        for name, x in state.items()
    }
    return {MODULES: modules, **require_distinct_names(weights, arguments)}


def _settings(reference: Callable[..., Any], given: Mapping[str, Any]) -> Settings:
    for name in given:
        if name in _SWEEP_SETTINGS:
            raise DescriptionError(
                f"{name} is a setting of a sweep, and kv.compare judges one call. Use kv.check."
            )
        if name not in SettingsDict.__annotations__:
            known = [each for each in SettingsDict.__annotations__ if each not in _SWEEP_SETTINGS]
            advice = f"If it is an argument of the kernel, pass kwargs={{{name!r}: ...}}."
            raise DescriptionError(f"{unknown('setting', name, known)} {advice}")
    inherited = {name: value for name, value in op_settings(reference).items() if name not in _SWEEP_SETTINGS}
    return read_settings(merge_settings(inherited, given))


def _shapes(reference: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Shape]:
    """An op's shapes, which give the sizes that the functions in its settings may ask for."""
    return {
        name: shape
        for name, spec in op_settings(reference).get("args", {}).items()
        if (shape := read_argument(name, spec).shape) and isinstance(arguments.get(name), torch.Tensor)
    }


def _axes(
    settings: Settings, shapes: Mapping[str, Shape], arguments: Mapping[str, Any]
) -> dict[str, dict[str, int]]:
    if settings.independent and not shapes:
        raise DescriptionError("independent names dims, so the reference must be a kv.op with shapes.")
    ranks = {name: arguments[name].ndim for name in shapes}
    return {dim: axes_of(dim, shapes, ranks) for dim in settings.independent}


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and as_bytes(value).is_floating_point()


def _run_conclusively(pair: Pair, inputs: Inputs, device: str) -> CaseVerdict:
    """Run the call. Where zeros would pass as `eager`, a kernel can still pass by meeting `fused`."""
    verdict = run_case(pair, inputs, device)
    loose = [name for name, each in verdict.tensors.items() if each.is_inconclusive and each.bound == "eager"]
    if not loose:
        return verdict
    settings = replace(pair.settings, precision={**pair.settings.precision, **dict.fromkeys(loose, "fused")})
    tighter = run_case(replace(pair, settings=settings), inputs, device).tensors
    passed = {name: tighter[name] for name in loose if name in tighter and not tighter[name].finding}
    return replace(verdict, tensors=verdict.tensors | passed)


@keeping_random_states()
@releasing_recompiles()
def _judge(name: str, pair: Pair, inputs: Inputs, device: str) -> tuple[CheckResult, KverifyError | None]:
    declared = list(declarations.of_settings(pair.settings))
    builder = ResultBuilder(name, inputs.case.dtype, pair, device, declared)

    def describe(failure: Failure) -> Problem:
        def passes(other: Pair) -> bool:
            return all(each.key != failure.finding.key for each in run_case(other, inputs, device).findings)

        hints = list(precision_hints(pair, failure, passes))
        return messages.problem(builder.title, builder.remarked(blamed(failure)), hints=hints)

    error = None
    try:
        builder.add(inputs, _run_conclusively(pair, inputs, device))
    except (OracleError, UnsupportedError) as raised:
        error = raised
    problem = messages.error_problem(builder.title, error) if error else builder.nothing_compared()
    weaknesses = [*single_call_weaknesses(builder.tally), *builder.known.absent(1)]
    return builder.result(describe, weaknesses, problem), error
