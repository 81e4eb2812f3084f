"""Reading tensors from a checkpoint whose index has been checked."""

from pathlib import Path

import numpy as np

from ftw.fields import FormatError
from ftw.index import read_index


class Reader:
    """Raises FormatError at open if anything in the index, or the size of any shard, is wrong."""

    def __init__(self, folder):
        self._shards, tensors = read_index(Path(folder))
        self.tensors = {tensor.name: tensor for tensor in tensors}

    def read(self, name):
        tensor = self.tensors[name]
        data = bytearray()
        for shard in self._shards:
            start = max(tensor.start, shard.start)
            size = min(tensor.start + tensor.nbytes, shard.start + shard.nbytes) - start
            if size > 0:
                with open(shard.path, "rb") as file:
                    file.seek(start - shard.start)
                    piece = file.read(size)
                if len(piece) != size:
                    raise FormatError(shard.name, "has shrunk since the checkpoint was opened")
                data += piece
        return np.frombuffer(data, tensor.dtype).reshape(tensor.shape)


def load_weights(folder, shapes):
    """The tensors that a model needs. The format cannot know their shapes, so the model passes them."""
    reader = Reader(folder)
    for name, shape in shapes.items():
        if name not in reader.tensors:
            raise FormatError(f"tensor {name!r}", "is absent")
        if reader.tensors[name].shape != shape:
            raise FormatError(f"tensor {name!r}", f"expected shape {shape}, found {reader.tensors[name].shape}")
    return {name: reader.read(name) for name in shapes}
