"""The bytes of a safetensors header, shared by the writer and the rules."""

import json
from typing import Any

METADATA = "__metadata__"
HEADER_LIMIT = 100_000_000


def header_text(header: Any) -> bytes:
    return json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()


def framed(text: bytes, padding: bytes | None = None) -> bytes:
    """All that comes before the data. The usual padding is spaces up to a multiple of 8."""
    text += b" " * (-len(text) % 8) if padding is None else padding
    return length_field(len(text)) + text


def length_field(length: int) -> bytes:
    return length.to_bytes(8, "little")
