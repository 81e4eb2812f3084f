"""Read a contract, and say exactly where one is damaged or mistyped."""

import difflib
import graphlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import printable, shown
from .formula import Formula, FormulaError, parse_formula
from .json_text import refuse_repeats

FORMAT = "ckptguard-contract"
VERSION = 2
MAX_BYTES = 16 << 20
INDICES = ("i", "j", "k")
PLACEHOLDER = re.compile(r"\{([ijk])\}")
FIELD_TYPES = ("size", "number", "flag", "word", "list")
GGUF_METADATA = "gguf"
PROPOSED_SECTIONS = ("assumes", "fields", "terms", "rules", "counts", "tensors")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}

Dimension = tuple[Formula, ...]  # the sizes that an axis may have; with none, it may have any


class ContractError(Exception):
    """A contract cannot be read. This says nothing about the checkpoint, so it is not a ValueError."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


@dataclass(frozen=True)
class Field:
    """A key of the config."""

    type: str
    aliases: tuple[str, ...]
    default: Formula
    if_null: Formula
    min: int | None
    length: Formula
    values: tuple[str, ...] | None  # the words that are understood
    closed: bool  # whether any other word is refused


@dataclass(frozen=True)
class Role:
    """A tensor, or one tensor of every layer."""

    shape: tuple[Dimension, ...] | None
    when: Formula
    required: bool
    tied_to: Mapping[str, Formula]
    needed_with: str = ""  # another role: wherever its tensor is stored, this one's of the same numbers is needed

    @property
    def size_formulas(self) -> list[Formula]:
        """Every formula of the shape."""
        return [formula for dimension in self.shape or () for formula in dimension]


@dataclass(frozen=True)
class Model:
    """One config with its tensors. docs/contracts.md explains each attribute under its own name."""

    name: str
    config: str | None
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    assumes: Mapping[str, list[Any]]
    fields: Mapping[str, Field]
    terms: Mapping[str, Formula]
    rules: tuple[Formula, ...]
    prefix: str
    optional: tuple[tuple[str, ...], ...]
    counts: Mapping[str, Formula]
    tensors: Mapping[str, Role]
    proposed: "Model | None" = None  # this model with its proposals accepted, if it has any

    @property
    def is_proposal(self) -> bool:
        """Whether all that is known of the model is proposed, so that it refuses nothing."""
        return self.proposed is not None and not (self.fields or self.rules or self.tensors)


@dataclass(frozen=True)
class Contract:
    """What ``read_contract`` returns: the models that one loader takes, each once for each of its namings."""

    models: tuple[Model, ...]


def read_contract(path: str | os.PathLike[str]) -> Contract:
    """Read a contract once, for many calls of ``validate``. Raises ContractError."""
    return parse_contract(read_document(path), os.fspath(path))


def read_document(path: str | os.PathLike[str]) -> Any:
    """Read the JSON of a contract, without looking at what it says."""
    name = os.fspath(path)
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ContractError(f"{name}: a contract may have at most {MAX_BYTES:,} bytes")
        return json.loads(Path(path).read_bytes(), object_pairs_hook=refuse_repeats)
    except FileNotFoundError:
        raise ContractError(f"{name}: there is no such contract; `ckptguard learn` writes one") from None
    except OSError as error:
        raise ContractError(f"{name}: the contract cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ContractError(f"{name}: the contract is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ContractError(f"{name}: the contract is not valid JSON: {error}") from None


def parse_contract(document: Any, source: str = "the contract") -> Contract:
    """Turn the JSON of a contract into a Contract. ``source`` begins the message of a ContractError."""
    if not isinstance(document, Mapping) or document.get("format") != FORMAT:
        raise ContractError(f'{source}: this is not a contract, which has "format": "{FORMAT}"')
    root = _Object(dict(document), f"{source}: ")
    version = root.get("version", int, None)
    if version not in range(1, VERSION + 1):
        advice = "; upgrade pytest-ckptguard, and any vendored validator" if version and version > VERSION else ""
        raise root.error("version", f"is {shown(version)}, and this validator reads versions 1 to {VERSION}{advice}")
    root.allow("format", "version", "models", "learned")
    root.get("learned", str, "")
    models = root.object("models")
    if not models.values:
        raise root.error("models", "must describe at least one model")
    return Contract(tuple(model for name in models.values for model in _namings(name, models.object(name))))


def parse_model(document: dict[str, Any]) -> Model:
    """Turn one entry of ``models`` into a Model."""
    return _model("model", _Object(document, ""))


def with_proposals(model: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON of a model once its proposals are accepted. Each replaces the entry of its name, and rules are added."""
    result = {key: value for key, value in model.items() if key != "proposed"}
    for section, proposals in model.get("proposed", {}).items():
        if section == "rules":
            result[section] = list(dict.fromkeys([*model.get(section, ()), *proposals]))
        elif section in PROPOSED_SECTIONS:
            result[section] = {**model.get(section, {}), **proposals}
    return result


