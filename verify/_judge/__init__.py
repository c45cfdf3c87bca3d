"""Holds what the kernel gave against what the oracle expects."""
