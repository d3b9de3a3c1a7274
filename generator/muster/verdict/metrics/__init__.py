"""Reads the numbers that `expect.metrics` names, and holds them to their bounds and baselines."""
