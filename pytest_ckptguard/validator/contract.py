"""Check a checkpoint against a contract: pair each config with its weights, and choose their model."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .contract_config import ConfigValues, UnknownWord, Violation
from .contract_format import GGUF_METADATA, Contract, ContractError, Model, parse_contract, read_contract
from .contract_tensors import TensorCheck, find_prefix
from .errors import MalformedCheckpoint, shown
from .info import CheckpointInfo, Unchecked, Weights

__all__ = ["Contract", "ContractError", "ContractSource", "UnknownWord", "check_contract", "read_contract"]

ContractSource = str | os.PathLike[str] | Contract | Mapping[str, Any]
MODEL_CONFIGS = ("config.json", "adapter_config.json", "params.json")
_GGUF_ARCHITECTURE = "general.architecture"


def as_contract(source: ContractSource) -> Contract:
    """Take a contract as a path, as what ``read_contract`` returned, or as its parsed JSON."""
    if isinstance(source, Contract):
        return source
    return read_contract(source) if isinstance(source, str | os.PathLike) else parse_contract(source)


def check_contract(info: CheckpointInfo, contract: ContractSource, strict: bool = False) -> list[Unchecked]:
    """Raise MalformedCheckpoint for what the contract proves wrong, and add what it cannot judge to ``unchecked``.

    Returns the reasons why main weights were not held to the contract, and none if they were.
    With ``strict``, a model that the contract does not describe is refused too.
    """
    models = as_contract(contract).models
    covered: set[str] = set()
    earlier = len(info.unchecked)
    for config_name in dict.fromkeys(model.config for model in models):
        candidates = [model for model in models if model.config == config_name]
        for file, config, weight_sets in _parts(info, config_name):
            weight_sets = _of_model(candidates, weight_sets)
            covered.update(weights.file for weights in weight_sets)
            for weights in weight_sets:
                _check_part(info, candidates, file, config, weights, strict)
    for weights in info.weights.values():
        if weights.file not in covered:
            _require_config(info, models, weights, is_alone=not covered)
            if weights.tensors:
                info.unchecked.append(Unchecked(weights.file, "the contract describes no model for this file"))
    main = [weights for weights in info.weights.values() if weights.is_main]
    doubts = [each for each in info.unchecked[earlier:] if not each.tensor and any(each.file == w.file for w in main)]
    return doubts + [Unchecked(each.file, "its tensors cannot be listed") for each in main if each.format == "other"]


def _require_config(info: CheckpointInfo, models: tuple[Model, ...], weights: Weights, is_alone: bool) -> None:
    """Refuse weights whose config is absent, unless another config shows that they are another kind of model."""
    folder = posixpath.dirname(weights.file)
    files = [model.config for model in models if model.config and model.config != GGUF_METADATA]
    expected = [file for file in files if posixpath.dirname(file) == folder or is_alone]
    has_config = any(posixpath.join(folder, name) in info.configs for name in MODEL_CONFIGS)
    if expected and info.is_folder and weights.is_main and weights.format != "gguf" and not has_config:
        raise MalformedCheckpoint(f"{expected[0]}: the file is absent, and the contract needs it", is_absent=True)


def gguf_config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of a GGUF file as a config: without the architecture before its keys, and with a ``model_type``."""
    architecture = metadata.get(_GGUF_ARCHITECTURE)
    config = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    return {**config, "model_type": architecture}


def choose_model(models: list[Model], config: Mapping[str, Any], weights: Weights) -> Model | None:
    """The model of the config's ``model_type`` whose class and names are most like the checkpoint's."""
    model_type = config.get("model_type")
    named = [model for model in models if model_type is None or model_type in model.model_types]
    named = named or [model for model in models if not model.model_types]
    if len(named) == 1:
        return named[0]
    return max(named, key=lambda model: _likeness(model, config, weights), default=None)


def violations(values: ConfigValues, weights: Weights, unchecked: list[Unchecked]) -> Iterator[Violation]:
    """Every way in which a config and its tensors contradict one model."""
    yield from values.violations()
    reason = values.broken_assumption()
    if reason:
        unchecked.append(Unchecked(weights.file, reason))
        return
    yield from values.broken_rules()
    if weights.format != "other":
        check = TensorCheck(values, weights)
        yield from check.violations()
        unchecked += check.unchecked


