"""The names of the groups. Collection needs them, so this module imports nothing."""

DEFAULT_GROUPS = ("tensor-shape", "tensor-missing", "config", "file", "header", "index")
OPT_IN_GROUPS = ("tensor-dtype", "tensor-values", "config-absent")
VALID_GROUP = "valid"
