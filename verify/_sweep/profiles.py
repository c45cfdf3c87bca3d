"""How hard a sweep tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    pairs: bool  # cover every pair of levels, and not only every level
    drawn: int  # cases that Hypothesis draws
    variants: int  # passing cases that are run again in each other gradient mode
    minimum: int  # a check that compared fewer cases is too weak
    elements: int  # the sweep keeps each argument within this many, where the dims allow
    work: int  # and the reference within this many elements computed
    extremes: bool = False  # lengths past 2^15, NaN, empty tensors, offsets past 2^31 and named examples


PROFILES = {
    "quick": Profile(pairs=False, drawn=4, variants=1, minimum=5, elements=2**14, work=2**20),
    "default": Profile(pairs=True, drawn=24, variants=3, minimum=15, elements=2**16, work=2**22),
    "full": Profile(
        pairs=True, drawn=300, variants=10, minimum=50, elements=2**19, work=2**24, extremes=True
    ),
}
