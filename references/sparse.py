"""Causal attention in which each block of queries sees only some blocks of keys."""

import torch
import torch.nn.functional as F

import kverify as kv
from kverify.references.causal import MODEL_DIMS, MODEL_OPTIONS, PADDED_ARGS, attend

_BLOCKS = {"block_m": [64, 16, 32], "block_n": [64, 16, 32]}
_TOP_K = {"top_k": [2, 1, 5], **_BLOCKS}
_MODEL = {"model": kv.Example(MODEL_DIMS, options={"top_k": 5}, dtypes=[torch.float16])}


def _means(x: torch.Tensor, block: int) -> torch.Tensor:
    size = x.shape[-2]
    counts = (size - torch.arange(0, size, block, device=x.device)).clamp(max=block)
    blocks = torch.unflatten(F.pad(x, (0, 0, 0, -size % block)), -2, (len(counts), block))
    return blocks.sum(-2) / counts[:, None]


def _block_scores(q: torch.Tensor, k: torch.Tensor, block_m: int, block_n: int) -> torch.Tensor:
    query_starts, key_starts = (torch.arange(0, q.shape[-2], n, device=q.device) for n in (block_m, block_n))
    scores = _means(q, block_m) @ _means(k, block_n).mT
    return scores.masked_fill(key_starts > query_starts[:, None], -torch.inf)


def _listed(block_index: torch.Tensor, key_blocks: int) -> torch.Tensor:
    """[B, H, query blocks, key blocks]"""
    return (block_index[..., None] == torch.arange(key_blocks, device=block_index.device)).any(-2)


