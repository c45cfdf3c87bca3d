"""One dry call of the kernel, forward and backward, to learn what it launches and what breaks at a size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from kverify._core.locations import Line
from kverify._describe.pair import Pair
from kverify._describe.shapes import NoSuchShape
from kverify._execute.call import is_own_raise
from kverify._execute.graph_gaps import functions_behind
from kverify._inputs.tensors import Inputs
from kverify._inputs.upstream_gradients import call_manual_backward
from kverify._torch.dry import dry_run
from kverify._torch.trees import named_outputs
from kverify._triton import Breakage, watch_dry
from kverify.errors import KernelFault


@dataclass(frozen=True)
class DryResult:
    """What a dry call showed, as far as it came."""

    broken: tuple[Breakage, ...] = ()
    lines: frozenset[Line] = frozenset()  # that were reached, in the wrapper and in its kernels
    short_of_the_end: frozenset[Line] = frozenset()  # accesses that leave the end of a tensor out
    steps: int = 0  # torch ops and launches
    is_refused: bool = False
    error: str | None = None  # why it ended early, if that was neither a refusal nor a limit


class _TooLong(BaseException):
    """The wrapper has a Python loop that grows with the size."""


def run_dry(pair: Pair, build: Callable[[], Inputs], config: int, most_steps: float) -> DryResult:
    """Build the inputs and make the call. A wrapper may keep its meta tensors, so use a spare process."""
    steps, is_refused, error = 0, False, None
    lines: set[Line] = set()

    def before_step(stack: list[Line]) -> None:
        nonlocal steps
        lines.update(stack)
        if (steps := steps + 1) > most_steps:
            raise _TooLong

    with watch_dry(config, before_step) as launcher:
        try:
            with dry_run(before_step):
                _call(pair, build())
        except _TooLong:
            error = "the wrapper's Python loops grow too long"
        except (Exception, SystemExit) as raised:
            if raised in launcher.rejected:
                launcher.broken.append(launcher.rejected[raised])
            elif isinstance(raised, NoSuchShape) or (
                not isinstance(raised, KernelFault) and is_own_raise(raised)
            ):
                is_refused = True
            else:
                error = f"{type(raised).__name__}: {' '.join(str(raised).split())[:120]}"
    lines |= launcher.launches.coverage.lines_reached
    broken = () if is_refused else tuple(dict.fromkeys(launcher.broken))
    return DryResult(broken, frozenset(lines), frozenset(launcher.short_of_the_end), steps, is_refused, error)


def _call(pair: Pair, inputs: Inputs) -> None:
    manual = pair.settings.kernel_backward
    tensors = {name: x.values for name, x in inputs.given.items()}
    for name, tensor in inputs.tensors.items():
        if tensor.requires_grad and manual is None:  # not a leaf, to which autograd allows no write
            tensors[name] = tensor.values.detach().requires_grad_().clone()
    result = pair.kernel(inputs.bind(tensors) | inputs.bind_buffers(tensors))
    outputs = {name: x for name, x in named_outputs(result).items() if isinstance(x, torch.Tensor)}
    with torch.no_grad():
        if manual is not None and any(x.requires_grad for x in inputs.tensors.values()):
            upstream = {name: torch.empty_like(x) for name, x in outputs.items() if x.is_floating_point()}
            call_manual_backward(manual, pair, inputs, tensors, result, upstream)
        # Only these can launch a kernel. Autograd's engine would refuse to run in a forked process.
        for node in functions_behind(list(outputs.values())):
            node.apply(*(torch.empty(each.shape, dtype=each.dtype) for each in node._input_metadata))
