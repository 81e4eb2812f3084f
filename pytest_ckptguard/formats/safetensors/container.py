"""Reads and writes safetensors: a 64-bit header length, a JSON header, then the data."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import HEADER_ROOM, LARGE_FILE, Config, Extent, Format, cannot_hold
from pytest_ckptguard.formats.content import Changes, Piece, Span, pieces, read_all
from pytest_ckptguard.formats.json_text import is_count, parse_object, without
from pytest_ckptguard.formats.tensor import Packing, Tensor, aligned, dtype_named

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
CODES = {name: code for code, name in DTYPES.items()}
PACKINGS = {kind.name: kind for kind in (Packing("F4", 2, 1), Packing("F6_E2M3", 4, 3), Packing("F6_E3M2", 4, 3))}
METADATA = "__metadata__"
HEADER_LIMIT = 100_000_000


class SafetensorsContainer(Format):
    """One safetensors file: its parsed ``header``, and the span of its ``data``."""

    name = "safetensors"
    suffixes = (".safetensors",)
    shardable = True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        size = file.stat().st_size
        start = 8 + int.from_bytes(read_all(Span(file, 0, 8)), "little")
        if start > size:
            raise CheckpointError(f"{file.name} is cut: its header ends at byte {start}, and it has {size}")
        self.header = parse_object(read_all(Span.of(file, 8, start)), f"the header of {file.name}")
        self.data: Span = Span.of(file, start)
        self.files = {file.name: Extent(start, size)}
        self._header_size = 0  # to which the header of every case is padded
        self.metadata = self.header.get(METADATA)
        if self.metadata is not None and not (
            isinstance(self.metadata, dict) and all(isinstance(value, str) for value in self.metadata.values())
        ):
            raise CheckpointError(f"{file.name}: {METADATA} must map strings to strings")
        tensors = {name: self._tensor(name, entry) for name, entry in without(self.header, METADATA).items()}
        position = 0
        for name in sorted(tensors, key=lambda name: self.header[name]["data_offsets"]):
            begin, end = self.header[name]["data_offsets"]
            if begin != position:
                raise CheckpointError(f"{file.name}: the data of {name} begins at {begin}, not at {position}")
            position = end
            self.tensors[name] = tensors[name]
        if position != self.data.length:
            raise CheckpointError(f"{file.name} has {self.data.length} bytes of data, and its header lists {position}")

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return 2 <= int.from_bytes(head[:8], "little") <= HEADER_LIMIT and head[8:].lstrip().startswith(b"{")

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        ordered = self.reshaped_last(tensors) if self._header_size else tensors
        return {self.file.name: encode_safetensors(ordered, self.metadata, self._header_size)}

    def keep_offsets(self) -> None:
        if self.data.length >= LARGE_FILE:
            self._header_size = min(aligned(self.data.start + HEADER_ROOM, 8), HEADER_LIMIT)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return not tensor.size % tensor.packing.elements if tensor.packing else tensor.type_name in CODES

    def framed(self, text: bytes) -> bytes:
        """All that comes before the data, for another header."""
        return framed(text.ljust(self._header_size))

    def _tensor(self, name: str, entry: Any) -> Tensor:
        try:
            code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
            packing = PACKINGS.get(code)
            dtype = np.dtype(np.uint8) if packing else dtype_named(DTYPES[code])
            is_sound = isinstance(shape, list) and all(map(is_count, (*shape, begin, end)))
        except (KeyError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise CheckpointError(
                f"{self.file.name}: {name} lacks a known dtype, a shape or offsets: {json.dumps(entry)}"
            )
        span = Span(self.file, self.data.start + begin, end - begin)
        tensor = Tensor(dtype, tuple(shape), lambda: span, packing)
        if packing and tensor.size % packing.elements:
            raise CheckpointError(f"{self.file.name}: the {tensor.size} {code} values of {name} are not whole bytes")
        if tensor.nbytes != span.length:
            raise CheckpointError(f"{self.file.name}: {name} needs {tensor.nbytes} bytes, and has {span.length}")
        return tensor


def encode_safetensors(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, header_size: int = 0
) -> Iterator[Piece]:
    """A whole file, with the data in the order of ``tensors``. Its header is padded to ``header_size`` at least."""
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    position = 0
    for name, tensor in tensors.items():
        code = tensor.packing.name if tensor.packing else CODES.get(tensor.type_name)
        if code is None or name == METADATA:
            raise cannot_hold(SafetensorsContainer.name, name, tensor)
        end = position + tensor.nbytes
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (position, end)}
        position = end
    data = chain.from_iterable(pieces(tensor.content()) for tensor in tensors.values())
    return chain([framed(header_text(header).ljust(header_size))], data)


def header_text(header: Any) -> bytes:
    return json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()


def framed(text: bytes, padding: bytes | None = None) -> bytes:
    """All that comes before the data. The usual padding is spaces up to a multiple of 8."""
    text += b" " * (-len(text) % 8) if padding is None else padding
    return length_field(len(text)) + text


def length_field(length: int) -> bytes:
    return length.to_bytes(8, "little")
