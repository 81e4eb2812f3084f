"""Add checks of the config's values that shape no tensor: activations, RoPE settings, epsilons and active experts."""

import re
from collections.abc import Sequence
from typing import Any

from pytest_ckptguard.checkpoints.builders.architecture import Architecture
from pytest_ckptguard.checkpoints.builders.configs import is_size, keys_of, leaves, parent_of
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.entries import Draft, FieldEntry

_ACTIVATION = re.compile(r"(^|[._])(act|act_fn|activation|activation_function|activation_fn)$")
_NOT_NEGATIVE = re.compile(r"(rope_theta|freq_base|norm\w*_eps(ilon)?|rope\w*(\.\w+)?\.factor)$")
_ROPE_SETTING = re.compile(r"((?:\w+\.)*?)(rope_theta$|rope_parameters\.|rope_scaling\.)")
_ACTIVE_EXPERTS = re.compile(r"(^|\.)(num_experts_per_tok(en)?|expert_used_count)$")
_NEED_A_FACTOR = ["linear", "dynamic", "llama3"]
# Published configs have these too, for code of their own or for earlier versions of transformers.
_OTHER_ACTIVATIONS = ("geglu", "gegelu", "identity", "none", "reglu", "squared_relu", "swiglu")
_OTHER_ROPE_TYPES = ("axial", "deepseek_yarn", "mrope", "none", "ntk", "su", "xdrope")
_GGUF_ROPE_TYPE = "rope.scaling.type"
_GGUF_ROPE_TYPES = ["none", "linear", "yarn", "longrope"]


def add_number_checks(model: Draft, samples: Sequence[Sample]) -> None:
    """What holds for any model, by the usual names of its fields."""
    fields, rules = model.fields, model.rules
    for sample in samples:
        values = _single_values(sample)
        for key, value in values.items():
            if _NOT_NEGATIVE.search(key) and type(value) in (int, float) and value > 0:
                field = fields.setdefault(key, FieldEntry("number"))
                field.min = 0 if field.min is None else field.min
            elif key == _GGUF_ROPE_TYPE and value in _GGUF_ROPE_TYPES:
                fields[key] = FieldEntry("word", values=list(_GGUF_ROPE_TYPES), closed=True)
            elif _ROPE_SETTING.match(key) and key.endswith("type") and value in _NEED_A_FACTOR:
                factor = f"{key.rpartition('.')[0]}.factor"
                fields.setdefault(key, FieldEntry("word"))
                fields[factor] = FieldEntry("number", min=0, default="None")
                rules.append(f"{key} not in {_NEED_A_FACTOR!r} or {factor} is not None")
            elif _ACTIVE_EXPERTS.search(key) and is_size(value):
                for experts in keys_of(fields, table.EXPERTS, scope=parent_of(key))[:1]:
                    fields.setdefault(key, FieldEntry("number"))
                    rules.append(f"{key} <= {experts} or {experts} <= 0")
    model.rules = list(dict.fromkeys(rules))


def add_word_checks(model: Draft, sample: Sample, architecture: Architecture) -> None:
    """Refuse an activation, a kind of layer or a kind of RoPE that transformers does not have."""
    fields = model.fields
    shaping = {name for entry in model.tensors.values() for name in entry.names}
    values = _single_values(sample)
    for key, value in values.items():
        if _ACTIVATION.search(key) and value in architecture.activations:
            # Where the word decides which tensors there are, the gated ones count only if they were tried.
            others = () if key in shaping else _OTHER_ACTIVATIONS
            field = fields.setdefault(key, FieldEntry("word"))
            field.values = sorted({*architecture.activations, *others, *(field.values or ())})
            field.type, field.closed = "word", True
    for key in keys_of(fields, *table.PER_LAYER):
        tried = fields[key].values
        if isinstance(sample.flat.get(key), list) and tried is not None and key not in shaping:
            fields[key].values = list(dict.fromkeys([*tried, *architecture.all_layer_kinds]))
    kinds = [*architecture.rope_types, *_OTHER_ROPE_TYPES]
    for scope in dict.fromkeys(match[1] for match in map(_ROPE_SETTING.match, values) if match):
        spellings = [
            f"{scope}{block}.{key}" for block in ("rope_parameters", "rope_scaling") for key in ("rope_type", "type")
        ]
        fields[spellings[0]] = FieldEntry("word", aliases=spellings[1:], values=list(kinds), closed=True)
    for key in values:
        if _ROPE_SETTING.match(key) and re.search(r"rope_parameters\.\w+\.rope_type$", key):
            fields[key] = FieldEntry("word", values=list(kinds), closed=True)


def _single_values(sample: Sample) -> dict[str, Any]:
    """The values that are no lists, under the keys that a formula can spell."""
    values = dict(leaves(sample.config))
    spelled = [key for key in values if all(step.isidentifier() for step in key.split("."))]
    return {key: values[key] for key in spelled if not isinstance(values[key], list)}
