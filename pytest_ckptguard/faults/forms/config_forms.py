"""Forms in which the config says the same in other words."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pytest_ckptguard.faults.case import Change, Fault
from pytest_ckptguard.faults.config import regrouped
from pytest_ckptguard.faults.forms.restating import (
    ROPE_KEYS,
    Control,
    control_with,
    own_config,
    restating,
    transformers_config,
)
from pytest_ckptguard.faults.forms.rope_forms import rope_of
from pytest_ckptguard.faults.tied_head import TIE_FLAG
from pytest_ckptguard.formats.json_text import dump, without
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model import config_fields
from pytest_ckptguard.model.transformers_source import DERIVED, config_defaults
from pytest_ckptguard.workspace import CaseWorkspace

_DTYPE_KEYS = ("dtype", "torch_dtype")
_BOOKKEEPING = ("transformers_version", "_name_or_path", "initializer_range", *_DTYPE_KEYS)


def _token_id_list(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    value = config.get("eos_token_id")
    if type(value) is int or (isinstance(value, list) and len(value) == 1):
        yield restating(workspace, {**config, "eos_token_id": value[0] if isinstance(value, list) else [value]})


def _activation_alias(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    if config.get("hidden_act") in ("silu", "swish"):
        yield restating(workspace, {**config, "hidden_act": "swish" if config["hidden_act"] == "silu" else "silu"})


def _unused_window(workspace: CaseWorkspace) -> Iterator[Change]:
    config = transformers_config(workspace)
    if config.get("use_sliding_window") is False:
        yield restating(workspace, {**config, "sliding_window": 2})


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


FORMS = (
    Fault("token-id-list", "`eos_token_id` is a list of one id, or the reverse", _token_id_list, 2),
    Fault("activation-alias", "the activation `silu` is called `swish`, or the reverse", _activation_alias, 2),
    Fault("unused-window", "`sliding_window` is 2, and `use_sliding_window` is false", _unused_window, 2),
    Fault("dtype-key", "the dtype is only under `dtype`, or only under `torch_dtype`", _dtype_key, 2),
    Fault("default-omitted", "a field that has its default value is left out", _default_omitted, 2),
    Fault(
        "default-null", "the head size or the key and value heads have their default, and are `null`", _default_null, 2
    ),
    Fault("no-bookkeeping", "fields such as `transformers_version` are left out", _no_bookkeeping, 2),
    Fault("whole-floats", "a large whole number such as 10000.0 is written as an integer", _whole_floats, 2),
    Fault("config-bom", "the config begins with a byte order mark", partial(_text_form, b"\xef\xbb\xbf{"), 2),
    Fault("config-infinity", "an unknown key holds `Infinity`", partial(_text_form, b'{"ckptguard": [Infinity], '), 2),
)
