"""Finds sizes under names that no table has, by matching a config's integers against the tensors' shapes.

A match may be chance: ``n_fft: 16`` beside a tensor of 16 rows. Three rules keep those out. A key counts only if its
words say that it sizes a part of a model. A value that the known sizes explain is passed over. And where several keys
have one value, they are changed together, so that the true size is among them.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import Any

from pytest_ckptguard.checkpoints.model import config_fields as fields
from pytest_ckptguard.checkpoints.model.config_fields import Field
from pytest_ckptguard.checkpoints.model.config_sizes import KeyPath, Setting, layers_by_stack
from pytest_ckptguard.checkpoints.model.tensor_names import place_of
from pytest_ckptguard.formats.base import Config
from pytest_ckptguard.formats.tensor import Shape


def _words(text: str) -> frozenset[str]:
    """The words of a name in snake case or camel case, each without a plural's "s"."""
    return frozenset(word.lower().removesuffix("s") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text))


# These name a size of a model in any company.
_AXIS_WORDS = _words(
    "dim dimension channels ch features feats units hidden inner embed embd embedding embeddings vocab classes labels "
    "filters experts mels"
)
# These also measure other things, as in "fft_size", "beam_width" and "bit_depth", so the rest of the key decides.
_MEASURE_WORDS = _words("size width rank d")
_DEPTH_WORDS = _words("layers blocks depth")
_SIZE_WORDS = _AXIS_WORDS | _MEASURE_WORDS
_MODEL_WORDS = _words(
    "n num number of in out input output model net base latent intermediate proj projection bottleneck state codebook "
    "head mlp ff ffn attn attention conv kernel fc dense linear res residual rnn lstm gru transformer enc encoder dec "
    "decoder text vision lora adapter"
)
_OTHER_WORDS = _words(
    "alpha batch beams bits buffer cache chunk crop data dataset devices dilation epochs eval every factor fps freeze "
    "freq frozen global gpus groups heads height id idx image img index interval iter iterations len length local log "
    "lr max min multiple offset optim optimizer pad padding parallel patience port rate ratio resolution retries "
    "sample save scale scheduler seed seq shard skip steps stride theta threads timeout timesteps top train trainable "
    "trainer training version warmup window workers world"
)
_KNOWN_NAMES = {name for field in fields.SIZES for name in field.names}
_LONGEST_LIST = 16


def match_sizes(
    config: Config, models: Sequence[Mapping[str, Shape]], known: Sequence[Setting], is_own: bool
) -> list[Setting]:
    """The integers of ``config`` that the shapes of ``models`` confirm, other than the ``known`` settings.

    ``is_own`` tells that this is the config of a model, and not one that lies beside it.
    """
    axes: dict[int, list[str]] = defaultdict(list)
    depths: dict[int, list[str]] = defaultdict(list)
    for shapes in models:
        for name, shape in shapes.items():
            for size in set(shape):
                axes[size].append(name)
        for stack, layers in layers_by_stack({name: place_of(name) for name in shapes}).items():
            if len(layers) == max(layers) + 1:
                depths[len(layers)].append(stack.rstrip("./_") or "layer")
    has_known = any(setting.is_confirmed for setting in known)
    stated = {path for setting in known for path in setting.values}
    sizes: dict[int, list[KeyPath]] = defaultdict(list)
    counts: dict[int, list[KeyPath]] = defaultdict(list)
    for path, value in _integers(config, ()):
        key = _key(path)
        if path in stated or value < 2 or (has_known and key in _KNOWN_NAMES):
            continue
        words = _words(key)
        if words & _SIZE_WORDS == {"size"} and (len(words) == 1 or not is_own):
            continue  # as often the size of a picture
        if _counts_media_channels(words, value):
            continue
        if words & _AXIS_WORDS or _measures(words, _MEASURE_WORDS, axes.get(value, ())):
            sizes[value].append(path)
        elif _measures(words, _DEPTH_WORDS, depths.get(value, ())):
            counts[value].append(path)
    settings: list[Setting] = []
    for value, paths in sizes.items():
        if value in axes and all(setting.value != value for setting in known if setting.is_confirmed):
            settings += _size_settings(value, paths, axes[value], is_derived=value in _products(known))
    if not any(setting.stacks for setting in known):
        settings += [_setting(value, paths, depths[value]) for value, paths in counts.items() if value in depths]
    return settings


def _measures(words: frozenset[str], measures: frozenset[str], names: Collection[str]) -> bool:
    """Whether a key has one of ``measures``, and each of its other words is a part of a model, or in ``names``."""
    parts = _MODEL_WORDS | (_words(" ".join(names)) - _DEPTH_WORDS)
    return bool(words & measures) and words - measures <= parts


def _counts_media_channels(words: frozenset[str], value: int) -> bool:
    """Whether a key may count the channels of a sound or a picture, and not those of a layer."""
    return value <= 4 and bool(words & {"channel"}) and not words & {"in", "out", "input", "output", "latent"}


def _size_settings(value: int, paths: list[KeyPath], tensors: list[str], is_derived: bool) -> Iterator[Setting]:
    """The settings of the keys that have one value. ``tensors`` are those with an axis of that length."""
    spoken = _words(" ".join(tensors))
    # "in_channels" stands on its own if "conv_in.weight" has the axis.
    alone = [path for path in paths if (_words(_key(path)) - _SIZE_WORDS) & spoken]
    # Sections may repeat a key, and a loader reads only one of the copies.
    by_key: dict[KeyPath, list[KeyPath]] = defaultdict(list)
    for path in alone:
        by_key[_key(path), path[-1]].append(path)
    for copies in by_key.values():
        yield _setting(value, copies, tensors)
    rest = [path for path in paths if path not in alone]
    if rest and not is_derived:
        yield _setting(value, rest + alone, tensors)


def _setting(value: int, paths: Sequence[KeyPath], blamed: Collection[str]) -> Setting:
    field = Field("a size that the shapes show", (), (*(_key(path) for path in paths), *blamed))
    return Setting(field, dict.fromkeys(paths, value), is_confirmed=True, is_derivable=True)


def _integers(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    """Each integer that could be a size, with its path. An entry of a list has its position as its key."""
    if type(node) is int:
        yield path, node
    elif isinstance(node, dict) and not _is_vocabulary(node):
        for key, value in node.items():
            is_picture = key == "width" and "height" in node
            if isinstance(key, str) and not key.isdigit() and not is_picture and not _words(key) & _OTHER_WORDS:
                yield from _integers(value, (*path, key))
    elif isinstance(node, list) and len(node) <= _LONGEST_LIST:
        for position, value in enumerate(node):
            if isinstance(value, dict) or _words(_key(path)) & _SIZE_WORDS:
                yield from _integers(value, (*path, str(position)))


def _is_vocabulary(mapping: Mapping[Any, Any]) -> bool:
    """Whether the values number the keys, as those of tokens and labels do."""
    numbers = sorted(value for value in mapping.values() if type(value) is int)
    if len(numbers) < len(mapping) or len(numbers) < 4:
        return False
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _products(known: Sequence[Setting]) -> set[int]:
    """The lengths that known sizes could give an axis together, such as the width of a fused projection."""
    sizes = {setting.value for setting in known if type(setting.value) is int and not setting.stacks}
    products = {first * second for first, second in combinations_with_replacement(sizes | {1}, 2)}
    return products | {size * factor for size in sizes for factor in (2, 3, 4)}


def _key(path: KeyPath) -> str:
    return next(key for key in reversed(path) if not key.isdigit())
