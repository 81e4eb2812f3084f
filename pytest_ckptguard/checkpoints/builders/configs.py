"""Read and change configs by dotted keys, such as ``vision_config.hidden_size``."""

import keyword
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.validator.contract_config import ABSENT

Config = dict[str, Any]
Json = dict[str, Any]

LAYER_COUNTS = (table.LAYERS, table.ENCODER_LAYERS, table.DECODER_LAYERS)
HEAD_COUNTS = (table.HEADS, table.ENCODER_HEADS, table.DECODER_HEADS)
_SIZES_OF_A_LAYER = (table.HEADS, table.KV_HEADS, table.HEAD_SIZE, table.FEED_FORWARD, table.EXPERTS, table.EXPERT_SIZE)
# Keys that describe the text, the training or the file, and never the tensors.
_INCIDENTAL = re.compile(
    r"(^|\.)(architectures|auto_map|id2label|label2id|task_specific_params|\w*quantization\w*|general|tokenizer|split)"
    r"(\.|$)|(token_id|token_index|token_ids|(suppress|special|new)_tokens|_token|dtype|_version|name_or_path|use_cache|problem_type)$"
    r"|(stage_names|out_indices)$"
    r"|(^|\.)(output_(attentions|hidden_states|router_logits|past)|return_dict|chunk_size_feed_forward)$"
    r"|dropout|pdrop|layerdrop|(?<!st)eps(ilon)?$|initializer|init_std|loss_coef|rope_theta|freq_base"
)
_COUNTING = re.compile(r"(num|n)_\w*(layers?|experts|blocks|stages|groups)$|layers$|depths?$|(block|expert)_count$")
_COUNTING_IN_EACH = re.compile(r"layers_per_(mid_)?block$")
_RESERVED = {"i", "j", "k", "unknown", "true", "false", "null"}


def leaves(config: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Every value of a config, by dotted key."""
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{parent}{name}.")
        else:
            yield f"{parent}{name}", value


def flattened(config: Mapping[str, Any], parent: str = "") -> Config:
    """The values that may shape the model, by dotted key. A key that a formula could not spell is left out."""
    flat: Config = {}
    for name, value in config.items():
        key = f"{parent}{name}"
        if not _may_shape(key):
            continue
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{key}."))
        else:
            flat[key] = value
    return flat


@lru_cache(maxsize=1 << 14)
def _may_shape(key: str) -> bool:
    is_spelled = all(step.isidentifier() and not keyword.iskeyword(step) for step in key.split("."))
    return is_spelled and key not in _RESERVED and not _INCIDENTAL.search(key)


def changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """A copy with other values. ABSENT takes a key out."""
    result = dict(config)
    for key, value in changes.items():
        outer, _, inner = key.partition(".")
        if inner and key not in result:
            part = result.get(outer)
            result[outer] = changed(part if isinstance(part, dict) else {}, {inner: value})
        elif value is ABSENT:
            result.pop(key, None)
        else:
            result[key] = value
    return result


@lru_cache(maxsize=1 << 14)  # asked for every key of every config that is tried
def scope_of(key: str, *fields: table.Field) -> str | None:
    """What comes before the key's name, such as "text_config.", if the key is a name of one of the fields."""
    names = [name for field in fields for name in field.names if f".{key}".endswith(f".{name}")]
    return key.removesuffix(max(names, key=len)) if names else None


def is_key_of(key: str, *fields: table.Field) -> bool:
    """Whether the key states one of the fields, in any part of the config."""
    return scope_of(key, *fields) is not None


def parent_of(key: str) -> str:
    """The key up to and with its last dot, which is empty for a key at the top of the config."""
    return key[: key.rfind(".") + 1]


def keys_of(keys: Iterable[str], *fields: table.Field, scope: str | None = None) -> list[str]:
    """The keys that state one of the fields, in one part of the config or in any."""
    scopes = {key: scope_of(key, *fields) for key in keys}
    return [key for key, found in scopes.items() if found is not None and scope in (None, found)]


def size_key(flat: Mapping[str, Any], field: table.Field, scope: str) -> str | None:
    """The first key that gives the field a size in this part of the config."""
    return next((key for key in keys_of(flat, field, scope=scope) if is_size(flat[key])), None)


def per_layer_keys(flat: Mapping[str, Any]) -> dict[str, str | None]:
    """The lists and patterns that have one entry for each layer, with the key that counts those layers."""
    found: dict[str, str | None] = {}
    for key, value in flat.items():
        scope = scope_of(key, *table.PER_LAYER) if isinstance(value, list | str) else None
        if scope is None and isinstance(value, list):
            scope = scope_of(key, *_SIZES_OF_A_LAYER)
        if scope is not None and value:
            count = size_key(flat, table.LAYERS, scope)
            if count and flat[count] == len(value):
                found[key] = count
            elif count is None and isinstance(value[0], str):
                found[key] = None
    return found


def is_size(value: Any) -> bool:
    return type(value) is int and value > 0


def counts_modules(key: str) -> bool:
    """Whether the key's name says that it counts layers or experts."""
    return is_key_of(key, *LAYER_COUNTS, table.EXPERTS) or bool(_COUNTING.search(key)) or counts_inner_modules(key)


def counts_inner_modules(key: str) -> bool:
    """Whether the key counts the layers of each block. Such counts multiply, so large ones take long to build."""
    return bool(_COUNTING_IN_EACH.search(key))
