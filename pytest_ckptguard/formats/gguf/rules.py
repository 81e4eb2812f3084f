"""The faults of GGUF, and the forms that only its specification forbids."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_ckptguard.formats.base import NOT_FOUND, Edit, Rule
from pytest_ckptguard.formats.common_rules import WRAPPING_SIZES
from pytest_ckptguard.formats.gguf.container import GgufContainer, GgufFile, Pair, Record, pair, u32, u64
from pytest_ckptguard.formats.tensor import Tensor, aligned
from pytest_ckptguard.validator.gguf import (
    ALIGNMENT,
    ARCHITECTURE,
    MAX_NAME,
    MAX_RANK,
    SPLIT_COUNT,
    SPLIT_NO,
    SPLIT_TENSORS,
)
from pytest_ckptguard.validator.gguf_types import ARRAY, BOOL, STRING, UINT64

QUANTIZATION_VERSION = "general.quantization_version"
KEY = "ckptguard.extra"
LONG_NAME = "ckptguard.".ljust(MAX_NAME + 1, "x")
UNKNOWN_TYPE = 999
RETIRED_TYPE = 4  # Q4_2
_UNKNOWN_ITEMS = Pair(KEY, u32(ARRAY) + u32(UNKNOWN_TYPE) + u64(1))
SPARE = Tensor.of(np.ones(8, np.float32))


def _edit(file: str, part: GgufFile, target: str, names: tuple[str, ...], shown: object = None) -> Edit:
    values = () if shown is None else (str(shown),)
    return Edit(lambda _: {file: part.content()}, target, names=names, values=values)


def file_rule(
    name: str, summary: str, change: Callable[[GgufFile], GgufFile], *names: str, shown: object = None
) -> Rule:
    """A change to the first part, which has the metadata."""

    def edits(stored: GgufContainer) -> Iterator[Edit]:
        file = stored.file.name
        old = stored.parts[file]
        part = change(old)
        is_count_negative = (
            len(part.pairs) + part.miscounted_pairs < 0 or len(part.records) + part.miscounted_records < 0
        )
        if part != old and not is_count_negative:
            yield _edit(file, part, file, names, shown)

    return Rule(name, summary, edits)


def _version_rule(version: int) -> Rule:
    return file_rule(
        f"version-{version}", f"the version is {version}", lambda p: replace(p, version=version), "version"
    )


def _count_rule(name: str, summary: str, **miscounted: Any) -> Rule:
    # A reader meets a wrong count as nonsense in a later field.
    return file_rule(
        name, summary, lambda part: replace(part, **miscounted), "count", "header", "key", "tensor", ".gguf"
    )


def _pair_rule(name: str, summary: str, added: Pair, *names: str, shown: object = None) -> Rule:
    return file_rule(name, summary, lambda part: part.with_pair(added), "ckptguard", *names, shown=shown)


def _past_end_rule(name: str, summary: str, types: bytes, width: int) -> Rule:
    def edits(stored: GgufContainer) -> Iterable[Edit]:
        # Not much further: the gguf package would loop over every item that is not there.
        length = (stored.file.stat().st_size + stored.parts[stored.file.name].alignment) // width + 64
        return _pair_rule(name, summary, Pair(KEY, types + u64(length)), "length", shown=length).edits(stored)

    return Rule(name, summary, edits)


def alignment_rule(name: str, summary: str, stated: Pair, used: int) -> Rule:
    def change(part: GgufFile) -> GgufFile:
        is_same = part.alignment == used and stated == pair(ALIGNMENT, used)
        return part if is_same else replace(part.without(ALIGNMENT).with_pair(stated), alignment=used)

    return file_rule(name, summary, change, "alignment")


def _absent_rule(name: str, summary: str, required: Callable[[GgufContainer], list[str]]) -> Rule:
    def edits(stored: GgufContainer) -> Iterator[Edit]:
        file = stored.file.name
        for key in required(stored):
            if key in stored.metadata:
                yield _edit(file, stored.parts[file].without(key), key, (key.rpartition(".")[2],))

    return Rule(name, summary, edits)


def _quantization_keys(stored: GgufContainer) -> list[str]:
    return [QUANTIZATION_VERSION] if any(tensor.packing for tensor in stored.tensors.values()) else []


def _family_keys(stored: GgufContainer) -> list[str]:
    """The two that every architecture in the specification requires."""
    return [f"{stored.metadata.get(ARCHITECTURE)}.{key}" for key in ("block_count", "embedding_length")]


def _duplicate_key(stored: GgufContainer) -> Iterator[Edit]:
    file = stored.file.name
    for twice in stored.parts[file].pairs[:1]:
        yield _edit(file, stored.parts[file].with_pair(twice), twice.key, (twice.key,))


def _record_rule(name: str, summary: str, change: Callable[[GgufFile, Record], Record | None], *names: str) -> Rule:
    """A change to the last tensor with data that ``change`` takes."""

    def edits(stored: GgufContainer) -> Iterator[Edit]:
        for file, part in reversed(stored.parts.items()):
            for old in reversed(part.records):
                if old.tensor.nbytes and (new := change(part, old)):
                    records = tuple(new if record is old else record for record in part.records)
                    shown = new.code if new.code != old.code else None
                    yield _edit(file, replace(part, records=records), old.name, (old.name, *names), shown)
                    return

    return Rule(name, summary, edits)


def _added_record_rule(name: str, summary: str, record: Callable[[GgufContainer], Record], *names: str) -> Rule:
    def edits(stored: GgufContainer) -> Iterator[Edit]:
        if not stored.tensors:
            return
        added = record(stored)
        last = list(stored.parts)[-1]
        parts = {
            file: part.with_value(SPLIT_TENSORS, len(stored.tensors) + 1) if part.find(SPLIT_TENSORS) else part
            for file, part in stored.parts.items()
        }
        parts[last] = replace(parts[last], records=(*parts[last].records, added))
        called = (added.name[:40], *names)
        yield Edit(lambda _: {file: part.content() for file, part in parts.items()}, added.name, names=called)

    return Rule(name, summary, edits)


def _small_namesake(stored: GgufContainer) -> Record:
    return Record(list(stored.tensors)[-1], SPARE.shape, 0, SPARE)


def _namesake(stored: GgufContainer) -> Record:
    return [record for part in stored.parts.values() for record in part.records][-1]


def _long_named(stored: GgufContainer) -> Record:
    return Record(LONG_NAME, SPARE.shape, 0, SPARE)


def _of_rank_5(part: GgufFile, record: Record) -> Record | None:
    missing = MAX_RANK + 1 - len(record.shape)
    return record._replace(shape=(1,) * missing + record.shape) if missing > 0 else None


def _wrapping_shape(part: GgufFile, record: Record) -> Record | None:
    return record._replace(shape=(*WRAPPING_SIZES, *record.shape)) if len(record.shape) <= 2 else None


def _wrapping_offset(part: GgufFile, record: Record) -> Record:
    """Added to the start of the data in 64 bits, it leads back into the header."""
    earlier = part.records[: part.records.index(record)]
    offset = sum(aligned(other.tensor.nbytes, part.alignment) for other in earlier)
    return record._replace(shift=2**64 - part.alignment - offset)


def _broken_block(part: GgufFile, record: Record) -> Record | None:
    if not record.tensor.packing:
        return None
    return record._replace(shape=(*record.shape[:-1], record.shape[-1] - 1))


def _overlapping(part: GgufFile, record: Record) -> Record | None:
    earlier = part.records[: part.records.index(record)]
    is_first = not any(other.tensor.nbytes for other in earlier)
    return None if is_first else record._replace(shift=-part.alignment)


def _past_end(part: GgufFile, record: Record) -> Record:
    return record._replace(shift=sum(aligned(each.tensor.nbytes, part.alignment) for each in part.records))


def _part_absent(stored: GgufContainer) -> Iterator[Edit]:
    if len(stored.parts) > 1:
        file = list(stored.parts)[-1]
        yield Edit(lambda _: {file: None}, file, names=(file, "split"), os_errors=NOT_FOUND)


def _split_rule(name: str, key: str, right: Callable[[GgufContainer], int], position: int) -> Rule:
    def edits(stored: GgufContainer) -> Iterator[Edit]:
        if len(stored.parts) > 1:
            file, wrong = list(stored.parts)[position], right(stored) + 1
            edit = _edit(file, stored.parts[file].with_value(key, wrong), file, ("split",), wrong)
            yield edit._replace(detail=f"it is {wrong}, not {wrong - 1}")

    return Rule(name, f"a part's `{key}` is one too high", edits)


HEADER_RULES = (
    file_rule(
        "magic", "the magic is not GGUF", lambda part: replace(part, magic=b"GGUX"), "magic", "GGUF file", shown="GGUX"
    ),
    *map(_version_rule, (0, 1, 4)),
    _count_rule("key-count-high", "the count of keys is one too high", miscounted_pairs=1),
    _count_rule("key-count-low", "the count of keys is one too low", miscounted_pairs=-1),
    _count_rule("tensor-count-high", "the count of tensors is one too high", miscounted_records=1),
    _past_end_rule("string-past-end", "a string runs past the end", u32(STRING), 1),
    _past_end_rule("array-past-end", "an array runs past the end", u32(ARRAY) + u32(UINT64), 8),
    _pair_rule("value-type", "a value's type is unknown", Pair(KEY, u32(UNKNOWN_TYPE)), "type", shown=UNKNOWN_TYPE),
    Rule("duplicate-key", "a key is there twice", _duplicate_key),
    alignment_rule("alignment-zero", "the alignment is 0", pair(ALIGNMENT, 0), 32),
    alignment_rule("alignment-type", "the alignment is a uint64", Pair(ALIGNMENT, u32(UINT64) + u64(32)), 32),
    alignment_rule("alignment-12", "the alignment is not a multiple of 8", pair(ALIGNMENT, 12), 12),
    _added_record_rule("name-twice", "two tensors have the same name", _small_namesake, "duplicate"),
    _record_rule(
        "shape-overflow",
        "the element count overflows 64 bits",
        lambda _, record: record._replace(shape=(2**32, 2**32, *record.shape[-2:])),
        "shape",
        "overflow",
    ),
    _record_rule("type-unknown", "a tensor's type is unknown", lambda _, r: r._replace(code=UNKNOWN_TYPE), "type"),
    _record_rule("type-retired", "a tensor's type is retired", lambda _, r: r._replace(code=RETIRED_TYPE), "type"),
    _record_rule("block-size", "a quantised row is not whole blocks", _broken_block, "block"),
    _record_rule(
        "offset-unaligned", "an offset is unaligned", lambda p, r: r._replace(lead=p.alignment // 2), "offset"
    ),
    _record_rule("overlap", "two tensors overlap", _overlapping, "offset", "overlap"),
    _record_rule("offset-past-end", "a tensor lies past the end", _past_end, "offset"),
    _absent_rule("no-architecture", f"`{ARCHITECTURE}` is absent", lambda _: [ARCHITECTURE]),
    _absent_rule("no-family-key", "a key that the architecture requires is absent", _family_keys),
    _added_record_rule("tensor-twice", "a tensor is there twice, with the same shape", _namesake, "duplicate"),
    _pair_rule("key-empty", "a key is empty", pair("", 1), "key"),
    _pair_rule("item-type", "an array's type is unknown", _UNKNOWN_ITEMS, "type", shown=UNKNOWN_TYPE),
    _pair_rule("string-huge", "a string's length is 2^63", Pair(KEY, u32(STRING) + u64(2**63)), "length", "string"),
    _count_rule("tensor-count-huge", "the count of tensors is past 2^62", miscounted_records=2**62),
    _record_rule("shape-wraps", "the element count is right modulo 2^64", _wrapping_shape, "shape", "overflow"),
    _record_rule("offset-wraps", "an offset is just below 2^64", _wrapping_offset, "offset"),
)
_TAKEN = "no known writer, but llama.cpp loads it"
_OF_DIFFUSION_MODELS = "GGUF conversions of image and video models"
# These break the specification, and common loaders take them all the same. A reader may show what they
# change, so the catalogue compares their results by numbers.
LENIENT_FORMS = (
    _pair_rule("bool-2", "a bool is 2", Pair(KEY, u32(BOOL) + b"\2")).by(_TAKEN),
    _pair_rule("key-not-ascii", "a key is not ASCII", pair("ckptguard.caf\u00e9", 1)).by(_TAKEN),
    _pair_rule("key-too-long", "a key has 65,536 bytes", pair(KEY.ljust(2**16, "x"), 1)).by(_TAKEN),
    _added_record_rule("name-too-long", "one more tensor has a name of 65 bytes", _long_named).by(_OF_DIFFUSION_MODELS),
    _record_rule("rank-5", "a tensor has five dimensions, of which the first are 1", _of_rank_5).by(
        _OF_DIFFUSION_MODELS
    ),
    _absent_rule(
        "no-quantization-version", f"a quantised model has no `{QUANTIZATION_VERSION}`", _quantization_keys
    ).by("scripts that quantise with the gguf package, and never set the key"),
)
INDEX_RULES = (
    Rule("part-absent", "a part of a split file is absent", _part_absent),
    _split_rule("split-number", SPLIT_NO, lambda stored: len(stored.parts) - 1, -1),
    _split_rule("split-count", SPLIT_COUNT, lambda stored: len(stored.parts), 0),
    _split_rule("split-tensor-count", SPLIT_TENSORS, lambda stored: len(stored.tensors), 0),
)
