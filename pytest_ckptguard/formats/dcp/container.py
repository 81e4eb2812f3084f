"""Reads and writes a folder of ``torch.distributed.checkpoint``: a pickled `.metadata` file, and data files.

A data file holds items end to end, each written by ``torch.save``: a chunk of a tensor, or any other value. The
metadata gives each tensor's size and chunks, and each item's file, offset and length.
"""

import copy
import dataclasses
import enum
import importlib
import io
import math
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Extent, Unparsed, import_extra
from pytest_ckptguard.formats.content import Changes, Entry, Piece, Span, read_all
from pytest_ckptguard.formats.pytorch import tree
from pytest_ckptguard.formats.pytorch.container import TorchSaved
from pytest_ckptguard.validator.files import is_inside_folder

_PACKAGE = "torch.distributed.checkpoint"
_METADATA_MODULES = (f"{_PACKAGE}.metadata", f"{_PACKAGE}.filesystem", f"{_PACKAGE}.planner")
_PLAIN_GLOBALS = {
    "collections": ("OrderedDict",),
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    **dict.fromkeys(("pathlib", "pathlib._local"), ("Path", "PosixPath", "WindowsPath")),
}
_ZIP_HEADER_SIZE = 30


@dataclasses.dataclass
class Item:
    """What one ``torch.save`` wrote: a chunk of the tensor ``name``, or, with no ``offsets``, another value."""

    name: str
    offsets: tuple[int, ...] | None
    file: str
    data: Piece


