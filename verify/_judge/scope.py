"""Which elements of a case are judged: not those that the check leaves out, or that have no defined value."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from kverify._core.names import GRAPHED, SECOND, argument_of
from kverify._inputs.tensors import Inputs
from kverify._oracle.expected import Expected
from kverify._torch.dtypes import is_fp8
from kverify.errors import OracleError

Masks = dict[str, torch.Tensor]
Tensors = Mapping[str, torch.Tensor | None]

# With all finite inputs below this, an infinity in the result is meant, like the lse of an empty row. With
# larger ones it may be float64's own overflow, or the logarithm of its underflow.
_ORDINARY = 20
_NUDGE = 1e-9  # relative: enough to move the inputs off a tie


@dataclass(frozen=True)
class Scope:
    """The elements of a case that are not judged, by tensor."""

    gradients: bool  # whether the backward pass is judged at all
    unspecified: Masks  # by the check's own `where`
    undefined: Masks = field(default_factory=dict)  # NaN or an overflow, which must still be written
    # Whether the backward pass meets a NaN or an infinity, which a correct kernel may spread further.
    spreads: bool = False
    second_spreads: bool = False  # the same for the passes that give second derivatives

    def ignored(self, name: str) -> torch.Tensor | None:
        masks = [each[name] for each in (self.unspecified, self.undefined) if name in each]
        return masks[0] | masks[-1] if masks else None


def scope_of(expected: Expected) -> Scope | None:
    """The scope. None if the float64 result is NaN, overflows its dtype or comes from an undefined step."""
    if expected.rests_on_nan:
        return None
    inputs = expected.inputs
    unspecified = {name: ~mask for name, mask in expected.masks.items()}
    outputs = {
        name: exact
        for name, exact in _specified(expected.outputs, unspecified).items()
        if not _fits(exact, _output_dtype(expected, name))
    }
    has_nan = any(exact.isnan().any() for exact in outputs.values())
    if has_nan and not inputs.has_nan:
        return None
    if not all(_fits(exact.nan_to_num(0, 0, 0), _output_dtype(expected, n)) for n, exact in outputs.items()):
        return None
    # What a gradient is at a NaN depends on how each comparison is spelled.
    gradients = {} if has_nan else out_of_range_gradients(expected.gradients, inputs, unspecified)
    meant = _exact_infinities(expected, outputs | gradients)
    undefined = {name: ~exact.isfinite() & ~meant[name] for name, exact in outputs.items()}
    undefined |= {
        name: out_of_range(exact, gradient_dtype(name, inputs)) & ~meant[name]
        for name, exact in gradients.items()
    }
    undefined = {name: mask for name, mask in undefined.items() if mask.any()}
    first = [name for name in (*gradients, *undefined) if not name.startswith((f"{GRAPHED}.", f"{SECOND}."))]
    spreads = bool(first) or expected.backward_made_nan
    scope = Scope(not has_nan, unspecified, undefined, spreads, bool(gradients) or expected.any_pass_made_nan)
    is_all_ignored = any((mask := scope.ignored(name)) is not None and mask.all() for name in outputs)
    return None if is_all_ignored else scope


def nan_from_finite(expected: Expected) -> list[str]:
    """The results in which the reference gives NaN, or casts one, though its inputs are finite."""
    if expected.inputs.has_nan or expected.inputs.has_infinity:
        return []
    unspecified = {name: ~mask for name, mask in expected.masks.items()}
    for tensors in (expected.outputs, expected.gradients):
        found = [name for name, exact in _specified(tensors, unspecified).items() if exact.isnan().any()]
        if found or expected.rests_on_nan:
            return found or list(expected.outputs)
    return []


def nan_survives_nudge(expected: Expected, gradient: str) -> bool:
    """Whether a gradient's NaN stays when the inputs are nudged, and comes from no NaN output."""
    if any(exact.isnan().any() for exact in expected.outputs.values()):
        return False
    generator = torch.Generator().manual_seed(0)
    values = {name: tensor.values for name, tensor in expected.inputs.tensors.items()}
    for name, x in values.items():
        if x.is_floating_point():
            noise = torch.rand(x.shape, generator=generator, dtype=torch.float64)
            values[name] = x.double() + _NUDGE * noise * (x.double().abs() + (x == 0))
    with suppress(OracleError):
        nudged, exact = expected.nudged(values)[1].get(gradient), expected.gradients[gradient]
        return nudged is not None and exact is not None and bool((nudged.isnan() & exact.isnan()).any())
    return False


