"""Proposes other values for a field of a config, from its type, its value and the words of its name.

A proposal is only a guess. The search keeps those that transformers takes, and that change its output.
"""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

WINDOW = 5
ACTIVATION = re.compile(r"(^|_)(act|activation)(_fn|_function|_type)?$")
EPSILON = re.compile(r"(^|_)eps(ilon)?$")
# These fields concern training, generation or speed. A model with another vocabulary, width, depth or context is
# no sibling: its output has another shape, or the tensor groups cover it.
NO_OPTION = re.compile(
    r"^_|token_id|token_index|_tokens$|vocab|dropout|pdrop|layerdrop|initializer|init_|_init|loss|^output_(?!mult)|cache"
    r"|dtype|^summary_|^classifier_(dropout|pooling)|mtp|nextn|to_keep|pretraining|kernels$|mambapy|associative_scan"
    r"|^(mamba_)?chunk_size|cross_attention|_version$|^(model_type|architectures|auto_map|is_encoder_decoder)$"
)
_LIMIT = re.compile(r"cap(ping)?$|clip|clamp|limit$")
_SPAN = re.compile(r"window(_size)?$|chunk_size$|^local_attention$")
_COUNTS_LAYERS = re.compile(
    r"layer(s$|_(idx|id|index|start|end|offset|freq|group))|dense|(period|interval|pattern|_step)$"
)
_HEAD_COUNT = re.compile(r"heads?$|^n_head")
_KV_HEAD_COUNT = re.compile(r"key_value_heads$|kv_heads$|head_kv$")
_USUAL_ACTIVATIONS = ("gelu", "silu", "relu")


class Field(NamedTuple):
    """A field of a config, as transformers has parsed it."""

    key: str  # dotted, in a nested config
    value: Any
    annotation: str = ""  # its declared type
    words: Sequence[str] = ()  # the texts that the code compares it with

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]


class Sizes(NamedTuple):
    """What the proposals need to know of the model and its input."""

    layers: int
    heads: int
    length: int
    activations: Collection[str]


def proposals(field: Field, sizes: Sizes) -> list[list[Any]]:
    """Return a list of values for each option that the field may give. A list's mildest value comes first."""
    value, kinds = field.value, set(re.findall(r"\w+", field.annotation))
    if isinstance(value, bool) or (value is None and "bool" in kinds):
        found: list[list[Any]] = [[not value]] if value is not None else [[True, False]]
    elif isinstance(value, list) or (value is None and "list" in kinds):
        found = _for_list(field, sizes)
    elif isinstance(value, str) or (value is None and not kinds & {"int", "float"}):
        is_activation = ACTIVATION.search(field.name) and value in sizes.activations
        found = [[word] for word in (_USUAL_ACTIVATIONS if is_activation else field.words)]
    elif isinstance(value, int | float | None):
        found = _for_number(field, sizes, is_float=isinstance(value, float) or (not value and "float" in kinds))
    else:
        found = []
    if value and not isinstance(value, bool | list) and kinds & {"None", "Optional"}:
        found.append([None])
    return [[other for other in values if other != value] for values in found]


def _for_number(field: Field, sizes: Sizes, is_float: bool) -> list[list[Any]]:
    name, value = field.name, field.value
    if EPSILON.search(name):
        return [[0.01, 0.1, 0.5]]
    if _LIMIT.search(name):
        return [[2.0, 1.0, 0.5]]
    if _SPAN.search(name):
        return [[window for window in (WINDOW, 3) if window < sizes.length]]
    if re.search(r"theta|base_freq|emb_base", name):
        return [[137.0, 11.0]]
    if re.search(r"rotary_(factor|pct|percentage)", name):
        return [[0.5, 1.0]]
    if is_float:
        return [[value / 2, value * 4] if value and math.isfinite(value) else [0.5]]
    if _KV_HEAD_COUNT.search(name):
        return [[sizes.heads], [1], [sizes.heads // 2] if sizes.heads > 2 else []]
    if name.endswith("window_layers"):  # with 0 all layers slide, also for a runtime that does not read it
        return [[0, 1, 2]]
    if _COUNTS_LAYERS.search(name):
        return [[2, 1, 0]]
    if not value or value < 0:
        return [[16] if re.search(r"size|dim|rank|width", name) else [2, 1]]
    # Halves and doubles keep the sizes aligned for fused and quantised kernels. Fewer heads keep them large.
    other = [value * 2, *([value // 2] if value >= 4 else [])]
    return [[*(other[::-1] if _HEAD_COUNT.search(name) else other), *([WINDOW] if value > sizes.length else [])]]


def _for_list(field: Field, sizes: Sizes) -> list[list[Any]]:
    entries = field.value or []
    if not entries:
        return [[[1]]] if "int" in field.annotation and "layer" in field.name else []
    if all(isinstance(entry, float) for entry in entries):
        return [[[entry / 2 for entry in entries]]] if all(map(math.isfinite, entries)) else []
    if any(isinstance(entry, list | dict) for entry in entries):
        return []
    if len(set(entries)) < len(entries) or isinstance(entries[0], str):
        # One entry for each layer. Its kinds change places, or every other layer gets a kind that it lacks.
        if len(set(entries)) > 1:
            return [[entries[1:] + entries[:1]]]
        others = field.words if isinstance(entries[0], str) else [1 - entries[0]] if entries[0] in (0, 1) else []
        alternating = ([entry if n % 2 else other for n, entry in enumerate(entries)] for other in others)
        return [list(alternating)]
    return [[entries[1:] or [1 - min(entries[0], 1)]]] if type(entries[0]) is int else []
