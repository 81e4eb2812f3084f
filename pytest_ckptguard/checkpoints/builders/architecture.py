"""Ask transformers which tensors it saves for a config. Models are built on the meta device, so they hold no data."""

import copy
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from pytest_ckptguard.checkpoints.builders.builder import Builder, Tensors, tensors_of
from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.validator.contract_config import ABSENT

_QUOTED_WORD = re.compile(r"""["']([\w*-]+)["']""")
_READ_ATTRIBUTE = re.compile(r"""(?:getattr|hasattr)\(\s*(?:self\.)?config,\s*["']([a-z]\w*)["']""")
_READ_ARGUMENT = re.compile(r"""kwargs\.(?:pop|get)\(\s*["']([a-z]\w*)["']""")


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
    """One model class of transformers. Whatever it raises for a config only means that the config is not valid."""

    def __init__(self, model_class: Any) -> None:
        self.model_class = model_class
        self.name: str = model_class.__name__
        self.model_type: str = model_class.config_class.model_type
        self.base_prefix = f"{model_class.base_model_prefix}."

    def relatives(self) -> list["Architecture"]:
        """The other classes that take the same config: the bare model, and the models with other task heads."""
        module = inspect.getmodule(self.model_class)
        classes: list[Any] = [getattr(module, name, None) for name in getattr(module, "__all__", ())]
        return [
            Architecture(other)
            for other in classes
            if getattr(other, "config_class", None) is self.model_class.config_class
            and other is not self.model_class
            and "pretrainedmodel" not in other.__name__.lower()
        ]

    def tensors(self, config: Config) -> Tensors:
        model = self.model(config)
        tensors = tensors_of(saved_state(model, model.state_dict(keep_vars=True)))
        spare = [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
        names = frozenset(name for pattern in spare for name in tensors.shapes if re.search(pattern, name))
        return tensors._replace(dispensable=names)

    def identity(self) -> Config:
        return {"architectures": [self.name]}

    def body_prefix(self, config: Config) -> str | None:
        """What the saved names of the bare model begin with inside this class; None if this is the bare model."""
        model = self.model(config)
        body = {name: tensor for name, tensor in model.state_dict().items() if name.startswith(self.base_prefix)}
        if not body:
            return "" if "For" in self.name else None
        firsts = {name.partition(".")[0] for name in saved_state(model, body)}
        return f"{firsts.pop()}." if len(firsts) == 1 else ""

    def saved_config(self, config: Config) -> Config | None:
        """The config as transformers would write it, with every default filled in."""
        try:
            written: Config = json.loads(self.parsed(config).to_json_string(use_diff=False))
        except Exception as error:
            self.last_error = f"{type(error).__name__}: {error}"
            return None
        return written

    def value_in_effect(self, config: Config, key: str) -> Any:
        """The value that transformers gives a field: None if it has none, and ABSENT if it refuses the config."""
        try:
            value = self.parsed(config)
        except Exception:
            return ABSENT
        for step in key.split("."):
            value = value.get(step) if isinstance(value, dict) else getattr(value, step, None)
        return list(value) if isinstance(value, tuple) else value

    def declares_default(self, config: Config, key: str) -> bool:
        """Whether the config's class has a value for the field, so that it is not worked out from others."""
        scope, _, name = key.rpartition(".")
        parts = dict(self._parts(self.parsed(config)))
        return type(getattr(type(parts.get(scope and f"{scope}.")), name, None)) in (int, float, bool)

    def aliases(self, config: Config) -> dict[str, str]:
        """The other names of fields, each with the name under which the field is saved."""
        return {
            scope + alias: scope + name
            for scope, part in self._parts(self.parsed(config))
            for alias, name in type(part).attribute_map.items()
        }

    def undeclared_keys(self, config: Config) -> list[str]:
        """The keys that the code looks for though the config's class does not have them, such as older names."""
        keys = []
        for scope, part in self._parts(self.parsed(config)):
            config_source, model_source = _sources(type(part).__module__)
            names = _READ_ARGUMENT.findall(config_source) + _READ_ATTRIBUTE.findall(model_source)
            keys += [scope + name for name in names if not hasattr(part, name)]
        return list(dict.fromkeys(keys))

    def words_near(self, config: Config, name: str) -> list[str]:
        """The quoted words on the lines of the code that mention a name. They are likely values of that field."""
        sources = [source for _, part in self._parts(self.parsed(config)) for source in _sources(type(part).__module__)]
        lines = [line for source in sources for line in source.splitlines() if name in line]
        return list(dict.fromkeys(word for line in lines for word in _QUOTED_WORD.findall(line) if word != name))

    def layer_kinds(self, config: Config) -> list[str]:
        """The kinds of layer that the code of this model names, with their older names."""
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
        return ["default", *sorted(importlib.import_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS)]

    def parsed(self, config: Config) -> Any:
        ignored = ("model_type", "architectures", "auto_map", "quantization_config")
        fields = _with_floats(copy.deepcopy({key: value for key, value in config.items() if key not in ignored}))
        return self.model_class.config_class(**fields)

    def model(self, config: Config, device: str = "meta") -> Any:
        import torch
        from transformers.initialization import no_init_weights

        parsed = self.parsed(config)
        with torch.device(device):
            with no_init_weights():  # even with no data, drawing the weights would take half of the time
                model = self.model_class(parsed)
            model.tie_weights()
        return model

    def _parts(self, parsed: Any, scope: str = "") -> Iterator[tuple[str, Any]]:
        yield scope, parsed
        for name in getattr(parsed, "sub_configs", {}):
            part = getattr(parsed, name, None)
            if hasattr(part, "attribute_map"):
                yield from self._parts(part, f"{scope}{name}.")


def saved_state(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Undo the renaming and fusing that transformers does when it loads, as ``save_pretrained`` does."""
    from transformers.core_model_loading import revert_weight_conversion

    reverted: dict[str, Any] = revert_weight_conversion(model, state)
    return reverted


def _with_floats(value: Any) -> Any:
    """transformers writes an infinite value as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    return float(value["__float__"]) if "__float__" in value else {key: _with_floats(value[key]) for key in value}


@cache
def _sources(config_module: str) -> tuple[str, str]:
    """The code of a config's module and of its model's module."""
    return _source(config_module), _source(config_module.replace(".configuration_", ".modeling_"))


def _source(module: str) -> str:
    try:
        return inspect.getsource(importlib.import_module(module))
    except Exception:  # there is no such module, or it needs a library that is not installed
        return ""
