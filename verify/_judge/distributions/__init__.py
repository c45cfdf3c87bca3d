"""Compares the results of a random kernel with those of its reference, as distributions."""
