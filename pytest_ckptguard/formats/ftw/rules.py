"""The faults of FTW: those of the index as a whole, of its shards and of its tensors.

Where a change to a stored tensor would break a second rule, the fault is in one more tensor, named EXTRA.
"""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ckptguard.formats import index_rules
from pytest_ckptguard.formats.base import NOT_A_FILE, NOT_FOUND, Edit, Rule
from pytest_ckptguard.formats.common_rules import EXTRA
from pytest_ckptguard.formats.content import Changes, Folder, Link, Span
from pytest_ckptguard.formats.ftw.container import Draft, FtwContainer
from pytest_ckptguard.formats.index_rules import shard_rule, text_rule
from pytest_ckptguard.formats.json_text import Json, dump, is_count, with_duplicate
from pytest_ckptguard.validator.ftw import (
    ALIGN,
    HEADER,
    MAX_INTEGER,
    OFFSET,
    SHARD_FIELDS,
    TENSOR_FIELDS,
    TOP_FIELDS,
    in_stream_order,
)

COPY = "ckptguard-shard.ftw"
BANK = "ckptguard.bank"
BANK_LAYERS = "expert_bank_num_layers"
_PLACEHOLDER = "ckptguard-number"


class EditInfo(NamedTuple):
    """What a change did, in the terms of ``Edit``."""

    target: str = ""
    detail: str = ""
    names: tuple[str, ...] = ()
    values: tuple[str, ...] = ()
    os_errors: tuple[type[OSError], ...] = ()


Change = Callable[[Draft], EditInfo | None]  # None: the rule does not apply to this checkpoint
Pick = Callable[[Draft], Json | None]


def rule(name: str, summary: str, change: Change) -> Rule:
    def edits(stored: FtwContainer) -> Iterator[Edit]:
        draft = Draft(stored)
        # Each change works on data. Tensors that are all empty get the rules of the JSON text alone.
        if draft.total and (info := change(draft)) is not None:
            yield Edit(lambda _: draft.changes(), info.target or stored.file.name, *info[1:])

    return Rule(name, summary, edits)


def label(entry: Json) -> str:
    """The name of a tensor or a shard; empty for the index itself, whose metadata may have a name too."""
    return "" if "tensors" in entry else str(entry.get("name", entry.get("file")))


def set_field(entry: Json, key: str, value: Any) -> EditInfo:
    name, old = label(entry), entry[key]
    entry[key] = value
    detail = f"{key} is {json.dumps(value):.80}, not {json.dumps(old):.80}"
    shown = () if isinstance(value, dict) or value == "" else tuple({repr(value), json.dumps(value)})
    return EditInfo(name, detail, (key, name) if name else (key,), tuple(sorted(shown)))


def field_rule(name: str, summary: str, pick: Pick, key: str, value: Any) -> Rule:
    """``value`` is the wrong value, or a function from the right one to it."""

    def change(draft: Draft) -> EditInfo | None:
        entry = pick(draft)
        return None if entry is None else set_field(entry, key, value(entry[key]) if callable(value) else value)

    return rule(name, summary, change)


def absent_rule(owner: str, pick: Pick, key: str) -> Rule:
    def change(draft: Draft) -> EditInfo | None:
        if (entry := pick(draft)) is None:
            return None
        name = label(entry)
        del entry[key]
        return EditInfo(name, names=(key,))

    subject = "the index" if owner == "index" else f"a {owner}"
    return rule(f"{owner}-no-{key.replace('_', '-')}", f"{subject} has no `{key}`", change)


def _last_shard(draft: Draft) -> Json:
    return draft.shards[-1]


def _last_of_several(draft: Draft) -> Json | None:
    if len(draft.shards) == 1 and draft.total > ALIGN:
        draft.cut_also_at(draft.total - ALIGN)
    return draft.shards[-1] if len(draft.shards) > 1 else None


