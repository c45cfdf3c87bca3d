"""Integer, fp8 and packed results, against references as quantisers' authors write them."""

import pytest
import torch

import kverify as kv

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
E4M3, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def message(kernel, reference, inputs, **settings):
    """The failure's message, or None for a pass."""
    (check,) = kv.compare(kernel, reference, inputs, **settings).to_dict()["checks"]
    assert check["status"] in ("passed", "failed")
    return check["failure"] and check["failure"]["findings"][0]["message"]


def status(kernel, reference, args, **settings):
    check = kv.check(kernel, reference, args, **{"dtypes": ["bf16"], "grad": False} | settings)
    return check.run(seed=0, profile="quick").to_dict()["checks"][0]["status"]


def toward_zero(y, dtype):
    codes = y.to(dtype)
    return (codes.view(torch.int8) - (codes.float().abs() > y.abs()).to(torch.int8)).view(dtype)


def quantiser(dtype, cast=torch.Tensor.to, by_reciprocal=False):
    def quantise(x):
        scale = (x.float().abs().amax(-1, keepdim=True) / torch.finfo(dtype).max).clamp_min(1e-12)
        return cast(x.float() * (1 / scale) if by_reciprocal else x.float() / scale, dtype), scale

    return quantise


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_a_code_may_differ_only_where_fp32_could_cross_a_boundary(dtype):
    x, reference = randn(300, 128), quantiser(dtype)
    honest = quantiser(dtype, by_reciprocal=True)
    assert (honest(x)[0].float() != reference(x)[0].float()).any()
    assert message(honest, reference, (x,)) is None
    assert "toward zero" in message(quantiser(dtype, toward_zero), reference, (x,))
    assert "rounded twice" in message(quantiser(dtype, lambda y, to: y.bfloat16().to(to)), reference, (x,))


def test_a_scale_that_is_rounded_to_16_bits_is_named():
    def to_int8(x, dtype=torch.float32):
        return (x.float() * (127 / x.float().abs().amax(-1, keepdim=True)).to(dtype)).round().to(torch.int8)

    assert "rounded to 16 bits" in message(lambda x: to_int8(x, torch.float16), to_int8, (randn(300, 128),))


def test_a_wrong_scale_is_reported_before_the_codes_that_follow_from_it():
    def kernel(x):
        return quantiser(E4M3)((x.half() * 2**15).float() / 2**15)

    (check,) = kv.compare(kernel, quantiser(E4M3), (randn(4, 128),)).to_dict()["checks"]
    first = check["failure"]["findings"][0]
    assert (first["tensor"], first["cause"]) == ("out.1", "rounding")


def test_a_result_that_is_the_largest_code_by_a_float64_rounding_is_no_overflow():
    def unrounded(x):
        return x.float() / (x.float().abs().amax(-1, keepdim=True) / 448)

    x = randn(300, 16)
    assert (x.double() / (x.double().abs().amax(-1, keepdim=True) / 448)).abs().max() > 448
    assert message(lambda x: unrounded(x).to(E4M3), unrounded, (x,), outputs={"out": E4M3}) is None


def scaled_exactly(x):
    return x.float() * torch.exp2(4 - x.float().abs().amax(-1, keepdim=True).log2().floor())


def test_an_exact_tie_has_one_right_answer():
    def away(x):
        return ((y := scaled_exactly(x)).sign() * (y.abs() + 0.5).floor()).to(torch.int8)

    def even(x):
        return scaled_exactly(x).round().to(torch.int8)

    assert message(even, even, (randn(40, 32),)) is None
    assert "a tie rounds away from zero" in message(away, even, (randn(40, 32),))


def test_a_cast_that_does_not_saturate_is_named():
    def reference(x):
        return (x.float() * 60).round().clamp(-128, 127).to(torch.int8)

    found = message(lambda x: (x.float() * 60).round().int().to(torch.int8), reference, (randn(40, 32),))
    assert "only the largest codes" in found


def packer(low_first=True, rounds=torch.round):
    def pack(x):
        codes = rounds(x.float() * 2.3).clamp(-8, 7).to(torch.int8).view(torch.uint8) & 15
        low, high = codes[:, 0::2], codes[:, 1::2]
        return low | high << 4 if low_first else high | low << 4

    return pack


@pytest.mark.parametrize("packed", [None, "int4"])
def test_the_nibble_order_is_named(packed):
    settings = {"outputs": {"out": kv.Output(packed=packed)}}
    assert message(packer(), packer(), (randn(9, 32),), **settings) is None
    assert "nibbles" in message(packer(low_first=False), packer(), (randn(9, 32),), **settings)


@pytest.mark.parametrize(
    ("packed", "shown"),
    [("int4", "= 5, expected -3"), ("uint4", "= 5, expected 13"), ("fp4", "= 3, expected -3")],
)
def test_a_packed_failure_shows_the_decoded_value(packed, shown):
    def flipped(x):
        return x ^ torch.tensor([0, 0x80], dtype=torch.uint8, device=x.device)

    x = torch.tensor([0x12, 0xD4], dtype=torch.uint8)
    assert f"out[3] {shown}" in message(flipped, torch.clone, (x,), outputs={"out": kv.Output(packed=packed)})


def test_packed_codes_may_each_differ_at_a_near_tie():
    def pack(divide):
        def run(x):
            scale = x.float().abs().amax(-1, keepdim=True) / 7
            codes = divide(x.float(), scale).round().to(torch.int8).view(torch.uint8) & 15
            return codes[:, 0::2] | codes[:, 1::2] << 4

        return run

    x, honest = randn(3000, 16), pack(lambda x, scale: x * (1 / scale))
    assert not torch.equal(honest(x), pack(torch.div)(x))
    assert message(honest, pack(torch.div), (x,), outputs={"out": kv.Output(packed="int4")}) is None


