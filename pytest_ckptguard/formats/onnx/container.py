"""Reads and writes an ONNX model and its external data files, through the onnx package."""

import copy
import hashlib
import math
import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import Config, Extent, Format, Unparsed, cannot_hold, import_extra
from pytest_ckptguard.formats.content import Changes, Content, Entry, Span, read_all
from pytest_ckptguard.formats.onnx import protos
from pytest_ckptguard.formats.onnx.protos import DATA_TYPES, EXTERNAL, TYPE_NAMES, Model, TensorProto, external_keys
from pytest_ckptguard.formats.tensor import Tensor, dtype_named
from pytest_ckptguard.validator.files import is_inside_folder

_HEADER_SIZE = 16  # the format has no header; this much holds the IR version and the start of the next field
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")  # the key, and the length of its value
_LARGEST_CONSTANT = 64  # shape inference may need the values of a tensor with no more elements


class OnnxContainer(Format):
    """A protobuf, kept in memory as ``model``, whose tensors are the weights among its main graph's initializers."""

    name = "ONNX"
    takes_links = False
    holds_graph = True

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        data = file.read_bytes()
        try:
            self.onnx = import_extra("onnx", "onnx", "an ONNX model")
        except Unparsed as error:
            raise Unparsed(str(error), [file.name, *self._data_files_named_in(data)]) from None
        try:
            self.model = self.onnx.ModelProto.FromString(data)
        except Exception as error:  # protobuf's DecodeError
            raise CheckpointError(f"{file.name} is a cut or damaged ONNX model ({error})") from None
        self.files = {file.name: Extent(min(_HEADER_SIZE, len(data)), len(data))}
        ends: dict[str, int] = {}
        for proto in protos.external_tensors(self.model):
            span, name = self._span(proto), data_file(proto)
            ends[name] = max(ends.get(name, 0), span.start + span.length)
        # The last file stands for all in the `file` group, and a very small one would hide a fault.
        for name in sorted(ends, key=ends.__getitem__):
            self.files[name] = Extent(0, ends[name])
        self._used = _used_names(self.model)
        self._read_weights()

    @classmethod
    def recognises(cls, file: Path, head: bytes) -> bool:
        return protos.begins_like_model(file)

    def encode(self, tensors: Mapping[str, Tensor], config: Config | None) -> Changes:
        model = self.with_data()
        graph = model.graph
        gone = self.tensors.keys() - tensors.keys()
        # An input of the same name would stand in for a lost initializer, and the model would be valid.
        for listed in (graph.initializer, graph.input):
            for entry in [entry for entry in listed if entry.name in gone]:
                listed.remove(entry)
        present = {proto.name: proto for proto in graph.initializer}
        for name, tensor in tensors.items():
            if tensor is self.tensors.get(name):
                continue
            if not self.can_store(name, tensor):
                raise cannot_hold(self.name, name, tensor)
            proto = present[name] if name in present else graph.initializer.add(name=name)
            _describe(proto, tensor)
            protos.set_raw_data(proto, read_all(tensor.content()))
        return self.files_with(model)

    def can_store(self, name: str, tensor: Tensor) -> bool:
        return DATA_TYPES.get(tensor.type_name) in self.onnx.TensorProto.DataType.values()

    def graph_allows(self, name: str, tensor: Tensor) -> bool:
        if name not in self._used:
            return False
        if self._outline is None:
            return True
        model = copy.deepcopy(self._outline)
        proto = protos.initializer(model, name)
        _describe(proto, tensor)
        if tensor.size <= _LARGEST_CONSTANT:
            protos.set_raw_data(proto, read_all(tensor.content()))
        return self._is_consistent(model)

    def with_data(self) -> Model:
        """A copy of the model in which each external tensor keeps its keys, and has its bytes as `raw_data` too."""
        model = copy.deepcopy(self.model)
        for proto in protos.external_tensors(model):
            proto.raw_data = read_all(self._span(proto))
        return model

    def files_with(self, model: Model) -> dict[str, Entry]:
        """The files of a model that ``with_data`` gave. A tensor's data stays at its `offset` if there is room."""
        by_file: dict[str, list[TensorProto]] = {}
        for proto in protos.external_tensors(model):
            by_file.setdefault(data_file(proto), []).append(proto)
        files: dict[str, Entry] = {name: _moved_out(held) for name, held in by_file.items()}
        return {self.file.name: model.SerializeToString(), **files}

    def _read_weights(self) -> None:
        initializers = self.model.graph.initializer
        # A runtime drops an initializer that no node uses. Where none is used, the file is only a store of weights.
        is_store = not any(proto.name in self._used for proto in initializers)
        seen = set()
        for proto in initializers:
            if proto.name in seen:
                raise CheckpointError(f"{self.file.name} holds the initializer {proto.name} twice")
            seen.add(proto.name)
            # These are the shapes, axes and indices that operators take, and so part of the graph.
            is_constant = proto.data_type == DATA_TYPES["int64"] and len(proto.dims) < 2
            if proto.data_type in TYPE_NAMES and (is_store or (proto.name in self._used and not is_constant)):
                self.tensors[proto.name] = self._tensor(proto)
        others = (proto for proto in protos.all_tensors(self.model) if proto.name not in self.tensors)
        self.unread = [proto.name for proto in others if proto.name in self._used and len(proto.dims) > 1]

    def _tensor(self, proto: TensorProto) -> Tensor:
        def content() -> Content:
            if proto.data_location == EXTERNAL:
                return self._span(proto)
            if proto.HasField("raw_data"):
                return bytes(proto.raw_data)
            return bytes(self.onnx.numpy_helper.to_array(proto).tobytes())

        tensor = Tensor(dtype_named(TYPE_NAMES[proto.data_type]), tuple(proto.dims), content)
        try:
            stored = self._span(proto) if proto.data_location == EXTERNAL else read_all(content())
        except ValueError as error:
            raise CheckpointError(f"{self.file.name}: the values of {proto.name} do not fit it ({error})") from None
        if len(stored) != tensor.nbytes or min(tensor.shape, default=0) < 0:
            raise CheckpointError(
                f"{self.file.name}: {proto.name} is {tensor.type_name} of shape {tensor.shape}, "
                f"but has {len(stored)} bytes"
            )
        return tensor

    def _span(self, proto: TensorProto) -> Span:
        """Where an external tensor's bytes lie."""
        keys, name = external_keys(proto), data_file(proto)
        about = f"{self.file.name}: the data of {proto.name}"
        if not self._is_beside(name):
            raise CheckpointError(f"{about} is in {keys.get('location')!r}, which is no file in the model's folder")
        size = (self.folder / name).stat().st_size
        for key in keys.keys() & {"offset", "length"}:
            if not keys[key].isdecimal():
                raise CheckpointError(f"{about} has the {key} {keys[key]!r}, which is no count of bytes")
        start = int(keys.get("offset", 0))
        if "length" in keys:
            length = int(keys["length"])
        elif proto.data_type in TYPE_NAMES:
            length = math.prod(proto.dims) * dtype_named(TYPE_NAMES[proto.data_type]).itemsize
        else:
            length = max(size - start, 0)
        if start + length > size:
            raise CheckpointError(f"{about} ends at byte {start + length}, but {name} has {size} bytes")
        return Span(self.folder / name, start, length)

    def _is_beside(self, name: str) -> bool:
        return "\0" not in name and is_inside_folder(name) and (self.folder / name).is_file()

    def _data_files_named_in(self, data: bytes) -> list[str]:
        """The external data files, found without the onnx package: a model that is given as a file needs them."""
        values = (data[match.end() : match.end() + match[1][0]] for match in _LOCATION.finditer(data))
        names = {posixpath.normpath(value.decode(errors="replace")) for value in values}
        return sorted(filter(self._is_beside, names), key=lambda name: ((self.folder / name).stat().st_size, name))

    @cached_property
    def _outline(self) -> Model | None:
        """The model without the values of its large tensors, or None if shape inference refuses even that."""
        model = self.with_data()
        for proto in protos.all_tensors(model):
            protos.set_external_keys(proto, {})
            if math.prod(proto.dims) > _LARGEST_CONSTANT:
                protos.set_raw_data(proto, b"")
        return model if self._is_consistent(model) else None

    def _is_consistent(self, model: Model) -> bool:
        inference = self.onnx.shape_inference
        try:
            inference.infer_shapes(model, check_type=True, strict_mode=True)
        except (inference.InferenceError, self.onnx.checker.ValidationError, ValueError):
            return False
        return True


