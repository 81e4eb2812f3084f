"""What the names and shapes of some tensors show without a contract: whether they are a model, and were saved whole."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any

from . import names
from .errors import MalformedCheckpoint, shortened
from .gguf import ARCHITECTURE
from .info import Weights
from .tensor_table import outlines_of

_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_WIDTHS = ("hidden_size", "n_embd", "d_model")
_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_FEWEST_TENSORS = 10  # of a model of several layers, even if they share or stack their weights
_GGUF_SIDE_TYPES = ("mmproj", "imatrix")
_GGUF_SIDE_ARCHITECTURES = ("clip", "controlvector")
_COMPILED, _PARALLEL = "_orig_mod.", "module."
_EMBEDDING = re.compile(r"embed|lm_head|wte")
_NUMBER = re.compile(r"\.([0-9]{1,9})(?=\.)")
_MOMENT = re.compile(r"[./](exp_avg(_sq)?|momentum_buffer|step)$")  # what an optimizer keeps for each weight
_ADAPTER_WORD = re.compile(r"lora|adapter", re.IGNORECASE)


def is_side(weights: Weights) -> bool:
    """Whether these tensors only go with a model, as a value head, an optimizer's state or a GGUF projector does."""
    if weights.format != "gguf":
        is_optimizer = bool(weights.tensors) and all(map(_MOMENT.search, weights.tensors))
        return is_optimizer or names.is_side_weights(posixpath.basename(weights.file))
    if names.is_side_weights(posixpath.basename(weights.file)) and not any("blk.0." in key for key in weights.tensors):
        return True
    metadata = weights.metadata
    return metadata.get("general.type") in _GGUF_SIDE_TYPES or metadata.get(ARCHITECTURE) in _GGUF_SIDE_ARCHITECTURES


def is_gguf_model(weights: Weights) -> bool:
    """Whether llama.cpp would take it for a model, and not for an adapter, a vocabulary or a side file."""
    is_adapter = weights.metadata.get("general.type") == "adapter"
    return weights.format == "gguf" and bool(weights.tensors) and not is_adapter and not is_side(weights)


def states_sizes(config: Mapping[str, Any]) -> bool:
    """Whether the config counts its layers, so that tensors can be compared with it."""
    return _size(config, _LAYER_COUNTS) > 0


def have_other_sizes(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two configs both state a depth or a width, and differ in it."""
    pairs = [(_size(one, keys), _size(other, keys)) for keys in (_LAYER_COUNTS, _WIDTHS)]
    return any(all(pair) and pair[0] != pair[1] for pair in pairs)


def is_adapter(weights: Weights) -> bool:
    """Whether it has the name of an adapter's file, or only the tensors of a LoRA."""
    is_lora = bool(weights.tensors) and all("lora" in name for name in weights.tensors)
    return is_lora or is_named_adapter(weights)


def is_named_adapter(weights: Weights) -> bool:
    """Whether it has the name under which PEFT or mlx-lm looks for an adapter."""
    return weights.format != "gguf" and names.model_key(posixpath.basename(weights.file)) == names.ADAPTER


def is_adapter_extra(weights: Weights) -> bool:
    """Whether it has a few tensors and no sign of an adapter, as the new embeddings that are saved beside one have."""
    if not 0 < len(weights.tensors) < _FEWEST_TENSORS:
        return False
    return not any(map(_ADAPTER_WORD.search, [posixpath.basename(weights.file), *weights.tensors]))


def could_be_model(sets: list[Weights], config: Mapping[str, Any]) -> bool | None:
    """Whether the tensors have the config's embedding and every layer. None if unclear, and False if very few."""
    layers, vocabulary = _size(config, _LAYER_COUNTS), _size(config, ("vocab_size",))
    if layers <= 0:
        return None
    shapes = [tensor.shape for weights in sets for tensor in outlines_of(weights.tensors).values()]
    has_embedding = any(max(shape, default=0) >= vocabulary for shape in shapes)
    if len(shapes) < min(3 * layers + 2, _FEWEST_TENSORS):
        return None if vocabulary and has_embedding else False
    return (has_embedding and _stored_layers(sets, layers) == layers) or None


def lacks_layers(weights: Weights, config: Mapping[str, Any]) -> bool:
    """Whether the names have the numbers of some of the config's layers, and not of all."""
    layers = _size(config, _LAYER_COUNTS)
    return 0 < _stored_layers([weights], layers) < layers


def has_fewer_tensors_than_layers(sets: list[Weights], config: Mapping[str, Any]) -> bool:
    """Whether they are too few for a model of any kind, unless it stacks or shares its layers."""
    return 0 < sum(len(weights.tensors) for weights in sets) < _size(config, _LAYER_COUNTS)


def _stored_layers(sets: list[Weights], layers: int) -> int:
    """How many of the numbers below ``layers`` are a step inside some name."""
    numbers = {number for weights in sets for name in weights.tensors for number in _NUMBER.findall(name)}
    return sum(int(number) < layers for number in numbers)


def least_bytes(config: Mapping[str, Any]) -> int:
    """A size that the model has in any format: a third of a bit for each of a layer's 12 * width ** 2 weights."""
    return _size(config, _LAYER_COUNTS) * _size(config, _WIDTHS) ** 2 // 2


def _size(config: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    sections = [section for section in (config, *map(config.get, _TEXT_SECTIONS)) if isinstance(section, dict)]
    return next((section[key] for section in sections for key in keys if type(section.get(key)) is int), 0)


def why_ungathered(weights: Weights) -> str | None:
    """Why some weights seem to have been saved without their values. Refuses them if no matrix has any."""
    empty = [name for name, tensor in outlines_of(weights.tensors).items() if not tensor.nbytes]
    empty = [name for name in empty if name.endswith("weight") and weights.tensors[name].shape == (0,)]
    if len(empty) < 2 and not any(map(_EMBEDDING.search, empty)):
        return None
    problem = (
        f"{shortened(empty[0])} has the shape (0,), and so have {len(empty) - 1} more weights; "
        "they were probably saved under DeepSpeed ZeRO-3 without being gathered"
    )
    if not any(len(tensor.shape) > 1 and all(tensor.shape) for tensor in weights.tensors.values()):
        raise MalformedCheckpoint(f"{weights.tensors[empty[0]].file}: {problem}")
    return problem


def why_wrapped(weights: Weights) -> str | None:
    """Why transformers, diffusers and PEFT would find none of these tensors, though other loaders may."""
    joined = "\n".join(weights.tensors)
    if _COMPILED in joined:
        prefix, wrapper = _COMPILED, "torch.compile"
    elif joined.startswith(_PARALLEL) and all(name.startswith(_PARALLEL) for name in weights.tensors):
        prefix, wrapper = _PARALLEL, "DataParallel"
    else:
        return None
    return f"its names have the prefix {prefix} of {wrapper}, and a loader that does not strip it leaves them unloaded"
