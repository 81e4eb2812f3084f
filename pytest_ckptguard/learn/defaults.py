"""Find what a builder takes for a field that a config leaves out, or sets to null."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

from pytest_ckptguard.checkpoints.builders.configs import changed, counts_modules
from pytest_ckptguard.checkpoints.builders.samples import Sample, split_name
from pytest_ckptguard.learn.entries import Draft, Fields, names_in
from pytest_ckptguard.learn.survey.random_configs import random_samples
from pytest_ckptguard.learn.survey.record import LABELS, Survey, build
from pytest_ckptguard.validator.contract_config import ABSENT
from pytest_ckptguard.validator.contract_format import Model
from pytest_ckptguard.validator.formula import UNKNOWN, parse_formula

_UNKNOWN = "unknown"
_REFUSED = "refused"
_MAX_OPERANDS = 16


def add_defaults(model: Draft, survey: Survey) -> None:
    """Give each field of the model its ``default``, and its ``if_null`` where that differs."""
    fields = model.fields
    parsed = model.parsed()
    randoms = random_samples(survey, 3)
    pending = [key for key in fields if key in survey.relevant and key != LABELS]
    pending += [name for name in names_in(*model.rules) if name not in pending]
    for key in pending:
        field = fields[key]
        search = _Search(survey, _part_sized_by(key, model, parsed), fields, key, randoms)
        default = search.formula_for(ABSENT)
        null = search.formula_for(None) if field.is_number else _REFUSED
        field.default = None if default == _UNKNOWN else default
        field.if_null = None if null in (default, _REFUSED) else null
        pending += [name for name in names_in(field.default, field.if_null) if name not in pending]


def _part_sized_by(key: str, model: Draft, parsed: Model) -> Model:
    """Only the roles that a field can tell apart, since a default is tried on them many times."""
    if key in names_in(*model.counts.values()):
        return parsed
    roles = {role: parsed.tensors[role] for role, entry in model.tensors.items() if key in entry.names}
    counts = {stack: count for stack, count in parsed.counts.items() if any(role.startswith(stack) for role in roles)}
    return replace(parsed, tensors=roles, counts=counts)


class _Search:
    """The search for the defaults of one field, over models that differ in all other fields."""

    def __init__(self, survey: Survey, model: Model, fields: Fields, key: str, randoms: list[Sample]) -> None:
        self._survey, self._model, self._fields, self._key = survey, model, fields, key
        self._samples = [*survey.bases[:3], *randoms]
        if not survey.builder.declares_default(survey.base.config, key):
            # A flag or a word may decide the default, so each of their values is tried once.
            options = [other for other, kind in survey.types.items() if kind in ("flag", "word") and other != key]
            self._samples += {
                (other, each.flat.get(other)): each for each in survey.samples for other in options
            }.values()
        self._samples = list(dict.fromkeys(self._samples))

    def formula_for(self, blank: Any) -> str:
        """The formula for the field where it is ``blank``: ABSENT or None."""
        builder = self._survey.builder
        configs = {sample: changed(sample.config, {self._key: blank}) for sample in self._samples}
        effects = {sample: builder.value_in_effect(config, self._key) for sample, config in configs.items()}
        if blank is ABSENT:
            # With every field at its default, the config is valid even if a default does not fit the other samples.
            usual = Sample("the defaults", builder.saved_config({}) or {}, self._samples[0].weights)
            effects[usual] = builder.value_in_effect({}, self._key) if usual.config else ABSENT
        effects = {sample: value for sample, value in effects.items() if value is not ABSENT}
        if not effects:
            return _UNKNOWN if blank is ABSENT else _REFUSED
        values = list(effects.values())
        if all(value is None for value in values):
            return "None" if self._key in self._survey.meaningful_nulls else self._from_shapes(blank)
        if values.count(values[0]) == len(values):
            # With few samples left, the builder has refused the others, and a constant may be a coincidence.
            is_constant = len(values) > 2 or builder.declares_default(self._survey.base.config, self._key)
            return repr(values[0]) if is_constant and not self._fields[self._key].length else _UNKNOWN
        if len(values) <= 2:
            return _UNKNOWN
        for text in self._candidates():
            if all(self._value(text, sample) == value for sample, value in effects.items()):
                return text
        return _UNKNOWN

    def _from_shapes(self, blank: Any) -> str:
        """The model's own code works the value out, so find the candidate that gives the tensors that it builds."""
        base = self._survey.base
        candidates = self._fitting(base, blank, list(self._candidates()))
        if not candidates:
            return _UNKNOWN
        # Under another value of an option, the code may work it out in another way.
        conditions = []
        for key in self._survey.keys("flag", "word"):
            value = base.flat.get(key)
            others = [each for each in self._survey.words.get(key, (False, True)) if each != value]
            is_free = key in self._survey.relevant and not _needs(self._fields, key, self._key)
            for other in others if is_free else ():
                if self._fitting(replace(base, config=changed(base.config, {key: other})), blank, candidates) == []:
                    conditions.append(f"{key} != {other!r}")
        condition = " and ".join(conditions)
        tested = 0
        for sample in [each for each in self._samples if self._value(condition or "True", each) is True][1:6]:
            fitting = self._fitting(sample, blank, candidates)
            if fitting is not None:
                candidates, tested = fitting, tested + 1
        if not tested or not 0 < len(candidates) < 4:
            return _UNKNOWN
        return f"{candidates[0]} if {condition} else unknown" if condition else candidates[0]

    def _fitting(self, sample: Sample, blank: Any, candidates: list[str]) -> list[str] | None:
        """The candidates that give the tensors of the sample with a blank field, or None if that shows nothing."""
        built = build(self._survey, sample, {self._key: blank}) if candidates else None
        if built is None:
            return None
        tensors = built.weights.tensors
        known = {name: tensors[name] for name in tensors if split_name(name)[0] in self._model.tensors}
        built = replace(built, weights=replace(built.weights, tensors=known))
        values = {text: self._value(text, sample) for text in candidates}
        if set(values.values()) == {UNKNOWN}:  # the sample leaves out the fields that the candidates need
            return None
        doubts = {value: self._doubts(built, value) for value in set(values.values()) - {UNKNOWN}}
        # A value such as 0 may leave the shapes unknown, so that they do not contradict it.
        fewest = min((count for count in doubts.values() if count is not None), default=-1)
        return [text for text in candidates if doubts.get(values[text]) == fewest]

    def _doubts(self, built: Sample, value: Any) -> int | None:
        """How many tensors are not judged if the field has this value, or None if they contradict it."""
        stating = replace(built, config=changed(built.config, {self._key: value}))
        violations, unchecked = stating.judged_by(self._model)
        problems = [violation for violation in violations if violation.section != "rules"]
        return None if problems or any("no such tensor" in item.reason for item in unchecked) else len(unchecked)

    def _value(self, text: str, sample: Sample) -> Any:
        return sample.values(self._model).evaluate(parse_formula(text))

    def _candidates(self) -> Iterator[str]:
        kind = self._fields[self._key].type
        keys = sorted(self._fields, key=lambda key: key not in self._survey.relevant)
        others = {key: self._fields[key] for key in keys if not _needs(self._fields, key, self._key)}
        if kind == "flag":
            yield from ("False", "True")
            for key, field in others.items():
                yield from (key, f"not {key}") if field.type == "flag" else ()
                yield from (f"{key} == {word!r}" for word in field.values or () if field.type == "word")
        elif kind in ("size", "number"):
            numbers = [key for key, field in others.items() if field.is_number and key != LABELS]
            yield from numbers
            yield from (f"len({key})" for key, field in others.items() if field.type == "list")
            stages = [key for key, field in others.items() if field.type == "list" and field.values is None]
            ends = [f"{key}[{end}]" for key in stages if key in self._survey.relevant for end in (0, -1)]
            yield from ends
            widths = [key for key in numbers if not counts_modules(key)][:_MAX_OPERANDS]
            yield from (f"{factor} * {key}" for key in ends for factor in (2, 4))
            yield from (f"{factor} * {key}" for key in widths for factor in (2, 3, 4))
            yield from (f"{top} // {bottom}" for top, bottom in permutations(widths, 2))
            yield from (f"{one} * {other}" for one, other in permutations(widths, 2) if one < other)
            yield from (f"{one} + {other}" for one, other in permutations(widths, 2) if one < other)


def _needs(fields: Fields, key: str, other: str) -> bool:
    """Whether the field ``key`` is the other one, or has a default that leads to it."""
    names = names_in(fields[key].default, fields[key].if_null)
    return key == other or any(_needs(fields, name, other) for name in names)
