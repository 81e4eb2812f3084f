"""Finds the state dicts, the optimizers and the config in the object that ``torch.save`` was given."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Keys = tuple[Any, ...]  # the way from the root to a value
IsTensor = Callable[[Any], bool]
REMOVED = object()

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
# nanoGPT has the model's sizes in model_args, and the settings of the training run in config.
_CONFIG_KEYS = ("model_args", "model_config", "config", "hyper_parameters", "hparams", "cfg", "args")
_TRAINING_STATE = re.compile(r"optim|sched|rng|(?<![a-z])(grad|loss|amp)?scaler")
_PROGRESS = re.compile(r"(^|_)(loss(es)?|epochs?|steps?|iter(ation)?s?|acc(uracy)?|lr)(_|$)")


def find_weights(root: Any, is_tensor: IsTensor) -> tuple[Keys, list[Keys]]:
    """The likeliest weights, judged by their keys: the place of the mapping that holds them, and theirs within it."""
    if not isinstance(root, dict):
        return (), list(leaves(root, is_tensor))
    for key in _WEIGHT_KEYS:
        found = list(leaves(root.get(key), is_tensor, containers=(dict,)))
        if found and isinstance(root[key], dict):
            return (key,), found
    config = find_config(root)
    model = {key: value for key, value in root.items() if key != config and not is_training_state(key, value)}
    return (), _without_progress(list(leaves(model, is_tensor, containers=(dict,))))


def find_state_dicts(root: Any, is_tensor: IsTensor) -> dict[Keys, list[Keys]]:
    """Every state dict and optimizer, judged by structure: its place, and those of its tensors within it."""
    found: dict[Keys, list[Keys]] = {}
    config = find_config(root)

    def visit(node: Any, place: Keys) -> None:
        if is_optimizer(node):
            found[place] = [("state", *keys) for keys in leaves(node["state"], is_tensor)]
        elif _is_flat(node) or (place and not _holds_state_dicts(node)) or is_tensor(node):
            found[place] = list(leaves(node, is_tensor))
        else:
            found[place] = [keys for keys in _without_progress(list(leaves(node, is_tensor))) if len(keys) == 1]
            for key, value in _children(node):
                if _children(value) and (*place, key) != (config,):
                    visit(value, (*place, key))

    visit(root, ())
    return {place: tensors for place, tensors in found.items() if tensors or is_optimizer(at(root, place))}


def find_config(root: Any) -> str | None:
    """The key of the mapping that describes the model."""
    for key in _CONFIG_KEYS:
        value = root.get(key) if isinstance(root, dict) else None
        if value and isinstance(value, dict) and all(isinstance(field, str) for field in value):
            return key
    return None


def is_optimizer(node: Any) -> bool:
    return isinstance(node, dict) and isinstance(node.get("state"), dict) and "param_groups" in node


def is_training_state(key: Any, value: Any) -> bool:
    """Whether the key names the state of an optimizer, a scheduler, a gradient scaler or a random generator."""
    # A flat state dict may have a weight whose dotted name has one of the words.
    return (isinstance(value, Mapping) or "." not in str(key)) and bool(_TRAINING_STATE.search(str(key)))


def leaves(node: Any, is_tensor: IsTensor, containers: tuple[type, ...] = (dict, list, tuple)) -> Iterator[Keys]:
    """The place of each tensor in ``node``, but for those of optimizers."""
    if is_tensor(node):
        yield ()
    elif isinstance(node, containers) and not is_optimizer(node):
        for key, value in _children(node):
            yield from ((key, *keys) for keys in leaves(value, is_tensor, containers))


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def at(root: Any, keys: Keys) -> Any:
    for key in keys:
        root = root[key]
    return root


def with_values(node: Any, values: Mapping[Keys, Any]) -> Any:
    """A copy of ``node`` with other values, or REMOVED, at these places. It shares all else with ``node``."""
    if () in values:
        return values[()]
    by_key: dict[Any, dict[Keys, Any]] = {}
    for keys, value in values.items():
        by_key.setdefault(keys[0], {})[keys[1:]] = value
    if not by_key:
        return node
    # By copying, a state dict keeps its class and its ``_metadata``.
    children = copy.copy(node) if isinstance(node, dict) else dict(enumerate(node))
    for key, below in by_key.items():
        children[key] = with_values(children.get(key), below)
        if children[key] is REMOVED:
            del children[key]
    return children if isinstance(node, dict) else type(node)(children.values())


def _children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _is_flat(node: Any) -> bool:
    """Whether this is what ``Module.state_dict`` returns, and so one state dict whatever it holds."""
    return hasattr(node, "_metadata") or any("." in str(key) and not _children(value) for key, value in _children(node))


def _holds_state_dicts(node: Any) -> bool:
    return any(_is_flat(value) or is_optimizer(value) or _holds_state_dicts(value) for _, value in _children(node))


def _without_progress(found: list[Keys]) -> list[Keys]:
    """Beside whole state dicts, a lone "loss" is a note on the run. In a flat one, it could be a weight."""
    if all(len(keys) == 1 for keys in found):
        return found
    return [keys for keys in found if len(keys) > 1 or not _PROGRESS.search(str(keys[0]))]
