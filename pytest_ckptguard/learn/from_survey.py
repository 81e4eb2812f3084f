"""Turn a survey of an architecture into a model of a contract, and check it on configs that it has not seen."""

from functools import cache
from typing import Any

from pytest_ckptguard.checkpoints.builders import variations
from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.configs import Json, changed, counts_modules, flattened, keys_of, scope_of
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.conventions import ASSUMED_EMPTY, usual_fields, usual_rules
from pytest_ckptguard.learn.defaults import add_defaults
from pytest_ckptguard.learn.differences import Subject
from pytest_ckptguard.learn.fit_conditions import candidate_tests, fit_condition
from pytest_ckptguard.learn.fit_sizes import as_entry, fit_size
from pytest_ckptguard.learn.rows import Observations, Row
from pytest_ckptguard.learn.survey import Survey
from pytest_ckptguard.learn.task_heads import add_task_heads, add_ties, choose_prefix, sample_relatives
from pytest_ckptguard.learn.weaken import weaken
from pytest_ckptguard.validator.contract_config import ABSENT
from pytest_ckptguard.validator.contract_format import parse_model, stacks_of
from pytest_ckptguard.validator.formula import parse_formula

FRESH_CONFIGS = 20
_MAX_ROUNDS = 3
# transformers builds a model whose heads form no groups, though it could never run it.
_BROKEN_CONFIG = ("rules", "fields")


def learn_architecture(architecture: Architecture, sample: Sample) -> tuple[Json, int]:
    """The model, and how many fresh configs it was checked on. Raises CheckpointError if transformers cannot help."""
    prefix = choose_prefix(architecture, sample.config)
    survey = Survey(architecture, sample.config)
    survey.run()
    relatives = sample_relatives(survey)
    fresh: list[Sample] = []
    for _ in range(_MAX_ROUNDS):
        survey.samples += fresh
        model = _fit(survey, sample, prefix)
        add_task_heads(model, survey, relatives)
        add_ties(model, [*survey.samples, *relatives])
        add_defaults(model, survey)
        fresh = _fresh_samples(survey)
        parsed = parse_model(model)
        violations = [each.judged_by(parsed)[0] for each in fresh]
        if not any(found and found[0].section not in _BROKEN_CONFIG for found in violations):
            break
    weaken(model, [*fresh, *relatives, *filter(_is_usual, survey.samples)], ignore=_BROKEN_CONFIG)
    return model, len(fresh)


def _fit(survey: Survey, sample: Sample, prefix: str) -> Json:
    fields = _fields(survey, sample)
    model: Json = {"fields": fields}
    observations = Observations(parse_model(model), survey.samples)

    @cache  # most axes of a model share their rows with others
    def size(rows: tuple[Row, ...], causes: frozenset[str]) -> Any:
        return as_entry(fit_size(observations, rows, fields, causes))

    @cache
    def condition(rows: tuple[Row, ...], causes: frozenset[str], depth: int) -> str | None:
        return fit_condition(observations, rows, candidate_tests(fields, causes, depth))

    def causes(*subject: Any) -> frozenset[str]:
        return frozenset(survey.causes[Subject(*subject)])

    roles = observations.roles()
    stacks = dict.fromkeys(stack for role in roles for stack in stacks_of(role))
    counts = {stack: size(observations.counts(stack), causes("count", stack)) for stack in stacks}
    counts = {stack: count for stack, count in counts.items() if count is not None}
    tensors: Json = {}
    for role in roles:
        rank = observations.rank(role)
        shape = [size(observations.sizes(role, axis), causes("shape", role, axis)) for axis in range(rank)]
        tensors[role] = {"shape": shape}
        # The chance that a feature is used in training decides nothing that a loader needs.
        deciding = frozenset(key for key in causes("presence", role) if type(survey.base.flat.get(key)) is not float)
        has_other_ranks = observations.has_other_ranks(role)
        if has_other_ranks:
            deciding |= causes("shape", role, rank) | causes("shape", role, rank - 1)
        if any(survey.types.get(key) == "number" for key in deciding):
            deciding |= frozenset(keys_of(fields, table.HIDDEN))  # a projection exists where a size differs from it
        when = condition(observations.presence(role, counts), deciding, len(stacks_of(role)))
        if when:
            tensors[role]["when"] = when
        if has_other_ranks and "unknown" in (when or ""):
            tensors[role]["shape"] = None
        if any(role in each.dispensable for each in survey.samples):
            tensors[role]["required"] = False
    in_use = {key: field for key, field in fields.items() if key in survey.relevant or field["type"] == "size"}
    return {
        "model_types": [survey.architecture.model_type],
        "architectures": [survey.architecture.name],
        "assumes": {**survey.fixed, **ASSUMED_EMPTY},
        "fields": fields,
        "rules": [rule for rule in usual_rules(sample, in_use) if _is_needed(rule, survey)],
        "prefix": prefix,
        "counts": counts,
        "tensors": tensors,
    }


def _fields(survey: Survey, sample: Sample) -> Json:
    renamed = {survey.aliases.get(key, key): field for key, field in usual_fields([sample]).items()}
    usual = usual_fields([survey.start])
    fields: Json = {}
    for key, kind in survey.types.items():
        field = dict(usual.get(key) or renamed.get(key) or {"type": "list" if kind.endswith("s") else kind})
        if kind == "numbers":
            field["type"] = "list"
        # 0 and -1 mean "none" or "automatic" in some configs, so only the tensors can prove them wrong.
        is_index = "layer" in key and not counts_modules(key)
        if field["type"] == "number" and key in survey.relevant and not is_index:
            field.setdefault("min", min(-1, int(survey.start.flat.get(key) or 0)))
        if "min" in field and scope_of(key, *table.SIZES) is not None:
            field["type"] = "size"
        if key in survey.words:
            field["values"] = list(survey.words[key])
            if scope_of(key, *table.PER_LAYER) is not None:
                field["closed"] = True
        if key in survey.meaningful_nulls:
            field["if_null"] = "None"
        aliases = [alias for alias, name in survey.aliases.items() if name == key and alias not in survey.types]
        if aliases:
            field["aliases"] = aliases
        fields[key] = field
    return fields


def _is_needed(rule: str, survey: Survey) -> bool:
    """Whether a model that breaks a rule of division is broken. It is not if its tensors round the head size down."""
    whole, part = parse_formula(rule).names
    if not keys_of({whole: 0}, table.HIDDEN):
        return part in survey.relevant
    flat = survey.base.flat
    uneven = variations.repaired(flat, {part: 5}, survey.rng) | {whole: 5 * 2 * 4 + 2}
    return part not in survey.relevant or survey.architecture.build(changed(survey.base.config, uneven)) is None


def _fresh_samples(survey: Survey) -> list[Sample]:
    """New random models. Half are built from the config as it is saved, with some of its fields left out."""
    samples = survey.random_samples(FRESH_CONFIGS)
    droppable = [key for key in survey.relevant if not counts_modules(key)]
    for position in range(0, len(samples), 2):
        saved = survey.architecture.saved_config(samples[position].config) or samples[position].config
        dropped = [key for key in droppable if key in flattened(saved) and survey.rng.random() < 0.25]
        built = survey.architecture.build(changed(saved, dict.fromkeys(dropped, ABSENT)))
        samples[position] = built or samples[position]
    return samples


def _is_usual(sample: Sample) -> bool:
    """transformers builds a model with a negative count too, but nobody saves one."""
    return not any(value == -1 and counts_modules(key) for key, value in sample.flat.items())
