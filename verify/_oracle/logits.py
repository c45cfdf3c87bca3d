"""Noise that an exponential makes large, where its argument has much of it."""

import torch
from torch.nn.functional import softshrink

from kverify._oracle.model import Model
from kverify._oracle.rounding import FP32_EPS, SINGLE, STEP_GAIN, Noise
from kverify._oracle.shadows import Shadows

_STEEP = 0.5  # past this much noise in its logits, a softmax or a sigmoid is a step


def tip(samples: torch.Tensor, exact: torch.Tensor, from_above: bool) -> torch.Tensor:
    """Rounding may pick a winner that few samples would, so two in four move toward a tie, in place."""
    for some in (samples[2::4], samples[3::4]) if len(samples) > 2 and not exact.is_complex() else ():
        reach = softshrink(some - exact, _STEEP).abs_().nan_to_num_(0, 0, 0).mul_(STEP_GAIN - 1)
        some.sub_(some.clamp(-reach, reach if from_above else reach.new_zeros(())))
    return samples


def unsaturate(samples: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> None:
    """Tell apart the results that even float64 has rounded to 1, in place.

    Their true gradients differ, as a kernel may find. As equal values, their errors could cancel in a sum.
    """
    if not all(abs(end) < 1 for end in torch.stack(y.aminmax()).tolist()):
        samples *= x.double().frac().nan_to_num_(0).mul_(y.abs() == 1).mul_(2.0**-40).add_(1)


def as_logarithm(peak: torch.Tensor, model: Model, noise: Noise, shadows: Shadows) -> torch.Tensor:
    """The factor by which the sum of exp(x - peak) is off, if a kernel holds it as peak + log(sum).

    fp32 rounds that logarithm, and the x that it later meets is computed afresh. Only fp32's part of
    the noise differs then. An x that is small by cancellation has as much of that as the large ones.
    """
    ulp = peak.abs().nan_to_num(0, 0, 0) * FP32_EPS
    afresh = (shadows.read(peak) - peak).nan_to_num(0, 0, 0).roll(1, 0)
    if model.operand.bits < SINGLE.bits:
        afresh = afresh.clamp(-8 * ulp.max(), 8 * ulp.max())
    return (ulp / 2 * noise.normal(peak.shape) + afresh).clamp_(-80, 80).exp_()
