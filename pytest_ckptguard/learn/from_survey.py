"""Turn a survey of a builder into a model of a contract, and check it on configs that it has not seen."""

from functools import cache
from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Config, changed, counts_modules, is_key_of, keys_of
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.conventions import ASSUMED_EMPTY, usual_fields, usual_rules
from pytest_ckptguard.learn.defaults import add_defaults
from pytest_ckptguard.learn.differences import Subject, are_equal
from pytest_ckptguard.learn.entries import Draft, FieldEntry, Fields, TensorEntry
from pytest_ckptguard.learn.fit_conditions import candidate_tests, fit_condition
from pytest_ckptguard.learn.fit_sizes import fit_size
from pytest_ckptguard.learn.other_names import add_other_names
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.learn.survey.random_configs import random_samples
from pytest_ckptguard.learn.survey.record import LABELS, Survey, build
from pytest_ckptguard.learn.survey.steps import run_survey
from pytest_ckptguard.learn.task_heads import add_task_heads, add_ties, choose_prefix, sample_relatives
from pytest_ckptguard.learn.weaken import weaken
from pytest_ckptguard.validator.contract_config import ABSENT, stated
from pytest_ckptguard.validator.contract_format import stacks_of
from pytest_ckptguard.validator.formula import parse_formula

FRESH_CONFIGS = 20
_MAX_ROUNDS = 3
# transformers builds a model whose heads form no groups, though it could never run it.
_BROKEN_CONFIG = ("rules", "fields")


def learn_builder(builder: Builder, sample: Sample) -> tuple[Draft, int]:
    """The model, and how many fresh configs it was checked on. Raises CheckpointError if the builder cannot help."""
    prefix = choose_prefix(builder, sample.config)
    survey = run_survey(builder, sample.config)
    relatives = sample_relatives(survey)
    fresh: list[Sample] = []
    for _ in range(_MAX_ROUNDS):
        survey.samples += fresh
        samples = _distinct(survey)
        model = _fit(survey, samples, sample, prefix)
        if isinstance(builder, Architecture):
            add_task_heads(model, survey, relatives)
        add_ties(model, [*samples, *relatives])
        add_defaults(model, survey)
        if isinstance(builder, Architecture):
            model.fields["id2label"] = FieldEntry("list", default="['LABEL_0', 'LABEL_1']")
            model.fields[LABELS].default = "len(id2label)"
        fresh = _fresh_samples(survey)
        parsed = model.parsed()
        violations = [each.judged_by(parsed)[0] for each in fresh]
        if not any(found and found[0].section not in _BROKEN_CONFIG for found in violations):
            break
    weaken(model, [*fresh, *relatives, *filter(_is_usual, samples)], ignore=_BROKEN_CONFIG)
    add_other_names(model, survey)
    return model, len(fresh)


def _fit(survey: Survey, samples: list[Sample], sample: Sample, prefix: str) -> Draft:
    fields = _fields(survey, sample)
    observations = Observations(Draft(fields=fields).parsed(), samples)

    @cache  # most axes of a model share their rows with others
    def size(rows: tuple[Row, ...], causes: frozenset[str]) -> str | None:
        is_seen_again = len({row.sample for row in rows}) > 1 or len(samples) == 1
        return fit_size(observations, rows, fields, causes) if is_seen_again else None

    @cache
    def condition(rows: tuple[Row, ...], causes: frozenset[str], depth: int) -> str | None:
        return fit_condition(observations, rows, candidate_tests(fields, causes, depth))

    def causes(*subject: Any) -> frozenset[str]:
        return frozenset(survey.causes[Subject(*subject)])

    roles = observations.roles()
    stacks = dict.fromkeys(stack for role in roles for stack in stacks_of(role))
    fitted = {stack: size(observations.counts(stack), causes("count", stack)) for stack in stacks}
    model = Draft(fields=fields, prefix=prefix, counts={stack: count for stack, count in fitted.items() if count})
    dispensable = {role for each in samples for role in each.dispensable}
    for role in roles:
        rank = observations.rank(role)
        sizes = [size(observations.sizes(role, axis), causes("shape", role, axis)) for axis in range(rank)]
        # The chance that a feature is used in training decides nothing that a loader needs.
        deciding = frozenset(key for key in causes("presence", role) if type(survey.base.flat.get(key)) is not float)
        has_other_ranks = observations.has_other_ranks(role)
        if has_other_ranks:
            deciding |= causes("shape", role, rank) | causes("shape", role, rank - 1)
        if any(survey.types.get(key) == "number" for key in deciding):
            deciding |= frozenset(keys_of(fields, table.HIDDEN))  # a projection exists where a size differs from it
        when = condition(observations.presence(role, model.counts), deciding, len(stacks_of(role)))
        shape = None if has_other_ranks and "unknown" in (when or "") else [[text] if text else [] for text in sizes]
        model.tensors[role] = TensorEntry(shape, when, required=role not in dispensable)
    in_use = {key: field for key, field in fields.items() if key in survey.relevant or field.type == "size"}
    rules = usual_rules(sample, in_use if isinstance(survey.builder, Architecture) else fields)
    model.rules = [rule for rule in rules if _is_needed(rule, survey)]
    if isinstance(survey.builder, Architecture):
        model.model_types, model.architectures = [survey.builder.model_type], [survey.builder.name]
        model.assumes = survey.fixed | ASSUMED_EMPTY
    else:
        model.assumes = {key: [value] for key, value in survey.builder.identity().items()} | survey.fixed
    return model


