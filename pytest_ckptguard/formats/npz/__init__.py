"""NumPy's .npz: a zip archive with one .npy member for each array."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.archive import Archive, Member, member_names, zipped
from pytest_ckptguard.formats.base import Config, cannot_hold
from pytest_ckptguard.formats.content import Changes, read_all
from pytest_ckptguard.formats.npz.npy import SUFFIX, npy_member, read_npy
from pytest_ckptguard.formats.npz.rules import RULES
from pytest_ckptguard.formats.tensor import Tensor


class Npz(Archive):
    name = "NumPy .npz"
    suffixes = (".npz",)
    has_checksums = True
    rules = RULES

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.is_deflated = any(member.is_deflated for member in self.members.values())
        self._others: list[Member] = []  # strings, records and pickles are carried along as bytes
        for name, member in self.members.items():
            try:
                if tensor := name.endswith(SUFFIX) and read_npy(member):
                    self.tensors[name.removesuffix(SUFFIX)] = tensor
                else:
                    self._others.append(member.holding(read_all(member.content())))
            except ValueError as error:
                raise CheckpointError(f"{file.name}: {name} is malformed: {error}") from None

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return any(name.endswith(SUFFIX) for name in member_names(file, head))

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        members = []
        for name, tensor in tensors.items():
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
            is_unchanged = tensor is self.tensors.get(name)
            members.append(self.members[name + SUFFIX] if is_unchanged else npy_member(name, tensor, self.is_deflated))
        return {self.file.name: zipped([*members, *self._others])}

    def can_store(self, name: str, tensor: Tensor) -> bool:
        # A type that is not numpy's own, such as bfloat16, would come back as bare bytes.
        is_numpys_own = tensor.dtype.type.__module__ == np.__name__
        return is_numpys_own and not (tensor.packing or tensor.dtype.names or tensor.dtype.hasobject)
