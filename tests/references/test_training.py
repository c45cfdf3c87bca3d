"""The references for training against torch's own ops, or their definitions: results and gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import kverify as kv
from kverify import references as ref

TARGET = torch.tensor([3, -100, 0, 6, -100])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same(reference, other, *inputs):
    """Some references compute in fp32."""
    inputs, sides = [x.double().requires_grad_() for x in inputs], []
    for function in (reference, other):
        results = function(*inputs)
        results = [x.double() for x in (results if isinstance(results, tuple) else [results])]
        sides.append([*results, *torch.autograd.grad(sum(x.sin().sum() for x in results), inputs)])
    torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)


def test_layer_norm():
    def formula(x, weight, bias):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 0.25).sqrt() * weight + bias

    assert_same(partial(ref.layer_norm, eps=0.25), formula, torch.randn(2, 3, 5), *torch.randn(2, 5))


def test_the_padding_row_of_an_embedding_is_read_and_gets_no_gradient():
    indices = torch.tensor([[2, 0], [2, 1]])
    assert_same(
        lambda weight: ref.embedding(indices, weight, padding_idx=0),
        lambda weight: torch.cat([weight[:1].detach(), weight[1:]])[indices],
        torch.randn(4, 3),
    )


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction, softcap):
    def formula(logits):
        log_p = (logits if softcap is None else softcap * (logits / softcap).tanh()).log_softmax(-1)
        losses = -(0.9 * log_p[range(5), TARGET.clamp(min=0)] + 0.1 * log_p.mean(-1)) * (TARGET >= 0)
        return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / 3}[reduction]

    options = {"label_smoothing": 0.1, "reduction": reduction, "softcap": softcap}
    assert_same(lambda logits: ref.cross_entropy(logits, TARGET, **options), formula, torch.randn(5, 7))
    assert_same(
        lambda x, weight, bias: ref.fused_linear_cross_entropy(x, weight, TARGET, bias, **options),
        lambda x, weight, bias: formula(x @ weight.T + bias),
        *map(torch.randn, [(5, 4), (7, 4), (7,)]),
    )


@pytest.mark.parametrize("scale", [None, 0.3])
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_query_attention(causal, scale):
    def torchs(*qkv):
        heads = (x.transpose(1, 2) for x in qkv)
        out = F.scaled_dot_product_attention(*heads, is_causal=causal, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)

    reference = partial(ref.grouped_query_attention, causal=causal, scale=scale)
    assert_same(reference, torchs, torch.randn(2, 5, 6, 4), *torch.randn(2, 2, 5, 2, 4))


def recurrence(q, k, v, g, state, beta=None):
    g, results = g if g.ndim == 4 else g[..., None], []
    for t in range(q.shape[1]):
        state, written = g[:, t, ..., None].exp() * state, v[:, t]
        if beta is not None:
            written = beta[:, t, :, None] * (written - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, ..., None] * written[:, :, None]
        results.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) / q.shape[-1] ** 0.5)
    return torch.stack(results, 1), state


@pytest.mark.parametrize("channels", [(), (4,)], ids=["a gate a head", "a gate a channel"])
def test_linear_attention_over_three_chunks(channels):
    q, k = F.normalize(torch.randn(2, 1, 131, 2, 4), dim=-1)
    v, g, state = torch.randn(1, 131, 2, 3), -0.05 * torch.rand(1, 131, 2, *channels), torch.randn(1, 2, 4, 3)
    assert_same(
        lambda q, k, v, g, state: ref.gated_linear_attention(q, k, v, g, None, state, True),
        recurrence,
        *(q, k, v, g, state),
    )
    assert_same(
        lambda q, k, v, g, state, beta: ref.gated_delta_rule(q, k, v, g, beta, None, state, True),
        recurrence,
        *(q, k, v, g, state, torch.rand(1, 131, 2)),
    )


def run(kernel, reference, **settings):
    report = kv.check(kernel, reference, **settings).run(profile="quick", dtype="bf16", seed=0)
    return report.to_dict()["checks"][0]


def _mean_over_all_targets(logits, target):
    return F.cross_entropy(logits.float(), target, reduction="sum") / len(target)


def _ignores_negative_targets(logits, target, ignore_index):
    return ref.cross_entropy(logits, target.masked_fill(target < 0, -100))


def _heads_in_turn(q, k, v):
    return ref.grouped_query_attention(q, *(x.repeat(1, 1, q.shape[2] // k.shape[2], 1) for x in (k, v)))


def _forgets_after_a_chunk(q, k, v, g, beta):
    chunks = zip(*(x.split(64, 1) for x in (q, k, v, g, beta)), strict=True)
    return torch.cat([ref.gated_delta_rule(*chunk)[0] for chunk in chunks], 1), None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (_mean_over_all_targets, ref.cross_entropy),
        (_ignores_negative_targets, ref.cross_entropy),
        (lambda logits, target, softcap: ref.cross_entropy(logits, target), ref.cross_entropy),
        (lambda indices, weight, padding_idx: weight.float()[indices].to(weight.dtype), ref.embedding),
        (_heads_in_turn, ref.grouped_query_attention),
        (_forgets_after_a_chunk, ref.gated_delta_rule),
    ],
    ids=["ignored targets", "another ignore_index", "soft cap", "padding", "groups", "chunks"],
)
def test_a_description_reaches_the_usual_fault(kernel, reference):
    assert [found["cause"] for found in run(kernel, reference)["failure"]["findings"][:1]] == ["formula"]
