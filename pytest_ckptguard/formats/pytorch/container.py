"""Reads and writes the files of ``torch.save``. They are loaded only with ``weights_only=True``, so none runs code."""

import argparse
import copy
import io
import pickletools
import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import IO, Any

import numpy as np

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.archive import Archive, member_names
from pytest_ckptguard.formats.base import Config, Extent, Format, Unparsed, cannot_hold, import_extra
from pytest_ckptguard.formats.content import Changes, Content, read_all, spooled
from pytest_ckptguard.formats.pytorch import tree
from pytest_ckptguard.formats.tensor import Tensor, from_torch_name, torch_name

PICKLE = "data.pkl"
# Common among hyperparameters, and they only hold values.
_HARMLESS_CLASSES = (argparse.Namespace, PosixPath, WindowsPath, PurePosixPath, PureWindowsPath)
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_LEGACY_PICKLES = 5  # the magic, the version, the system, the object, and the keys of its storages


class TorchSaved(Format):
    """What both of PyTorch's formats hold: an object, kept in memory as ``root``, with tensors somewhere inside."""

    shardable = True

    def at_key(self, key: str) -> "TorchSaved":
        """A view of the same file whose tensors are those of one of ``state_dicts`` or ``optimizers``."""
        view = copy.copy(self)
        view._select(*self._by_key[key])
        return view

    @property
    def node(self) -> Any:
        """The loaded object that holds ``tensors``."""
        return tree.at(self.root, self._home)

    def with_node(self, node: Any) -> Changes:
        """The file with another object in the place of ``node``."""
        return self.files_with(tree.with_values(self.root, {self._home: node}))

    def without_node(self) -> Changes:
        """The file without ``node``. Tensors that lie at the root go alone, and their neighbours stay."""
        return self.with_node(tree.REMOVED) if self._home else self.encode({}, None)

    def loaded(self, name: str) -> Any:
        """The torch tensor."""
        return tree.at(self.root, self._places[name])

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        # What is unchanged stays the object that was loaded, so tensors go on sharing their storage.
        values: dict[str, Any] = dict.fromkeys(self.tensors.keys() - tensors.keys(), tree.REMOVED)
        for name, tensor in tensors.items():
            if name not in self.tensors or not tensor.equals(self.tensors[name]):
                values[name] = self._like_stored(name, tensor)
        for first, *others in self.shared:
            for name in others:
                if first in values and {first, name} <= tensors.keys() and tensors[name].equals(tensors[first]):
                    values[name] = values[first]
        root = self.root_with(values)
        if self._config_key and config is not None:
            root = tree.with_values(root, {(self._config_key,): plain_value(self.torch, config)})
        return self.files_with(root)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return hasattr(self.torch, torch_name(tensor) or "")

    def root_with(self, values: Mapping[str, Any]) -> Any:
        """A copy of ``root`` with these torch tensors, by name."""
        if not isinstance(self.node, dict) and not values.keys() <= self._places.keys():
            raise CheckpointError(f"{self.file.name} holds no mapping, so no tensor can be added to it")
        places = {self._places.get(name, (*self._home, name)): value for name, value in values.items()}
        root = tree.with_values(self.root, places)
        return {} if root is tree.REMOVED else root

    def files_with(self, root: Any) -> Changes:
        """The files of a checkpoint that holds ``root``."""
        return {self.file.name: self.saved(root)}

    def saved(self, root: Any) -> Content:
        """The bytes of a file that holds ``root``."""
        return spooled(partial(self.torch.save, root))

    def _read(self) -> None:
        """Load the file and fill the attributes. Call it once the container is known to be whole."""
        self.torch = import_extra("torch", "torch", "a PyTorch checkpoint")
        self.root = self._load()
        self._config_key = tree.find_config(self.root)
        self.config = copy.deepcopy(dict(self.root[self._config_key])) if self._config_key else None
        found = tree.find_state_dicts(self.root, self._is_tensor)
        self._by_key = {tree.dotted(home): (home, places) for home, places in found.items()}
        self.optimizers = [tree.dotted(home) for home in found if tree.is_optimizer(tree.at(self.root, home))]
        self.state_dicts = [key for key in self._by_key if key not in self.optimizers]
        self._select(*tree.find_weights(self.root, self._is_tensor))
        every = tree.find_state_dicts(self.root, lambda value: isinstance(value, self.torch.Tensor))
        places = (home + keys for home, inside in every.items() for keys in inside)
        self.unread = [tree.dotted(keys) for keys in places if not self._is_tensor(tree.at(self.root, keys))]

    def _select(self, home: tree.Keys, places: list[tree.Keys]) -> None:
        self._home = home
        self._places = {tree.dotted(keys) or "tensor": home + keys for keys in places}
        described = {name: from_torch(self.torch, self.loaded(name)) for name in self._places}
        self.tensors = {name: tensor for name, tensor in described.items() if tensor}
        self.shardable = isinstance(self.root, dict) and list(self.root) == list(self.tensors)
        self.key = None
        for key, (other_home, others) in self._by_key.items():
            if [other_home + keys for keys in others] == list(self._places.values()):
                self.key = key
        views: dict[object, list[str]] = {}
        for name, tensor in self.tensors.items():
            if tensor.nbytes:
                value = self.loaded(name)
                views.setdefault((value.data_ptr(), value.dtype, tensor.shape, value.stride()), []).append(name)
        self.shared = [names for names in views.values() if len(names) > 1]

    def _load(self) -> Any:
        serialization = self.torch.serialization
        # Leaving `safe_globals` would also take out a class that the project has allowed itself.
        harmless = [kind for kind in _HARMLESS_CLASSES if kind not in serialization.get_safe_globals()]
        try:
            # Not mapped: torch then checks the size of each storage. Not by name: it would go by the suffix.
            with open(self.file, "rb") as stream, warnings.catch_warnings(), serialization.safe_globals(harmless):
                warnings.simplefilter("ignore")
                return self.torch.load(stream, map_location="cpu", weights_only=True)
        except Exception as error:  # torch has no one class for a damaged file
            cause = str(error).partition("\n")[0] or type(error).__name__
            if type(error) in (RuntimeError, ValueError):
                raise CheckpointError(f"torch cannot load {self.file.name}: {cause}") from None
            unsafe = re.search(r"GLOBAL (\S+)", str(error))
            if unsafe:
                raise Unparsed(
                    f"it holds {unsafe[1]}, which torch.load(weights_only=True) does not take unless conftest.py "
                    "allows it with torch.serialization.add_safe_globals"
                ) from None
            raise Unparsed(
                "torch.load(weights_only=True) does not take its pickle, as with a `pickle_protocol` above 3"
            ) from None

    def _skip_pickle(self, stream: IO[bytes]) -> None:
        """Read past one pickle without running it. One that is whole and that torch refuses is no damaged file."""
        try:
            for _ in pickletools.genops(stream):
                pass
        except (ValueError, MemoryError, OverflowError) as error:
            raise CheckpointError(f"{self.file.name} has a cut or damaged pickle ({error})") from None

    def _is_tensor(self, value: Any) -> bool:
        return from_torch(self.torch, value) is not None

    def _like_stored(self, name: str, tensor: Tensor) -> Any:
        """The torch tensor to save. A parameter stays one."""
        if not self.can_store(name, tensor):
            raise cannot_hold(self.name, name, tensor)
        value = to_torch(self.torch, tensor)
        if name in self.tensors and isinstance(self.loaded(name), self.torch.nn.Parameter):
            return self.torch.nn.Parameter(value, self.loaded(name).requires_grad and value.is_floating_point())
        return value


