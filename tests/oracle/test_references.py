"""References as people write them, and the correct results that fixed tolerances reject."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import kverify as kv
from kverify._api import definition_of
from kverify._config import make_options
from kverify._discover.targets import find_check
from kverify._inputs.case import Case, decode
from kverify._oracle.float64 import in_float64
from kverify._oracle.noise_mode import NoiseMode
from kverify._oracle.policy import make_policy


def is_only_weak(report):
    """Where the rounding error exceeds the value, a correct kernel shows nothing, and does not fail."""
    return {each["kind"] for each in report.to_dict()["checks"][0]["failure"]["findings"]} == {"weak"}


def in_place(x, w):
    y = x * w
    y[..., 0] += 1
    return y.tanh_().mul_(3)  # autograd alone rejects this


def out_of_place(x, w):
    return torch.tanh(x * w + (torch.arange(len(w)) == 0)) * 3


def upcast(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * w


WRITTEN = {
    "float": upcast,
    "in place": in_place,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w),
    "sdpa": lambda x, w: F.scaled_dot_product_attention(x, x * w, x, is_causal=True),
    "einsum": lambda x, w: torch.einsum("bid,bjd,d->bij", x, x, w),
    "var": lambda x, w: (x * w).var(-1),
    "fp32 constants": lambda x, w: (x * torch.arange(len(w), dtype=torch.float32).cos() * w).to(x.dtype),
}


def randn(*shape, dtype, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def in_fp32(function, factor=1.0):
    return lambda *xs: (function(*(x.float() for x in xs)) * factor).to(xs[0].dtype)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "slight"), [(torch.bfloat16, 1.02), (torch.float32, 1.0001)])
@pytest.mark.parametrize("name", WRITTEN)
def test_torch_passes_and_a_slight_factor_fails(name, dtype, slight):
    inputs = randn(2, 24, 32, dtype=dtype), randn(32, dtype=dtype)
    kernel = out_of_place if name == "in place" else WRITTEN[name]
    kv.assert_matches(in_fp32(kernel), WRITTEN[name], inputs)
    assert "out is wrong" in str(kv.compare(in_fp32(kernel, slight), WRITTEN[name], inputs))


def test_the_reference_runs_in_float64_whatever_it_casts_to():
    seen = set()

    def reference(x):
        seen.update(y.dtype for y in (x, x.float(), torch.ones(1), torch.tensor(0.1, dtype=torch.float32)))
        return x * 2

    kv.assert_matches(lambda x: x * 2, reference, torch.ones(3))
    assert seen == {torch.float64}


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        (lambda x: F.rrelu(x, training=True), "whose draws kverify cannot model"),
        (lambda x: torch.from_numpy(x.numpy()), "hands a float tensor to numpy"),
        (lambda x: x.sum().item(), "is a float. It must return real tensors"),
        (lambda x: torch.linalg.eigvalsh(x), "whose rounding kverify cannot model"),
    ],
)
def test_a_reference_that_cannot_be_modelled_is_an_error(reference, said):
    [result] = kv.compare(lambda x: x[0] + 1, reference, torch.eye(3)).to_dict()["checks"]
    assert result["status"] == "error"
    assert "the reference is at fault" in result["failure"]["message"]
    assert said in result["failure"]["message"]


def under_a_constant_upstream(x):
    return x.softmax(-1).sum(-1)


HARD = {
    "rms norm at width 1": (kv.references.rms_norm, lambda t: (randn(64, 1, dtype=t), randn(1, dtype=t))),
    "layer norm at width 2": (lambda x: F.layer_norm(x, [2]), lambda t: randn(64, 2, dtype=t)),
    "tanh-gelu near -5": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda t: (torch.randn(512) / 4 - 5).to(t).requires_grad_(),
    ),
    "softmax under a constant upstream": (under_a_constant_upstream, lambda t: randn(16, 100, dtype=t)),
    "subnormal gradients": (lambda x: torch.tanh(x) * 2**-17, lambda t: randn(512, dtype=t)),
    "a long positive matmul": (
        torch.matmul,
        lambda t: (torch.rand(4, 8192).to(t), torch.rand(8192, 4).to(t)),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", HARD)
def test_a_correct_result_that_fixed_tolerances_reject(name, dtype):
    function, inputs = HARD[name]
    report = kv.compare(in_fp32(function), function, inputs(dtype))
    assert report.passed, report


def test_a_serial_sum_of_equal_terms_passes():
    def serial(x):
        return torch.from_numpy(x.numpy().cumsum(0)[-1])

    for value in torch.randn(40):
        kv.assert_matches(serial, lambda x: x.sum(0), value.repeat(378, 2))


def test_a_one_pass_variance_gets_no_room_from_var():
    def one_pass(x):
        return (x.square().mean(-1) - x.mean(-1).square()) * (256 / 255)

    assert not kv.compare(one_pass, lambda x: x.var(-1), torch.randn(8, 256) + 300).passed


def test_nearly_equal_operands_may_round_apart():
    """In a few of these rows, a bf16 boundary lies between the two weights."""

    def difference(x, keys):
        return torch.stack([x.exp(), -(x + 2e-5).exp()], -1) @ keys

    def kernel(x, keys):
        weights = torch.stack([x.float().exp(), -(x.float() + 2e-5).exp()], -1)
        return (weights.bfloat16().float() @ keys.float()).bfloat16()

    x, keys = torch.randn(4000, 1, 1).bfloat16(), torch.full((2, 1), 120.0).bfloat16()
    assert kernel(x, keys).count_nonzero() in range(1, 80)
    assert is_only_weak(kv.compare(kernel, difference, (x, keys), precision="fused"))


def test_float64s_own_subnormals_add_no_noise():
    x = torch.stack([torch.zeros(200), -torch.linspace(700, 750, 200), torch.full([200], -0.3)], 1)
    [out] = kv.compare(lambda x: x.softmax(-1) * 1.0001, lambda x: x.softmax(-1), x).to_dict()["checks"][0][
        "tensors"
    ]
    assert out["tolerance"] < 1e-5


def test_a_kernel_may_round_one_constant_and_not_another():
    def cancelling(x):
        return (x * 1.1 + 1) * 1.3 - 1.3

    for _ in range(8):
        kv.assert_matches(cancelling, cancelling, torch.randn(500).bfloat16())


@pytest.mark.slow
def test_the_tolerance_of_a_gradient_does_not_explode_with_depth():
    layers = [
        torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 32)).bfloat16() for _ in range(24)
    ]
    inputs = randn(1, 16, 32, dtype=torch.bfloat16), torch.randn(25, 32).bfloat16() / 6, layers
    report = kv.compare(kv.kernels.block_attn_res, kv.references.block_attn_res, inputs, grad=["x"])
    assert report.passed, report
    assert report.to_dict()["checks"][0]["tensors"][1]["tolerance"] < 0.25


def test_nor_does_it_explode_with_many_normalisations():
    inputs = randn(64, 4, 8, dtype=torch.bfloat16), randn(32, 24, dtype=torch.bfloat16, grad=False) / 6
    inputs += randn(24, dtype=torch.float32), *torch.ones(3)
    report = kv.compare(kv.kernels.mhc_coeffs, kv.references.mhc_coeffs, inputs, precision="fused")
    tolerances = {each["name"]: each["tolerance"] for each in report.to_dict()["checks"][0]["tensors"]}
    assert report.passed, report
    assert tolerances["grad.x"] < 0.02
    assert tolerances["grad.b"] < 2e-4


def test_one_of_two_values_near_underflow_may_round_up():
    def difference(x):
        small = x * 2**-25
        return (small.float() * torch.tensor([1 / 1.125, -1 / 0.875])).sum(-1) * 2**12 * 2**12

    x = torch.tensor([[1.125, 0.875]]).half()
    assert difference(x).item() == pytest.approx(1 / 1.125)  # and exactly, it is 0
    kv.assert_matches(lambda x: difference(x).half(), difference, x)


@pytest.mark.slow
def test_an_online_softmax_may_round_nearly_equal_weights_all_one_way():
    q, k, v = torch.ones(1, 512, 2, 1), torch.zeros(1, 512, 2, 1), torch.randn(1, 512, 2, 16)
    k[:, 0] = 0.0018  # so that every other weight is just under 1, and rounds up
    inputs = tuple(x.bfloat16() for x in (q, k, v))
    kv.assert_matches(kv.kernels.fmha, kv.references.fmha, inputs, {"causal": True}, precision="fused")


def test_a_matmul_operand_near_underflow_may_round_up():
    """One dS rounds up to fp16's smallest value, and meets a q near 300."""
    sizes = {"B": 3, "Mq": 17, "H": 17, "K": 1, "Mkv": 13, "Kv": 2}
    case = Case(torch.float16, sizes, values={"q": "shifted"}, options={"causal": 1, "scale": 1}, seed=70079)
    entry = find_check("kverify/kernels/attention_backward.py::fmha_backward")
    result = entry.run("float16", make_options(device="cpu", seed=0), case=case)
    assert (result.status, result.cases) == ("passed", 1), result.message


