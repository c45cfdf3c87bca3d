"""The one way to run a case: compute its oracle, run a kernel on its inputs, and compare the two."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch

from kverify._core.findings import Finding
from kverify._describe.description import Description
from kverify._describe.pair import Pair
from kverify._engine.randomness.calls import seeded, with_one_backward
from kverify._engine.randomness.judge import judge_random
from kverify._execute.execute import Observed, execute
from kverify._execute.kernel_choices import with_choices
from kverify._execute.unrounded import UnroundedResults, run_unrounded
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case, Outcome
from kverify._inputs.tensors import Inputs, InputTensor
from kverify._judge.compare import Comparison, compare
from kverify._judge.rounding import policy_for
from kverify._judge.scope import Scope, nan_from_finite, nan_survives_nudge, scope_of
from kverify._judge.slices import SliceJudge
from kverify._judge.tensor import TensorVerdict
from kverify._judge.unrounded_runs import UnroundedRuns
from kverify._oracle.draws import Draws, drawing
from kverify._oracle.expected import PASS_BYTES, Expected
from kverify._oracle.slices import Slices, Window, sliceable_dims
from kverify._oracle.usual_sizes import UsualSizes
from kverify._sweep.budgeting import Attempt
from kverify._sweep.repeated import DrawKind
from kverify._torch.budget import Budget, Meter, OverBudget, OverMemoryLimit, memory_error, total_memory
from kverify._torch.devices import one_thread
from kverify._torch.draws import ForcedDraws, forcing, seed_torch
from kverify._torch.wide_copies import Rounding
from kverify._triton import Extents, Launches, limiting_lanes
from kverify.errors import DescriptionError, OracleError, UnsupportedError

Oracle = TypeVar("Oracle", Expected, Slices)

_PROBED_LANES = 2**24  # the most that one launch of a probe may have,
_PADDING = 16  # or this many times the case's largest tensor, if that is more
_UNROUNDED = 2**24  # the most elements of a case, padding included, whose formula is judged
TOO_LARGE = "the case is too large to run in float64 on the CPU"
_WITH_SAMPLES = 5  # times the memory of the reference alone, for its noise samples


@dataclass(frozen=True)
class CaseVerdict:
    """The result of running one kernel on one case, and judging it."""

    outcome: Outcome
    findings: Sequence[Finding] = ()
    tensors: dict[str, TensorVerdict] = field(default_factory=dict)
    tensor_names: Sequence[str] = ()  # all that the reference has, judged here or not
    upstream: dict[str, InputTensor] = field(default_factory=dict)
    launches: Launches | None = None
    refusal: str | None = None
    reference_nan: Sequence[str] = ()  # the tensors in which the reference gives NaN for these finite inputs
    nan_gradient: str | None = None  # one of those that is NaN over a whole range of ordinary inputs
    unrounded: UnroundedRuns | None = None  # for naming the lines that an error comes from
    waived: Sequence[
        str
    ] = ()  # gradients that the kernel does not give, and that its examples do not require
    # Only if the reference is random: by result, the shift in its mean rank that would have been found.
    detectable: Mapping[str, float] | None = None
    draw_kind: DrawKind = DrawKind.MASKS

    @property
    def extents(self) -> Extents:
        return self.launches.extents if self.launches else Extents()


class PreparedCase:
    """A case's inputs and its oracle, which any number of kernels of the op can share.

    `inputs` must come from `with_choices`. A method's `pair` replaces the one given here, and may
    have another kernel, precision or `compile_for`. `not_fused` names the tensors that need not be tested
    for that precision. The oracle is computed at its first use, which may raise `OverBudget`.
    """

    def __init__(self, pair: Pair, inputs: Inputs, device: str, budget: Budget | None = None) -> None:
        self.pair, self.inputs, self.device, self.budget = pair, inputs, device, budget
        # For small tensors, launching float64 ops on a GPU takes longer than a CPU needs for them.
        self._oracle_device = torch.device(device if inputs.is_large else "cpu")
        self._draws, self._seed = Draws(inputs.case.seed), inputs.case.seed  # of the two sides

    @cached_property
    def oracle(self) -> Expected | Slices:
        """The float64 results: whole or, for a large case with independent dims, in slices."""
        pair, inputs, device = self.pair, self.inputs, self._oracle_device
        with self._working():
            if self.budget is not None:
                meter = Meter(self.budget, _memory_limit(device) if inputs.is_large else None)
                try:
                    return Expected(pair, inputs, device, meter)
                except OverMemoryLimit:
                    raise OverBudget from None
            if not sliceable_dims(inputs):
                return Expected(pair, inputs, device, Meter(room=_memory_limit(device)))
            with suppress(OverMemoryLimit):
                whole = Expected(pair, inputs, device, Meter(room=PASS_BYTES[device.type] // _WITH_SAMPLES))
                if whole.peak_bytes <= PASS_BYTES[device.type]:
                    return whole
                del whole
            device = torch.device(self.device)
            if not self.is_random:
                slices = Slices(pair, inputs, device, _memory_limit(device))
                if not self.is_random:
                    return slices
            return Expected(pair, inputs, device, Meter(room=_memory_limit(device)))

    @property
    def is_random(self) -> bool:
        """Whether the reference has been seen to draw random numbers."""
        return bool(self._draws.made)

    @cached_property
    def scope(self) -> Scope | None:
        """What can be judged of a whole oracle. None if nothing, and for slices, which have their own."""
        return scope_of(self.oracle) if isinstance(self.oracle, Expected) else None

    @property
    def is_small(self) -> bool:
        """Whether its oracle and its results are cheap enough to keep."""
        return isinstance(self.oracle, Expected) and not (self.inputs.is_large or self.oracle.is_costly)

    def run(self, pair: Pair | None = None) -> Observed | None:
        """Run the kernel, forward and backward. None if the case has no finite result to compare it with."""
        with self._working():
            oracle = self.oracle
            if isinstance(oracle, Expected) and self.scope is None:
                return None
            seed_torch(self._seed)  # so that a replay repeats the draws, also at a dropout rate of 0
            with self._forcing():
                observed = execute(
                    pair or self.pair, self._seeded(), self._upstream, self._written, self.device
                )
        if isinstance(oracle, Slices) and self.device == "cuda":
            torch.cuda.empty_cache()  # what the kernel held, which other workers may need
        return observed

    def judge(
        self, observed: Observed | None, not_fused: Collection[str] = (), pair: Pair | None = None
    ) -> CaseVerdict:
        """Compare what `run` returned with the oracle."""
        pair = pair or self.pair
        with self._working():
            if isinstance(oracle := self.oracle, Slices):
                assert observed is not None, "a sliced case always runs"
                return self._judge_slices(oracle, {"": (pair, observed)}, not_fused)[""]
            if observed is None or (scope := self.scope) is None:
                return CaseVerdict(
                    Outcome.UNDEFINED, tensor_names=oracle.tensor_names, reference_nan=nan_from_finite(oracle)
                )
            verdict = self._judge_whole(observed, _with_pair(oracle, pair), scope, not_fused)
            if not scope.undefined or verdict.outcome is not Outcome.COMPARED:
                return verdict
            names = nan_from_finite(oracle)
            lasting = (x for x in names if _is_ordinary(self.inputs.case) and nan_survives_nudge(oracle, x))
            return replace(verdict, reference_nan=names, nan_gradient=next(lasting, None))

    def _judge_whole(
        self, observed: Observed, oracle: Expected, scope: Scope, not_fused: Collection[str]
    ) -> CaseVerdict:
        if not self.is_random:
            return self._judge_values(observed, oracle, scope, not_fused)

        def forced(draws: Draws, forced: ForcedDraws, seed: int) -> _ForcedCase:
            return _ForcedCase(self, with_one_backward(oracle.pair), not_fused, (draws, forced, seed))

        call = self._upstream, self._written, self.device
        found = judge_random(observed, oracle, scope, self._draws.made, call, forced)
        verdict = self._verdict(observed, (found.tensors, found.findings))
        return replace(
            verdict, unrounded=found.unrounded, detectable=found.detectable, draw_kind=found.draw_kind
        )

    def _judge_values(
        self, observed: Observed, oracle: Expected, scope: Scope, not_fused: Collection[str]
    ) -> CaseVerdict:
        runs = self._unrounded_runs(oracle.pair, observed)
        comparison = compare(observed, oracle, scope, not_fused, runs)
        return replace(self._verdict(observed, comparison), unrounded=runs)

    def _seeded(self) -> Inputs:
        return seeded(self.inputs, self._seed) if self.is_random else self.inputs

    def _forcing(self) -> AbstractContextManager[None]:
        """The context of each call of the kernel."""
        return nullcontext()

    def compare(self, not_fused: Collection[str] = (), pair: Pair | None = None) -> CaseVerdict:
        """Run the kernel, and judge what it returned."""
        return self.judge(self.run(pair), not_fused, pair)

    def shows_without_formula(self) -> bool:
        """Whether the kernel fails by the reference's noise alone, as an opaque one would."""
        oracle, observed = self.oracle, self.run()
        if observed is None or self.scope is None or not isinstance(oracle, Expected):
            return False
        return bool(compare(observed, oracle, self.scope, oracle.tensor_names)[1])

    def compare_all(
        self,
        pairs: Mapping[str, Pair],
        before: Callable[[str], None],
        on_slice: Callable[[Window, Expected], None] | None = None,
    ) -> dict[str, CaseVerdict]:
        """The verdicts of several kernels, with one pass over the slices and no test for `fused`.

        `before` gets a kernel's name before each piece of its work, and `on_slice` gets every slice.
        """
        verdicts, runs, not_fused = {}, {}, self.oracle.tensor_names
        for name, pair in pairs.items():
            before(name)
            if (observed := self.run(pair)) is not None and isinstance(self.oracle, Slices):
                runs[name] = pair, observed
            else:
                verdicts[name] = self.judge(observed, not_fused, pair)
        if isinstance(self.oracle, Slices):
            with self._working():
                return self._judge_slices(self.oracle, runs, not_fused, before, on_slice)
        return verdicts

    def _judge_slices(
        self,
        slices: Slices,
        runs: Mapping[str, tuple[Pair, Observed]],
        not_fused: Collection[str],
        before: Callable[[str], None] = lambda name: None,
        on_slice: Callable[[Window, Expected], None] | None = None,
    ) -> dict[str, CaseVerdict]:
        judges = {
            name: SliceJudge(observed, _with_pair(slices, pair), not_fused)
            for name, (pair, observed) in runs.items()
        }
        parts = iter(slices)
        while (on_slice or not all(each.is_done for each in judges.values())) and (part := next(parts, None)):
            window, expected = part
            for name, judge in judges.items():
                if not judge.is_done:
                    before(name)
                    judge.add(window, _with_pair(expected, runs[name][0]))
            if on_slice:
                on_slice(window, expected)
        verdicts = {}
        for name, (_, observed) in runs.items():
            before(name)
            tensors, findings = judges[name].finish()
            tensors = {key: replace(each, no_formula=TOO_LARGE) for key, each in tensors.items()}
            if observed.outputs is not None and not tensors and not findings:
                verdicts[name] = CaseVerdict(Outcome.UNDEFINED, observed.findings, {}, slices.tensor_names)
            else:
                verdicts[name] = self._verdict(observed, (tensors, findings))
        return verdicts

    def _unrounded_runs(self, pair: Pair, observed: Observed) -> UnroundedRuns:
        upstream = self._upstream if observed.gradients is not None else {}
        tuned = observed.launches.tuned

        def run(rounding: Rounding) -> UnroundedResults:
            if self._extent > _UNROUNDED:
                return UnroundedResults({}, TOO_LARGE)
            with one_thread(unless=self.inputs.is_large), self._forcing():
                return run_unrounded(
                    pair, self._seeded(), upstream, self._written, self.device, rounding, tuned
                )

        operand = policy_for(pair.settings, self.inputs.case.dtype, "fused").operand
        return UnroundedRuns(run, operand, self._usual_sizes, pair.settings.fast_accum)

    @cached_property
    def _usual_sizes(self) -> UsualSizes:
        assert isinstance(self.oracle, Expected), "a sliced case has no unrounded run"
        return UsualSizes(self.oracle)

    @cached_property
    def _extent(self) -> int:
        """The elements of the storages that the kernel is given, and of its results."""
        assert isinstance(self.oracle, Expected), "a sliced case has no unrounded run"
        spans = [
            max((n * stride for n, stride in zip(x.values.shape, x.geometry.strides, strict=True)), default=1)
            for x in self.inputs.given.values()
        ]
        return sum(spans) + sum(x.numel() for x in self.oracle.outputs.values())

    @property
    def _written(self) -> list[str]:
        """The arguments that are results too."""
        outputs = self.oracle.outputs if isinstance(self.oracle, Expected) else self.oracle.shapes
        return [name for name in outputs if name not in self.oracle.returned]

    @property
    def _upstream(self) -> dict[str, InputTensor]:
        return self.oracle.upstream if self.scope is None or self.scope.gradients else {}

    def _verdict(self, observed: Observed, comparison: Comparison) -> CaseVerdict:
        tensors, findings = comparison
        findings, waived = [*findings, *observed.findings], self._waived(observed)
        if waived:
            findings = [
                each
                for each in findings
                if each.kind != "gradient" or (observed.has_autograd and each.tensor not in waived)
            ]
        return CaseVerdict(
            _outcome(observed),
            findings,
            tensors,
            self.oracle.tensor_names,
            self._upstream,
            observed.launches,
            observed.refusal,
            waived=waived,
        )

    def _waived(self, observed: Observed) -> list[str]:
        """The gradients that are missing by right, since their examples require none.

        If no example requires one, the kernel may have no backward pass. One that it has must give them all.
        """
        if (inferred := self.pair.inferred) is None:
            return []
        if not observed.has_autograd:
            wanted = [f"grad.{name}" for name, each in self.inputs.tensors.items() if each.requires_grad]
            return wanted if inferred.unasked.issuperset(wanted) else []
        missing = [name for name, gradient in (observed.gradients or {}).items() if gradient is None]
        return [name for name in missing if name in inferred.unasked and inferred.asks_any]

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Keep small work to one thread, and say what to do if the oracle does not fit in memory."""
        try:
            with one_thread(unless=self.inputs.is_large), drawing(self._draws):
                yield
        except OverMemoryLimit as over:
            device = torch.device(self.device) if sliceable_dims(self.inputs) else self._oracle_device
            advice = "Name the dims that it can be cut along, as in independent=['B'], or make it smaller."
            needed = _WITH_SAMPLES * over.args[0]
            raise memory_error("its float64 reference takes", needed, device, advice) from None


class _ForcedCase(PreparedCase):
    """A random case in which both sides' draws are forced, so that its values can be compared."""

    def __init__(
        self, case: PreparedCase, pair: Pair, not_fused: Collection[str], how: tuple[Draws, ForcedDraws, int]
    ) -> None:
        inputs = replace(case.inputs, case=replace(case.inputs.case, compiled=False))
        super().__init__(pair, inputs, case.device)
        self._not_fused, (self._draws, self._forced, self._seed) = not_fused, how

    def verdict(self, observed: Observed) -> CaseVerdict:
        return self.judge(observed, self._not_fused)

    _judge_whole = PreparedCase._judge_values

    def _forcing(self) -> AbstractContextManager[None]:
        return forcing(self._forced)