def renamed(name: str, beginnings: Mapping[str, str]) -> str:
    """The name with the longest of these beginnings that it has replaced."""
    beginning = max(filter(name.startswith, beginnings), key=len, default=None)
    return name if beginning is None else beginnings[beginning] + name[len(beginning) :]


def stacks_of(pattern: str) -> list[str]:
    """The numbered lists that a tensor lies in, outermost first, each as its name up to its index."""
    return [pattern[: match.end()] for match in PLACEHOLDER.finditer(pattern)]


def _suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f"; did you mean {close[0]}?" if close else ""


class _Object:
    """A JSON object of the contract, which knows its place for the sake of messages."""

    def __init__(self, values: dict[str, Any], place: str) -> None:
        self.values, self.place = values, place

    def error(self, key: str, problem: str) -> ContractError:
        return ContractError(f"{self.place}{key} {problem}")

    def allow(self, *keys: str) -> None:
        """Refuse any other key, since a misspelt one would switch a check off in silence."""
        self.get("note", str, "")
        for key in self.values:
            if key not in keys and key != "note":
                raise self.error(key, f"is not a key here{_suggestion(key, keys) or ': ' + ', '.join(keys) + ' are'}")

    def get(self, key: str, kind: type, default: Any) -> Any:
        if key not in self.values:
            return default
        if type(self.values[key]) is not kind:
            raise self.error(key, f"must be {_JSON_NAMES[kind]}, not {shown(self.values[key])}")
        return self.values[key]

    def object(self, key: str) -> "_Object":
        return _Object(self.get(key, dict, {}), f"{self.place}{key} > ")

    def words(self, key: str) -> tuple[str, ...]:
        words = self.get(key, list, [])
        if not all(isinstance(word, str) for word in words):
            raise self.error(key, f"must be a list of strings, not {shown(words)}")
        return tuple(words)

    def formula(self, key: str, names: Collection[str], default: Any = "unknown") -> Formula:
        return self.parsed(key, self.values.get(key, default), names)

    def parsed(self, key: str, value: Any, names: Collection[str]) -> Formula:
        if isinstance(value, dict | list):
            raise self.error(key, f"must be a formula in quotes, a number, true or false, not {shown(value)}")
        try:
            formula = parse_formula(value if isinstance(value, str) else repr(value))
        except FormulaError as error:
            raise self.error(key, f"is wrong: {error}") from None
        for name in formula.names:
            if name not in names:
                raise self.error(key, f"uses {name}, which is no field, term or index here{_suggestion(name, names)}")
        return formula


def _namings(name: str, model: _Object) -> Iterator[Model]:
    """The model under its own names, and under each of its ``other_names``."""
    parsed = _model(name, model)
    yield parsed
    for naming in model.get("other_names", list, []):
        if not isinstance(naming, dict) or not all(isinstance(new, str) for new in naming.values()):
            raise model.error("other_names", f"has {shown(naming)}, which does not map beginnings of names to others")
        for old, new in naming.items():
            if re.findall("{.?.?|}", old) != re.findall("{.?.?|}", new):
                raise model.error("other_names", f"must keep the numbers of {shown(old)}, and {shown(new)} does not")
        yield with_names(parsed, naming)


def with_names(model: Model, beginnings: Mapping[str, str]) -> Model:
    """The model with these beginnings of its names replaced."""
    tensors, counts = {}, {}
    for pattern, role in model.tensors.items():
        name = renamed(pattern, beginnings)
        ties = {renamed(other, beginnings): condition for other, condition in role.tied_to.items()}
        tensors[name] = replace(
            role, tied_to=ties, needed_with=role.needed_with and renamed(role.needed_with, beginnings)
        )
        stacks = zip(stacks_of(pattern), stacks_of(name), strict=True)
        counts.update({new: model.counts[old] for old, new in stacks if old in model.counts})

    def modules(beginning: str) -> list[str]:
        inner = [new for old, new in beginnings.items() if old.startswith(beginning)]
        return [renamed(beginning, beginnings), *inner]

    return replace(
        model,
        prefix=renamed(model.prefix, beginnings) if model.prefix else "",
        optional=tuple(tuple(name for each in group for name in modules(each)) for group in model.optional),
        counts=counts,
        tensors=tensors,
        proposed=model.proposed and with_names(model.proposed, beginnings),
    )


