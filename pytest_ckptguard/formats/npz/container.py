"""Reads and writes NumPy's .npz: a zip archive with one .npy member for each array."""

import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.archive import Archive, Member, member_names, zipped
from pytest_ckptguard.formats.base import Config, cannot_hold
from pytest_ckptguard.formats.content import CHUNK, Changes, chunks, first_bytes, read_all
from pytest_ckptguard.formats.json_text import is_count
from pytest_ckptguard.formats.tensor import Shape, Tensor

SUFFIX = ".npy"
_EMPTY_ARCHIVE = b"PK\x05\x06"


class NpzContainer(Archive):
    """One .npz file. Its arrays of numbers are the tensors."""

    name = "NumPy .npz"
    suffixes = (".npz",)
    has_checksums = True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.is_deflated = any(member.is_deflated for member in self.members.values())
        self._others: list[Member] = []  # strings, records and pickles are carried along as bytes
        for name, member in self.members.items():
            try:
                tensor = read_npy(member) if name.endswith(SUFFIX) else None
                if tensor:
                    self.tensors[name.removesuffix(SUFFIX)] = tensor
                else:
                    self.unread.append(name)
                    self._others.append(member.holding(read_all(member.content())))
            except ValueError as error:
                raise CheckpointError(f"{file.name}: {name} is malformed: {error}") from None

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        has_no_arrays = file.suffix in cls.suffixes and head.startswith(_EMPTY_ARCHIVE)
        return has_no_arrays or any(name.endswith(SUFFIX) for name in member_names(file, head))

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


def header_of(tensor: Tensor) -> dict[str, Any]:
    """The fields of a .npy header for this tensor."""
    return {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}


def framed(header: object, version: int = 1, magic: bytes = np.lib.format.MAGIC_PREFIX) -> bytes:
    """All that comes before an array's data. numpy's own writer would refuse the wrong headers of the faults."""
    width = 2 if version == 1 else 4
    text = repr(header).encode()
    text += b" " * (-(len(magic) + 2 + width + len(text) + 1) % 64) + b"\n"
    return magic + bytes([version, 0]) + len(text).to_bytes(width, "little") + text


def npy_member(name: str, tensor: Tensor, is_deflated: bool, header: bytes | None = None) -> Member:
    """The member that holds an array, after its own header or the one given."""
    start = header or framed(header_of(tensor))

    def content() -> Iterator[bytes]:
        yield start
        yield from chunks(tensor.content())

    return Member(name + SUFFIX, len(start) + tensor.nbytes, content, is_deflated)


def read_npy(member: Member) -> Tensor | None:
    """The array in a member; None if it holds anything but numbers. Raises ValueError with the cause."""
    start, shape, order, dtype = _read_header(member)
    # numpy saves bfloat16 and most float8 kinds as void.
    if dtype.kind not in "biufcV" or dtype.names:
        return None

    def data() -> Iterator[bytes]:
        skip = start
        for chunk in chunks(member.content()):
            yield chunk[skip:]
            skip = max(skip - len(chunk), 0)

    def converted() -> bytes:
        array = np.frombuffer(read_all(data()), dtype).reshape(shape, order="F" if order else "C")
        return read_all(Tensor.of(array).content())

    is_swapped = dtype.byteorder == ">"
    tensor = Tensor(dtype.newbyteorder("=") if is_swapped else dtype, shape, converted if order or is_swapped else data)
    if tensor.nbytes != member.size - start:
        raise ValueError(f"its shape needs {tensor.nbytes} bytes, and it has {member.size - start}")
    return tensor


def is_big_endian(member: Member) -> bool:
    """Whether the stored array is big-endian. Its ``Tensor`` is little-endian all the same."""
    return _read_header(member)[3].byteorder == ">"


def _read_header(member: Member) -> tuple[int, Shape, bool, np.dtype[Any]]:
    """Where the data begins, its shape, whether it is stored by column, and its dtype."""
    head = io.BytesIO(read_all(first_bytes(member.content(), CHUNK)))
    version = np.lib.format.read_magic(head)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version {version} is unknown")
    # Version 3 differs from 2 only in how the names of a record's fields are encoded.
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # numpy warns of a header that Python 2 wrote
            shape, is_by_column, dtype = read(head, max_header_size=CHUNK)
    except (SyntaxError, TokenError, TypeError, RecursionError) as error:
        raise ValueError(f"its header cannot be parsed: {error}") from None
    if not all(map(is_count, shape)):
        raise ValueError(f"its shape must be a tuple of sizes, not {shape!r}")
    return head.tell(), shape, is_by_column, dtype
