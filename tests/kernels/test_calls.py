"""What the shipped kernels refuse, and what they promise beyond their values."""

import os
import re
import subprocess
import sys

import pytest
import torch
import triton

import kverify as kv
from kverify import kernels
from kverify._triton import watch


def ones(*shape, **options):
    return torch.ones(shape, **options)


LENGTHS = ones(1, dtype=torch.int32)
HEAD = ones(1, 1, 4, 8)
STEP = ones(1, 1, 1, 4)
CODES = ones(128, 128).to(torch.float8_e4m3fn)
PAGED = HEAD[0], HEAD, HEAD, LENGTHS[None] - 1, LENGTHS
REFUSED = {
    "no whole groups of 128": lambda: kernels.quantise_fp8_per_group(ones(2, 130)),
    "group must be a power of two": lambda: kernels.quantise_fp8_per_group(ones(2, 96), 96),
    "N and K multiples of 128": lambda: kernels.block_scaled_matmul(
        CODES, CODES[:64], ones(128, 1), ones(1, 1), torch.float32
    ),
    "scale_a must have the shape (128, 1)": lambda: kernels.block_scaled_matmul(
        CODES, CODES, ones(1, 1), ones(1, 1), torch.float32
    ),
    "q must have the shape (1, 8, 8)": lambda: kernels.paged_decode(ones(1, 6, 8), *PAGED[1:]),
    "splits must be a power of two": lambda: kernels.paged_decode(*PAGED, splits=3),
    "must be float16, bfloat16 or float32": lambda: kernels.swiglu(ones(2).double(), ones(2).double()),
    "must match the last dim": lambda: kernels.rms_norm(ones(2, 3), ones(4)),
    "head sizes run from 1 to 256": lambda: kernels.fmha(*[ones(1, 1, 1, 257)] * 3),
    "seqlens [B]": lambda: kernels.causal_attention(HEAD, HEAD, HEAD, ones(2, dtype=torch.int32)),
    "seqlens must be int32": lambda: kernels.causal_attention(HEAD, HEAD, HEAD, ones(1)),
    "forward only": lambda: kernels.causal_attention(HEAD.clone().requires_grad_(), HEAD, HEAD, LENGTHS),
    "[total, H, D]": lambda: kernels.varlen_attention(HEAD, HEAD, HEAD, LENGTHS),
    "top_k, block_m and block_n must be at least 1": lambda: kernels.block_topk_index(HEAD, HEAD, 0),
    "block_index must be (1, 1, 1)": lambda: kernels.block_sparse_attention(
        HEAD, HEAD, HEAD, LENGTHS, LENGTHS
    ),
    "D may be up to 8192": lambda: kernels.attn_res_phase1(ones(1, 1, 1, 8193), ones(1, 8193)),
    "lse must have the shape (1, 4)": lambda: kernels.attn_res_phase2(HEAD[0], ones(8), HEAD[0], ones(4)),
    "1 layers need queries of [2, D]": lambda: kernels.block_attn_res(HEAD[0], ones(1, 8), [abs]),
    "must be an nn.Module": lambda: kernels.block_attn_res_recomputed(HEAD[0], ones(2, 8), [abs]),
    "n up to 16": lambda: kernels.mhc_pre(ones(17, 2), ones(17)),
    "phi must have the shape (6, 8)": lambda: kernels.mhc_coeffs(ones(2, 3), ones(6, 7), ones(8), *ones(3)),
    "must be float32": lambda: kernels.lightning_decode(
        STEP, STEP, STEP, ones(1, 1, 4, 4).half(), ones(1, 1, 1)
    ),
    "head_size even": lambda: kernels.MhcLanguageModel(8, 2, 1, 2, 3),
    "activation must be": lambda: kernels.LightningLayer(4, 2, 2, 2, "relu"),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_wrong_call_is_refused(said):
    with kv.interpret(), pytest.raises(ValueError, match=re.escape(said)):
        REFUSED[said]()


def test_a_cpu_tensor_outside_interpret_says_what_to_do():
    with pytest.raises(ValueError, match=r"call inside kv\.interpret"):
        kernels.swiglu(ones(2), ones(2))


def test_a_decode_step_into_buffers_allocates_and_copies_nothing():
    q, k, v = torch.randn(2, 3, 1, 30).split(10, -1)
    state, slope = torch.randn(2, 3, 10, 10).mT, kv.references.lightning_slopes(3)
    out, new_state = torch.empty(2, 3, 1, 10), torch.empty(2, 3, 10, 10)
    with kv.interpret(), torch.profiler.profile() as profile:
        kernels.lightning_decode_into(q, k, v, state, slope, out, new_state)
    assert not {event.name for event in profile.events()} & {"aten::copy_", "aten::clone", "aten::pad"}
    torch.testing.assert_close((out, new_state), kv.references.lightning_decode(q, k, v, state, slope))


@pytest.mark.parametrize(
    ("form", "launches"),
    [(kernels.block_attn_res, 3 + 5), (kernels.block_attn_res_recomputed, 3 + 5)],
)
def test_a_stack_runs_phase_1_once_for_each_block(form, launches):
    x, queries = torch.randn(1, 2, 4), torch.randn(8, 4)
    with watch("cpu") as seen:
        form(x, queries, [torch.nn.Identity()] * 7, block_size=3)
    assert seen.count == launches


@pytest.mark.parametrize("name", ["block_topk_index", "topk_sparse_attention"])
@pytest.mark.slow
def test_a_plain_check_passes_the_kernels_that_choose(name):
    check = kv.check(getattr(kernels, name), getattr(kv.references, name))
    assert check.run(profile="quick", dtype="bf16", seed=0).passed


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, top_k, m, n: kv.references.block_topk_index(q, -k, top_k, m, n),
        lambda *args: kv.references.block_topk_index(*args).flip(-1),
        lambda q, k, *sizes: kv.references.block_topk_index(q, k.roll(1, 2), *sizes),
    ],
    ids=["the worst blocks", "descending", "blocks off by one row"],
)
def test_the_judge_of_the_index_rejects_a_wrong_choice(spoil):
    def kernel(q, k, top_k, block_m=64, block_n=64):
        return spoil(q.float(), k.float(), top_k, block_m, block_n)

    report = kv.check(kernel, kv.references.block_topk_index).run(dtype="bf16", seed=0)
    assert "its own judge rejects" in str(report)


