"""The group ``config-values``: a field that is no size has an impossible value, or the tensors contradict it."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pytest_ckptguard.checkpoints.faults import adapters
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustRefuse,
    Section,
)
from pytest_ckptguard.checkpoints.faults.changes import skipped_for
from pytest_ckptguard.checkpoints.faults.config import UNKNOWN, is_like_transformers, text_config, with_values
from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.faults.tied_head import TIE_FLAG, TiedHead
from pytest_ckptguard.checkpoints.model.config_fields import EXPERTS
from pytest_ckptguard.checkpoints.model.config_sizes import KeyPath
from pytest_ckptguard.checkpoints.model.tensor_names import is_buffer
from pytest_ckptguard.checkpoints.parts.part import Kind
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.gguf import ARCHITECTURE
from pytest_ckptguard.formats.json_text import without

ROPE_BLOCKS = ("rope_parameters", "rope_scaling")
QUANTISATION_BLOCKS = ("quantization_config", "quantization")
# By what an error message may call a field: its keys. A loader may read any one of them, so a case changes them all.
# A GGUF key is listed without its architecture.
WORDS = {
    "activation": (
        *("hidden_act", "hidden_activation", "activation_function", "activation", "act_fn"),
        *("mlp_hidden_act", "feed_forward_proj", "dense_act_fn"),
    ),
    "rope": ("rope_type", "rope.scaling.type"),
    "scoring": ("scoring_func",),
    "peft": ("peft_type",),
    "architecture": (ARCHITECTURE,),
}
QUANTISATION_WORDS = ("quant_method", "quant_algo", "bnb_4bit_quant_type", "activation_scheme", "checkpoint_format")
SCHEDULER_WORDS = ("beta_schedule",)
POSITIVE = {
    "theta": ("rope_theta", "rope.freq_base"),
    "factor": ("rope.scaling.factor",),
    "eps": (
        *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
        *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    ),
}
ACTIVE_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "expert_used_count")
FIELDS = {
    "a word": (*chain(*WORDS.values()), *QUANTISATION_WORDS, *SCHEDULER_WORDS),
    "a positive number": tuple(chain(*POSITIVE.values())),
    "experts for each token": ACTIVE_EXPERTS,
}
BIAS_FLAGS = {"attention_bias": r"att(n|ention)", "mlp_bias": r"mlp"}
_NEED_A_FACTOR = ("linear", "dynamic", "llama3")

Fields = dict[KeyPath, Any]


def _fields(config: Config, keys: tuple[str, ...]) -> Fields:
    """Where the language model's config, or a block of RoPE settings in it, has one of these keys."""
    is_nested = text_config(config) is not None
    scopes: dict[KeyPath, Config] = {(): config, **({("text_config",): config["text_config"]} if is_nested else {})}
    for path, scope in list(scopes.items()):
        scopes |= {(*path, block): scope[block] for block in ROPE_BLOCKS if isinstance(scope.get(block), dict)}
    found = {}
    for path, scope in scopes.items():
        for key, value in scope.items():
            plain = str(key).removeprefix(f"{config.get(ARCHITECTURE)}.")
            if plain in keys or (plain == "type" and "rope_type" in keys and set(path) & set(ROPE_BLOCKS)):
                found[(*path, key)] = value
    # Beside a text config, the root's fields are leftovers, unless they repeat it.
    return found if not is_nested or any(path[0] == "text_config" for path in found) else {}


def _setting(workspace: CaseWorkspace, wrong: Fields, *names: str) -> Change:
    """A change that gives each of these fields its wrong value."""
    (path, value), *_ = wrong.items()
    target = ".".join(path)
    keys = (key.rpartition(".")[2] for path in wrong for key in path if key not in ("text_config", "type"))
    write = workspace.writer(lambda: workspace.layout.with_config(with_values(workspace.structure.config, wrong)))
    detail = f"{target} is {json.dumps(value)}"
    return Change(
        write, target, detail, MustRefuse((*keys, *names), values=(str(value), json.dumps(value))), role=target
    )


def _misspelt(workspace: CaseWorkspace, fields: Fields, *names: str) -> Iterator[Change]:
    # It begins as the right word does, so that a test for a prefix does not catch it by luck.
    wrong = {path: f"{word}_ckptguard" for path, word in fields.items() if isinstance(word, str)}
    if wrong:
        yield _setting(workspace, wrong, *names, "ckptguard")


