"""How hard a sweep tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    """How large a case may be, where its dims leave a choice."""

    elements: int  # of each argument

    @property
    def largest(self) -> int:
        """The elements of any one tensor that the reference computes."""
        return 4 * self.elements

    @property
    def work(self) -> int:
        """The elements of all of them."""
        return 64 * self.elements


@dataclass(frozen=True)
class Profile:
    pairs: bool  # cover every pair of levels, and not only every level
    drawn: int  # cases that Hypothesis draws
    variants: int  # passing cases that are run again in each other gradient mode
    minimum: int  # a check that compared fewer cases is too weak
    usual: Budget
    large: Budget  # for the cases whose point is a large dim
    extremes: bool = False  # lengths past 2^15, NaN, empty tensors, offsets past 2^31 and named examples


PROFILES = {
    "quick": Profile(False, drawn=4, variants=1, minimum=5, usual=Budget(2**14), large=Budget(2**14)),
    "default": Profile(True, drawn=24, variants=3, minimum=15, usual=Budget(2**14), large=Budget(2**16)),
    "full": Profile(
        True, drawn=300, variants=10, minimum=50, usual=Budget(2**16), large=Budget(2**18), extremes=True
    ),
}
