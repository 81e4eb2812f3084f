"""Fit a model from transformers to checkpoints that store it under other names or another ``model_type``."""

import copy
from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.from_samples import add_roles, add_seen_sizes
from pytest_ckptguard.validator.contract_format import parse_model, stacks_of
from pytest_ckptguard.validator.contract_tensors import find_prefix, outer_prefix
from pytest_ckptguard.validator.formula import parse_formula


def stored_prefix(model: Json, sample: Sample) -> str:
    return find_prefix(parse_model(model), sample.weights.tensors)[0]


def has_other_names(model: Json, sample: Sample) -> bool:
    """Whether the sample names its tensors in a way that transformers does not save them."""
    if sample.is_quantised or not sample.roles:
        return False
    absent = [item for item in sample.judged_by(model)[1] if item.tensor and item.tensor not in sample.weights.tensors]
    return bool(absent) or stored_prefix(model, sample) not in (model["prefix"], "")


def renamed(model: Json, samples: Sequence[Sample]) -> Json:
    """A copy of the model with the roles that the samples have, under their names, and with the samples' others."""
    result = copy.deepcopy(model)
    declared, prefix = model["prefix"], stored_prefix(model, samples[0])
    stored = {role for sample in samples for role in sample.roles}
    outer = outer_prefix(declared, prefix) or ""

    def rename(name: str) -> str:
        return prefix + name.removeprefix(declared) if name.startswith(declared) else outer + name

    # A bias that the samples' flags switch off would lie beside its weight.
    kept = {
        role: rename(role)
        for role in model["tensors"]
        if not stored or rename(role) in stored or rename(role).removesuffix(".bias") + ".weight" in stored
    }
    result["tensors"] = {name: result["tensors"][role] for role, name in kept.items()}
    for entry in result["tensors"].values():
        if "tied_to" in entry:
            entry["tied_to"] = {rename(role): condition for role, condition in entry["tied_to"].items()}
    stacks = {stack for role in kept for stack in stacks_of(role)}
    result["counts"] = {rename(stack): count for stack, count in model["counts"].items() if stack in stacks}
    groups = [[rename(module) for module in group] for group in parse_model(model).optional]
    groups = [group for group in groups if any(name.startswith(tuple(group)) for name in kept.values())]
    result["optional"] = [group if len(group) > 1 else group[0] for group in groups]
    result["prefix"] = prefix
    if samples[0].config.get("model_type") not in (None, *model["model_types"]):
        _make_foreign(result, samples[0])
    add_seen_sizes(result, [sample for sample in samples if not sample.is_quantised])
    roles = [role for sample in samples if not sample.is_quantised for role in sample.unknown_roles(result)]
    add_roles(result, samples, list(dict.fromkeys(roles)))
    return result


def _make_foreign(model: Json, sample: Sample) -> None:
    """Another model type has defaults of its own. Those stay that follow from other fields or that the sample uses."""
    model["model_types"] = [sample.config["model_type"]]
    for name, field in model["fields"].items():
        is_stated = any(sample.flat.get(key) is not None for key in (name, *field.get("aliases", ())))
        for key in ("default", "if_null"):
            if is_stated and key in field and not parse_formula(str(field[key])).names:
                del field[key]
