"""The two sides of a test's comparison in an unrounded run, and how far they may differ.

There is no oracle here, and no second run. So an element may differ by 1e-5 of what its row or its tensor
holds, which lets constants of six digits pass where terms cancel, and by a floor for float64's own rounding.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kverify._judge.statistics import norm, row_scale
from kverify._oracle.constants import FORMULA_RELATIVE, SUITE_ZERO
from kverify._suite.arrays import known_as
from kverify._torch.wide_copies import WideCopies, is_rounded
from kverify._triton.launchers import plain_torch

Details = list[tuple[str, str]]


class Sides:
    """Two tensors, arrays or numbers, or lists and dicts of those. `difference` is None if they agree."""

    def __init__(self, first: Any, second: Any, copies: WideCopies) -> None:
        self._second, self._copies = second, copies
        self.floats: list[
            tuple[Any, torch.Tensor, torch.Tensor]
        ] = []  # the second's part, and both in float64
        self.is_unpaired = False  # whether some floats have no partner
        self.rounded: str | None = None  # why one side may have been rounded after all
        with plain_torch():
            for a, b in _paired(first, second):
                self._add(a, b)
            self.difference = next(filter(None, (_difference(a, b) for _, a, b in self.floats)), None)

    @contextmanager
    def without_float64_noise(self) -> Iterator[Any]:
        """Give the second side, with the first's value in each element that is within 1e-5 of it.

        A test's own tolerance may be 0, which float64 does not meet. A tensor stays the same object.
        """
        undo, second = [], self._second
        with plain_torch():
            for part, a, b in self.floats:
                snapped = torch.where((a - b).abs() <= FORMULA_RELATIVE * b.abs() + SUITE_ZERO, a, b)
                if isinstance(part, torch.Tensor) and is_rounded(part) and not part.is_complex():
                    if (wide := self._copies.view(part.detach())).shape == b.shape and all(wide.stride()):
                        undo.append((wide, wide.clone()))
                        wide.copy_(snapped)
                elif part is second and isinstance(part, float):
                    second = float(snapped) if not snapped.ndim else part
                elif part is second and isinstance(part, np.ndarray) and part.dtype == np.float64:
                    values = known_as(snapped.numpy(), getattr(part, "nominal", None))
                    second = values if part.shape == snapped.shape else part
        try:
            yield second
        finally:
            with plain_torch():
                for wide, values in reversed(undo):
                    wide.copy_(values)

    def false_where_they_differ(self, mask: Any) -> Any:
        """The result of an `isclose` of the two sides, held tight."""
        with plain_torch():
            _, a, b = self.floats[0]
            error, limit, _ = _measured(a, b)
            agree = error <= limit
            agree = agree if agree.shape == mask.shape else agree.all(-1)  # of complex numbers
            return mask.logical_and_(agree) if isinstance(mask, torch.Tensor) else mask & agree.numpy()

    def _add(self, a: Any, b: Any) -> None:
        if not (_holds_floats(a) or _holds_floats(b)):
            return
        if any(isinstance(each, np.ndarray | np.generic) and each.dtype == np.float16 for each in (a, b)):
            self.rounded = "numpy has rounded one side to float16"
        with suppress(RuntimeError, TypeError, ValueError):  # the function itself may have more to say
            self.floats.append((b, *torch.broadcast_tensors(self._unrounded(a), self._unrounded(b))))
            return
        self.is_unpaired = True

    def _unrounded(self, value: Any) -> torch.Tensor:
        if isinstance(value, list | tuple) and any(isinstance(each, torch.Tensor) for each in value):
            return torch.stack(list(map(self._unrounded, value)))
        if value is None or (
            isinstance(value, torch.Tensor) and (value.is_meta or value.layout != torch.strided)
        ):
            raise TypeError
        if not isinstance(value, torch.Tensor):
            return torch.from_numpy(np.array(value, np.float64))
        wide = self._copies.view(value.detach())
        return (torch.view_as_real(wide.resolve_conj()) if wide.is_complex() else wide).double()


def _paired(a: Any, b: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        yield from (pair for key in a if key in b for pair in _paired(a[key], b[key]))
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        yield from (pair for x, y in zip(a, b, strict=False) for pair in _paired(x, y))
    else:
        yield a, b


def _holds_floats(value: Any) -> bool:
    return any(
        x.is_floating_point() or x.is_complex()
        if isinstance(x, torch.Tensor)
        else np.asarray(x).dtype.kind == "f"
        for x in tree_leaves(value)
    )


def _measured(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each element's error, its limit, and the size that counts toward the limits."""
    is_settled = (a == b) | (a.isnan() & b.isnan())
    error = (a - b).abs_().masked_fill_(is_settled, 0).nan_to_num_(torch.inf, torch.inf)
    size = torch.minimum(a.abs(), b.abs()).nan_to_num_(0, 0, 0)
    # A mask's fill value, which both sides hold, would hide all else.
    size.masked_fill_(is_settled & (size >= min(float(size.max()), torch.finfo(torch.float16).max)), 0)
    limit = FORMULA_RELATIVE * row_scale(size).clamp_(min=norm(size) / size.numel() ** 0.5) + SUITE_ZERO
    return error, limit, size


def _difference(a: torch.Tensor, b: torch.Tensor) -> Details | None:
    if (a == b).all():
        return None
    error, limit, size = _measured(a, b)
    if not (wrong := int((error > limit).sum())):
        return None
    index = tuple(int(i) for i in torch.unravel_index((error / limit).argmax(), error.shape))
    relative, values = norm(error) / max(norm(size), SUITE_ZERO), f"{a[index]:.9g} and {b[index]:.9g}"
    return [
        ("error", f"norm-relative {relative:.2g}, in {wrong} of {a.numel()} elements"),
        ("worst element", f"{list(index)}: {values}, which may differ by {limit[index]:.2g}"),
    ]
