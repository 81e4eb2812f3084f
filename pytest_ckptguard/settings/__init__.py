"""The settings file: finding it, checking it, and its values."""
