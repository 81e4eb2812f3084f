"""Finds the parts of a checkpoint, such as its weights files and configs, and which of them a loader uses."""
