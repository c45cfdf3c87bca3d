"""Reference implementations, with their argument descriptions. They compute in the dtype they are given."""

from kverify.references.attention import fmha, fmha_backward
from kverify.references.causal import causal_attention, varlen_attention
from kverify.references.experts import fused_moe, topk_routing
from kverify.references.grouped_query import grouped_query_attention
from kverify.references.lightning import (
    LightningLayer,
    lightning_decode,
    lightning_decode_steps,
    lightning_slopes,
)
from kverify.references.linear_attention import gated_delta_rule, gated_linear_attention
from kverify.references.losses import cross_entropy, fused_linear_cross_entropy
from kverify.references.mhc import mhc_coeffs, mhc_post_res, mhc_pre
from kverify.references.mhc_model import MhcLanguageModel
from kverify.references.optimizers import adamw, multi_tensor_adamw
from kverify.references.paged import (
    merge_attention_states,
    paged_attention,
    paged_attention_fp8,
    paged_decode,
    write_fp8_kv_cache,
    write_kv_cache,
)
from kverify.references.quantisers import (
    quantise_fp8_per_group,
    quantise_fp8_per_row,
    quantise_fp8_per_tensor,
    quantise_int8_per_row,
    quantise_mxfp4,
    quantise_mxfp8,
    quantise_nvfp4,
)
from kverify.references.residuals import attn_res_phase1, attn_res_phase2, block_attn_res
from kverify.references.sampling import dropout, top_k_sample, top_p_sample
from kverify.references.scaled_matmuls import block_scaled_matmul, int4_weight_matmul, scaled_matmul
from kverify.references.sparse import block_sparse_attention, block_topk_index, topk_sparse_attention
from kverify.references.transformer import embedding, layer_norm, rms_norm, rope, swiglu

__all__ = [
    "LightningLayer",
    "MhcLanguageModel",
    "adamw",
    "attn_res_phase1",
    "attn_res_phase2",
    "block_attn_res",
    "block_scaled_matmul",
    "block_sparse_attention",
    "block_topk_index",
    "causal_attention",
    "cross_entropy",
    "dropout",
    "embedding",
    "fmha",
    "fmha_backward",
    "fused_linear_cross_entropy",
    "fused_moe",
    "gated_delta_rule",
    "gated_linear_attention",
    "grouped_query_attention",
    "int4_weight_matmul",
    "layer_norm",
    "lightning_decode",
    "lightning_decode_steps",
    "lightning_slopes",
    "merge_attention_states",
    "mhc_coeffs",
    "mhc_post_res",
    "mhc_pre",
    "multi_tensor_adamw",
    "paged_attention",
    "paged_attention_fp8",
    "paged_decode",
    "quantise_fp8_per_group",
    "quantise_fp8_per_row",
    "quantise_fp8_per_tensor",
    "quantise_int8_per_row",
    "quantise_mxfp4",
    "quantise_mxfp8",
    "quantise_nvfp4",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "swiglu",
    "top_k_sample",
    "top_p_sample",
    "topk_routing",
    "topk_sparse_attention",
    "varlen_attention",
    "write_fp8_kv_cache",
    "write_kv_cache",
]
