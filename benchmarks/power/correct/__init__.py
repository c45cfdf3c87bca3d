"""Correct kernels of other projects, as ordinary checks: `kverify run benchmarks/power/correct`."""
