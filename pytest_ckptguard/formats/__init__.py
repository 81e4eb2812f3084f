"""Reads and writes checkpoints. Each built-in format is a package with a ``container`` module and its ``rules``."""
