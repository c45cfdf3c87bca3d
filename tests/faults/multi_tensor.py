"""A Triton AdamW over a table of pointers, and the usual ways to get one wrong."""

import torch
import triton
import triton.language as tl

TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
TENSORS = 48  # for each launch
CHUNK = 2**15


@triton.jit
def _adamw(
    table, lr, beta1, beta2, rest1, rest2, eps, decay, correction1, correction2,
    PARAM: tl.constexpr, STATE: tl.constexpr, FAULT: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = table + 6 * tl.program_id(0)
    p_ptr, g_ptr = tl.load(row).to(tl.pointer_type(PARAM)), tl.load(row + 1).to(tl.pointer_type(PARAM))
    m_ptr, v_ptr = tl.load(row + 2).to(tl.pointer_type(STATE)), tl.load(row + 3).to(tl.pointer_type(STATE))
    first, n = tl.load(row + 4), tl.load(row + 5)
    for start in range(first, tl.minimum(first + CHUNK, n), BLOCK):
        at = start + tl.arange(0, BLOCK)
        mask = at < n + (FAULT == "writes past the end")
        p, g = tl.load(p_ptr + at, mask, 0).to(tl.float32), tl.load(g_ptr + at, mask, 0).to(tl.float32)
        m = beta1 * tl.load(m_ptr + at, mask, 0).to(tl.float32) + rest1 * g
        v = beta2 * tl.load(v_ptr + at, mask, 0).to(tl.float32) + rest2 * g * g
        if FAULT == "moment in bf16":
            v = v.to(tl.bfloat16).to(tl.float32)
        p = p * decay - lr * (m / correction1) / (tl.sqrt(v / correction2) + eps)
        tl.store(p_ptr + at, p.to(PARAM, "rtz") if FAULT == "truncates" else p, mask)
        tl.store(m_ptr + at, m, mask)
        tl.store(v_ptr + at, v, mask)


def adamw_with(fault=None):
    kept = {}

    def adamw(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        step,
        lr=1e-3,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        weight_decay=1e-2,
    ):
        assert all(x.is_contiguous() for x in (*params, *grads, *exp_avgs, *exp_avg_sqs)), "strided"
        if fault == "stale table":  # the gradients are other tensors in each step
            grads = _first_with(kept, params, grads)
        if fault == "stale step":
            step = _first_with(kept, params, step)
        if fault == "late correction":
            step = min(step, 1000)
        positions = list(zip(params, grads, exp_avgs, exp_avg_sqs, strict=True))
        for first in range(0, len(positions), TENSORS):
            rows = [
                [*(x.data_ptr() for x in tensors), start, tensors[0].numel()]
                for tensors in positions[first : first + TENSORS - (fault == "drops one of each launch")]
                for start in range(0, tensors[0].numel(), CHUNK)[: 1 if fault == "one chunk" else None]
            ]
            if rows:
                _adamw[(len(rows),)](
                    torch.tensor(rows, dtype=torch.int64, device=params[0].device),
                    *(lr, beta1, beta2, 1 - beta1, 1 - beta2, eps, 1 - lr * weight_decay),
                    *(1 - beta1**step, 1 - beta2**step),
                    *(TYPES[params[0].dtype], TYPES[exp_avgs[0].dtype], fault, CHUNK, 4096),
                )

    return adamw


def _first_with(kept, params, value):
    """What came with these very parameters when they were first seen, unless torch has written to them."""
    if kept.get("params") is not params[0] or kept["version"] != params[0]._version:
        kept.update(params=params[0], version=params[0]._version, value=value)
    return kept["value"]
