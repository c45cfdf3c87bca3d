"""What a check takes over from its op. The setting nearest to the kernel wins."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from kverify._describe.signatures import defaults_of, takes
from kverify._describe.specs import Example

SETTINGS_ATTRIBUTE = "__kverify_settings__"  # where `kv.op` keeps its settings, on the reference
# These merge entry by entry, so that a kernel can restrict one dim and keep the op's others.
_MERGED = ("args", "dims", "outputs", "examples")
# An instance does not inherit these from its class, which they describe at any size.
_NOT_FOR_INSTANCES = ("args", "dims", "condition", "examples", "independent", "work")
# For these, None takes the op's setting back. For the others it means that none is given.
_NULLABLE = ("condition", "inner_dtype", "atol", "rtol", "reference_backward", "kernel_backward", "skip")


def op_settings(reference: Callable[..., Any]) -> Mapping[str, Any]:
    """What `kv.op` attached to a reference. A partial of an op is that op, with some options fixed."""
    if (
        isinstance(reference, functools.partial)
        and not hasattr(reference, SETTINGS_ATTRIBUTE)
        and not reference.args
    ):
        inner = op_settings(reference.func)
        fixed = {name: [value] for name, value in reference.keywords.items() if name in _args_of(inner)}
        return merge_settings(inner, {"args": fixed}) if fixed else inner
    return getattr(reference, SETTINGS_ATTRIBUTE, {})


def inherit(
    kernel: Callable[..., Any], reference: Callable[..., Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """All settings of a check. An option of the op that the kernel lacks stays at the reference's default."""
    base = op_settings(reference)
    if isinstance(reference, nn.Module) and SETTINGS_ATTRIBUTE not in vars(reference):
        base = {name: value for name, value in base.items() if name not in _NOT_FOR_INSTANCES}
    lacking = {
        name: [default]
        for name, default in defaults_of(reference).items()
        if name in _args_of(base) and not takes(kernel, name)
    }
    return merge_settings(merge_settings(base, {"args": lacking}) if lacking else base, given)


def merge_settings(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `base`, with those of `override` in their place."""
    override = {name: value for name, value in override.items() if value is not None or name in _NULLABLE}
    if isinstance(base.get("examples"), Mapping):
        described = _args_of(override)
        examples = {title: _without_options(each, described) for title, each in base["examples"].items()}
        base = {**base, "examples": examples}
    if override.get("grad") is False or override.get("kernel_backward") is not None:
        base = {name: value for name, value in base.items() if name != "grad_order"}
    merged = {**base, **override}
    for name in _MERGED:
        if isinstance(base.get(name), Mapping) and isinstance(override.get(name), Mapping):
            merged[name] = {**base[name], **override[name]}
    return merged


def _args_of(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    args = settings.get("args")
    return args if isinstance(args, Mapping) else {}


def _without_options(example: Any, described: Mapping[str, Any]) -> Any:
    """An op's example, without the options that a check describes anew."""
    if not isinstance(example, Example) or not isinstance(example.options, Mapping):
        return example
    return replace(example, options={k: v for k, v in example.options.items() if k not in described})
