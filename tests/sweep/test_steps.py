"""`steps`: state that goes from call to call."""

import pytest
import torch
from multi_tensor import adamw_with
from torch import nn

import kverify as kv
from kverify._api import definition_of
from kverify._config import make_options
from kverify._engine.prepared_case import run_case
from kverify._inputs.build import build_inputs
from kverify._inputs.case import decode
from kverify.errors import DescriptionError
from kverify.references.optimizers import multi_tensor_adamw

AVERAGE = {"args": {"state": "N", "x": "N"}, "inplace": "state", "grad": False, "steps": 100}


def replayed(check, case):
    options = make_options("quick", (), "cpu", 0)
    return definition_of(check).run("check", "bfloat16", options, case=decode(f"v1,bfloat16,{case}"))


def swept(kernel, reference, args, dtype="bf16", **settings):
    check = kv.check(kernel, reference, args, grad=False, values="normal", layouts="contiguous", **settings)
    return check.run(profile="quick", dtype=dtype, device="cpu", seed=0).to_dict()["checks"][0]


def average(state, x):
    state.copy_(0.999 * state.float() + 0.001 * x.float())


def average_in_16_bits(state, x):
    state.mul_(0.999).add_(x, alpha=0.001)


@pytest.mark.parametrize("state", [torch.float32, None])
def test_a_right_optimizer_passes_with_state_of_either_width(state):
    args = {
        "exp_avgs": kv.TensorList("L", dtype=state),
        "exp_avg_sqs": kv.TensorList("L", dtype=state, low=0),
    }
    check = kv.check(adamw_with(), multi_tensor_adamw, args)
    assert replayed(check, "dim.L=1,dim.numel=200,steps=40").status == "passed"


@pytest.mark.parametrize("fault", ["stale table", "stale step"])
def test_what_goes_stale_shows_only_in_a_later_step(fault):
    check = kv.check(adamw_with(fault), multi_tensor_adamw)
    assert replayed(check, "dim.L=1,dim.numel=9").status == "passed"
    assert replayed(check, "dim.L=1,dim.numel=9,steps=4").problems[0].cause == "formula"


def test_a_counter_also_starts_late():
    check = kv.check(adamw_with("late correction"), multi_tensor_adamw)
    assert replayed(check, "dim.L=1,dim.numel=9,option.step=96").problems[0].cause == "formula"


def test_a_lost_decay_shows_only_as_drift():
    check = kv.check(average_in_16_bits, average, **AVERAGE)
    assert replayed(check, "dim.N=256,values.x=large").status == "passed"
    case = decode("v1,bfloat16,dim.N=256,values.x=large,steps=100")
    description = definition_of(check).description
    verdict = run_case(description.pair, build_inputs(description, case), "cpu")
    assert verdict.findings[0].cause == "rounding"


@pytest.mark.parametrize(
    ("kernel", "reference", "precision"),
    [
        (average, average, "eager"),
        (average, average_in_16_bits, "fused"),
        (average_in_16_bits,) * 2 + ("eager",),
    ],
)
def test_updates_that_the_states_own_dtype_loses_are_no_fault(kernel, reference, precision):
    check = kv.check(kernel, reference, precision=precision, **AVERAGE)
    assert replayed(check, "dim.N=256,steps=100").status == "passed"


def ring(x, cache, position):
    cache[position % len(cache)] = x
    return cache.sum(0)


RING = {"x": "N", "cache": "4 N", "position": kv.Step(0, 0)}


def test_a_sweep_judges_each_steps_result_and_shrinks_the_steps():
    def kernel(x, cache, position):
        return ring(x, cache, position) * (1.05 if position == 2 else 1)

    assert swept(ring, ring, RING, inplace="cache", steps=9)["status"] == "passed"
    (finding,) = swept(kernel, ring, RING, inplace="cache", steps=9)["failure"]["findings"]
    assert (finding["tensor"], decode(finding["case"]).steps) == ("out", 3)


def test_buffers_masks_and_scratch_inputs():
    def kernel(x, cache, position, out):
        out.copy_(ring(x, cache, position))
        x.zero_()

    settings = {"inplace": ["cache", "x"], "grad": False, "steps": 5}
    for outputs in ({}, {"out": kv.Output(where=lambda x: x > -1)}):
        check = kv.check(kernel, ring, RING | {"out": kv.Buffer("N")}, outputs=outputs, **settings)
        assert replayed(check, "dim.N=9,steps=5").status == "passed"


@pytest.mark.parametrize(("momentum", "status"), [(0.1, "passed"), (0.101, "failed")])
def test_a_modules_buffers_are_state(momentum, status):
    class Norm(nn.BatchNorm1d):
        def forward(self, input):
            self.momentum = momentum if self.num_batches_tracked > 2 else 0.1
            return super().forward(input)

    check = kv.check(Norm(3), nn.BatchNorm1d(3), {"input": "B 3"}, steps=6)
    assert replayed(check, "dim.B=9,steps=6").status == status


def test_steps_that_check_nothing_are_no_pass():
    def grow(state):
        state.mul_(4)

    assert swept(grow, grow, {"state": "N"}, "fp16", inplace="state", steps=20)["status"] == "error"
    unwritten = kv.check(lambda state, x: state + x, lambda state, x: state + x, **AVERAGE)
    assert replayed(unwritten, "dim.N=3,steps=2").status == "error"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"steps": 0}, "from 1"),
        ({"inplace": ()}, "nothing goes from one step"),
        ({"args": {"state": "N", "x": kv.Step(0.5, 2)}}, "two ints"),
        ({"args": {"state": "x", "x": kv.Step(1, 2)}}, "a shape names x"),
    ],
)
def test_wrong_descriptions(settings, words):
    with pytest.raises(DescriptionError, match=words):
        kv.check(average, average, **AVERAGE | settings)