class PyTorchContainer(TorchSaved, Archive):
    """A zip archive whose folder ``top`` holds a pickle and a member for each storage."""

    name = "PyTorch zip"
    has_checksums = False  # torch never reads them, and can be told not to write them

    def __init__(self, file: Path) -> None:
        if file.suffix == ".distcp":  # its content does not tell: it is one such archive for each tensor
            raise Unparsed("it belongs to a checkpoint of torch.distributed.checkpoint, so give its whole folder")
        super().__init__(file)
        pickled = next(member for name, member in self.members.items() if name.partition("/")[2] == PICKLE)
        self.top = pickled.name.partition("/")[0]
        self._skip_pickle(io.BytesIO(read_all(pickled.content())))
        self._read()

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        inside = {name.partition("/")[2] for name in member_names(file, head)}
        return PICKLE in inside and "constants.pkl" not in inside  # that is TorchScript, which holds code


class LegacyPyTorch(TorchSaved):
    """PyTorch's format from before version 1.6: five pickles, then the storages."""

    name = "PyTorch before zip"

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        with open(file, "rb") as stream:
            for _ in range(_LEGACY_PICKLES):
                self._skip_pickle(stream)
            self.files = {file.name: Extent(stream.tell(), file.stat().st_size)}
        self._read()

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]

    def saved(self, root: Any) -> Content:
        return spooled(partial(self.torch.save, root, _use_new_zipfile_serialization=False))


def from_torch(torch: Any, value: Any) -> Tensor | None:
    """Describe a dense torch tensor of plain values. Anything else gives None."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta or value.is_nested:
        return None
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # a wrapper, such as a DTensor
        return None

    def content() -> bytes:
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        return bytes(dense.reshape(-1).view(torch.uint8).numpy()) if dense.numel() else b""

    return from_torch_name(str(value.dtype).removeprefix("torch."), tuple(value.shape), content)


def to_torch(torch: Any, tensor: Tensor) -> Any:
    """A torch tensor with the same bytes. torch must have its type."""
    value = torch.empty(tensor.shape, dtype=getattr(torch, tensor.type_name), device="cpu")
    if tensor.nbytes:
        value.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(read_all(tensor.content()), np.uint8)
    return value


def plain_value(torch: Any, value: Any) -> Any:
    """A config's value, in types that can be loaded again with ``weights_only=True``."""
    if isinstance(value, np.generic | np.ndarray):
        return plain_value(torch, value.tolist())
    if isinstance(value, dict):
        return {plain_value(torch, key): plain_value(torch, item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(plain_value(torch, item) for item in value)
    is_torchs_own = isinstance(value, (torch.Tensor, torch.dtype, torch.device, torch.Size))
    is_allowed = type(value) in (*_HARMLESS_CLASSES, *torch.serialization.get_safe_globals())
    if value is None or type(value) in (bool, int, float, complex, str, bytes) or is_torchs_own or is_allowed:
        return value
    raise CheckpointError(f"the config holds {value!r:.60}, which torch.load(weights_only=True) would not take")
