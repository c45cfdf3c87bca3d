"""Chooses the cases of a check, and builds the tensors of each."""
