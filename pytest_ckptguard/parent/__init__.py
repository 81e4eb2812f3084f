"""Pytest's own process: it sends items to workers, compares with the baseline, and gathers the results."""
