"""What a quantiser's wrong codes have in common: the nibble order, saturation, rounding or a scale."""

import torch

from kverify._torch.dtypes import bits

_ENOUGH = 4  # wrong codes, of which chance would seldom give all the same trait
_FEW = 0.25  # of all codes: bf16's rounding moves fewer int8 codes than that
_GROUPS = (256, 128, 64, 32, 16)
_LEFT_OVER = 0.35  # of the error that one factor for all leaves: the codes' own rounding is in it


def nibble_pattern(got: torch.Tensor, exact: torch.Tensor) -> str | None:
    """The pattern of integers that would nearly all be right with the two halves of each byte exchanged."""
    if got.dtype != exact.dtype or got.is_floating_point() or got.dtype == torch.bool:
        return None
    found, wanted = (x.flatten().contiguous().view(torch.uint8) for x in (got, exact))
    wrong, left = int((found != wanted).sum()), int(((found << 4 | found >> 4) != wanted).sum())
    return "the two nibbles of each byte are in the other order" if wrong >= _ENOUGH + 8 * left else None


def code_pattern(got: torch.Tensor, exact: torch.Tensor, wrong: torch.Tensor) -> str | None:
    """The pattern in words, if one fits. The tensors are in their own dtypes, and `wrong` is a mask."""
    if got.dtype != exact.dtype or got.dtype == torch.bool or int(wrong.sum()) < _ENOUGH:
        return None
    found, wanted = _ranks(got)[wrong], _ranks(exact)[wrong]
    steps, outward = found - wanted, found.abs() - wanted.abs()
    ends = _ranks(exact).aminmax()
    if bool(((wanted == ends.min) | (wanted == ends.max)).all()) and int(ends.max - ends.min) > 2:
        return "only the largest codes are wrong, as when a cast saturates elsewhere, or not at all"
    if not bool((steps.abs() == 1).all()):
        return None
    if bool((wanted % 2 == 0).all()):
        way = _direction(steps, outward) or "either way"
        return f"each wrong code is one step from an even one, as when a tie rounds {way}, not to even"
    if direction := _direction(steps, outward):
        return f"each wrong code is one step off, as when a cast always rounds {direction}"
    if bool((found % 2 == 0).all()):  # the first rounding makes a tie, which the second takes to even
        return "each wrong code is an even one, one step off, as when a value is rounded twice"
    return None


def near_pattern(got: torch.Tensor, exact: torch.Tensor, wrong: torch.Tensor) -> str | None:
    """The pattern of a few codes that are each next to the right one. It is the last to try."""
    if got.dtype != exact.dtype or got.dtype == torch.bool:
        return None
    steps = _ranks(got)[wrong] - _ranks(exact)[wrong]
    if _ENOUGH <= len(steps) <= _FEW * wrong.numel() and bool((steps.abs() == 1).all()):
        return "a few codes are one step off, either way, as when a value or its scale is rounded to 16 bits"
    return None


def group_pattern(got: torch.Tensor, exact: torch.Tensor) -> str | None:
    """The pattern of float64 values that are right but for a factor for each group of the last axis."""
    if exact.ndim == 0 or not bool(got.isfinite().all()):
        return None
    top = exact.abs().max()
    is_clamped = (got.abs() >= top) & (got.abs().max() <= top + 1)
    got, exact = got.masked_fill(is_clamped, 0), exact.masked_fill(is_clamped, 0)
    for size in (each for each in _GROUPS if exact.shape[-1] % each == 0):
        found, wanted = got.reshape(-1, size), exact.reshape(-1, size)
        factors = ((found * wanted).sum(1, True) / wanted.square().sum(1, True)).nan_to_num_(1)
        left = (found - factors * wanted).norm()
        if left < _LEFT_OVER * (found - wanted * factors.median()).norm() and bool((factors > 0).all()):
            return (
                f"each group of {size} along the last axis is off by a factor of its own, as when it gets "
                "the scale of another group"
            )
    return None


def _direction(steps: torch.Tensor, outward: torch.Tensor) -> str | None:
    ways = {"toward zero": outward < 0, "away from zero": outward > 0, "down": steps < 0, "up": steps > 0}
    return next((name for name, holds in ways.items() if holds.all()), None)


def _ranks(codes: torch.Tensor) -> torch.Tensor:
    """Each code's place among the values of its dtype, from 0."""
    if not codes.is_floating_point():
        return codes.long()
    if not codes.dtype.is_signed:
        return bits(codes).view(torch.uint8).long()
    signed = bits(codes).long()
    return torch.where(signed < 0, -(signed & 0x7F), signed)
