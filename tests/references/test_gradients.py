"""Every reference's gradient, against finite differences in float64."""

import pytest
import torch
from torch.func import functional_call

from kverify import references as ref

LENGTHS = torch.tensor([5, 3], dtype=torch.int32)
INDEX = torch.tensor([[0, 2], [0, 1], [1, 2]], dtype=torch.int32).expand(2, 1, 3, 2)
HEADS = [(2, 1, 5, 3)] * 3
STATE = [(1, 2, 3, 2), (2, 1, 1)]


def stack(x, queries, weights):
    return ref.block_attn_res(x, queries, [lambda h, w=w: torch.tanh(h @ w) for w in weights], block_size=2)


def manual_backward(q, k, v, lse, grad_out, delta):
    return ref.fmha_backward(q, k, v, None, lse, grad_out, delta, causal=True)


# The function, and the shapes of its float arguments.
OPS = {
    "rms_norm": (ref.rms_norm, [(2, 5), (5,)]),
    "layer_norm": (ref.layer_norm, [(2, 5), (5,), (5,)]),
    "embedding": (lambda weight: ref.embedding(torch.tensor([2, 0, 2]), weight), [(4, 3)]),
    "grouped_query_attention": (ref.grouped_query_attention, [(1, 3, 4, 2), (1, 3, 2, 2), (1, 3, 2, 2)]),
    "dropout": (lambda x: (torch.manual_seed(0), ref.dropout(x, 0.5))[1], [(2, 5)]),
    "swiglu": (ref.swiglu, [(2, 5), (2, 5)]),
    "rope": (lambda x: ref.rope(x, *torch.linspace(-1, 1, 12).double().view(2, 3, 2)), [(1, 2, 3, 4)]),
    "fmha": (lambda *qkv: ref.fmha(*qkv, causal=True), [(1, 3, 2, 4), (1, 5, 2, 4), (1, 5, 2, 3)]),
    "fmha_backward": (
        manual_backward,
        [(1, 3, 1, 2), (1, 4, 1, 2), (1, 4, 1, 3), (1, 1, 3), (1, 3, 1, 3), (1, 1, 3)],
    ),
    "causal_attention": (lambda *qkv: ref.causal_attention(*qkv, LENGTHS), HEADS),
    "varlen_attention": (
        lambda *qkv: ref.varlen_attention(*qkv, torch.tensor([0, 2, 2, 5])),
        [(5, 2, 3)] * 3,
    ),
    "block_sparse_attention": (
        lambda *qkv: ref.block_sparse_attention(*qkv, LENGTHS, INDEX, None, 2, 2),
        HEADS,
    ),
    "topk_sparse_attention": (lambda *qkv: ref.topk_sparse_attention(*qkv, 2, 2, 2), HEADS),
    "attn_res_phase1": (ref.attn_res_phase1, [(3, 1, 2, 4), (2, 4)]),
    "attn_res_phase2": (ref.attn_res_phase2, [(1, 2, 4), (4,), (1, 2, 4), (1, 2)]),
    "block_attn_res": (stack, [(1, 2, 3), (4, 3), (3, 3, 3)]),
    "mhc_coeffs": (lambda *xs: ref.mhc_coeffs(*xs, tmax=3), [(2, 2, 3), (6, 8), (8,), (), (), ()]),
    "mhc_pre": (ref.mhc_pre, [(2, 3, 4), (2, 3)]),
    "mhc_post_res": (ref.mhc_post_res, [(2, 3, 4), (2, 4), (2, 3), (2, 3, 3)]),
    "lightning_decode": (ref.lightning_decode, [(1, 2, 1, 3), (1, 2, 1, 3), (1, 2, 1, 2), *STATE]),
    "lightning_decode_steps": (
        ref.lightning_decode_steps,
        [(1, 2, 3, 3), (1, 2, 3, 3), (1, 2, 3, 2), *STATE],
    ),
}
MODULES = {
    "MhcLanguageModel": lambda: (ref.MhcLanguageModel(5, 2, 1, 2, 2, tmax=2), [torch.tensor([[1, 4, 1]])]),
    "LightningLayer": lambda: (
        ref.LightningLayer(4, 3, 2, 2),
        [torch.randn(2, 1, 4).double(), torch.randn(2, 3, 2, 2).double()],
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_an_op(name):
    torch.manual_seed(0)
    function, shapes = OPS[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs)


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    torch.manual_seed(0)
    module, inputs = MODULES[name]()
    names, weights = zip(*module.double().named_parameters(), strict=True)

    def function(*values):
        return functional_call(module, dict(zip(names, values, strict=True)), tuple(inputs))

    assert torch.autograd.gradcheck(function, weights, fast_mode=True)


def test_no_reference_is_left_out():
    without_gradients = {"block_topk_index", "lightning_slopes", "top_k_sample", "top_p_sample"}
    for_inference = ("quantisers", "scaled_matmuls", "paged", "experts")
    # These compute in fp32. test_training.py holds their gradients against those of their definitions.
    in_fp32 = ("losses", "linear_attention")
    elsewhere = (*for_inference, *in_fp32, "optimizers")
    names = {name for name in ref.__all__ if not getattr(ref, name).__module__.endswith(elsewhere)}
    assert names == {*OPS, *MODULES, *without_gradients}
