"""The last steps of a survey, which change many fields at once."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Config, changed, counts_modules, flattened, is_size
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.survey.record import DERIVED, LABELS, Survey, build, lists_of_one_length, step
from pytest_ckptguard.validator.contract_config import ABSENT

_LARGEST_COUNT = 16  # a larger number is taken for a width
_WIDTH = re.compile(r"(hidden|embed|embedding|intermediate|proj|projection)_(sizes?|dims?)$|_channels$")
_EQUAL_WIDTH = 240
_MANY_LAYERS = 37
_LARGE_WIDTH = 1100  # a builder may allocate its tensors


def random_samples(
    survey: Survey, count: int, builder: Builder | None = None, prepare: Callable[[Config], Config] = dict
) -> list[Sample]:
    """Models with many fields changed at once. Where the builder refuses one, fewer are changed."""
    samples = []
    for number in range(count):
        base = survey.bases[number % len(survey.bases)]
        for share in (1.0, 1.0, 0.7, 0.5, 0.3, 0.2, 0.1):
            changes = _random(survey, base, share, has_equal_widths=number % 6 == 5)
            built = (builder or survey.builder).build(prepare(changed(base.config, changes)))
            if built:
                samples.append(built)
                break
    return samples


def edge_samples(survey: Survey) -> Iterator[Sample]:
    """The default model, a deep one, one with the default widths, and one with equal widths."""
    base = survey.base
    widths = [key for key in survey.relevant if survey.types.get(key) in ("number", "numbers")]
    defaults = survey.builder.saved_config({}) or {}
    if LABELS in survey.types:
        defaults = changed(defaults, {**dict.fromkeys(DERIVED, ABSENT), LABELS: 2})
    usual = flattened(defaults)
    if defaults and all(usual.get(key) in values for key, values in survey.fixed.items()):
        yield from filter(None, [survey.builder.build(changed(defaults, variations.shrunk(defaults)))])
    published = {key: usual[key] for key in widths if usual.get(key) is not None and not counts_modules(key)}
    equal = {key: _with_equal_widths(key, base.flat.get(key)) for key in widths if _WIDTH.search(key)}
    for changes in (variations.shrunk(base.config, layers=13), published, equal):
        changes = variations.repaired(base.flat, variations.with_lists_resized(base.flat, changes), survey.rng)
        yield from filter(None, [build(survey, base, changes)])


def try_large_models(survey: Survey) -> None:
    """Build a deep model, and give each width a value as published models have. That shows caps and padding."""
    base = survey.base
    numbers = {key: base.flat.get(key, 0) for key in survey.keys("number") if key not in survey.fixed}
    sizes = {key: size for key, size in numbers.items() if is_size(size) and not counts_modules(key)}
    widths = {key: size for key, size in sizes.items() if size > variations.SMALL}
    for key, size in widths.items():
        step(survey, base, {key: size * (_LARGE_WIDTH // size + 1)})  # a multiple keeps the divisors
    doubled = {key: 2 * size for key, size in widths.items() if key in survey.relevant}
    survey.samples += filter(None, [build(survey, base, variations.shrunk(base.config, _MANY_LAYERS) | doubled)])


def _random(survey: Survey, base: Sample, share: float, has_equal_widths: bool) -> Config:
    """New values for this share of the fields. Equal widths show the projections that exist only between others."""
    rng = survey.rng
    changes: Config = {}
    for key, kind in survey.types.items():
        value = base.flat.get(key)
        if (key in survey.fixed and kind != "word") or value is None or (key != LABELS and rng.random() > share):
            continue
        if kind == "flag" and key in survey.relevant:
            changes[key] = rng.random() < 0.5
        elif kind == "word" and key in survey.relevant:
            changes[key] = rng.choice(survey.words[key])
        elif kind == "words":
            entries = rng.choices(survey.words[key], k=len(value))
            changes[key] = "".join(entries) if isinstance(value, str) else entries
        elif kind in ("number", "numbers") and (key in survey.relevant or key == LABELS or share == 1):
            values = list(variations.other_values(key, value, base.flat, rng))
            changes[key] = values[0] if share == 1 or len(values) == 1 else values[1]
            if has_equal_widths:
                changes[key] = _with_equal_widths(key, changes[key])
    for keys in lists_of_one_length(survey, base.flat) if share > 0.5 else ():
        length = rng.randint(1, 5)
        values_now = {**base.flat, **changes}
        changes.update({key: (values_now[key] * length)[:length] for key in keys})
    return variations.repaired(base.flat, variations.with_lists_resized(base.flat, changes), rng)


def _with_equal_widths(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_with_equal_widths(key, entry) for entry in value]
    is_width = type(value) is int and (value > _LARGEST_COUNT or (value > 0 and _WIDTH.search(key)))
    return _EQUAL_WIDTH if is_width else value
