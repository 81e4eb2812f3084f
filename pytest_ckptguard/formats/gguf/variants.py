"""The valid variants of GGUF, the forms of its container, and its other contents."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.common_rules import CONTENTS_RULES, EXTRA, NO_TENSORS, UNESCAPED
from pytest_ckptguard.formats.content import Span, zeros
from pytest_ckptguard.formats.gguf.container import GgufContainer, GgufFile, Pair, pair, string, u32, u64
from pytest_ckptguard.formats.gguf.rules import KEY, QUANTIZATION_VERSION, alignment_rule, file_rule
from pytest_ckptguard.formats.tensor import Packing, Tensor
from pytest_ckptguard.validator.gguf import ALIGNMENT
from pytest_ckptguard.validator.gguf_types import ARRAY, STRING, TENSOR_TYPES, UINT8

# One value of each type but the array, by the type's number. The integers need their whole width and their sign.
_VALUES = {
    kind: struct.pack(f"<{code}", value)
    for kind, code, value in (
        *((0, "B", 2**8 - 1), (1, "b", -(2**7)), (2, "H", 2**16 - 1), (3, "h", -(2**15))),
        *((4, "I", 2**32 - 1), (5, "i", -(2**31)), (6, "f", 0.5), (7, "?", True)),
        *((10, "Q", 2**64 - 1), (11, "q", -(2**63)), (12, "d", 0.1)),
    )
} | {STRING: string(UNESCAPED)}


def _array(kind: int, *items: bytes) -> bytes:
    return u32(kind) + u64(len(items)) + b"".join(items)


def _keys_rule(name: str, summary: str, values: Callable[[], list[bytes]]) -> Rule:
    """More keys, which come before the model's own: a parser that loses its place in one cannot recover."""

    def edits(stored: GgufContainer) -> Iterator[Edit]:
        def changed() -> GgufFile:
            added = (Pair(f"{KEY}{number}", raw) for number, raw in enumerate(values()))
            return replace(part, pairs=(*part.pairs[:1], *added, *part.pairs[1:]))

        file, part = stored.file.name, stored.parts[stored.file.name]
        yield Edit(lambda _: {file: changed().content()}, file)

    return Rule(name, summary, edits)


def _header_end_rule(name: str, summary: str, alignment: int, remainder: int) -> Rule:
    """A variant with this alignment, whose header ends ``remainder`` bytes past a multiple of 64."""

    def change(part: GgufFile) -> GgufFile:
        stated = part.with_value(ALIGNMENT, alignment) if alignment != part.alignment else part
        # With no padding, the first piece of a file is exactly its header.
        length = len(next(replace(stated.with_value(KEY, ""), alignment=1).content()))
        return replace(stated.with_value(KEY, "x" * ((remainder - length) % 64)), alignment=alignment)

    return file_rule(name, summary, change)


def _with_gaps(part: GgufFile) -> GgufFile:
    return replace(part, records=tuple(record._replace(lead=part.alignment) for record in part.records))


def _without_final_padding(stored: GgufContainer) -> Iterator[Edit]:
    file = stored.file.name
    if stored.files[file].data_end < stored.file.stat().st_size:
        yield Edit(lambda _: {file: Span(stored.file, 0, stored.files[file].data_end)}, file)


def _quantised(stored: GgufContainer) -> Iterator[Edit]:
    def edit(packing: Packing) -> Edit:
        tensor = Tensor(np.dtype(np.uint8), (3, packing.elements), lambda: zeros(3 * packing.nbytes), packing)
        config = {QUANTIZATION_VERSION: 2, **stored.metadata}
        return Edit(lambda _: stored.encode({EXTRA: tensor, **stored.tensors}, config), packing.name)

    for kind in TENSOR_TYPES.values():
        # Q8_1 and Q8_K hold only the activations of a product, and are never stored.
        if kind.block_elements > 1 and kind.dtype not in ("Q8_1", "Q8_K"):
            yield edit(Packing(*kind))


VALID_RULES = (
    file_rule("version-2", "the version is 2", lambda part: replace(part, version=2)),
    alignment_rule("alignment-64", "the alignment is 64", pair(ALIGNMENT, 64), 64),
    file_rule("extra-metadata", "there is one more key", lambda part: part.with_value(KEY, ["caf\u00e9", ""])),
    file_rule("header-key-order", "the keys are in reverse order", lambda part: replace(part, pairs=part.pairs[::-1])),
    _header_end_rule("alignment-64-padded", "the alignment is 64, and 32 would find the data elsewhere", 64, 1),
    _header_end_rule("alignment-4096", "the alignment is 4096, so that the tensors are padded", 4096, 1),
    _header_end_rule("header-aligned", "the header ends where the data begins, with no padding", 32, 0),
    _keys_rule("value-types", "there is a key of every type", lambda: [u32(k) + v for k, v in _VALUES.items()]),
    _keys_rule(
        "array-types",
        "there is an array of every type",
        lambda: [u32(ARRAY) + _array(kind, value, value, value) for kind, value in _VALUES.items()],
    ),
    _keys_rule(
        "empty-values",
        "there are an empty string and empty arrays",
        lambda: [u32(STRING) + string(""), *(u32(ARRAY) + _array(kind) for kind in (STRING, UINT8))],
    ),
    _keys_rule(
        "long-values",
        "a string has more than 1 MiB, and an array has 2,000 strings",
        lambda: [u32(STRING) + string("x" * 2**20), u32(ARRAY) + _array(STRING, *[string("a")] * 2000)],
    ),
    file_rule("tensor-order", "the tensors are in reverse order", lambda p: replace(p, records=p.records[::-1])),
)
FORM_RULES = (
    _header_end_rule("alignment-24", "the alignment is 24, which is no power of two", 24, 1).by(
        "no known writer, but the GGUF specification allows any multiple of 8"
    ),
    _keys_rule(
        "nested-array",
        "an array holds arrays",
        lambda: [u32(ARRAY) + _array(ARRAY, _array(UINT8, b"\1"), _array(UINT8, b"\2", b"\3"))],
    ).by("the gguf package's writer, when it is given lists of lists"),
    file_rule("data-gaps", "there is a gap before each tensor", _with_gaps).by(
        "no known writer, but each tensor has its own offset"
    ),
    Rule("no-final-padding", "the last tensor is not padded", _without_final_padding).by(
        "writers that pad only between tensors"
    ),
)
CONTENTS = (*CONTENTS_RULES, NO_TENSORS, Rule("quantised", "there is a tensor of this type", _quantised))