def _unknown_words(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    for meaning, keys in WORDS.items():
        yield from _misspelt(workspace, _fields(config, keys), meaning)
    for key in QUANTISATION_WORDS:
        yield from _misspelt(workspace, _quantisation_fields(config, key), "quant")
    has_scaling = any(config.get(block) for block in ROPE_BLOCKS)
    if "rope_theta" in config and is_like_transformers(config) and not has_scaling:
        scaling = {"rope_type": UNKNOWN, "type": UNKNOWN, "factor": 2.0}
        yield _setting(workspace, {("rope_scaling",): scaling}, "rope", UNKNOWN)


def _unknown_schedule(workspace: CaseWorkspace) -> Iterator[Change]:
    yield from _misspelt(workspace, _fields(workspace.structure.config, SCHEDULER_WORDS), "schedule")


def _quantisation_fields(config: Config, key: str) -> Fields:
    blocks = {name: config[name] for name in QUANTISATION_BLOCKS if isinstance(config.get(name), dict)}
    return {(name, key): block[key] for name, block in blocks.items() if key in block}


def positive_fields(config: Config) -> Iterator[tuple[str, Fields]]:
    """Each meaning in ``POSITIVE`` that the config states, with the fields that state it."""
    for meaning, keys in POSITIVE.items():
        fields = _fields(config, keys)
        if meaning == "factor":
            fields |= {path: value for path, value in _fields(config, ("factor",)).items() if len(path) > 1}
        numbers = {path: value for path, value in fields.items() if type(value) in (int, float) and value > 0}
        if numbers:
            yield meaning, numbers


def _negative(workspace: CaseWorkspace) -> Iterator[Change]:
    for meaning, fields in positive_fields(workspace.structure.config):
        yield _setting(workspace, dict.fromkeys(fields, -2.0), meaning)


def _not_a_number(workspace: CaseWorkspace) -> Iterator[Change]:
    for meaning, fields in positive_fields(workspace.structure.config):
        yield _setting(workspace, dict.fromkeys(fields, UNKNOWN), meaning)


def _no_rope_factor(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    blocks = {name: config[name] for name in ROPE_BLOCKS if isinstance(config.get(name), dict)}
    if any(block.get("rope_type", block.get("type")) in _NEED_A_FACTOR for block in blocks.values()):
        wrong: Fields = {(name,): without(block, "factor") for name, block in blocks.items()}
        yield _setting(workspace, wrong, "factor")


def _too_many_experts(workspace: CaseWorkspace) -> Iterator[Change]:
    structure = workspace.structure
    counts = [setting.value for setting in structure.settings if setting.field is EXPERTS and setting.is_confirmed]
    fields = _fields(structure.config, ACTIVE_EXPERTS)
    if counts and fields:
        yield _setting(workspace, dict.fromkeys(fields, max(counts) + 1), "expert")


def _other_quantisation(workspace: CaseWorkspace) -> Iterator[Change]:
    config, tensors = workspace.structure.config, workspace.structure.tensors
    bits = {path: value for path, value in _quantisation_fields(config, "bits").items() if type(value) is int}
    if bits and any(tensor.type_name in ("int32", "uint32") and len(tensor.shape) == 2 for tensor in tensors.values()):
        yield _setting(workspace, {path: 4 if value == 8 else 8 for path, value in bits.items()}, "quant", "shape")
    # With several groups along each axis, groups of half the size would need more scales.
    scales = [tensor.shape for name, tensor in tensors.items() if "scale" in name.rpartition(".")[2]]
    if any(len(shape) == 2 and min(shape) > 1 for shape in scales):
        for key in ("group_size", "weight_block_size"):
            halves = {path: _halved(value) for path, value in _quantisation_fields(config, key).items()}
            if halves and all(halves.values()):
                yield _setting(workspace, halves, "quant", "scale")


def _quantisation_absent(workspace: CaseWorkspace) -> Iterator[Change]:
    config, tensors = workspace.structure.config, workspace.structure.tensors
    is_narrow = (len(t.shape) > 1 and (t.dtype.itemsize == 1 or not t.is_float) for t in tensors.values())
    if any(config.get(block) for block in QUANTISATION_BLOCKS) and any(is_narrow):
        write = workspace.writer(lambda: workspace.layout.with_config(without(config, *QUANTISATION_BLOCKS)))
        # A loader may tell the scheme from the tensors, and then it loads the same model.
        yield Change(
            write, expected=MustRefuse(("quant", "scale", "dtype", *workspace.structure.weights), needs_evidence=True)
        )


def _halved(size: Any) -> Any:
    """Half of a size, or of each in a list. None for anything else, such as the -1 that means a whole row."""
    if isinstance(size, list):
        return [_halved(each) for each in size] if all(map(_halved, size)) else None
    return size // 2 if type(size) is int and size > 1 else None


def _biases_declared(workspace: CaseWorkspace) -> Iterator[Change]:
    config, weights = workspace.structure.config, workspace.structure.weights
    for flag, pattern in BIAS_FLAGS.items():
        projections = [name for name in weights if re.search(rf"{pattern}\.\w+_proj\.", name)]
        if config.get(flag) is False and projections and not any(name.endswith("bias") for name in projections):
            yield _setting(workspace, {(flag,): True}, "bias")._replace(expected=MustRefuse((flag, "bias")))


def _tied_head_differs(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model:
        head = changed_tensor(model.embedding) if model.is_tied else workspace.structure.tensors[model.head_name]
        control = None if model.is_tied else model.writer(is_tied=True, head=None)
        refusal = MustRefuse((TIE_FLAG, "lm_head", "tie"), may_be_used=True)
        change = Change(model.writer(is_tied=True, head=head), model.head_name, expected=refusal, control=control)
        yield skipped_for(model.why_unsure, change)


def _untied_head_absent(workspace: CaseWorkspace) -> Iterator[Change]:
    model = TiedHead.of(workspace)
    if model and model.is_tied:  # else `tensor-missing` has this very case
        refusal = MustRefuse((TIE_FLAG, "lm_head", "tie"))
        change = Change(model.writer(is_tied=False, head=None), model.head_name, expected=refusal)
        yield skipped_for(model.why_unsure, change)


def _prediction_layer_lost(workspace: CaseWorkspace) -> Iterator[Change]:
    structure = workspace.structure
    unused = structure.tensors.keys() - set(structure.weights)
    names = sorted(name for name in unused if not is_buffer(name, len(structure.tensors[name].shape)))
    declared = _fields(structure.config, ("num_nextn_predict_layers", "mtp_num_hidden_layers", "nextn_predict_layers"))
    if names and any(declared.values()):
        # The control has other values in the layer, which shows whether the loader reads it.
        control = replacing(workspace, {name: changed_tensor(structure.tensors[name]) for name in names})
        called = (*names, "nextn", "mtp", "predict", "layer")
        yield Change(replacing(workspace, dict.fromkeys(names)), expected=MustRefuse(called), control=control)


FAULTS = (
    Fault("unknown-word", "a field that chooses behaviour has a word that no reader knows", _unknown_words),
    Fault("negative", "a RoPE base, a RoPE factor or a norm's epsilon is negative", _negative),
    Fault("not-a-number", "one of those is a word", _not_a_number),
    Fault("no-rope-factor", "a RoPE scaling that needs a factor has none", _no_rope_factor),
    Fault("too-many-experts", "a token uses more experts than there are", _too_many_experts),
    Fault("other-quantisation", "the bits or the group size do not fit the quantised tensors", _other_quantisation),
    Fault("quantisation-absent", "the tensors are quantised, and the config does not say so", _quantisation_absent),
    Fault("biases-declared", "the config declares biases, and none is stored", _biases_declared),
    Fault(
        "tied-head-differs",
        "the head is tied, and a different one is stored; a loader may refuse that or use it, but not drop it",
        _tied_head_differs,
    ),
    Fault("untied-head-absent", "the head is not tied, and none is stored", _untied_head_absent),
    Fault(
        "prediction-layer-lost",
        "the config declares a prediction layer, the loader reads it, and its tensors are gone",
        _prediction_layer_lost,
    ),
)
SIDE_FAULTS = (Fault("unknown-schedule", "a scheduler's `beta_schedule` is unknown", _unknown_schedule),)


SECTIONS = (
    Section("config-values", Kind.CONFIG, FAULTS),
    Section("config-values", Kind.SIDE_CONFIG, SIDE_FAULTS),
    Section("config-values", Kind.TENSORS, adapters.FAULTS),
)
