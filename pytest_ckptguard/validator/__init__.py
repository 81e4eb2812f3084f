"""Check a checkpoint before any weight is read. This package needs only the standard library."""

from .errors import MalformedCheckpoint
from .info import CheckpointInfo, TensorInfo, Unchecked, Weights

__all__ = ["CheckpointInfo", "MalformedCheckpoint", "TensorInfo", "Unchecked", "Weights"]
