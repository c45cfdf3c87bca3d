"""The formula verdict: a kernel without its roundings, against the float64 reference."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

import kverify as kv

OFF = 1.0002  # a twentieth of one rounding in bf16


def rows(*shape, dtype=torch.bfloat16):
    return torch.randn(shape or (6, 32), generator=torch.Generator().manual_seed(0)).to(dtype)


def judged(kernel, reference, inputs, **settings):
    (check,) = kv.compare(kernel, reference, inputs, **settings).to_dict()["checks"]
    check["causes"] = [(x["tensor"], x["cause"]) for x in (check["failure"] or {}).get("findings", [])]
    return check


@triton.jit
def _square(x_ptr, y_ptr, table_ptr, factor, HOW: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, 32)
    if HOW == "table":
        x_ptr = tl.load(table_ptr).to(tl.pointer_type(tl.bfloat16))
    if HOW == "descriptor":
        x = tl.make_tensor_descriptor(x_ptr, [6, 32], [32, 1], [1, 32]).load([row, 0]).reshape(32)
    else:
        x = tl.load(x_ptr + row * 32 + i)
    y = x.to(tl.float32) * x * factor
    if HOW == "atomic":
        tl.atomic_add(y_ptr + row * 32 + i, y)
    else:
        tl.store(y_ptr + row * 32 + i, y)


def square(x, factor, how="plain"):
    assert x.dtype == torch.bfloat16
    triton.set_allocator(lambda size, alignment, stream: x.new_empty(size, dtype=torch.int8))
    y = torch.zeros_like(x, dtype=torch.float32 if how == "atomic" else None)
    _square[(len(x),)](x, y, torch.tensor([x.data_ptr()], device=x.device), factor, how)
    return y.to(x.dtype)


@torch.library.custom_op("kverify_tests::square", mutates_args=())
def square_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    return square(x, factor)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return square(x, 1.0)

    @staticmethod
    def backward(ctx, grad):
        return (2 * ctx.factor * ctx.saved_tensors[0].float() * grad).to(grad.dtype), None


FORWARD = {
    **{how: lambda x, f, how=how: square(x, f, how) for how in ("plain", "table", "descriptor", "atomic")},
    "custom op": square_op,
    "in place": lambda x, f: x.float().square_().mul_(f).to(x.dtype),
    "out=": lambda x, f: torch.mul(x.float() * f, x, out=x.new_empty(0)),
    "through Python": lambda x, f: square(x, x.new_ones(1).float().mul(f).tolist()[0]),
    "complex": lambda x, f: (torch.complex(x.float(), x.float()).abs() ** 2 * (f / 2)).to(x.dtype),
}
BACKWARD = {
    "autograd": Square.apply,
    "checkpoint": lambda x, f: checkpoint(Square.apply, x, f, use_reentrant=False),
}


@pytest.mark.parametrize("how", FORWARD)
def test_an_error_far_below_one_rounding_is_found(how):
    right = judged(lambda x: FORWARD[how](x, 1.0), lambda x: x * x, rows())
    wrong = judged(lambda x: FORWARD[how](x, OFF), lambda x: x * x, rows())

    assert (right["status"], wrong["causes"]) == ("passed", [("out", "formula")])
    assert right["tensors"][0]["formula_error"] < 1e-12 < 1e-3 < right["tensors"][0]["norm_rel"]
    assert wrong["tensors"][0]["formula_error"] == pytest.approx(OFF - 1)


@pytest.mark.parametrize("how", BACKWARD)
def test_so_is_one_in_a_gradient(how):
    x = rows().requires_grad_()
    assert judged(lambda x: BACKWARD[how](x, 1.0), lambda x: x * x, x)["status"] == "passed"
    assert judged(lambda x: BACKWARD[how](x, OFF), lambda x: x * x, x)["causes"] == [("grad.x", "formula")]


@pytest.mark.parametrize(
    "op",
    [lambda x: x.tanh(), lambda x: x.softmax(-1), lambda x: x.sin().bfloat16()],
    ids=["tanh", "softmax", "cast"],
)
def test_even_where_the_backward_pass_reads_a_rounded_value(op):
    def kernel(x, factor):
        x = x.clone()
        x.register_hook(lambda gradient: gradient * factor)
        return op(x)

    x = rows().requires_grad_()
    assert judged(lambda x: kernel(x, 1), op, (x,))["causes"] == []
    assert judged(lambda x: kernel(x, OFF), op, (x,))["causes"] == [("grad.x", "formula")]


def test_and_one_in_a_module():
    def norm(eps):
        return torch.nn.LayerNorm(32, eps=eps).bfloat16()

    assert judged(norm(1e-5), norm(1e-5), rows())["status"] == "passed"
    assert judged(norm(5e-4), norm(1e-5), rows())["causes"] == [("out", "formula")]


@pytest.mark.parametrize(("log2e", "passes"), [(1.442695, True), (1.44270, True), (1.443, False)])
def test_a_constant_needs_six_digits_even_where_it_is_enlarged(log2e, passes):
    x = rows() * 20
    check = judged(lambda x: (x.float() * log2e).exp2().to(x.dtype), lambda x: x.exp(), x.clamp(-80, 80))
    assert (check["status"] == "passed") is passes


def test_an_approximation_passes_only_as_far_as_it_is_declared():
    def status(**settings):
        return judged(lambda x: F.gelu(x, approximate="tanh"), lambda x: F.gelu(x), rows(), **settings)

    assert status()["causes"] == status(approximation=1e-4)["causes"] == [("out", "formula")]
    declared = status(approximation=2e-3)
    assert (declared["status"], declared["declared"]) == ("passed", ["the formula may be off by 0.002"])
    with pytest.raises(kv.errors.DescriptionError, match="approximation"):
        status(approximation=1)


def through_numpy(x, factor):
    return torch.from_numpy(x.float().numpy() ** 2 * factor).to(x.dtype)


def through_bits(x, factor):
    return (x.float() ** 2 * factor).to(x.dtype).view(torch.int16).clone().view(x.dtype)


@pytest.mark.parametrize("kernel", [through_numpy, through_bits])
def test_a_kernel_that_cannot_run_unrounded_is_judged_by_its_noise_and_the_report_says_so(kernel):
    right = judged(lambda x: kernel(x, 1.0), lambda x: x * x, rows())
    assert (right["status"], right["tensors"][0]["formula_cases"]) == ("passed", 0)
    assert right["tensors"][0]["formula_error"] is None
    assert any(note.startswith("the formula was not judged in 1 of 1 case") for note in right["notes"])
    assert judged(lambda x: kernel(x, 1.05), lambda x: x * x, rows())["causes"] == [("out", None)]


def test_a_table_that_was_rounded_before_the_call_is_no_wrong_formula():
    table = torch.linspace(0.1, 0.9, 32, dtype=torch.float64)
    cached = table.bfloat16()
    assert judged(lambda x: x * cached, lambda x: x * table, rows())["status"] == "passed"


def test_a_rounding_trick_that_needs_fp32_is_no_wrong_formula():
    magic = 1.5 * 2**23
    check = judged(lambda x: (x.float() + magic - magic).to(x.dtype), lambda x: x.round(), rows() * 3)
    assert (check["status"], check["tensors"][0]["formula_cases"]) == ("passed", 0)


def test_a_reference_whose_noise_has_no_model_still_judges_a_formula():
    def eigenvalues(factor):
        return lambda x: (torch.linalg.eigvalsh(x.float()) * factor).to(x.dtype)

    assert judged(eigenvalues(1), eigenvalues(1), rows(8, 8))["status"] == "passed"
    assert judged(eigenvalues(OFF), eigenvalues(1), rows(8, 8))["causes"] == [("out", "formula")]


def test_the_first_call_of_a_kernel_with_a_constant_is_judged_like_any_other():
    @triton.jit
    def scale(x_ptr, y_ptr):
        i = tl.program_id(0) * 32 + tl.arange(0, 32)
        tl.store(y_ptr + i, tl.load(x_ptr + i).to(tl.float32) * 0.3001)

    def kernel(x):
        scale[(len(x),)](x, y := torch.empty_like(x))
        return y

    assert judged(kernel, lambda x: x * 0.3, (rows(),))["causes"] == [("out", "formula")]


TABLE, ONES = torch.arange(32.0).cos(), torch.ones(32, dtype=torch.bfloat16)
HARMLESS = {
    "a cached fp32 table": lambda x: x.float() * TABLE.to(x.device),
    "cached ones": lambda x: x.float() * ONES.to(x.device) * torch.arange(32.0, device=x.device).cos(),
    "a long list": lambda x: x.float() * x.new_tensor(TABLE.tolist() * 3, dtype=torch.float32)[:32],
    "an unused seed": lambda x: x.float() * TABLE.to(x.device) + 0 * torch.randint(9, ()),
}


@pytest.mark.parametrize("how", HARMLESS)
@pytest.mark.parametrize(("factor", "causes"), [(1, []), (OFF, [("out", "formula")])])
def test_what_cannot_explain_an_error_does_not_hide_it(how, factor, causes):
    def kernel(x):
        return (HARMLESS[how](x) * factor).to(x.dtype)

    assert judged(kernel, lambda x: x * torch.arange(32.0).cos(), (rows(),))["causes"] == causes


@pytest.mark.parametrize(("residue", "status"), [(0, "passed"), (1e-4, "failed")])
def test_a_result_that_its_sizes_make_zero_may_come_from_terms_that_cancel(residue, status, swept):
    def steps(x):
        """The sum of all rows but the last. With one row there are none."""
        nothing = (x / 3 * 3 - x).sum(0) + residue * (len(x) == 1)
        return x.clone(), x[:-1].sum(0) + nothing

    settings = {"dtype": "fp32", "values": "normal", "dims": {"M": [1, 8]}}
    check = swept(steps, lambda x: (x.clone(), x[:-1].sum(0)), **settings)
    assert check["status"] == status


def test_a_long_case_is_judged_alike_on_each_device(device):
    x = rows(600, 512).to(device)
    check = judged(lambda x: (x.float() ** 2 * OFF).to(x.dtype), lambda x: x * x, [x])
    assert check["causes"] == [("out", "formula")]
