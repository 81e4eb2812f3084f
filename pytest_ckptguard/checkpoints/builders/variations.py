"""Choose other values for the fields of a config, and keep the fields that depend on them in step."""

import math
import random
import re
from collections.abc import Iterator
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import (
    HEAD_COUNTS,
    LAYER_COUNTS,
    Config,
    counts_inner_modules,
    counts_modules,
    flattened,
    is_key_of,
    is_size,
    keys_of,
    parent_of,
    per_layer_keys,
    scope_of,
    size_key,
)
from pytest_ckptguard.checkpoints.model import config_fields as table

USUAL_LAYERS = 4
SMALL = 8  # a value up to this may count modules, each of which takes time to build
_RATIOS = (0.25, 0.37, 0.5, 0.75, 1.0, 1.3, 2.0, 2.7, 4.0)
_LAYER_NUMBERS = re.compile(r"layers?$|layer_(ids|idxs?|indices|indexes)$|_indices$|_indexes$")


def shrunk(config: Config, layers: int = USUAL_LAYERS) -> Config:
    """The changes that make a model quick to build: few layers and few experts."""
    flat = flattened(config)
    changes: Config = {}
    for key, value in flat.items():
        if is_size(value) and is_key_of(key, *LAYER_COUNTS):
            changes[key] = layers
        elif is_size(value) and counts_inner_modules(key):
            changes[key] = 1
        elif is_size(value) and value > SMALL and counts_modules(key):
            changes[key] = SMALL
        elif is_number_list(value) and counts_modules(key) and not lists_layers(key, value):
            changes[key] = [min(entry, 2) for entry in value]
    return with_lists_resized(flat, changes)


def with_lists_resized(flat: Config, changes: Config) -> Config:
    """The changes, and a new length for each list whose layers they count."""
    result = dict(changes)
    lengths = per_layer_keys(flat)
    for count in keys_of(changes, table.LAYERS):
        layers = changes[count]
        if not is_size(layers) or layers == flat.get(count):
            continue
        scope = scope_of(count, table.LAYERS)
        for key, value in {**flat, **changes}.items():
            if not isinstance(value, list | str) or not value or key.rpartition(".")[0] != count.rpartition(".")[0]:
                continue
            if lengths.get(key) == count or (isinstance(value, list) and _has_entry_for_each(key, value, flat[count])):
                result[key] = (value * layers)[:layers]
            elif isinstance(value, list) and is_runs(value):
                result[key] = [[(value[0][0] * layers)[:layers], 1]]
            elif lists_layers(key, value) and scope is not None:
                result[key] = [layer for layer in value if layer < layers]
    return result


def repaired(flat: Config, changes: Config, rng: random.Random) -> Config:
    """The changes, and whatever else must change for the heads to divide the hidden size and to form groups."""
    result = dict(changes)
    values = {**flat, **changes}
    for scope in sorted({scope_of(key, *HEAD_COUNTS) or "" for key in keys_of(values, *HEAD_COUNTS)}):
        counts = [key for key in keys_of(values, *HEAD_COUNTS, scope=scope) if is_size(values[key])]
        hidden, groups = size_key(values, table.HIDDEN, scope), size_key(values, table.KV_HEADS, scope)
        if not counts:
            continue
        if groups and values[counts[0]] % values[groups]:
            if groups in changes and counts[0] not in changes:
                result[counts[0]] = values[counts[0]] = values[groups] * rng.choice((1, 2, 3))
            else:
                result[groups] = rng.choice([n for n in range(1, 65) if values[counts[0]] % n == 0])
        step = 2 * math.lcm(*(values[key] for key in counts))  # rotary embeddings need an even head size
        if hidden and values[hidden] % step:
            result[hidden] = step * (values[hidden] // step + 1)
    return result


def other_values(key: str, value: Any, flat: Config, rng: random.Random) -> Iterator[Any]:
    """New values for a number or a list of numbers: first any at all, then ones that keep its divisors."""
    if lists_layers(key, value):
        layers = size_key(flat, table.LAYERS, parent_of(key))
        for _ in range(3):
            yield [layer for layer in range(flat[layers] if layers else USUAL_LAYERS) if rng.random() < 0.4]
    elif isinstance(value, list):
        yield [_any_number(key, entry, rng) for entry in value]
        yield [entry * rng.choice((1, 2, 3)) for entry in value]
        yield [entry * 2 for entry in value]
    else:
        yield _any_number(key, value, rng)
        if is_size(value):
            factors = [2] if counts_modules(key) else rng.sample([2, 3, 5], 3)
            yield from (value * factor for factor in factors)
            yield from (value // 2, value + 1, value - 1) if value > 1 else ()
        elif type(value) is float:
            yield from (value * 2, value / 2)
        else:
            yield from (24, 2)


def is_number_list(value: Any) -> bool:
    return isinstance(value, list) and all(type(entry) in (int, float) for entry in value)


def lists_layers(key: str, value: Any) -> bool:
    """Whether a value is a list of the numbers of some layers."""
    return is_number_list(value) and (not value or (bool(_LAYER_NUMBERS.search(key)) and value == sorted(set(value))))


def _any_number(key: str, value: Any, rng: random.Random) -> Any:
    if type(value) is float:
        choices: Any = _RATIOS
    elif counts_inner_modules(key):
        choices = range(1, 5)
    elif counts_modules(key):
        choices = range(2 if is_key_of(key, *LAYER_COUNTS) else 1, 6)
    elif is_key_of(key, *HEAD_COUNTS, table.KV_HEADS) or (type(value) is int and 0 <= value <= SMALL):
        choices = range(1, SMALL + 1)
    else:
        choices = range(SMALL + 1, 400)
    return rng.choice([choice for choice in choices if choice != value])


def _has_entry_for_each(key: str, value: list[Any], layers: Any) -> bool:
    return len(value) == layers and "layer" in key and not lists_layers(key, value) and not isinstance(value[0], list)


def is_runs(value: list[Any]) -> bool:
    """Whether a list has the form [[["global", "local"], 12]]: patterns of layers, each with its repeats."""
    return all(isinstance(run, list) and len(run) == 2 and isinstance(run[0], list) for run in value)
