"""kverify tells the author of a Triton kernel whether it is right."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kverify import errors

if TYPE_CHECKING:
    from kverify._triton import interpret

# Names load on first use, so that the pytest plugin and `kverify --help` do not import torch.
_HOMES = {
    "interpret": "kverify._triton",
}

__all__ = ["errors", "interpret"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kverify' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
