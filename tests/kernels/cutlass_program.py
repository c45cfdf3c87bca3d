"""A small program that speaks the protocol of CUTLASS's example 41. Its argument picks a way to misbehave."""

import os
import sys
import time

import numpy as np

MODE = sys.argv[1]
WORDS = (word for line in sys.stdin for word in line.split())


def field(name):
    assert next(WORDS) == name, name
    return next(WORDS)


def read(name, prefix, axes, shape):
    kind, found = field("tensor_begin").split(":")
    size, path = int(next(WORDS)), field("file")
    assert (found, next(WORDS), os.path.getsize(path)) == (name, "tensor_end", size)
    flat = np.fromfile(path, {"f16": np.float16, "b16": np.uint16, "f32": np.float32}[kind])
    flat = (flat.astype(np.uint32) << 16).view(np.float32) if kind == "b16" else flat
    strides = [int(field(f"{prefix}_stride{axis}")) for axis in axes] + [1]
    offsets = sum(index * stride for index, stride in zip(np.indices(shape), strides, strict=True))
    return flat[offsets].astype(np.float64)


def write(name, prefix, values):
    """With the heads outermost, so that the strides matter."""
    path, stored = field("tmpfile"), np.ascontiguousarray(values.transpose(2, 0, 1, 3), np.float32)
    if DTYPE == "b16":
        bits = stored.view(np.uint32)
        stored = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    stored = stored.astype(np.float16) if DTYPE == "f16" else stored
    (stored.ravel()[:-1] if MODE == "short" else stored).tofile(path)
    _, batch, rows, size = stored.shape
    print(f"tensor_begin {DTYPE}:{name} {stored.nbytes} file {path} tensor_end")
    print(f"{prefix}_strideB {rows * size} {prefix}_strideM {size} {prefix}_strideH {batch * rows * size}")


print("a word on stderr", file=sys.stderr, flush=True)
if MODE == "hang":
    time.sleep(600)
if MODE == "die":
    os.kill(os.getpid(), 9)
if MODE in ("exit", "babble"):
    print("hello")
    sys.exit(3 if MODE == "exit" else 0)

DTYPE, scale = next(WORDS), float(field("scale"))
names = "head_dim head_dim_value num_queries num_keys num_heads custom_mask_type num_batches repeat_count"
K, Kv, Mq, Mkv, H, causal, B, _, splits = (int(field(name)) for name in [*names.split(), "num_splits_key"])
assert splits == max(Mkv // 128, 1)
if max(K, Kv) > 128:
    sys.exit(2)
q, k, v = (
    read("query", "q", "BMH", (B, Mq, H, K)),
    read("key", "k", "BMH", (B, Mkv, H, K)),
    read("value", "v", "BMH", (B, Mkv, H, Kv)),
)
lse = read("logsumexp", "lse", "BH", (B, H, Mq + -Mq % 32))
assert np.isposinf(lse[..., Mq:]).all()
read("output", "o", "BMH", (B, Mq, H, Kv))
grad, delta = read("grad_output", "gO", "BMH", (B, Mq, H, Kv)), read("delta", "delta", "BH", (B, H, Mq))

visible = np.tri(Mq, Mkv, dtype=bool) | (not causal or MODE == "not causal")
p = np.where(visible, np.exp(scale * np.einsum("bihc,bjhc->bhij", q, k) - lse[..., :Mq, None]), 0)
ds = scale * p * (np.einsum("bihc,bjhc->bhij", grad, v) - delta[..., None])
print("OK")
write("grad_query", "gQ", np.einsum("bhij,bjhc->bihc", ds, k))
write("grad_key", "gK", np.einsum("bhij,bihc->bjhc", ds, q))
write("grad_value", "gV", np.einsum("bhij,bihc->bjhc", p, grad))
print("runtime_ms 0.25")
