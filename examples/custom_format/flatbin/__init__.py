"""A toy format: the line ``FLATBIN 1``, then for each tensor a line such as ``embed 37 16`` and its floats."""
