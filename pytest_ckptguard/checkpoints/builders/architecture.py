"""The builder that asks transformers. Models are built on the meta device, so they hold no data."""

import copy
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from pytest_ckptguard.checkpoints.builders import code_words
from pytest_ckptguard.checkpoints.builders.builder import Builder, Tensors, tensors_of
from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.validator.contract_config import ABSENT

# torch has had two ways to store a weight as a length and a direction, and loads both.
_WEIGHT_NORM = {".parametrizations.weight.original0": ".weight_g", ".parametrizations.weight.original1": ".weight_v"}


def find_architecture(sample: Sample) -> "Architecture | None":
    """The class that ``architectures`` names, else the class of the ``model_type`` whose tensors are most alike."""
    import transformers

    names = sample.config.get("architectures")
    with suppress(Exception):  # a name that is no class, or a class that needs a library that is not installed
        if isinstance(names, list) and issubclass(getattr(transformers, names[0]), transformers.PreTrainedModel):
            return Architecture(getattr(transformers, names[0]))
    if sample.config.get("auto_map"):
        return None  # the checkpoint's own code decides
    try:
        base = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[sample.config["model_type"]]]
    except Exception:
        return None
    base_model = Architecture(base[0] if isinstance(base, tuple) else base)

    def distance(architecture: Architecture) -> int:
        built = architecture.build(sample.config)
        if built is None:
            return len(sample.roles) + 1000
        names = [{name.removeprefix(architecture.base_prefix) for name in each.roles} for each in (built, sample)]
        return len(names[0] ^ names[1])

    return min([base_model, *base_model.relatives()], key=distance)


class Architecture(Builder):
    """One model class of transformers."""

    def __init__(self, model_class: Any) -> None:
        self.model_class = model_class
        self.name: str = model_class.__name__
        self.model_type: str = model_class.config_class.model_type
        self.base_prefix = f"{model_class.base_model_prefix}."

    def parsed(self, config: Config) -> Any:
        """transformers' object for the config. Raises anything if it is not valid."""
        ignored = ("model_type", "architectures", "auto_map", "quantization_config")
        fields = _with_floats(copy.deepcopy({key: value for key, value in config.items() if key not in ignored}))
        return self.model_class.config_class(**fields)

    def model(self, config: Config, device: str = "meta") -> Any:
        """The model, with its ties made and its weights not initialised. Raises anything if the config is not valid."""
        import torch

        parsed = self.parsed(config)
        home = "transformers.modeling_utils" if is_before_version_5() else "transformers.initialization"
        with torch.device(device):
            # Even with no data, drawing the weights would take half of the time.
            with importlib.import_module(home).no_init_weights():
                model = self.model_class(parsed)
            model.tie_weights()
        return model

    def tensors(self, config: Config) -> Tensors:
        model = self.model(config)
        tensors = tensors_of(saved_state(model, model.state_dict(keep_vars=True)))
        spare = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        names = frozenset(name for pattern in spare for name in tensors.shapes if re.search(pattern, name))
        return tensors._replace(dispensable=names)

    def identity(self) -> Config:
        return {"architectures": [self.name]}

    def relatives(self) -> list["Architecture"]:
        module = inspect.getmodule(self.model_class)
        classes: list[Any] = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
        return [
            Architecture(other)
            for other in classes
            if getattr(other, "config_class", None) is self.model_class.config_class
            and other is not self.model_class
            and "pretrainedmodel" not in other.__name__.lower()
        ]

    def body_prefix(self, config: Config) -> str | None:
        model = self.model(config)
        body = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(self.base_prefix)}
        if not body:
            return "" if "For" in self.name else None
        firsts = {name.partition(".")[0] for name in saved_state(model, body)}
        return f"{firsts.pop()}." if len(firsts) == 1 else ""

    def other_names(self, config: Config) -> list[dict[str, str]]:
        """The names as they were first published, and as they are in memory, which is what ``torch.save`` writes."""
        model = self.model(config)
        state = model.state_dict()  # with an object of its own for each name of a tied tensor
        saved = saved_state(model, state)
        namings = []
        for other in (_published_state(model, state), state):
            names = {id(tensor): name for name, tensor in other.items()}
            namings.append({name: names[id(tensor)] for name, tensor in saved.items() if id(tensor) in names})
        return namings + [{name: _with_other_norm(other) for name, other in naming.items()} for naming in namings]

    def saved_config(self, config: Config) -> Config | None:
        try:
            parsed = self.parsed(config)
            written: Config = json.loads(parsed.to_json_string(use_diff=False))
        except Exception as error:
            self.last_error = f"{type(error).__name__}: {error}"
            return None
        return _without_general_fields(written, parsed, config) if is_before_version_5() else written

    def value_in_effect(self, config: Config, key: str) -> Any:
        try:
            value = self.parsed(config)
        except Exception:
            return ABSENT
        for step in key.split("."):
            value = value.get(step) if isinstance(value, dict) else getattr(value, step, None)
        return list(value) if isinstance(value, tuple) else value

    def declares_default(self, config: Config, key: str) -> bool:
        scope, _, name = key.rpartition(".")
        owner = type(dict(self._parts(config)).get(scope and f"{scope}."))
        parameter = inspect.signature(owner).parameters.get(name) if is_before_version_5() else None
        return type(parameter.default if parameter else getattr(owner, name, None)) in (int, float, bool)

    def aliases(self, config: Config) -> dict[str, str]:
        return {
            scope + alias: scope + name
            for scope, part in self._parts(config)
            for alias, name in type(part).attribute_map.items()
        }

    def undeclared_keys(self, config: Config) -> list[str]:
        keys = []
        for scope, part in self._parts(config):
            config_file, model_file = _files(type(part))
            names = code_words.keyword_keys(config_file) + code_words.attribute_keys(model_file)
            keys += [scope + name for name in names if name[:1].islower() and not hasattr(part, name)]
        return list(dict.fromkeys(keys))

    def words_near(self, config: Config, name: str) -> list[str]:
        return code_words.words_near([file for _, part in self._parts(config) for file in _files(type(part))], name)

    def layer_kinds(self, config: Config) -> list[str]:
        module = importlib.import_module("transformers.configuration_utils")
        quoted = set(self.words_near(config, ""))
        kinds = [kind for kind in self.all_layer_kinds if kind in quoted]
        return kinds + [old for old, new in getattr(module, "_LEGACY_LAYER_TYPE_REMAP", {}).items() if new in kinds]

    @cached_property
    def all_layer_kinds(self) -> list[str]:
        return list(getattr(importlib.import_module("transformers.configuration_utils"), "ALLOWED_LAYER_TYPES", ()))

    @cached_property
    def activations(self) -> list[str]:
        return sorted(importlib.import_module("transformers.activations").ACT2FN)

    @cached_property
    def rope_types(self) -> list[str]:
        known = importlib.import_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
        return ["default", *sorted(known.keys() - {"default"})]

    def _parts(self, config: Config) -> Iterator[tuple[str, Any]]:
        return _nested_configs(self.parsed(config), "")


