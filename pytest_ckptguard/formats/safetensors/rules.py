"""The faults and valid variants of a safetensors file."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import (
    CONTENTS_RULES,
    DEEP_JSON,
    NO_TENSORS,
    UNESCAPED,
    WRAPPING_SIZES,
    escaped,
)
from pytest_ckptguard.formats.content import Content, Span, patched
from pytest_ckptguard.formats.json_text import (
    NOT_UTF8,
    Json,
    not_utf8,
    respaced,
    reversed_keys,
    with_duplicate,
    without,
)
from pytest_ckptguard.formats.safetensors.container import SafetensorsContainer, framed, header_text, length_field
from pytest_ckptguard.validator.files import HEADER_LIMIT
from pytest_ckptguard.validator.safetensors import METADATA

OFFSETS = "data_offsets"
FIELDS = ("dtype", "shape", OFFSETS)
_DECOY = '"}}, "ckptguard": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}} \\'
GAP = 8  # keeps every dtype aligned, so that the gap is the only fault


def _edit(stored: SafetensorsContainer, content: Callable[[], Content], *names: str, target: str = "") -> Edit:
    file = stored.file.name
    # A fault of the whole file has no tensor or field that a refusal could name.
    return Edit(lambda _: {file: content()}, target or file, names=names if target else (*names, file, "header"))


def _file_rule(name: str, summary: str, content: Callable[[SafetensorsContainer], Content], *names: str) -> Rule:
    return Rule(name, summary, lambda stored: [_edit(stored, lambda: content(stored), *names)])


def _text_rule(name: str, summary: str, text: Callable[[Json], bytes], *names: str) -> Rule:
    return _file_rule(name, summary, lambda stored: [stored.framed(text(stored.header)), stored.data], *names)


def _header_rule(name: str, summary: str, change: Callable[[Json], Any], *names: str) -> Rule:
    return _text_rule(name, summary, lambda header: header_text(change(header)), *names)


def _metadata_rule(name: str, summary: str, change: Callable[[Json], Any], found: str) -> Rule:
    """``found`` is what the reference reader calls the wrong value."""

    def edits(stored: SafetensorsContainer) -> Iterator[Edit]:
        for edit in _header_rule(name, summary, change).edits(stored):
            yield edit._replace(names=("metadata", "ckptguard", found))

    return Rule(name, summary, edits)


def _padding_rule(name: str, summary: str, padding: Callable[[int], bytes]) -> Rule:
    def content(stored: SafetensorsContainer) -> Content:
        text = header_text(stored.header)
        return [framed(text, padding(len(text))), stored.data]

    return _file_rule(name, summary, content)


def _filled(stored: SafetensorsContainer) -> list[str]:
    """The tensors that have data, in its order."""
    return [name for name, tensor in stored.tensors.items() if tensor.nbytes]


def _entry_rule(name: str, summary: str, field: str, change: Callable[[Json], Any]) -> Rule:
    """A change to the entry of the last tensor that has data and an axis."""

    def edits(stored: SafetensorsContainer) -> Iterator[Edit]:
        for tensor in [tensor for tensor in _filled(stored) if stored.tensors[tensor].shape][-1:]:
            entry = change(stored.header[tensor])
            edit = _with_entries(stored, tensor, {tensor: entry}, stored.data, field.removeprefix("data_").rstrip("s"))
            values = _wrong_values(entry.get(field) if isinstance(entry, dict) else entry, stored.header[tensor])
            yield edit._replace(detail=f"{tensor} is {header_text(entry).decode()}", values=values)

    return Rule(name, summary, edits)


def _wrong_values(wrong: Any, valid: Json) -> tuple[str, ...]:
    """The ways to show a wrong field: whole, or by an item that the valid entry does not have."""
    right = set(map(repr, (*valid["shape"], *valid[OFFSETS])))
    items = [item for item in wrong if repr(item) not in right] if isinstance(wrong, list) else []
    shown = [text for value in (wrong, *items) if value is not None for text in (str(value), json.dumps(value))]
    return tuple(dict.fromkeys(shown))


def _field_rule(name: str, summary: str, field: str, value: Callable[[Any], Any]) -> Rule:
    return _entry_rule(name, summary, field, lambda entry: {**entry, field: value(entry[field])})


def _absent_rule(field: str) -> Rule:
    name = field.removeprefix("data_")
    return _entry_rule(f"{name}-absent", f"a tensor has no `{field}`", field, lambda entry: without(entry, field))


def _with_entries(
    stored: SafetensorsContainer, target: str, entries: Json, data: Span | list[Any], *names: str
) -> Edit:
    def content() -> Content:
        return [stored.framed(header_text({**stored.header, **entries})), *(data if isinstance(data, list) else [data])]

    return _edit(stored, content, target, *names, target=target)


def _moved(stored: SafetensorsContainer, start: int, distance: int) -> Json:
    """The entries whose data begins at ``start`` or later, moved by ``distance``."""
    entries = {name: stored.header[name] for name in stored.tensors}
    return {
        name: {**entry, OFFSETS: [offset + distance for offset in entry[OFFSETS]]}
        for name, entry in entries.items()
        if entry[OFFSETS][0] >= start
    }


def _split(stored: SafetensorsContainer, end: int, resume: int) -> tuple[Span, Span]:
    data = stored.data
    return Span(data.path, data.start, end), Span(data.path, data.start + resume, data.length - resume)


def _gap_before(stored: SafetensorsContainer, names: list[str]) -> Iterator[Edit]:
    for name in names:
        begin = stored.header[name][OFFSETS][0]
        before, after = _split(stored, begin, begin)
        yield _with_entries(stored, name, _moved(stored, begin, GAP), [before, bytes(GAP), after], "offset", "gap")


def _overlap(stored: SafetensorsContainer) -> Iterator[Edit]:
    for name in _filled(stored)[1:][-1:]:
        begin = stored.header[name][OFFSETS][0]
        shared = min(stored.tensors[name].dtype.itemsize, begin)
        data = list(_split(stored, begin - shared, begin))
        yield _with_entries(stored, name, _moved(stored, begin, -shared), data, "offset", "overlap")


def _shared_range(stored: SafetensorsContainer) -> Iterator[Edit]:
    first_of_size: dict[int, str] = {}
    for name in _filled(stored):
        other = first_of_size.setdefault(stored.tensors[name].nbytes, name)
        if other != name:
            begin, end = stored.header[name][OFFSETS]
            entries = _moved(stored, end, begin - end)
            entries[name] = {**stored.header[name], OFFSETS: stored.header[other][OFFSETS]}
            yield _with_entries(stored, name, entries, list(_split(stored, begin, end)), other, "offset", "overlap")
            return


def _range_length(distance: int) -> Callable[[SafetensorsContainer], Iterator[Edit]]:
    """The last range and the file change together, so only the shape disagrees."""

    def edits(stored: SafetensorsContainer) -> Iterator[Edit]:
        for name in _filled(stored)[-1:]:
            begin, end = stored.header[name][OFFSETS]
            change = distance * stored.tensors[name].dtype.itemsize
            entries = {**_moved(stored, end, change), name: {**stored.header[name], OFFSETS: [begin, end + change]}}
            data = [_split(stored, end + min(change, 0), end)[0], bytes(max(change, 0))]
            yield _with_entries(stored, name, entries, data, "offset", "shape")

    return edits


def _negative_offsets(stored: SafetensorsContainer) -> Iterator[Edit]:
    for name in _filled(stored)[:-1][-1:]:
        offsets = [offset - len(stored.data) for offset in stored.header[name][OFFSETS]]
        edit = _with_entries(stored, name, {name: {**stored.header[name], OFFSETS: offsets}}, stored.data, "offset")
        yield edit._replace(values=(str(offsets[0]),))


def _duplicate_key(stored: SafetensorsContainer) -> Iterator[Edit]:
    if stored.tensors:
        name = list(stored.tensors)[-1]
        header = with_duplicate(stored.header, name, stored.header[name])
        yield _edit(stored, lambda: [stored.framed(header_text(header)), stored.data])._replace(detail=f"it is {name}")


def _duplicate_field(stored: SafetensorsContainer) -> Iterator[Edit]:
    for name in _filled(stored)[-1:]:
        entry = with_duplicate(stored.header[name], "dtype", stored.header[name]["dtype"])
        yield _with_entries(stored, name, {name: entry}, stored.data, "dtype", "duplicate")


def _with_metadata(header: Json, value: Any) -> Json:
    return {METADATA: {**(header.get(METADATA) or {}), "ckptguard": value}, **without(header, METADATA)}


def _without_metadata(stored: SafetensorsContainer) -> Iterator[Edit]:
    # Anything but the framework's tag may be something that the model needs.
    if stored.metadata is not None and set(stored.metadata) <= {"format"}:
        yield _edit(stored, lambda: [stored.framed(header_text(without(stored.header, METADATA))), stored.data])


def _bare_metadata_rule(name: str, summary: str, metadata: Json | None) -> Rule:
    def edits(stored: SafetensorsContainer) -> Iterator[Edit]:
        if set(stored.metadata or ()) <= {"format"}:
            header = {**stored.header, METADATA: metadata}
            yield _edit(stored, lambda: [stored.framed(header_text(header)), stored.data])

    return Rule(name, summary, edits)


def _metadata_in_the_middle(header: Json) -> Json:
    entries = list(without(header, METADATA).items())
    entries.insert(len(entries) // 2, (METADATA, _with_metadata(header, "")[METADATA]))
    return dict(entries)


def _with_unknown_fields(header: Json) -> Json:
    return {name: entry if name == METADATA else {**entry, "ckptguard": 1} for name, entry in header.items()}


def _reordered_data(stored: SafetensorsContainer) -> Iterator[Edit]:
    # Widest first, as the usual writer has it, so that every tensor stays aligned.
    order = sorted(stored.tensors, key=lambda name: stored.tensors[name].dtype.itemsize)[::-1]
    if order != list(stored.tensors):
        yield Edit(lambda _: stored.encode({name: stored.tensors[name] for name in order}, None), stored.file.name)


def _length_rule(name: str, summary: str, length: Callable[[SafetensorsContainer], int]) -> Rule:
    return _file_rule(name, summary, lambda stored: patched(stored.file, 0, length_field(length(stored))))


HEADER_RULES = (
    _length_rule("length-zero", "the header's length is 0", lambda _: 0),
    _length_rule("length-past-end", "the header's length runs past the file", lambda s: s.data.start + len(s.data)),
    _length_rule("length-over-limit", "the header's length is over 100,000,000", lambda _: HEADER_LIMIT + 1),
    _length_rule("length-huge", "the header's length is 2^64-1", lambda _: 2**64 - 1),
    _text_rule("not-utf8", "the header is not UTF-8", lambda h: not_utf8(_with_metadata(h, NOT_UTF8)).rstrip(), "utf"),
    _text_rule("not-json", "the header lacks its closing brace", lambda header: header_text(header)[:-1], "json"),
    _header_rule("not-object", "the header is a list", lambda header: [header], "object"),
    _metadata_rule("metadata-number", "a metadata value is a number", lambda h: _with_metadata(h, 1), "integer"),
    _metadata_rule("metadata-list", "the metadata is a list", lambda h: {**h, METADATA: ["ckptguard"]}, "sequence"),
    _entry_rule("entry-not-object", "a tensor's entry is a string", "entry", lambda _: "ckptguard"),
    *map(_absent_rule, FIELDS),
    _field_rule("dtype-unknown", "a dtype is unknown", "dtype", lambda _: "F33"),
    _field_rule("dtype-number", "a dtype is a number", "dtype", lambda _: 32),
    _field_rule("shape-string", "a shape is a string", "shape", str),
    _field_rule("shape-negative", "a dimension is -1", "shape", lambda shape: [-1, *shape[1:]]),
    _field_rule("shape-fraction", "a dimension is a fraction", "shape", lambda shape: [shape[0] + 0.5, *shape[1:]]),
    _field_rule("shape-bool", "a dimension is `true`", "shape", lambda shape: [*shape, True]),
    _field_rule("shape-overflow", "the element count overflows 64 bits", "shape", lambda shape: [2**63, 2, *shape]),
    _field_rule("offsets-string", "the offsets are strings", OFFSETS, lambda offsets: [str(at) for at in offsets]),
    _field_rule("offsets-three", "a range has three offsets", OFFSETS, lambda offsets: [*offsets, offsets[1]]),
    _field_rule("range-reversed", "a range ends before it begins", OFFSETS, lambda offsets: offsets[::-1]),
    Rule("range-short", "a range is one element shorter than its shape needs", _range_length(-1)),
    Rule("range-long", "a range is one element longer than its shape needs", _range_length(1)),
    Rule("gap-at-start", "the first range does not begin at 0", lambda s: _gap_before(s, _filled(s)[:1])),
    Rule("gap", "there is a hole between two ranges", lambda s: _gap_before(s, _filled(s)[1:][-1:])),
    Rule("overlap", "two ranges overlap", _overlap),
    Rule("shared-range", "two tensors have the same range", _shared_range),
    _file_rule("trailing-byte", "a byte follows the last range", lambda s: [Span.of(s.file), b"\0"], "trailing"),
    Rule("duplicate-field", "a tensor's entry has `dtype` twice", _duplicate_field),
    _text_rule("json-deep", "the header opens 100,000 lists", lambda _: DEEP_JSON, "json", "nest"),
    # These keep the count of elements, so that a check of the size alone cannot object.
    _field_rule("shape-negative-pair", "two dimensions are -1", "shape", lambda shape: [*shape, -1, -1]),
    _field_rule("shape-float", "a dimension is 1.0", "shape", lambda shape: [*shape, 1.0]),
    _field_rule("shape-wraps", "the element count is right modulo 2^64", "shape", lambda s: [*s, *WRAPPING_SIZES]),
    _field_rule("offsets-float", "the offsets are floats", OFFSETS, lambda offsets: [float(at) for at in offsets]),
    Rule("offsets-negative", "a range is counted from the end, as in Python", _negative_offsets),
    # Last, since a report's example is the first case, and these do the least harm.
    _text_rule("bom", "the header begins with a byte order mark", lambda h: b"\xef\xbb\xbf" + header_text(h), "bom"),
    _padding_rule("nul-padding", "the header is padded with NUL bytes", lambda length: bytes(8 - length % 8)),
)
VALID_RULES = (
    _header_rule("header-key-order", "the header's keys are in reverse order", reversed_keys),
    _text_rule("header-whitespace", "the header has tabs and line ends inside", lambda h: respaced(h).rstrip()),
    _padding_rule("header-padded", "the header has 64 more spaces", lambda length: b" " * (64 + -length % 8)),
    _padding_rule("header-unaligned", "the data begins at an odd offset", lambda length: b" " * (1 - length % 2)),
    _header_rule("extra-metadata", "the metadata has one more entry", lambda h: _with_metadata(h, "caf\u00e9")),
    Rule("no-metadata", "metadata that holds only `format` is left out", _without_metadata),
    Rule("data-order", "the tensors' data is in another order", _reordered_data),
    _bare_metadata_rule("empty-metadata", "metadata that holds only `format` is empty", {}),
    _header_rule("metadata-order", "the metadata stands between two tensors", _metadata_in_the_middle),
    _header_rule("metadata-json", "a metadata value looks like a header", lambda h: _with_metadata(h, _DECOY)),
    _header_rule("header-large", "the header has more than 1 MiB", lambda h: _with_metadata(h, "x" * 2**20)),
    _text_rule(
        "header-escapes",
        "names and fields are written with `\\u` escapes",
        lambda h: escaped(_with_metadata(h, UNESCAPED)),
    ),
    _padding_rule("length-like-pickle", "the first byte is that of a pickle", lambda n: b" " * ((0x80 - n) % 256)),
)
FORM_RULES = (
    _text_rule("header-leading-space", "the header begins with a space", lambda h: b" " + header_text(h)),
    _padding_rule("header-newlines", "the header is padded with line ends", lambda length: b"\n" * (8 - length % 8)),
    _bare_metadata_rule("null-metadata", "metadata that holds only `format` is `null`", None),
    _header_rule("unknown-field", "each tensor's entry has one more field", _with_unknown_fields),
    Rule("header-duplicate-key", "the header has the same entry of a tensor twice", _duplicate_key),
)
_NO_KNOWN_WRITER = "no known writer, but the safetensors library reads it"
RULES = {
    "header": HEADER_RULES,
    "valid": VALID_RULES,
    "forms": tuple(rule.by(_NO_KNOWN_WRITER) for rule in FORM_RULES),
    "contents": (*CONTENTS_RULES, NO_TENSORS),
}
