"""Takes one mutant through the cases that could show it, up to the first that fails."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from kverify._describe.description import Description
from kverify._mutate.mutants import planted
from kverify._mutate.results import Fate, Mutant, Tried
from kverify._mutate.retrial import Retrials
from kverify._mutate.survey import Code, Survey, Visit
from kverify._run.known import KnownFaults, excuse
from kverify.errors import DescriptionError, OracleError


class Hunt:
    """`announce` is called before each case, with the name of its check."""

    def __init__(
        self, surveys: Sequence[Survey], descriptions: Mapping[str, Description], device: str
    ) -> None:
        self._surveys, self._descriptions, self._retrials = surveys, descriptions, Retrials(device)
        self._last: tuple[str, Visit] | None = None  # the latest case that ran changed code

    def run(self, mutant: Mutant, announce: Callable[[str, Visit], None]) -> Tried:
        place = mutant.place
        fates: set[Fate] = set()
        unchanged: set[Code] = set()
        used = 0.0
        with planted(mutant):
            for name, visit, codes in self._cases(place):
                if codes <= unchanged:
                    continue
                announce(name, visit)
                fate, share = self._try(self._descriptions[name], visit, mutant)
                if fate is not Fate.SAME:
                    self._last = name, visit
                if fate in (Fate.CAUGHT, Fate.REJECTED, Fate.UNSUPPORTED):
                    return Tried(mutant, fate)
                unchanged |= codes if fate is Fate.SAME else set()
                fates.add(fate)
                used = max(used, share)
        for fate in (Fate.EXCUSED, Fate.TOLERATED):
            if fate in fates:
                return Tried(mutant, fate, used)
        if fates == {Fate.SAME}:
            return Tried(mutant, Fate.SAME)
        is_reached = any(place in survey.reached for survey in self._surveys)
        return Tried(mutant, Fate.UNSEEN if is_reached else Fate.UNREACHED)

    def is_spoilt(self, announce: Callable[[str, Visit], None]) -> bool:
        """Whether the last mutant has left something behind that fails the kernel as it is.

        A lock or a counter that lives from call to call would get every later mutant caught.
        """
        if self._last is None:
            return False
        (name, visit), self._last = self._last, None
        announce(name, visit)
        fate, _ = self._try(self._descriptions[name], visit, None)
        return not fate.survives

    def _cases(self, place: tuple[str, int]) -> Iterator[tuple[str, Visit, set[Code]]]:
        """Those that compile the line. The checks and dtypes take turns, by the launches that they spend."""
        turns = []
        for survey in self._surveys:
            found = [(each, {code for code in each.codes if place in code.lines}) for each in survey.visits]
            found = [(visit, codes) for visit, codes in found if codes]
            spent = itertools.accumulate(visit.launches for visit, _ in found)
            turns += [(cost, (survey.name, *case)) for cost, case in zip(spent, found, strict=True)]
        return (turn for _, turn in sorted(turns, key=lambda turn: turn[0]))

    def _try(self, description: Description, visit: Visit, mutant: Mutant | None) -> tuple[Fate, float]:
        try:
            inputs, verdict = self._retrials.run(description, visit)
        except (DescriptionError, OracleError):  # over what the kernel chose, and that is no pass either
            return Fate.CAUGHT, 0
        except Exception:  # a failure of kverify's own must not raise the score
            return Fate.UNSUPPORTED, 0
        if any(finding.kind == "compile" for finding in verdict.findings):
            return Fate.REJECTED, 0
        lowered = verdict.launches.lowered if verdict.launches else set()
        if mutant and {each.digest for each in lowered} == {code.digest for code in visit.codes}:
            is_planted = any(source.text == mutant.text for each in lowered for source in each.sources)
            return Fate.SAME if is_planted else Fate.UNSUPPORTED, 0
        if verdict.findings:
            applicable = KnownFaults(description.pair, self._retrials.device).applicable(inputs)
            if any(excuse(finding, applicable) is None for finding in verdict.findings):
                return Fate.CAUGHT, 0
            if any(finding.ends_sweep for finding in verdict.findings):
                return Fate.EXCUSED, 0
        if not verdict.tensors:
            return Fate.UNSEEN, 0
        return Fate.TOLERATED, max(judged.figures.tolerance_used for judged in verdict.tensors.values())