@cache
def is_before_version_5() -> bool:
    """Whether the installed transformers is a version 4, which keeps tensors in memory as they are published."""
    import transformers

    return int(transformers.__version__.partition(".")[0]) < 5


def saved_state(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Undo the renaming and fusing that transformers does when it loads, as ``save_pretrained`` does."""
    if not is_before_version_5():
        from transformers.core_model_loading import revert_weight_conversion

        reverted: dict[str, Any] = revert_weight_conversion(model, state)
        return reverted
    # Version 4 only moves the parts of a model of text and images. It maps patterns of old beginnings to new ones.
    moves = {new: re.sub(r"\(.*\)", "", old.lstrip("^")) for old, new in model._checkpoint_conversion_mapping.items()}

    def moved(name: str) -> str:
        return next((re.sub(new, old, name) for new, old in moves.items() if re.search(new, name)), name)

    return {moved(name): tensor for name, tensor in state.items()}


def _published_state(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """As ``saved_state``, with the prefixes that transformers drops when it loads, and then does not save again."""
    if not is_before_version_5():
        from transformers.conversion_mapping import get_model_conversion_mapping

        model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    return saved_state(model, state)


def _with_other_norm(name: str) -> str:
    ending = next((ending for ending in _WEIGHT_NORM if name.endswith(ending)), None)
    return name.removesuffix(ending) + _WEIGHT_NORM[ending] if ending else name


def _without_general_fields(written: Config, parsed: Any, given: Config) -> Config:
    """Version 4 gives every config some fifty settings of generation and of the runtime. They are not worth a trial."""
    import transformers

    general = transformers.PretrainedConfig().to_dict().keys() - inspect.signature(type(parsed)).parameters.keys()
    general -= {"tie_word_embeddings", "is_decoder", "add_cross_attention", "model_type", *given}
    fields = {key: value for key, value in written.items() if key not in general}
    for name in getattr(parsed, "sub_configs", {}):
        if isinstance(fields.get(name), dict):
            fields[name] = _without_general_fields(fields[name], getattr(parsed, name), given.get(name) or {})
    return fields


def _nested_configs(parsed: Any, scope: str) -> Iterator[tuple[str, Any]]:
    yield scope, parsed
    for name in getattr(parsed, "sub_configs", {}):
        part = getattr(parsed, name, None)
        if hasattr(part, "attribute_map"):
            yield from _nested_configs(part, f"{scope}{name}.")


def _with_floats(value: Any) -> Any:
    """transformers writes an infinite value as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    return float(value["__float__"]) if "__float__" in value else {key: _with_floats(value[key]) for key in value}


def _files(config_class: type) -> tuple[str, str]:
    """The source file of a config's class, and that of its model, which need not exist."""
    file = inspect.getfile(config_class)
    folder, _, rest = file.rpartition("configuration_")
    return file, f"{folder}modeling_{rest}"
