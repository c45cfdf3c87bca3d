"""Runs the kernel, forward and backward, and watches what it does to memory."""
