"""Say what a few checkpoints alone show of an axis.

One number fits many formulas: 16 may be the hidden size, or four heads of four. So an axis gets every plausible
formula that fits, and a checkpoint passes if any of them holds. Where none is plausible, the axis is checked only
for the very sizes that were seen.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, permutations

from pytest_ckptguard.checkpoints.builders.configs import LAYER_COUNTS, Config, is_key_of, is_size, keys_of
from pytest_ckptguard.checkpoints.model import config_fields as table
from pytest_ckptguard.checkpoints.model.config_sizes import GGUF_TOKENS
from pytest_ckptguard.checkpoints.model.tensor_names import ADAPTER
from pytest_ckptguard.learn.entries import Axis, Draft, Fields
from pytest_ckptguard.learn.rows import Observations, Row

_SMALL = 8  # up to here, a size is as likely to be a constant of the code as a field that happens to equal it
_LARGEST_CONSTANT = 4  # a larger size that no field equals may well be a sum of some
_FUSED = re.compile(r"qkv|c_attn|query_key_value|in_proj|w_pack", re.IGNORECASE)


def plausible_sizes(observations: Observations, rows: Sequence[Row], role: str, model: Draft) -> Axis:
    """The formulas of which one is taken to hold in any valid model. The list is empty if the rows show too little."""
    seen = [row.seen for row in rows]
    flat = observations.samples[rows[0].sample].flat
    fields = model.fields
    numbers = [key for key in fields if fields[key].is_number and key not in model.assumes]
    numbers = [key for key in numbers if not key.endswith("stated_head_size")]
    numbers = [key for key in numbers if not is_key_of(key, *LAYER_COUNTS) and not isinstance(flat.get(key), float)]

    def fitting(texts: Iterator[str] | list[str]) -> list[str]:
        return [text for text in dict.fromkeys(texts) if observations.evaluate(text, rows) == seen]

    has_varied = len(set(seen)) > 1
    is_small = not has_varied and seen[0] <= _SMALL
    named = fitting(_named_formulas(role, numbers, fields, flat))
    if ADAPTER.search(role):
        return named
    unnamed = fitting([key for key in numbers if not is_key_of(key, *table.SIZES)])
    if named:
        # A count of heads is no evidence against a constant, as the name of an embedding or of a kernel is.
        is_doubtful = is_small and all(is_key_of(text, table.HEADS, table.KV_HEADS) for text in named)
        return named + ([] if is_small else unnamed) + ([str(seen[0])] if is_doubtful else [])
    bare = fitting(numbers)
    if has_varied:
        return bare or fitting(_products(numbers)) or fitting(_sums(numbers))
    if is_small and (bare or seen[0] <= _LARGEST_CONSTANT):
        simple = [text for text in fitting(_products(numbers)) if seen[0] > 1 and not re.search(r"\+|/ 2|\*.*\*", text)]
        return [str(seen[0]), *bare, *simple]
    large = [key for key in numbers if is_size(flat.get(key)) and flat[key] > _SMALL]
    multiples = [f"{factor} * {key}" for key in large for factor in (2, 3, 4)]
    return bare and bare + fitting([*multiples, *(f"{one} * {other}" for one, other in combinations(numbers, 2))])


def _named_formulas(role: str, numbers: list[str], fields: Fields, flat: Config) -> Iterator[str]:
    """The formulas that tensors of such a name usually have."""

    def keys(field: table.Field) -> list[str]:
        return keys_of(numbers, field)

    def is_named(pattern: str) -> bool:
        return bool(re.search(pattern, role, re.IGNORECASE))

    if ADAPTER.search(role):
        yield from keys(table.ADAPTER_RANK)
        return
    for field in table.SIZES:
        if is_named(field.tensors):
            yield from keys(field)
    if GGUF_TOKENS in fields and is_named(table.VOCABULARY.tensors):
        yield f"len({GGUF_TOKENS})"
    if is_named(table.POSITIONS.tensors):
        yield from (f"{key} + 2" for key in keys(table.POSITIONS))
    if is_named(table.FEED_FORWARD.tensors):
        yield from (f"2 * {key}" for key in keys(table.FEED_FORWARD) + keys(table.EXPERT_SIZE))
        yield from (key for key in keys(table.FEED_FORWARD) if key not in flat)
    if not is_named(f"{table.HEADS.tensors}|o_proj") or (
        re.search(r"norm|ln_", role, re.IGNORECASE) and not is_named("[qk]_")
    ):
        return
    parts = 3 if _FUSED.search(role) else 2 if is_named(r"kv(_proj)?\b") else 1
    if parts > 1:
        yield from (f"{parts} * {key}" for key in keys(table.HIDDEN))
    for size in (key for key in numbers if re.search(r"head_dim|head_size|d_head|d_kv|(key|value)_length", key)):
        for heads in keys(table.HEADS):
            yield f"{parts} * {heads} * {size}" if parts > 1 else f"{heads} * {size}"
            for groups in keys(table.KV_HEADS):
                if parts > 1:
                    yield f"({heads} + 2 * {groups}) * {size}" if parts == 3 else f"2 * {groups} * {size}"
                elif is_named(table.KEYS_AND_VALUES) or is_named("k_norm"):
                    yield f"{groups} * {size}"


def _products(numbers: list[str]) -> Iterator[str]:
    for key in numbers:
        yield from (f"{factor} * {key}" for factor in (2, 3, 4, 6))
        yield from (f"{key} + 1", f"{key} + 2", f"{key} / 2")
    for one, other in combinations(numbers, 2):
        yield from (f"{one} * {other}", f"2 * {one} * {other}", f"3 * {one} * {other}")
    yield from (f"{one} / {other}" for one, other in permutations(numbers, 2))


def _sums(numbers: list[str]) -> Iterator[str]:
    yield from (f"{one} + {other}" for one, other in combinations(numbers, 2))
    for one, other in permutations(numbers, 2):
        yield from (f"{one} + 2 * {other}", f"({one} / {other}) * ({one} / {other}) + 1")
        yield from (f"{one} * {other} / {third}" for third in numbers if one < other and third not in (one, other))
