"""Calls a random kernel and its reference on one case, again and again."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from kverify._core.findings import Finding
from kverify._core.names import SAVED, in_step
from kverify._describe.pair import Pair
from kverify._execute.execute import Observed, execute, other_generators
from kverify._inputs.tensors import Inputs, InputTensor, rng_for
from kverify._judge.distributions.features import Array
from kverify._judge.structure import output_findings
from kverify._oracle.draws import Draws, drawing
from kverify._oracle.expected import Expected
from kverify._torch.draws import seed_torch
from kverify.errors import OracleError

Tensors = Mapping[str, torch.Tensor]

_SEED_NAME = re.compile(r"seed|^(p?rng|key)$|rng_(state|key)", re.IGNORECASE)
_SEEDS = 2**30  # room is left for a kernel to add to its seed in 32 bits
_MOST_ELEMENTS = 2**18  # of one tensor, that are compared
_LEAST_JITTER = 2.0**-19


class CallFailed(Exception):
    """A further call of the kernel has crashed, or shown a fault that needs no statistics."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self.findings = findings


def seeded(inputs: Inputs, seed: int) -> Inputs:
    """Seed the generators for a call on these inputs, and return them with new seeds as arguments too."""
    seed_torch(seed, other_generators(inputs))
    return with_seed_arguments(inputs, seed)


def with_seed_arguments(inputs: Inputs, seed: int) -> Inputs:
    """The inputs, with other values in each integer argument that is named like a seed."""
    changed: dict[str, object] = {}
    given = {name: x for name, x in inputs.arguments.items() if _SEED_NAME.search(name)}
    later = {in_step(name, step): x for name, x in given.items() for step in range(2, inputs.case.steps + 1)}
    for name, value in (given | later).items():
        if type(value) is int:
            changed[name] = int(rng_for(seed, name).integers(_SEEDS))
        elif isinstance(value, InputTensor) and value.values.dtype in (torch.int32, torch.int64):
            seeds = torch.as_tensor(rng_for(seed, name).integers(_SEEDS, size=value.values.shape))
            changed[name] = replace(value, values=seeds.to(value.values.dtype))
    return inputs.with_arguments(changed) if changed else inputs


def with_one_backward(pair: Pair) -> Pair:
    """The pair for further calls. The case's first call has made a second backward pass."""
    return replace(pair, settings=replace(pair.settings, inplace=(*pair.settings.inplace, SAVED)))


def results_of(observed: Observed) -> dict[str, torch.Tensor]:
    found = (observed.outputs or {}) | (observed.gradients or {})
    return {name: x for name, x in found.items() if x is not None}