class DcpContainer(TorchSaved):
    """A distributed checkpoint, whose ``root`` is the nested state dict with each tensor put together."""

    name = "torch.distributed.checkpoint"
    is_index = True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        try:
            self._read()
        except Unparsed as error:
            data_files = sorted(path.name for path in self.folder.glob("*.distcp") if path.stat().st_size)
            raise Unparsed(str(error), [file.name, *data_files]) from None
        size = file.stat().st_size
        self.files = {file.name: Extent(size, size)}
        # The last file stands for all in the `file` group, and a cut must reach what every loader reads.
        needed = set(self._weight_items())
        for item in sorted(self.items, key=lambda item: (item.name, item.offsets) in needed):
            place = self.place_of(self.metadata, item)
            self.files.pop(item.file, None)
            self.files[item.file] = Extent(_ZIP_HEADER_SIZE, place.offset + place.length)

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return head.startswith(pickle.PROTO) and _METADATA_MODULES[0].encode() in head[:64]

    def stored_name(self, name: str) -> str:
        """The name under which the metadata lists one of ``tensors``, or the value that holds it."""
        path = self._places[name]
        while path not in self._names:
            path = path[:-1]
        return self._names[path]

    def place_of(self, metadata: Any, item: Item) -> Any:
        """The item's entry in the metadata's `storage_data`."""
        return metadata.storage_data[self.index_of(item)]

    def index_of(self, item: Item) -> Any:
        """The item's key in the metadata's `storage_data`."""
        return self.library.metadata.MetadataIndex(item.name, item.offsets)

    def files_with(self, root: Any) -> Changes:
        draft = Draft(self)
        values = dict(self._flattened(root, ()))
        for path, name in self._names.items():
            if path not in values:
                draft.remove(name)
        for path, value in values.items():
            name = self._names.get(path, tree.dotted(path))
            if name not in self.values or value is not self.values[name]:
                draft.put(name, value)
                if draft.metadata.planner_data is not None:
                    draft.metadata.planner_data[name] = path
        return draft.files()

    def _weight_items(self) -> Iterator[tuple[str, tuple[int, ...] | None]]:
        """The name and offsets of each item that holds values of ``tensors``. An empty chunk is never read."""
        for name in map(self.stored_name, self.tensors):
            yield name, None
            for chunk in getattr(self.metadata.state_dict_metadata[name], "chunks", ()):
                if math.prod(chunk.sizes):
                    yield name, tuple(chunk.offsets)

    def _select(self, home: tree.Keys, places: list[tree.Keys]) -> None:
        super()._select(home, places)
        self.shardable = False

    def _load(self) -> Any:
        self.library = import_extra(_PACKAGE, "torch", "a distributed checkpoint")
        self.metadata = self._read_metadata()
        self.items = [self._item(index, place) for index, place in self.metadata.storage_data.items()]
        self.items.sort(key=lambda item: (item.file, self.place_of(self.metadata, item).offset))
        by_place = {(item.name, item.offsets): item for item in self.items}
        described = self.metadata.state_dict_metadata
        self.values = {name: self._value(name, described[name], by_place) for name in described}
        paths = self.metadata.planner_data or {}
        self._names: dict[tree.Keys, str] = {tuple(paths.get(name, (name,))): name for name in described}
        return _nested({path: self.values[name] for path, name in self._names.items()})

    def _read_metadata(self) -> Any:
        try:
            metadata = _MetadataUnpickler(io.BytesIO(self.file.read_bytes()), self.torch).load()
        except Unparsed:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise CheckpointError(f"{self.file.name} is a cut or damaged pickle ({error!r})") from None
        if not isinstance(metadata, self.library.Metadata) or not isinstance(metadata.storage_data, dict):
            raise Unparsed("its metadata is not that of torch's FileSystemWriter")
        if not isinstance(metadata.planner_data, dict | None):
            raise Unparsed("it was saved by a planner other than torch's own")
        return metadata

    def _item(self, index: Any, place: Any) -> Item:
        if getattr(place, "transform_descriptors", None):
            raise Unparsed(f"its data is encoded with {', '.join(place.transform_descriptors)}")
        name = place.relative_path
        if not is_inside_folder(name) or not (self.folder / name).is_file():
            raise CheckpointError(f"{index.fqn} is stored in {name}, which is no file in the checkpoint's folder")
        size = (self.folder / name).stat().st_size
        if not 0 <= place.offset <= place.offset + place.length <= size:
            raise CheckpointError(f"{index.fqn} has {place.length} bytes from {place.offset} on, but {name} has {size}")
        offsets = None if index.offset is None else tuple(index.offset)
        return Item(index.fqn, offsets, name, Span(self.folder / name, place.offset, place.length))

    def _value(self, name: str, described: Any, items: dict[tuple[str, Any], Item]) -> Any:
        """The whole tensor, or another value. One that only an unsafe load could read is an opaque object."""
        if not hasattr(described, "chunks"):
            try:
                return self._loaded_item(items[name, None])
            except Exception:
                return object()
        size = tuple(described.size)
        if sum(math.prod(chunk.sizes) for chunk in described.chunks) != math.prod(size):
            raise CheckpointError(f"{self.file.name}: the chunks of {name} do not add up to its size {size}")
        whole = self.torch.zeros(size, dtype=described.properties.dtype, device="cpu")
        for chunk in described.chunks:
            offsets = tuple(chunk.offsets)
            try:
                value = self._loaded_item(items[name, offsets])
                whole[region(offsets, chunk.sizes)] = value.detach().reshape(chunk.sizes)
            except pickle.UnpicklingError:
                raise Unparsed(f"torch.load(weights_only=True) does not take a chunk of {name}") from None
            except Exception as error:  # torch has no one class for a damaged file
                raise CheckpointError(f"the chunk of {name} at {offsets} cannot be loaded ({error!r:.200})") from None
        return whole

    def _loaded_item(self, item: Item) -> Any:
        return self.torch.load(io.BytesIO(read_all(item.data)), map_location="cpu", weights_only=True)

    def _flattened(self, node: Any, path: tree.Keys) -> Iterator[tuple[tree.Keys, Any]]:
        """The values to store, by path. As in torch, a list of plain values is one value."""
        if path in self._names:
            yield path, node
        elif isinstance(node, dict):
            for key, value in node.items():
                yield from self._flattened(value, (*path, str(key)))
        elif isinstance(node, list) and any(isinstance(value, dict | list | self.torch.Tensor) for value in node):
            for number, value in enumerate(node):
                yield from self._flattened(value, (*path, number))
        else:
            yield path, node


