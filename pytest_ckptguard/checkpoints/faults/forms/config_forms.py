"""Forms in which the config says the same in other words."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.checkpoints.builders.transformers_source import DERIVED, config_defaults, has_no_field
from pytest_ckptguard.checkpoints.faults.case import (
    Change,
    Fault,
    MustMatch,
    Restatement,
)
from pytest_ckptguard.checkpoints.faults.config import regrouped, with_values
from pytest_ckptguard.checkpoints.faults.config_values import positive_fields
from pytest_ckptguard.checkpoints.faults.forms.restating import (
    ROPE_KEYS,
    Control,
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
from pytest_ckptguard.formats.json_text import dump, without
from pytest_ckptguard.formats.tensor import Tensor

_STOP_TOKENS = "eos_token_id"
_OTHER_VALUES = {"theta": 5.0, "eps": 10.0}  # as factors
_COMMON_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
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
        yield Change(workspace.writer(lambda: layout.with_config(other)), expected=MustMatch(Restatement("config")))


def _nested_token_ids(workspace: CaseWorkspace) -> Iterator[Change]:
    root, inner = workspace.structure.config, own_config(workspace)
    ids = {key: root[key] for key in ("bos_token_id", _STOP_TOKENS) if root.get(key) is not None}
    agree = all(inner.get(key) in (None, value) for key, value in ids.items())
    if inner is not root and ids and agree and all(has_no_field(str(root.get("model_type")), key) for key in ids):
        moved = {**without(root, *ids), "text_config": inner | ids}
        write = workspace.writer(lambda: workspace.layout.with_config(moved))
        yield Change(write, expected=MustMatch(Restatement("config")))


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
        yield from (restating(workspace, {**rest, key: other}, key, control) for key in _DTYPE_KEYS)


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
    defaults = config_defaults(str(config.get("model_type"))) or {}
    # Inside a model of several models, the outer one may decide the tie.
    for key, default in (defaults if config is workspace.structure.config else without(defaults, TIE_FLAG)).items():
        if key == "rope_theta" and rope_of(config) == (default, {}):
            yield restating(workspace, without(config, *ROPE_KEYS), key)
        elif key != "rope_theta" and config.get(key) == default:
            yield restating(workspace, without(config, key), key)
    for key, control, tensors in _derivable(workspace):
        yield restating(workspace, without(workspace.structure.config, key), key, control, tensors)


def _default_null(workspace: CaseWorkspace) -> Iterator[Change]:
    if transformers_config(workspace):
        for key, control, tensors in _derivable(workspace):
            yield restating(workspace, {**workspace.structure.config, key: None}, key, control, tensors)


def _derivable(workspace: CaseWorkspace) -> Iterator[tuple[str, Control | None, dict[str, Tensor] | None]]:
    """The keys of the head size and of the key and value heads, where the model is the same without them.

    A model that groups its heads gets a control and tensors with as many key and value heads as heads.
    """
    config = workspace.structure.config
    settings = {setting.field: setting for setting in workspace.structure.settings if setting.name in config}
    hidden, heads = (settings.get(field) for field in (config_fields.HIDDEN, config_fields.HEADS))
    if not (hidden and heads and type(heads.value) is int) or own_config(workspace) is not config:
        return
    known = config_defaults(str(config.get("model_type")))
    # A config that transformers did not write follows the usual rule, as GGUF's specification demands too.
    is_usual = known is None and "transformers_version" not in config
    for field in (config_fields.HEAD_SIZE, config_fields.KV_HEADS):
        setting = settings.get(field)
        if not (setting and setting.is_confirmed and len(setting.values) == 1):
            continue
        if not (is_usual or (known or {}).get(setting.name) == DERIVED):
            continue
        if setting.value == (heads.value if field is config_fields.KV_HEADS else hidden.value / heads.value):
            yield setting.name, None, None
        elif setting.grouping and (tensors := regrouped(workspace, setting.grouping, heads.value)):
            yield setting.name, control_with(workspace, {**config, setting.name: heads.value}, tensors), tensors


def _text_form(edit: bytes, workspace: CaseWorkspace) -> Iterator[Change]:
    """``edit`` replaces the opening brace."""
    layout = workspace.layout
    if layout.config_file and layout.config and not layout.has_yaml_config:
        yield Change(partial(workspace.write, changes={layout.config_file: edit + dump(layout.config)[1:]}))


TOKEN_ID_LIST = Fault("token-id-list", "`eos_token_id` is a list of one id, or the reverse", _token_id_list)
FORMS = (
    TOKEN_ID_LIST,
    Fault("nested-token-ids", "`bos_token_id` and `eos_token_id` are only in `text_config`", _nested_token_ids),
    Fault("common-names", "a size such as `n_embd` is also there under the name `hidden_size`", _common_names),
    Fault("null-window", "`sliding_window` covers the whole context, and is `null`", _null_window),
    Fault("activation-alias", "the activation `silu` is called `swish`, or the reverse", _activation_alias),
    Fault("unused-window", "`sliding_window` is 2, and `use_sliding_window` is false", _unused_window),
    Fault("dtype-key", "the dtype is only under `dtype`, or only under `torch_dtype`", _dtype_key),
    Fault("default-omitted", "a field that has its default value is left out", _default_omitted),
    Fault("default-null", "the head size or the key and value heads have their default, and are `null`", _default_null),
    Fault("no-bookkeeping", "fields such as `transformers_version` are left out", _no_bookkeeping),
    Fault("whole-floats", "a large whole number such as 10000.0 is written as an integer", _whole_floats),
    Fault("config-bom", "the config begins with a byte order mark", partial(_text_form, b"\xef\xbb\xbf{")),
    Fault("config-infinity", "an unknown key holds `Infinity`", partial(_text_form, b'{"ckptguard": [Infinity], ')),
    Fault(
        "other-value", "the RoPE base or a norm's epsilon has another value, which the loader must follow", _other_value
    ),
)
