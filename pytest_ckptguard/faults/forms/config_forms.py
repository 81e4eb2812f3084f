"""Forms in which the config says the same in other words."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_ckptguard.faults.case import Change, Fault, Restated, Restatement
from pytest_ckptguard.faults.config import is_like_transformers, regrouped
from pytest_ckptguard.faults.tied_head import TIE_FLAG
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.gguf import ARCHITECTURE, Gguf
from pytest_ckptguard.formats.gguf.container import Pair, u32
from pytest_ckptguard.formats.json_text import dump, without
from pytest_ckptguard.formats.tensor import Tensor
from pytest_ckptguard.model import config_fields
from pytest_ckptguard.model.transformers_source import DERIVED, config_defaults
from pytest_ckptguard.validator.gguf_types import UINT32, UINT64
from pytest_ckptguard.workspace import CaseWorkspace, Writer

Control = tuple[Config, Writer]  # the config that a form restates, where that is not the user's

_ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")
_TYPE_KEYS = ("rope_type", "type")
_FRACTION = "partial_rotary_factor"
_ODD_THETA = 137.0  # nobody's default
_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}
_DTYPE_KEYS = ("dtype", "torch_dtype")
_BOOKKEEPING = ("transformers_version", "_name_or_path", "initializer_range", *_DTYPE_KEYS)


def restating(
    workspace: CaseWorkspace,
    config: Config,
    target: str = "",
    control: Control | None = None,
    tensors: Mapping[str, Tensor] | None = None,
    of: Restated = "config",
) -> Change:
    """The form that has ``config``, and ``tensors`` if they are given."""
    original, control_writer = control or (_own_config(workspace), None)

    def unshared() -> list[Any]:
        return [value for _, value in set(_numbers(original)) ^ set(_numbers(config))]

    _, write = _control(workspace, config, tensors)
    return Change(write, target, control=control_writer, restatement=Restatement(of, unshared))


def _numbers(config: Config) -> Iterator[tuple[str, Any]]:
    """The numbers and the lists of integers in a config, each with its key."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _numbers(value)
        elif isinstance(value, int | float):
            yield key, value
        elif isinstance(value, list) and all(type(item) is int for item in value):
            yield key, tuple(value)


def _control(workspace: CaseWorkspace, config: Config, tensors: Mapping[str, Tensor] | None = None) -> Control:
    root = workspace.structure.config
    whole = config if _own_config(workspace) is root else {**root, "text_config": config}
    return config, workspace.writer(lambda: workspace.layout.with_config(whole, tensors))


def _own_config(workspace: CaseWorkspace) -> Config:
    """The config that forms restate: that of the language model, if the root only holds those of several models."""
    root = workspace.structure.config
    inner = root.get("text_config")
    return inner if isinstance(inner, dict) and not root.keys() & {"hidden_size", *_ROPE_KEYS} else root


def _transformers_config(workspace: CaseWorkspace) -> Config:
    """The config if it is laid out as transformers does it, else an empty one."""
    config, layout = _own_config(workspace), workspace.layout
    is_json = layout.config_file is not None and not layout.has_yaml_config
    is_named = is_like_transformers(config) and "text_config" not in config
    return config if is_json and is_named else {}


def _rope(config: Config) -> tuple[float, Config] | None:
    """The base and the scaling, where the config has one RoPE that both spellings can state."""
    block = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(block, dict) or any(isinstance(value, dict) for value in block.values()):
        return None
    theta = block.get("rope_theta", config.get("rope_theta"))
    # Such a model has its own names for these, or a second RoPE.
    others = {key for key in config if "rope" in key or "rotary" in key} - {*_ROPE_KEYS, _FRACTION}
    has_own_keys = bool(others) or (_FRACTION in block and block[_FRACTION] != config.get(_FRACTION))
    # A model that transformers 5 still writes with `rope_theta` does not read `rope_parameters`.
    stays_flat = "rope_parameters" not in config and str(config.get("transformers_version", "0")) >= "5"
    if not isinstance(theta, int | float) or has_own_keys or stays_flat:
        return None
    scaling = without(block, "rope_theta", _FRACTION, *_TYPE_KEYS)
    kind = block.get("rope_type", block.get("type", "default"))
    return theta, {} if kind == "default" and not scaling else {"rope_type": kind, **scaling}


