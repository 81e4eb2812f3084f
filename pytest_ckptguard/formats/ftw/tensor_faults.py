"""The rules of FTW tensors, each broken alone: their entries, shapes, ranges and expert banks.

Where a change to a stored tensor would break a second rule, the fault is in one more tensor, named EXTRA.
"""

from collections.abc import Callable

from pytest_ckptguard.formats.base import Rule
from pytest_ckptguard.formats.ftw.draft import Draft
from pytest_ckptguard.formats.ftw.edits import Change, Done, absent_rule, field_rule, rule, set_field
from pytest_ckptguard.formats.ftw.index import ALIGN, MAX_INTEGER, OFFSET, TENSOR_FIELDS, in_stream_order
from pytest_ckptguard.formats.json_text import Json, is_count

EXTRA = "ckptguard.extra"
BANK = "ckptguard.bank"
BANK_LAYERS = "expert_bank_num_layers"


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


def _not_object(draft: Draft) -> Done:
    draft.index["tensors"] = [*draft.tensors, EXTRA]
    return Done(EXTRA, names=("tensor",), values=(EXTRA,))


def _duplicate_name(draft: Draft) -> Done:
    entry = _last(draft)
    draft.add_tensor(entry["name"], [1], kind=entry["kind"])
    return Done(entry["name"], names=(entry["name"],))


def _removed(position: Callable[[int], int | None]) -> Change:
    def change(draft: Draft) -> Done | None:
        filled = _filled(draft)
        if (at := position(len(filled))) is None:
            return None
        entry = filled[at]
        draft.tensors.remove(entry)
        neighbours = (other["name"] for other in filled[max(at - 1, 0) : at + 2])
        names = (*neighbours, OFFSET, "total_bytes", "tensors")
        return Done(entry["name"], f"no tensor covers the bytes from {entry[OFFSET]}", names, (str(entry[OFFSET]),))

    return change


def _overlap(draft: Draft) -> Done:
    other = _last(draft)
    draft.list_tensor(EXTRA, [1], other[OFFSET])
    return Done(EXTRA, f"it begins where {other['name']} does", (EXTRA, other["name"], OFFSET))


def _past_total(draft: Draft) -> Done:
    draft.list_tensor(EXTRA, [1], draft.total)
    return Done(EXTRA, f"it begins at {draft.total}, where the stream ends", (EXTRA, "total_bytes"))


def _empty_inside(draft: Draft) -> Done:
    large = (entry for entry in draft.tensors if entry["nbytes"] > ALIGN)
    outer = next(large, None) or draft.add_tensor("ckptguard.outer", [2 * ALIGN])
    draft.list_tensor(EXTRA, [0], outer[OFFSET] + ALIGN)
    return Done(EXTRA, f"it is inside {outer['name']}", (EXTRA, outer["name"], OFFSET))


def _bank_rule(name: str, summary: str, rows: Callable[[int], dict[str, int]]) -> Rule:
    """``rows`` gives the name and the count of rows of each new entry, for a count of layers."""

    def change(draft: Draft) -> Done | None:
        if draft.index.get(BANK_LAYERS) is None and all(entry["kind"] != "experts_bank" for entry in draft.tensors):
            draft.index[BANK_LAYERS] = 2
        layers = draft.index.get(BANK_LAYERS)
        if not is_count(layers) or draft.index[BANK_LAYERS] < 2:
            return None
        for entry, count in rows(draft.index[BANK_LAYERS]).items():
            draft.add_tensor(entry, [count, 3], kind="experts_bank")
        return Done(BANK, f"{BANK_LAYERS} is {layers}", (BANK, BANK_LAYERS))

    return rule(name, summary, change)


def _per_layer(layers: int) -> dict[str, int]:
    return {f"{BANK}#L{layer:05d}": 1 for layer in range(layers)}


TENSOR_RULES = (
    rule("tensor-not-object", "a tensor's entry is a string", _not_object),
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