def _distinct(survey: Survey) -> list[Sample]:
    """The survey's samples, without those that differ from an earlier one only in fields that change nothing."""
    by_values: dict[str, list[Sample]] = {}
    for sample in survey.samples:
        alike = by_values.setdefault(repr([sample.flat.get(key) for key in survey.relevant]), [])
        if not any(are_equal(sample, other) for other in alike):
            alike.append(sample)
    return [sample for alike in by_values.values() for sample in alike]


def _fields(survey: Survey, sample: Sample) -> Fields:
    # The usual names of fields have their usual meanings only in transformers.
    is_conventional = isinstance(survey.builder, Architecture)
    renamed = {survey.aliases.get(key, key): field for key, field in usual_fields([sample]).items()}
    usual = renamed | usual_fields([survey.start]) if is_conventional else {}
    fields: Fields = {}
    for key, kind in survey.types.items():
        field = fields[key] = usual.get(key) or FieldEntry("list" if kind.endswith("s") else kind)
        if kind == "numbers":
            field.type = "list"
            # A list may be as long as the layers are many by chance, as that of a front end's convolutions is.
            if field.length and build(survey, survey.start, {field.length: len(survey.start.flat[key]) + 1}):
                field.length = None
        # 0 and -1 mean "none" or "automatic" in some configs, so only the tensors can prove them wrong.
        is_index = "layer" in key and not counts_modules(key)
        if field.type == "number" and key in survey.relevant and not is_index and field.min is None:
            field.min = min(-1, int(survey.start.flat.get(key) or 0))
        if field.min is not None and is_key_of(key, *table.SIZES):
            field.type = "size"
        if key in survey.words:
            field.values = list(survey.words[key])
            field.closed = is_conventional and is_key_of(key, *table.PER_LAYER)
        if key in survey.meaningful_nulls:
            field.if_null = "None"
        field.aliases = [alias for alias, name in survey.aliases.items() if name == key and alias not in survey.types]
    return fields


def _is_needed(rule: str, survey: Survey) -> bool:
    """Whether a model that breaks a rule of division is broken. It is not if its tensors round the head size down."""
    whole, part = parse_formula(rule).names
    is_conventional = isinstance(survey.builder, Architecture)
    if not is_key_of(whole, table.HIDDEN):
        if is_conventional:
            return part in survey.relevant
        uneven = variations.repaired(survey.base.flat, {whole: 4, part: 2}, survey.rng) | {part: 3}
    elif is_conventional and part not in survey.relevant:
        return True
    else:
        uneven = variations.repaired(survey.base.flat, {part: 5}, survey.rng) | {whole: 5 * 2 * 4 + 2}
    return build(survey, survey.base, uneven) is None


def _fresh_samples(survey: Survey) -> list[Sample]:
    """New random models. Half are built from the config as it is saved, with some of its fields left out."""
    droppable = [key for key in survey.relevant if not counts_modules(key)]

    def as_published(config: Config) -> Config:
        saved = survey.builder.saved_config(config) or config
        dropped = [key for key in droppable if stated(saved, key) is not ABSENT and survey.rng.random() < 0.25]
        return changed(saved, dict.fromkeys(dropped, ABSENT))

    half = FRESH_CONFIGS // 2
    return random_samples(survey, half) + random_samples(survey, half, prepare=as_published)


def _is_usual(sample: Sample) -> bool:
    """transformers builds a model with a negative count too, but nobody saves one."""
    return not any(value == -1 and counts_modules(key) for key, value in sample.flat.items())
