"""The code under test. It knows nothing of pytest-ckptguard."""

import math

import numpy as np


def load(path, shapes):
    """The tensors of a model that needs these shapes."""
    tensors = {}
    with open(path, "rb") as file:
        if (first := file.readline()) != b"FLATBIN 1\n":
            raise ValueError(f"{path} is not FLATBIN version 1: it begins with {first[:20]!r}")
        while line := file.readline():
            name, *sizes = line.decode().split()
            shape = tuple(map(int, sizes))
            if name in tensors:
                raise ValueError(f"{path} holds {name} twice")
            if shape != shapes.get(name):
                raise ValueError(f"{path}: {name} has shape {shape}, not {shapes.get(name)}")
            data = file.read(4 * math.prod(shape))
            if len(data) != 4 * math.prod(shape):
                raise ValueError(f"{path} is cut inside {name}")
            tensors[name] = np.frombuffer(data, "<f4").reshape(shape)
    if absent := shapes.keys() - tensors.keys():
        raise ValueError(f"{path} lacks {', '.join(sorted(absent))}")
    return tensors