class Draft:
    """A copy of a checkpoint's metadata and items, to edit and then write."""

    def __init__(self, stored: DcpContainer) -> None:
        self.stored = stored
        self.metadata = copy.deepcopy(stored.metadata)
        self.items = [copy.copy(item) for item in stored.items]

    def remove(self, name: str) -> None:
        self.items = [item for item in self.items if item.name != name]
        del self.metadata.state_dict_metadata[name]
        (self.metadata.planner_data or {}).pop(name, None)

    def put(self, name: str, value: Any, chunks: Sequence[tuple[Sequence[int], Sequence[int]]] = ()) -> list[Item]:
        """Store a value, and return its items. A tensor is one chunk unless ``chunks`` gives offsets and sizes."""
        stored, types = self.stored, self.stored.library.metadata
        file = next((item.file for item in self.items if item.name == name), None) or self._any_file()
        if isinstance(value, stored.torch.Tensor):
            size = stored.torch.Size
            chunks = chunks or [((0,) * value.dim(), value.shape)]
            described = types.TensorStorageMetadata(
                types.TensorProperties(dtype=value.dtype),
                value.shape,
                [types.ChunkStorageMetadata(size(offsets), size(sizes)) for offsets, sizes in chunks],
            )
            new = [
                Item(name, tuple(offsets), file, self.saved(value[region(offsets, sizes)].clone()))
                for offsets, sizes in chunks
            ]
        else:
            described, new = types.BytesStorageMetadata(), [Item(name, None, file, self.saved(value))]
        self.metadata.state_dict_metadata[name] = described
        self.items = [*(item for item in self.items if item.name != name), *new]
        return new

    def saved(self, value: Any) -> bytes:
        """The bytes of an item that holds ``value``."""
        return read_all(self.stored.saved(value))

    def data_files(self) -> dict[str, Entry]:
        """The data files, with the items in their order. This also records each item's place in ``metadata``."""
        stored = self.stored
        files: dict[str, list[Piece]] = {item.file: [] for item in (*stored.items, *self.items)}
        ends = dict.fromkeys(files, 0)
        storage_info = stored.library.filesystem._StorageInfo
        self.metadata.storage_data = {}
        for item in self.items:
            self.metadata.storage_data[stored.index_of(item)] = storage_info(item.file, ends[item.file], len(item.data))
            files[item.file].append(item.data)
            ends[item.file] += len(item.data)
        return dict(files)

    def files(self) -> dict[str, Entry]:
        """The data files and the metadata."""
        return {**self.data_files(), self.stored.file.name: pickle.dumps(self.metadata)}

    def _any_file(self) -> str:
        return self.stored.items[0].file if self.stored.items else "__0_0.distcp"


def region(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """The index of a chunk in its tensor."""
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


class _MetadataUnpickler(pickle.Unpickler):
    """Takes only the records that torch puts in metadata, so that no code runs. torch's own reader takes anything."""

    def __init__(self, stream: io.BytesIO, torch: Any) -> None:
        super().__init__(stream)
        self._torch = torch

    def find_class(self, module: str, name: str) -> Any:
        if name in _PLAIN_GLOBALS.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(self._torch).get(name), self._torch.dtype):
            return getattr(self._torch, name)
        found = vars(importlib.import_module(module)).get(name) if module in _METADATA_MODULES else None
        if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
            return found
        raise Unparsed(f"its metadata holds {module}.{name}, and only torch's own records are unpickled")


def _nested(values: dict[tree.Keys, Any]) -> Any:
    """The state dict that has these values at these paths. Numbers in a path are positions in a list."""
    if () in values:
        return values[()]
    by_key: dict[Any, dict[tree.Keys, Any]] = {}
    for path, value in values.items():
        by_key.setdefault(path[0], {})[path[1:]] = value
    if by_key and all(isinstance(key, int) for key in by_key):
        # torch stores nothing for an empty dict, so a position that is not listed held one.
        return [_nested(by_key.get(position, {})) for position in range(max(by_key) + 1)]
    return {key: _nested(below) for key, below in by_key.items()}
