"""The tensors of a file as a short table, in which one row stands for the same tensor of many layers or experts.

{"model.layers.{0-31}.mlp.experts.{0-7,9}.up.weight": "bfloat16 [14336, 4096]"}

A brace that belongs to a name is doubled.
"""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from string import Formatter
from typing import NamedTuple

import numpy as np

from pytest_ckptguard.formats.tensor import Packing, Tensor

TENSOR_LIMIT = 1_000_000
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")  # a whole part of a dotted name
_Numbers = tuple[int, ...]


class TensorSpec(NamedTuple):
    """What a snapshot knows of a tensor."""

    dtype: str
    shape: tuple[int, ...]

    def without_data(self, block_elements: int, block_bytes: int) -> Tensor:
        """Return a tensor of this dtype and shape, from which a format can write its header."""
        return Tensor(np.dtype(np.uint8), self.shape, bytes, Packing(self.dtype, block_elements, block_bytes))


def to_table(tensors: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Fold the tensors into rows, sorted so that two snapshots of like models have a short diff."""
    groups: dict[tuple[tuple[str, ...], TensorSpec], list[_Numbers]] = {}
    for name, spec in tensors.items():
        pieces = _NUMBER.split(name.replace("{", "{{").replace("}", "}}"))
        groups.setdefault((tuple(pieces[::2]), spec), []).append(tuple(map(int, pieces[1::2])))
    table = {}
    for (texts, spec), numbers in sorted(groups.items()):
        for ranges in _products(numbers):
            pattern = "".join(text + each for text, each in zip(texts, (*ranges, ""), strict=True))
            table[pattern] = f"{spec.dtype} {list(spec.shape)}"
    return table


def from_table(table: Mapping[str, str]) -> dict[str, TensorSpec]:
    """The inverse of ``to_table``. Raises ValueError for a row that is damaged."""
    tensors: dict[str, TensorSpec] = {}
    for pattern, description in table.items():
        match = re.fullmatch(r"(\w+) (\[[0-9, ]*\])", str(description))
        if not match:
            raise ValueError(f'{pattern} must be a dtype and a shape, as in "float32 [4, 2]", not {description!r:.80}')
        spec = TensorSpec(match[1], tuple(json.loads(match[2])))
        for name in _names(pattern, room=TENSOR_LIMIT - len(tensors)):
            if name in tensors:
                raise ValueError(f"the tensor {name} is there twice")
            tensors[name] = spec
    return tensors


def _products(numbers: list[_Numbers]) -> list[tuple[str, ...]]:
    """Cover the tuples with products of ranges. First numbers that have the same rest share their rows."""
    if not numbers[0]:
        return [()]
    rests: dict[int, list[_Numbers]] = {}
    for first, *rest in sorted(numbers):
        rests.setdefault(first, []).append(tuple(rest))
    firsts: dict[tuple[_Numbers, ...], list[int]] = {}
    for first, its_rests in rests.items():
        firsts.setdefault(tuple(its_rests), []).append(first)
    return [(_ranges(group), *row) for shared, group in firsts.items() for row in _products(list(shared))]


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return "{" + ",".join("-".join(map(str, run)) for run in runs) + "}"


def _names(pattern: str, room: int) -> Iterator[str]:
    template = ""
    axes: list[list[range]] = []
    for text, field, _, _ in Formatter().parse(pattern):
        template += text.replace("{", "{{").replace("}", "}}")
        if field is not None:
            template += "{}"
            axes.append([_range(run, pattern) for run in field.split(",")])
    if math.prod(sum(map(len, runs)) for runs in axes) > room:
        raise ValueError(f"with {pattern}, a file has more than the limit of {TENSOR_LIMIT:,} tensors")
    for numbers in itertools.product(*(itertools.chain(*runs) for runs in axes)):
        yield template.format(*numbers)


def _range(run: str, pattern: str) -> range:
    match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", run)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not numbers:
        raise ValueError(f"{pattern} has {run!r} between braces, which is no range such as 0-31")
    return numbers
