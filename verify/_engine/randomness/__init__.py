"""Runs and judges a case whose reference draws random numbers."""
