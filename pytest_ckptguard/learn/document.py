"""Prepare a contract for people: drop what it does not use, lay it out, and say what it leaves open."""

import json
from collections.abc import Iterator
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.learn.conventions import ASSUMED_EMPTY
from pytest_ckptguard.support.text import counted
from pytest_ckptguard.validator.contract_format import Model, parse_model
from pytest_ckptguard.validator.formula import Formula

_ORDER = [key for key in Model.__annotations__ if key != "name"]
_SHOWN = 4


def tidied(model: Json) -> Json:
    """The model without empty keys, and without the fields and terms that check nothing."""
    parsed = parse_model(model)
    used = {
        name for name, field in parsed.fields.items() if field.min is not None or field.closed or field.length.names
    }
    pending = [*used, *(name for formula in _formulas(parsed) for name in formula.names)]
    while pending:
        name = pending.pop()
        used.add(name)
        field = parsed.fields.get(name)
        formulas = [field.default, field.if_null, field.length] if field else [parsed.terms.get(name)]
        pending += [other for formula in formulas if formula for other in formula.names if other not in used]
    result = dict(model)
    for section in ("fields", "terms"):
        result[section] = {name: entry for name, entry in sorted(model.get(section, {}).items()) if name in used}
    return {key: result[key] for key in _ORDER if result.get(key) or key == "config"}


def unconstrained(model: Json) -> Iterator[str]:
    """A line for each kind of thing that the model does not check."""
    parsed = parse_model(model)
    shapes = {role: json.dumps(entry.get("shape")) for role, entry in model.get("tensors", {}).items()}
    pinned = [role for role, text in shapes.items() if "seen_sizes" in text]
    stacks = {role[: role.rindex("}") + 1] for role in shapes if "}" in role}
    assumed = [key for key in parsed.assumes if key not in ASSUMED_EMPTY]
    kinds = {
        "shapes that are not fully known": [
            role for role, text in shapes.items() if ("null" in text or "unknown" in text) and role not in pinned
        ],
        "shapes that are known only for the sizes that were seen": pinned,
        "shapes with several possible formulas": [
            role for role, entry in parsed.tensors.items() if any(len(sizes) > 1 for sizes in entry.shape or ())
        ],
        "tensors that are not always demanded": [
            role for role, entry in parsed.tensors.items() if not entry.required or "unknown" in entry.when.text
        ],
        "lists that no field counts": sorted(stacks - parsed.counts.keys()),
        "fields that must keep a known value for any tensor to be checked": assumed,
    }
    for kind, names in kinds.items():
        if names:
            more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            yield f"{kind}: {', '.join(names[:_SHOWN])}{more}"


def summary(document: Json) -> str:
    return counted(sum(len(model.get("tensors", ())) for model in document["models"].values()), "role")


def rendered(document: Json) -> str:
    """JSON with one line for each field and each tensor, so that a diff shows what changed."""
    return _render(document, 0) + "\n"


def _render(value: Any, depth: int) -> str:
    if not isinstance(value, dict) or not value or depth > 3:
        return json.dumps(value)
    indent = "  " * (depth + 1)
    lines = [f"{indent}{json.dumps(key)}: {_render(item, depth + 1)}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent[2:]}}}"


def _formulas(model: Model) -> Iterator[Formula]:
    yield from model.rules
    yield from model.counts.values()
    for role in model.tensors.values():
        yield role.when
        yield from role.tied_to.values()
        yield from (formula for sizes in role.shape or () for formula in sizes)
