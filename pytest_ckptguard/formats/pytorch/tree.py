"""Where the weights and the config are in the mapping that was saved."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Keys = tuple[Any, ...]  # from the root to a value

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
# nanoGPT has the model's sizes in model_args, and the settings of the training run in config.
_CONFIG_KEYS = ("model_args", "model_config", "config", "hyper_parameters", "hparams", "cfg", "args")
_TRAINING_WORDS = ("optim", "sched", "scaler", "rng")
_PROGRESS = re.compile(r"(^|_)(loss(es)?|epochs?|steps?|iter(ation)?s?|acc(uracy)?|lr)(_|$)")


def find_weights(root: Mapping[Any, Any], is_tensor: Callable[[Any], bool]) -> tuple[Keys, dict[str, Keys]]:
    """The mapping that holds the weights, and the place of each by its name within that."""
    for key in _WEIGHT_KEYS:
        if isinstance(root.get(key), Mapping) and (found := list(_leaves(root[key], is_tensor))):
            return (key,), _named(found, (key,))
    config = find_config(root)
    model = {key: value for key, value in root.items() if key != config and not _is_training_state(key, value)}
    found = list(_leaves(model, is_tensor))
    # Beside whole state_dicts, a lone "loss" is a note on the run. In a flat one, it could be a weight.
    if any(len(keys) > 1 for keys in found):
        found = [keys for keys in found if len(keys) > 1 or not _PROGRESS.search(str(keys[0]))]
    return (), _named(found, ())


def find_config(root: Mapping[Any, Any]) -> str | None:
    for key in _CONFIG_KEYS:
        value = root.get(key)
        if value and isinstance(value, dict) and all(isinstance(field, str) for field in value):
            return key
    return None


def at(root: Any, keys: Keys) -> Any:
    for key in keys:
        root = root[key]
    return root


def copied(node: Any) -> Any:
    """New mappings around the same values. A state_dict keeps its class and its ``_metadata``."""
    if not isinstance(node, dict):
        return node
    clone = copy.copy(node)
    for key, value in node.items():
        clone[key] = copied(value)
    return clone


def _is_training_state(key: Any, value: Any) -> bool:
    # A flat state_dict may have a weight whose dotted name has one of the words.
    return (isinstance(value, Mapping) or "." not in str(key)) and any(word in str(key) for word in _TRAINING_WORDS)


def _leaves(node: Mapping[Any, Any], is_tensor: Callable[[Any], bool]) -> Iterator[Keys]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from ((key, *keys) for keys in _leaves(value, is_tensor))
        elif is_tensor(value):
            yield (key,)


def _named(found: list[Keys], above: Keys) -> dict[str, Keys]:
    return {".".join(map(str, keys)): above + keys for keys in found}
