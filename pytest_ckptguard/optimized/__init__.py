"""Reruns tests under ``python -O``."""
