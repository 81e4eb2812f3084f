"""Forms in which the config says the same in other words."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from pytest_ckptguard.checkpoints.builders.transformers_source import DERIVED, PLAIN_FIELDS, source_of
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.changes import config_change, skipped_for
from pytest_ckptguard.checkpoints.faults.config import regrouped, with_values
from pytest_ckptguard.checkpoints.faults.config_values import positive_fields
from pytest_ckptguard.checkpoints.faults.forms.restating import (
    ROPE_KEYS,
    control_with,
    own_config,
    restating,
    transformers_config,
    values_in,
)
from pytest_ckptguard.checkpoints.faults.forms.rope_forms import rope_of
from pytest_ckptguard.checkpoints.faults.tied_head import TIE_FLAG
from pytest_ckptguard.checkpoints.model import config_fields
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.json_text import dump, with_duplicate, without

_STOP_TOKENS = "eos_token_id"
_OTHER_VALUES = {"theta": 5.0, "eps": 10.0}  # as factors
_COMMON_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_OTHER_DEFAULT = "transformers gives this field another default, so that the model would not be the same without it"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_BOOKKEEPING = ("transformers_version", "_name_or_path", "initializer_range", *_DTYPE_KEYS)


def _token_id_list(workspace: CaseWorkspace) -> Iterator[Change]:
    def respelt(node: Config) -> Config:
        inner = {key: respelt(value) for key, value in node.items() if isinstance(value, dict)}
        ids = node.get(_STOP_TOKENS)
        if type(ids) is int or (isinstance(ids, list) and len(ids) == 1):
            return {**node, **inner, _STOP_TOKENS: ids[0] if isinstance(ids, list) else [ids]}
        return {**node, **inner}

    layout, config = workspace.layout, workspace.structure.config
    # A vocabulary that has the key as a token holds nothing but numbers.
    is_vocabulary = len(config) > 20 and all(type(value) is int for value in config.values())
    if layout.config_file and not layout.has_yaml_config and not is_vocabulary and (other := respelt(config)) != config:
        yield _with_whole_config(workspace, other)


def _with_whole_config(workspace: CaseWorkspace, config: Config) -> Change:
    """The form that has this config, with the same numbers as before."""
    write = workspace.writer(lambda: workspace.layout.with_config(config))
    detail = config_change(workspace.structure.config, config)
    return Change(write, detail=detail, expected=MustMatch(Restatement("config")))


def _nested_token_ids(workspace: CaseWorkspace) -> Iterator[Change]:
    root, inner = workspace.structure.config, own_config(workspace)
    ids = {key: root[key] for key in ("bos_token_id", _STOP_TOKENS) if root.get(key) is not None}
    agree = all(inner.get(key) in (None, value) for key, value in ids.items())
    if inner is not root and ids and agree and isinstance(root.get("model_type"), str):
        source = source_of(root["model_type"])
        why = "" if source.is_known and not any(map(source.mentions, ids)) else source.why_unsure
        yield skipped_for(why, _with_whole_config(workspace, {**without(root, *ids), "text_config": inner | ids}))


def _common_names(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    added = {common: config[own] for own, common in _COMMON_NAMES.items() if own in config and common not in config}
    if added:
        yield restating(workspace, config | added)


def _other_value(workspace: CaseWorkspace) -> Iterator[Change]:
    """The same weights with another constant. A loader with the constant in its code passes every other form."""
    config = workspace.structure.config
    for meaning, fields in positive_fields(config):
        (path, old), *_ = fields.items()
        # Only a number that nothing else states can be told apart in a result.
        is_unique = [value for _, value in values_in(config)].count(old) == len(fields)
        if meaning in _OTHER_VALUES and is_unique and old != 1:
            new = old * _OTHER_VALUES[meaning]
            changed = with_values(config, dict.fromkeys(fields, new))
            write = workspace.writer(partial(workspace.layout.with_config, changed))
            yield Change(write, ".".join(path), f"{path[-1]} is {new:g}, not {old:g}", MustMatch(replaces=old))


def _activation_alias(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    if config.get("hidden_act") in ("silu", "swish"):
        yield restating(workspace, {**config, "hidden_act": "swish" if config["hidden_act"] == "silu" else "silu"})


def _unused_window(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    if config.get("use_sliding_window") is False:
        yield restating(workspace, {**config, "sliding_window": 2})


def _null_window(workspace: CaseWorkspace) -> Iterator[Change]:
    """A window as long as the context hides nothing."""
    config = transformers_config(workspace)
    window, length = config.get("sliding_window"), config.get("max_position_embeddings")
    has_kinds = any(key in config for key in ("layer_types", "sliding_window_pattern", "use_sliding_window"))
    if type(window) is int and type(length) is int and not has_kinds:
        control = None if window >= length else control_with(workspace, {**config, "sliding_window": length})
        # A loader may have a number of its own for "no window", so only arrays are compared.
        yield restating(workspace, {**config, "sliding_window": None}, control=control, of="metadata")


def _dtype_key(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    stated = config.get("dtype") or config.get("torch_dtype")
    if config is workspace.structure.config and stated in ("float32", "float16", "bfloat16"):
        other, rest = "float16" if stated == "bfloat16" else "bfloat16", without(config, *_DTYPE_KEYS)
        control = control_with(workspace, {**rest, **dict.fromkeys(_DTYPE_KEYS, other)})
        for key in _DTYPE_KEYS:
            yield restating(workspace, {**rest, key: other}, key, control, changes_precision=True)


def _no_bookkeeping(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    # The dtype says how to compute, so only the usual one may go, and only where the tensors have it.
    is_float32 = all(tensor.type_name == "float32" for tensor in workspace.structure.tensors.values())
    gone = [key for key in _BOOKKEEPING if key not in _DTYPE_KEYS or (is_float32 and config.get(key) == "float32")]
    if config.keys() & set(gone):
        yield restating(workspace, without(config, *gone))


def _whole_floats(workspace: CaseWorkspace) -> Iterator[Change]:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return int(value) if isinstance(value, float) and value.is_integer() and value >= 1000 else value

    config = transformers_config(workspace)
    if dump(plain(config)) != dump(config):
        yield restating(workspace, plain(config))


def _default_omitted(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    if isinstance(config.get("model_type"), str):
        for key in PLAIN_FIELDS:
            # Inside a model of several models, the outer one may decide the tie.
            if config.get(key) is not None and (key != TIE_FLAG or config is workspace.structure.config):
                yield _without_default(workspace, key, config[key], (key,))
        rope = rope_of(config)
        if rope and not rope[1]:
            yield _without_default(workspace, "rope_theta", rope[0], ROPE_KEYS)
    yield from _derivable(workspace, without)


def _without_default(workspace: CaseWorkspace, field: str, value: Any, keys: Sequence[str]) -> Change:
    """The form without ``keys``. Where the tensors suit any value of their field, its control has the default."""
    config = transformers_config(workspace)
    source = source_of(config["model_type"])
    default = source.defaults.get(field)
    control, why = None, ""
    if default is None:
        why = source.why_unsure
    elif default != value and isinstance(default, bool):
        why = _OTHER_DEFAULT
    elif default != value:
        paths = dict(positive_fields(config)).get("theta", {}) if field == "rope_theta" else [(field,)]
        control = control_with(workspace, with_values(config, dict.fromkeys(paths, default)))
    return skipped_for(why, restating(workspace, without(config, *keys), field, control))


def _default_null(workspace: CaseWorkspace) -> Iterator[Change]:
    if transformers_config(workspace):
        yield from _derivable(workspace, lambda config, key: {**config, key: None})


def _derivable(workspace: CaseWorkspace, unset: Callable[[Config, str], Config]) -> Iterator[Change]:
    """The forms in which the head size, or the count of key and value heads, is unset and follows from other sizes.

    A model that groups its heads gets a control and tensors with as many key and value heads as heads.
    """
    config = workspace.structure.config
    settings = {setting.field: setting for setting in workspace.structure.settings if setting.name in config}
    hidden, heads = (settings.get(field) for field in (config_fields.HIDDEN, config_fields.HEADS))
    if not (hidden and heads and type(heads.value) is int) or own_config(workspace) is not config:
        return
    for field in (config_fields.HEAD_SIZE, config_fields.KV_HEADS):
        setting = settings.get(field)
        if not (setting and setting.is_confirmed and len(setting.values) == 1):
            continue
        key, why = setting.name, _why_not_derived(config, setting.name)
        if setting.value == (heads.value if field is config_fields.KV_HEADS else hidden.value / heads.value):
            yield skipped_for(why, restating(workspace, unset(config, key), key))
        elif setting.grouping and (tensors := regrouped(workspace, setting.grouping, heads.value)):
            control = control_with(workspace, {**config, key: heads.value}, tensors)
            yield skipped_for(why, restating(workspace, unset(config, key), key, control, tensors))


def _why_not_derived(config: Config, key: str) -> str:
    source = source_of(config.get("model_type"))
    # A config that is not of transformers follows the usual rule, as GGUF's specification demands too.
    is_foreign = "model_type" not in config or (source.is_installed and not source.is_known)
    if source.defaults.get(key) == DERIVED or (is_foreign and "transformers_version" not in config):
        return ""
    return source.why_unsure


def _text_form(text: Callable[[Config], bytes], workspace: CaseWorkspace) -> Iterator[Change]:
    layout = workspace.layout
    name, config = layout.config_file, layout.config
    if name and config and not layout.has_yaml_config:
        yield Change(workspace.writer(lambda: {name: text(config)}), detail=f"in {name}")


def _repeated_key(workspace: CaseWorkspace) -> Iterator[Change]:
    layout, config = workspace.layout, workspace.structure.config
    name = layout.config_file
    if name and config and not layout.has_yaml_config:
        sizes = [setting.name for setting in workspace.structure.settings if type(config.get(setting.name)) is int]
        key = sizes[0] if sizes else min(config)
        first = config[key] + 1 if sizes else None
        write = workspace.writer(lambda: {name: dump(with_duplicate(config, key, first))})
        yield Change(write, key, f"{name} has {key} first as {json.dumps(first)}")


TOKEN_ID_LIST = Fault(
    "token-id-list",
    "`eos_token_id` is a list of one id, or the reverse",
    _token_id_list,
    "chat models with several stop tokens, such as Llama 3, and base models with one",
)
FORMS = (
    TOKEN_ID_LIST,
    Fault(
        "nested-token-ids",
        "`bos_token_id` and `eos_token_id` are only in `text_config`",
        _nested_token_ids,
        "multimodal models, whose language model has its own config",
    ),
    Fault(
        "common-names",
        "a size such as `n_embd` is also there under the name `hidden_size`",
        _common_names,
        "configs that were edited or converted to suit several libraries",
    ),
    Fault(
        "null-window",
        "`sliding_window` covers the whole context, and is `null`",
        _null_window,
        "Mistral 7B from version 0.2 on, and Mixtral",
    ),
    Fault(
        "activation-alias",
        "the activation `silu` is called `swish`, or the reverse",
        _activation_alias,
        "models whose config says `swish`, which transformers takes for `silu`",
    ),
    Fault(
        "unused-window",
        "`sliding_window` is 2, and `use_sliding_window` is false",
        _unused_window,
        "Qwen2 and Qwen2.5, which state a window and turn it off",
    ),
    Fault(
        "dtype-key",
        "the dtype is only under `dtype`, or only under `torch_dtype`",
        _dtype_key,
        "transformers, which writes `dtype` since 4.56 and wrote `torch_dtype` before",
    ),
    Fault(
        "default-omitted",
        "a field that has its default value is left out",
        _default_omitted,
        "versions of transformers from before the field existed, and nested configs",
    ),
    Fault(
        "default-null",
        "the head size or the key and value heads have their default, and are `null`",
        _default_null,
        "transformers, where the config class leaves the field unset",
    ),
    Fault(
        "no-bookkeeping",
        "fields such as `transformers_version` are left out",
        _no_bookkeeping,
        "converters and authors who write the config themselves",
    ),
    Fault(
        "whole-floats",
        "a large whole number such as 10000.0 is written as an integer",
        _whole_floats,
        "configs that were written by hand or by JavaScript",
    ),
    Fault(
        "config-bom",
        "the config begins with a byte order mark",
        partial(_text_form, lambda config: b"\xef\xbb\xbf" + dump(config)),
        "Windows editors and PowerShell",
    ),
    Fault(
        "config-duplicate-key",
        "a key is there twice, with the right value last",
        _repeated_key,
        "configs to which someone added a key that was there already",
    ),
    Fault(
        "config-infinity",
        "an unknown key holds `Infinity`",
        partial(_text_form, lambda config: b'{"ckptguard": [Infinity], ' + dump(config)[1:]),
        "Python's `json`, as in `time_step_limit` of Mamba 2 models",
    ),
    Fault(
        "other-value",
        "the RoPE base or a norm's epsilon has another value, which the loader must follow",
        _other_value,
        "other sizes and fine-tunes of the same architecture",
    ),
)
