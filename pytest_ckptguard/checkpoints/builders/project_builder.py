"""The builder that the setting ``builder`` names: a function of the project, from a config to a model or to shapes."""

import copy
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any

from pytest_ckptguard.checkpoints.builders import code_words
from pytest_ckptguard.checkpoints.builders.builder import Builder, Tensors, tensors_of
from pytest_ckptguard.checkpoints.builders.configs import Config, changed
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.guard.paths import SOURCE_FOLDERS
from pytest_ckptguard.validator.contract_config import ABSENT, stated

_PLAIN = bool | int | float | str
_GENERAL_LIBRARIES = ("torch", "numpy", "mlx", "jax", "pytest_ckptguard", *sys.stdlib_module_names)


def import_builder(name: str, root: Path) -> "ProjectBuilder":
    """Import ``MODULE:FUNCTION`` from the project in ``root``. Raises CheckpointError."""
    folders = [str(folder) for folder in (root, *(root / each for each in SOURCE_FOLDERS)) if folder.is_dir()]
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        function = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise CheckpointError(f"the builder {name} cannot be imported: {type(error).__name__}: {error}") from None
    if not callable(function):
        raise CheckpointError(f"the builder {name} is not a function")
    return ProjectBuilder(name, function)


class ProjectBuilder(Builder):
    """A function of the project. It is watched as it runs, to find the keys that it takes and their defaults."""

    def __init__(self, name: str, function: Callable[[Config], Any]) -> None:
        self.name, self._function = name, function
        self._files: dict[str, None] = {}  # with the code that the function ran
        self._parameters: set[str] | None = None  # of what it calls with **config; None before it was watched
        self._needs_data = False

    def tensors(self, config: Config) -> Tensors:
        return _tensors_in(self._call(copy.deepcopy(config)))

    def saved_config(self, config: Config) -> Config | None:
        try:
            defaults = self._defaults(config)
        except Exception as error:
            self.last_error = f"{type(error).__name__}: {error}"
            return None
        return changed(config, {key: value for key, value in defaults.items() if value is not None})

    def value_in_effect(self, config: Config, key: str) -> Any:
        saved = self.saved_config(config)
        if saved is None:
            return ABSENT
        return None if stated(saved, key) is ABSENT else stated(saved, key)

    def undeclared_keys(self, config: Config) -> list[str]:
        # A config's class may take any keyword, and then only the object that the model keeps shows its fields.
        model = self._call(copy.deepcopy(config))
        kept = [getattr(getattr(model, name, None), "__dict__", {}) for name in code_words.CONFIG_NAMES]
        keys = [*self._defaults(config), *(key for fields in kept for key in fields if not key.startswith("_"))]
        return list(dict.fromkeys(keys + [key for file in self._files for key in code_words.attribute_keys(file)]))

    def words_near(self, config: Config, name: str) -> list[str]:
        return code_words.words_near(self._files, name)

    def _call(self, config: Config) -> Any:
        """Call the function, on torch's meta device unless it has proved to need real values."""
        try:
            with self._device():
                return self._function(config)
        except (NotImplementedError, RuntimeError) as error:
            if self._needs_data or "meta" not in str(error).lower():
                raise
        self._needs_data = True
        return self._function(config)

    def _device(self) -> AbstractContextManager[Any]:
        torch = sys.modules.get("torch")
        return torch.device("meta") if torch and not self._needs_data else nullcontext()

    def _defaults(self, config: Config) -> Config:
        """The keys that the function would take and the config lacks, each with its default, or else with None."""
        defaults: Config = {}
        parameters_seen: set[str] = set()

        def watch(frame: FrameType, event: str, _: Any) -> None:
            if event != "call" or frame.f_globals.get("__name__", "").partition(".")[0] in _GENERAL_LIBRARIES:
                return
            code = frame.f_code
            self._files[code.co_filename] = None
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            # A function or a dataclass that is called with **config has a parameter for each key.
            if config and 2 * sum(name in config for name in parameters) >= len(config):
                parameters_seen.update(parameters)
                for name in parameters:
                    if name not in config and isinstance(frame.f_locals.get(name), _PLAIN | None):
                        defaults.setdefault(name, frame.f_locals.get(name))
                if self._parameters is not None and parameters_seen >= self._parameters:
                    sys.setprofile(earlier)  # watching makes the rest several times slower

        earlier = sys.getprofile()
        sys.setprofile(earlier if self._parameters == set() else watch)
        try:
            self._call(_WatchedConfig(config, "", defaults))
        finally:
            sys.setprofile(earlier)
        self._parameters = parameters_seen if self._parameters is None else self._parameters
        return {key: value if isinstance(value, _PLAIN) else None for key, value in defaults.items()}


class _WatchedConfig(dict[str, Any]):
    """A config that notes each absent key that it is asked for, with the default that is offered for it."""

    def __init__(self, config: Config, scope: str, defaults: Config) -> None:
        super().__init__(
            (key, _WatchedConfig(value, f"{scope}{key}.", defaults) if isinstance(value, dict) else copy.copy(value))
            for key, value in config.items()
        )
        self._scope, self._defaults, self._stated = scope, defaults, set(config)

    def _note(self, key: object, default: Any = None) -> None:
        if key not in self._stated:
            self._defaults.setdefault(f"{self._scope}{key}", default)

    def __contains__(self, key: object) -> bool:
        self._note(key)
        return super().__contains__(key)

    def __deepcopy__(self, memo: Any) -> "_WatchedConfig":
        return self.copy()

    def copy(self) -> "_WatchedConfig":
        return _WatchedConfig(self, self._scope, self._defaults)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key, default)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key, *default)
        return super().pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._note(key, default)
        return super().setdefault(key, default)


def _tensors_in(result: Any) -> Tensors:
    """The tensors of a torch module, of an MLX module, or of a mapping, nested or not, to shapes or to arrays."""
    if hasattr(result, "state_dict"):
        takes_ties = "keep_vars" in inspect.signature(result.state_dict).parameters
        return tensors_of(result.state_dict(keep_vars=True) if takes_ties else result.state_dict())
    if hasattr(result, "parameters"):
        result = result.parameters()
    if not isinstance(result, Mapping) or not result:
        raise TypeError(f"it returned {result!r:.60}, which is neither a model nor a mapping of names to shapes")
    leaves = dict(_leaves(result, ""))
    shapes = {name: tuple(map(operator.index, getattr(leaf, "shape", leaf))) for name, leaf in leaves.items()}
    if any(size < 0 for shape in shapes.values() for size in shape):
        raise ValueError("it returned a negative size")
    return Tensors(shapes, tensors_of(leaves).ties)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    is_nested = isinstance(value, Sequence) and any(isinstance(item, Mapping) for item in value)
    if not is_nested and not isinstance(value, Mapping):
        yield name, value
        return
    for key, item in enumerate(value) if is_nested else value.items():
        yield from _leaves(item, f"{name}.{key}" if name else str(key))
