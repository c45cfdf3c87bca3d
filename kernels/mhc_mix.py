"""mHC's two mixes: into the inner block, and back into the streams."""

from typing import Any

import torch

import kverify as kv
from kverify import references
from kverify.kernels._mixing import LIMITS, as_streams, dots, mix
from kverify.kernels._operands import require_floats, require_shapes


class _Mix(torch.autograd.Function):
    """`weights @ x`, plus `h_post * f_out` if they are given."""

    @staticmethod
    def forward(
        ctx: Any,
        weights: torch.Tensor,
        x: torch.Tensor,
        h_post: torch.Tensor | None,
        f_out: torch.Tensor | None,
    ) -> torch.Tensor:
        ctx.save_for_backward(weights, x, h_post, f_out)
        return mix(weights, x, None if h_post is None or f_out is None else (h_post, f_out))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weights, x, h_post, f_out), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            dots(grad, x) if needs[0] else None,
            mix(weights.mT, grad) if needs[1] else None,
            dots(grad, f_out[:, None])[..., 0] if needs[2] else None,
            mix(h_post[:, None], grad)[:, 0] if needs[3] else None,
        )


@kv.implements(references.mhc_pre, dims=LIMITS, precision="fused")
def mhc_pre(x: torch.Tensor, h_pre: torch.Tensor) -> torch.Tensor:
    """The sum over the streams of `h_pre[i] * x[i]`. x is [..., n, C], with n up to 16."""
    require_floats(x=x, h_pre=h_pre)
    streams = as_streams(x)
    require_shapes(h_pre=(h_pre, x.shape[:-1]))
    out: torch.Tensor = _Mix.apply(h_pre.reshape(streams.shape[:2])[:, None], streams, None, None)
    return out.view(*x.shape[:-2], x.shape[-1])


@kv.implements(references.mhc_post_res, dims=LIMITS, precision="fused")
def mhc_post_res(
    x: torch.Tensor, f_out: torch.Tensor, h_post: torch.Tensor, h_res: torch.Tensor
) -> torch.Tensor:
    """Stream o becomes the sum over i of `h_res[o, i] * x[i]`, plus `h_post[o] * f_out`."""
    require_floats(x=x, f_out=f_out, h_post=h_post, h_res=h_res)
    streams = as_streams(x)
    (tokens, n, width), leading = streams.shape, x.shape[:-2]
    require_shapes(
        f_out=(f_out, (*leading, width)), h_post=(h_post, (*leading, n)), h_res=(h_res, (*leading, n, n))
    )
    out: torch.Tensor = _Mix.apply(
        h_res.reshape(tokens, n, n), streams, h_post.reshape(tokens, n), f_out.reshape(tokens, width)
    )
    return out.view(x.shape)
