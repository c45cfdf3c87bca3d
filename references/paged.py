"""A paged KV cache, [pages, page size, heads, channels]: writing to it, and attention over it."""

from typing import Any

import torch

import kverify as kv
from kverify.references.quantisers import FP8, to_fp8

_CACHES = ("k_cache", "v_cache")
_PAGE_SIZES = {"S": [16, 32, 1]}
_SCALES = dict.fromkeys(["k_scale", "v_scale"], kv.Tensor("", dtype=torch.float32, low=0.01, high=2))


def _write_args(dtype: torch.dtype | None) -> dict[str, Any]:
    return {
        "k": "T H D",
        "v": "T H D",
        **dict.fromkeys(_CACHES, kv.Tensor("P S H D", dtype=dtype)),
        "slots": kv.Index("T", below="P*S", distinct=True, sentinel=-1),
    }


@kv.op(
    args=_write_args(None),
    dims=_PAGE_SIZES,
    grad=False,
    inplace=_CACHES,
    outputs=dict.fromkeys(_CACHES, kv.Output(exact=True)),
)
def write_kv_cache(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slots: torch.Tensor
) -> None:
    """A slot counts the rows of all pages. A token whose slot is -1 is padding."""
    is_real, page_size = slots >= 0, k_cache.shape[1]
    for rows, cache in ((k, k_cache), (v, v_cache)):
        cache[slots[is_real] // page_size, slots[is_real] % page_size] = rows[is_real]


@kv.op(args=_write_args(FP8) | _SCALES, dims=_PAGE_SIZES, grad=False, inplace=_CACHES)
def write_fp8_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    write_kv_cache(to_fp8(k.float() / k_scale), to_fp8(v.float() / v_scale), k_cache, v_cache, slots)


def _holds_tokens(block_table: torch.Tensor, seqlens: torch.Tensor, P: int, S: int) -> torch.Tensor:
    """The mask of a cache's rows that some sequence uses."""
    positions = torch.arange(block_table.shape[1] * S)
    slots = block_table.long()[:, positions // S] * S + positions % S
    used = torch.zeros(P * S, dtype=torch.bool).index_fill(0, slots[positions < seqlens[:, None]], True)
    return used.view(P, S, 1, 1)


def _attention_args(dtype: torch.dtype | None) -> dict[str, Any]:
    return {
        "q": "T G*H D",
        **dict.fromkeys(_CACHES, kv.Tensor("P S H D", dtype=dtype, where=_holds_tokens)),
        "block_table": kv.BlockTable("B M", pages="P", shared=True, lengths="seqlens"),
        "seqlens": kv.Lengths("B", at_most="M*S", page_size="S", at_least="cu_seqlens"),
        "cu_seqlens": kv.CuSeqlens("B", total="T"),
        "scale": [None, 0.3],
        "window": [None, 5, 40],
        "softcap": [None, 2.0],
    }


@kv.op(args=_attention_args(None), dims=_PAGE_SIZES, grad=False)
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens: torch.Tensor,
    cu_seqlens: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """A sequence's queries are its last tokens. Each sees itself and earlier keys, `window` at most."""
    tokens = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(cu_seqlens.long(), tokens, right=True) - 1
    k, v = (cache[block_table.long()[sequence]].flatten(1, 2).float() for cache in (k_cache, v_cache))
    position = seqlens[sequence] - cu_seqlens[sequence + 1] + tokens
    back = position[:, None] - torch.arange(k.shape[1], device=q.device)
    hidden = (back < 0) | (back >= (window or k.shape[1]))
    k, v = (x.masked_fill(hidden[..., None, None], 0) for x in (k, v))
    scores = torch.einsum("thgc,tjhc->thgj", q.float().unflatten(1, (k.shape[2], -1)), k)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(hidden[:, None, None], -torch.inf).softmax(-1)
    return torch.einsum("thgj,tjhc->thgc", weights, v).flatten(1, 2).to(q.dtype)


@kv.op(args=_attention_args(FP8) | _SCALES, dims=_PAGE_SIZES, grad=False)
def paged_attention_fp8(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens: torch.Tensor,
    cu_seqlens: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    k, v = k_cache.float() * k_scale, v_cache.float() * v_scale
    return paged_attention(q, k, v, block_table, seqlens, cu_seqlens, scale, window, softcap)


def _decode_bytes(q: torch.Tensor, seqlens: torch.Tensor, window: int | None, H: int, D: int) -> int:
    tokens = int(seqlens.clamp(max=window or int(seqlens.max())).sum())
    return 2 * (q.nbytes + tokens * H * D * q.itemsize)


@kv.op(
    args={name: spec for name, spec in _attention_args(None).items() if name != "cu_seqlens"}
    | {"q": "B G*H D", "seqlens": kv.Lengths("B", at_least=1, at_most="M*S", page_size="S")},
    dims=_PAGE_SIZES,
    grad=False,
    independent="B",
    examples={
        "model": kv.Example(
            {"B": 64, "G": 8, "H": 4, "D": 128, "S": 16, "M": 512, "P": 64 * 512},
            options={"seqlens": torch.full([64], 8192, dtype=torch.int32)},
            dtypes=[torch.bfloat16],
        )
    },
    work=kv.Work(bytes=_decode_bytes),
)
def paged_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens: torch.Tensor,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """`paged_attention` with one query for each sequence."""
    cu_seqlens = torch.arange(len(q) + 1, device=q.device)
    return paged_attention(q, k_cache, v_cache, block_table, seqlens, cu_seqlens, scale, window, softcap)


_LSE = kv.Tensor("T H", dtype=torch.float32)


@kv.op(args={"out_a": "T H D", "lse_a": _LSE, "out_b": "T H D", "lse_b": _LSE}, grad=False, independent="T")
def merge_attention_states(
    out_a: torch.Tensor, lse_a: torch.Tensor, out_b: torch.Tensor, lse_b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attention over two sets of keys together. An lse of -inf is an empty set, and two give zeros."""
    lses = torch.stack([lse_a, lse_b], -1)
    is_empty = lses.isneginf().all(-1, keepdim=True)
    weights = lses.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    out = out_a.float() * weights[..., :1] + out_b.float() * weights[..., 1:]
    return out.to(out_a.dtype), lses.logsumexp(-1)
