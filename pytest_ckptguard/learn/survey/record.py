"""The record that a survey fills, and the trials that all of its steps make."""

import random
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Config, changed, keys_of, parent_of, per_layer_keys
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.differences import Subject, are_equal, differences, shapes_agree
from pytest_ckptguard.validator.contract_config import ABSENT

LABELS = "num_labels"
UNKNOWN_WORD = "no_such_word"
# transformers makes these anew from the count of labels or of layers.
DERIVED = ("id2label", "label2id", "stage_names", "out_features", "out_indices")
# A change that brings more makes another model, which would take as long again to learn.
_MAX_NEW_ROLES = 64


@dataclass
class Survey:
    """What a builder built, and what each field was seen to do."""

    builder: Builder
    start: Sample  # the family's own model, with fewer layers
    base: Sample  # the model from which fields are changed
    aliases: dict[str, str]
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    bases: list[Sample] = field(default_factory=list)  # one for each round
    pending: list[Sample] = field(default_factory=list)  # models with other tensors, which may start a round
    samples: list[Sample] = field(default_factory=list)
    causes: dict[Subject, set[str]] = field(default_factory=lambda: defaultdict(set))
    relevant: dict[str, Sample] = field(default_factory=dict)  # the fields that change a tensor, and where they do
    types: dict[str, str] = field(default_factory=dict)  # flag, number, numbers, word or words, for each field
    words: dict[str, list[str]] = field(default_factory=dict)  # the values that were built, for words
    meaningful_nulls: set[str] = field(default_factory=set)  # the fields for which null selects other tensors
    fixed: dict[str, list[Any]] = field(default_factory=dict)  # the fields that cannot be varied, with safe values
    varied: set[str] = field(default_factory=set)  # the numbers for which the builder took another value
    tried_at_limits: set[str] = field(default_factory=set)
    far_reaching: set[str] = field(default_factory=set)  # the fields that make another model of it

    def keys(self, *types: str) -> list[str]:
        return [key for key, kind in self.types.items() if kind in types]


def build(survey: Survey, base: Sample, changes: Config) -> Sample | None:
    """Build a model with these changes, and note nothing."""
    return survey.builder.build(changed(base.config, changes))


def step(survey: Survey, before: Sample, changes: Config) -> Sample | None:
    """Build a model with these changes, and note what they did."""
    after = build(survey, before, variations.with_lists_resized(before.flat, changes))
    if after is None:
        return None
    if len(after.roles.keys() - before.roles.keys()) > _MAX_NEW_ROLES:
        survey.far_reaching.update(changes)
        return None
    survey.samples.append(after)
    for subject in differences(before, after):
        survey.causes[subject].update(changes)
        for key in changes:
            survey.relevant.setdefault(key, after)
    return after


def vary(survey: Survey, base: Sample, key: str, values: Iterable[Any]) -> Sample | None:
    """The first of the values that the builder takes, alone or with the sizes that must fit it."""
    for value in values:
        if value == base.flat.get(key):
            continue
        alone = {key: value}
        fitted = variations.repaired(base.flat, alone, survey.rng)
        after = step(survey, base, alone)
        if fitted != alone and fitted[key] != base.flat.get(key):
            after = step(survey, base, fitted)
        if after:
            survey.varied.add(key)
            return after
    return None


def suspects(survey: Survey, base: Sample, changes: Config) -> list[str]:
    """Which of these fields need a trial of their own. Those that have changed nothing so far get one for all."""
    idle = {key: value for key, value in changes.items() if key not in survey.relevant}
    built = build(survey, base, idle) if idle else base
    return [key for key in changes if key not in idle] if built and are_equal(built, base) else list(changes)


def fix(survey: Survey, key: str, values: list[Any]) -> None:
    """Note that a field must keep one of these values. It may be left out only if that comes to the same."""
    default = survey.builder.value_in_effect(changed(survey.base.config, {key: ABSENT}), key)
    if default is None:
        built = build(survey, survey.base, {key: ABSENT})
        may_be_absent = built is not None and are_equal(built, survey.base)
    else:
        may_be_absent = default in values
    survey.fixed[key] = [*values, None] if may_be_absent and None not in values else values


def is_null_a_kind(survey: Survey, null: Sample, key: str, other: Sample) -> bool:
    """Whether null selects other tensors than a number does, and does not just stand for the hidden size."""
    if null.roles.keys() == other.roles.keys():
        return False
    hidden = keys_of(null.flat, table.HIDDEN, scope=parent_of(key))
    as_hidden = build(survey, null, {key: null.flat[hidden[0]]}) if hidden else None
    return as_hidden is None or not are_equal(as_hidden, null) or shapes_agree(null, other)


def lists_of_one_length(survey: Survey, flat: Config) -> Iterable[list[str]]:
    """The lists that no field counts, grouped by length, since those of one length describe the same stages."""
    counted = {key for key, count in per_layer_keys(flat).items() if count}
    by_length = defaultdict(list)
    for key, value in flat.items():
        is_list = survey.types.get(key) in ("numbers", "words")
        if is_list and key not in counted and not variations.lists_layers(key, value):
            by_length[len(value)].append(key)
    return by_length.values()
