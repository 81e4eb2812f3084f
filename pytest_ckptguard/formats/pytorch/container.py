"""Reads and writes PyTorch's zip checkpoint. It is loaded only with ``weights_only=True``, so no pickle runs code."""

import copy
import pickle
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.archive import Archive, member_names
from pytest_ckptguard.formats.base import Config, cannot_hold, import_extra
from pytest_ckptguard.formats.content import Changes, Content, read_all, spooled
from pytest_ckptguard.formats.tensor import Tensor, from_torch_name, torch_name

PICKLE = "data.pkl"
Keys = tuple[Any, ...]  # from the root to a value

_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "module", "model_state", "net", "weights")
# nanoGPT has the model's sizes in model_args, and the settings of the training run in config.
_CONFIG_KEYS = ("model_args", "model_config", "config", "hyper_parameters", "hparams", "cfg", "args")
_TRAINING_WORDS = ("optim", "sched", "scaler", "rng")
_PROGRESS = re.compile(r"(^|_)(loss(es)?|epochs?|steps?|iter(ation)?s?|acc(uracy)?|lr)(_|$)")


class PyTorchContainer(Archive):
    """One file of ``torch.save``. What was saved is held in memory, as ``root``."""

    name = "PyTorch zip"
    shardable = True
    has_checksums = False  # torch never reads them, and can be told not to write them

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.torch = import_extra("torch", "torch", f"{file.name}, a PyTorch checkpoint,")
        self.top = next(iter(self.members)).partition("/")[0]
        self.root = self._load()
        self._home, self._places = find_weights(self.root, lambda value: self._described(value) is not None)
        self.tensors = {name: tensor for name in self._places if (tensor := self._described(self.loaded(name)))}
        self._config_key = find_config(self.root)
        self.config = copy.deepcopy(dict(self.root[self._config_key])) if self._config_key else None
        self.shared = self._shared_names()
        self.shardable = list(self.root) == list(self.tensors)

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        inside = {name.partition("/")[2] for name in member_names(file, head)}
        return PICKLE in inside and "constants.pkl" not in inside  # that is TorchScript, which holds code

    def loaded(self, name: str) -> Any:
        """The torch tensor."""
        return at(self.root, self._places[name])

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        # What is unchanged stays the object that was loaded, so tied tensors go on sharing their storage.
        changed = {name: tensor for name, tensor in tensors.items() if tensor is not self.tensors.get(name)}
        root = self.root_with({name: self._to_torch(name, tensor) for name, tensor in changed.items()})
        for name in self.tensors.keys() - tensors.keys():
            *above, key = self._places[name]
            del at(root, tuple(above))[key]
        if self._config_key and config is not None:
            root[self._config_key] = self._plain(config)
        return {self.file.name: self.saved(root)}

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return hasattr(self.torch, torch_name(tensor) or "")

    def root_with(self, values: Mapping[str, Any]) -> Any:
        root = copied(self.root)
        for name, value in values.items():
            *above, key = self._places.get(name, (*self._home, name))
            at(root, tuple(above))[key] = value
        return root

    def saved(self, root: Any) -> Content:
        return spooled(partial(self.torch.save, root))

    def _shared_names(self) -> list[list[str]]:
        names: dict[object, list[str]] = {}
        for name, tensor in self.tensors.items():
            if tensor.nbytes:
                value = self.loaded(name)
                names.setdefault((value.data_ptr(), value.dtype, tensor.shape, value.stride()), []).append(name)
        return [alike for alike in names.values() if len(alike) > 1]

    def _load(self) -> Any:
        try:
            # Not mapped: torch then checks the size of each storage. Not by name: it would go by the suffix.
            with open(self.file, "rb") as stream, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                root = self.torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # torch has no one class for a damaged file
            if isinstance(error, pickle.UnpicklingError) and (unsafe := re.search(r"GLOBAL (\S+)", str(error))):
                raise CheckpointError(
                    f"{self.file.name} holds {unsafe[1]}, which torch.load(weights_only=True) does not take; save it "
                    "again with plain values, or call torch.serialization.add_safe_globals in conftest.py"
                ) from None
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise CheckpointError(f"torch cannot load {self.file.name}: {cause}") from None
        if not isinstance(root, dict):
            raise CheckpointError(
                f"{self.file.name} must hold a mapping, such as a state_dict, not {type(root).__name__}"
            )
        return root

    def _described(self, value: Any) -> Tensor | None:
        """None for anything but a dense tensor of plain values."""
        torch = self.torch
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta or value.is_nested:
            return None

        def content() -> bytes:
            dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
            return bytes(dense.reshape(-1).view(torch.uint8).numpy()) if dense.numel() else b""

        return from_torch_name(str(value.dtype).removeprefix("torch."), tuple(value.shape), content)

    def _to_torch(self, name: str, tensor: Tensor) -> Any:
        if not self.can_store(name, tensor):
            raise cannot_hold(self.name, name, tensor)
        value = self.torch.empty(tensor.shape, dtype=getattr(self.torch, tensor.type_name), device="cpu")
        if tensor.nbytes:
            value.reshape(-1).view(self.torch.uint8).numpy()[:] = np.frombuffer(read_all(tensor.content()), np.uint8)
        return value

    def _plain(self, value: Any) -> Any:
        """The value, of types alone that ``weights_only`` loads."""
        if isinstance(value, np.generic | np.ndarray):
            return self._plain(value.tolist())
        if isinstance(value, dict):
            return {self._plain(key): self._plain(item) for key, item in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(map(self._plain, value))
        torch = self.torch
        is_torchs_own = isinstance(value, (torch.Tensor, torch.dtype, torch.device, torch.Size))
        is_allowed = type(value) in torch.serialization.get_safe_globals()
        if value is None or type(value) in (bool, int, float, complex, str, bytes) or is_torchs_own or is_allowed:
            return value
        raise CheckpointError(f"the config holds {value!r:.60}, which torch.load(weights_only=True) would not take")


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
