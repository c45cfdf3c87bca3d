"""Runs the call that a case is judged by, and the other calls that the case puts around it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
import torch._functorch.config

from kverify._describe.pair import Pair
from kverify._describe.settings import DEFAULT_TARGET
from kverify._execute import messages
from kverify._execute.call import Execution, Gradients, Observed, Stopped
from kverify._execute.guards import GuardedTensor
from kverify._execute.recompiles import recompiling
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._torch.dtypes import bits
from kverify._torch.global_state import default_generators
from kverify._triton import STAND_IN_GENERATORS, watch

__all__ = ["Gradients", "Observed", "execute", "other_generators"]


def execute(
    pair: Pair, inputs: Inputs, upstream: Mapping[str, InputTensor], written: Sequence[str], device: str
) -> Observed:
    """Run a case's calls, and return what the judged one did. The arguments in `written` are results too."""
    return recompiling(lambda: _execute(pair, inputs, upstream, written, device))


def _execute(
    pair: Pair, inputs: Inputs, upstream: Mapping[str, InputTensor], written: Sequence[str], device: str
) -> Observed:
    case = inputs.case
    # A real GPU compiles every launch by itself, and stands in for the default target.
    compile_for = [
        name
        for name in pair.settings.compile_for
        if case.compiled and (name, device) != (DEFAULT_TARGET, "cuda")
    ]
    own = inputs.given
    with (
        watch(
            device,
            config=case.config,
            first_call=case.first_call,
            compile_for=compile_for,
            stray_reads=pair.settings.stray_reads,
        ) as launches,
        torch.autograd.set_multithreading_enabled(False),
        # Or else a compiled backward pass reuses what was saved for it, and cannot run twice.
        torch._functorch.config.patch(donated_buffer=False),
    ):

        def prepare(contents: Mapping[str, InputTensor], after: Execution | None = None) -> Execution:
            """A call on new guarded tensors or, `after` another call, on that one's, filled anew."""
            if after is None:
                guarded = {
                    name: GuardedTensor(tensor, device, name=name) for name, tensor in contents.items()
                }
                return Execution(pair, inputs, guarded, device, launches)
            for name, tensor in contents.items():
                after.guarded[name].fill(tensor)
            execution = Execution(pair, inputs, after.guarded, device, launches)
            execution.upstream = after.upstream
            return execution

        if inputs.earlier is not None:
            guarded = {name: GuardedTensor(tensor, device) for name, tensor in inputs.earlier.given.items()}
            tuning = Execution(pair, inputs.earlier, guarded, device, launches)
            with suppress(Stopped):
                tuning.forward(())
                flowing = {name: x for name, x in tuning.outputs.items() if name in upstream}
                tuning.backward({n: inputs.earlier.upstream(n, x.shape, x.dtype) for n, x in flowing.items()})
        other, earlier = {**own, **inputs.others}, None
        for _ in range(case.earlier_calls):
            earlier = prepare(other, earlier)
            with suppress(Stopped):
                earlier.forward(written)
                earlier.backward({name: replace(up, values=-up.values) for name, up in upstream.items()})
        judged = prepare(own, earlier)
        generators = [*default_generators(), *other_generators(inputs)] if inputs.directions else []
        states = [generator.get_state() for generator in generators]
        with suppress(Stopped), _detecting_reuse(earlier, judged):
            judged.forward(written)
            if case.interleaved:
                with _detecting_reuse(judged, judged), suppress(Stopped):
                    prepare(other).forward(written)
            judged.backward(upstream)
        with suppress(Stopped):
            judged.backward_again(upstream)
        if inputs.directions and judged.observed.gradients is not None:
            twice = prepare(own)  # the passes so far may have overwritten what was saved
            for generator, state in zip(generators, states, strict=True):  # for the same random draws
                generator.set_state(state)
            with suppress(Stopped):
                twice.forward(written)
                twice.backward_twice(upstream)
            _add_second_order(judged.observed, twice.observed)
    judged.observed.findings += [messages.stray_read(*each) for each in launches.stray_reads.items()]
    if earlier is not None and inputs.others:
        judged.observed.stale = _unchanged(earlier.observed, judged.observed)
    return judged.observed


def other_generators(inputs: Inputs) -> list[torch.Generator]:
    """Those that a call may draw from besides torch's own: the stand-in GPU's, and its arguments."""
    return [*STAND_IN_GENERATORS, *(x for x in inputs.arguments.values() if isinstance(x, torch.Generator))]


def _add_second_order(observed: Observed, twice: Observed) -> None:
    known = {finding.key for finding in observed.findings}
    observed.findings += [finding for finding in twice.findings if finding.key not in known]
    observed.refusal, observed.gaps = twice.refusal, twice.gaps
    observed.hit_limit |= twice.hit_limit
    for gradients in (observed.gradients, observed.second_gradients):
        if gradients is not None:
            gradients.update(twice.gradients or {})


@contextmanager
def _detecting_reuse(finished: Execution | None, judged: Execution) -> Iterator[None]:
    """Adds a finding to `judged` if the block overwrites what a `finished` call has returned."""
    results = finished.allocated(finished.outputs | finished.gradients) if finished else {}
    held = {name: bits(x).clone() for name, x in results.items()}
    yield
    for name, before in held.items():
        if not _is_intact(results[name], before) and not judged.pair.settings.may_write(name):
            judged.observed.findings.append(messages.reused(name))
            judged.changed.add(name)


def _is_intact(result: torch.Tensor, before: torch.Tensor) -> bool:
    try:
        return torch.equal(bits(result), before)
    except RuntimeError:  # torch.compile's CUDA graphs forbid reading the result of an earlier run
        return False


def _unchanged(earlier: Observed, later: Observed) -> set[str]:
    """The results that both calls share, except zeros and NaNs, which recur for many other reasons."""
    first, second = _plain_results(earlier), _plain_results(later)
    return {
        name
        for name, x in second.items()
        if name in first and torch.equal(x, first[name]) and x.isfinite().all() and x.any()
    }


def _plain_results(observed: Observed) -> dict[str, torch.Tensor]:
    results = (observed.outputs or {}) | (observed.gradients or {})
    return {name: x.double() for name, x in results.items() if type(x) is torch.Tensor}
