"""Keep a person's edits when a contract is learned again.

The key ``learned`` holds a short digest of each entry as ``learn`` last wrote it. That tells an entry that was edited
from one that is only out of date, with no second copy of the contract.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.builders.configs import Json

Place = tuple[str, ...]
_DIGEST = 5  # characters for an entry's place, and as many for its value
_GONE: Any = object()


class Merged(NamedTuple):
    """The contract to write, the edits that it keeps, and those of them that contradict what is learned now."""

    document: Json
    kept: list[str]
    conflicts: list[str]


def merge(learned: Json, existing: Json | None) -> Merged:
    """Take each entry from ``learned``, unless a person has changed, added or removed it in ``existing``."""
    new = dict(_entries(learned))
    old = dict(_entries(existing)) if existing else {}
    digests = {token[:_DIGEST]: token[_DIGEST:] for token in (existing or {}).get("learned", "").split()}
    entries: dict[Place, Any] = {}
    kept, conflicts = [], []
    for place in dict.fromkeys([*new, *old]):
        before = digests.get(_digest(place))
        theirs, ours = old.get(place, _GONE), new.get(place, _GONE)
        is_edited = _digest(theirs) != before and theirs != ours
        entries[place] = theirs if is_edited else ours
        name = " > ".join(place[1:] or place)
        if is_edited and _digest(ours) != before:
            conflicts.append(f"{name}\n  yours, which stays: {_shown(theirs)}\n  learned now: {_shown(ours)}")
        elif is_edited:
            kept.append(name)
    document: Json = {"format": learned["format"], "version": learned["version"]}
    for place, value in entries.items():
        if value is not _GONE:
            parent = document
            for key in place[:-1]:
                parent = parent.setdefault(key, {})
            parent[place[-1]] = value
    document["learned"] = " ".join(f"{_digest(place)}{_digest(value)}" for place, value in new.items())
    return Merged(document, kept, conflicts)


def _entries(document: Json) -> Iterator[tuple[Place, Any]]:
    """The smallest parts that are kept or replaced as a whole: a field, a tensor, a count, or a key of a model."""
    if "note" in document:
        yield ("note",), document["note"]
    for name, model in document["models"].items():
        for section, content in model.items():
            if isinstance(content, dict):
                yield from ((("models", name, section, key), entry) for key, entry in content.items())
            else:
                yield ("models", name, section), content


def _digest(value: Any) -> str | None:
    return None if value is _GONE else hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST]


def _shown(value: Any) -> str:
    return "no such entry" if value is _GONE else json.dumps(value)
