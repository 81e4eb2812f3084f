"""Fit a builder's model to checkpoints that store it under names or a ``model_type`` that the builder does not have."""

import copy
from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.entries import Draft, names_in
from pytest_ckptguard.validator.contract_format import stacks_of
from pytest_ckptguard.validator.contract_tensors import find_prefix, outer_prefix


def stored_prefix(model: Draft, sample: Sample) -> str:
    return find_prefix(model.parsed(), sample.weights.tensors)[0]


def has_other_names(model: Draft, sample: Sample) -> bool:
    """Whether the sample names its tensors in a way that the builder does not."""
    if sample.is_quantised or not sample.roles:
        return False
    unchecked = sample.judged_by(model.parsed())[1]
    absent = [item for item in unchecked if item.tensor and item.tensor not in sample.weights.tensors]
    return bool(absent) or stored_prefix(model, sample) not in (model.prefix, "")


def as_stored(model: Draft, samples: Sequence[Sample]) -> Draft:
    """A copy of the model with only the roles that the samples have, under their prefix."""
    result = copy.deepcopy(model)
    declared, prefix = model.prefix, stored_prefix(model, samples[0])
    stored = {role for sample in samples for role in sample.roles}
    outer = outer_prefix(declared, prefix) or ""

    def rename(name: str) -> str:
        moved = prefix + name.removeprefix(declared) if name.startswith(declared) else outer + name
        # PEFT keeps the tensors of a module that it has wrapped one step further in.
        module, _, last = moved.rpartition(".")
        return f"{module}.base_layer.{last}" if last and f"{module}.base_layer.weight" in stored else moved

    # A bias that the samples' flags switch off would lie beside its weight.
    kept = {
        role: rename(role)
        for role in model.tensors
        if not stored or rename(role) in stored or rename(role).removesuffix(".bias") + ".weight" in stored
    }
    result.tensors = {name: result.tensors[role] for role, name in kept.items()}
    for entry in result.tensors.values():
        entry.tied_to = {rename(role): condition for role, condition in entry.tied_to.items()}
    stacks = {stack for role in kept for stack in stacks_of(role)}
    result.counts = {rename(stack): count for stack, count in model.counts.items() if stack in stacks}
    groups = [[rename(module) for module in group] for group in model.optional]
    result.optional = [group for group in groups if any(name.startswith(tuple(group)) for name in kept.values())]
    result.prefix = prefix
    if any(role != name for role, name in kept.items()):
        result.other_names = []
    if samples[0].config.get("model_type") not in (None, *model.model_types):
        _make_foreign(result, samples[0])
    return result


def _make_foreign(model: Draft, sample: Sample) -> None:
    """Another model type has defaults of its own. Those stay that follow from other fields or that the sample uses."""
    model.model_types = [sample.config["model_type"]]
    for name, field in model.fields.items():
        if any(sample.flat.get(key) is not None for key in (name, *field.aliases)):
            field.default = field.default if names_in(field.default) else None
            field.if_null = field.if_null if names_in(field.if_null) else None
