"""The builder that asks diffusers, for one component of a pipeline. Models are built on the meta device."""

import inspect
import json
from contextlib import suppress
from typing import Any

from pytest_ckptguard.checkpoints.builders import code_words
from pytest_ckptguard.checkpoints.builders.builder import Builder, Tensors, tensors_of
from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.samples import Sample

CLASS_KEY = "_class_name"
# The attention blocks of early autoencoders were published under these names, which diffusers still loads.
_OLD_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


def find_diffusers_model(sample: Sample) -> "DiffusersModel | None":
    """The model class that the config's ``_class_name`` names, if diffusers has it."""
    import diffusers

    with suppress(Exception):  # a name that is no class, or a class that needs a library that is not installed
        model_class = getattr(diffusers, sample.config[CLASS_KEY])
        if issubclass(model_class, diffusers.ModelMixin):
            return DiffusersModel(model_class)
    return None


class DiffusersModel(Builder):
    """One model class of diffusers. Its config is the arguments of its constructor."""

    def __init__(self, model_class: Any) -> None:
        self._class = model_class
        self.name: str = model_class.__name__
        parameters = inspect.signature(model_class).parameters.values()
        defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._defaults: Config = json.loads(json.dumps(defaults, default=str))
        self._keys = {each.name for each in parameters}

    def tensors(self, config: Config) -> Tensors:
        return tensors_of(self._model(config).state_dict(keep_vars=True))

    def identity(self) -> Config:
        return {CLASS_KEY: self.name}

    def other_names(self, config: Config) -> list[dict[str, str]]:
        model = self._model(config)
        old_blocks = [name for name, part in model.named_modules() if getattr(part, "_from_deprecated_attn_block", 0)]
        modules = {f"{block}.{new}": f"{block}.{old}" for block in old_blocks for new, old in _OLD_ATTENTION.items()}
        parts = (name.rpartition(".") for name in model.state_dict())
        return [{module + dot + last: modules.get(module, module) + dot + last for module, dot, last in parts}]

    def saved_config(self, config: Config) -> Config:
        return self._defaults | {key: value for key, value in config.items() if key in self._keys}

    def declares_default(self, config: Config, key: str) -> bool:
        return self._defaults.get(key) is not None

    def words_near(self, config: Config, name: str) -> list[str]:
        return code_words.words_near([inspect.getfile(self._class)], name)

    def _model(self, config: Config) -> Any:
        import torch
        from diffusers.models.modeling_utils import no_init_weights

        with torch.device("meta"), no_init_weights():
            return self._class(**self.saved_config(config))
