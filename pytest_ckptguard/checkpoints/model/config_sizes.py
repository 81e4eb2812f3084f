"""Finds the sizes that a config states, in nested sections too, and checks each against the tensors' shapes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pytest_ckptguard.checkpoints.model import config_fields as fields
from pytest_ckptguard.checkpoints.model.config_fields import Field
from pytest_ckptguard.checkpoints.model.tensor_names import EMBEDDING, HEAD, Place
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.gguf import ARCHITECTURE
from pytest_ckptguard.formats.tensor import Shape

KeyPath = tuple[str, ...]
GGUF_TOKENS = "tokenizer.ggml.tokens"
GGUF_PREDICTION_LAYERS = "nextn_predict_layers"
_TEXT_SECTIONS = ("text", "llm", "language", "lm", "text_model", "model")
_TENSORS_OF_SECTION = {"vision": "vis|image|img|vit", "audio": "audio|speech"}
_LAYER_COUNTS = (fields.LAYERS, fields.ENCODER_LAYERS, fields.DECODER_LAYERS)
_HEAD_COUNTS = (fields.HEADS, fields.ENCODER_HEADS, fields.DECODER_HEADS)
_SEPARATE_HEAD_SIZES = (*fields.HEAD_SIZE.names, "v_head_dim", "kv_channels", "attention_head_dim", "head_size")


class Grouping(NamedTuple):
    """How the attention heads share the key and value heads."""

    heads: int
    head_size: int
    axes: Mapping[str, int]  # by tensor, the axis along which the key or value heads lie


@dataclass(frozen=True)
class Setting:
    """One size that a config states, and what the tensors say about it.

    A config may state the same size under several keys. A case changes them all, since a loader may read any one.
    """

    field: Field
    values: Mapping[KeyPath, Any]
    is_confirmed: bool = False  # the tensors leave it no other value
    is_derivable: bool = False  # a loader can work it out from other fields
    must_divide: int | None = None
    stacks: tuple[str, ...] = ()  # the lists of layers that it counts
    grouping: Grouping | None = None

    @property
    def name(self) -> str:
        return ".".join(next(iter(self.values)))

    @property
    def value(self) -> Any:
        return next(iter(self.values.values()))


def find_settings(config: Config, shapes: Mapping[str, Shape], places: Mapping[str, Place]) -> list[Setting]:
    """The sizes that ``config`` states for a model whose tensors have these shapes."""
    return list(_Section(config, (), shapes, places).settings())


def find_adapter_rank(config: Config, shapes: Mapping[str, Shape]) -> list[Setting]:
    """The rank that the config of a LoRA adapter states, if the adapter's matrices have it."""
    field = fields.ADAPTER_RANK
    matrices = _matching(shapes, field.tensors).values()
    stated = {(key,): config[key] for key in field.names if _is_size(config.get(key))}
    return [
        Setting(field, {path: rank}, is_confirmed=True)
        for path, rank in stated.items()
        if any(rank in shape for shape in matrices)
    ]


def layers_by_stack(places: Mapping[str, Place]) -> dict[str, set[int]]:
    """The numbers of the layers in each list of layers, such as ``{"model.layers.": {0, 1}}``."""
    stacks = defaultdict(set)
    for place in places.values():
        if place.stack is not None:
            stacks[place.stack].add(place.numbers[0])
    return stacks


