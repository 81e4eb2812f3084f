"""The order of a survey's steps.

A survey changes one field at a time, so that a changed tensor names its cause. A change that brings other tensors,
such as a flag for a gated layer, starts another round from there. Configs with many random changes come last.
"""

from typing import Any

from pytest_ckptguard.checkpoints.builders.builder import Builder
from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.project_builder import ProjectBuilder
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.survey.numbers import try_limits, vary_numbers
from pytest_ckptguard.learn.survey.options import vary_options
from pytest_ckptguard.learn.survey.random_configs import edge_samples, random_samples, try_large_models
from pytest_ckptguard.learn.survey.record import Survey, fix
from pytest_ckptguard.learn.survey.start import (
    add_undeclared_keys,
    fill_nulls,
    start_survey,
    try_other_keys,
    try_other_lists,
)

_MAX_ROUNDS = 8
_RANDOM_CONFIGS = 16
_MORE_FOR_A_ROUND = 2


def run_survey(builder: Builder, config: Config) -> Survey:
    """Survey a builder, from a config that it takes. Raises CheckpointError if it does not."""
    survey = start_survey(builder, config)
    add_undeclared_keys(survey)
    try_other_lists(survey)
    try_other_keys(survey)
    fill_nulls(survey)
    _first_round(survey)
    _further_rounds(survey)
    for key in survey.keys("number", "numbers"):
        if key not in survey.varied or key in survey.far_reaching:
            own, last = survey.start.flat.get(key), survey.base.flat.get(key)
            fix(survey, key, [last] if own == last else [own, last])
    if isinstance(builder, ProjectBuilder):  # a library has published sizes as its defaults
        try_large_models(survey)
    survey.samples += random_samples(survey, _RANDOM_CONFIGS + _MORE_FOR_A_ROUND * len(survey.bases))
    survey.samples += edge_samples(survey)
    return survey


def _first_round(survey: Survey) -> None:
    vary_options(survey, survey.base, may_advance=True)
    survey.base = vary_numbers(survey, survey.base)
    survey.bases.append(survey.base)
    vary_options(survey, survey.base, may_advance=False)
    try_limits(survey)


def _further_rounds(survey: Survey) -> None:
    """One round from each model that has new tensors, or new values of the options that shape them."""
    explored = set(survey.base.roles)
    settings = {_shaping_options(survey, survey.base)}
    while survey.pending and len(survey.bases) < _MAX_ROUNDS:
        variant = survey.pending.pop(0)
        options = _shaping_options(survey, variant)
        if variant.roles.keys() - explored or options not in settings:
            explored |= variant.roles.keys()
            settings.add(options)
            survey.bases.append(variant)
            vary_numbers(survey, variant)
            vary_options(survey, variant, may_advance=False)
            try_limits(survey)


def _shaping_options(survey: Survey, sample: Sample) -> frozenset[tuple[str, Any]]:
    """The sample's flags and words that change the shape of a tensor, and not only whether it exists."""
    keys = {key for subject, keys in survey.causes.items() if subject.kind in ("shape", "count") for key in keys}
    return frozenset((key, sample.flat.get(key)) for key in keys if survey.types.get(key) in ("flag", "word"))
