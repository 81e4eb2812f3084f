"""Give a model the other names that its library loads, such as those under which it was first published."""

from collections.abc import Mapping
from contextlib import suppress

from pytest_ckptguard.checkpoints.builders.samples import Sample, split_name
from pytest_ckptguard.learn.entries import Draft
from pytest_ckptguard.learn.survey.record import Survey
from pytest_ckptguard.validator.contract_format import INDICES, PLACEHOLDER, renamed
from pytest_ckptguard.validator.contract_tensors import find_prefix


def add_other_names(model: Draft, survey: Survey) -> None:
    """Fill the model's ``other_names``."""
    prefix = survey.builder.prefix
    by_naming: dict[int, dict[str, str]] = {}
    for base in survey.bases:
        with suppress(Exception):  # a conversion that transformers cannot reverse
            for number, names in enumerate(survey.builder.other_names(base.config)):
                pairs = ((split_name(prefix + old)[0], split_name(prefix + new)[0]) for old, new in names.items())
                by_naming.setdefault(number, {}).update(
                    (old, new) for old, new in pairs if old and PLACEHOLDER.findall(old) == PLACEHOLDER.findall(new)
                )
    for roles in by_naming.values():
        beginnings = _as_beginnings(roles)
        is_one_to_one = len({renamed(role, beginnings) for role in model.tensors}) == len(model.tensors)
        if beginnings and is_one_to_one and beginnings not in model.other_names:
            model.other_names.append(beginnings)


def in_own_names(model: Draft, sample: Sample) -> Sample:
    """The sample under the model's own names, if it is stored under one of the model's other namings."""
    if not model.other_names:
        return sample
    namings = model.namings()
    stored = max(namings, key=lambda naming: find_prefix(naming, sample.weights.tensors)[1])
    if stored is namings[0]:
        return sample
    own_roles = dict(zip(stored.tensors, model.tensors, strict=True))

    def own_name(name: str) -> str:
        role, numbers = split_name(name)
        return own_roles[role].format(**dict(zip(INDICES, numbers, strict=False))) if role in own_roles else name

    return sample.with_prefix(stored.prefix, find_prefix(stored, sample.weights.tensors)[0]).with_names(own_name)


def _as_beginnings(roles: Mapping[str, str]) -> dict[str, str]:
    """The shortest beginnings of names that must be replaced to turn each role into the other."""
    beginnings: dict[str, str] = {}
    for old, new in roles.items():
        if renamed(old, beginnings) == new:
            continue
        # Cut the common ending off, a whole step at a time, as far as all other names with that beginning agree.
        for length in [*(place + 1 for place, letter in enumerate(old) if letter == "."), len(old)]:
            start, ending = old[:length], old[length:]
            other = new.removesuffix(ending)
            is_cut = new.endswith(ending) and (not ending or other[-1:] in ("", "."))
            trial = beginnings | {start: other}
            if is_cut and all(renamed(role, trial) == roles[role] for role in roles if role.startswith(start)):
                beginnings = trial
                break
    return beginnings
