"""The observations that formulas are fitted to: one row for each tensor of a role in each sample."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.builders.samples import Numbers, Sample, Shape
from pytest_ckptguard.validator.contract_config import ConfigValues
from pytest_ckptguard.validator.contract_format import INDICES, Model, stacks_of
from pytest_ckptguard.validator.formula import parse_formula


class Row(NamedTuple):
    """One place in one sample, and what was seen there: a size, a count, or whether a tensor exists."""

    sample: int
    numbers: Numbers
    seen: int


class Observations:
    """Samples, read through the fields of a model."""

    def __init__(self, model: Model, samples: Sequence[Sample]) -> None:
        self.samples = samples
        self.values: list[ConfigValues] = [sample.values(model) for sample in samples]
        self._ranks: dict[str, int] = {}
        self._results: dict[tuple[str, int, Numbers], Any] = {}

    def evaluate(self, text: str, rows: Sequence[Row]) -> list[Any]:
        """The value of a formula in each row."""
        formula = parse_formula(text)
        depth = max((INDICES.index(name) + 1 for name in formula.names if name in INDICES), default=0)
        results = []
        for row in rows:
            key = text, row.sample, row.numbers[:depth]
            if key not in self._results:
                indices = dict(zip(INDICES, key[2], strict=False))
                self._results[key] = self.values[row.sample].evaluate(formula, indices)
            results.append(self._results[key])
        return results

    def roles(self) -> list[str]:
        return list(dict.fromkeys(role for sample in self.samples for role in sample.roles))

    def rank(self, role: str) -> int:
        """The rank of the role's first tensor. One of another rank counts as absent."""
        if role not in self._ranks:
            self._ranks[role] = next((len(shape) for shape in self._shapes(role)), 0)
        return self._ranks[role]

    def has_other_ranks(self, role: str) -> bool:
        return any(len(shape) != self.rank(role) for shape in self._shapes(role))

    def sizes(self, role: str, axis: int) -> tuple[Row, ...]:
        """The sizes of one axis. Where they are equal in all layers of every sample, a sample has a single row."""
        rows = [
            Row(number, numbers, shape[axis])
            for number, sample in enumerate(self.samples)
            for numbers, shape in sample.roles.get(role, {}).items()
            if len(shape) == self.rank(role)
        ]
        return _merged(rows)

    def counts(self, stack: str) -> tuple[Row, ...]:
        rows = [
            Row(number, outer, count)
            for number, sample in enumerate(self.samples)
            for outer, count in sample.counts.get(stack, {}).items()
        ]
        return _merged(rows)

    def presence(self, role: str, counts: dict[str, str]) -> tuple[Row, ...]:
        """For each place at which the checker will look for the role, whether it is there."""
        rows = []
        for number, sample in enumerate(self.samples):
            shapes = sample.roles.get(role, {})
            for numbers in self._places(number, stacks_of(role), (), counts):
                rows.append(Row(number, numbers, numbers in shapes and len(shapes[numbers]) == self.rank(role)))
        return tuple(rows)

    def _shapes(self, role: str) -> Iterator[Shape]:
        return (shape for sample in self.samples for shape in sample.roles.get(role, {}).values())

    def _places(self, sample: int, stacks: list[str], outer: Numbers, counts: dict[str, str]) -> Iterator[Numbers]:
        if len(outer) == len(stacks):
            yield outer
            return
        stack = stacks[len(outer)]
        stored = self.samples[sample].counts.get(stack, {}).get(outer, 0)
        count = self.evaluate(counts[stack], [Row(sample, outer, 0)])[0] if stack in counts else None
        for number in range(min(count, stored + 16) if type(count) is int else stored):
            yield from self._places(sample, stacks, (*outer, number), counts)


def _merged(rows: list[Row]) -> tuple[Row, ...]:
    distinct = dict.fromkeys(Row(row.sample, (), row.seen) for row in rows)
    return tuple(distinct if len(distinct) == len({row.sample for row in rows}) else rows)