def gradient_dtype(name: str, inputs: Inputs) -> torch.dtype:
    source = inputs.tensors.get(argument_of(name))  # None for a derivative by an upstream gradient
    return inputs.case.dtype if source is None else source.values.dtype


def out_of_range_gradients(gradients: Tensors, inputs: Inputs, unspecified: Masks) -> dict[str, torch.Tensor]:
    """The gradients with an element that their dtype cannot hold as a finite number."""
    specified = _specified(gradients, unspecified)
    return {
        name: exact for name, exact in specified.items() if not _fits(exact, gradient_dtype(name, inputs))
    }


def out_of_range(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The elements that are NaN, or too large for the dtype."""
    return ~(exact.abs() <= torch.finfo(dtype).max)


def _specified(tensors: Tensors, unspecified: Masks) -> dict[str, torch.Tensor]:
    """The float tensors, with zeros where they are unspecified."""
    return {
        name: exact.double().masked_fill(unspecified[name], 0) if name in unspecified else exact.double()
        for name, exact in tensors.items()
        if exact is not None and (exact.dtype == torch.float64 or is_fp8(exact.dtype))
    }


def _output_dtype(expected: Expected, name: str) -> torch.dtype:
    if is_fp8(own := expected.outputs[name].dtype):
        return own
    if name in expected.returned:
        return expected.pair.settings.output(name).dtype or expected.inputs.case.dtype
    return expected.inputs.tensors[name].values.dtype


def _fits(exact: torch.Tensor, dtype: torch.dtype) -> bool:
    if exact.numel() == 0 or not dtype.is_floating_point:
        return True
    return float(exact.abs().max()) <= torch.finfo(dtype).max * (1 + _NUDGE)  # x / (x / 448) may be above 448


def _exact_infinities(expected: Expected, results: Mapping[str, torch.Tensor]) -> Masks:
    """The infinities that are no overflow: they stay when large inputs are made small, and bits are dropped.

    The second rules out an infinite input times a factor that a correct kernel may round to zero. Nor is
    one meant that was multiplied element by element: `(x - mean) * w` may as well be `x * w - mean * w`.
    """
    meant = {name: exact.isinf() & (not expected.scales_infinity) for name, exact in results.items()}
    if not any(mask.any() for mask in meant.values()):
        return meant
    reruns: list[Tensors] = []
    values = {name: tensor.values for name, tensor in expected.inputs.tensors.items()}
    if large := {name: _squashed(x) for name, x in values.items() if _is_large(x)}:
        try:
            outputs, gradients = expected.nudged(values | large)
        except OracleError:
            return {name: torch.zeros_like(mask) for name, mask in meant.items()}
        reruns.append(outputs | gradients)
    if expected.inputs.has_infinity:
        reruns.append(expected.native_outputs())
    for rerun in reruns:
        for name, exact in results.items():
            if (seen := rerun.get(name)) is not None and seen.shape == exact.shape:
                meant[name] &= seen.double() == exact
    return meant


def _is_large(x: torch.Tensor) -> bool:
    return x.is_floating_point() and bool((x.float().nan_to_num(0, 0, 0).abs() >= _ORDINARY).any())


def _squashed(x: torch.Tensor) -> torch.Tensor:
    """The values moved to within 1, with their signs, zeros, order and infinities kept."""
    x = x.double()
    return torch.where(x.isinf(), x, x / (1 + x.abs()))