def data_file(proto: TensorProto) -> str:
    """The name of the file that holds an external tensor's data."""
    return posixpath.normpath(external_keys(proto).get("location", ""))


def checksum_of(data: bytearray) -> str:
    """The `checksum` of a data file with these bytes."""
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()


def _describe(proto: TensorProto, tensor: Tensor) -> None:
    proto.data_type = DATA_TYPES[tensor.type_name]
    proto.dims[:] = tensor.shape


def _moved_out(held: list[TensorProto]) -> bytes:
    """Take the bytes out of the tensors of one data file, put their keys right, and return the file."""
    data = bytearray()
    placed = []
    for proto in sorted(held, key=lambda proto: int(external_keys(proto).get("offset", 0))):
        keys = external_keys(proto)
        data += bytes(max(int(keys.get("offset", 0)) - len(data), 0))
        if data:
            keys["offset"] = str(len(data))
        if "length" in keys:
            keys["length"] = str(len(proto.raw_data))
        data += proto.raw_data
        proto.ClearField("raw_data")
        placed.append((proto, keys))
    checksum = checksum_of(data)
    for proto, keys in placed:
        protos.set_external_keys(proto, {**keys, "checksum": checksum} if "checksum" in keys else keys)
    return bytes(data)


def _used_names(model: Model) -> set[str]:
    """The names that a node reads or that a graph returns."""
    names: set[str] = set()
    for graph in protos.graphs(model.graph):
        names.update(output.name for output in graph.output)
        for node in graph.node:
            names.update(node.input)
    return names
