"""Mutants that change some bits and are still right. These labels are model-labelled."""

# By the fault's name, the reason.
EQUIVALENTS: dict[str, str] = {
    "add_rms_norm: _fused_add_rms_norm_backward_kernel+70: "
    "casting_mode == _CASTING_MODE_LLAMA -> casting_mode != _CASTING_MODE_LLAMA": (
        "it leaves out one rounding to the input's dtype, as the kernel's other casting modes do"
    ),
}
