"""Lists the fields that a config's class declares, and changes one so that the config stays whole and consistent."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.configs import Config, changed, is_size, scope_of, size_key
from pytest_ckptguard.checkpoints.faults.options import rope
from pytest_ckptguard.checkpoints.faults.options.values import ACTIVATION, EPSILON, NO_OPTION, Field
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.validator.contract_config import ABSENT, stated

_OTHER_SENSE = re.compile(r"vision|audio|image|video|speech")
_FIXED_SIZES = (table.HIDDEN, table.LAYERS, table.POSITIONS)
_QUOTED = re.compile(r"""["']([\w+-]+)["']""")
_MOST_WORDS = 4


class ParsedConfig:
    """A config as the user spells it, with what transformers makes of it. Raises ValueError if it is refused."""

    def __init__(self, architecture: Architecture, config: Config) -> None:
        saved = architecture.saved_config(config)
        if saved is None:
            raise ValueError(architecture.last_error)
        self.stated = config
        self.saved = saved
        self._architecture = architecture

    def value_of(self, key: str) -> Any:
        """Return the value in effect, or None."""
        values = (stated(config, key) for config in (self.saved, self.stated))
        return next((value for value in values if value is not ABSENT), None)

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The fields that may be options, by key: those that the class declares, and the user's further keys."""
        found = {}
        for scope, part in self._parts:
            declared = _declared(type(part))
            root = next(each for each in type(part).__mro__ if each.__name__.lower() == "pretrainedconfig")
            base = _declared(root).keys() - {"tie_word_embeddings"}
            names = {**declared, **_part_of(self.stated, scope)}
            for name in names:
                key, value = scope + name, self.value_of(scope + name)
                is_fixed = scope_of(name, *_FIXED_SIZES) == "" or name.endswith("max_position_embeddings")
                is_alias = self._aliases.get(key, "").removeprefix(scope) in names
                is_other = name in base or name in rope.KEYS or is_alias or isinstance(value, dict)
                if not (is_fixed or is_other or NO_OPTION.search(name) or _OTHER_SENSE.search(name)):
                    annotation = _type_of(declared[name], part) if name in declared else ""
                    found[key] = Field(key, value, annotation, self._words(part, name, value, annotation))
        return found

    def ropes(self) -> list[rope.Rope]:
        parts = ((scope, _part_of(self.stated, scope), _part_of(self.saved, scope)) for scope, _ in self._parts)
        return [block for part in parts for block in rope.Rope.all_in(*part)]

    def with_changes(self, changes: Config) -> "ParsedConfig":
        """Make the changes under each name that the config has for a field, and work out again what follows."""
        changes = {other: value for key in changes for other, value in self._with_heads(key, changes[key])} | changes
        spelled = {name: value for key, value in changes.items() for name in self._spellings(key)}
        unstated = dict.fromkeys(self._derived - spelled.keys(), ABSENT)
        saved = ParsedConfig(self._architecture, changed(self.stated, spelled | unstated)).saved
        for key, old in _leaves(self.stated):
            new = stated(saved, self._aliases.get(key, key))
            follows = key in unstated or (new and old == stated(self.saved, self._aliases.get(key, key)))
            is_spelled = any(f"{key}.".startswith(f"{other}.") for other in spelled)
            if follows and not is_spelled and new is not ABSENT and new != old:
                spelled[key] = new
        result = ParsedConfig(self._architecture, changed(self.stated, spelled))
        # A loader may read `rotary_dim` in place of the share, so the two must go on agreeing.
        follow = {
            key: new.turned
            for old, new in zip(self.ropes(), result.ropes(), strict=False)
            if old.is_main and (key := f"{old.scope}rotary_dim") not in spelled
            if new.turned and new.turned != old.turned == old.stated.get("rotary_dim", ABSENT)
        }
        return ParsedConfig(self._architecture, changed(result.stated, follow)) if follow else result

    @property
    def splits_a_pair(self) -> bool:
        """Whether RoPE is to turn an odd number of values, which each runtime rounds in its own way."""
        return any((block.turned or 0) % 2 for block in self.ropes())

    @cached_property
    def _parts(self) -> list[tuple[str, Any]]:
        return list(_text_parts(self._architecture.parsed(self.stated), ""))

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return self._architecture.aliases(self.stated)

    @cached_property
    def _derived(self) -> set[str]:
        """The stated keys, such as `layer_types`, that have the value which transformers works out without them."""
        keys = [
            scope + name
            for scope, part in self._parts
            for name, parameter in _declared(type(part)).items()
            if parameter.default is None and scope + name in self.fields and _part_of(self.stated, scope).get(name)
        ]
        without = ((key, self._architecture.saved_config(changed(self.stated, {key: ABSENT}))) for key in keys)
        return {key for key, saved in without if saved and stated(saved, key) == stated(self.saved, key)}

    def _with_heads(self, key: str, heads: Any) -> Iterator[tuple[str, int]]:
        """Give the sizes that follow a new count of heads: ungrouped key heads, and a head size that is unread."""
        scope = scope_of(key, table.HEADS)
        if scope is None or not is_size(heads):
            return
        flat, old = dict(_leaves(self.stated)), self.value_of(key)
        groups, size = (size_key(flat, field, scope) for field in (table.KV_HEADS, table.HEAD_SIZE))
        if groups and flat[groups] == old:
            yield groups, heads
        hidden = size_key(flat, table.HIDDEN, scope)
        if size in self.fields and not self.fields[size].annotation and hidden and flat[size] * old == flat[hidden]:
            yield size, flat[hidden] // heads

    def _spellings(self, key: str) -> list[str]:
        """Return the keys under which the config states a field. A loader may read any of them."""
        scope, name = key[: key.rfind(".") + 1], key.rpartition(".")[2]
        own = _part_of(self.stated, scope)
        names = [other for other in own if self._aliases.get(scope + other, scope + other) == key] or [name]
        # A key that the class does not declare may be another name for it, which must not contradict it.
        for other in own:
            is_twin = any(kind.search(name) and kind.search(other) for kind in (ACTIVATION, EPSILON)) or (
                own[other] == self.value_of(key) and any({name, other} <= set(size.names) for size in table.SIZES)
            )
            if is_twin and scope + other in self.fields and not self.fields[scope + other].annotation:
                names.append(other)
        return [scope + other for other in names]

    def _words(self, part: Any, name: str, value: Any, annotation: str) -> list[str]:
        """Return the texts that a field may hold: those of its type, or those that the code compares it with."""
        if isinstance(value, list):
            return self._architecture.layer_kinds(self.stated) if name.endswith("layer_types") else []
        if "Literal" in annotation:
            return _QUOTED.findall(annotation)[:_MOST_WORDS]
        if not isinstance(value, str) and "str" not in annotation:
            return []
        modules = (type(part).__module__, self._architecture.model_class.__module__)
        source = "".join(map(_source_of, modules))
        tests = re.findall(rf"""\b{name} (?:[=!]= (["'][^"']*["'])|(?:not )?in ([\[({{].*?[\])}}]))""", source)
        tests += re.findall(rf"""(["'][^"']*["']) in [\w.]*\b{name}\b()""", source)
        return list(dict.fromkeys(word for test in tests for word in _QUOTED.findall("".join(test))))[:_MOST_WORDS]


def _declared(config_class: type) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(config_class).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD}


def _type_of(parameter: inspect.Parameter, part: Any) -> str:
    """Return a field's declared type. transformers 4 states it only in the docstring."""
    if parameter.annotation is not parameter.empty:
        return str(parameter.annotation)
    documented = re.search(rf"\b{parameter.name} \(`([^`]+)`", type(part).__doc__ or "")
    return documented[1].lower() if documented else "Any"


@cache
def _source_of(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except OSError:
        return ""


def _text_parts(parsed: Any, scope: str) -> Iterator[tuple[str, Any]]:
    yield scope, parsed
    for name in getattr(parsed, "sub_configs", {}):
        part = getattr(parsed, name, None)
        if hasattr(part, "attribute_map") and not _OTHER_SENSE.search(name):
            yield from _text_parts(part, f"{scope}{name}.")


def _part_of(config: Config, scope: str) -> Config:
    part = stated(config, scope[:-1]) if scope else config
    return part if isinstance(part, dict) else {}


def _leaves(config: Config, scope: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{scope}{name}.")
        elif "." not in name:
            yield scope + name, value
