"""Runs one check in one dtype: the sweep, and then the triage of what failed."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from kverify._core.heartbeat import Heartbeat, Listener
from kverify._core.locations import Origin
from kverify._core.names import SAVED
from kverify._core.plan import RunOptions
from kverify._core.results import CheckResult, Problem, replay_command, skipped_result
from kverify._describe.description import Description
from kverify._describe.size_limits import validate_case_sizes
from kverify._engine.dry_process import DryProcess
from kverify._engine.known_faults import Failure
from kverify._engine.limits import with_limits
from kverify._engine.messages import describe_case, describe_unbuilt, error_problem
from kverify._engine.prepared_case import CaseHook, CaseVerdict, PreparedCase, probe_case, run_case
from kverify._engine.reference_refusals import ReferenceRefusals
from kverify._engine.result_builder import ResultBuilder
from kverify._engine.rounds import Round, Rounds
from kverify._engine.too_weak import weakness
from kverify._engine.triage import Deadline, FailureTriage
from kverify._execute.dry import DryResult
from kverify._execute.recompiles import CompileBudget, NotCompiled, limiting_compiles, releasing_recompiles
from kverify._inputs.build import build_inputs
from kverify._inputs.case import Case, Outcome, encode
from kverify._inputs.layouts import EXPANDED
from kverify._inputs.tensors import Inputs
from kverify._sweep.budgeting import Attempt
from kverify._sweep.database import FailureDatabase, validate_case
from kverify._sweep.limits import Limits
from kverify._sweep.profiles import PROFILES, Profile
from kverify._sweep.repeated import run_repeated
from kverify._sweep.space import Space
from kverify._sweep.sweep import Sweep
from kverify._sweep.variants import Tunings
from kverify._torch.budget import Budget
from kverify._torch.devices import choose_device
from kverify._torch.global_state import keeping_random_states
from kverify._triton import remembering_launches
from kverify.errors import DescriptionError, KverifyError, UnsupportedError, UsageError

_COMPILING = 120.0  # seconds in `torch.compile`, after which a case past its limit of recompiles is skipped
_CHANCES = 8  # cases in which a known fault must have failed to show, if the profile covers no pairs


@dataclass(frozen=True, eq=False)
class Definition:
    """A check as the user wrote it. This is what the rest of kverify knows of a `kv.Check`."""

    origin: Origin
    label: str  # its kernel's name
    dtypes: tuple[str, ...]
    description: Description | DescriptionError  # an error is kept while checks are being collected

    def dtypes_in(self, options: RunOptions) -> list[str]:
        return [name for name in self.dtypes if name in options.dtypes or not options.dtypes]

    @keeping_random_states()
    def run(
        self,
        name: str,
        dtype: str,
        options: RunOptions,
        listener: Listener | None = None,
        case: Case | None = None,
        hook: CaseHook = PreparedCase.compare,
    ) -> CheckResult:
        """The sweep in one dtype, or just `case`. Any error but a `UsageError` becomes the result."""
        description, blank = self.description, CheckResult(name, dtype, "error")
        if isinstance(description, DescriptionError):
            return replace(blank, problems=[error_problem(blank.title, description)])
        if description.settings.skip is not None and case is None:
            return skipped_result(name, dtype, description.settings.skip)

        def start(described: Description, told: Listener | None) -> Runner:
            return Runner(name, described, getattr(torch, dtype), options, told, hook)

        running: Runner | Rounds | None = None
        try:
            if case is None and hook is PreparedCase.compare:  # another is to see the check's own sweep alone
                running = Rounds(start, listener)
                return running.run(description, PROFILES[options.profile].after_failure)
            running = start(description, listener)
            return running.run() if case is None else running.replay(case)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            result = (running.found() if running else None) or blank
            return replace(result, problems=[*result.problems, error_problem(blank.title, error)])
        except KeyboardInterrupt as stop:
            if listener is None and running and (found := running.found()):  # else the listener has it
                stop.add_note(found.message)
            raise


class _SweepEnded(Exception):
    """A finding or the deadline has ended the sweep."""


class Runner:
    """Runs the cases that a sweep chooses, and builds the check's result.

    `listener` gets a heartbeat before each case. `hook` runs and judges each case of the sweep, though not
    those of probes or of the triage. `profile` overrides the one that `options` names.
    """

    def __init__(
        self,
        name: str,
        description: Description,
        dtype: torch.dtype,
        options: RunOptions,
        listener: Listener | None = None,
        hook: CaseHook = PreparedCase.compare,
        profile: Profile | None = None,
    ) -> None:
        self.name, self.description, self.dtype, self.options = name, description, dtype, options
        self.device = choose_device(options.device)
        self.space = Space(description, profile or PROFILES[options.profile])
        self.outputs: list[str] = []  # those that have had an upstream gradient
        self.tuned = Tunings()
        self._listener, self._hook = listener, hook
        self._builder = ResultBuilder(name, dtype, description.pair, self.device, description.declarations())
        self._deadline = Deadline()
        announce = partial(self._before, is_shrinking=True)
        self._triage = FailureTriage(self.space, self._builder, options.device, announce, self._deadline)
        self._database = FailureDatabase(f"{name}[{dtype}]") if options.remember else None
        self._current: Inputs | None = None  # those of the case that is running, for an error's message
        self._found: CheckResult | None = None
        self._stored = 0  # the failures that it holds
        self._dry = DryProcess(description)
        self._refusals = ReferenceRefusals(self.space, self.device)
        self._smallest: list[Failure] = []  # those that match no known fault
        self._is_complete = False

    @releasing_recompiles()
    def run(self) -> CheckResult:
        """Sweep the check, and shrink and explain each failure."""
        return self._sweep(recalls=True)

    @releasing_recompiles()
    def first_round(self) -> Round:
        """Like `run`, with the changes that avoid its failures."""
        return self._round(self.run(), ())

    @releasing_recompiles()
    def later_round(self, earlier: Sequence[Problem], deadline: float) -> Round:
        """The same after `earlier` failures. No case starts past `deadline`, not even one of the triage."""
        self._deadline.time = deadline
        return self._round(self._sweep(recalls=False), earlier)  # a narrower space would drop stored cases

    def _round(self, result: CheckResult, earlier: Sequence[Problem]) -> Round:
        found = [self._triage.narrowing(failure, earlier) for failure in self._smallest]
        if self._deadline.was_met:  # so a milder change may not have been tried
            return Round(result, is_complete=self._is_complete, is_late=True)
        if any(
            x is None and failure.finding.ends_sweep for x, failure in zip(found, self._smallest, strict=True)
        ):
            return Round(result)
        return Round(result, [each for each in found if each], self._is_complete)

    def _sweep(self, recalls: bool) -> CheckResult:
        builder, profile = self._builder, self.space.profile
        sweep = Sweep(self.space, self, self.dtype, self.options.seed, self.device, self._call_dry)
        seconds = math.inf if profile.extremes else _COMPILING
        compiles = CompileBudget(seconds, lambda: builder.tally.compared < profile.min_compared)
        error, weaknesses, notes = None, [], []
        try:
            if recalls:
                self._run_remembered()
            with limiting_compiles(compiles), remembering_launches(), self._dry:
                sweep.run()
                if builder.tally.detectable is not None:
                    run_repeated(sweep.fitter, sweep.covering.space, builder.tally.draw_kind)
                self._raise_unexplained()
            known_wrong = {fault.tensor for fault in builder.known.seen}
            weak = weakness(builder.tally, profile.min_compared, known_wrong, sweep.capped_dims)
            weaknesses = [weak] if weak else list(builder.known.absent(1 if profile.pairs else _CHANCES))
            notes, self._is_complete = sweep.gaps(), True
        except _SweepEnded:
            pass
        except Exception as raised:
            error = self._error(raised)
        result = builder.result(self._shrunk, weaknesses, error, notes, self._is_complete)
        smallest = {problem.case for problem in result.problems}
        for failure in builder.new_failures:
            if self._database and encode(failure.inputs.case) not in smallest:
                self._database.forget(failure.inputs.case)
        return with_limits(result, sweep.limits, self.options.device)

    def replay(self, case: Case) -> CheckResult:
        """Run one case, and explain a failure without shrinking it."""
        _validate_replay(self.description, case)
        if case.dry:
            return self._replay_dry(case)
        error = None
        try:
            self._attempt(case, None)
        except _SweepEnded:
            pass
        except Exception as raised:
            error = self._error(raised)
        error = error or self._builder.nothing_compared()
        return self._builder.result(lambda failure: self._triage.problem(failure, "case"), error=error)

    def _replay_dry(self, case: Case) -> CheckResult:
        with self._dry:
            outcome = self._call_dry(case, math.inf)
        error = error_problem(self._builder.title, UnsupportedError(outcome.error)) if outcome.error else None
        result = self._builder.result(
            self._triage.unshrunk, error=error, notes=["a dry call judges no value"]
        )
        return with_limits(
            result, Limits(reached=[(each, case) for each in outcome.broken]), self.options.device
        )

    def _call_dry(self, case: Case, most_steps: float) -> DryResult:
        self._end_if_late()
        self._before(case)
        return self._dry.run(case, most_steps)

    def attempt(self, case: Case, budget: Budget | None) -> Attempt:
        """Run and judge one case of the sweep, and add it to the result."""
        try:
            attempt = self._attempt(case, budget)
        except KverifyError as error:
            if (refusal := self._refusals.refusal(case, budget, error)) is None:
                raise
            self._builder.add_refusal(refusal)
            return Attempt(case, Outcome.REFUSED)
        if attempt.outcome is not Outcome.OVERSIZED and 0 not in case.all_sizes:
            self._refusals.note_taken(case)
        return attempt

    def _attempt(self, case: Case, budget: Budget | None) -> Attempt:
        case, pair = self._starting(case), self.description.pair
        self._current = inputs = build_inputs(self.description, case, budget)
        if self._builder.has_reported(("overwritten", SAVED)):  # to find it again takes many noise samples
            pair = replace(pair, settings=replace(pair.settings, inplace=(*pair.settings.inplace, SAVED)))
        try:
            verdict = run_case(pair, inputs, self.device, budget, self._builder.tally.not_fused, self._hook)
        except NotCompiled:
            verdict = CaseVerdict(Outcome.UNCOMPILED)
        self.outputs += [name for name in verdict.upstream if name not in self.outputs]
        if verdict.outcome is Outcome.COMPARED and verdict.launches:
            self.tuned.add(case, verdict.launches)
        if self._builder.add(inputs, verdict):
            raise _SweepEnded
        return Attempt(case, verdict.outcome, verdict.extents)

    def probe(self, case: Case, budget: Budget) -> Attempt:
        """Run a case to learn its launches. Nothing is judged or counted."""
        try:
            return probe_case(self.description, self._starting(case), self.device, budget)
        except NotCompiled:
            return Attempt(case, Outcome.UNCOMPILED)

    def found(self) -> CheckResult | None:
        """The failures so far, unshrunk: the result if the check is stopped. New ones are stored at once."""
        failures = self._builder.new_failures
        if len(failures) > self._stored:
            self._stored = len(failures)
            for failure in failures:
                self._remember(failure)
            notes = ["it was stopped before it could finish"]
            self._found = self._builder.result(self._triage.unshrunk, notes=notes)
        return self._found

    def _starting(self, case: Case) -> Case:
        """The case as it will run: a write to an expanded tensor has no meaning, so those are made dense."""
        self._end_if_late()
        self._current, written = None, self._builder.overwritten()
        layouts = {name: x for name, x in case.layouts.items() if x != EXPANDED or name not in written}
        case = replace(case, layouts=layouts)
        self._before(case)
        return case

    def _end_if_late(self) -> None:
        if self._deadline.has_passed():
            raise _SweepEnded

    def _before(self, case: Case, is_shrinking: bool = False) -> None:
        """Store what has failed so far, and send a heartbeat, since any case may end the process."""
        found, blank = self.found(), self._builder.blank
        if self._listener is None:
            return
        text = encode(case)
        heartbeat = Heartbeat(
            self.name,
            blank.dtype,
            self.device,
            tuple(blank.declared),
            compared=self._builder.tally.compared,
            seconds=round(time.perf_counter() - self._builder.started, 2),
            is_shrinking=is_shrinking,
            case=text,
            described=describe_unbuilt(self.description, case),
            replay=replay_command(self.name, text, self.options.device),
            found=found,
        )
        self._listener(heartbeat)

    def _shrunk(self, first: Failure) -> Problem:
        smallest = self._triage.shrink(first)
        self._remember(smallest)
        if smallest.known is None:
            self._smallest.append(smallest)
        if smallest is not first:
            self._builder.add_shrunk(smallest)
        return self._triage.problem(smallest, "case" if self._deadline.was_met else "smallest case", first)

    def _remember(self, failure: Failure) -> None:
        if self._database and failure.known is None:
            self._database.remember(failure.inputs.case)

    def _raise_unexplained(self) -> None:
        """Raise an error of the reference that has turned out to be no refusal."""
        if unexplained := self._refusals.unexplained():
            case, error = unexplained
            self._current = None  # a constructor raises while the inputs are built
            self._current = build_inputs(self.description, case)
            raise error

    def _error(self, error: Exception) -> Problem:
        case = describe_case(self._current, {}) if self._current else None
        return error_problem(self._builder.title, error, case)

    def _run_remembered(self) -> None:
        """Run the failures of earlier runs. One that now passes is forgotten, and not counted."""
        if self._database is None:
            return
        for case in self._database.recall(self.space):
            self._builder.remembered += 1
            inputs, verdict = self._triage.rerun(case) or (None, None)
            if inputs is None or verdict is None or not verdict.findings:
                self._database.forget(case)
            elif self._builder.add(inputs, verdict):
                raise _SweepEnded


def _validate_replay(description: Description, case: Case) -> None:
    validate_case(description, case)
    if case.after is not None:
        _validate_replay(description, case.after)
    arguments = description.arguments
    options = {name: arguments[name].option(n) for name, n in case.options.items() if arguments[name].is_size}
    try:
        validate_case_sizes(arguments, {**options, **case.sizes}, case.leading)
    except DescriptionError as error:
        raise UsageError(f"this case cannot be built: {error}") from None
