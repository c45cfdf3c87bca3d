"""`grad_order=2`: the derivatives of a kernel's gradients."""

import pytest
import torch
import torch.nn.functional as F
import twice_differentiable as norms
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import kverify as kv
from kverify._oracle import expected
from kverify.errors import DescriptionError


def compared(kernel, reference, *tensors, **settings):
    inputs = [x.requires_grad_() for x in tensors]
    return kv.compare(kernel, reference, inputs, **{"grad_order": 2} | settings).to_dict()["checks"][0]


def first_finding(check):
    return check["failure"]["findings"][0]


@pytest.mark.parametrize("backward", [norms.as_function(), norms.with_new_rstd])
def test_a_right_double_backward_passes(backward, randn):
    check = compared(norms.norm_with(backward), norms.rms_norm, randn(5, 33))
    assert check["status"] == "passed"
    assert [x["name"] for x in check["tensors"]] == ["out", "grad.x", "grad2.x", "grad2.grad.out"]
    assert all(x["formula_cases"] for x in check["tensors"])


@pytest.mark.parametrize(
    ("backward", "tensor", "cause"),
    [
        (norms.raw_launch, "grad2.x", "Norm.backward launches a Triton kernel"),
        (norms.marked_once, "grad2.x", "once_differentiable"),
        (norms.detached, "grad2.x", "detach()"),
        (norms.with_saved_rstd, "grad2.x", "ctx.saved_tensors[1] of Norm"),
        (norms.as_function(three=3.003), "grad2.x", "NormBackward.backward"),
        (norms.offset_under_create_graph, "grad.x", "create_graph=True"),
    ],
)
def test_a_wrong_one_fails_with_its_cause(backward, tensor, cause, randn):
    kernel = norms.norm_with(backward)
    assert compared(kernel, norms.rms_norm, randn(5, 33), grad_order=1)["status"] == "passed"
    finding = first_finding(compared(kernel, norms.rms_norm, randn(5, 33)))
    assert (finding["tensor"], finding["cause"]) == (tensor, "formula")
    assert cause in finding["message"]


def test_its_rounding_is_judged(randn):
    def kernel(x):
        y = x * x * x
        y.register_hook(
            lambda dy: dy + (dy.bfloat16().float() - dy.detach().bfloat16().float()) - (dy - dy.detach())
        )
        return y

    finding = first_finding(compared(kernel, lambda x: x**3, randn(5, 33, dtype=torch.float32)))
    assert (finding["tensor"], finding["cause"]) == ("grad2.grad.out", "rounding")


def test_a_sweep_passes_the_twin_and_tries_a_constant_upstream_gradient(swept):
    settings = {"grad": True, "grad_order": 2, "values": "normal", "dims": {"M": [3], "N": [33]}}
    assert swept(norms.norm_with(norms.as_function()), norms.rms_norm, **settings)["status"] == "passed"
    check = swept(norms.norm_with(norms.raw_for_a_constant_upstream), norms.rms_norm, **settings)
    assert "frozen=grad.out" in first_finding(check)["case"]


@pytest.mark.parametrize("op", [lambda x: F.relu(x), lambda x: 2 * x])
def test_a_second_derivative_that_is_zero_passes(op, swept):
    assert swept(op, op, "N", grad=True, grad_order=2)["status"] == "passed"


def attention(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x[None], x[None] / 2, x[None], is_causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("op", [lambda x: F.layer_norm(x, (16,)), lambda x: x.softmax(-1), F.gelu, attention])
def test_torchs_own_ops_pass(op, dtype, randn):
    assert compared(op, op, 3 + randn(6, 16, dtype=dtype))["status"] == "passed"


def test_a_nan_passes_only_where_eager_pytorch_gives_one(randn):
    x = torch.cat([randn(8, dtype=torch.float16), torch.tensor([300.0]).half()])  # its square overflows
    assert compared(F.gelu, F.gelu, x)["status"] == "passed"
    assert first_finding(compared(F.gelu, lambda x: F.gelu(x.float()).to(x.dtype), x))["tensor"] == "grad2.x"


def test_a_gradient_between_two_functions_may_overflow_fp16(randn):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x * factor

        @staticmethod
        def backward(ctx, dy):
            return Scale.apply(dy, ctx.factor), None

    def kernel(x):  # the double backward meets the large factor first, with a unit-normal direction
        return Scale.apply(Scale.apply(x, 2.0**15), 2.0**-5)

    x = randn(200, dtype=torch.float16) / 8
    assert compared(kernel, lambda x: 1024 * x, x)["status"] == "passed"


@pytest.mark.parametrize("kernel", [lambda x: x.exp().log1p(), lambda x: F.softplus(x)])
def test_softplus_may_turn_linear_or_not(kernel, randn):
    x = torch.cat([randn(500), 20.125 + randn(500).abs() / 8]).float()
    assert compared(kernel, lambda x: F.softplus(x), x)["status"] == "passed"


def test_modules(randn):
    def mlp():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).bfloat16()

    check = compared(mlp(), mlp(), randn(4, 8))
    assert check["status"] == "passed"
    assert "grad2.0.weight" in [x["name"] for x in check["tensors"]]


@pytest.mark.parametrize(("power", "status"), [(3, "passed"), (2, "failed")])
def test_a_case_in_slices(power, status, randn, monkeypatch):
    monkeypatch.setitem(expected.PASS_BYTES, "cpu", 2**16)
    reference = kv.op({"x": "M N", "w": "N"}, independent="M")(lambda x, w: x * w**3)

    def kernel(x, w):  # with 2, right in its first derivatives alone
        exact = w.detach() ** 3 + 3 * w.detach() ** 2 * (w - w.detach())
        return x * (w**3 if power == 3 else exact)

    check = compared(kernel, reference, randn(8, 32, dtype=torch.float32), randn(32, dtype=torch.float32))
    assert (check["status"], check["tensors"][0]["formula_cases"]) == (status, 0)


def test_a_script_reproduces_it(project):
    project.write(
        "checks.py",
        """
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, dy):
                return 2 * ctx.saved_tensors[0].detach() * dy

        test_square = kv.check(Square.apply, lambda x: x * x, {"x": "D"}, grad_order=2)
        """,
    )
    project.kverify("replay", "checks.py::test_square", "v1,float32,dim.D=3", "--script", "again.py")
    text = (project.path / "again.py").read_text()
    for source, faults in ((text, 1), (text.replace("[0].detach()", "[0]"), 0)):
        exec(source, script := {"__name__": "again"})
        assert len(list(script["reproduce"]("cpu"))) == faults


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"grad_order": 3}, "1, or 2"),
        ({"grad_order": True}, "1, or 2"),
        ({"grad": False}, "leaves none"),
        ({"kernel_backward": lambda grad_out: grad_out}, "kernel_backward"),
        ({"reference_backward": lambda grad_out: grad_out}, "reference_backward"),
        ({"args": {"x": kv.Tensor("N", grad=False)}}, "no argument has one"),
    ],
)
def test_settings_that_do_not_go_with_it(settings, words):
    with pytest.raises(DescriptionError, match=words):
        kv.check(torch.sin, lambda x: x.sin(), **{"args": {"x": "N"}, "grad_order": 2} | settings)


def test_a_single_call_needs_an_input_with_a_gradient(randn):
    with pytest.raises(DescriptionError, match="no input requires one"):
        kv.assert_matches(torch.sin, torch.sin, randn(3), grad_order=2)
