"""The tensors of a checkpoint, checked as they are taken."""

import numpy as np

from zoo.errors import CheckpointError


class Weights:
    def __init__(self, tensors):
        self._left = dict(tensors)

    def take(self, name, *shape, sized_by="the config"):
        if name not in self._left:
            raise CheckpointError(f"{name} is missing")
        array = self._left.pop(name)
        if array.shape != shape:
            raise CheckpointError(f"{name} has the shape {array.shape}, but {shape} follows from {sized_by}")
        if not np.isfinite(array).all():
            raise CheckpointError(f"{name} holds NaN or infinity")
        return array.astype(np.float32)

    def with_bias(self, prefix, *shape):
        """A linear layer or a norm."""
        return self.take(f"{prefix}.weight", *shape), self.take(f"{prefix}.bias", shape[0])

    def refuse_leftovers(self):
        """Without this, a config with too few layers would load as a smaller model."""
        if self._left:
            raise CheckpointError(f"the config has no place for {', '.join(sorted(self._left))}")
