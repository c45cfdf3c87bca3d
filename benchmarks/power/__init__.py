"""How many faults kverify and other pass rules catch, and how many correct kernels they reject."""
