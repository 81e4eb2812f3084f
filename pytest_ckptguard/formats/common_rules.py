"""What the rules of all formats share, and the rules of ``contents``, which any format can list."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from pytest_ckptguard.formats.base import Edit, Format, Rule
from pytest_ckptguard.formats.tensor import Shape, Tensor, dtype_named

EXTRA = "ckptguard.extra"
# Deeper than any parser's stack, and never closed, so that it is no JSON either.
DEEP_JSON = b'{"ckptguard":' + b"[" * 100_000
# Its UTF-8 has a byte that Windows-1252 lacks, and a character past 16 bits.
UNESCAPED = "\u2581caf\u00e9 \U0001f999"
JSON_STRING = r'"(?:\\.|[^"\\])*"'
WRAPPING_SIZES = (274177, 67280421310721)  # their product is 2^64 + 1
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
_ODD_NAMES = {
    "slash": "ckptguard/block_0/kernel:0",
    "space": "ckptguard extra weight",
    "unicode": "ckptguard.\u2581caf\u00e9.\U0001f999",
    "punctuation": "ckptguard.\"a\",{b}['c']#1",
    "digits": "0",
    "long": "ckptguard.".ljust(63, "x"),
}


def escaped(document: object) -> bytes:
    """JSON text in which every dot, underscore and slash of a string is an escape."""

    def escape(found: re.Match[str]) -> str:
        return found[0].replace(".", "\\u002e").replace("_", "\\u005f").replace("/", "\\/")

    return re.sub(JSON_STRING, escape, json.dumps(document)).encode()


def ones(shape: Shape, dtype: str = "float32") -> Tensor:
    """A tensor whose bytes are made only when they are read."""
    # A complex number is written as its two floats, since numpy aborts under Wine when it makes one.
    parts, stored = (2, "float32") if dtype == "complex64" else (1, dtype)
    return Tensor(dtype_named(dtype), shape, lambda: np.ones(parts * math.prod(shape), dtype_named(stored)).tobytes())


def _adding(name: str, summary: str, choices: Callable[[], dict[str, dict[str, Tensor]]]) -> Rule:
    """``choices`` gives, by target, the tensors that a case stores before the checkpoint's own."""

    def edits(stored: Format) -> Iterator[Edit]:
        for target, added in choices().items():
            if all(key not in stored.tensors and stored.can_store(key, tensor) for key, tensor in added.items()):
                yield _holding(stored, {**added, **stored.tensors}, target)

    return Rule(name, summary, edits)


def _holding(stored: Format, tensors: dict[str, Tensor], target: str = "") -> Edit:
    return Edit(lambda _: stored.encode(tensors, stored.config), target)


def _only(name: str, summary: str, tensors: dict[str, Tensor]) -> Rule:
    def edits(stored: Format) -> Iterable[Edit]:
        return [_holding(stored, tensors)]

    return Rule(name, summary, edits)


def _shapes() -> dict[str, dict[str, Tensor]]:
    shapes = {
        "scalar": (),
        "one-value": (1,),
        "rank-3": (2, 3, 5),
        "rank-4": (2, 1, 3, 5),
        "rank-6": (2, 1, 3, 1, 2, 2),
    }
    return {target: {EXTRA: ones(shape)} for target, shape in shapes.items()}


def _not_finite() -> dict[str, dict[str, Tensor]]:
    return {"": {EXTRA: Tensor.of(np.array([np.nan, np.inf, -np.inf, -0.0], np.float32))}}


CONTENTS_RULES = (
    # With 15 values, the tensors after it need padding or lose their alignment.
    _adding("dtype", "there is a tensor of this dtype", lambda: {t: {EXTRA: ones((3, 5), t)} for t in _DTYPES}),
    _adding("shape", "there is a tensor of this rank", _shapes),
    _adding(
        "empty-tensor",
        "there is a tensor with no values",
        lambda: {"vector": {EXTRA: ones((0,))}, "matrix": {EXTRA: ones((2, 0, 3))}},
    ),
    _adding(
        "odd-name",
        "a tensor has a name of this kind",
        lambda: {kind: {name: ones((3,))} for kind, name in _ODD_NAMES.items()},
    ),
    _adding("not-finite", "a tensor holds NaN and infinity", _not_finite),
    _adding(
        "many-tensors", "there are 300 more tensors", lambda: {"": {f"{EXTRA}{n}": ones((1,)) for n in range(300)}}
    ),
    _only("one-tensor", "there is a single tensor", {EXTRA: ones((3, 5))}),
    _only("only-empty", "the only tensor has no values", {EXTRA: ones((0,))}),
)
NO_TENSORS = _only("no-tensors", "there is no tensor at all", {})