def _reachable_name_rule(name: str, summary: str, file: str) -> Rule:
    """The shard is where the name leads, so only a check of the name can object."""

    def change(draft: Draft) -> EditInfo:
        draft.files[file.replace(os.sep, "/")] = draft.content(_last_shard(draft))
        return set_field(_last_shard(draft), "file", file)._replace(values=(COPY,))

    return rule(name, summary, change)


def _absolute_name(stored: FtwContainer) -> Iterator[Edit]:
    def build(folder: Path) -> Changes:
        draft = Draft(stored)
        _last_shard(draft)["file"] = os.path.abspath(folder / _last_shard(draft)["file"])
        return draft.changes()

    if shard := stored.sample_shard():
        yield Edit(build, shard, "it leads to the shard itself", ("file", shard))


def _same_file_twice(draft: Draft) -> EditInfo | None:
    if draft.total < 2 * ALIGN:
        return None
    draft.cut_also_at(draft.total - 2 * ALIGN, draft.total - ALIGN)  # two of one size, so that the file fits both
    return set_field(_last_shard(draft), "file", draft.shards[-2]["file"])


def _shard_not_object(draft: Draft) -> EditInfo:
    file = _last_shard(draft)["file"]
    draft.index["shards"] = [*draft.shards[:-1], file]
    return EditInfo(file, names=("shard",))


def _link_to_wrong_size(draft: Draft) -> EditInfo:
    shard = _last_shard(draft)
    draft.files |= {shard["file"]: Link(f"../{COPY}"), f"../{COPY}": [*draft.content(shard), bytes(ALIGN)]}
    return EditInfo(shard["file"], f"it has {shard['nbytes'] + ALIGN} bytes, not {shard['nbytes']}", (shard["file"],))


def _folder_of_the_right_size(draft: Draft) -> EditInfo:
    """On most file systems a folder has 4,096 bytes, so a check of the size alone takes it."""
    draft.cut_also_at(draft.total - ALIGN)
    file = _last_shard(draft)["file"]
    draft.files[file] = Folder()
    return EditInfo(file, names=(file,), os_errors=NOT_A_FILE)


def _repeated_key(entries: str, key: str) -> Change:
    def change(draft: Draft) -> EditInfo:
        entry = draft.index[entries][-1]
        draft.index[entries][-1] = with_duplicate(entry, key, entry[key])
        return EditInfo(label(entry), names=(key, label(entry), "duplicate"))

    return change


def _short_of_total(draft: Draft) -> EditInfo | None:
    if draft.total == ALIGN:
        return None
    draft.cut_also_at(draft.total - ALIGN)
    draft.files[draft.shards.pop()["file"]] = None
    return EditInfo("", f"they end at {draft.total - ALIGN}, not at {draft.total}", ("total_bytes", "shard"))


def _shards_past_total(draft: Draft) -> EditInfo:
    file = draft.add_shard(ALIGN)["file"]
    return EditInfo("", f"they end at {draft.total + ALIGN}, not at {draft.total}", ("total_bytes", "shard", file))


