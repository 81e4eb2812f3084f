"""Chooses the token ids that a model is run on, and measures how far apart two of its outputs are."""

import math
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pytest_ckptguard.checkpoints.model.config_fields import POSITIONS, VOCABULARY, Field
from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.tensor import Array

_LONG = 24
_SPARE_POSITIONS = 2  # RoBERTa counts positions from 2
_OF_EACH_LENGTH = 4
_FIRST_ID = 3  # lower ids are padding or delimiters in many models whose configs do not say so
_MOST_IDS = 1000
_UNKNOWN_VOCABULARY = 16
_MOST_COLUMNS = 1024


class Inputs(NamedTuple):
    """Sequences of token ids, of two lengths. A window shows only on the long ones, and some RoPE types differ."""

    long: list[list[int]]
    short: list[list[int]]

    @classmethod
    def for_model(cls, layout: Layout) -> "Inputs":
        """Choose ordinary tokens of the vocabulary, and no more of them than the model has positions."""
        values = list(_values_in(layout.config or {}))
        rows = [t.shape[0] for name, t in layout.format.tensors.items() if len(t.shape) == 2 and EMBEDDING.search(name)]
        vocabulary = min(_sizes(values, VOCABULARY) or rows or [_UNKNOWN_VOCABULARY])
        special = [value for key, value in values if "token_id" in key or "token_index" in key]
        ordinary = [token for token in range(_FIRST_ID, min(vocabulary, _MOST_IDS)) if token not in special]
        length = max(2, min([_LONG, *(size - _SPARE_POSITIONS for size in _sizes(values, POSITIONS))]))
        choices = random.Random(0).choices
        lengths = [length] * _OF_EACH_LENGTH + [max(2, length // 3)] * _OF_EACH_LENGTH
        sequences = [choices(ordinary or range(vocabulary), k=count) for count in lengths]
        return cls(sequences[:_OF_EACH_LENGTH], sequences[_OF_EACH_LENGTH:])

    @property
    def all(self) -> list[list[int]]:
        return self.long + self.short

    @property
    def by_length(self) -> tuple[range, range]:
        """The places of the long ones in ``all``, and those of the short ones."""
        return range(len(self.long)), range(len(self.long), len(self.all))


def distance(found: Array, expected: Array, quantile: float = 0.75) -> float:
    """Return how far one output is from another of the same shape, as a share of the size of ``expected``.

    Each position is centred, so that logits and log-probabilities agree. The upper quartile of the positions stands
    for all, since rounding sends a few tokens to other experts.
    """
    if not np.isfinite(found).all():
        return 0.0 if np.array_equal(found, expected, equal_nan=True) else math.inf
    with np.errstate(all="ignore"):
        error = float(np.quantile(distances_by_position(found, expected), quantile))
    return math.inf if math.isnan(error) else error


def distances_by_position(found: Array, expected: Array) -> Array:
    """Return the distance at each position of an output."""
    found, expected = (np.atleast_2d(each).astype(np.float64) for each in (found, expected))
    with np.errstate(all="ignore"):
        return np.asarray((found - expected).std(axis=-1) / np.maximum(expected.std(axis=-1), 1e-30))


def compared_columns(width: int) -> slice:
    """Return the part of a position's values that is stored and compared. Of a real vocabulary, a sample is enough."""
    return slice(0, width, math.ceil(width / _MOST_COLUMNS))


def _values_in(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        for name, value in node.items():
            yield from _values_in(value, f"{key}.{name}")
    elif isinstance(node, list) and "token_id" in key:
        yield from ((key, value) for value in node)
    else:
        yield key, node


def _sizes(values: list[tuple[str, Any]], field: Field) -> list[int]:
    endings = tuple(f".{name}" for name in field.names)
    return [value for key, value in values if key.endswith(endings) and type(value) is int and value > 0]
