"""ONNX's protobuf messages: the tensors in a model, their types, and the keys that place their data in other files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

# The onnx package is optional, so its classes cannot be named in annotations.
Model = Any
Graph = Any
TensorProto = Any

EXTERNAL = 1  # a tensor's `data_location`
IR_VERSION_FIELD, GRAPH_FIELD = 1, 7
# The values of `data_type` whose elements fill whole bytes, by numpy's name. Strings and narrower types are not here.
DATA_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "complex128": 15,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "float8_e8m0fnu": 24,
}
TYPE_NAMES = {number: name for name, number in DATA_TYPES.items()}
_VARINT, _LENGTH_DELIMITED = 0, 2
_MODEL_FIELDS = {1: _VARINT, 5: _VARINT, **dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), _LENGTH_DELIMITED)}


def begins_like_model(file: Path) -> bool:
    """Whether the file's fields are those of a model, up to its IR version and its graph. ONNX has no magic."""
    missing = {IR_VERSION_FIELD, GRAPH_FIELD}
    with open(file, "rb") as stream:
        for _ in range(1000):  # text could otherwise pass for fields to its end
            tag, value = _read_varint(stream), _read_varint(stream)
            if tag is None or value is None or _MODEL_FIELDS.get(tag >> 3) != tag & 7 or value >= 1 << 32:
                return False
            missing.discard(tag >> 3)
            if not missing:
                return True
            if tag & 7 == _LENGTH_DELIMITED:
                stream.seek(value, 1)
    return False


def varint(value: int) -> bytes:
    """A number that is not negative, as protobuf writes it."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def delimited(number: int, data: bytes) -> bytes:
    """A protobuf field that holds a string, a message or a packed list."""
    return varint(number << 3 | _LENGTH_DELIMITED) + varint(len(data)) + data


def graphs(graph: Graph) -> Iterator[Graph]:
    """A graph or a function, and every graph in the attributes of its nodes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(inner)


def all_tensors(model: Model) -> Iterator[TensorProto]:
    """Every tensor that may have external data: initializers and attributes, in subgraphs and functions too."""
    for top in (model.graph, *model.functions):
        for graph in graphs(top):
            yield from getattr(graph, "initializer", ())
            for sparse in getattr(graph, "sparse_initializer", ()):
                yield from (sparse.values, sparse.indices)
            for node in graph.node:
                for attribute in node.attribute:
                    yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def external_tensors(model: Model) -> list[TensorProto]:
    return [proto for proto in all_tensors(model) if proto.data_location == EXTERNAL]


def initializer(model: Model, name: str) -> TensorProto:
    return next(proto for proto in model.graph.initializer if proto.name == name)


def external_keys(proto: TensorProto) -> dict[str, str]:
    """The tensor's `location`, `offset`, `length` and `checksum`, where it has them."""
    return {entry.key: entry.value for entry in proto.external_data}


def set_external_keys(proto: TensorProto, keys: Mapping[str, object]) -> None:
    """Replace the tensor's keys, leaving out those that are None. With no keys at all, its data is inline."""
    del proto.external_data[:]
    proto.ClearField("data_location")
    if keys:
        proto.data_location = EXTERNAL
    for key, value in keys.items():
        if value is not None:
            proto.external_data.add(key=key, value=str(value))


def set_raw_data(proto: TensorProto, data: bytes) -> None:
    """Make ``data`` the tensor's only values."""
    for field in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
        proto.ClearField(field)
    proto.raw_data = data


def _read_varint(stream: IO[bytes]) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    return None
