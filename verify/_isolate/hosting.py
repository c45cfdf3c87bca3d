"""Runs checks in pytest's own process, as other tests run, for as long as that is sound."""

import os
import sys
from contextlib import nullcontext

import pytest

from kverify._findings import raised_at
from kverify._isolate.accidents import Step, hung
from kverify._isolate.alarm import Alarm, Overdue
from kverify._isolate.environment import hiding_pytest
from kverify._isolate.messages import Job
from kverify._isolate.relay import listener_of
from kverify._isolate.steps import context_error, run_in_steps
from kverify._isolate.supervisor import Supervisor
from kverify._report.results import CheckResult
from kverify._report.words import printable
from kverify._run.entries import Entry
from kverify._run.plan import PLAN
from kverify._run.workers import settle_in
from kverify.errors import UsageError


class Host:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._plan, self._listener = config, config.stash[PLAN], listener_of(config)
        # CUDA_VISIBLE_DEVICES is set for a child alone: the user's other tests may need every GPU.
        self._gpu = settle_in(config)
        self._supervisor = Supervisor(self._plan.timeout, self._gpu)
        self._is_spoilt = False
        config.add_cleanup(self._supervisor.close)

    def run(self, entry: Entry, dtype: str) -> CheckResult:
        self._is_spoilt = self._is_spoilt or context_error() is not None
        if not entry.is_check or entry.is_broken:
            return entry.run(dtype, self._plan.options)
        if self._is_spoilt or self._gpu:
            try:
                return self._apart(entry, dtype)
            except UsageError as error:
                if self._is_spoilt:
                    raise UsageError(
                        f"this process has lost its CUDA context, and a new one cannot run the check: {error}"
                    ) from None
        return self._here(entry, dtype)

    def _apart(self, entry: Entry, dtype: str) -> CheckResult:
        files = (
            str(getattr(plugin, "__file__", ""))
            for _, plugin in self._config.pluginmanager.list_name_plugin()
        )
        conftests = tuple(file for file in files if os.path.basename(file) == "conftest.py")
        job = Job(
            self._plan.options,
            name=entry.name,
            dtype=dtype,
            conftests=conftests,
            under_pytest=self._plan.under_pytest,
        )
        result = self._supervisor.run(job, self._listener)
        if result.name != entry.name:
            raise UsageError(result.message)
        return result

    def _here(self, entry: Entry, dtype: str) -> CheckResult:
        last, limit = Step(entry.name, dtype), self._plan.timeout

        def listen(step: Step) -> None:
            nonlocal last
            last = step
            alarm.reset()
            self._listener(step)

        try:
            with (
                nullcontext() if self._plan.under_pytest else hiding_pytest(),
                Alarm(limit, lambda: self._give_up(hung(last, limit))) as alarm,
            ):
                return run_in_steps(entry, dtype, self._plan.options, listen)
        except Overdue as overdue:
            self._is_spoilt = last.device == "cuda"  # the kernel may still be running there
            return hung(last, limit, raised_at(overdue))

    def _give_up(self, result: CheckResult) -> None:
        """Under xdist the controller reports the check, and replaces this worker."""
        try:
            if not hasattr(self._config, "workerinput"):
                if capture := self._config.pluginmanager.get_plugin("capturemanager"):
                    capture.suspend_global_capture()
                advice = "It cannot be interrupted, so pytest ends here. With -n 1 the other tests go on."
                print(f"\n{printable(result.message)}\n{advice}", file=sys.stderr, flush=True)
        finally:
            os._exit(pytest.ExitCode.TESTS_FAILED)
