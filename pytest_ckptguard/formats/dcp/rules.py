"""The faults of a distributed checkpoint's metadata (``index``) and items (``header``), and its valid variants."""

import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_ckptguard.formats.base import NOT_FOUND, Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.dcp.container import DcpContainer, Draft, Item

_GONE = "ckptguard-gone.distcp"

# Edits the draft. It gets the name and the value of the sample, a tensor with several rows.
Change = Callable[[Draft, str, Any], object]


def _sample(stored: DcpContainer, rank: int) -> str | None:
    """The stored name of the largest weight that can be split along each of its first ``rank`` axes."""
    sizes = {}
    for name, tensor in stored.tensors.items():
        has_chunks = stored.loaded(name) is stored.values[stored.stored_name(name)]  # one in a tuple has none
        if has_chunks and tensor.size and len(tensor.shape) >= rank and min(tensor.shape[:rank]) > 2:
            sizes[stored.stored_name(name)] = tensor.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _rule(name: str, summary: str, change: Change, *names: str, rank: int = 1) -> Rule:
    def files(draft: Draft, sample: str, value: Any) -> Changes:
        change(draft, sample, value)
        return draft.files()

    return _files_rule(name, summary, files, *names, rank=rank)


def _files_rule(
    name: str, summary: str, files: Callable[[Draft, str, Any], Changes], *names: str, rank: int = 1
) -> Rule:
    def edits(stored: DcpContainer) -> Iterator[Edit]:
        sample = _sample(stored, rank)
        if sample is None:
            return

        def build(_: Path) -> Changes:
            return files(Draft(stored), sample, stored.values[sample])

        yield Edit(build, sample, names=(sample, *names), os_errors=NOT_FOUND if _GONE in names else ())

    return Rule(name, summary, edits)


def _whole_rule(name: str, summary: str, files: Callable[[Draft], Changes], *names: str) -> Rule:
    def edits(stored: DcpContainer) -> Iterator[Edit]:
        yield Edit(lambda _: files(Draft(stored)), stored.file.name, names=names)

    return Rule(name, summary, edits)


def _rows(value: Any, *ranges: tuple[int, int]) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offsets and sizes of the chunks that hold these ranges of rows."""
    return [((start, *[0] * (value.dim() - 1)), (end - start, *value.shape[1:])) for start, end in ranges]


def _halves(draft: Draft, name: str, value: Any) -> list[Item]:
    """Store the tensor as two uneven chunks, as two ranks do."""
    middle = len(value) // 2 + 1
    return draft.put(name, value, _rows(value, (0, middle), (middle, len(value))))


def _chunk_outside(draft: Draft, name: str, value: Any) -> None:
    """The sizes still add up, so only a check of each chunk's place can object."""
    last = _halves(draft, name, value)[-1]
    last.offsets = (len(value), *[0] * (value.dim() - 1))
    draft.metadata.state_dict_metadata[name].chunks[-1].offsets = draft.stored.torch.Size(last.offsets)


def _chunks_overlap(draft: Draft, name: str, value: Any) -> None:
    """Every element is stored, and one row is stored again with other values."""
    _, last = draft.put(name, value, _rows(value, (1, len(value)), (0, 2)))
    other = value[:2].clone()
    other[1] = value[2]
    last.data = draft.saved(other)


def _place_absent(draft: Draft, name: str, value: Any) -> None:
    _, last = _halves(draft, name, value)
    draft.items.remove(last)


def _place_rule(name: str, summary: str, change: Callable[[Any, int], dict[str, object]], *names: str) -> Rule:
    """A rule that changes where the metadata says that a chunk is. ``change`` gets that and the size of its file."""

    def files(draft: Draft, sample: str, value: Any) -> Changes:
        (item,) = draft.put(sample, value)
        data_files = draft.data_files()
        place = draft.stored.place_of(draft.metadata, item)
        vars(place).update(change(place, place.offset + place.length))  # `put` makes it the last of its file
        return {**data_files, draft.stored.file.name: pickle.dumps(draft.metadata)}

    return _files_rule(name, summary, files, *names)


def _item_rule(name: str, summary: str, saved: Callable[[Any, Any], Any], *names: str) -> Rule:
    """A rule that stores something else in the place of a chunk. ``saved`` gets torch and the right chunk."""

    def change(draft: Draft, sample: str, value: Any) -> None:
        (item,) = draft.put(sample, value)
        item.data = draft.saved(saved(draft.stored.torch, value))

    return _rule(name, summary, change, *names)


def _item_zeros(draft: Draft, name: str, value: Any) -> None:
    (item,) = draft.put(name, value)
    item.data = bytes(len(item.data))


