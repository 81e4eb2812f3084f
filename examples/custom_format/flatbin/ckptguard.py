"""What pytest-ckptguard needs to know of the format. The entry point in pyproject.toml names the class."""

from typing import ClassVar

import numpy as np
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Edit, Extent, Format, Rule, cannot_hold
from pytest_ckptguard.formats.content import Span, patched, pieces
from pytest_ckptguard.formats.tensor import Tensor

FIRST_LINE = b"FLATBIN 1\n"
FLOAT = np.dtype("<f4")


def records(named_tensors):
    yield FIRST_LINE
    for name, tensor in named_tensors:
        yield " ".join([name, *map(str, tensor.shape)]).encode() + b"\n"
        yield from pieces(tensor.content())


def newer_version(stored):
    file = stored.file
    yield Edit(lambda _: {file.name: patched(file, 0, b"FLATBIN 2")}, file.name, names=("version",))


def name_twice(stored):
    named = list(stored.tensors.items())
    if named:
        name = named[0][0]
        yield Edit(lambda _: {stored.file.name: records([*named, named[0]])}, name, names=(name,))


def reverse_order(stored):
    if len(stored.tensors) > 1:
        yield Edit(lambda _: {stored.file.name: records(reversed(stored.tensors.items()))}, stored.file.name)


class FlatBin(Format):
    name = "FLATBIN"
    rules: ClassVar = {
        "header": [
            Rule("version", "the version is 2", newer_version),
            Rule("name-twice", "a tensor is there twice", name_twice),
        ],
        "valid": [Rule("tensor-order", "the tensors are in reverse order", reverse_order)],
    }

    def __init__(self, file):
        super().__init__(file)
        size = file.stat().st_size
        with open(file, "rb") as stream:
            stream.readline()
            while line := stream.readline():
                name, *sizes = line.decode().split()
                shape = tuple(map(int, sizes))
                span = Span(file, stream.tell(), FLOAT.itemsize * int(np.prod(shape)))
                if stream.seek(span.length, 1) > size:
                    raise CheckpointError(f"{file.name} is cut inside {name}")
                self.tensors[name] = Tensor(FLOAT, shape, lambda span=span: span)
        self.files = {file.name: Extent(header_end=len(FIRST_LINE), data_end=size)}

    @classmethod
    def recognises(cls, file, head):
        return head.startswith(FIRST_LINE)

    def can_store(self, name, tensor):
        return tensor.dtype == FLOAT

    def encode(self, tensors, config):
        for name, tensor in tensors.items():
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
        return {self.file.name: records(tensors.items())}
