"""Read a config through the fields of a contract, and find the values that no valid model has."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .contract_format import Field, Model
from .errors import shortened, shown
from .formula import UNKNOWN, Formula, truth

ABSENT: Any = object()
_PREDICTION_LAYERS = re.compile(r"nextn|(^|[._])mtp([._]|$)")
_UNORDERED = ("target_modules", "target_parameters", "exclude_modules", "modules_to_save")  # PEFT writes sets


class Violation(NamedTuple):
    """One way in which a checkpoint contradicts a model of a contract."""

    section: str  # "fields", "rules", "counts" or "tensors"
    entry: str  # the key, or the text of the rule
    aspect: str | int  # the key within the entry, or an axis of the shape
    message: str

    @property
    def is_unknown_word(self) -> bool:
        """Whether the checkpoint may be sound, and only newer than the contract."""
        return self.aspect in ("closed", "model_types")


def stated(config: Mapping[str, Any], key: str) -> Any:
    """The value of a key, in which a dot leads into a nested object, or ABSENT."""
    if key in config:
        return config[key]
    outer, _, inner = key.partition(".")
    part = config.get(outer)
    return stated(part, inner) if inner and isinstance(part, dict) else ABSENT


def has_prediction_layers(config: Mapping[str, Any]) -> bool:
    """Layers for multi-token prediction are stored after those that the config counts."""
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    return any(
        _PREDICTION_LAYERS.search(key) and type(value) is int and value > 0
        for part in parts
        for key, value in part.items()
    )


class ConfigValues:
    """The value of each field and term of a model for one config. What cannot be trusted is UNKNOWN."""

    def __init__(self, model: Model, config: Mapping[str, Any], file: str) -> None:
        self.model, self.config, self.file = model, config, file
        self._values: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        if name not in self._values:
            term = self.model.terms.get(name)
            self._values[name] = term.evaluate(self.get) if term else self._field_value(name)
        return self._values[name]

    def evaluate(self, formula: Formula, indices: Mapping[str, int] | None = None) -> Any:
        if not indices:
            return formula.evaluate(self.get)
        return formula.evaluate(lambda name: indices[name] if name in indices else self.get(name))

    def violations(self) -> Iterator[Violation]:
        """The fields whose value is wrong whatever the tensors are."""
        for name, field in self.model.fields.items():
            for key, value in self._statements(name).items():
                aspect, problem = self._problem(field, value)
                if problem:
                    yield Violation("fields", name, aspect, f"{self.file}: {key} is {shown(value)}, {problem}")

    def broken_rules(self) -> Iterator[Violation]:
        for rule in self.model.rules:
            if truth(self.evaluate(rule)) is False:
                message = f"{self.file}: {rule.text} does not hold, since {self.describe(rule)}"
                yield Violation("rules", rule.text, "", message)

    def broken_assumption(self) -> str | None:
        """Say why the model of the contract may not be the one that this config describes."""
        for key, allowed in self.model.assumes.items():
            value = stated(self.config, key)
            if _comparable(key, value) not in [_comparable(key, each) for each in allowed]:
                described = "absent" if value is ABSENT else shown(value)
                return f"{key} is {described} in {self.file}, and the contract was learned only for {shown(allowed)}"
        return None

    def describe(self, formula: Formula) -> str:
        """Say what the fields of a formula are, such as "hidden_size is 16 and num_heads is 5"."""
        names = [name for name in formula.names if name in self.model.fields and self.get(name) is not UNKNOWN]
        return " and ".join(f"{name} is {self._shown(name)}" for name in names) or "the contract says so"

    def unknown_fields(self, formulas: Iterable[Formula]) -> list[str]:
        """The fields of these formulas for which the config has no value that the contract can use."""
        return [name for name in self._fields_in(formulas) if self.get(name) is UNKNOWN]

    def defaulted(self, formulas: list[Formula]) -> list[str]:
        """The fields of these formulas that the config leaves to their defaults."""
        return [name for name in self._fields_in(formulas) if not self._statements(name)]

    def _fields_in(self, formulas: Iterable[Formula]) -> list[str]:
        names = dict.fromkeys(name for formula in formulas for name in formula.names)
        return [name for name in names if name in self.model.fields]

    def _shown(self, name: str) -> str:
        statements = list(self._statements(name).values())
        return shown(statements[0]) if statements else f"{shortened(repr(self.get(name)))} by default"

    def _statements(self, name: str) -> dict[str, Any]:
        """What the config says under the field's name and its aliases, other than null."""
        values = {key: stated(self.config, key) for key in (name, *self.model.fields[name].aliases)}
        return {key: value for key, value in values.items() if value is not ABSENT and value is not None}

    def _field_value(self, name: str) -> Any:
        field = self.model.fields[name]
        statements = self._statements(name)
        values = [statements[name]] if name in statements else list(statements.values())
        if values:
            # Writers keep the field's own name up to date. Between aliases that disagree, readers differ.
            return _understood(field, values[0]) if values.count(values[0]) == len(values) else UNKNOWN
        if any(stated(self.config, key) is None for key in (name, *field.aliases)):
            return field.if_null.evaluate(self.get)
        parent = name.rpartition(".")[0]
        if parent and not field.default.names and not isinstance(stated(self.config, parent), dict):
            return UNKNOWN  # older configs keep the fields of a nested part elsewhere
        return field.default.evaluate(self.get)

    def _problem(self, field: Field, value: Any) -> tuple[str, str]:
        """The key of the field that a value breaks, and how. Both are empty for a good value."""
        is_sequence = isinstance(value, list) or (field.type == "list" and isinstance(value, str))
        if is_sequence:
            length = self.evaluate(field.length)
            if type(length) is int and len(value) != length and not has_prediction_layers(self.config):
                return "length", f"with {len(value)} entries, but {field.length.text} is {length}"
        if field.closed and field.values is not None:
            for word in value if is_sequence else [value]:
                if isinstance(word, str) and word not in field.values:
                    return "closed", _not_known(word, field.values)
        if field.type == "flag" and isinstance(value, str):
            return "type", "which is neither true nor false"
        if field.type == "size" and value == []:
            return "min", "which gives no size"
        # A list gives one size for each layer or axis.
        if field.min is not None and not is_sequence:
            if field.min < 1 and (value == "auto" or value is False):
                return "", ""
            if type(value) not in (int, float):
                return "min", "which is not a number"
            if field.type == "size" and value % 1 != 0:
                return "min", "which is not a whole number"
            if value < field.min:
                return "min", f"but it must be at least {field.min}"
        return "", ""


def _not_known(word: str, known: tuple[str, ...]) -> str:
    return (
        f"and the contract does not know {shown(word)}, only {shortened(', '.join(known))}; "
        "if your loader supports it, learn the contract again or add it to the field's values"
    )


def _comparable(key: str, value: Any) -> Any:
    if key in _UNORDERED and isinstance(value, list):
        return sorted(value, key=str)
    return None if value is ABSENT else value


def _understood(field: Field, value: Any) -> Any:
    """The value as formulas see it: UNKNOWN in place of what the contract has never met."""
    if field.type == "flag":
        return bool(value) if isinstance(value, int) else UNKNOWN
    if field.type == "word":
        return value if isinstance(value, str) and (field.values is None or value in field.values) else UNKNOWN
    if field.type == "list":
        if not isinstance(value, list | str | dict):
            return UNKNOWN
        return value if field.values is None else [entry if entry in field.values else UNKNOWN for entry in value]
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) in (int, float) else UNKNOWN
