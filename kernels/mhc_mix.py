"""mHC's two mixes: into the inner block, and back into the streams."""

import torch

import kverify as kv
from kverify import references
from kverify.kernels._mixing import LIMITS, Mix, require_streams
from kverify.kernels._operands import require_floats, require_shapes


@kv.implements(references.mhc_pre, dims=LIMITS, precision="fused")
def mhc_pre(x: torch.Tensor, h_pre: torch.Tensor) -> torch.Tensor:
    """The sum over the streams of `h_pre[i] * x[i]`. x is [..., n, C], with n up to 16."""
    require_floats(x=x, h_pre=h_pre)
    require_streams(x)
    require_shapes(h_pre=(h_pre, x.shape[:-1]))
    out: torch.Tensor = Mix.apply(h_pre, x, None, None)
    return out


@kv.implements(references.mhc_post_res, dims=LIMITS, precision="fused")
def mhc_post_res(
    x: torch.Tensor, f_out: torch.Tensor, h_post: torch.Tensor, h_res: torch.Tensor
) -> torch.Tensor:
    """Stream o becomes the sum over i of `h_res[o, i] * x[i]`, plus `h_post[o] * f_out`."""
    require_floats(x=x, f_out=f_out, h_post=h_post, h_res=h_res)
    require_streams(x)
    *leading, n, width = x.shape
    require_shapes(
        f_out=(f_out, (*leading, width)), h_post=(h_post, (*leading, n)), h_res=(h_res, (*leading, n, n))
    )
    out: torch.Tensor = Mix.apply(h_res, x, h_post, f_out)
    return out
