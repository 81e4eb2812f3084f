"""Fit a builder's model to checkpoints that store it under names or a ``model_type`` that the builder does not have."""

import copy
from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.samples import Numbers, Sample, Shape
from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING, HEAD
from pytest_ckptguard.learn.entries import Draft, TensorEntry, names_in
from pytest_ckptguard.validator.contract_format import stacks_of
from pytest_ckptguard.validator.contract_tensors import find_prefix, outer_prefix

Shapes = dict[Numbers, Shape]


def stored_prefix(model: Draft, sample: Sample) -> str:
    """What the names of the model's body begin with in the sample."""
    return find_prefix(model.parsed(), sample.weights.tensors)[0]


def has_other_names(model: Draft, sample: Sample) -> bool:
    """Whether the sample names its tensors in a way that the builder does not."""
    if sample.is_quantised or not sample.roles:
        return False
    unchecked = sample.judged_by(model.parsed())[1]
    absent = [item for item in unchecked if item.tensor and item.tensor not in sample.weights.tensors]
    return bool(absent) or stored_prefix(model, sample) not in (model.prefix, "")


def as_stored(model: Draft, samples: Sequence[Sample], built: Sample | None) -> Draft:
    """A copy of the model with only the roles that the samples have, under their names.

    ``built`` is what the builder makes of the first sample's config.
    """
    result = copy.deepcopy(model)
    declared, prefix = model.prefix, stored_prefix(model, samples[0])
    stored = {role for sample in samples for role in sample.roles}
    outer = outer_prefix(declared, prefix) or ""

    def rename(name: str) -> str:
        return prefix + name.removeprefix(declared) if name.startswith(declared) else outer + name

    # A bias that the samples' flags switch off would lie beside its weight.
    kept = {
        role: rename(role)
        for role in model.tensors
        if not stored or rename(role) in stored or rename(role).removesuffix(".bias") + ".weight" in stored
    }
    result.tensors = {name: result.tensors[role] for role, name in kept.items()}
    absent = {role: shapes for role, shapes in (built.roles if built else {}).items() if role not in kept}
    names = {role: rename(role) for role in model.tensors}
    # The config names the builder's model, so each of its roles is stored under some name.
    strangers = {role: shapes for role, shapes in samples[0].roles.items() if role not in result.tensors}
    for role in strangers:
        rivals = [other for other in strangers if _kind(other, strangers[other]) == _kind(role, strangers[role])]
        matches = _matches(role, strangers[role], {each: absent[each] for each in absent if each in names}, names)
        # Sizes may coincide in one model, but tensors are fused only where their columns always agree.
        matches = [run for run in matches if len({str((model.tensors[each].shape or [])[1:]) for each in run}) == 1]
        if len(matches) >= len(rivals):
            result.tensors[role] = _one_of([[model.tensors[each] for each in match] for match in matches])
            if len(matches) == len(matches[0]) == 1:
                names[matches[0][0]] = role
    for entry in result.tensors.values():
        entry.tied_to = {names.get(role, role): condition for role, condition in entry.tied_to.items()}
    stacks = {stack for role in result.tensors for stack in stacks_of(role)}
    result.counts = {rename(stack): count for stack, count in model.counts.items() if rename(stack) in stacks}
    groups = [[rename(module) for module in group] for group in model.optional]
    result.optional = [group for group in groups if any(name.startswith(tuple(group)) for name in kept.values())]
    result.prefix = prefix
    if any(role != name for role, name in kept.items()):
        result.other_names = []
    if samples[0].config.get("model_type") not in (None, *model.model_types):
        _make_foreign(result, samples[0])
    return result


def _kind(role: str, shapes: Shapes) -> tuple[object, ...]:
    """What two names of one tensor have in common: their lists, their shapes, and whether they are at an end."""
    return stacks_of(role), shapes, bool(EMBEDDING.search(role)), bool(HEAD.search(role)), role.endswith("bias")


def _matches(role: str, shapes: Shapes, absent: dict[str, Shapes], names: dict[str, str]) -> list[list[str]]:
    """The absent roles that a stored one may be: each of the same kind, or else runs that are fused along the rows."""
    roles = list(absent)
    for length in (1, 2, 3):
        runs = [roles[start : start + length] for start in range(len(roles) - length + 1)]
        kinds = [_kind(names[run[0]], _fused([absent[each] for each in run])) for run in runs]
        matches = [run for run, kind in zip(runs, kinds, strict=True) if kind == _kind(role, shapes)]
        if matches:
            return matches
    return []


def _fused(parts: list[Shapes]) -> Shapes:
    """The shapes of these roles joined along their first axis, or none if they cannot be."""
    rests = [{numbers: shape[1:] for numbers, shape in part.items() if shape} for part in parts]
    if rests.count(rests[0]) < len(rests):
        return {}
    return {numbers: (sum(part[numbers][0] for part in parts), *rest) for numbers, rest in rests[0].items()}


def _one_of(matches: list[list[TensorEntry]]) -> TensorEntry:
    """An entry that takes the shape of any of these entries, or of any of these runs of fused entries."""
    entries = [entry for match in matches for entry in match]
    first = copy.deepcopy(entries[0])
    shapes = [[entry.shape or [] for entry in match] for match in matches]
    if not all(len(axis) == 1 for match in shapes for shape in match for axis in shape or [[]]):
        return TensorEntry(None, required=False)
    rows = [" + ".join(f"({shape[0][0]})" if len(match) > 1 else shape[0][0] for shape in match) for match in shapes]
    others = zip(*(match[0][1:] for match in shapes), strict=True)
    first.shape = [list(dict.fromkeys(axis)) for axis in (rows, *([size for (size,) in each] for each in others))]
    if any((entry.when, entry.required) != (first.when, first.required) for entry in entries):
        first.when, first.required = None, False
    return first


def _make_foreign(model: Draft, sample: Sample) -> None:
    """Another model type has defaults of its own. Those stay that follow from other fields or that the sample uses."""
    model.model_types = [sample.config["model_type"]]
    for name, field in model.fields.items():
        if any(sample.flat.get(key) is not None for key in (name, *field.aliases)):
            field.default = field.default if names_in(field.default) else None
            field.if_null = field.if_null if names_in(field.if_null) else None
