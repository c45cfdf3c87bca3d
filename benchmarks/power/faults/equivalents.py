"""Mutants that change some bits and are still right. These labels are model-labelled."""

# By the fault's name, the reason.
EQUIVALENTS: dict[str, str] = {}
