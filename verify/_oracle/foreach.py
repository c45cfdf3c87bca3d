"""Runs torch's `_foreach_` ops as one ordinary op for each tensor, whose rounding and gradient are known."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kverify._torch.dispatch import SEQUENCES
from kverify.errors import OracleError

_PREFIX = "_foreach_"


def _powsum(x: torch.Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    return x.to(dtype or x.dtype).abs().pow(ord).sum()


def _norm(x: torch.Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(x, ord, dtype=dtype)
    return norm


def _with_value(name: str) -> Callable[..., torch.Tensor]:
    return lambda x, a, b, value=1: getattr(x, name)(a, b, value=value)


# Those that are not simply the tensor's method of the same name.
_SINGLE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: _with_value(name) for name in ("addcdiv", "addcdiv_", "addcmul", "addcmul_")},
    "maximum": torch.Tensor.clamp_min,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum": torch.Tensor.clamp_max,
    "minimum_": torch.Tensor.clamp_max_,
    "norm": _norm,
    "pow": torch.pow,  # its base may be a number
    "powsum": _powsum,
}
_SAME_KEYWORDS = ("alpha", "dtype", "memory_format", "non_blocking", "ord")
# The other keywords, in the order of the positions that they stand for.
_BY_POSITION = """
    self other src mat2 exponent tensors1 tensor1 tensor2 weight weights value scalar scalars
""".split()  # noqa: SIM905 (a list would take a line for each name)


class ForeachMode(TorchFunctionMode):
    """Splits those ops above autograd. Enter it last, so that the other modes see only the parts."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not name.startswith(_PREFIX):
            return func(*args, **kwargs)
        name = name.removeprefix(_PREFIX).partition(".")[0]
        single = _SINGLE.get(name) or getattr(torch.Tensor, name, None)
        if single is None or not kwargs.keys() <= {*_SAME_KEYWORDS, *_BY_POSITION}:
            raise OracleError(f"the reference calls {_PREFIX}{name} in a way that kverify cannot split up.")
        operands = [*args, *(kwargs[key] for key in _BY_POSITION if key in kwargs)]
        if name.startswith("addc") and len(operands) > 3 and isinstance(operands[3], torch.Tensor):
            operands[3] = operands[3].tolist()  # one number for each tensor
        lengths = {len(each) for each in operands if isinstance(each, SEQUENCES)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(f"{_PREFIX}{name} takes lists of one length from 1, not {sorted(lengths)}")
        same = {key: value for key, value in kwargs.items() if key in _SAME_KEYWORDS}
        results = tuple(
            single(*(each[index] if isinstance(each, SEQUENCES) else each for each in operands), **same)
            for index in range(lengths.pop())
        )
        return operands[0] if name.endswith("_") else results
