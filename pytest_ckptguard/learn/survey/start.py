"""The first steps of a survey: build the family's own model, and find its fields with their types."""

from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import (
    Config,
    changed,
    flattened,
    is_size,
    keys_of,
    leaves,
    parent_of,
    per_layer_keys,
)
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.learn.differences import are_equal
from pytest_ckptguard.learn.survey.record import (
    DERIVED,
    LABELS,
    UNKNOWN_WORD,
    Survey,
    build,
    fix,
    is_null_a_kind,
    step,
    suspects,
    vary,
)
from pytest_ckptguard.validator.contract_config import ABSENT, stated


def start_survey(builder: Builder, config: Config) -> Survey:
    """A record with the first model in it. Raises CheckpointError if the builder refuses the config."""
    saved = builder.saved_config(config)
    if saved is None:
        raise CheckpointError(f"{builder.name} refuses its config ({builder.last_error})")
    aliases = builder.aliases(config)
    unsaved = {key: value for key, value in flattened(config).items() if stated(saved, key) is ABSENT}
    for key, value in unsaved.items():
        is_alias = key in aliases or (is_size(value) and _find_alias(builder, aliases, saved, key))
        if not is_alias and "." not in key and _is_shaping(key) and isinstance(builder, Architecture):
            saved[key] = value
    if isinstance(builder, Architecture):
        saved = _for_any_size(saved, config)
    sample = builder.build(changed(saved, variations.shrunk(saved))) or builder.build(saved)
    if sample is None:
        raise CheckpointError(f"{builder.name} cannot be built for its config ({builder.last_error})")
    survey = Survey(builder, sample, sample, aliases, samples=[sample])
    for key, value in sample.flat.items():
        kind = _type_of(key, value, sample.flat)
        if kind and key not in builder.identity():
            survey.types[key] = kind
        elif "." in key and key.endswith(".model_type"):
            fix(survey, key, [value])
    return survey


def add_undeclared_keys(survey: Survey) -> None:
    """Add the keys that the builder's code looks for, and the config lacks."""
    config = survey.base.config
    for key in survey.builder.undeclared_keys(config):
        is_known = key in survey.aliases or stated(config, key) is not ABSENT
        if not is_known and _is_shaping(key) and not _find_alias(survey.builder, survey.aliases, config, key):
            survey.types[key] = "null"


def try_other_lists(survey: Survey) -> None:
    """A list of words or of lists is not varied. It must stay as it is, unless it proves to change nothing."""
    for key, value in survey.base.flat.items():
        if key in survey.types or key.endswith(DERIVED) or not isinstance(value, list):
            continue
        if not _is_shaping(key) or variations.is_runs(value):
            continue
        others = [value[:-1], value + value[-1:], value[::-1], [UNKNOWN_WORD] * len(value)]
        built = [build(survey, survey.base, {key: other}) for other in others]
        is_refusing = isinstance(value[0], str) and built[-1] is None
        if is_refusing or not all(are_equal(each, survey.base) for each in built if each):
            fix(survey, key, [value])


def try_other_keys(survey: Survey) -> None:
    """A key that no formula can spell, or that seems to be about the text, must stay as it is if it shapes a tensor."""
    others = {key: value for key, value in leaves(survey.base.config) if key not in survey.base.flat}
    changes: Config = {key: not value for key, value in others.items() if type(value) is bool}
    changes |= {key: 2 * value + 5 for key, value in others.items() if type(value) is int and "token_id" not in key}
    for key in suspects(survey, survey.base, changes):
        built = build(survey, survey.base, {key: changes[key]})
        if built and not are_equal(built, survey.base):
            fix(survey, key, [others[key]])


def fill_nulls(survey: Survey) -> None:
    """Find the type of each field that has no value, and give a value to those that change a tensor."""
    for key in survey.keys("null"):
        before = survey.base
        as_number = vary(survey, before, key, variations.other_values(key, None, before.flat, survey.rng))
        is_idle = as_number is not None and are_equal(as_number, before)
        # The code may take an absent flag for true.
        as_flag = step(survey, before, {key: not is_idle})
        if is_idle and as_flag and not are_equal(as_flag, before):
            survey.types[key] = "flag"
            survey.base = step(survey, before, {key: True}) or before
        elif not is_idle and as_flag and (as_number is None or are_equal(as_number, as_flag)):
            survey.types[key] = "flag"
            survey.base = step(survey, before, {key: False}) or before
        elif as_number:
            survey.types[key] = "number"
            if key in survey.relevant:
                survey.base = as_number
            if is_null_a_kind(survey, before, key, as_number):
                survey.meaningful_nulls.add(key)
                survey.pending.append(before)
        else:
            del survey.types[key]
        if key not in survey.types or (is_idle and key not in survey.relevant):
            _try_null_as_word(survey, key, is_idle)


def _try_null_as_word(survey: Survey, key: str, takes_numbers: bool) -> None:
    """A field that has no value may be a word. It must stay empty, unless it proves to change nothing."""
    words = survey.builder.words_near(survey.base.config, key.rpartition(".")[2])[:3]
    values = words if takes_numbers else (0.5, "tanh", *words)
    others = [build(survey, survey.base, {key: value}) for value in values]
    is_harmless = (takes_numbers or any(others)) and all(are_equal(other, survey.base) for other in others if other)
    if not is_harmless and _is_shaping(key):
        survey.types.pop(key, None)
        survey.fixed[key] = [None]


def _for_any_size(saved: Config, given: Config) -> Config:
    """A config of transformers without the values that would contradict other sizes."""
    if any(isinstance(value, str) for key, value in given.items() if key in per_layer_keys(given)):
        # The list that transformers makes of a pattern would take the pattern's place.
        saved = changed(saved, {key: ABSENT for key in keys_of(saved, *table.PER_LAYER) if key not in given})
    tokens = {key: 0 for key, value in leaves(saved) if key.endswith("_token_id") and is_size(value)}
    return changed(saved, {**dict.fromkeys(DERIVED, ABSENT), LABELS: 3, **tokens})


def _find_alias(builder: Builder, aliases: dict[str, str], config: Config, key: str) -> bool:
    """Whether a key is another name of a field, which then goes into ``aliases``."""
    flat = flattened(config)
    scope = parent_of(key)
    for value in (5040, 6, True, False, 0.37):
        saved = flattened(builder.saved_config(changed(config, {key: value})) or {})
        if key in saved:
            return False
        for name in saved:
            if repr(saved[name]) == repr(value) != repr(flat.get(name)) and name.startswith(scope):
                aliases[key] = name
                return True
    return False


def _is_shaping(key: str) -> bool:
    """RoPE's settings have several spellings, which transformers turns into each other, and they shape no weight."""
    return bool(flattened({key: 0})) and "rope" not in key


def _type_of(key: str, value: Any, flat: Config) -> str | None:
    if key.endswith("model_type") or ".rope_type" in key:
        return None
    if key in per_layer_keys(flat) and isinstance(value[0], str):
        return "words"
    if variations.is_number_list(value):
        return "numbers"
    return {bool: "flag", int: "number", float: "number", str: "word", type(None): "null"}.get(type(value))
