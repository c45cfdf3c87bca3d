"""A stand-in for CUTLASS's example 41, with the same demands. Its argument picks a way to misbehave."""

import os
import sys
import time

import numpy as np

MODE = sys.argv[1]
WORDS = (word for line in sys.stdin for word in line.split())
STRIDES = {}


def field(name):
    assert next(WORDS) == name, name
    return next(WORDS)


def read(name, prefix, axes, shape):
    kind, found = field("tensor_begin").split(":")
    size, path = int(next(WORDS)), field("file")
    assert (found, next(WORDS), os.path.getsize(path)) == (name, "tensor_end", size)
    flat = np.fromfile(path, {"f16": np.float16, "b16": np.uint16, "f32": np.float32}[kind])
    flat = (flat.astype(np.uint32) << 16).view(np.float32) if kind == "b16" else flat
    assert kind == (DTYPE if axes == "BMH" else "f32")
    strides = STRIDES[prefix] = [int(field(f"{prefix}_stride{axis}")) for axis in axes]
    if MODE == "ignores strides" and prefix == "q":
        return flat.reshape(shape).astype(np.float64)
    offsets = sum(index * stride for index, stride in zip(np.indices(shape), [*strides, 1], strict=True))
    return flat[offsets].astype(np.float64)


def abort(reason):
    """As the real program ends after a fault on the GPU, but with no core dump."""
    print(reason, file=sys.stderr, flush=True)
    os._exit(134)


def used_strides(prefix):
    """Those of a batch or a head count only if there is a second one."""
    batch, row, head = STRIDES[prefix]
    return [batch if B > 1 else 0, row, head if H > 1 else 0]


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
K, Kv, Mq, Mkv, H, causal, B, repeats = (int(field(name)) for name in names.split())
splits = int(field("num_splits_key"))
q, k, v = (
    read("query", "q", "BMH", (B, Mq, H, K)),
    read("key", "k", "BMH", (B, Mkv, H, K)),
    read("value", "v", "BMH", (B, Mkv, H, Kv)),
)
lse = read("logsumexp", "lse", "BH", (B, H, Mq + -Mq % 32))
assert np.isposinf(lse[..., Mq:]).all()
out = read("output", "o", "BMH", (B, Mq, H, Kv))
grad, delta = read("grad_output", "gO", "BMH", (B, Mq, H, Kv)), read("delta", "delta", "BH", (B, H, Mq))

# What the real program checks.
if (
    max(K, Kv) > 128
    or not 1 <= splits <= -(-Mkv // (64 if DTYPE == "f32" else 128))
    or STRIDES["o"][1] != H * Kv
    or any(stride % 8 for stride in STRIDES["lse"])
    or any(stride % 4 for prefix in "qkv" for stride in used_strides(prefix))
):
    sys.exit(2)
# What it needs and does not check.
steps = [K, Kv, *(stride for prefix in ("q", "k", "v", "o", "gO") for stride in used_strides(prefix))]
if any(step % (4 if DTYPE == "f32" else 8) for step in steps):
    abort("misaligned address")
if splits > 1 and repeats:
    abort("a second launch found the counters of the first")
if DTYPE != "f32":
    places = np.tensordot([*STRIDES["delta"], 1], np.indices(delta.shape), 1)
    if len(np.unique(places)) < places.size:
        abort("two queries write their delta to one place")
    delta = np.einsum("bihc,bihc->bhi", grad, out)
if max(B, H) > 65535:  # the launch fails, and nothing notices
    grad, delta = 0 * grad, 0 * delta
if np.isinf(k).any() or (DTYPE == "f32" and np.isinf(q).any()):
    grad = grad * np.nan

visible = np.tri(Mq, Mkv, dtype=bool) | (not causal or MODE == "not causal")
p = np.where(visible, np.exp(scale * np.einsum("bihc,bjhc->bhij", q, k) - lse[..., :Mq, None]), 0)
ds = scale * p * (np.einsum("bihc,bjhc->bhij", grad, v) - delta[..., None])
summed = 128 if MODE == "lost split" and splits > 1 else Mkv
print("OK")
write("grad_query", "gQ", np.einsum("bhij,bjhc->bihc", ds[..., :summed], k[:, :summed]))
write("grad_key", "gK", np.einsum("bhij,bihc->bjhc", ds, q))
write("grad_value", "gV", np.einsum("bhij,bihc->bjhc", p, grad))
print("runtime_ms", 0.25 if repeats else "inf")
