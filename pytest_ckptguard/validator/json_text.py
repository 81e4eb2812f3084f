"""Parsing the JSON of configs, indexes and headers."""

import codecs
import json
from pathlib import Path
from typing import Any

from .errors import MalformedCheckpoint, shown
from .files import CUT_SHORT, HEADER_LIMIT, opened, refuse_zeros

Json = dict[str, Any]


def read_json_bytes(root: Path, name: str, strict: bool = False) -> bytes:
    """The bytes of a JSON file. One that is past the limit is refused unread."""
    with opened(root, name) as (stream, size):
        if size > HEADER_LIMIT:
            raise MalformedCheckpoint(f"{name} has {size:,} bytes, and the limit for JSON is {HEADER_LIMIT:,}")
        data = stream.read(size)
    refuse_zeros(name, data)
    if strict and data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise MalformedCheckpoint(f"{name} begins with a byte order mark; save it as UTF-8 without one")
    return data


def parse_json(text: bytes | str, place: str, *, unique_keys: bool = True, **hooks: Any) -> Any:
    """The value in ``text``. ``place`` begins each message; ``hooks`` go to ``json.loads`` and may raise ValueError."""
    try:
        return json.loads(text, **{"object_pairs_hook": refuse_repeats if unique_keys else None, **hooks})
    except UnicodeDecodeError as error:
        raise MalformedCheckpoint(f"{place} is not JSON in UTF-8: {error.reason} at byte {error.start}") from None
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = f"; {CUT_SHORT}" if is_cut and isinstance(text, bytes) else ""
        raise MalformedCheckpoint(f"{place} is not valid JSON: {error}{cause}") from None
    except ValueError as error:
        raise MalformedCheckpoint(f"{place}: {error}") from None
    except RecursionError:
        raise MalformedCheckpoint(f"{place} is JSON that is nested too deeply to be read") from None


def parse_object(text: bytes | str, place: str, *, unique_keys: bool = True, **hooks: Any) -> Json:
    """As ``parse_json``, for a text that must hold an object."""
    document = parse_json(text, place, unique_keys=unique_keys, **hooks)
    if not isinstance(document, dict):
        raise MalformedCheckpoint(f"{place} must hold a JSON object, not {shown(document)}")
    return document


def may_repeat_keys(text: bytes, strings: int) -> bool:
    """Whether a text must be parsed again with ``unique_keys``, which takes much longer than without.

    ``strings`` counts keys and strings that the parsed value is known to have. If they account for every quote of
    the text, then no key was dropped for a later one.
    """
    return text.count(b'"') != 2 * strings


def refuse_repeats(pairs: list[tuple[str, Any]]) -> Json:
    """The members of an object. Raises ValueError if a key is there twice."""
    members = dict(pairs)
    if len(members) < len(pairs):
        seen: Json = {}
        for key, value in pairs:
            if key in seen:
                raise ValueError(f"the key {shown(key)} is there twice, as {shown(seen[key])} and as {shown(value)}")
            seen[key] = value
    return members