def test_a_backward_pass_may_get_a_sum_from_its_rounded_logarithm():
    """In a row of zeros, torch's stored result is a whole percent off the logarithm in every element."""

    def reference(x):
        shifted = x - x.amax(-1, keepdim=True).detach()
        return shifted - shifted.exp().sum(-1, keepdim=True).log()

    sizes, layouts = {"D": 256}, {"grad.out": "expanded"}
    case = Case(torch.bfloat16, sizes, (7,), layouts, values={"x": "zeros"}, seed=98)
    check = kv.check(lambda x: x.log_softmax(-1), reference, {"x": "... D"})
    result = definition_of(check).run(
        "log_softmax", "bfloat16", make_options(device="cpu", seed=0), case=case
    )
    assert (result.status, result.cases) == ("passed", 1), result.message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (torch.sigmoid, lambda x: 1 / (1 + torch.exp(-x))),
        (lambda x: x * x.sigmoid(), lambda x: x / (1 + torch.exp(-x))),
    ],
)
def test_a_sigmoid_that_is_spelled_out_may_take_its_gradient_from_its_result(kernel, reference, dtype):
    kv.assert_matches(kernel, reference, torch.linspace(-9, 30, 999).to(dtype).requires_grad_())


@pytest.mark.parametrize("reference", [lambda x: 1 / (1 + (-x).exp()), lambda x: x.exp() / (1 + x.exp())])
def test_but_its_small_gradients_below_zero_still_count(reference):
    def halved(x):
        return (x.sigmoid().detach() + x.sigmoid()) / 2

    x = torch.linspace(-20, -10, 99).bfloat16().requires_grad_()
    assert "grad.x is wrong" in str(kv.compare(halved, reference, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_log_sigmoid_may_take_its_gradient_from_a_sigmoid(dtype):
    def loss(x):
        return F.binary_cross_entropy_with_logits(x, torch.ones_like(x), reduction="none")

    kv.assert_matches(loss, lambda x: -F.logsigmoid(x), torch.linspace(3, 40, 99).to(dtype).requires_grad_())


@pytest.mark.parametrize("precision", ["eager", "fused"])
def test_each_query_has_its_own_error_in_delta(precision):
    """Two queries with opposite signs attend to one key, so an error that they shared would cancel.

    The two channels of v cancel as well, so that delta is far smaller than its error.
    """
    q, k = torch.tensor([[4.0, 1.0], [3.75, -1.0]]), torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    q, k = (x[None, :, None].expand(64, -1, -1, -1).half().requires_grad_() for x in (q, k))
    v = torch.randn(64, 2, 1, 2, generator=torch.Generator().manual_seed(0)) + torch.tensor([300, -300])

    def summed(attention):
        return lambda q, k, v: attention(q, k, v, False, 1.0)[0].float().sum((1, 3)).to(q.dtype)

    kernel, reference = summed(kv.kernels.fmha), summed(kv.references.fmha)
    assert is_only_weak(kv.compare(kernel, reference, (q, k, v.half()), precision={"grad": precision}))


def test_rounding_may_pick_a_winner_that_is_far_behind():
    """The logits are near 3,600, where bf16 has steps of 16. A correct gradient errs by over 100%."""

    def weights(x, w):
        return (x * w).softmax(-1)

    for x, w in (60 + 2 * torch.randn(3, 2, 3000, 4)).bfloat16():
        assert is_only_weak(kv.compare(weights, weights, (x.clone().requires_grad_(), w)))


def test_the_samples_of_a_softmax_of_huge_logits_stay_finite_in_fp16():
    """Or else few are left, which do not show every winner."""
    x = (5000 + torch.randn(64, 4)).double()
    mode = NoiseMode(make_policy("eager", torch.float16, False, None), 16, 0, x.device)
    mode.shadows.edit(x).narrow = True
    with in_float64(mode):
        weights = (x * x).softmax(-1)
    assert mode.deviations({"out": weights})["out"].isfinite().double().mean() > 0.99


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_room_that_huge_logits_give_a_backward_pass_hides_no_fault_in_the_forward_one(dtype, grad):
    def attention(fill):
        future = torch.ones(12, 12, dtype=torch.bool).triu(1)
        return lambda q, k, v: (q @ k.mT / 4).masked_fill(future, fill).softmax(-1) @ v

    q, k, v = torch.randn(3, 8, 12, 16)
    inputs = [x.to(dtype).requires_grad_(grad) for x in (10_000 * q, 30 * k, v)]
    reference = attention(-torch.inf)
    kv.assert_matches(in_fp32(reference), reference, inputs)
    with pytest.raises(AssertionError, match="out is wrong"):
        kv.assert_matches(in_fp32(attention(-1e4)), reference, inputs)


def test_a_flushed_exponential_may_meet_large_factors():
    def reference(x, w):
        return x.exp() * w * w

    def kernel(x, w):
        return torch.hardshrink(x.exp(), torch.finfo().tiny) * w * w

    x, w = torch.linspace(-95, -70, 200), torch.full([200], 1e6)
    kv.assert_matches(kernel, reference, (x, w))
    assert not kv.compare(lambda x, w: kernel(x, w) * (x > -80), reference, (x, w)).passed


def test_a_kernel_may_be_more_exact_than_a_saturated_float64():
    def reference(x, b):
        return ((x + b).sigmoid() * torch.tensor([1.0, -1.0])).sum(-1)

    def kernel(x, b):
        return ((1 + (-x - b).exp()).reciprocal() * torch.tensor([1.0, -1.0])).sum(-1)

    x, b = torch.tensor([[49.3, 50.6]]), torch.zeros(1, requires_grad=True)
    assert torch.autograd.grad(kernel(x, b), b)[0] > 0
    kv.assert_matches(kernel, reference, (x, b))


def test_a_sum_of_squares_stays_positive_where_noise_has_picked_a_far_smaller_winner():
    logits = 2000 + 8 * torch.randn(500, 2, generator=torch.Generator().manual_seed(0)).double()
    mode = NoiseMode(make_policy("eager", torch.bfloat16), 16, 0, logits.device)
    mode.shadows.edit(logits).narrow = True
    with in_float64(mode):
        squares = ((logits * 1.1).softmax(-1) * torch.tensor([3000, 0.01])).square().sum(-1)
    samples = mode.shadows.read(squares)
    assert (samples < 1e-3 * squares).any()
    assert (samples > 0).all()


def test_a_sample_that_leaves_a_functions_domain_still_gives_later_sums_a_tolerance():
    """In every sample, the variance of some row is negative."""

    def reference(x, w):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * torch.rsqrt((x * x).mean(-1, keepdim=True) - mean * mean + 1e-5) * w

    generator = torch.Generator().manual_seed(0)
    x = (30 + torch.randn(400, 8, generator=generator)).bfloat16()
    w = torch.randn(8, generator=generator).bfloat16().requires_grad_()
    kv.assert_matches(lambda x, w: F.layer_norm(x, [8]) * w, reference, (x, w))


def linear_attention(q, k, v):
    weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).T).tril()
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "reference", "args", "case"),
    [
        (
            lambda x, w: x * torch.rsqrt((x * x).sum(-1, keepdim=True)) * w,
            lambda x, w: x / x.norm(dim=-1, keepdim=True) * w,
            {"x": "... D", "w": "D"},
            "v1,float16,dim.D=1,seed=10131,leading=2x4096",
        ),
        (
            linear_attention,
            linear_attention,
            {"q": "T D", "k": "T D", "v": "T E"},
            "v1,float16,dim.T=32,dim.D=1,dim.E=1,values.q=large,values.k=large,seed=10051",
        ),
    ],
    ids=["every sample underflows", "rounding flattens a singularity"],
)
def test_a_kernel_in_fp32_may_err_where_coarser_samples_do_not(kernel, reference, args, case):
    def status(factor):
        check = kv.check(
            lambda *given: (kernel(*(x.float() for x in given)) * factor).half(), reference, args
        )
        return (
            definition_of(check).run("check", "float16", make_options(device="cpu"), case=decode(case)).status
        )

    assert (status(1), status(1.02)) == ("passed", "failed")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_reference_may_be_checkpointed(reentrant):
    def product(a, b):
        return torch.einsum("mk,kn->mn", a, b.cuda()).tanh()  # both calls are rewritten for the oracle

    def reference(a, b):
        return checkpoint(product, a, b, use_reentrant=reentrant)

    inputs = torch.randn(3, 1, requires_grad=True), torch.randn(1, 2, requires_grad=True)
    assert kv.compare(lambda a, b: (a @ b).tanh(), reference, inputs).passed
    assert not kv.compare(lambda a, b: (a @ (2 * b - b.detach())).tanh(), reference, inputs).passed
