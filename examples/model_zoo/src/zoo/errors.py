class CheckpointError(ValueError):
    """The checkpoint is malformed. The message names the file, field or tensor."""
