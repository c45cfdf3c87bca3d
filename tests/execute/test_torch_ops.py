"""Wrappers that leave a part of their work to torch."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kverify as kv


class ReadsPastOddRows(TorchDispatchMode):
    """What torch's bf16 matmul does on a CPU with AMX, on any CPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            a = args[0]
            if a.shape[1] % 2 and a.stride(1) == 1 and a.stride(0) > a.shape[1] and len(a) > 1:
                result[:-1] += 0 * a.as_strided((len(a) - 1, 1), a.stride(), a.storage_offset() + a.shape[1])
        return result


def through_a_padded_buffer(product):
    def kernel(a, b):
        return product(a.new_empty(len(a), 16)[:, : a.shape[1]].copy_(a), b)

    return kernel


def in_place(a, b):
    out = a.new_zeros(len(a), 32)[:, : b.shape[1]]
    out.addmm_(a, b)
    return out


@pytest.mark.parametrize("product", [torch.mm, in_place])
def test_the_gap_after_a_row_stays_out_of_a_matmul(product):
    operands = torch.randn(21, 9).bfloat16(), torch.randn(9, 24).bfloat16()
    with ReadsPastOddRows():
        kv.assert_matches(through_a_padded_buffer(product), torch.mm, operands, grad=False)
