"""Reads and writes safetensors: a 64-bit header length, a JSON header, then the data."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from pytest_ckptguard.formats.base import HEADER_ROOM, LARGE_FILE, Config, Extent, Format, cannot_hold
from pytest_ckptguard.formats.content import Changes, Piece, Span, pieces
from pytest_ckptguard.formats.tensor import Packing, Tensor, aligned
from pytest_ckptguard.validator.files import HEADER_LIMIT
from pytest_ckptguard.validator.safetensors import DTYPES, METADATA, read_safetensors

CODES = {name: code for code, (name, _) in DTYPES.items()}
PACKINGS = {kind.name: kind for kind in (Packing("F4", 2, 1), Packing("F6_E2M3", 4, 3), Packing("F6_E3M2", 4, 3))}


class SafetensorsContainer(Format):
    """One safetensors file: its parsed ``header``, and the span of its ``data``."""

    name = "safetensors"
    suffixes = (".safetensors",)
    shardable = True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        parsed = read_safetensors(file.parent, file.name)
        self.header, self.metadata, tensors, start = parsed.document, parsed.metadata, parsed.tensors, parsed.data_start
        self.tensors = {name: Tensor.stored(file, info, PACKINGS.get(info.dtype)) for name, info in tensors.items()}
        self.data = Span.of(file, start)
        self.files = {file.name: Extent(start, start + self.data.length)}
        self._header_size = 0  # to which the header of every case is padded

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return 2 <= int.from_bytes(head[:8], "little") <= HEADER_LIMIT and head[8:].lstrip().startswith(b"{")

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        ordered = self.stable_order(tensors) if self._header_size else tensors
        return {self.file.name: encode_safetensors(ordered, self.metadata, self._header_size)}

    def keep_offsets(self) -> None:
        if self.data.length >= LARGE_FILE:
            self._header_size = min(aligned(self.data.start + HEADER_ROOM, 8), HEADER_LIMIT)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return not tensor.size % tensor.packing.elements if tensor.packing else tensor.type_name in CODES

    def framed(self, text: bytes) -> bytes:
        """All that comes before the data, for another header."""
        return framed(text.ljust(self._header_size))


def encode_safetensors(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, header_size: int = 0
) -> Iterator[Piece]:
    """A whole file, with the data in the order of ``tensors``. Its header is padded to ``header_size`` at least."""
    header: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    position = 0
    for name, tensor in tensors.items():
        code = CODES.get(tensor.type_name)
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