# Takes the place of `PreparedCase.compare` in each case of a sweep, to record it or to judge it otherwise.
CaseHook = Callable[[PreparedCase, Collection[str]], CaseVerdict]


def run_case(
    pair: Pair,
    inputs: Inputs,
    device: str,
    budget: Budget | None = None,
    not_fused: Collection[str] = (),
    hook: CaseHook = PreparedCase.compare,
) -> CaseVerdict:
    """Take one case through every stage. The reference never sees a tensor that the kernel could write."""
    with one_thread(unless=inputs.is_large):
        prepared = PreparedCase(pair, with_choices(pair, inputs, device), device, budget)
        try:
            return hook(prepared, not_fused)
        except OverBudget:
            return CaseVerdict(Outcome.OVERSIZED)
        except OracleError:
            if 0 in inputs.case.all_sizes:  # such as the max of nothing
                return CaseVerdict(Outcome.UNDEFINED)
            raise


def probe_case(description: Description, case: Case, device: str, budget: Budget) -> Attempt:
    """Run the reference and the kernel, and judge no value. Raises `OverBudget` and `NoSuchShape`.

    A size that a GPU cannot launch or compile is the kernel's limit, and counts as refused. So does one
    whose launches are nearly all padding, such as a million tiles of one element each.
    """
    pair = description.pair
    try:
        inputs = build_inputs(description, case, budget)
        with one_thread(unless=inputs.is_large):
            prepared = PreparedCase(pair, with_choices(pair, inputs, device), device, budget)
            assert isinstance(prepared.oracle, Expected), "a case with a budget is never sliced"
            tensors = [*(each.values for each in inputs.tensors.values()), *prepared.oracle.outputs.values()]
            with limiting_lanes(max([_PROBED_LANES, *(_PADDING * x.numel() for x in tensors)])):
                observed = prepared.run()
    except (DescriptionError, OracleError, UnsupportedError):
        observed = None
    if observed is None:
        return Attempt(case, Outcome.UNDEFINED)
    if observed.hit_limit:
        return Attempt(case, Outcome.REFUSED)
    is_broken = any(finding.ends_sweep for finding in observed.findings)
    return Attempt(case, Outcome.CRASHED if is_broken else _outcome(observed), observed.launches.extents)


def without_compile_targets(pair: Pair) -> Pair:
    """The pair without its compiles for other GPUs, which change no value."""
    return replace(pair, settings=replace(pair.settings, compile_for=()))


def _with_pair(oracle: Oracle, pair: Pair) -> Oracle:
    """The oracle under another kernel's settings. The copy shares its results and its noise samples."""
    oracle = copy.copy(oracle)
    oracle.pair = pair
    return oracle


def _outcome(observed: Observed) -> Outcome:
    if observed.refusal is not None:
        return Outcome.REFUSED
    return Outcome.CRASHED if observed.outputs is None else Outcome.COMPARED


def _memory_limit(device: torch.device) -> int:
    return total_memory(device) // _WITH_SAMPLES


def _is_ordinary(case: Case) -> bool:
    """Whether a case has no value pattern, and no dim of 1, along which there is no variance."""
    return not case.values and all(size > 1 for size in case.all_sizes)
