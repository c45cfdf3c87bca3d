"""A kernel, its reference and their settings: all that is needed to judge one call."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from kverify._core.names import SAVED, SECOND, UPSTREAM, covers, unknown
from kverify._describe.calls import CallPlan, validate_by_name
from kverify._describe.constructors import Construction
from kverify._describe.inferred import Inferred
from kverify._describe.settings import ALL_TENSORS, Settings, names_in
from kverify._describe.signatures import defaults_of
from kverify.errors import DescriptionError


@dataclass(frozen=True)
class Pair:
    """The kernel's call, the reference's call and their settings."""

    kernel: CallPlan
    reference: CallPlan
    settings: Settings
    defaults: dict[str, Any]  # of the reference, which the user's small functions may ask for too
    construction: Construction | None = None  # if both are modules
    inferred: Inferred | None = None  # if the check was given examples


def make_pair(
    calls: tuple[CallPlan, CallPlan],
    settings: Settings,
    dims: Collection[str],
    construction: Construction | None,
) -> Pair:
    kernel, reference = calls
    defaults = defaults_of(reference.function)
    arguments = list(dict.fromkeys([*reference.positional, *reference.keywords, *kernel.keywords]))
    if construction is None:
        validate_tensor_names(settings, arguments)
        if settings.weights:
            raise DescriptionError(
                "the setting weights pairs the tensors of two modules, and these are none."
            )
    else:  # the names of their weights are known only once they are made
        kernel, reference = replace(kernel, role="kernel"), replace(reference, role="reference")
        arguments += construction.options
    _validate_functions(settings, list(dict.fromkeys([*dims, *arguments, *defaults, "dtype"])))
    return Pair(kernel, reference, settings, defaults, construction)


def validate_tensor_names(settings: Settings, arguments: list[str]) -> None:
    """Raise if a setting names a tensor that the pair does not have."""
    results = ["out", *(f"grad.{name}" for name in arguments)]
    results += [f"{SECOND}.{name}" for name in (*arguments, UPSTREAM)]
    uses: dict[str, tuple[Collection[str], list[str]]] = {
        "layouts": (settings.layouts, [*arguments, UPSTREAM]),
        "values": (settings.values, [*arguments, UPSTREAM]),
        "grad": (() if isinstance(settings.grad, bool) else names_in(settings.grad), arguments),
        "known_faults, for frozen": ([x for fault in settings.known_faults for x in fault.frozen], arguments),
        "precision": (settings.precision, [*results, "grad", SECOND, *arguments]),
        "outputs": (settings.outputs, [*results, *arguments]),
        "inplace": (settings.inplace, [*arguments, "out", UPSTREAM, SAVED]),
        "known_faults": (
            [fault.tensor for fault in settings.known_faults if fault.tensor],
            [*results, *arguments, "grad", SECOND, UPSTREAM, SAVED],
        ),
    }
    for setting, (names, known) in uses.items():
        for name in names:
            is_part = any(covers(whole, str(name)) for whole in known if whole not in ("grad", SECOND))
            if name != ALL_TENSORS and name not in known and not is_part:
                raise DescriptionError(f"in the setting {setting}: {unknown('tensor', name, known)}")


def _validate_functions(settings: Settings, scope: list[str]) -> None:
    for name, output in settings.outputs.items():
        if output.where is not None:
            validate_by_name(f"the `where` of {name}", output.where, scope)
        if output.judge is not None:
            validate_by_name(f"the judge of {name}", output.judge, [*scope, "got", "expected"])
    for fault in settings.known_faults:
        if fault.when is not None:
            validate_by_name(f"the `when` of the known fault {fault.reason!r}", fault.when, scope)
    for title, picture in settings.pictures.items():
        validate_by_name(f"the picture {title!r}", picture, scope)
    for name, count in vars(settings.work).items():
        if count is not None:
            validate_by_name(f"the count of {name} in `work`", count, scope)
    for name in ("reference_backward", "kernel_backward"):
        if (backward := getattr(settings, name)) is not None:
            validate_by_name(name, backward, [*scope, "out", "grad_out"])
