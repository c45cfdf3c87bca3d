"""What the tolerances cost at the model sizes, beside the plain float64 reference. It needs a GPU.

Usage: python benchmarks/oracle_cost.py [NAME...]

Both run on one slice of the case, or on all of it where it fits, with the inputs already on the GPU. The
oracle's time is that of its exact run, and of the replays that acquit a large tensor. Each is the best of 3.
"""

import sys
import time
from collections.abc import Callable

import torch
from model_sizes import cases

from kverify._execute.choices import with_choices
from kverify._judge.values import FIRST_OF_MANY, model_for
from kverify._oracle.expected import Expected
from kverify._oracle.slices import Slices
from kverify._run.targets import find_checks
from kverify._run.trial import oracle_for
from kverify._sweep.inputs import build_inputs
from kverify._sweep.limits import Meter
from kverify._sweep.placing import lifted
from kverify._trees import named_outputs

GPU = torch.device("cuda")


def best(function: Callable[[], object]) -> float:
    seconds = []
    for _ in range(3):
        torch.cuda.synchronize()
        started = time.perf_counter()
        function()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def costs(part: Expected) -> tuple[float, float]:
    pair, inputs, upstream = part.pair, part.inputs, part.upstream
    for placed in (*inputs.tensors.values(), *upstream.values()):
        vars(placed)["values"] = placed.values.to(GPU)
    model = model_for(pair.settings, inputs.case.dtype, pair.settings.level(part.owed[0]))

    def plain() -> None:
        values = {
            name: lifted(x.values, GPU).requires_grad_(x.requires_grad) for name, x in inputs.tensors.items()
        }
        outputs = named_outputs(pair.reference(inputs.bind(values)))
        if upstream:
            leaves, gradients = [x for x in values.values() if x.requires_grad], upstream.values()
            results = [outputs[name] for name in upstream]
            torch.autograd.grad(
                results, leaves, [lifted(x.values, GPU) for x in gradients], allow_unused=True
            )

    def oracle() -> None:
        Expected(pair, inputs, GPU, Meter(), upstream).deviations(part.owed[0], model, FIRST_OF_MANY)

    return best(plain), best(oracle)


def main() -> None:
    print(f"| {torch.cuda.get_device_name()} | plain, ms | oracle, ms | ratio |")
    measured = set()
    for entry in find_checks(["kverify.kernels"]):
        name, description = entry.name.partition("::")[2], entry.check._description
        if name in (sys.argv[1:] or [name]) and description.pair.reference.function not in measured:
            measured.add(description.pair.reference.function)
            for case in list(cases(description))[-1:]:
                inputs = with_choices(description.pair, build_inputs(description, case), "cuda")
                oracle = oracle_for(description.pair, inputs, "cuda")
                plain, whole = costs(next(iter(oracle))[1] if isinstance(oracle, Slices) else oracle)
                print(
                    f"| `{name}` | {plain * 1e3:.1f} | {whole * 1e3:.1f} | {whole / plain:.1f} |", flush=True
                )


if __name__ == "__main__":
    main()
