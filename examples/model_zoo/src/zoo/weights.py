"""The tensors of a checkpoint, with this project's own rules: those that the headers cannot show, or only it has."""

import numpy as np


class Weights:
    def __init__(self, tensors):
        for name in tensors:
            if "lora_" in name:
                raise ValueError(f"{name} belongs to an adapter, which must be merged first")
        self._tensors = tensors

    def __contains__(self, name):
        return name in self._tensors

    def without_prefix(self, prefix):
        """A model that is saved with a task head has a prefix to the names of its body."""
        return Weights({name.removeprefix(prefix): array for name, array in self._tensors.items()})

    def take(self, name):
        array = self._tensors[name]
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite floats")
        return array.astype(np.float32)

    def with_bias(self, prefix):
        """A linear layer or a norm."""
        return self.take(f"{prefix}.weight"), self.take(f"{prefix}.bias")
