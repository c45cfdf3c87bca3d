"""The mHC language model, on this package's kernels. Its projections are torch's."""

import torch
import torch.nn.functional as F
from torch import nn

import kverify as kv
from kverify import references
from kverify.kernels._heads import MAX_CHANNELS
from kverify.kernels._operands import require
from kverify.kernels.activation import swiglu
from kverify.kernels.attention import fmha
from kverify.kernels.mhc_coefficients import mhc_coeffs
from kverify.kernels.mhc_mix import mhc_post_res, mhc_pre
from kverify.kernels.norm import rms_norm
from kverify.kernels.rotary import rope

_Tables = tuple[torch.Tensor, torch.Tensor]


def _linear(inputs: int, outputs: int, dtype: torch.dtype | None) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False, dtype=dtype)


class _Block(nn.Module):
    """One mHC wrapper, around attention if it has `heads`, and else around the MLP."""

    def __init__(self, n: int, C: int, heads: int | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.heads, columns = heads, n * (n + 2)
        if heads:
            self.inner = nn.ModuleDict({"qkv": _linear(C, 3 * C, dtype), "project": _linear(C, C, dtype)})
        else:
            self.inner = nn.ModuleDict(
                {"widen": _linear(C, 8 * C, dtype), "project": _linear(4 * C, C, dtype)}
            )
        self.norm = nn.Parameter(torch.ones(C, dtype=dtype))
        self.phi = nn.Parameter(torch.randn(n * C, columns, dtype=dtype) * 0.02)
        self.b, self.alphas = nn.Parameter(torch.zeros(columns)), nn.Parameter(torch.ones(3))

    def forward(self, x: torch.Tensor, tables: _Tables, tmax: int, pre_eps: float) -> torch.Tensor:
        pre, post, res = self.alphas.unbind()
        h_pre, h_post, h_res = mhc_coeffs(x, self.phi, self.b, pre, post, res, tmax=tmax, pre_eps=pre_eps)
        normed = rms_norm(mhc_pre(x, h_pre), self.norm)
        inner = (
            self._attend(normed, tables) if self.heads else swiglu(*self.inner["widen"](normed).chunk(2, -1))
        )
        return mhc_post_res(x, self.inner["project"](inner), h_post, h_res)

    def _attend(self, x: torch.Tensor, tables: _Tables) -> torch.Tensor:
        q, k, v = (part.unflatten(-1, (self.heads, -1)) for part in self.inner["qkv"](x).chunk(3, -1))
        q, k = (rope(part.transpose(1, 2), *tables).transpose(1, 2) for part in (q, k))
        return fmha(q, k, v, causal=True)[0].flatten(2)


@kv.implements(references.MhcLanguageModel, dims={"head_size": kv.Dim(multiple_of=2, at_most=MAX_CHANNELS)})
class MhcLanguageModel(nn.Module):
    """Tokens, [B, T], to logits. Each wrapper's `b` and `alphas` are fp32, whatever the `dtype`."""

    def __init__(
        self,
        vocabulary: int,
        n: int,
        layers: int,
        heads: int,
        head_size: int,
        tmax: int = 8,
        pre_eps: float = 1e-4,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require(
            min(vocabulary, n, heads, head_size) >= 1 and head_size % 2 == 0,
            "every size must be at least 1, and head_size even",
        )
        self.n, self.head_size, self.tmax, self.pre_eps, C = n, head_size, tmax, pre_eps, heads * head_size
        self.embedding = nn.Embedding(vocabulary, n * C, dtype=dtype)
        self.blocks = nn.ModuleList(_Block(n, C, kind, dtype) for kind in [heads, None] * layers)
        self.norm, self.head = nn.Parameter(torch.ones(C, dtype=dtype)), _linear(C, vocabulary, dtype)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        require(tokens.ndim == 2, "tokens must be [B, T], not {}", tokens)
        steps, pairs = (
            torch.arange(size, device=tokens.device) for size in (tokens.shape[1], self.head_size // 2)
        )
        angles = torch.outer(steps.double(), 10000 ** (-2 * pairs.double() / self.head_size))
        tables = angles.cos().float(), angles.sin().float()
        # Through fp32, so that the gradients of a token that comes often are summed in fp32.
        table = self.embedding.weight
        x = F.embedding(tokens, table.float()).to(table.dtype).unflatten(-1, (self.n, -1))
        for block in self.blocks:
            x = block(x, tables, self.tmax, self.pre_eps)
        return F.linear(rms_norm(x.mean(-2), self.norm), self.head.weight)
