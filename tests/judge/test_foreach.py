"""References that call torch's `_foreach_` ops."""

import pytest
import torch
from torch.optim.adamw import adamw

import kverify as kv
from kverify._oracle.foreach import ForeachMode
from kverify.references.optimizers import multi_tensor_adamw

NAMES = [name for name in dir(torch) if name.startswith("_foreach_") and "_mm" not in name]


def operand(argument):
    tensors = [
        torch.rand(3, dtype=torch.float64) / 2 + 0.25,
        torch.rand(2, 2, dtype=torch.float64) / 2 + 0.25,
    ]
    kinds = {"List[Tensor]": tensors, "List[number]": [0.5, 2.0], "number": 0.5, "Tensor": torch.tensor(0.5)}
    return (
        torch.tensor([0.5, 2.0])
        if (argument.name, str(argument.type)) == ("scalars", "Tensor")
        else kinds[str(argument.type)]
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_every_overload_gives_what_torch_does(by_name):
    for name in NAMES:
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, each) for each in packet.overloads() if "out" not in each):
            results = []
            for mode in (ForeachMode(), torch.no_grad()):
                torch.manual_seed(0)
                given = {
                    x.name: operand(x)
                    for x in op._schema.arguments
                    if "number" in str(x.type) or "Tensor" in str(x.type)
                }
                keywords = {x.name for x in op._schema.arguments[1:] if by_name or x.kwarg_only}
                args = [x for key, x in given.items() if key not in keywords]
                with mode:
                    result = op(*args, **{key: x for key, x in given.items() if key in keywords})
                results.append(args[0] if name.endswith("_") else list(result))
            torch.testing.assert_close(*results, msg=str(op))


def test_gradients_flow_through_them(randn):
    def reference(xs):
        return torch._foreach_mul(xs, torch.stack(torch._foreach_norm(xs)).sum())

    def kernel(xs, scale=1.0):
        total = scale * sum(x.norm() for x in xs)
        return [x * total for x in xs]

    xs = [randn(5).requires_grad_(), randn(2, 3).requires_grad_()]
    assert kv.compare(kernel, reference, [xs]).passed
    assert not kv.compare(lambda xs: kernel(xs, 1.001), reference, [xs]).passed


@pytest.mark.parametrize(("eps", "passed"), [(0.25, True), (0.2501, False)])
def test_torchs_functional_adamw_is_a_reference(eps, passed, randn):
    def reference(params, grads, means, squares):
        options = {"beta1": 0.9, "beta2": 0.999, "lr": 0.5, "weight_decay": 0.01, "eps": 0.25}
        steps = [torch.tensor(2.0) for _ in params]
        adamw(
            params, grads, means, squares, [], steps, foreach=True, amsgrad=False, maximize=False, **options
        )

    def kernel(*lists):
        multi_tensor_adamw(*lists, step=3, lr=0.5, eps=eps)

    lists = [[randn(33).abs(), randn(2, 3).abs()] for _ in range(4)]
    assert kv.compare(kernel, reference, lists, inplace=["params", "means", "squares"]).passed == passed
