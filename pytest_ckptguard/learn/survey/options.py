"""The step of a survey that flips each flag and tries each word."""

from typing import Any

from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.differences import are_equal, shapes_agree
from pytest_ckptguard.learn.survey.record import UNKNOWN_WORD, Survey, build, fix, step, suspects

_MAX_WORDS = 10


def vary_options(survey: Survey, base: Sample, may_advance: bool) -> None:
    """Flip each flag and try each word. With ``may_advance``, keep a change that only adds tensors."""
    flags = survey.keys("flag")
    if not may_advance:
        flags = suspects(survey, base, {key: not base.flat.get(key) for key in flags})
    trials: list[Config] = [{key: not base.flat.get(key)} for key in flags]
    for key, kind in survey.types.items():
        if kind in ("word", "words") and key not in survey.words:
            _try_words(survey, base, key)
        if kind == "word" and key in survey.relevant:
            trials += [{key: word} for word in survey.words[key] if word != base.flat[key]]
        elif kind == "words" and key in survey.relevant and not may_advance:
            trials += [{key: _ending_with(base.flat[key], word)} for word in survey.words[key]]
    for changes in trials:
        after = step(survey, base, changes)
        if after is None and may_advance and changes.keys() <= set(flags):
            after = _flip_with_another(survey, base, changes, flags)
        if after is None or are_equal(after, base):
            continue
        if not may_advance:
            survey.pending.append(after)
        elif after.roles.keys() > base.roles.keys() and shapes_agree(after, base):
            survey.base = base = after
    for key in sorted(survey.far_reaching.intersection(survey.keys("flag", "word"))):
        fix(survey, key, survey.words.get(key) or [survey.base.flat[key]])
        if key not in survey.words:
            del survey.types[key]


def _flip_with_another(survey: Survey, base: Sample, flip: Config, flags: list[str]) -> Sample | None:
    """Flip a flag that needs another, as attention to an encoder needs a decoder."""
    for other in flags:
        prepared = None if other in flip else build(survey, base, {other: not base.flat.get(other)})
        after = prepared and step(survey, prepared, flip)
        if after:
            return after
    return None


def _try_words(survey: Survey, base: Sample, key: str) -> None:
    builder, value, is_single = survey.builder, base.flat[key], survey.types[key] == "word"
    unknown = UNKNOWN_WORD
    if is_single:
        own, candidates = [value], builder.words_near(base.config, key.rpartition(".")[2])[:_MAX_WORDS]
    elif isinstance(value, str):
        own, candidates = list(value), [word for word in builder.words_near(base.config, "") if len(word) == 1]
        unknown = "?"
    else:
        default = builder.value_in_effect({}, key)
        own, candidates = value, builder.layer_kinds(base.config) + (default if isinstance(default, list) else [])
    words = survey.words[key] = list(dict.fromkeys(own))

    def with_word(word: str) -> Config:
        return {key: word if is_single else _ending_with(value, word)}

    for word in dict.fromkeys(candidates):
        if word not in words and step(survey, base, with_word(word)):
            words.append(word)
    built = build(survey, base, with_word(unknown))
    is_activation = isinstance(builder, Architecture) and value in builder.activations
    if built and not are_equal(built, base):
        survey.relevant.setdefault(key, base)
    elif built is None and is_single and not is_activation:
        fix(survey, key, list(words))  # the code tells words apart, and may know more than these
    if not is_single:
        step(survey, base, {key: value[::-1]})


def _ending_with(entries: Any, word: str) -> Any:
    return entries[:-1] + (word if isinstance(entries, str) else [word])
