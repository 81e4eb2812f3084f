"""The protocol of a builder: something that turns a config into the tensors of a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pytest_ckptguard.checkpoints.builders.configs import Config
from pytest_ckptguard.checkpoints.builders.samples import Sample, Shape, split_name
from pytest_ckptguard.validator import TensorInfo, Weights
from pytest_ckptguard.validator.contract_config import ABSENT, stated

_FILE = "model.safetensors"


class Tensors(NamedTuple):
    """The tensors of one model, under the names that they are saved with."""

    shapes: Mapping[str, Shape]
    ties: frozenset[tuple[str, str]] = frozenset()  # the pairs of names that are one tensor, in both orders
    dispensable: frozenset[str] = frozenset()  # the names that the model's own loader does not miss


class Builder(Protocol):
    """One model class of transformers or diffusers, or the function that the setting ``builder`` names.

    A builder must have ``name`` and ``tensors``. The other methods tell what a library knows of its configs, and by
    default they know nothing. Whatever a builder raises for a config only means that the config is not valid.
    """

    name: str
    prefix: str = ""  # put before each name
    builds: int = 0
    last_error: str = ""

    def tensors(self, config: Config) -> Tensors:
        """Build the model, and return its tensors. Raises anything if the config is not valid."""

    def build(self, config: Config) -> Sample | None:
        """The model as a sample, or None with the cause in ``last_error``."""
        self.builds += 1
        try:
            shapes, ties, dispensable = self.tensors(config)
        except (Exception, SystemExit) as error:
            self.last_error = f"{type(error).__name__}: {error}"
            return None
        infos = {self.prefix + name: TensorInfo(_FILE, "float32", shape, 0, 0) for name, shape in shapes.items()}
        return Sample(
            f"a generated {self.name}",
            {**config, **self.identity()},
            Weights(_FILE, "safetensors", (_FILE,), infos),
            ties=frozenset((self.prefix + one, self.prefix + other) for one, other in ties),
            dispensable=frozenset(split_name(self.prefix + name)[0] for name in dispensable),
        )

    def identity(self) -> Config:
        """The keys by which a saved config names this builder's model."""
        return {}

    def relatives(self) -> Sequence["Builder"]:
        """The other classes that take the same config: the bare model, and the models with other task heads."""
        return []

    def body_prefix(self, config: Config) -> str | None:
        """What the saved names of the bare model begin with inside this one; None if this is the bare model."""
        return ""

    def other_names(self, config: Config) -> list[dict[str, str]]:
        """The other namings that the library loads. Each maps the saved names of this model's tensors to others."""
        return []

    def saved_config(self, config: Config) -> Config | None:
        """The config as the library would write it, with every default filled in, or None if it is refused."""
        return dict(config)

    def value_in_effect(self, config: Config, key: str) -> Any:
        """The value that the library gives a field: None if it has none, and ABSENT if it refuses the config."""
        value = stated(self.saved_config(config) or {}, key)
        return None if value is ABSENT else value

    def declares_default(self, config: Config, key: str) -> bool:
        """Whether the library has a value for the field, so that it is not worked out from others."""
        return False

    def aliases(self, config: Config) -> dict[str, str]:
        """The other names of fields, each with the name under which the field is saved."""
        return {}

    def undeclared_keys(self, config: Config) -> list[str]:
        """The keys that the code looks for though a saved config does not have them, such as older names."""
        return []

    def words_near(self, config: Config, name: str) -> list[str]:
        """The words that the code has beside a name. They are likely values of that field."""
        return []

    def layer_kinds(self, config: Config) -> list[str]:
        """The kinds of layer that the code of this model names, with their older names."""
        return []


def tensors_of(state: Mapping[str, Any]) -> Tensors:
    """The shapes and the ties of a state dict."""
    state = {name: tensor for name, tensor in state.items() if hasattr(tensor, "shape")}
    names_by_tensor: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names_by_tensor.setdefault(id(tensor), []).append(name)
    shared = [names for names in names_by_tensor.values() if len(names) > 1]
    ties = frozenset((one, other) for names in shared for one in names for other in names if one != other)
    return Tensors({name: tuple(tensor.shape) for name, tensor in state.items()}, ties)