class Calls:
    """Makes independent calls of both sides. `oracle` is one of the reference's.

    `alike` are the results to compare. `names` has one for a whole list of them, or for all their steps.
    """

    def __init__(
        self,
        oracle: Expected,
        upstream: Mapping[str, InputTensor],
        written: Sequence[str],
        device: str,
        alike: Sequence[str],
    ) -> None:
        self.oracle, self.upstream, self.written, self.device = oracle, upstream, written, device
        groups = oracle.inputs.groups(oracle.outputs | oracle.gradients)
        found = {name: [x for x in groups[name] if x in alike] for name in oracle.tensor_names}
        self.members = {name: members for name, members in found.items() if members}
        self.names, self.case = list(self.members), oracle.inputs.case
        self.inputs = replace(oracle.inputs, case=replace(self.case, compiled=False))
        self.pair = with_one_backward(oracle.pair)
        self._exact = {name: x for name, x in (oracle.outputs | oracle.gradients).items() if x is not None}
        self.exact = self.joined(self._exact)
        self.rng = rng_for(self.case.seed, "calls")
        self._indexed = {name: own for name in self.names if (own := self._indexed_by(name))}

    def joined(self, tensors: Tensors) -> Tensors:
        """These, and each list's elements in a row, so that draws which its tensors share are found."""
        lists = {
            name: torch.cat([tensors[x].detach().flatten() for x in members])
            for name, members in self.members.items()
            if members != [name] and tensors.keys() >= set(members)
        }
        return {**tensors, **lists}

    def is_output(self, name: str) -> bool:
        return self.members.get(name, [name])[0] in self.oracle.outputs

    def new_seed(self) -> int:
        return int(self.rng.integers(_SEEDS))

    def kernel_call(self, seed: int, follows: bool = False) -> Tensors:
        """One call after `torch.manual_seed(seed)`, or one that `follows` the last without that."""
        inputs = (with_seed_arguments if follows else seeded)(self.inputs, seed)
        observed = execute(self.pair, inputs, self.upstream, self.written, self.device)
        findings = [each for each in observed.findings if each.ends_sweep]
        if observed.outputs is not None:
            findings += output_findings(observed.outputs, self.oracle)
        results = self.joined(results_of(observed))
        if findings or not results.keys() >= set(self.names):
            raise CallFailed(findings or [Finding("crash", None, "it refuses a call that it took before")])
        return results

    def kernel(self, count: int) -> dict[str, Array]:
        """Calls that come in twos, with torch seeded before the first of each."""
        return self.stacked(self.kernel_call(self.new_seed(), follows=bool(n % 2)) for n in range(count))

    def reference_call(self, draws: Draws, values: Tensors | None = None) -> Tensors:
        with drawing(draws):
            outputs, gradients = self.oracle.nudged(values or {})
        found = {name: x for name, x in (outputs | gradients).items() if x is not None}
        for name, exact in self._exact.items():
            if found.setdefault(name, torch.zeros_like(exact)).shape != exact.shape:
                raise OracleError(f"the shape of the reference's {name} depends on its draws. Pad it to one.")
        return self.joined(found)

    def reference(self, count: int) -> dict[str, Array]:
        return self.stacked(self.reference_call(Draws(self.new_seed())) for _ in range(count))

    def jittered(self, in_fp32: bool = False) -> Tensors:
        """The inputs, moved by about one rounding. That breaks ties, and crosses the steps that are near."""
        values = {name: tensor.values for name, tensor in self.inputs.tensors.items()}
        for name, x in values.items():
            if x.is_floating_point() and x.itemsize > 1:
                size = _LEAST_JITTER if in_fp32 else max(torch.finfo(x.dtype).eps / 2, _LEAST_JITTER)
                x, noise = x.double(), torch.as_tensor(self.rng.uniform(-1, 1, x.shape))
                # Among probabilities, zeros and ones mean something.
                is_signed = bool((x < 0).any() or (x > 1).any() or not x.any())
                moved = x * (1 + size * noise) + (x == 0) * noise.abs() * size * 1e-3
                values[name] = moved if is_signed else torch.where((x == 0) | (x == 1), x, moved.clamp(max=1))
        return values

    def stacked(self, calls: Iterable[Tensors]) -> dict[str, Array]:
        """Each result over the calls. For an index, also the inputs that it picks, such as its logit."""
        found: dict[str, list[Array]] = {}
        for results in calls:
            for name in self.names:
                found.setdefault(name, []).append(self.array(results[name]))
                for label, pick in self._indexed.get(name, {}).items():
                    found.setdefault(label, []).append(self.array(pick(results[name])))
        return {name: np.stack(arrays) for name, arrays in found.items()}

    def array(self, x: torch.Tensor) -> Array:
        """A tensor in float64 with at least one axis. Of a very large one, the first indices."""
        x = torch.atleast_1d(x.detach())
        while x.numel() > _MOST_ELEMENTS:
            longest = max(range(x.ndim), key=x.size)
            x = x.narrow(longest, 0, x.size(longest) // 2)
        return x.to("cpu", torch.float64).numpy()

    def result_of(self, name: str) -> str:
        """The result that a stacked array comes from."""
        return next((result for result, labels in self._indexed.items() if name in labels), name)

    def _indexed_by(self, name: str) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
        """For an integer result, the float inputs that have a row for it to index."""
        index = self.exact[name]
        if index.is_floating_point() or index.dtype == torch.bool:
            return {}
        found = {}
        for key, tensor in self.inputs.shown.items():
            x = tensor.values
            fits = x.ndim and x.shape[:-1] in (index.shape, index.shape[:-1])
            if fits and x.is_floating_point() and index.min() >= 0 and index.max() < x.shape[-1]:
                found[f"{key}[{name}]"] = _picker(x.double())
        return found


def _picker(rows: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    def pick(index: torch.Tensor) -> torch.Tensor:
        wanted = index.cpu().long().reshape(*rows.shape[:-1], -1)
        inside = wanted.clamp(0, rows.shape[-1] - 1)
        return rows.gather(-1, inside).masked_fill(inside != wanted, torch.nan).reshape(index.shape)

    return pick
