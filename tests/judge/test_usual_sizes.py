"""What a result usually holds, which says how small an error is only a note."""

import torch

import kverify as kv


def gated(x, gate):
    """The first step has no earlier gate, so with one step the gate's gradient is zero."""
    return x * (gate.cumsum(-1).roll(1, -1) * (torch.arange(x.shape[-1], device=x.device) > 0)).exp()


class ByDifference(torch.autograd.Function):
    """Takes the gate's gradient from terms that cancel, as linear attention does."""

    @staticmethod
    def forward(ctx, x, gate):
        ctx.save_for_backward(x, gate)
        return gated(x, gate)

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        decay = gated(torch.ones_like(x), gate)
        later = (grad * x * decay).flip(-1).cumsum(-1).flip(-1)
        return grad * decay, later - (3 * grad * decay) * (x / 3)


def test_a_gradient_that_the_sizes_make_zero_may_cancel_at_the_scale_of_the_inputs():
    args = {"x": "B T", "gate": kv.Tensor("B T", scale=0.1)}
    values = {"x": ["normal", "huge"], "gate": "normal", "grad.out": "normal"}
    settings = {"dims": {"B": [64], "T": [1, 4]}, "values": values, "layouts": "contiguous"}
    check = kv.check(ByDifference.apply, gated, args, **settings)
    assert check.run(profile="quick", dtype="fp32", device="cpu", seed=0)
