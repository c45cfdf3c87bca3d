"""Keeps a check that crashes, hangs or ruins the CUDA context from harming the others."""
