"""What holds for every model by the usual names of its fields, whether or not a tensor shows it."""

from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.configs import (
    HEAD_COUNTS,
    LAYER_COUNTS,
    Json,
    is_key_of,
    is_size,
    keys_of,
    per_layer_keys,
    scope_of,
    size_key,
)
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.learn.entries import FieldEntry, Fields

_OTHER_HEAD_SIZES = ("v_head_dim", "kv_channels", "attention_head_dim", "head_size", "head_ratio")
# With one of these, a config describes layers that differ from what its other fields say.
ASSUMED_EMPTY: Json = {"pruned_heads": [None, {}], "per_layer_config": [None, {}]}


def usual_fields(samples: Sequence[Sample]) -> Fields:
    """The fields that must be positive whole numbers, and the lists that must have an entry for each layer."""
    fields: Fields = {}
    for sample in samples:
        for key in keys_of(sample.flat, table.VOCABULARY, table.HIDDEN, *LAYER_COUNTS, *HEAD_COUNTS):
            values = [other.flat[key] for other in samples if other.flat.get(key) is not None]
            if is_size(sample.flat[key]) and all(map(is_size, values)):
                fields[key] = FieldEntry("size")
        for key in keys_of(sample.flat, table.KV_HEADS):
            if is_size(sample.flat[key]):
                fields[key] = FieldEntry("size", min=-1)
    for sample in samples:
        for key, count in per_layer_keys(sample.flat).items():
            if count in fields and not is_key_of(key, *table.SIZES):
                fields[key] = FieldEntry("list", length=count)
            elif count in fields:
                fields[key] = FieldEntry("size", min=-1, length=count)
    return fields


def usual_rules(sample: Sample, fields: Fields) -> list[str]:
    """The divisions that attention needs, where this sample has them come out even."""
    flat = sample.flat
    rules = []
    for heads in keys_of(flat, *HEAD_COUNTS):
        scope = scope_of(heads, *HEAD_COUNTS) or ""
        if heads not in fields or not is_size(flat[heads]):
            continue
        hidden, groups = size_key(flat, table.HIDDEN, scope), size_key(flat, table.KV_HEADS, scope)
        sizes = keys_of(fields, table.HEAD_SIZE, scope=scope) + keys_of(flat, table.HEAD_SIZE, scope=scope)
        has_head_size = sizes or any(scope + name in flat for name in _OTHER_HEAD_SIZES)
        if hidden and hidden in fields and not has_head_size and flat[hidden] % flat[heads] == 0:
            rules.append(f"{hidden} % {heads} == 0")
        is_unused = any(scope + name in flat for name in table.KV_HEADS.unless)
        if groups and groups in fields and not is_unused and flat[heads] % flat[groups] == 0:
            rules.append(f"{heads} % {groups} == 0")
    return rules
