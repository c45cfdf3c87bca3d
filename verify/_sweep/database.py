"""Failing cases, remembered between runs in a Hypothesis example database."""

from collections.abc import Collection
from pathlib import Path

from hypothesis.database import DirectoryBasedExampleDatabase

from kverify._core.names import UPSTREAM
from kverify._describe.description import Description
from kverify._inputs.build import meets_condition
from kverify._inputs.case import Case, decode, encode
from kverify._inputs.layouts import FAMILIES
from kverify._inputs.values import INTEGER_PATTERNS, PATTERNS
from kverify._sweep.space import Space
from kverify.errors import UsageError


class FailureDatabase:
    """The failing cases of one check in one dtype, stored as replay strings under .hypothesis/kverify."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()
        self._database = DirectoryBasedExampleDatabase(Path(".hypothesis", "kverify").absolute())

    def recall(self, space: Space) -> list[Case]:
        """The remembered cases that the sweep could still reach. Others are dropped."""
        cases = []
        for stored in sorted(self._database.fetch(self._key)):
            try:
                case = decode(stored.decode(errors="replace"))
                for each in filter(None, (case, case.after)):
                    validate_case(space.description, each)
            except UsageError:
                case = None
            if case is not None and _is_within(space, case):
                cases.append(case)
            else:
                self._database.delete(self._key, stored)
        return cases

    def remember(self, case: Case) -> None:
        self._database.save(self._key, encode(case).encode())

    def forget(self, case: Case) -> None:
        self._database.delete(self._key, encode(case).encode())


def validate_case(description: Description, case: Case) -> None:
    """Raise unless the description can build this case."""
    arguments, examples = description.arguments, description.settings.examples
    problems = {
        f"the check's dims are {', '.join(description.domains) or 'none'}, and its own are not": (
            case.sizes.keys() != description.domains.keys()
        ),
        "it names an argument that the check does not have": not (
            {*case.layouts, *case.values, *case.options, *case.frozen} <= {*arguments, UPSTREAM}
        ),
        "it names an unknown layout or value pattern": not (
            set(case.layouts.values()) <= FAMILIES.keys()
            and all(pattern in _patterns_of(description, name) for name, pattern in case.values.items())
        ),
        "it picks an option past the end of its list": any(
            name not in arguments or number >= arguments[name].options
            for name, number in case.options.items()
        ),
        "it has more steps than the check": case.steps > description.settings.steps,
        f"the check has no example {case.example!r}": case.example not in ("", *examples),
    }
    for problem, found in problems.items():
        if found:
            raise UsageError(f"this case does not fit the check: {problem}.")


def _is_within(space: Space, case: Case) -> bool:
    listed = space.description.leading
    return (
        all(size in space.domains[name] for name, size in case.sizes.items())
        and meets_condition(space.description, case)
        and (not listed or case.leading in listed)
        and all(FAMILIES[layout] in space.layouts.get(name, ()) for name, layout in case.layouts.items())
        and all(pattern in space.allowed_values.get(name, ()) for name, pattern in case.values.items())
    )


def _patterns_of(description: Description, name: str) -> Collection[str]:
    argument = description.arguments.get(name)
    return PATTERNS if argument is None or argument.is_float else INTEGER_PATTERNS