def _unaligned_cut(draft: Draft) -> EditInfo:
    draft.cut_also_at(draft.total - ALIGN // 2)
    sizes = tuple(str(shard["nbytes"]) for shard in draft.shards[-2:])
    return EditInfo("", f"the last two have {' and '.join(sizes)} bytes", ("nbytes", OFFSET, "align"), sizes)


def _over_limit(draft: Draft) -> EditInfo | None:
    if draft.total == ALIGN:
        return None
    if len(draft.shards) == draft.total // ALIGN:
        draft.cut(shard[OFFSET] for shard in draft.shards[:-1])
    largest = max(shard["nbytes"] for shard in draft.shards)
    draft.index["shard_limit"] = largest - ALIGN
    detail = f"it has {largest} bytes, and the limit is {largest - ALIGN}"
    return EditInfo("", detail, ("shard_limit", "nbytes"), (str(largest),))


def _empty_shard(draft: Draft) -> EditInfo:
    file = draft.add_shard(0)["file"]
    return EditInfo(file, names=(file, "shard"))


def _without_data(draft: Draft) -> None:
    draft.index["total_bytes"] = 0
    draft.tensors.clear()
    draft.stream.clear()
    draft.cut([])


def _shard_without_tensors(draft: Draft) -> EditInfo:
    _without_data(draft)
    draft.add_shard(0)
    return EditInfo(names=("shard", "tensors"))


def _tensors_without_shard(draft: Draft) -> EditInfo:
    _without_data(draft)
    draft.list_tensor("ckptguard.empty", [0], 0)
    return EditInfo(names=("shard", "tensors"))


SHARD_RULES = (
    _reachable_name_rule("name-parent", "a shard's name leads to the folder above", f"../{COPY}"),
    Rule("name-absolute", "a shard's name is an absolute path", _absolute_name),
    _reachable_name_rule("name-slash", "a shard's name has a slash", f"ckptguard/{COPY}"),
    _reachable_name_rule("name-backslash", "a shard's name has a backslash", f"ckptguard\\{COPY}"),
    field_rule("name-dot-dot", "a shard's name is `..`", _last_shard, "file", ".."),
    field_rule("name-empty", "a shard's name is empty", _last_shard, "file", ""),
    field_rule("name-nul", "a shard's name has a NUL", _last_shard, "file", lambda file: f"{file}\0"),
    field_rule(
        "name-surrogate", "a shard's name has a lone surrogate", _last_shard, "file", lambda file: f"{file}\ud800"
    ),
    field_rule("name-number", "a shard's name is a number", _last_shard, "file", 7),
    rule("name-twice", "two shards are the same file", _same_file_twice),
    rule("shard-not-object", "a shard's entry is a string", _shard_not_object),
    *(absent_rule("shard", _last_shard, key) for key in SHARD_FIELDS),
    shard_rule("shard-long", "a shard has one byte more", lambda path: [Span.of(path), b"\0"]),
    rule("shard-link-wrong-size", "a shard is a link to a file of the wrong size", _link_to_wrong_size),
    field_rule("shard-gap", "there is a gap between two shards", _last_shard, OFFSET, lambda at: at + ALIGN),
    field_rule("shard-overlap", "two shards overlap", _last_of_several, OFFSET, lambda at: at - ALIGN),
    rule("shards-short-of-total", "the shards end before `total_bytes`", _short_of_total),
    rule("shards-past-total", "the shards end after `total_bytes`", _shards_past_total),
    field_rule("shard-offset-unaligned", "a shard's offset is unaligned", _last_shard, OFFSET, lambda at: at + 1),
    field_rule("shard-offset-huge", "a shard's offset is 2^63", _last_shard, OFFSET, 2**63),
    field_rule("shard-offset-false", "the first shard's offset is `false`", lambda d: d.shards[0], OFFSET, False),
    field_rule("shard-end-overflow", "a shard's end overflows 63 bits", _last_shard, OFFSET, 2**63 - ALIGN),
    rule("shard-size-unaligned", "the stream is cut at an unaligned place", _unaligned_cut),
    field_rule("shard-size-true", "a shard's `nbytes` is `true`", _last_shard, "nbytes", True),
    rule("shard-over-limit", "a shard is larger than `shard_limit`", _over_limit),
    rule("shard-empty", "a stream with data has an empty shard", _empty_shard),
    rule("shard-without-tensors", "there is an empty shard and no tensor", _shard_without_tensors),
    rule("tensors-without-shard", "there is an empty tensor and no shard", _tensors_without_shard),
)


def _filled(draft: Draft) -> list[Json]:
    return [entry for entry in in_stream_order(draft.tensors) if entry["nbytes"]]


def _first(draft: Draft) -> Json:
    return _filled(draft)[0]


def _last(draft: Draft) -> Json:
    return _filled(draft)[-1]


def _one_byte(draft: Draft) -> Json:
    return draft.add_tensor(EXTRA, [1])


def _no_bytes(draft: Draft) -> Json:
    return draft.add_tensor(EXTRA, [0], dtype="float32")


def _shape_rule(name: str, summary: str, *more_axes: object) -> Rule:
    return field_rule(name, summary, _last, "shape", lambda shape: [*shape, *more_axes])


def _tensor_not_object(draft: Draft) -> EditInfo:
    draft.index["tensors"] = [*draft.tensors, EXTRA]
    return EditInfo(EXTRA, names=("tensor",), values=(EXTRA,))


def _duplicate_name(draft: Draft) -> EditInfo:
    entry = _last(draft)
    draft.add_tensor(entry["name"], [1], kind=entry["kind"])
    return EditInfo(entry["name"], names=(entry["name"],))


def _removed(position: Callable[[int], int | None]) -> Change:
    def change(draft: Draft) -> EditInfo | None:
        filled = _filled(draft)
        if (at := position(len(filled))) is None:
            return None
        entry = filled[at]
        draft.tensors.remove(entry)
        neighbours = (other["name"] for other in filled[max(at - 1, 0) : at + 2])
        names = (*neighbours, OFFSET, "total_bytes", "tensors")
        return EditInfo(entry["name"], f"no tensor covers the bytes from {entry[OFFSET]}", names, (str(entry[OFFSET]),))

    return change


def _overlap(draft: Draft) -> EditInfo:
    other = _last(draft)
    draft.list_tensor(EXTRA, [1], other[OFFSET])
    return EditInfo(EXTRA, f"it begins where {other['name']} does", (EXTRA, other["name"], OFFSET))


def _past_total(draft: Draft) -> EditInfo:
    draft.list_tensor(EXTRA, [1], draft.total)
    return EditInfo(EXTRA, f"it begins at {draft.total}, where the stream ends", (EXTRA, "total_bytes"))


def _empty_inside(draft: Draft) -> EditInfo:
    large = (entry for entry in draft.tensors if entry["nbytes"] > ALIGN)
    outer = next(large, None) or draft.add_tensor("ckptguard.outer", [2 * ALIGN])
    draft.list_tensor(EXTRA, [0], outer[OFFSET] + ALIGN)
    return EditInfo(EXTRA, f"it is inside {outer['name']}", (EXTRA, outer["name"], OFFSET))


def _bank_rule(name: str, summary: str, rows: Callable[[int], dict[str, int]]) -> Rule:
    """``rows`` gives the name and the count of rows of each new entry, for a count of layers."""

    def change(draft: Draft) -> EditInfo | None:
        if draft.index.get(BANK_LAYERS) is None and all(entry["kind"] != "experts_bank" for entry in draft.tensors):
            draft.index[BANK_LAYERS] = 2
        layers = draft.index.get(BANK_LAYERS)
        if not is_count(layers) or draft.index[BANK_LAYERS] < 2:
            return None
        for entry, count in rows(draft.index[BANK_LAYERS]).items():
            draft.add_tensor(entry, [count, 3], kind="experts_bank")
        return EditInfo(BANK, f"{BANK_LAYERS} is {layers}", (BANK, BANK_LAYERS))

    return rule(name, summary, change)


def _per_layer(layers: int) -> dict[str, int]:
    return {f"{BANK}#L{layer:05d}": 1 for layer in range(layers)}


TENSOR_RULES = (
    rule("tensor-not-object", "a tensor's entry is a string", _tensor_not_object),
    *(absent_rule("tensor", _last, key) for key in TENSOR_FIELDS),
    rule("tensor-name-twice", "two tensors have the same name", _duplicate_name),
    field_rule("tensor-name-number", "a tensor's name is a number", _last, "name", 7),
    field_rule("kind-number", "a tensor's kind is a number", _last, "kind", 7),
    field_rule("dtype-number", "a dtype is a number", _last, "dtype", 32),
    field_rule("dtype-unknown", "a dtype is unknown", _last, "dtype", "float33"),
    field_rule("dtype-attribute", "a dtype is a name in torch that is no dtype", _last, "dtype", "pi"),
    field_rule("shape-string", "a shape is a string", _last, "shape", str),
    _shape_rule("shape-true", "a dimension is `true`", True),
    _shape_rule("shape-float", "a dimension is 1.0", 1.0),
    _shape_rule("shape-negative", "two dimensions are -1", -1, -1),
    # Both products are 0 in 64 bits, as nbytes is.
    field_rule("shape-count-overflow", "the element count overflows", _no_bytes, "shape", [2**32, 2**32]),
    field_rule("shape-size-overflow", "the size in bytes overflows", _no_bytes, "shape", [2**62]),
    field_rule("shape-empty-huge", "an empty shape's strides overflow", _no_bytes, "shape", [0, MAX_INTEGER, 4]),
    # The padded size stays as it is.
    field_rule(
        "size-wrong", "`nbytes` does not fit the shape", _last, "nbytes", lambda n: n + (1 if n % ALIGN else -1)
    ),
    rule("size-true", "`nbytes` is `true`", lambda draft: set_field(_one_byte(draft), "nbytes", True)),
    field_rule("tensor-offset-unaligned", "a tensor's offset is unaligned", _last, OFFSET, lambda at: at + 1),
    field_rule("tensor-offset-false", "the first tensor's offset is `false`", _first, OFFSET, False),
    field_rule("tensor-offset-float", "a tensor's offset is a float", _last, OFFSET, float),
    field_rule("tensor-end-overflow", "a tensor's end overflows 63 bits", _last, OFFSET, 2**63 - ALIGN),
    rule("tensor-past-total", "a tensor lies past `total_bytes`", _past_total),
    rule("tensor-overlap", "two tensors overlap", _overlap),
    rule("first-entry-removed", "no entry covers the first tensor's bytes", _removed(lambda _: 0)),
    rule(
        "middle-entry-removed", "no entry covers a middle tensor's bytes", _removed(lambda n: n // 2 if n > 2 else None)
    ),
    rule("last-entry-removed", "no entry covers the last tensor's bytes", _removed(lambda n: n - 1 if n > 1 else None)),
    rule("empty-inside", "an empty tensor lies inside another", _empty_inside),
    _bank_rule("bank-both-ways", "an expert bank is stored flat and per layer", lambda n: {BANK: n, **_per_layer(n)}),
    _bank_rule("bank-rows", "the layers do not divide a flat bank's rows", lambda n: {BANK: n + 1}),
    _bank_rule("bank-layer-absent", "a per-layer bank lacks its last layer", lambda n: _per_layer(n - 1)),
)


def _root(draft: Draft) -> Json:
    return draft.index


def _number_rule(name: str, literal: str, shown: str) -> Rule:
    def text(index: Json) -> bytes:
        return dump({**index, "ckptguard": _PLACEHOLDER}).replace(f'"{_PLACEHOLDER}"'.encode(), literal.encode())

    return text_rule(name, f"the metadata holds {literal}", text, literal, shown, "ckptguard", "finite")


def _by_position(entries: list[Json]) -> Json:
    return {str(position): entry for position, entry in enumerate(entries)}


INDEX_RULES = (
    *index_rules.SYNTAX_RULES,
    *index_rules.SHARD_RULES,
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
    rule("shard-folder-sized", "a shard of 4,096 bytes is a folder", _folder_of_the_right_size),
    shard_rule("shard-link-loop", "a shard is a link to itself", lambda path: Link(path.name), *NOT_FOUND),
    rule("shard-key-twice", "a shard's entry has `nbytes` twice", _repeated_key("shards", "nbytes")),
    rule("tensor-key-twice", "a tensor's entry has `dtype` twice", _repeated_key("tensors", "dtype")),
    _number_rule("integer-overflow", str(2**63), "integer"),
)
