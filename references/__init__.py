"""Reference implementations, with their argument descriptions. They compute in the dtype they are given."""

from kverify.references.attention import fmha, fmha_backward
from kverify.references.transformer import rms_norm, rope, swiglu

__all__ = ["fmha", "fmha_backward", "rms_norm", "rope", "swiglu"]