class _Section:
    """The root of a config or an object in it, such as ``vision_config``, with the tensors that it describes."""

    def __init__(self, values: Config, path: KeyPath, shapes: Mapping[str, Shape], places: Mapping[str, Place]) -> None:
        values = {key: value for key, value in values.items() if isinstance(key, str)}  # a pickle may have others
        self.values, self.path = values, path
        # A vision or audio section often carries a vocabulary size that it has no use for.
        self._is_tower = bool(path) and path[-1].removesuffix("_config") in _TENSORS_OF_SECTION
        prefix = f"{values.get(ARCHITECTURE)}."
        self.keys = {key.removeprefix(prefix): key for key in values}
        stems = {key: key.removesuffix("_config") for key, value in values.items() if isinstance(value, dict)}
        texts = [key for key, stem in stems.items() if stem in _TEXT_SECTIONS]
        self.all_names: Collection[str] = shapes.keys()
        self.others: list[_Section] = []
        self.shapes = dict(shapes)
        for key in sorted(stems.keys() - texts):
            pattern = _TENSORS_OF_SECTION.get(stems[key], re.escape(stems[key]))
            section = _Section(values[key], (*path, key), _matching(shapes, rf"(^|[./_])({pattern})"), places)
            self.others.append(section)
            if section.others or section.texts or section.size(fields.HIDDEN) or section.size(fields.LAYERS):
                self.shapes = {name: shape for name, shape in self.shapes.items() if name not in section.all_names}
        self.texts: list[_Section] = [_Section(values[key], (*path, key), self.shapes, places) for key in sorted(texts)]
        self.places = {name: places[name] for name in self.shapes}

    def settings(self) -> Iterator[Setting]:
        inner = [setting for section in self.texts for setting in section.settings()]
        own = list(self._own_settings()) if self.shapes else []
        for setting in inner:
            copies = [other for other in own if (other.field, other.value) == (setting.field, setting.value)]
            yield replace(setting, values={**setting.values, **(copies[0].values if copies else {})})
        # Beside a text section, the root's fields are leftovers.
        yield from () if inner else own
        for section in self.others:
            yield from section.settings()

    def size(self, field: Field) -> int | None:
        """The value of ``field`` in this section, if it is a positive integer."""
        return next((value for value in self._stated(field).values() if _is_size(value)), None)

    def _stated(self, field: Field) -> dict[KeyPath, Any]:
        return {
            (*self.path, self.keys[name]): self.values[self.keys[name]] for name in field.names if name in self.keys
        }

    def _is_in_use(self, field: Field) -> bool:
        if field is fields.VOCABULARY and GGUF_TOKENS in self.values:
            return False  # readers count the tokens
        if field is fields.VOCABULARY and self._is_tower:
            return any(EMBEDDING.search(name) or HEAD.search(name) for name in self.shapes)
        if field in (fields.HEADS, fields.KV_HEADS) and _matching(self.shapes, "A_log"):
            # A hybrid that is cut down to a few layers may have only recurrent ones left.
            return bool(_matching(self.shapes, r"self_attn|q_proj|attention"))
        return not any(self.values[self.keys[name]] for name in field.unless if name in self.keys)

    def _own_settings(self) -> Iterator[Setting]:
        for field in filter(self._is_in_use, fields.SIZES):
            stated = self._stated(field)
            found = [
                self._size_setting(field, {path: value for path, value in stated.items() if value == size}, size)
                for size in dict.fromkeys(filter(_is_size, stated.values()))
            ]
            yield from [setting for setting in found if setting.is_confirmed] or found[:1]
            if lists := self._per_layer(field, list):
                yield Setting(field, lists)
        for field in filter(self._is_in_use, fields.PER_LAYER):
            if lists := self._per_layer(field, (list, str)):
                yield Setting(field, lists)

    def _per_layer(self, field: Field, kinds: type | tuple[type, ...]) -> dict[KeyPath, Any]:
        count = self.size(fields.LAYERS)
        return {
            path: value
            for path, value in self._stated(field).items()
            if isinstance(value, kinds) and (len(value) == count if count else self._stacks_of(len(value), ""))  # type: ignore[arg-type]
        }

    def _size_setting(self, field: Field, values: dict[KeyPath, Any], size: int) -> Setting:
        hidden, heads = self.size(fields.HIDDEN), self.size(fields.HEADS)
        if field in _LAYER_COUNTS:
            # In GGUF the count includes the prediction layers, whose tensors are not among the shapes.
            predicting = self.values.get(self.keys.get(GGUF_PREDICTION_LAYERS, ""))
            stacks = self._stacks_of(size - predicting if type(predicting) is int else size, field.tensors)
            is_derivable = any(self._per_layer(listed, (list, str)) for listed in fields.PER_LAYER)
            return Setting(field, values, bool(stacks), is_derivable, stacks=stacks)
        if field in _HEAD_COUNTS and not self._head_sizes():
            divides = hidden and hidden % size == 0 and (field is fields.HEADS or _matching(self.shapes, field.tensors))
            # ConvBERT divides the count by `head_ratio` first.
            return Setting(field, values, must_divide=hidden if divides and "head_ratio" not in self.keys else None)
        usual = {
            fields.KV_HEADS: heads,
            fields.HEAD_SIZE: hidden and heads and hidden // heads,
            fields.FEED_FORWARD: hidden and 4 * hidden,
        }
        is_derivable = size == usual.get(field) or (field is not fields.HIDDEN and size == hidden)
        is_confirmed = self._confirms(field, size)
        grouping = self._grouping(size, heads) if field is fields.KV_HEADS and is_confirmed and heads else None
        return Setting(field, values, is_confirmed, is_derivable, grouping=grouping)

    def _grouping(self, kv_heads: int, heads: int) -> Grouping | None:
        """None unless it is plain which tensors another count of key and value heads would resize, and how."""
        head_size = self._head_size(heads)
        width = kv_heads * head_size
        shapes = _matching(self.shapes, fields.KEYS_AND_VALUES)
        has_wide_norm = (width,) in _matching(self.shapes, r"(k|key)_\w*norm").values()
        if heads % kv_heads or has_wide_norm or {shape.count(width) for shape in shapes.values()} != {1}:
            return None
        return Grouping(heads, head_size, {name: shape.index(width) for name, shape in shapes.items()})

    def _head_size(self, heads: int) -> int:
        return next(iter(self._head_sizes()), (self.size(fields.HIDDEN) or 0) // heads)

    def _stacks_of(self, count: int, pattern: str) -> tuple[str, ...]:
        return tuple(
            stack
            for stack, layers in layers_by_stack(self.places).items()
            if len(layers) == count and max(layers) == count - 1 and re.search(pattern, stack)
        )

    def _head_sizes(self) -> list[int]:
        stated = (self.values[self.keys[name]] for name in _SEPARATE_HEAD_SIZES if name in self.keys)
        return list(filter(_is_size, stated))

    def _confirms(self, field: Field, size: int) -> bool:
        """Whether some tensor would have another shape if ``field`` had another value."""
        hidden, heads = self.size(fields.HIDDEN), self.size(fields.HEADS)
        named = _matching(self.shapes, field.tensors)
        if field in _HEAD_COUNTS:
            return any(
                self._is_projection(named, size * head_size, size, head_size) for head_size in self._head_sizes()
            )
        if field is fields.HEAD_SIZE:
            return heads is not None and self._is_projection(named, heads * size, heads, size)
        if field is fields.KV_HEADS:
            return heads is not None and self._confirms_kv_heads(named, size, heads)
        if field is fields.EXPERTS:
            numbered = {self.places[name].numbers[1:2] for name in named} - {()}
            return len(numbered) == size or any(len(shape) == 3 and shape[0] == size for shape in named.values())
        if field is fields.POSITIONS:
            # The learned positions of BART and OPT begin at row 2.
            return any(
                len(shape) > 1
                and shape[-2] == size + 2 * (name.endswith("embed_positions.weight") and shape[-2] != size)
                for name, shape in named.items()
            )
        if field is fields.FEED_FORWARD and self.size(fields.EXPERT_SIZE):
            named = {name: shape for name, shape in named.items() if not re.search("expert|exps|shexp", name)}
        elif field in (fields.VOCABULARY, fields.FEED_FORWARD) and not named and self._is_unique(field, size):
            named = self.shapes
        if field is fields.HIDDEN or size != hidden:
            return any(size in shape for shape in named.values())
        return any(shape.count(size) > 1 for shape in named.values())  # one of them is the hidden size

    def _is_projection(self, shapes: Mapping[str, Shape], width: int, heads: int, head_size: int) -> bool:
        """Whether a tensor maps the hidden size to all heads, or back."""
        hidden = self.size(fields.HIDDEN)
        wanted = ((hidden, width), (width, hidden), (hidden, heads, head_size), (heads, head_size, hidden))
        return any(shape in wanted for shape in shapes.values())

    def _confirms_kv_heads(self, keys: Mapping[str, Shape], size: int, heads: int) -> bool:
        head_size = self._head_size(heads)
        if keys:
            return self._is_projection(keys, size * head_size, size, head_size)
        # With as many heads of each kind, a fused tensor would be this wide whether or not the field is used.
        fused = _matching(self.shapes, fields.HEADS.tensors)
        return size != heads and self._is_projection(fused, (heads + 2 * size) * head_size, heads + 2 * size, head_size)

    def _is_unique(self, field: Field, size: int) -> bool:
        return all(self.size(other) != size for other in fields.SIZES if other is not field)


def _matching(shapes: Mapping[str, Shape], pattern: str) -> dict[str, Shape]:
    search = re.compile(pattern, re.IGNORECASE).search
    return {name: shape for name, shape in shapes.items() if search(name)}


def _is_size(value: Any) -> bool:
    return type(value) is int and value > 0