def _flat(config: Config, theta: float, scaling: Config) -> Config:
    return {**without(config, *_ROPE_KEYS), "rope_theta": theta, "rope_scaling": scaling or None}


def _nested(config: Config, theta: float, scaling: Config) -> Config:
    return {**without(config, *_ROPE_KEYS), "rope_parameters": {"rope_type": "default", **scaling, "rope_theta": theta}}


def _rope_theta(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    rope = _rope(config)
    if rope:
        flat, nested = (spell(config, _ODD_THETA, rope[1]) for spell in (_flat, _nested))
        control = _control(workspace, (flat if rope[1] else without(flat, "rope_scaling")) | nested)
        yield restating(workspace, flat, "top-level", control)
        yield restating(workspace, nested, "rope_parameters", control)


def _rope_scaling(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    rope = _rope(config)
    if rope:
        theta, scaling = rope
        scaling = (
            {**scaling, "factor": 3.25} if "factor" in scaling else {**scaling, "rope_type": "linear", "factor": 3.25}
        )
        both = {**scaling, "type": scaling["rope_type"]}
        control = _control(workspace, _flat(config, theta, both) | _nested(config, theta, scaling))
        yield restating(workspace, _flat(config, theta, without(both, "rope_type")), "type", control)
        yield restating(workspace, _flat(config, theta, scaling), "rope_type", control)
        yield restating(workspace, _nested(config, theta, scaling), "rope_parameters", control)


def _yarn_defaults(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    rope = _rope(config)
    if rope is None:
        return
    theta, scaling = rope
    length = config.get("max_position_embeddings")
    if not scaling and type(length) is int and length >= 4:
        original = length // 4
        scaling = {"rope_type": "yarn", "factor": length / original, "original_max_position_embeddings": original}
    if scaling.get("rope_type") == "yarn" and all(scaling.get(k, v) == v for k, v in _YARN_DEFAULTS.items()):
        spell = _nested if "rope_parameters" in config else _flat
        control = _control(workspace, spell(config, theta, {**scaling, **_YARN_DEFAULTS}))
        yield restating(workspace, spell(config, theta, without(scaling, *_YARN_DEFAULTS)), control=control)


def _no_rope_scaling(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    rope = _rope(config)
    if rope and not rope[1]:
        flat = _flat(config, *rope)
        spellings = {
            "absent": without(flat, "rope_scaling"),
            "null": flat,
            "default": {**flat, "rope_scaling": {"rope_type": "default"}},
        }
        yield from (restating(workspace, other, name) for name, other in spellings.items() if other != config)


def _token_id_list(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    value = config.get("eos_token_id")
    if type(value) is int or (isinstance(value, list) and len(value) == 1):
        yield restating(workspace, {**config, "eos_token_id": value[0] if isinstance(value, list) else [value]})


def _activation_alias(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    if config.get("hidden_act") in ("silu", "swish"):
        yield restating(workspace, {**config, "hidden_act": "swish" if config["hidden_act"] == "silu" else "silu"})


def _unused_window(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    if config.get("use_sliding_window") is False:
        yield restating(workspace, {**config, "sliding_window": 2})


def _dtype_key(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    stated = config.get("dtype") or config.get("torch_dtype")
    if config is workspace.structure.config and stated in ("float32", "float16", "bfloat16"):
        other, rest = "float16" if stated == "bfloat16" else "bfloat16", without(config, *_DTYPE_KEYS)
        control = _control(workspace, {**rest, **dict.fromkeys(_DTYPE_KEYS, other)})
        yield from (restating(workspace, {**rest, key: other}, key, control) for key in _DTYPE_KEYS)


def _no_bookkeeping(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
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

    config = _transformers_config(workspace)
    if dump(plain(config)) != dump(config):
        yield restating(workspace, plain(config))


def _default_omitted(workspace: CaseWorkspace) -> Iterator[Change]:
    config = _transformers_config(workspace)
    defaults = config_defaults(str(config.get("model_type"))) or {}
    # Inside a model of several models, the outer one may decide the tie.
    for key, default in (defaults if config is workspace.structure.config else without(defaults, TIE_FLAG)).items():
        if key == "rope_theta" and _rope(config) == (default, {}):
            yield restating(workspace, without(config, *_ROPE_KEYS), key)
        elif key != "rope_theta" and config.get(key) == default:
            yield restating(workspace, without(config, key), key)
    for key, control, tensors in _derivable(workspace):
        yield restating(workspace, without(workspace.structure.config, key), key, control, tensors)


def _default_null(workspace: CaseWorkspace) -> Iterator[Change]:
    if _transformers_config(workspace):
        for key, control, tensors in _derivable(workspace):
            yield restating(workspace, {**workspace.structure.config, key: None}, key, control, tensors)


def _derivable(workspace: CaseWorkspace) -> Iterator[tuple[str, Control | None, dict[str, Tensor] | None]]:
    """The keys of the head size and of the key and value heads, where the model is the same without them.

    A model that groups its heads gets a control and tensors with as many key and value heads as heads.
    """
    config = workspace.structure.config
    settings = {setting.field: setting for setting in workspace.structure.settings if setting.name in config}
    hidden, heads = (settings.get(field) for field in (config_fields.HIDDEN, config_fields.HEADS))
    if not (hidden and heads and type(heads.value) is int) or _own_config(workspace) is not config:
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
            yield setting.name, _control(workspace, {**config, setting.name: heads.value}, tensors), tensors


def _text_form(edit: bytes, workspace: CaseWorkspace) -> Iterator[Change]:
    """``edit`` replaces the opening brace."""
    layout = workspace.layout
    if layout.config_file and layout.config and not layout.has_yaml_config:
        yield Change(partial(workspace.write, changes={layout.config_file: edit + dump(layout.config)[1:]}))


def _gguf_lists(workspace: CaseWorkspace) -> Iterator[Change]:
    config = workspace.structure.config
    prefix = f"{config.get(ARCHITECTURE)}."
    keys = [prefix + key for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length")]
    layers = config.get(f"{prefix}block_count")
    lists = {key: [config[key]] * layers for key in keys if type(config.get(key)) is int and type(layers) is int}
    if lists:
        yield restating(workspace, {**config, **lists}, of="metadata")


def _gguf_wide_counts(workspace: CaseWorkspace) -> Iterator[Change]:
    def widened(pair: Pair) -> Pair:
        is_count = pair.key.endswith(("_count", "_count_kv", "_length")) and pair.raw.startswith(u32(UINT32))
        return Pair(pair.key, u32(UINT64) + pair.raw[4:] + bytes(4)) if is_count else pair

    stored = workspace.layout.format
    if isinstance(stored, Gguf):
        part = stored.parts[stored.file.name]
        wide = replace(part, pairs=tuple(map(widened, part.pairs)))
        if wide != part:
            write = workspace.writer(lambda: workspace.layout.placed({stored.file.name: wide.content()}))
            yield Change(write, restatement=Restatement("metadata"))


FORMS = (
    Fault("rope-theta", "the RoPE base is only at the top level, or only in `rope_parameters`", _rope_theta, 2),
    Fault(
        "rope-scaling", "a RoPE scaling has only `type`, only `rope_type`, or is in `rope_parameters`", _rope_scaling, 2
    ),
    Fault(
        "yarn-defaults",
        "a YaRN scaling leaves out `beta_fast` and `beta_slow`, which have their defaults",
        _yarn_defaults,
        2,
    ),
    Fault("no-rope-scaling", "`rope_scaling` is absent, `null`, or of the type `default`", _no_rope_scaling, 2),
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
    Fault("per-layer-counts", "in GGUF, the heads and the feed-forward size are listed for each layer", _gguf_lists, 2),
    Fault("wide-counts", "in GGUF, the counts and lengths are of the type uint64", _gguf_wide_counts, 2),
)
