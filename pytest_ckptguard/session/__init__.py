"""What runs in pytest's own process: scheduling, the baseline, and the end of a run."""