def _model(name: str, model: _Object) -> Model:
    model.allow("other_names", *(key for key in Model.__annotations__ if key != "name"))
    fields, terms, counts, tensors = (model.object(key) for key in ("fields", "terms", "counts", "tensors"))
    names = {*fields.values, *terms.values}
    parsed = Model(
        name=name,
        config=None if model.values.get("config", "") is None else model.get("config", str, "config.json"),
        model_types=model.words("model_types"),
        architectures=model.words("architectures"),
        assumes={key: model.object("assumes").get(key, list, []) for key in model.object("assumes").values},
        fields={key: _field(fields.object(key), names) for key in fields.values},
        terms={key: terms.formula(key, names) for key in terms.values},
        rules=tuple(model.parsed("rules", rule, names) for rule in model.words("rules")),
        prefix=model.get("prefix", str, ""),
        optional=tuple(_beginnings(model, group) for group in model.get("optional", list, [])),
        counts={key: counts.formula(key, names | set(_indices(counts, key)[:-1])) for key in counts.values},
        tensors={key: _role(tensors.object(key), names, _indices(tensors, key)) for key in tensors.values},
    )
    stacks = {stack for pattern in parsed.tensors for stack in stacks_of(pattern)}
    for key in parsed.counts:
        if key not in stacks:
            raise counts.error(key, f"begins the name of no tensor{_suggestion(key, stacks)}")
    for pattern, role in parsed.tensors.items():
        partner = role.needed_with
        if partner and (partner not in parsed.tensors or len(stacks_of(partner)) != len(stacks_of(pattern))):
            raise tensors.object(pattern).error("needed_with", f"is {shown(partner)}, no role with as many numbers")
    _refuse_cycles(parsed, model)
    proposed = model.object("proposed")
    proposed.allow(*PROPOSED_SECTIONS)
    sections = [proposed.words(key) if key == "rules" else proposed.get(key, dict, {}) for key in PROPOSED_SECTIONS]
    if not any(sections):
        return parsed
    return replace(parsed, proposed=_model(name, _Object(with_proposals(model.values), proposed.place)))


def _beginnings(model: _Object, group: Any) -> tuple[str, ...]:
    beginnings = group if isinstance(group, list) else [group]
    if not all(isinstance(beginning, str) for beginning in beginnings):
        raise model.error("optional", f"has {shown(group)}, which is no beginning of a name and no list of them")
    return tuple(beginnings)


def _indices(owner: _Object, pattern: str) -> tuple[str, ...]:
    indices = tuple(PLACEHOLDER.findall(pattern))
    if indices != INDICES[: len(indices)] or pattern.count("{") + pattern.count("}") != 2 * len(indices):
        raise owner.error(pattern, "must write its numbers as {i}, then {j}, then {k}")
    return indices


def _field(field: _Object, names: set[str]) -> Field:
    field.allow(*Field.__annotations__)
    kind = field.get("type", str, None)
    if kind not in FIELD_TYPES:
        raise field.error("type", f"must be one of {', '.join(FIELD_TYPES)}, not {shown(kind)}")
    closed = field.get("closed", bool, False)
    if closed and "values" not in field.values:
        raise field.error("closed", "needs the list `values` beside it")
    default = field.formula("default", names)
    return Field(
        type=kind,
        aliases=field.words("aliases"),
        default=default,
        if_null=field.formula("if_null", names, default.text if kind in ("size", "number") else "unknown"),
        min=field.get("min", int, 1 if kind == "size" else None),
        length=field.formula("length", names),
        values=field.words("values") if "values" in field.values else None,
        closed=closed,
    )


def _role(role: _Object, names: set[str], indices: tuple[str, ...]) -> Role:
    role.allow(*Role.__annotations__)
    known = names | set(indices)
    shape = None
    if role.values.get("shape") is not None:
        shape = tuple(_dimension(role, size, known) for size in role.get("shape", list, []))
    ties = role.object("tied_to")
    return Role(
        shape=shape,
        when=role.formula("when", known, True),
        required=role.get("required", bool, True),
        tied_to={name: ties.formula(name, names) for name in ties.values},
        needed_with=role.get("needed_with", str, ""),
    )


def _dimension(role: _Object, size: Any, names: set[str]) -> Dimension:
    if size is None:
        return ()
    choices = size if isinstance(size, list) else [size]
    for choice in choices:
        if not isinstance(choice, str) and (type(choice) is not int or choice < 0):
            raise role.error("shape", f"has {shown(choice)}, which is no size and no formula")
    return tuple(role.parsed("shape", choice, names) for choice in choices)


def _refuse_cycles(model: Model, place: _Object) -> None:
    needs = {name: term.names for name, term in model.terms.items()}
    needs.update({name: field.default.names + field.if_null.names for name, field in model.fields.items()})
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        raise place.error("fields", f"has defaults that need each other: {' > '.join(error.args[1])}") from None
