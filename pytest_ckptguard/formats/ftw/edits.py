"""Turning a change to a draft into a rule."""

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.ftw.draft import Draft
from pytest_ckptguard.formats.json_text import Json

if TYPE_CHECKING:
    from pytest_ckptguard.formats.ftw import Ftw


class Done(NamedTuple):
    """What a change did, in the terms of ``Edit``."""

    target: str = ""
    detail: str = ""
    names: tuple[str, ...] = ()
    values: tuple[str, ...] = ()


Change = Callable[[Draft], Done | None]  # None: the rule does not apply to this checkpoint
Pick = Callable[[Draft], Json | None]


def rule(name: str, summary: str, change: Change) -> Rule:
    def edits(stored: "Ftw") -> Iterator[Edit]:
        draft = Draft(stored)
        # Each change works on data. Tensors that are all empty get the rules of the JSON text alone.
        if draft.total and (done := change(draft)) is not None:
            yield Edit(lambda _: draft.changes(), done.target or stored.file.name, *done[1:])

    return Rule(name, summary, edits)


def label(entry: Json) -> str:
    """The name of a tensor or a shard; empty for the index itself, whose metadata may have a name too."""
    return "" if "tensors" in entry else str(entry.get("name", entry.get("file")))


def set_field(entry: Json, key: str, value: Any) -> Done:
    name, old = label(entry), entry[key]
    entry[key] = value
    detail = f"{key} is {json.dumps(value):.80}, not {json.dumps(old):.80}"
    shown = () if isinstance(value, dict) or value == "" else tuple({repr(value), json.dumps(value)})
    return Done(name, detail, (key, name) if name else (key,), tuple(sorted(shown)))


def field_rule(name: str, summary: str, pick: Pick, key: str, value: Any) -> Rule:
    """``value`` is the wrong value, or a function from the right one to it."""

    def change(draft: Draft) -> Done | None:
        entry = pick(draft)
        return None if entry is None else set_field(entry, key, value(entry[key]) if callable(value) else value)

    return rule(name, summary, change)


def absent_rule(owner: str, pick: Pick, key: str) -> Rule:
    def change(draft: Draft) -> Done | None:
        if (entry := pick(draft)) is None:
            return None
        name = label(entry)
        del entry[key]
        return Done(name, names=(key,))

    subject = "the index" if owner == "index" else f"a {owner}"
    return rule(f"{owner}-no-{key.replace('_', '-')}", f"{subject} has no `{key}`", change)
