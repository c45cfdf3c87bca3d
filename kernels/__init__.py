"""Triton kernels for the ops in `kverify.references`. Without a GPU, call them inside `kv.interpret()`."""

from kverify.kernels._cutlass import cutlass_fmha_backward
from kverify.kernels.activation import swiglu
from kverify.kernels.attention import fmha
from kverify.kernels.attention_backward import fmha_backward
from kverify.kernels.block_index import block_topk_index
from kverify.kernels.causal import causal_attention, varlen_attention
from kverify.kernels.lightning import lightning_decode, lightning_decode_into, lightning_decode_steps
from kverify.kernels.lightning_layer import LightningLayer
from kverify.kernels.mhc_coefficients import mhc_coeffs
from kverify.kernels.mhc_mix import mhc_post_res, mhc_pre
from kverify.kernels.mhc_model import MhcLanguageModel
from kverify.kernels.norm import rms_norm
from kverify.kernels.paged import paged_decode
from kverify.kernels.quantise import quantise_fp8_per_group
from kverify.kernels.residual_merge import attn_res_phase2
from kverify.kernels.residual_mix import attn_res_phase1
from kverify.kernels.residual_stack import (
    block_attn_res,
    block_attn_res_checkpointed,
    block_attn_res_compiled,
    block_attn_res_recomputed,
)
from kverify.kernels.rotary import rope
from kverify.kernels.scaled_matmul import block_scaled_matmul
from kverify.kernels.sparse import block_sparse_attention, topk_sparse_attention

__all__ = [
    "LightningLayer",
    "MhcLanguageModel",
    "attn_res_phase1",
    "attn_res_phase2",
    "block_attn_res",
    "block_attn_res_checkpointed",
    "block_attn_res_compiled",
    "block_attn_res_recomputed",
    "block_scaled_matmul",
    "block_sparse_attention",
    "block_topk_index",
    "causal_attention",
    "cutlass_fmha_backward",
    "fmha",
    "fmha_backward",
    "lightning_decode",
    "lightning_decode_into",
    "lightning_decode_steps",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "paged_decode",
    "quantise_fp8_per_group",
    "rms_norm",
    "rope",
    "swiglu",
    "topk_sparse_attention",
    "varlen_attention",
]
