"""Restate a model of a contract for a checkpoint that keeps its tensors elsewhere, stacks experts or adapts more."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from .contract_format import PLACEHOLDER, Dimension, Model, Role
from .formula import parse_formula
from .info import TensorInfo

# Steps of a name that libraries and wrappers add and drop around a part of a model.
_WRAPPERS = {"model", "language_model", "vision_model", "text_model", "module", "_orig_mod"}
_TOWER_STEP = re.compile(r"(?<=\.)(vision|text)_model\.")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_EXPERT = re.compile(r"(?P<layer>[^{]*\{i\})(?P<block>[^{]*)\.experts\.\{j\}\.(?P<name>\w+)\.(?P<kind>weight|bias)")
_LORA_MATRIX = re.compile(r"([^{}]+)\.lora_[AB]\.weight")
_USUAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_UNGATED_NAMES = {"up_proj": "fc1", "down_proj": "fc2"}


def moved_beginnings(model: Model, names: Iterable[str]) -> dict[str, str]:
    """For each part of the model that is stored under other wrappers, what its names begin with there.

    For example, ``{"language_model.model.layers.": "model.language_model.layers."}``.
    """
    declared = _by_bare_name(PLACEHOLDER.sub("0", pattern) for pattern in model.tensors)
    stored = _by_bare_name(names)
    pairs = ((_beginning(declared[key]), _beginning(stored[key])) for key in declared if key in stored)
    return {old: new for old, new in pairs if old != new}


def is_same_to_transformers(old: str, new: str) -> bool:
    """Whether two beginnings differ only by the step that transformers strips inside a CLIP or SigLIP tower."""
    return _TOWER_STEP.sub("", old) == _TOWER_STEP.sub("", new)


def with_every_adapted_module(model: Model, stored: Mapping[str, TensorInfo]) -> Model:
    """The model of a LoRA, with roles for the modules that the adapter which it was learned from left alone."""
    if model.assumes.get("peft_type") != ["LORA"] or "r" not in model.fields:
        return model
    rank, always = (parse_formula("r"),), parse_formula("True")
    known = {PLACEHOLDER.sub("0", pattern) for pattern in model.tensors}
    tensors = dict(model.tensors)
    for name, tensor in stored.items():
        match = _LORA_MATRIX.fullmatch(name)
        if match and len(tensor.shape) == 2 and _NUMBER.sub("0", name) not in known:
            first, second = (f"{match[1]}.lora_{half}.weight" for half in "AB")
            tensors[first] = Role((rank, ()), always, False, {}, needed_with=second)
            tensors[second] = Role(((), rank), always, False, {}, needed_with=first)
    return replace(model, tensors=tensors)


def with_stacked_experts(model: Model, names: Iterable[str]) -> Model:
    """The model with one role for all the experts of a layer, wherever the names show such a tensor.

    MLX stacks each projection under ``switch_mlp``. transformers also joins the gate to the up projection.
    """
    endings = {_NUMBER.split(name, 1)[-1] for name in names}
    tensors: dict[str, Role] = {}
    for pattern, role in model.tensors.items():
        match = _EXPERT.fullmatch(pattern)
        count = model.counts.get(f"{match['layer']}{match['block']}.experts.{{j}}") if match else None
        formulas = [role.when, *role.size_formulas]
        if match and count and role.shape and not any("j" in formula.names for formula in formulas):
            forms = _stacked_forms(match, role.shape)
            ending, shape = next((form for form in forms if form[0] in endings), ("", ()))
            if ending:
                tensors[match["layer"] + ending] = replace(role, shape=((count,), *shape))
                continue
        tensors[pattern] = role
    counts = {stack: count for stack, count in model.counts.items() if any(name.startswith(stack) for name in tensors)}
    return replace(model, tensors=tensors, counts=counts)


def _stacked_forms(expert: re.Match[str], shape: tuple[Dimension, ...]) -> Iterator[tuple[str, tuple[Dimension, ...]]]:
    """What may follow the layer's number in the name of the stack, each with the shape of one expert's share."""
    block, kind, name = expert["block"], expert["kind"], _USUAL_NAMES.get(expert["name"], expert["name"])
    for stored in (name, _UNGATED_NAMES.get(name, name)):
        yield f"{block}.switch_mlp.{stored}.{kind}", shape
    if kind == "weight" and name == "down_proj":
        yield f"{block}.experts.down_proj", shape
    elif kind == "weight" and name in ("gate_proj", "up_proj"):
        doubled = tuple(parse_formula(f"2 * ({formula.text})") for formula in shape[0])
        yield f"{block}.experts.gate_up_proj", (doubled, *shape[1:])


def _by_bare_name(names: Iterable[str]) -> dict[tuple[str, ...], str]:
    """Each role by its steps without the wrappers. Roles that only their wrappers tell apart are left out."""
    roles = {_NUMBER.sub("0", name) for name in names}
    keys = {role: tuple(step for step in role.split(".") if step not in _WRAPPERS) for role in sorted(roles)}
    uses = Counter(keys.values())
    return {key: role for role, key in keys.items() if uses[key] == 1}


def _beginning(role: str) -> str:
    """The name up to its first number, or else up to its last step."""
    number = _NUMBER.search(role)
    return role[: number.start()] if number else role[: role.rfind(".") + 1] or role
