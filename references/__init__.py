"""Reference implementations, with their argument descriptions. They compute in the dtype they are given."""

from kverify.references.attention import fmha, fmha_backward
from kverify.references.causal import causal_attention, varlen_attention
from kverify.references.lightning import (
    LightningLayer,
    lightning_decode,
    lightning_decode_steps,
    lightning_slopes,
)
from kverify.references.mhc import mhc_coeffs, mhc_post_res, mhc_pre
from kverify.references.mhc_model import MhcLanguageModel
from kverify.references.residuals import attn_res_phase1, attn_res_phase2, block_attn_res
from kverify.references.sparse import block_sparse_attention, block_topk_index, topk_sparse_attention
from kverify.references.transformer import rms_norm, rope, swiglu

__all__ = [
    "LightningLayer",
    "MhcLanguageModel",
    "attn_res_phase1",
    "attn_res_phase2",
    "block_attn_res",
    "block_sparse_attention",
    "block_topk_index",
    "causal_attention",
    "fmha",
    "fmha_backward",
    "lightning_decode",
    "lightning_decode_steps",
    "lightning_slopes",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "rms_norm",
    "rope",
    "swiglu",
    "topk_sparse_attention",
    "varlen_attention",
]
