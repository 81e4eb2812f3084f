"""JSON as checkpoints hold it: read with a clear error, and written with faults that a dict cannot express."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator import MalformedCheckpoint
from pytest_ckptguard.validator.json_text import parse_object

Json = dict[str, Any]
NOT_UTF8 = "ckptguard-not-utf8"
INDEX_SIZE_LIMIT = 256 << 20  # a larger file is not read to see whether it is an index


class _SecondKey(str):
    """A key that a dict keeps apart from its equal."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def parse_config(data: bytes, name: str) -> Json:
    """The JSON object in a config file. Of a repeated key the last value counts: published configs have such keys."""
    try:
        return parse_object(data, name, unique_keys=False)
    except MalformedCheckpoint as error:
        raise CheckpointError(str(error)) from None


def is_index_with(file: Path, head: bytes, marker: str, confirm: Callable[[Json], bool]) -> bool:
    """Whether the file is a JSON object that has the string ``marker``, and that ``confirm`` takes."""
    encoding = json.detect_encoding(head)
    if not head.decode(encoding, "ignore").lstrip().startswith("{") or file.stat().st_size > INDEX_SIZE_LIMIT:
        return False
    data = file.read_bytes()
    if f'"{marker}"' not in data.decode(encoding, "ignore"):
        return False
    try:
        return confirm(parse_object(data, file.name))
    except MalformedCheckpoint:
        return True  # a damaged index, which its format will describe


def text_length(data: bytes) -> int:
    """The length of JSON text without the white space at its end, whose loss would leave valid JSON."""
    return len(data.rstrip(b"\0 \t\r\n"))


def not_utf8(document: Any) -> bytes:
    """The text of a document that holds the string NOT_UTF8, with a byte in its place that UTF-8 never has."""
    return dump(document).replace(NOT_UTF8.encode(), b"\xff")


def dump(document: Any) -> bytes:
    """JSON text on one line: only then does json use its fast encoder."""
    return json.dumps(document).encode() + b"\n"


def with_duplicate(mapping: Mapping[str, Any], key: str, first_value: Any) -> Json:
    """``mapping`` with ``key`` twice. The right value is last, so only a check for duplicates can object."""
    return {_SecondKey(key): first_value, **mapping}


def without(mapping: Mapping[str, Any], *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}


def reversed_keys(document: Any) -> Any:
    if isinstance(document, dict):
        return {key: reversed_keys(value) for key, value in reversed(document.items())}
    return document


def respaced(document: Any) -> bytes:
    """JSON text with tabs, CRLF and spaces wherever JSON allows them."""
    return json.dumps(document, indent="\t", separators=(" ,", " : ")).replace("\n", "\r\n").encode() + b"\r\n\r\n"


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
