"""Where no formula fits, state a size only for the very configs with which it was seen."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import flattened, is_size
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.entries import Axis, Draft
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.learn.survey.record import LABELS
from pytest_ckptguard.validator.formula import UNKNOWN

TERM = "seen_sizes"
_NO_KEY = re.compile("(?!)")


def add_seen_sizes(model: Draft, builder: Builder, samples: Sequence[Sample]) -> None:
    """Where no formula gives an axis for a sample's config, give it the size that the builder gives it there."""
    parsed = model.parsed()
    undecided = [sample for sample in samples if sample.judged_by(parsed)[1]]
    observations = Observations(parsed, [built for sample in undecided if (built := builder.build(sample.config))])
    for role, entry in model.tensors.items():
        # A task head's size depends on its class and its labels, for which the sizes do not stand.
        if not entry.shape or observations.rank(role) != len(entry.shape) or "architectures" in entry.names:
            continue
        for number, axis in enumerate(entry.shape):
            rows = observations.sizes(role, number)
            if not axis:
                axis += seen_size(observations, rows, model, _NO_KEY)
            elif len(axis) == 1 and all(size is UNKNOWN for size in _sizes(observations, role, axis[0])):
                seen = seen_size(observations, rows, model, _NO_KEY)
                axis[0] = seen[0].removesuffix("unknown") + axis[0] if seen else axis[0]


def _sizes(observations: Observations, role: str, formula: str) -> list[Any]:
    """The value of a formula for each tensor of the role."""
    samples = enumerate(observations.samples)
    rows = [Row(number, numbers, 0) for number, sample in samples for numbers in sample.roles.get(role, ())]
    return observations.evaluate(formula, rows)


def seen_size(observations: Observations, rows: Sequence[Row], model: Draft, ignored: re.Pattern[str]) -> Axis:
    """The size of an axis in each sample, or the list of its sizes by layer. ``ignored`` keys may have any value."""
    by_sample: dict[int, dict[int, int]] = {}
    for row in rows:
        if by_sample.setdefault(row.sample, {}).setdefault(row.numbers[0] if row.numbers else 0, row.seen) != row.seen:
            return []
    results = {
        number: f"{[sizes.get(n, 0) for n in range(max(sizes) + 1)]}[i]" if rows[0].numbers else str(sizes[0])
        for number, sizes in by_sample.items()
    }
    formula = for_seen_sizes(observations, results, model, ignored)
    return [formula] if formula else []


def for_seen_sizes(
    observations: Observations, results: Mapping[int, str], model: Draft, ignored: re.Pattern[str]
) -> str | None:
    """A formula that has each result only for the very sizes of its sample, and is unknown for any others."""
    branches: dict[str, str] = {}
    for number, result in results.items():
        values = {key: observations.values[number].get(key) for key in observations.values[number].model.fields}
        flat = observations.samples[number].flat
        values = {key: value for key, value in values.items() if key in flat or value is not UNKNOWN}
        sizes = {key: value for key, value in values.items() if _is_literal(value) and not ignored.search(key)}
        sizes = {key: value for key, value in flattened(sizes).items() if key != LABELS}
        if not any(map(is_size, sizes.values())):
            return None
        test = " and ".join(f"{key} == {value!r}" for key, value in sizes.items())
        name = next((name for name, text in model.terms.items() if text == test), f"{TERM}_{len(model.terms) + 1}")
        model.terms[name] = test
        if branches.setdefault(name, result) != result:
            return None
    return " else ".join([*(f"{result} if {name}" for name, result in branches.items()), "unknown"])


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, list) else type(value) in (int, float, bool, str)
