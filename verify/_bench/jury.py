"""The verdict on the timed case, and what that means for each row."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from kverify._bench.sizes import Setup
from kverify._bench.stage import NO_MEMORY, Stage
from kverify._bench.verdicts import Hearing, Panel, Tensors
from kverify._describe.pair import Pair
from kverify._execute.choices import with_choices
from kverify._report.results import CheckResult, Problem, errored
from kverify._report.speeds import Row
from kverify._run import explain
from kverify._run.ledger import Ledger, Sighting
from kverify._run.trial import Verdict
from kverify._sweep.case import encode
from kverify._sweep.placing import Inputs
from kverify._triton import AS_TUNED


class Jury:
    def __init__(self, setups: Mapping[str, Setup], stage: Stage) -> None:
        self.results: dict[str, CheckResult] = {}
        self._setups, self._stage, self._device = setups, stage, stage.clock.device
        self._panels: list[Panel] = []
        self._errors: dict[str, Mapping[str, float]] = {}
        self._is_crowded = False

    @contextmanager
    def excusing(self, names: Collection[str]) -> Iterator[None]:
        """Around the work of the reference and the description, whose faults are not the kernels'."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._is_crowded |= bool(NO_MEMORY.search(str(error)))
            for name in names:
                blank = self._ledger(name).blank
                self.results[name] = replace(blank, problems=[explain.error_problem(blank.title, error)])

    def add_baseline(self, name: str, pair: Pair, inputs: Inputs, results: Tensors) -> None:
        self._panel(pair, inputs).baselines[name] = results

    def hear(self, inputs: Mapping[str, Inputs]) -> None:
        """Each kernel runs with the configs that it was timed with."""
        token = AS_TUNED.set(True)
        try:
            for name, own in inputs.items():
                pair = self._setups[name].description.pair
                with self._stage.turns.shared(), self.excusing([name]):
                    self._stage.turn_of(name)
                    self._panel(pair, with_choices(pair, own, self._device)).kernels[name] = pair
            for panel in self._panels:
                with self._stage.turns.seated():
                    self._hear(panel)
                if self._is_crowded:
                    with self._stage.turns.alone():
                        self._hear(panel)
        finally:
            AS_TUNED.reset(token)

    def ruled(self, row: Row) -> Row:
        """With its errors, and without its times unless the timed case was right."""
        name, failure = row.name, self._stage.failures.get(row.name)
        if name not in self._setups:
            errors = self._errors.get(name, {})
            return Row(name, status="error", note=failure) if failure else replace(row, errors=errors)
        result = self.results[name]
        if failure and result.status == "passed":
            details = [("case", self._stage.case), ("error", failure)]
            result = self.results[name] = errored(name, result.dtype, "it could not be timed", details)
        errors = {tensor.name: tensor.norm_rel for tensor in result.tensors}
        if result.status == "xfailed":
            return Row(name, status=result.status, note="a known fault shows in this case", errors=errors)
        return replace(row, errors=errors)

    def _panel(self, pair: Pair, inputs: Inputs) -> Panel:
        if not any(panel.suits(pair, inputs) for panel in self._panels):
            self._panels.append(Panel(pair, inputs))
        return next(panel for panel in self._panels if panel.suits(pair, inputs))

    def _hear(self, panel: Panel) -> None:
        self._is_crowded = False
        with self.excusing(panel.kernels):
            hearing = Hearing(panel, self._device, self._stage.turn_of)
            hearing.hold()
            self._errors |= hearing.errors
            for name, verdict in hearing.verdicts.items():
                self.results[name] = self._result(name, panel.inputs, verdict)
                self._is_crowded |= bool(NO_MEMORY.search(self.results[name].message))
        self._stage.tidy()

    def _ledger(self, name: str) -> Ledger:
        setup = self._setups[name]
        return Ledger(name, setup.case.dtype, setup.description.pair, self._device)

    def _result(self, name: str, inputs: Inputs, verdict: Verdict) -> CheckResult:
        """A failure is not narrowed down, since each try would cost as much as the case."""
        ledger, case = self._ledger(name), self._setups[name].replay
        replay = (encode(case), f"kverify replay {shlex.quote(name)} {encode(case)}") if case else None

        def describe(sighting: Sighting) -> Problem:
            return explain.problem(
                ledger.title, sighting.finding, inputs, verdict, label="timed case", replay=replay
            )

        ledger.enter(inputs, verdict)
        return ledger.result(describe, error=ledger.nothing_compared())
