"""How each of torch's primitive ops rounds. An op that is not here is decomposed, or named in an error."""

from enum import Enum, auto


class OpKind(Enum):
    """The groups of ops that round alike. rules.py has one rule for each."""

    CONSTANT = auto()  # its result does not depend on its arguments' values
    SELECT = auto()  # pointwise, and exact
    MOVE = auto()  # moves or picks values, exactly
    STEP = auto()  # pointwise and discontinuous: noise can flip it
    EQUAL = auto()  # noise can make or break a tie
    ADD = auto()
    MULTIPLY = auto()
    FUNCTION = auto()  # pointwise and approximate
    SUM = auto()  # linear in its float arguments
    PRODUCT = auto()  # a sum of products, which may run on tensor cores
    CHAIN = auto()  # rounds once for each element along an axis
    SOLVE = auto()  # a backward-stable factorisation
    TRANSFORM = auto()  # a discrete Fourier transform


_NAMES = {
    OpKind.CONSTANT: """
        _assert_async _assert_scalar _assert_tensor_metadata _efficientzerotensor _linalg_check_errors
        _local_scalar_dense _unique2 allclose arange bartlett_window blackman_window empty empty_like
        empty_permuted empty_strided equal eye fft_fftfreq fft_rfftfreq full full_like hamming_window
        hann_window is_nonzero is_same_size kaiser_window linspace logspace new_empty new_empty_strided
        new_full new_ones new_zeros nonzero ones ones_like scalar_tensor tril_indices triu_indices
        unique_consecutive unique_dim zero zeros zeros_like
    """,
    OpKind.SELECT: """
        __and__ __lshift__ __or__ __rshift__ __xor__ abs bitwise_and bitwise_left_shift bitwise_not
        bitwise_or bitwise_right_shift bitwise_xor clamp clamp_max clamp_min copysign fmax fmin isfinite
        isinf isnan isneginf isposinf logical_and logical_not logical_or logical_xor maximum minimum
        nan_to_num neg relu where
    """,
    OpKind.MOVE: """
        _conj_physical _to_copy _unsafe_index _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d all amax amin aminmax any argmax argmin bucketize cat clone complex
        conj_physical constant_pad_nd copy count_nonzero cummax cummin diag_embed diagonal_backward
        diagonal_scatter embedding fill flip gather im2col index index_copy index_fill index_select isin
        kthvalue lift_fresh_copy masked_fill masked_scatter masked_scatter_backward masked_select max
        max_pool2d_with_indices max_pool3d_with_indices median min pixel_shuffle pixel_unshuffle
        reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d
        replication_pad2d replication_pad3d roll scatter searchsorted select_backward select_scatter
        slice_backward slice_scatter sort stack take topk tril triu upsample_nearest1d upsample_nearest2d
        upsample_nearest3d
    """,
    OpKind.STEP: "ceil floor floor_divide ge gt le lt round sgn sign signbit trunc",
    OpKind.EQUAL: "eq ne",
    OpKind.ADD: "add rsub sub",
    OpKind.MULTIPLY: "mul",
    OpKind.FUNCTION: """
        acos acosh asin asinh atan atan2 atanh cos cosh digamma div erf erfc erfinv exp exp2 expm1 fmod
        hypot lgamma log log10 log1p log2 polar pow reciprocal remainder rsqrt sigmoid sin sinh sqrt tan
        tanh
    """,
    OpKind.SUM: """
        _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _adaptive_avg_pool3d
        _adaptive_avg_pool3d_backward _index_put_impl _upsample_nearest_exact1d_backward
        _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward avg_pool2d
        avg_pool2d_backward avg_pool3d avg_pool3d_backward bincount col2im cumsum embedding_dense_backward
        index_add index_put max_pool2d_with_indices_backward max_pool3d_with_indices_backward mean
        reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
        replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward scatter_add
        scatter_reduce sum trace unfold_backward upsample_nearest1d_backward upsample_nearest2d_backward
        upsample_nearest3d_backward
    """,
    OpKind.PRODUCT: "bmm convolution convolution_backward dot mm mv",
    OpKind.CHAIN: "cumprod logcumsumexp prod",
    OpKind.SOLVE: """
        _linalg_solve_ex linalg_cholesky_ex linalg_inv_ex linalg_lu_solve linalg_solve_triangular
        triangular_solve
    """,
    OpKind.TRANSFORM: "_fft_c2c _fft_c2r _fft_r2c",
}
KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
# Exact for a real number, and functions of a complex one.
OF_MODULUS = ("abs", "sgn")

# The ops whose gradient can jump, at a tie or a kink.
KINKED = frozenset(
    """
    _cdist_forward _embedding_bag _pdist_forward _prelu_kernel abs abs_ amax amin aminmax celu clamp clamp_
    clamp_max clamp_max_ clamp_min clamp_min_ cudnn_grid_sampler cummax cummin elu fmax fmin ge
    grid_sampler_2d grid_sampler_3d gt hardsigmoid hardswish hardtanh hardtanh_ kthvalue le leaky_relu
    leaky_relu_ linalg_vector_norm lt max max_pool2d_with_indices max_pool3d_with_indices maximum median min
    minimum relu relu_ scatter_reduce sgn sign softshrink sort topk
    """.split()  # noqa: SIM905 (a list would take a line for each name)
)
