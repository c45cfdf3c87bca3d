"""Matches findings with a check's `known_faults`. Like a strict xfail, one that never shows fails it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kverify._core.findings import Finding
from kverify._core.names import covers
from kverify._describe.calls import call_by_name
from kverify._describe.pair import Pair
from kverify._describe.specs import KnownFault
from kverify._engine.prepared_case import CaseVerdict
from kverify._execute.call import kernel_tensors
from kverify._execute.guards import GuardedTensor
from kverify._inputs.tensors import Inputs
from kverify._oracle.constants import CLEAR_FAILURE
from kverify._triton import watch
from kverify.errors import DescriptionError


@dataclass(frozen=True)
class Failure:
    """A finding, with the case that showed it and the known fault that it matches, if any."""

    finding: Finding
    inputs: Inputs
    verdict: CaseVerdict
    known: KnownFault | None

    @property
    def is_near_miss(self) -> bool:
        """Whether its rounding is so near the tolerance that other sizes may pass by chance."""
        if self.finding.cause != "rounding":
            return False
        tensor = self.verdict.tensors.get(str(self.finding.tensor))
        return tensor is not None and tensor.metrics.tolerance_used < CLEAR_FAILURE


class KnownFaults:
    """A check's known faults: how many cases met the condition of each, and which have shown."""

    def __init__(self, pair: Pair, device: str) -> None:
        self.pair, self.device = pair, device
        self.chances: Counter[KnownFault] = Counter()
        self.seen: set[KnownFault] = set()

    def applicable(self, inputs: Inputs) -> list[KnownFault]:
        """The faults whose `when` holds. It sees the tensors, and the gradient mode, as the kernel did."""
        faults = [x for x in self.pair.settings.known_faults if set(x.frozen) <= set(inputs.case.frozen)]
        if not any(fault.when for fault in faults):
            return faults
        guarded = {name: GuardedTensor(tensor, self.device) for name, tensor in inputs.given.items()}
        tensors, _ = kernel_tensors(self.pair, inputs, guarded)
        scope = inputs.scope(self.pair.defaults, tensors) | inputs.bind_buffers(tensors)
        try:
            with watch(self.device), torch.set_grad_enabled(not inputs.case.no_grad):
                return [fault for fault in faults if fault.when is None or call_by_name(fault.when, scope)]
        except Exception as error:
            raise DescriptionError(f"the `when` of a known fault raised {error!r}.") from error

    def absent(self, chances: int) -> Iterator[Finding]:
        """A finding for each fault that had at least this many chances, and never showed."""
        for fault, count in self.chances.items():
            can_show = self.device == "cpu" or fault.stray_read is None  # a GPU does not see a read
            if count >= chances and can_show and fault not in self.seen:
                advice = "if it is fixed, remove it from known_faults"
                details = ("cases", f"{count} met its condition"), ("what to do", advice)
                yield Finding("weak", fault.tensor, f"a known fault did not occur: {fault.reason}", details)


def match_known_fault(finding: Finding, applicable: list[KnownFault]) -> KnownFault | None:
    """The first fault that names the finding's tensor. A finding without one needs a fault without one."""
    for fault in applicable:
        if fault.stray_read is not None and finding.tensor is None:
            if fault.stray_read == finding.stray_read:
                return fault
        elif fault.tensor is None or finding.tensor is None:
            if fault.tensor is finding.tensor:
                return fault
        elif covers(fault.tensor, finding.tensor):
            return fault
    return None
