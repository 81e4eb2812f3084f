"""The names of the plugin's markers."""

MALFORMED = "malformed_checkpoints"
VALID = "valid_variants"
OPTIMIZED_MODE = "optimized_mode"
SOURCE_GUARD = "source_guard"
CHECKPOINT_MARKERS = (MALFORMED, VALID)