def _not_metadata(draft: Draft) -> Changes:
    return {draft.stored.file.name: pickle.dumps(list(draft.metadata.state_dict_metadata))}


def _on_ranks(items: list[Item]) -> None:
    for rank, item in enumerate(items):
        item.file = f"__ckptguard{rank}_0.distcp"


def _grid(draft: Draft, name: str, value: Any) -> None:
    """Four chunks, as under tensor and data parallelism at once. They are listed last first."""
    (height, width), rest = value.shape[:2], value.shape[2:]
    rows, columns = ((1, height - 1), (0, 1)), ((2, width - 2), (0, 2))
    chunks = [((top, left, *[0] * len(rest)), (down, across, *rest)) for top, down in rows for left, across in columns]
    _on_ranks(draft.put(name, value, chunks))


def _empty_chunk(draft: Draft, name: str, value: Any) -> None:
    _on_ranks(draft.put(name, value, _rows(value, (0, len(value)), (len(value), len(value)))))


def _by_column(draft: Draft, name: str, value: Any) -> None:
    (item,) = draft.put(name, value)
    item.data = draft.saved(value.transpose(0, 1).contiguous().transpose(0, 1))


def _file_for_each(draft: Draft) -> Changes:
    for number, item in enumerate(draft.items):
        item.file = f"__ckptguard_{number}.distcp"
    return draft.files()


def _reversed(draft: Draft) -> Changes:
    draft.items.reverse()
    described = draft.metadata.state_dict_metadata
    draft.metadata.state_dict_metadata = dict(reversed(described.items()))
    return draft.files()


def _older_metadata(draft: Draft) -> Changes:
    for field in ("storage_meta", "version"):
        vars(draft.metadata).pop(field, None)
    return {draft.stored.file.name: pickle.dumps(draft.metadata, protocol=3)}


INDEX_RULES = (
    _whole_rule("not-metadata", "the metadata is a pickled list", _not_metadata, "metadata"),
    _rule(
        "chunk-absent",
        "no chunk holds a tensor's last row, as when a rank is lost",
        lambda draft, name, value: draft.put(name, value, _rows(value, (0, len(value) - 1))),
        "chunk",
    ),
    _rule("chunk-outside", "a chunk lies outside its tensor", _chunk_outside, "chunk"),
    _rule("chunks-overlap", "two chunks hold one row, with other values", _chunks_overlap, "chunk", "overlap"),
    _rule("place-absent", "the metadata does not say where a chunk is stored", _place_absent, "storage"),
    _place_rule("file-unknown", "a chunk is in a file that is not there", lambda *_: {"relative_path": _GONE}, _GONE),
    _place_rule(
        "offset-past-end", "a chunk begins past its file's end", lambda _, size: {"offset": size + 8}, "offset"
    ),
    _place_rule("length-short", "a chunk's `length` is halved", lambda at, _: {"length": at.length // 2}, "length"),
)
HEADER_RULES = (
    _rule("item-zeros", "a chunk's bytes are all zero, as after a write that was lost", _item_zeros, ".distcp"),
    _item_rule("item-not-tensor", "a chunk is a list", lambda _, value: [value]),
    _item_rule("item-short", "a chunk has a row less than the metadata says", lambda _, value: value[:-1].clone()),
    _item_rule(
        "item-long",
        "a chunk has a row more than the metadata says",
        lambda torch, value: torch.cat([value[-1:], value]),
    ),
    _item_rule(
        "item-dtype",
        "a chunk has another dtype than the metadata says",
        lambda torch, value: torch.ones_like(value, dtype=torch.int16 if value.dtype == torch.int8 else torch.int8),
        "dtype",
    ),
)
VALID_RULES = (
    _rule("two-ranks", "a tensor is two uneven chunks of rows, in two files", lambda *args: _on_ranks(_halves(*args))),
    _rule("chunk-grid", "a tensor is split along two axes, and its chunks are listed last first", _grid, rank=2),
    _rule("empty-chunk", "a tensor has a chunk with no rows, as a rank without a share writes", _empty_chunk),
    _rule("not-contiguous", "a chunk is stored by column", _by_column, rank=2),
    _whole_rule("file-for-each", "each item has a file, and the old files are empty", _file_for_each),
    _whole_rule("item-order", "the items and the metadata's names are in reverse order", _reversed),
    _whole_rule(
        "older-metadata", "the metadata has no `storage_meta` or `version`, as in older files", _older_metadata
    ),
)
RULES = {"header": HEADER_RULES, "index": INDEX_RULES, "valid": VALID_RULES, "contents": CONTENTS_RULES}
