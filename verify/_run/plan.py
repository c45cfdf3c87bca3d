"""What a run was asked for: the command line, else `[tool.kverify]`, else the defaults. Imports no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pytest

from kverify._run.flags import DEFAULT_TIMEOUT
from kverify._run.options import Options, make_options, validate_report_folder


@dataclass(frozen=True)
class Plan:
    options: Options
    timeout: float
    shard: tuple[int, int] | None
    report: str | None
    baseline: str | None
    expects_all: bool  # whether a check of the baseline that was not collected is gone
    targets: tuple[str, ...]
    names_targets: bool  # whether they come from the command line, and so may be a part of the project's
    workers: str | None
    under_pytest: bool  # whether the user started pytest, and not a command of kverify's

    def to_worker(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_controller(cls, fields: Mapping[str, Any]) -> "Plan":
        return cls(**{**fields, "options": Options(**fields["options"])})


PLAN = pytest.StashKey[Plan]()


def make_plan(settings: Mapping[str, Any], given: Mapping[str, Any], *, under_pytest: bool = False) -> Plan:
    chosen = {**settings, **given}
    seed = chosen.get("seed", 0 if "shard" in chosen else None)  # shards must agree on it
    options = make_options(
        chosen.get("profile", "default"), tuple(chosen.get("dtypes", ())), chosen.get("device"), seed
    )
    validate_report_folder(chosen.get("report"))
    return Plan(
        options,
        timeout=chosen.get("timeout", DEFAULT_TIMEOUT),
        shard=chosen.get("shard"),
        report=chosen.get("report"),
        baseline=chosen.get("baseline"),
        expects_all="baseline" in given or "targets" not in given,
        targets=tuple(chosen.get("targets", ())),
        names_targets="targets" in given,
        workers=chosen.get("workers"),
        under_pytest=under_pytest,
    )
