"""What the launchers do to their arguments before a launch."""

import math

import torch
import triton

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_floats(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        require(tensor.dtype in _DTYPES, f"{name} must be float16, bfloat16 or float32, not {tensor.dtype}")
        require(
            tensor.is_cuda, f"{name} is on {tensor.device}: move it to a GPU, or call inside kv.interpret()"
        )


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """[rows, last dim], with the last dim dense so that loads coalesce. It copies only where it must."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


def tile(width: int, elements: int = 2048) -> tuple[int, int]:
    """The rows and columns of a tile. Narrow rows share a program, so that each has work enough."""
    columns = min(max(triton.next_power_of_2(width), 32), elements)
    return elements // columns, columns


def dense(x: torch.Tensor) -> torch.Tensor:
    """Contiguous, at an address that 16-byte loads can read. It copies only where it must."""
    if x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def require_shapes(**tensors: tuple[torch.Tensor, tuple[int, ...]]) -> None:
    for name, (tensor, shape) in tensors.items():
        require(
            tensor.shape == shape, f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}"
        )


def require_no_gradient(op: str, *tensors: torch.Tensor) -> None:
    """Or else a model would train on, with no gradient from here."""
    require(
        not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)),
        f"{op} is forward only: call it under torch.no_grad(), or on tensors that require no gradient",
    )


def require_integers(**tensors: torch.Tensor) -> None:
    for name, tensor in tensors.items():
        require(
            tensor.dtype in (torch.int32, torch.int64), f"{name} must be int32 or int64, not {tensor.dtype}"
        )
        require(tensor.is_cuda, f"{name} is on {tensor.device}: move it to a GPU")
