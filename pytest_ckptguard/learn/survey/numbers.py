"""The steps of a survey that give each number, and each list of numbers, other values."""

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.configs import (
    HEAD_COUNTS,
    counts_inner_modules,
    counts_modules,
    is_key_of,
    is_size,
    keys_of,
    parent_of,
)
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.differences import are_equal
from pytest_ckptguard.learn.survey.record import (
    Survey,
    build,
    is_null_a_kind,
    lists_of_one_length,
    step,
    suspects,
    vary,
)


def vary_numbers(survey: Survey, base: Sample) -> Sample:
    """Give each number another value in turn, and return a model in which no two sizes are equal by habit."""
    keys = [key for key in survey.keys("number", "numbers") if key not in survey.fixed]
    if survey.bases:
        idle = [key for key in keys if key not in survey.relevant and key in survey.varied]
        doubled = {key: (base.flat.get(key) or 3) * 2 for key in idle if survey.types[key] == "number"}
        keys = [key for key in keys if key in survey.relevant] + suspects(survey, base, doubled)
    for key in keys:
        value = base.flat.get(key)
        if value is None and key in survey.tried_at_limits:
            continue
        after = vary(survey, base, key, variations.other_values(key, value, base.flat, survey.rng))
        after = after or _vary_in_pairs(survey, base, key)
        if type(value) is float:
            step(survey, base, {key: 0.0})
        if after is None or are_equal(after, base):
            continue
        if value is None and is_null_a_kind(survey, base, key, after):
            survey.meaningful_nulls.add(key)
        if after.roles.keys() > base.roles.keys() and not survey.bases:
            return vary_numbers(survey, after)
        if after.roles.keys() == base.roles.keys() and not counts_inner_modules(key):
            base = after
        elif after.roles.keys() - base.roles.keys():
            survey.pending.append(after)
    _vary_lengths(survey, base)
    return base


def try_limits(survey: Survey) -> None:
    """Try the values that often mean "none" or "as the hidden size": 0, -1, null and that size."""
    for key in [key for key in survey.relevant if survey.types.get(key) == "number"]:
        base = survey.relevant[key] if survey.bases[-1].flat.get(key) is None else survey.bases[-1]
        value = base.flat.get(key)
        is_positive = is_key_of(key, table.HIDDEN, table.LAYERS, table.VOCABULARY, table.HEAD_SIZE)
        if type(value) is float or is_positive or counts_inner_modules(key) or key in survey.tried_at_limits:
            continue
        survey.tried_at_limits.add(key)
        limits = (0, -1, 1, 2) if key in survey.meaningful_nulls else (0, -1, 1)
        trials = [step(survey, base, {key: limit}) for limit in limits]
        hidden = keys_of(base.flat, table.HIDDEN, scope=parent_of(key))
        if hidden and not counts_modules(key) and not is_key_of(key, *HEAD_COUNTS, table.KV_HEADS):
            step(survey, base, {key: base.flat[hidden[0]]})
        null = build(survey, base, {key: None})
        if null and is_null_a_kind(survey, null, key, base):
            survey.meaningful_nulls.add(key)
            survey.pending += filter(None, [step(survey, base, {key: None})])
        survey.pending += [each for each in trials if each and each.roles.keys() - base.roles.keys()]


def _vary_in_pairs(survey: Survey, base: Sample, key: str) -> Sample | None:
    """Double a size together with another, for a model that holds the two to a ratio or to a product."""
    if not is_size(base.flat.get(key)):
        return None
    for other, value in base.flat.items():
        if other != key and survey.types.get(other) == "number" and is_size(value):
            for partner in (value * 2, value // 2):
                after = step(survey, base, {key: base.flat[key] * 2, other: partner}) if partner else None
                if after:
                    survey.varied.add(key)
                    return after
    return None


def _vary_lengths(survey: Survey, base: Sample) -> None:
    """Lengthen the lists that no field counts, such as the depths of a model's stages."""
    for keys in lists_of_one_length(survey, base.flat):
        if any(key in survey.relevant for key in keys):
            step(survey, base, {key: base.flat[key] + base.flat[key][-1:] for key in keys})
