"""What is learned of a model, as typed entries, and the one place where they become JSON.

docs/contracts.md explains each attribute under its own name. Every formula is held as its text.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.validator.contract_format import (
    FORMAT,
    PROPOSED_SECTIONS,
    VERSION,
    Model,
    parse_contract,
    parse_model,
)
from pytest_ckptguard.validator.formula import UNKNOWN, parse_formula

Axis = list[str]  # the formulas of which one must hold; with none, any size does


@dataclass
class FieldEntry:
    """A key of the config."""

    type: str
    min: int | None = None
    length: str | None = None
    values: list[str] | None = None
    closed: bool = False
    aliases: list[str] = field(default_factory=list)
    default: str | None = None
    if_null: str | None = None

    @property
    def is_number(self) -> bool:
        return self.type in ("size", "number")

    @property
    def checks_its_value(self) -> bool:
        return self.type == "size" or self.min is not None or self.closed or self.length is not None

    @property
    def names(self) -> list[str]:
        """The other fields that this one's formulas use."""
        return names_in(self.length, self.default, self.if_null)


@dataclass
class TensorEntry:
    """A role: a tensor, or one tensor of every layer."""

    shape: list[Axis] | None
    when: str | None = None
    required: bool = True
    tied_to: dict[str, str] = field(default_factory=dict)
    needed_with: str | None = None

    @property
    def sizes(self) -> list[str]:
        return [size for axis in self.shape or () for size in axis]

    @property
    def names(self) -> list[str]:
        """The fields, terms and indices that its formulas use."""
        return names_in(*self.sizes, self.when, *self.tied_to.values())


Fields = dict[str, FieldEntry]


@dataclass
class Draft:
    """One model of a contract, while it is being learned."""

    config: str | None = "config.json"
    model_types: list[str] = field(default_factory=list)
    architectures: list[str] = field(default_factory=list)
    assumes: dict[str, list[Any]] = field(default_factory=dict)
    fields: Fields = field(default_factory=dict)
    terms: dict[str, str] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    prefix: str = ""
    other_names: list[dict[str, str]] = field(default_factory=list)
    optional: list[list[str]] = field(default_factory=list)
    counts: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)

    def parsed(self) -> Model:
        """The model as the validator reads it."""
        return parse_model(_as_json(self))

    def namings(self) -> tuple[Model, ...]:
        """The same, first under its own names and then under each of its other names."""
        return parse_contract(as_document({"model": LearnedModel(self, self)})).models

    def drop_unused(self) -> None:
        """Take out the fields and terms that check nothing, and sort the others."""
        pending = [name for name, entry in self.fields.items() if entry.checks_its_value]
        pending += names_in(*self.rules, *self.counts.values())
        pending += [name for entry in self.tensors.values() for name in entry.names]
        used = set()
        while pending:
            name = pending.pop()
            if name not in used:
                used.add(name)
                pending += self.fields[name].names if name in self.fields else names_in(self.terms.get(name))
        self.fields = {name: self.fields[name] for name in sorted(used & self.fields.keys())}
        self.terms = {name: self.terms[name] for name in sorted(used & self.terms.keys())}


class LearnedModel(NamedTuple):
    """What is proved of a model, and the same with the guesses added. Where an entry differs, it is proposed."""

    proved: Draft
    guessed: Draft


def names_in(*formulas: str | None) -> list[str]:
    return [name for formula in formulas if formula for name in parse_formula(formula).names]


def as_document(models: dict[str, LearnedModel]) -> Json:
    """The JSON of a contract."""
    return {"format": FORMAT, "version": VERSION, "models": {name: _with_proposed(*models[name]) for name in models}}


def _with_proposed(proved: Draft, guessed: Draft) -> Json:
    model, whole = _as_json(proved), _as_json(guessed)
    proposed: Json = {}
    for section in PROPOSED_SECTIONS:
        rules, guesses = model.get(section, {}), whole.get(section, {})
        if section == "rules":
            proposed[section] = [rule for rule in guesses if rule not in rules]
        else:
            proposed[section] = {key: entry for key, entry in guesses.items() if rules.get(key) != entry}
    return model | _without_empty({"proposed": _without_empty(proposed)})


def _as_json(draft: Draft) -> Json:
    sections = vars(draft) | {
        "fields": {name: _field_as_json(entry) for name, entry in draft.fields.items()},
        "optional": [group if len(group) > 1 else group[0] for group in draft.optional],
        "counts": {stack: _formula_as_json(count) for stack, count in draft.counts.items()},
        "tensors": {role: _tensor_as_json(entry) for role, entry in draft.tensors.items()},
    }
    return {"config": draft.config} | _without_empty(sections)


def _field_as_json(entry: FieldEntry) -> Json:
    keys: Json = vars(entry) | {"closed": entry.closed or None, "aliases": entry.aliases or None}
    keys |= {key: _formula_as_json(keys[key]) for key in ("length", "default", "if_null") if keys[key]}
    return {key: value for key, value in keys.items() if value is not None}


def _tensor_as_json(entry: TensorEntry) -> Json:
    axes = [list(map(_formula_as_json, axis)) for axis in entry.shape or ()]
    shape = None if entry.shape is None else [axis[0] if len(axis) == 1 else axis or None for axis in axes]
    ties = {other: _formula_as_json(condition) for other, condition in entry.tied_to.items()}
    keys = _without_empty({"when": entry.when, "tied_to": ties, "needed_with": entry.needed_with})
    return {"shape": shape, **keys} | ({} if entry.required else {"required": False})


def _formula_as_json(text: str) -> Any:
    """Numbers and truth values are written as JSON has them."""
    formula = parse_formula(text)
    value = UNKNOWN if formula.names else formula.evaluate(lambda _: UNKNOWN)
    return value if isinstance(value, int | float) else text


def _without_empty(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value}
