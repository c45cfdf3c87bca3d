"""What of a case can be held against the kernel."""

from dataclasses import dataclass

import torch

from kverify._oracle.expected import Expected
from kverify._sweep.placing import Inputs

# With all inputs below this, an infinity in the result is meant, like the lse of an empty row. With larger
# ones it may be float64's own overflow.
_ORDINARY = 20


@dataclass(frozen=True)
class Scope:
    gradients: bool
    ignored: dict[str, torch.Tensor]


def scope_of(expected: Expected) -> Scope | None:
    """None where the float64 result is NaN, or overflows the dtype that must hold it."""
    inputs, settings = expected.inputs, expected.pair.settings
    ignored = {name: ~mask for name, mask in expected.masks.items()}

    def specified(name: str, exact: torch.Tensor) -> torch.Tensor:
        return exact.masked_fill(ignored[name], 0) if name in ignored else exact

    finite = True
    for name, output in expected.outputs.items():
        if output.dtype != torch.float64:
            continue
        exact = specified(name, output)
        own = settings.output(name).dtype if name in expected.returned else inputs.tensors[name].values.dtype
        if fits(exact, own or inputs.case.dtype):
            continue
        floats = [
            placed.values.float() for placed in inputs.tensors.values() if placed.values.is_floating_point()
        ]
        poisoned = any(bool(values.isnan().any()) for values in floats)
        if (bool(exact.isnan().any()) and not poisoned) or not fits(
            exact.nan_to_num(0, 0, 0), own or inputs.case.dtype
        ):
            return None
        finite = False
        if poisoned or not all(bool((values.abs() < _ORDINARY).all()) for values in floats):
            ignored[name] = ignored.get(name, False) | ~exact.isfinite()
            if bool(ignored[name].all()):
                return None
    gradients = finite and all(
        gradient_fits(name, specified(name, exact), inputs)
        for name, exact in expected.gradients.items()
        if exact is not None
    )
    return Scope(gradients, ignored)


def gradient_fits(name: str, exact: torch.Tensor | None, inputs: Inputs) -> bool:
    return exact is None or fits(exact, inputs.tensors[name.removeprefix("grad.")].values.dtype)


def fits(exact: torch.Tensor, dtype: torch.dtype) -> bool:
    return (
        exact.numel() == 0
        or not dtype.is_floating_point
        or float(exact.abs().max()) <= torch.finfo(dtype).max
    )
