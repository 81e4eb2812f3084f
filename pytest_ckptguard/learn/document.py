"""Prepare a contract for people: lay it out, and say what it checks and what it leaves open."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.learn.conventions import ASSUMED_EMPTY
from pytest_ckptguard.learn.entries import LearnedModel
from pytest_ckptguard.learn.seen_sizes import TERM
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.validator.contract_format import PROPOSED_SECTIONS

_SHOWN = 4


def unconstrained(learned: LearnedModel) -> Iterator[str]:
    """A line for each kind of thing that the model does not check, even with its proposals accepted."""
    model = learned.guessed
    tensors = model.tensors
    pinned = [role for role, entry in tensors.items() if any(TERM in size for size in entry.sizes)]
    stacks = {role[: role.rindex("}") + 1] for role in tensors if "}" in role}
    kinds = {
        "shapes that are not fully known": [
            role
            for role, entry in tensors.items()
            if role not in pinned and (entry.shape is None or not all(entry.shape) or "unknown" in "".join(entry.sizes))
        ],
        "shapes that are known only for the sizes that were seen": pinned,
        "shapes with several possible formulas": [
            role for role, entry in tensors.items() if any(len(axis) > 1 for axis in entry.shape or ())
        ],
        "tensors that are not always demanded": [
            role for role, entry in tensors.items() if not entry.required or "unknown" in (entry.when or "")
        ],
        "lists that no field counts": sorted(stacks - model.counts.keys()),
        "fields that must keep a known value for any tensor to be checked": [
            key for key in model.assumes if key not in ASSUMED_EMPTY
        ],
    }
    yield from (f"{kind}: {some_of(names)}" for kind, names in kinds.items() if names)


def some_of(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def count_proposals(document: Json) -> int:
    proposed = [model.get("proposed", {}) for model in document["models"].values()]
    return sum(len(each.get(section, ())) for each in proposed for section in PROPOSED_SECTIONS)


def summary(document: Json) -> str:
    roles = counted(sum(len(model.get("tensors", ())) for model in document["models"].values()), "role")
    proposals = count_proposals(document)
    return f"{roles} and {counted(proposals, 'proposal')}" if proposals else roles


def rendered(document: Json) -> str:
    """JSON with one line for each field and each tensor, so that a diff shows what changed."""
    return _render(document, 0, 4) + "\n"


def _render(value: Any, depth: int, levels: int) -> str:
    """Give the keys of ``levels`` nested objects a line each. A model's ``proposed`` does not count as a level."""
    if not isinstance(value, dict) or not value or not levels:
        return json.dumps(value)
    indent = "  " * (depth + 1)
    lines = [
        f"{indent}{json.dumps(key)}: {_render(item, depth + 1, levels - (depth != 2 or key != 'proposed'))}"
        for key, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent[2:]}}}"
