"""Turns a config into a model, to see which tensors it has and what it computes."""