def _parts(info: CheckpointInfo, config_name: str | None) -> Iterator[tuple[str, Mapping[str, Any], list[Weights]]]:
    """Each config of this name, with the file that holds it and the weights that it may describe."""
    if config_name == GGUF_METADATA:
        for weights in info.weights.values():
            if weights.format == "gguf":
                yield weights.file, gguf_config(weights.metadata), [weights]
                return
    elif config_name is None:
        if info.weights:
            yield "the contract", {}, [weights for weights in info.weights.values() if weights.format != "gguf"]
    elif config_name in info.configs:
        folder = posixpath.dirname(config_name)
        beside = [weights for weights in info.weights.values() if posixpath.dirname(weights.file) == folder]
        if not beside and (folder or not info.weights):
            raise MalformedCheckpoint(f"{config_name}: there is no file of weights beside it")
        # GGUF has names of its own, whatever config lies beside it.
        found = [weights for weights in beside or info.weights.values() if weights.format != "gguf"]
        yield config_name, info.configs[config_name], found


def _of_model(models: list[Model], weight_sets: list[Weights]) -> list[Weights]:
    """The weights that a loader takes, with their variants, and not an adapter or an optimizer's state beside them."""
    if len(weight_sets) < 2:
        return weight_sets
    fitting = (weights for weights in weight_sets if any(find_prefix(model, weights.tensors)[1] for model in models))
    stem = _stem(next(fitting, weight_sets[0]))
    return [weights for weights in weight_sets if _stem(weights) == stem]


def _stem(weights: Weights) -> str:
    return posixpath.basename(weights.file).partition(".")[0]


def _check_part(
    info: CheckpointInfo, models: list[Model], file: str, config: Mapping[str, Any], weights: Weights, strict: bool
) -> None:
    model = choose_model(models, config, weights)
    if model is None:
        known = ", ".join(dict.fromkeys(name for model in models for name in model.model_types))
        key = _GGUF_ARCHITECTURE if weights.format == "gguf" else "model_type"
        problem = f"{key} is {shown(config['model_type'])}, and the contract describes only {known}"
        if strict or not _is_relative(models, config, weights):
            raise MalformedCheckpoint(f"{file}: {problem}")
        info.unchecked.append(Unchecked(weights.file, problem))
        return
    if config.get("auto_map") and _has_other_class([model], config):
        reason = f"{file} names a class with code of its own, which the contract does not describe"
        info.unchecked.append(Unchecked(weights.file, reason))
        return
    for violation in violations(ConfigValues(model, config, file), weights, info.unchecked):
        raise (UnknownWord if violation.aspect == "closed" else MalformedCheckpoint)(violation.message)


def _likeness(model: Model, config: Mapping[str, Any], weights: Weights) -> tuple[bool, int, bool]:
    prefix, hits = find_prefix(model, weights.tensors)
    return not _has_other_class([model], config), hits, prefix == model.prefix


def _has_other_class(models: list[Model], config: Mapping[str, Any]) -> bool:
    classes = config.get("architectures")
    if not isinstance(classes, list) or not classes:
        return False
    return not any(classes[0] in model.architectures for model in models)


def _is_relative(models: list[Model], config: Mapping[str, Any], weights: Weights) -> bool:
    """Whether an unlisted ``model_type`` is likely to be a real one, which the same loader may well take."""
    model_type = config["model_type"]
    if not isinstance(model_type, str):
        return False
    if weights.format == "gguf":  # each architecture has keys that begin with its name
        return any(key.startswith(f"{model_type}.") for key in weights.metadata)
    is_other_model = _has_other_class(models, config)
    if config.get("architectures") and not is_other_model:
        return False  # the class is one of the contract's, so the two contradict each other
    words = set(re.findall("[a-z]{3,}", model_type))
    if any(words & set(re.findall("[a-z]{3,}", name)) for model in models for name in model.model_types):
        return True
    shares_names = weights.format == "other" or any(find_prefix(model, weights.tensors)[1] for model in models)
    return is_other_model and shares_names
