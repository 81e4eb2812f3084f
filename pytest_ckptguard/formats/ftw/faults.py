"""The rules of an FTW index as a whole, each broken alone."""

from pytest_ckptguard.formats import index_rules
from pytest_ckptguard.formats.base import Rule
from pytest_ckptguard.formats.ftw.draft import Draft
from pytest_ckptguard.formats.ftw.edits import absent_rule, field_rule
from pytest_ckptguard.formats.ftw.index import ALIGN, HEADER, TOP_FIELDS
from pytest_ckptguard.formats.ftw.shard_faults import SHARD_RULES
from pytest_ckptguard.formats.ftw.tensor_faults import TENSOR_RULES
from pytest_ckptguard.formats.index_rules import text_rule
from pytest_ckptguard.formats.json_text import Json, dump, with_duplicate

_PLACEHOLDER = "ckptguard-number"


def _root(draft: Draft) -> Json:
    return draft.index


def _number_rule(name: str, literal: str, shown: str) -> Rule:
    def text(index: Json) -> bytes:
        return dump({**index, "ckptguard": _PLACEHOLDER}).replace(f'"{_PLACEHOLDER}"'.encode(), literal.encode())

    return text_rule(name, f"the metadata holds {literal}", text, literal, shown, "ckptguard", "finite")


def _by_position(entries: list[Json]) -> Json:
    return {str(position): entry for position, entry in enumerate(entries)}


INDEX_RULES = (
    *index_rules.INDEX_RULES,
    text_rule("duplicate-key", "`version` is there twice", lambda i: dump(with_duplicate(i, "version", 1)), "version"),
    _number_rule("nan", "NaN", "nan"),
    _number_rule("infinity", "Infinity", "inf"),
    _number_rule("minus-infinity", "-Infinity", "-inf"),
    _number_rule("float-overflow", "1e999", "inf"),
    *(absent_rule("index", _root, key) for key in (*HEADER, *TOP_FIELDS)),
    field_rule("format-other", "`format` is another tag", _root, "format", "ckptguard_other"),
    field_rule("version-2", "`version` is 2", _root, "version", 2),
    field_rule("version-true", "`version` is `true`", _root, "version", True),
    field_rule("version-float", "`version` is 1.0", _root, "version", float),
    field_rule("align-8192", "`align` is 8192", _root, "align", 2 * ALIGN),
    field_rule("limit-unaligned", "`shard_limit` is unaligned", _root, "shard_limit", lambda limit: limit + 1),
    field_rule("limit-zero", "`shard_limit` is 0", _root, "shard_limit", 0),
    field_rule("limit-huge", "`shard_limit` is 2^63", _root, "shard_limit", 2**63),
    field_rule("total-unaligned", "`total_bytes` is unaligned", _root, "total_bytes", lambda total: total + 1),
    field_rule("total-negative", "`total_bytes` is negative", _root, "total_bytes", lambda total: -total),
    field_rule("total-huge", "`total_bytes` is 2^63", _root, "total_bytes", 2**63),
    field_rule("total-float", "`total_bytes` is a float", _root, "total_bytes", float),
    field_rule("shards-object", "`shards` is an object", _root, "shards", _by_position),
    field_rule("tensors-object", "`tensors` is an object", _root, "tensors", _by_position),
    *SHARD_RULES,
    *TENSOR_RULES,
)
