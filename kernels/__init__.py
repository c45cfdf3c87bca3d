"""Triton kernels for the ops in `kverify.references`. Without a GPU, call them inside `kv.interpret()`."""

from kverify.kernels.activation import swiglu
from kverify.kernels.attention import fmha
from kverify.kernels.attention_backward import fmha_backward
from kverify.kernels.norm import rms_norm
from kverify.kernels.rotary import rope

__all__ = ["fmha", "fmha_backward", "rms_norm", "rope", "swiglu"]
