"""The words that CUTLASS's example 41 reads and writes. Tensors travel in files, as their raw storage."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F

from kverify.errors import UsageError
from kverify.kernels._operands import require, require_shapes

_DTYPES = {torch.float16: "f16", torch.bfloat16: "b16", torch.float32: "f32"}
_RESULTS = {"grad_query": "gQ", "grad_key": "gK", "grad_value": "gV"}


class Nonsense(Exception):
    """The answer does not follow the protocol."""


def request(
    folder: Path,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    delta: torch.Tensor,
    causal: bool,
    scale: float | None,
) -> str:
    if len(str(folder).split()) != 1:
        raise UsageError(
            f"the protocol cannot name {folder}, which has white space. Set TMPDIR to another folder."
        )
    require(
        q.ndim == v.ndim == 4 and q.dtype in _DTYPES, "q and v must be 4-d, in float16, bfloat16 or float32"
    )
    require(
        all(x.dtype == q.dtype for x in (k, v, out, grad_out)), "k, v, out and grad_out need the dtype of q"
    )
    (batch, n_queries, n_heads, key_size), (_, n_keys, _, value_size) = q.shape, v.shape
    rows, results = (batch, n_heads, n_queries), (batch, n_queries, n_heads, value_size)
    require_shapes(
        k=(k, (batch, n_keys, n_heads, key_size)), out=(out, results), grad_out=(grad_out, results)
    )
    require_shapes(lse=(lse[..., :n_queries], rows), delta=(delta, rows))
    require(q.numel() > 0 and v.numel() > 0, "the protocol has no empty tensors")
    fields = {
        "scale": key_size**-0.5 if scale is None else float(scale),
        "head_dim": key_size,
        "head_dim_value": value_size,
        "num_queries": n_queries,
        "num_keys": n_keys,
        "num_heads": n_heads,
        "custom_mask_type": int(causal),
        "num_batches": batch,
        "repeat_count": 1,
        "num_splits_key": max(n_keys // 128, 1),
    }
    padded = F.pad(lse[..., :n_queries].float(), (0, -n_queries % 32), value=torch.inf)
    lines = [_DTYPES[q.dtype], *(f"{name} {value}" for name, value in fields.items())]
    for name, prefix, axes, tensor in (
        ("query", "q", "BMH", q),
        ("key", "k", "BMH", k),
        ("value", "v", "BMH", v),
        ("logsumexp", "lse", "BH", padded),
        ("output", "o", "BMH", out.clone(memory_format=torch.contiguous_format)),
        ("grad_output", "gO", "BMH", grad_out),
        ("delta", "delta", "BH", delta.float()),
    ):
        storage, strides = _storage(tensor)
        (folder / name).write_bytes(storage)
        lines.append(
            f"tensor_begin {_DTYPES[tensor.dtype]}:{name} {len(storage)} file {folder / name} tensor_end"
        )
        lines += [f"{prefix}_stride{axis} {stride}" for axis, stride in zip(axes, strides, strict=False)]
    return "\n".join([*lines, *(f"tmpfile {folder / name}" for name in _RESULTS), ""])


def _span(shape: torch.Size, strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _storage(x: torch.Tensor) -> tuple[bytes, tuple[int, ...]]:
    """It keeps its strides, unless the last is not 1 or they would make a huge file."""
    x = x.detach()
    if x.stride(-1) != 1 or _span(x.shape, x.stride()) > 16 * x.numel() + 1024:
        x = x.clone(memory_format=torch.contiguous_format)
    flat = x.as_strided([_span(x.shape, x.stride())], [1])
    return flat.cpu().view(torch.uint8).numpy().tobytes(), x.stride()


def gradients(answer: str, folder: Path, *likes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    words = iter(answer.split())
    _expect(words, "OK")
    found = tuple(
        _tensor(words, folder, name, prefix, like)
        for (name, prefix), like in zip(_RESULTS.items(), likes, strict=True)
    )
    _expect(words, "runtime_ms")
    _number(words, float)
    return found


def _tensor(words: Iterator[str], folder: Path, name: str, prefix: str, like: torch.Tensor) -> torch.Tensor:
    _expect(words, "tensor_begin", f"{_DTYPES[like.dtype]}:{name}")
    size, file = int(_number(words, int)), folder / name
    _expect(words, "file", str(file), "tensor_end")
    strides = []
    for axis in "BMH":
        _expect(words, f"{prefix}_stride{axis}")
        strides.append(int(_number(words, int)))
    if not file.is_file() or file.stat().st_size != size or size % like.itemsize:
        raise Nonsense(
            f"the file of {name} does not hold the {size} bytes of whole elements that it announced"
        )
    if _span(like.shape, (*strides, 1)) * like.itemsize > size or max(strides) >= 2**63:
        raise Nonsense(
            f"{name} of the shape {tuple(like.shape)} and the strides {strides} needs more than {size} bytes"
        )
    storage = torch.frombuffer(bytearray(file.read_bytes()), dtype=like.dtype)
    return storage.as_strided(like.shape, (*strides, 1)).to(like.device, copy=True)


def _expect(words: Iterator[str], *expected: str) -> None:
    for due in expected:
        if (word := next(words, None)) != due:
            raise Nonsense(f"expected {due!r}, and got {'no more' if word is None else repr(word[:80])}")


def _number(words: Iterator[str], kind: type[int] | type[float]) -> float:
    word = next(words, "")
    try:
        if (number := kind(word)) >= 0:
            return number
    except ValueError:
        pass
    raise Nonsense(f"expected a number from 0, and got {word[:80]!r}")
