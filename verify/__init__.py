"""kverify tells the author of a Triton kernel whether it is right."""

import random
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kverify import errors

if TYPE_CHECKING:
    from kverify import kernels, references
    from kverify._api import Check, assert_matches, check, compare, implements, op
    from kverify._describe.specs import (
        BlockTable,
        Buffer,
        Chosen,
        CuSeqlens,
        Dim,
        Example,
        Index,
        KnownFault,
        Lengths,
        Output,
        Scalar,
        Step,
        Tensor,
        TensorList,
        Without,
        Work,
    )
    from kverify._discover.targets import checks_in
    from kverify._report.public_report import Report
    from kverify._triton import interpret

__all__ = [
    "BlockTable",
    "Buffer",
    "Check",
    "Chosen",
    "CuSeqlens",
    "Dim",
    "Example",
    "Index",
    "KnownFault",
    "Lengths",
    "Output",
    "Report",
    "Scalar",
    "Step",
    "Tensor",
    "TensorList",
    "Without",
    "Work",
    "assert_matches",
    "check",
    "checks_in",
    "compare",
    "errors",
    "implements",
    "interpret",
    "kernels",
    "op",
    "references",
]

# Names load on first use, so that the pytest plugin and `kverify --help` do not import torch.
_MODULES = {
    **dict.fromkeys(["Check", "assert_matches", "check", "compare", "implements", "op"], "_api"),
    "Report": "_report.public_report",
    "checks_in": "_discover.targets",
    "interpret": "_triton",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kverify' has no attribute {name!r}")
    state = random.getstate()  # importing rich draws a number, perhaps after a test has set its seed
    try:
        if name in ("kernels", "references"):
            return import_module(f"kverify.{name}")
        return getattr(import_module(f"kverify.{_MODULES.get(name, '_describe.specs')}"), name)
    finally:
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
