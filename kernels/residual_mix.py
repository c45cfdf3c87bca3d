"""Phase 1 of the attention residuals: each query's softmax mix of the finished sources."""

from typing import Any

import torch
import triton
import triton.language as tl

import kverify as kv
from kverify import references
from kverify.kernels._operands import dense, require, require_floats
from kverify.kernels._sources import LIMITS, MAX_PARTIALS, rms_of, whole_rows
from kverify.kernels._tiles import load_column, load_row, load_tile, my_rows, store_tile

_COUNTS = ["n_sources", "n_queries", "n_rows"]


@triton.jit(do_not_specialize=_COUNTS)
def _forward(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    n_sources: tl.tensor,
    n_queries: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """An online softmax over the sources."""
    rows, query = my_rows(n_queries, BLOCK_ROWS)
    cols, step = tl.arange(0, BLOCK_COLS), n_rows.to(tl.int64) * width
    q = load_row(queries_ptr + query * width, cols, width)
    peak = tl.full([BLOCK_ROWS, 1], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_ROWS, 1], tl.float32)
    mixed = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for source in range(n_sources):
        x = load_tile(values_ptr + source * step, width, rows, cols, n_rows, width)
        logit = tl.sum(x * q, 1)[:, None] * rms_of(x, width, eps)
        tl.store(
            logits_ptr + (query * n_sources + source) * n_rows + rows[:, None], logit, rows[:, None] < n_rows
        )
        new_peak = tl.maximum(peak, logit)
        shift = tl.where(new_peak == -float("inf"), 0.0, new_peak)  # -inf minus -inf is NaN
        weight, decay = tl.exp(logit - shift), tl.exp(peak - shift)
        mixed, total, peak = mixed * decay + weight * x, total * decay + weight, new_peak
    store_tile(out_ptr + query * step, mixed / total, width, rows, cols, n_rows, width)
    tl.store(lse_ptr + query * n_rows + rows[:, None], peak + tl.log(total), rows[:, None] < n_rows)


@triton.jit(do_not_specialize=_COUNTS)
def _backward_weights(
    values_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    dweights_ptr: tl.tensor,
    n_sources: tl.tensor,
    n_queries: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, query = my_rows(n_queries, BLOCK_ROWS)
    cols, step = tl.arange(0, BLOCK_COLS), n_rows.to(tl.int64) * width
    grad = load_tile(grad_ptr + query * step, width, rows, cols, n_rows, width)
    for source in range(n_sources):
        x = load_tile(values_ptr + source * step, width, rows, cols, n_rows, width)
        tl.store(
            dweights_ptr + (query * n_sources + source) * n_rows + rows, tl.sum(grad * x, 1), rows < n_rows
        )


@triton.jit(do_not_specialize=_COUNTS)
def _backward_values(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    dvalues_ptr: tl.tensor,
    n_sources: tl.tensor,
    n_queries: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    rows, source = my_rows(n_sources, BLOCK_ROWS)
    cols, step = tl.arange(0, BLOCK_COLS), n_rows.to(tl.int64) * width
    direct = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    pull = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)  # the gradient of the normed source
    for query in range(n_queries.to(tl.int64)):
        mine = (query * n_sources + source) * n_rows
        grad = load_tile(grad_ptr + query * step, width, rows, cols, n_rows, width)
        direct += load_column(weights_ptr + mine, rows, n_rows) * grad
        pull += load_column(dlogits_ptr + mine, rows, n_rows) * load_row(
            queries_ptr + query * width, cols, width
        )
    x = load_tile(values_ptr + source * step, width, rows, cols, n_rows, width)
    rms = rms_of(x, width, eps)
    through_norm = (pull - x * rms * (tl.sum(pull * x * rms, 1)[:, None] / width)) * rms
    store_tile(dvalues_ptr + source * step, direct + through_norm, width, rows, cols, n_rows, width)


@triton.jit(do_not_specialize=_COUNTS)
def _backward_queries(
    values_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    n_sources: tl.tensor,
    n_queries: tl.tensor,
    n_rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    """Partial sums instead of atomics, so that the result is the same in every run."""
    query, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cols, length = tl.arange(0, BLOCK_COLS), n_sources.to(tl.int64) * n_rows
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLS], tl.float32)
    for start in range(part * BLOCK_ROWS, length, tl.num_programs(1) * BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        x = load_tile(values_ptr, width, rows, cols, length, width)
        dlogit = load_column(dlogits_ptr + query * length, rows, length)
        total += tl.where(rows[:, None] < length, dlogit * rms_of(x, width, eps), 0.0) * x
    tl.store(partial_ptr + (part * n_queries + query) * width + cols, tl.sum(total, 0), cols < width)


class _Phase1(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, queries: torch.Tensor, eps: float
    ) -> tuple[torch.Tensor, ...]:
        values, queries, tile = dense(values), dense(queries), whole_rows(values)
        (n_sources, *tokens, width), n_queries, n_rows = values.shape, len(queries), values.shape[1:3].numel()
        out = values.new_empty(n_queries, *tokens, width)
        lse = values.new_empty(n_queries, *tokens, dtype=torch.float32)
        logits = lse.new_empty(n_queries, n_sources, *tokens)
        ctx.sizes, ctx.eps = (n_sources, n_queries, n_rows, width), eps
        _forward[(triton.cdiv(n_rows, tile["BLOCK_ROWS"]) * n_queries,)](
            values, queries, out, lse, logits, *ctx.sizes, eps, **tile
        )
        ctx.save_for_backward(values, queries, logits)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor, grad_lse: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        values, queries, logits = ctx.saved_tensors
        (n_sources, n_queries, n_rows, width), grad, tile = ctx.sizes, dense(grad), whole_rows(values)
        row_blocks = triton.cdiv(n_rows, tile["BLOCK_ROWS"])
        weights, dweights = logits.softmax(1), torch.empty_like(logits)
        _backward_weights[(row_blocks * n_queries,)](values, grad, dweights, *ctx.sizes, **tile)
        dlogits = dense(weights * (dweights - (weights * dweights).sum(1, keepdim=True) + grad_lse[:, None]))
        dvalues = dqueries = None
        if ctx.needs_input_grad[0]:
            dvalues = torch.empty_like(values)
            _backward_values[(row_blocks * n_sources,)](
                values, queries, grad, weights, dlogits, dvalues, *ctx.sizes, ctx.eps, **tile
            )
        if ctx.needs_input_grad[1]:
            partials = logits.new_empty(min(row_blocks, MAX_PARTIALS), n_queries, width)
            _backward_queries[(n_queries, len(partials))](
                values, dlogits, partials, *ctx.sizes, ctx.eps, **tile
            )
            dqueries = partials.sum(0)
        return dvalues, dqueries, None


@kv.implements(references.attn_res_phase1, dims=LIMITS, precision="fused")
def attn_res_phase1(
    values: torch.Tensor, queries: torch.Tensor, eps: float = 2**-23
) -> tuple[torch.Tensor, torch.Tensor]:
    """values is [N, B, T, D], with D up to 8192. Returns the mixes, [S, B, T, D], and their fp32 lse."""
    require_floats(values=values, queries=queries)
    require(
        values.ndim == 4 and queries.shape[1:] == values.shape[3:] and len(values) > 0,
        f"expected values [N, B, T, D] with N from 1, and queries [S, D], not {tuple(values.shape)} and "
        f"{tuple(queries.shape)}",
    )
    out, lse = _Phase1.apply(values, queries, float(eps))
    return out, lse
