"""The pass rules that kernel tests commonly use. Each says whether one tensor passes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._dynamo.utils import same

_DEFAULT_RTOL = {torch.float16: 1e-3, torch.bfloat16: 1.6e-2, torch.float32: 1.3e-6}
_DEFAULT_ATOL = 1e-5


@dataclass(frozen=True)
class Reading:
    got: Tensor
    exact: Tensor  # in float64
    eager: Tensor  # what the reference gives in the kernel's dtype
    is_gradient: bool

    @property
    def rounded(self) -> Tensor:
        return self.exact.to(self.got.dtype)

    @property
    def error(self) -> Tensor:
        return self.got.double() - self.exact

    @property
    def yardstick(self) -> Tensor:
        """Where eager PyTorch overflows, the exact result stands in, or a rule could judge nothing."""
        return torch.where(self.eager.isfinite(), self.eager.to(self.got.dtype), self.rounded)


def _allclose(reading: Reading) -> bool:
    return torch.allclose(reading.got.double(), reading.exact, rtol=1e-2, atol=1e-2)


def _assert_close(reading: Reading) -> bool:
    rtol = _DEFAULT_RTOL[reading.got.dtype]
    return torch.allclose(reading.got, reading.rounded, rtol=rtol, atol=_DEFAULT_ATOL)


def _relative_rms(reading: Reading) -> bool:
    """flash-linear-attention's tests also pass any error below 1e-6."""
    error = reading.error
    return bool(error.abs().max() <= 1e-6 or error.norm() < 0.005 * reading.exact.norm())


def _rms_of_eager(reading: Reading) -> bool:
    return bool(same(reading.yardstick, reading.got, reading.exact, log_error=lambda *_: None))


def _max_of_eager(reading: Reading) -> bool:
    """Without the floor, any error would fail where eager PyTorch happens to make none."""
    theirs = (reading.yardstick.double() - reading.exact).abs().max()
    return bool(reading.error.abs().max() <= (3 if reading.is_gradient else 2) * theirs + _DEFAULT_ATOL)


RULES: dict[str, Callable[[Reading], bool]] = {
    "`allclose` at 1e-2": _allclose,
    "`assert_close` defaults": _assert_close,
    "rms below 0.5%": _relative_rms,
    "rms against eager": _rms_of_eager,
    "max against eager": _max_of_eager,
}
KVERIFY, FUSED = "kverify", "kverify, `fused`"
NAMES = (*RULES, KVERIFY, FUSED)