def test_only_integers_are_packed():
    with pytest.raises(kv.errors.DescriptionError, match="declared packed, but holds bfloat16"):
        kv.compare(torch.neg, torch.neg, (randn(4),), outputs={"out": kv.Output(packed="fp4")})


def test_an_exact_result_gets_no_tolerance():
    def copy_by_arithmetic(x):
        return ((x.float() + 1) - 1).to(x.dtype)

    x, exact = randn(500).float() / 3, {"out": kv.Output(exact=True)}
    assert message(copy_by_arithmetic, torch.clone, (x,)) is None
    assert message(copy_by_arithmetic, torch.clone, (x,), outputs=exact)
    assert message(torch.clone, torch.clone, (x,), outputs=exact) is None


@pytest.mark.parametrize(("cast", "verdict"), [(torch.Tensor.to, "passed"), (toward_zero, "failed")])
def test_codes_can_be_judged_under_the_kernels_own_scale(cast, verdict):
    def own_scale(x):
        return torch.exp2((x.float().abs().amax(-1, keepdim=True).clamp_min(1e-9) / 448).log2().ceil()) * 1.5

    def kernel(x):
        return cast(x.float() / own_scale(x), E4M3)

    args = {"x": "M 32", "scale": kv.Chosen(by=own_scale)}
    assert status(kernel, lambda x, scale: (x.float() / scale).to(E4M3), args) == verdict


@pytest.mark.parametrize("dtype", [*FP8, E8M0], ids=str)
@pytest.mark.parametrize(("slot", "verdict"), [(0, "passed"), (1, "failed")])
def test_every_fp8_format_can_be_an_argument_a_buffer_and_state(dtype, slot, verdict):
    def kernel(x, state, out):
        out.copy_(x)
        state.view(torch.uint8)[slot] = x.view(torch.uint8)[0]

    def reference(x, state):
        assert x.dtype == dtype
        state[slice(1) if dtype == E8M0 else torch.tensor([0])] = x[:1]  # torch cannot index e8m0
        return x

    args = {"x": kv.Tensor("N 8", dtype=dtype), "state": kv.Tensor("2 8", dtype=dtype)}
    args["out"] = kv.Buffer("N 8", dtype=dtype)
    assert status(kernel, reference, args, inplace=["state"]) == verdict


@pytest.mark.parametrize(("mask", "verdict"), [(0x88, "passed"), (0x80, "failed")])
def test_so_can_packed_fp4(mask, verdict):
    def negated(x, mask=0x88):
        assert x.dtype == FP4
        return (x.view(torch.uint8) ^ mask).view(FP4)

    def kernel(x, out):
        out.view(torch.uint8).copy_(negated(x, mask).view(torch.uint8))

    args = {"x": kv.Tensor("N 8", dtype=FP4), "out": kv.Buffer("N 8", dtype=FP4)}
    assert status(kernel, negated, args) == verdict


def test_the_sweep_reaches_an_fp8_inputs_subnormal_numbers():
    def flushes(x):
        return torch.where(x.float().abs() < 2.0**-14, 0, x.float() * 2.0**20)

    args = {"x": kv.Tensor("N", dtype=torch.float8_e5m2)}
    assert status(flushes, lambda x: x.float() * 2.0**20, args, values=["normal", "codes"]) == "failed"


def test_padding_in_fp8_is_nan():
    args = {"x": kv.Tensor("4 N", dtype=E4M3, where=lambda: torch.arange(4)[:, None] < 3)}
    assert status(lambda x: x.float()[:3] * 2, lambda x: x.float()[:3] * 2, args) == "passed"
    assert (
        status(lambda x: x.float()[:3] * 2 + 0 * x.float()[3], lambda x: x.float()[:3] * 2, args) == "failed"
    )


@pytest.mark.parametrize("dtype", [E4M3, torch.int8, torch.bfloat16], ids=str)
def test_a_scale_from_the_wrong_group_is_named(dtype):
    def quantise(x, shift=0):
        groups = x.float().unflatten(-1, (-1, 32))
        scaled = groups / (groups.abs().amax(-1, keepdim=True).roll(shift, 1) / 127)
        scaled = scaled.clamp(-127, 127).round() if dtype == torch.int8 else scaled
        return scaled.flatten(-2).to(dtype)

    assert "each group of 32 along the last axis" in message(
        lambda x: quantise(x, 1), quantise, (randn(20, 128),)
    )
    assert "each group" not in message(lambda x: quantise(x.flip(-1)), quantise, (randn(20, 128),))


@pytest.mark.parametrize("inner", [E4M3, torch.float8_e5m2], ids=str)
def test_inner_dtype_may_be_fp8(inner):
    def through_fp8(factor):
        return lambda a, b: (factor * (a.to(inner).float() @ b.to(inner).float())).to(a.dtype)

    args, settings = {"a": "M K", "b": "K N"}, {"values": ["normal", "positive"], "layouts": "contiguous"}
    assert status(through_fp8(1), torch.mm, args, **settings) == "failed"
    assert status(through_fp8(1), torch.mm, args, inner_dtype=inner, **settings) == "passed"
    assert status(through_fp8(1.3), torch.mm, args, inner_dtype=inner, **settings) == "failed"