def test_a_key_that_no_query_sees_may_be_infinite():
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (torch.randn(1, rows, 1, 4, generator=generator) for rows in (2, 5, 5, 2))
    k[:, 3] = -torch.inf
    out, lse = kv.references.fmha(q, k[:, :2], v[:, :2], True)

    with kv.interpret():
        _, dk, dv = kv.kernels.fmha_backward(q, k, v, out, lse, grad, (grad * out).sum(-1).mT, True)

    assert not torch.cat([dk, dv])[:, 2:].any()


UNDER_TRITON_INTERPRET = """
import torch
from kverify import kernels, references

torch.Tensor.is_cuda = True
q = torch.randn(1, 40, 1, 16)
torch.testing.assert_close(kernels.fmha(q, q, q, True)[0], references.fmha(q, q, q, True)[0])
"""


@pytest.mark.skipif(
    triton.__version__.startswith("3.6."), reason="its interpreter has no loops under numpy 2.4"
)
def test_attention_runs_in_tritons_own_interpreter_where_a_loop_counts_in_python_ints():
    settings = {**os.environ, "TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", UNDER_TRITON_INTERPRET], env=settings, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_phase_2_keeps_a_winner_that_is_far_smaller():
    partial = torch.full((1, 1, 4), 1e-3)
    with kv.interpret():
        merged = kernels.attn_res_phase2(partial, ones(4) * 100, ones(1, 1, 4) * 1e5, ones(1, 1))
    assert torch.equal(merged, partial)
