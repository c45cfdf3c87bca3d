"""Joins the stages: finds checks, runs their sweeps and sums up the results."""