def _score_range(
    q: torch.Tensor, k: torch.Tensor, block_m: int, block_n: int, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Where a score may lie, if the means are summed in fp32, and they and the score rounded to `dtype`."""
    q, k, info = q.double(), k.double(), torch.finfo(dtype)
    scores, q_mean, k_mean = _block_scores(q, k, block_m, block_n), _means(q, block_m), _means(k, block_n)
    rounding = info.eps * (3 * (q_mean.square() @ k_mean.square().mT).sqrt() + scores.abs())
    summing = 2**-20 * _means(q.abs(), block_m) @ _means(k.abs(), block_n).mT
    lengths = 1 + q_mean.norm(dim=-1)[..., :, None] + k_mean.norm(dim=-1)[..., None, :]
    slack = (rounding + summing + 3 * info.smallest_normal * info.eps * lengths).nan_to_num(0, 0, 0)
    return scores - slack, scores + slack


def _is_a_best_choice(
    got: torch.Tensor,
    expected: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    block_m: int,
    block_n: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    low, high = _score_range(q, k, block_m, block_n, dtype)
    kept, due = (_listed(index, low.shape[-1]) for index in (got, expected))
    is_list = (kept.sum(-1) == got.shape[-1]) & (got.diff() > 0).all(-1)
    unbeaten = high.masked_fill(~kept, torch.inf).amin(-1) >= low.masked_fill(kept, -torch.inf).amax(-1)
    lowest_first = ((kept == due) | ~high.isneginf()).all(-1)
    return (is_list & (unbeaten & lowest_first | low.isnan().any(-1)))[..., None]


@kv.op(
    args={"q": "B H N D", "k": "B H N D", **_TOP_K},
    grad=False,
    outputs={"out": kv.Output(judge=_is_a_best_choice)},
    independent=["B", "H"],
    examples=_MODEL,
    work=kv.Work(bytes=lambda q, k: q.nbytes + k.nbytes),
)
def block_topk_index(
    q: torch.Tensor, k: torch.Tensor, top_k: int, block_m: int = 64, block_n: int = 64
) -> torch.Tensor:
    """For each block of queries, the blocks of keys whose mean best matches its own, in ascending order."""
    best_first = _block_scores(q, k, block_m, block_n).argsort(dim=-1, descending=True, stable=True)
    return best_first[..., :top_k].sort().values.int()


def _any_index(B: int, H: int, N: int, kept: int, block_m: int, block_n: int) -> torch.Tensor:
    order = torch.rand(B, H, -(-N // block_m), -(-N // block_n)).argsort()
    return order[..., :kept].sort().values.int()


def _flops(seqlens: torch.Tensor, block_index: torch.Tensor, D: int, block_m: int, block_n: int) -> int:
    """For each pair of a query and a key that it sees."""
    rows = torch.arange(block_index.shape[2] * block_m).view(-1, 1, block_m)
    seen = (rows + 1 - block_index[..., None] * block_n).clamp(0, block_n)
    return 4 * D * int((seen * (rows < seqlens.view(-1, 1, 1, 1, 1))).sum())


def _first_mask(block_index: torch.Tensor, N: int, block_n: int) -> torch.Tensor:
    return _listed(block_index[0, 0], -(-N // block_n))


@kv.op(
    args={
        **PADDED_ARGS,
        "block_index": kv.Tensor(
            "B H cdiv(N, block_m) min(kept, cdiv(N, block_n))", dtype=torch.int32, build=_any_index
        ),
        **_BLOCKS,
    },
    dims={"kept": [1, 2, 5]},
    grad=False,
    independent=["B", "H"],
    examples={"model": kv.Example({**MODEL_DIMS, "kept": 5}, options=MODEL_OPTIONS, dtypes=[torch.float16])},
    work=kv.Work(flops=_flops),
    pictures={"block mask of the first head": _first_mask},
)
def block_sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seqlens: torch.Tensor,
    block_index: torch.Tensor,
    scale: float | None = None,
    block_m: int = 64,
    block_n: int = 64,
) -> torch.Tensor:
    """Causal attention in which a query also needs the key's block among those listed for its own."""
    positions = torch.arange(q.shape[-2], device=q.device)
    listed = _listed(block_index, -(-len(positions) // block_n))
    return attend(q, k, v, seqlens, scale, listed[..., positions // block_m, :][..., positions // block_n])


def _is_settled(
    q: torch.Tensor,
    k: torch.Tensor,
    top_k: int,
    block_m: int,
    block_n: int,
    dtype: torch.dtype,
    block_index: torch.Tensor | None,
) -> torch.Tensor:
    """All rows under the kernel's own index. Without it, those that no near-tie could change."""
    if block_index is not None:
        return torch.tensor(True)
    low, high = _score_range(q, k, block_m, block_n, dtype)
    kept = _listed(block_topk_index(q.double(), k.double(), top_k, block_m, block_n), low.shape[-1])
    rival = high.masked_fill(kept, -torch.inf).amax(-1)
    settled = (low.masked_fill(~kept, torch.inf).amin(-1) > rival) | rival.isneginf()
    return settled[..., torch.arange(q.shape[-2]) // block_m, None]


def _first_choice(q: torch.Tensor, k: torch.Tensor, top_k: int, block_m: int, block_n: int) -> torch.Tensor:
    index = block_topk_index(q[:1, :1].double(), k[:1, :1].double(), top_k, block_m, block_n)
    return _first_mask(index, q.shape[-2], block_n)


@kv.op(
    args={**dict.fromkeys("qkv", "B H N D"), **_TOP_K},
    grad=False,
    outputs={"out": kv.Output(where=_is_settled)},
    independent=["B", "H"],
    examples=_MODEL,
    pictures={"block mask of the first head": _first_choice},
)
def topk_sparse_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    top_k: int,
    block_m: int = 64,
    block_n: int = 64,
    *,
    block_index: torch.Tensor | None = None,
) -> torch.Tensor:
    """The index, then the attention. A check may give it the kernel's own `block_index`, by `kv.Chosen`."""
    if block_index is None:
        block_index = block_topk_index(q, k, top_k, block_m, block_n)
    seqlens = torch.full(q.shape[:1], q.shape[-2], device=q.device)
    return block_sparse_attention(q, k, v, seqlens, block_index, None, block_m, block_n)
