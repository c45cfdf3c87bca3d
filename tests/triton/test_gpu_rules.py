"""What a GPU refuses or does otherwise than numpy would, by Triton's source and the GPU's machine code."""

import contextvars

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import _allocation
from triton.tools.tensor_descriptor import TensorDescriptor

from kverify._triton import watch
from kverify.errors import CompileError, KernelFault, MemoryFault


@triton.jit
def fill(x_ptr):
    tl.store(x_ptr + tl.program_id(0), 1)


def test_a_cooperative_grid_must_be_resident():
    x = torch.zeros(2113)
    with watch("cpu"):
        fill[(2112,)](x, launch_cooperative_grid=True)
        for programs, warps in [(2113, 4), (265, 32)]:
            with pytest.raises(KernelFault, match=f"all {programs:,} programs of a cooperative grid"):
                fill[(programs,)](x, launch_cooperative_grid=True, num_warps=warps)
    assert x.sum() == 2112


@triton.jit
def fill_described(x_ptr):
    tl.make_tensor_descriptor(x_ptr, [16], [1], [16]).store([0], tl.full([16], 1, tl.float32))


@pytest.mark.parametrize(
    ("allocator", "error"),
    [
        (_allocation.NullAllocator(), "no allocator is set"),
        (lambda size, *_: torch.empty(size, dtype=torch.int8), "what the allocator returns is on the host"),
    ],
)
def test_a_descriptor_made_in_a_kernel_needs_memory_on_the_gpu(allocator, error):
    x = torch.zeros(16)

    def launch():
        triton.set_allocator(allocator)
        with watch("cpu"):
            fill_described[(1,)](x)

    with pytest.raises(KernelFault, match=error):
        contextvars.copy_context().run(launch)


@triton.jit
def store_tile(target, row):
    target.store([row, 0], tl.full([2, 8], 1, tl.float32))


def test_a_descriptor_store_at_a_negative_offset_is_refused():
    x = torch.zeros(4, 8)
    with watch("cpu"), pytest.raises(MemoryFault, match="negative offset"):
        store_tile[(1,)](TensorDescriptor.from_tensor(x, [2, 8]), -1)


def test_a_descriptor_store_runs_past_a_ragged_row():
    x = torch.zeros(2, 12)
    with watch("cpu"):
        store_tile[(1,)](TensorDescriptor(x, [2, 3], [12, 1], [2, 8]), 0)
    assert x.sum(1).tolist() == [4, 4]


@triton.jit
def divide(x_ptr, zero):
    x = tl.load(x_ptr)
    tl.store(x_ptr + 1, x // zero)
    tl.store(x_ptr + 2, x % zero)


@pytest.mark.parametrize("number", [7, -7, 0])
def test_an_integer_division_by_zero_sets_every_bit(number, device):
    x = torch.tensor([number, 0, 0], dtype=torch.int32, device=device)
    with watch(device):
        divide[(1,)](x, 0)
    assert x[1] == -1
    # Beside a quotient, LLVM makes the remainder from it, as `x - x // 0 * 0`.
    assert x[2] == (number if device == "cuda" else -1)


@triton.jit
def store_scalars(x_ptr, brain: tl.bfloat16, half: tl.float16):
    tl.store(x_ptr, brain)
    tl.store(x_ptr + 1, half)


def test_a_bf16_scalar_is_truncated_and_an_fp16_one_rounded(device):
    x = torch.zeros(2, device=device)
    with watch(device):
        store_scalars[(1,)](x, 1 - 2**-13, 1 - 2**-13)
    assert x.tolist() == [1 - 2**-8, 1]


@triton.jit
def reordered(x_ptr: tl.const, y_ptr, HOW: tl.constexpr):
    i = tl.arange(0, 512)
    if HOW == "cat":
        whole = tl.cat(tl.load(x_ptr + i), tl.load(x_ptr + 512 + i), can_reorder=True)
    else:
        whole = tl.reshape(tl.load(x_ptr + i[:, None] * 2 + tl.arange(0, 2)), [1024], can_reorder=True)
    tl.store(y_ptr + tl.arange(0, 1024), whole)


@pytest.mark.filterwarnings("ignore:.*can_reorder")
@pytest.mark.parametrize("how", ["cat", "reshape"])
def test_can_reorder_keeps_the_values_and_not_their_order(how):
    x, y = torch.arange(1024.0), torch.zeros(1024)
    with watch("cpu"):
        reordered[(1,)](x, y, how)
    assert torch.equal(y.sort().values, x)
    assert not torch.equal(y, x)


def test_a_descriptor_of_a_host_tensor_is_refused():
    with watch("cpu"), pytest.raises(KernelFault, match="target is on the host"):
        store_tile[(1,)](TensorDescriptor.from_tensor(torch.zeros(4, 8), [2, 8]), 0)


def test_32_warps_are_too_many_threads_on_amd():
    x = torch.zeros(1)
    with watch("cpu", compile_for=["gfx942"]), pytest.raises(CompileError, match="threads, Required: 2048"):
        fill[(1,)](x, num_warps=32)


@triton.jit
def two_products(a_ptr, out_ptr):
    m, n, k = tl.arange(0, 128)[:, None], tl.arange(0, 512), tl.arange(0, 16)
    a = tl.load(a_ptr + m * 16 + k)
    first, second = tl.zeros([128, 512], tl.float32), tl.zeros([128, 512], tl.float32)
    for step in range(tl.num_programs(0)):
        first = tl.dot(a, tl.load(a_ptr + step + k[:, None] + n), first)
        second = tl.dot(a, tl.load(a_ptr + step + k[:, None] + 2 * n), second)
    tl.store(out_ptr + m * 512 + n, first * second)


@pytest.mark.slow
def test_blackwell_has_512_columns_of_tensor_memory():
    a, out = torch.zeros(2048, dtype=torch.float16), torch.zeros(128 * 512)
    with watch("cpu", compile_for=["sm_100"]), pytest.raises(CompileError, match="tensor memory"):
        two_products[(1,)](a, out, num_stages=1)
