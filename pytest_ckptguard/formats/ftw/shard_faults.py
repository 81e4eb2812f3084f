"""The rules of FTW shards, each broken alone: their names, entries, files and geometry."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.content import Changes, Link, Span
from pytest_ckptguard.formats.ftw.draft import Draft
from pytest_ckptguard.formats.ftw.edits import Done, absent_rule, field_rule, rule, set_field
from pytest_ckptguard.formats.ftw.index import ALIGN, OFFSET, SHARD_FIELDS
from pytest_ckptguard.formats.index_rules import shard_rule
from pytest_ckptguard.formats.json_text import Json

if TYPE_CHECKING:
    from pytest_ckptguard.formats.ftw import Ftw

COPY = "ckptguard-shard.ftw"


def _last(draft: Draft) -> Json:
    return draft.shards[-1]


def _last_of_several(draft: Draft) -> Json | None:
    if len(draft.shards) == 1 and draft.total > ALIGN:
        draft.cut_also_at(draft.total - ALIGN)
    return draft.shards[-1] if len(draft.shards) > 1 else None


def _reachable_name_rule(name: str, summary: str, file: str) -> Rule:
    """The shard is where the name leads, so only a check of the name can object."""

    def change(draft: Draft) -> Done:
        draft.files[file.replace(os.sep, "/")] = draft.content(_last(draft))
        return set_field(_last(draft), "file", file)._replace(values=(COPY,))

    return rule(name, summary, change)


def _absolute_name(stored: "Ftw") -> Iterator[Edit]:
    def build(folder: Path) -> Changes:
        draft = Draft(stored)
        _last(draft)["file"] = os.path.abspath(folder / _last(draft)["file"])
        return draft.changes()

    if shard := stored.sample_shard():
        yield Edit(build, shard, "it leads to the shard itself", ("file", shard))


def _same_file_twice(draft: Draft) -> Done | None:
    if draft.total < 2 * ALIGN:
        return None
    draft.cut_also_at(draft.total - 2 * ALIGN, draft.total - ALIGN)  # two of one size, so that the file fits both
    return set_field(_last(draft), "file", draft.shards[-2]["file"])


def _not_object(draft: Draft) -> Done:
    file = _last(draft)["file"]
    draft.index["shards"] = [*draft.shards[:-1], file]
    return Done(file, names=("shard",))


def _link_to_wrong_size(draft: Draft) -> Done:
    shard = _last(draft)
    draft.files |= {shard["file"]: Link(f"../{COPY}"), f"../{COPY}": [*draft.content(shard), bytes(ALIGN)]}
    return Done(shard["file"], f"it has {shard['nbytes'] + ALIGN} bytes, not {shard['nbytes']}")


def _short_of_total(draft: Draft) -> Done | None:
    if draft.total == ALIGN:
        return None
    draft.cut_also_at(draft.total - ALIGN)
    draft.files[draft.shards.pop()["file"]] = None
    return Done("", f"they end at {draft.total - ALIGN}, not at {draft.total}", ("total_bytes", "shard"))


def _past_total(draft: Draft) -> Done:
    file = draft.add_shard(ALIGN)["file"]
    return Done("", f"they end at {draft.total + ALIGN}, not at {draft.total}", ("total_bytes", "shard", file))


def _unaligned_cut(draft: Draft) -> Done:
    draft.cut_also_at(draft.total - ALIGN // 2)
    sizes = tuple(str(shard["nbytes"]) for shard in draft.shards[-2:])
    return Done("", f"the last two have {' and '.join(sizes)} bytes", ("nbytes", OFFSET, "align"), sizes)


def _over_limit(draft: Draft) -> Done | None:
    if draft.total == ALIGN:
        return None
    if len(draft.shards) == draft.total // ALIGN:
        draft.cut(shard[OFFSET] for shard in draft.shards[:-1])
    largest = max(shard["nbytes"] for shard in draft.shards)
    draft.index["shard_limit"] = largest - ALIGN
    detail = f"it has {largest} bytes, and the limit is {largest - ALIGN}"
    return Done("", detail, ("shard_limit", "nbytes"), (str(largest),))


def _empty_shard(draft: Draft) -> Done:
    file = draft.add_shard(0)["file"]
    return Done(file, names=(file, "shard"))


def _without_data(draft: Draft) -> None:
    draft.index["total_bytes"] = 0
    draft.tensors.clear()
    draft.stream.clear()
    draft.cut([])


def _shard_without_tensors(draft: Draft) -> Done:
    _without_data(draft)
    draft.add_shard(0)
    return Done(names=("shard", "tensors"))


def _tensors_without_shard(draft: Draft) -> Done:
    _without_data(draft)
    draft.list_tensor("ckptguard.empty", [0], 0)
    return Done(names=("shard", "tensors"))


SHARD_RULES = (
    _reachable_name_rule("name-parent", "a shard's name leads to the folder above", f"../{COPY}"),
    Rule("name-absolute", "a shard's name is an absolute path", _absolute_name),
    _reachable_name_rule("name-slash", "a shard's name has a slash", f"ckptguard/{COPY}"),
    _reachable_name_rule("name-backslash", "a shard's name has a backslash", f"ckptguard\\{COPY}"),
    field_rule("name-dot-dot", "a shard's name is `..`", _last, "file", ".."),
    field_rule("name-empty", "a shard's name is empty", _last, "file", ""),
    field_rule("name-nul", "a shard's name has a NUL", _last, "file", lambda file: f"{file}\0"),
    field_rule("name-surrogate", "a shard's name has a lone surrogate", _last, "file", lambda file: f"{file}\ud800"),
    field_rule("name-number", "a shard's name is a number", _last, "file", 7),
    rule("name-twice", "two shards are the same file", _same_file_twice),
    rule("shard-not-object", "a shard's entry is a string", _not_object),
    *(absent_rule("shard", _last, key) for key in SHARD_FIELDS),
    shard_rule("shard-long", "a shard has one byte more", lambda path: [Span.of(path), b"\0"]),
    rule("shard-link-wrong-size", "a shard is a link to a file of the wrong size", _link_to_wrong_size),
    field_rule("shard-gap", "there is a gap between two shards", _last, OFFSET, lambda at: at + ALIGN),
    field_rule("shard-overlap", "two shards overlap", _last_of_several, OFFSET, lambda at: at - ALIGN),
    rule("shards-short-of-total", "the shards end before `total_bytes`", _short_of_total),
    rule("shards-past-total", "the shards end after `total_bytes`", _past_total),
    field_rule("shard-offset-unaligned", "a shard's offset is unaligned", _last, OFFSET, lambda at: at + 1),
    field_rule("shard-offset-huge", "a shard's offset is 2^63", _last, OFFSET, 2**63),
    field_rule("shard-offset-false", "the first shard's offset is `false`", lambda d: d.shards[0], OFFSET, False),
    field_rule("shard-end-overflow", "a shard's end overflows 63 bits", _last, OFFSET, 2**63 - ALIGN),
    rule("shard-size-unaligned", "the stream is cut at an unaligned place", _unaligned_cut),
    field_rule("shard-size-true", "a shard's `nbytes` is `true`", _last, "nbytes", True),
    rule("shard-over-limit", "a shard is larger than `shard_limit`", _over_limit),
    rule("shard-empty", "a stream with data has an empty shard", _empty_shard),
    rule("shard-without-tensors", "there is an empty shard and no tensor", _shard_without_tensors),
    rule("tensors-without-shard", "there is an empty tensor and no shard", _tensors_without_shard),
)
