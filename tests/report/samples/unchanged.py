"""The checks behind baseline_1.json, which the release ffa3f5b wrote in the quick profile with seed 0."""

import torch.nn.functional as F

import kverify as kv


def swiglu(a, b):
    return F.silu(a) * b


def softmax(x):
    return x.softmax(-1)


gated = kv.check(swiglu, swiglu, {"a": "B T D", "b": "B T D"}, dtypes=["bf16", "fp32"])
normalised = kv.check(softmax, softmax, {"x": "... D"}, dtypes=["bf16", "fp32"])
