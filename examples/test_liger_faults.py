"""Plain checks, with no hint of where to look, find three faults in liger-kernel 0.8.7 and shrink them."""

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.transformers import functional as liger

import kverify as kv


def findings(check, profile="default"):
    (result,) = check.run(profile=profile, dtype=torch.bfloat16, seed=0).to_dict()["checks"]
    assert result["status"] == "failed"
    return {(found["kind"], found["tensor"]): found["message"] for found in result["failure"]["findings"]}


def test_the_gradient_of_cross_entropy_is_wrong_for_strided_logits():
    args = {"input": "B V", "target": kv.Index("B", below="V")}
    found = findings(kv.check(liger.liger_cross_entropy, F.cross_entropy, args=args))

    assert found.keys() == {("values", "grad.input"), ("overwritten", "input")}
    assert "input (2, 2), target (2,); input transposed" in found["values", "grad.input"]
    assert "passes when     input is contiguous" in found["values", "grad.input"]


def test_fused_linear_cross_entropy_forgets_its_weight_when_its_input_is_frozen():
    sizes = {"T": 5, "D": 8, "V": 19}  # only for time: the check finds the same without them
    check = kv.check(
        liger.liger_fused_linear_cross_entropy, kv.references.fused_linear_cross_entropy, dims=sizes
    )
    found = findings(check, profile="quick")

    assert "no gradient asked of x" in found["gradient", "grad.weight"]
    assert "passes when     every argument requires a gradient" in found["gradient", "grad.weight"]


def test_rms_norm_overwrites_its_upstream_gradient():
    found = findings(kv.check(liger.liger_rms_norm, kv.references.rms_norm))

    assert found.keys() == {("overwritten", "grad.out")}
    assert "x (1,), weight (1,)" in found["overwritten", "grad.out"]


def test_that_write_spoils_the_gradient_of_a_residual_block():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.randn(8, requires_grad=True)

    def block(in_place):
        return lambda x, weight: x + liger.liger_rms_norm(x, weight, 1e-6, in_place=in_place)

    def reference(x, weight):
        return x + kv.references.rms_norm(x, weight)

    kv.assert_matches(block(in_place=False), reference, (x, weight))
    with pytest.raises(AssertionError, match=r"grad\.x is wrong"):
        kv.assert_matches(block(in_place=True), reference, (x, weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
class TestCorrectResultsThatFixedTolerancesReject:
    def randn(self, dtype, *shape, scale=1.0, shift=0.0):
        values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) * scale + shift
        return values.to(dtype).requires_grad_()

    def test_rms_norm_at_width_1(self, dtype):
        inputs = self.randn(dtype, 64, 1), self.randn(dtype, 1)
        kv.assert_matches(liger.liger_rms_norm, kv.references.rms_norm, inputs, inplace="grad.out")

    def test_layer_norm_at_width_2(self, dtype):
        def reference(x, weight, bias, eps=1e-5):
            return F.layer_norm(x, (2,), weight, bias, eps)

        inputs = self.randn(dtype, 64, 2), self.randn(dtype, 2), self.randn(dtype, 2)
        kv.assert_matches(liger.liger_layer_norm, reference, inputs)

    def test_tanh_gelu_near_minus_5(self, dtype):
        inputs = self.randn(dtype, 8, 100, scale=0.5, shift=-5), self.randn(dtype, 8, 100)
        kv.assert_matches(
            liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b, inputs, inplace=["a", "b"]
        )

    def test_softmax_under_a_constant_upstream_gradient(self, dtype):
        x = self.randn(dtype, 8, 100)
        kv.assert_matches(lambda x: liger.liger_softmax(x).sum(), lambda x: x.softmax(-1).sum(), x)

    def test_gradients_in_the_subnormal_range_of_float16(self, dtype):
        inputs = self.randn(dtype, 8, 100, scale=1e-5), self.randn(dtype, 8, 100, scale=1e-5)
        kv.assert_matches(liger.liger_swiglu, kv.references.swiglu, inputs, inplace=["gate", "up"])
