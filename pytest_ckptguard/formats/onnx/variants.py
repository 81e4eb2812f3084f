"""Other valid ways to store an ONNX model, and other valid contents of one."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ckptguard.formats.base import Edit, Rule
from pytest_ckptguard.formats.content import Changes
from pytest_ckptguard.formats.onnx import protos
from pytest_ckptguard.formats.onnx.container import OnnxContainer
from pytest_ckptguard.formats.onnx.protos import EXTERNAL, Model, TensorProto, delimited, set_external_keys, varint
from pytest_ckptguard.formats.tensor import Tensor, aligned, dtype_named

# A variant puts its data in new files. The old ones stay, since another model in the folder may use them too.
_DATA = "ckptguard.data"
_PAGE = 4096
_DIMS_FIELD, _INITIALIZER_FIELD, _UNKNOWN_FIELD = 1, 5, 9999
_STRING = 8  # a `data_type`
_TYPES_SINCE = {1: 15, 4: 16, 9: 20, 12: 24}  # by IR version, the last `data_type` of whole bytes that it brought
_LISTS = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", "<f4")),
    **dict.fromkeys(("float64", "complex128"), ("double_data", "<f8")),
    "int64": ("int64_data", "<i8"),
    "uint32": ("uint64_data", "<u4"),
    "uint64": ("uint64_data", "<u8"),
}

# Changes the model that ``with_data`` gave.
Change = Callable[[OnnxContainer, Model], object]
Applies = Callable[[OnnxContainer], object]


def list_values(proto: TensorProto, tensor: Tensor) -> Any:
    """Store the tensor's values in the list for its type, not as bytes. Returns that list."""
    # All other types are in `int32_data`, the narrow floats by their bits.
    bits = f"<{'i' if tensor.dtype.kind == 'i' else 'u'}{tensor.dtype.itemsize}"
    field, view = _LISTS.get(tensor.type_name, ("int32_data", bits))
    set_external_keys(proto, {})
    proto.ClearField("raw_data")
    getattr(proto, field)[:] = tensor.array().reshape(-1).view(view).tolist()
    return getattr(proto, field)


def _rule(name: str, summary: str, change: Change, applies: Applies = lambda _: True) -> Rule:
    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        def build(_: Path) -> Changes:
            model = stored.with_data()
            change(stored, model)
            return stored.files_with(model)

        if applies(stored):
            yield Edit(build, stored.file.name)

    return Rule(name, summary, edits)


def _protobuf_rule(name: str, summary: str, data: Callable[[Model], bytes]) -> Rule:
    """A rule that writes a copy of the model in its own way, and leaves the data files alone."""

    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        yield Edit(lambda _: {stored.file.name: data(copy.deepcopy(stored.model))}, stored.file.name)

    return Rule(name, summary, edits)


def _has_external(stored: OnnxContainer) -> bool:
    return bool(_external(stored.model))


def _external(model: Model) -> list[TensorProto]:
    """The external initializers. Not all readers take external data in other places, so a variant moves only these."""
    return [proto for proto in model.graph.initializer if proto.data_location == EXTERNAL]


def _place(held: list[TensorProto], location: str = _DATA, alignment: int = 1, gap: int = 0) -> None:
    """Put the tensors in one file, in this order."""
    end = 0
    for proto in held:
        offset = aligned(end + gap, alignment)
        set_external_keys(proto, {"location": location, "offset": offset, "length": len(proto.raw_data)})
        end = offset + len(proto.raw_data)


def _inline(stored: OnnxContainer, model: Model) -> None:
    for proto in protos.external_tensors(model):
        set_external_keys(proto, {})


def _mixed(stored: OnnxContainer, model: Model) -> None:
    for proto in _external(model)[::2]:
        set_external_keys(proto, {})
    _place(_external(model))


def _file_for_each(stored: OnnxContainer, model: Model) -> None:
    for number, proto in enumerate(_external(model)):
        set_external_keys(proto, {"location": f"ckptguard-{number}"})


def _optional_keys_absent(stored: OnnxContainer, model: Model) -> None:
    held = _external(model)
    _place(held)
    set_external_keys(held[0], protos.external_keys(held[0]) | {"offset": None})
    set_external_keys(held[-1], protos.external_keys(held[-1]) | {"length": None})


def _checksums(stored: OnnxContainer, model: Model) -> None:
    _place(_external(model))
    for proto in _external(model):
        proto.external_data.add(key="checksum")  # the writer fills it in


def _keys_reversed(model: Model) -> bytes:
    for proto in protos.external_tensors(model):
        proto.external_data.reverse()
    model.graph.initializer.reverse()
    return bytes(model.SerializeToString())


def _lists(stored: OnnxContainer, model: Model) -> None:
    for proto in model.graph.initializer:
        if proto.name in stored.tensors:
            list_values(proto, stored.tensors[proto.name])
    _place(_external(model))


def _optional_fields(model: Model) -> bytes:
    text = "ckptguard \u2581 mod\u00e8le"
    for message in (model, model.graph, *model.graph.node, *model.graph.initializer):
        message.doc_string += text
    model.metadata_props.add(key="ckptguard", value=text)
    model.metadata_props.add(key="ckptguard_empty", value="")
    for proto in model.graph.initializer:
        if proto.data_location != EXTERNAL:
            proto.data_location = 0
    return bytes(model.SerializeToString())


def _fields_reversed(model: Model) -> bytes:
    """Protobuf lets a writer give the fields in any order."""
    fields = [type(model)(**{field.name: value}) for field, value in model.ListFields()]
    return b"".join(field.SerializeToString() for field in reversed(fields))


def _packed_dims(model: Model) -> bytes:
    """The onnx package writes a field for each size, and a writer that follows onnx.proto3 writes one for all."""
    initializers = []
    for proto in model.graph.initializer:
        dims = delimited(_DIMS_FIELD, b"".join(map(varint, proto.dims)))
        proto.ClearField("dims")
        initializers.append(delimited(_INITIALIZER_FIELD, dims + proto.SerializeToString()))
    model.graph.ClearField("initializer")
    graph = model.graph.SerializeToString() + b"".join(initializers)
    model.ClearField("graph")
    return bytes(model.SerializeToString()) + delimited(protos.GRAPH_FIELD, graph)


def _large_ones_external(stored: OnnxContainer, model: Model) -> None:
    held = [proto for proto in model.graph.initializer if proto.name in _matrices(stored)]
    for proto in held:
        protos.set_raw_data(proto, stored.tensors[proto.name].array().tobytes())
    _place(held)


def _matrices(stored: OnnxContainer) -> set[str]:
    """A runtime needs the values of some small tensors before it reads external data, so those stay inline."""
    return {name for name, tensor in stored.tensors.items() if len(tensor.shape) > 1 and tensor.size}


def _add(model: Model, label: str, data_type: int, dims: tuple[int, ...], **fields: object) -> TensorProto:
    proto = model.graph.initializer.add(name=f"ckptguard.{label}", data_type=data_type, dims=dims, **fields)
    if model.ir_version < 4:  # until then, every initializer was an input too
        described = model.graph.input.add(name=proto.name).type.tensor_type
        described.elem_type = data_type
        described.shape.SetInParent()
        for size in dims:
            described.shape.dim.add(dim_value=size)
    return proto


def _every_type(as_lists: bool) -> Change:
    def change(stored: OnnxContainer, model: Model) -> None:
        for name, data_type in protos.DATA_TYPES.items():
            if data_type <= _newest_type(model):
                tensor = Tensor.of(np.arange(1, 7).reshape(2, 3).astype(dtype_named(name)))
                proto = _add(model, name, data_type, tensor.shape, raw_data=tensor.array().tobytes())
                if as_lists:
                    list_values(proto, tensor)

    return change


def _newest_type(model: Model) -> int:
    """The last `data_type` that the model's IR version has."""
    return max(last for version, last in _TYPES_SINCE.items() if version <= max(model.ir_version, 1))


def _narrow_types(stored: OnnxContainer, model: Model) -> None:
    for data_type in (21, 22):  # UINT4 and INT4: three elements fill a byte and a half
        _add(model, f"type-{data_type}", data_type, (3,), raw_data=b"\x21\x03")


def _edge_shapes(stored: OnnxContainer, model: Model) -> None:
    float32 = protos.DATA_TYPES["float32"]
    _add(model, "scalar", float32, (), float_data=[1.5])
    _add(model, "empty", float32, (2, 0, 3))
    _add(model, "rank-9", float32, (1,) * 8 + (2,), float_data=[1.5, 2.5])


def _strings(stored: OnnxContainer, model: Model) -> None:
    _add(model, "strings", _STRING, (2,), string_data=[b"", "\u2581a".encode()])


def _sparse(stored: OnnxContainer, model: Model) -> None:
    proto = stored.onnx.TensorProto
    values = proto(name="ckptguard.sparse", data_type=proto.FLOAT, dims=[2], float_data=[1.5, 2.5])
    indices = proto(data_type=proto.INT64, dims=[2], int64_data=[1, 4])
    model.graph.sparse_initializer.add(values=values, indices=indices, dims=[2, 3])


VALID_RULES = (
    _rule("data-inline", "the external data is in the model's own file", _inline, _has_external),
    _rule("data-mixed", "every second external tensor is inline", _mixed, lambda s: len(_external(s.model)) > 1),
    _rule("data-file-each", "each tensor has a data file, and no `offset` or `length`", _file_for_each, _has_external),
    _rule(
        "data-in-folder",
        "the data file is in a subfolder",
        lambda _, model: _place(_external(model), f"ckptguard data/{_DATA}"),
        _has_external,
    ),
    _rule(
        "data-page-aligned",
        "each tensor begins a page of the data file, with gaps before and between",
        lambda _, model: _place(_external(model), alignment=_PAGE, gap=1),
        _has_external,
    ),
    _rule(
        "data-unaligned",
        "the data file has the tensors in reverse order, each after a gap of one byte",
        lambda _, model: _place(_external(model)[::-1], gap=1),
        _has_external,
    ),
    _rule(
        "data-keys-absent",
        "a data file's first tensor has no `offset`, and its last has no `length`",
        _optional_keys_absent,
        _has_external,
    ),
    _rule("data-checksum", "each external tensor has the `checksum` of its file", _checksums, _has_external),
    _rule("value-lists", "values are in lists such as `float_data`, not in bytes", _lists, lambda s: s.tensors),
    _protobuf_rule(
        "initializer-order", "the initializers and their external keys are in reverse order", _keys_reversed
    ),
    _protobuf_rule(
        "optional-fields", "there are doc strings, metadata and a stated default location", _optional_fields
    ),
    _protobuf_rule("field-order", "the model's protobuf fields are in reverse order", _fields_reversed),
    _protobuf_rule("packed-dims", "each tensor's `dims` is a packed list", _packed_dims),
    _protobuf_rule(
        "unknown-field",
        "the model has a protobuf field that no reader knows",
        lambda model: bytes(model.SerializeToString()) + delimited(_UNKNOWN_FIELD, b"ckptguard"),
    ),
)
FORM_RULES = (
    _rule(
        "external-data",
        "a model in one file has its matrices in a data file",
        _large_ones_external,
        lambda stored: len(stored.files) == 1 and _matrices(stored),
    ).by("every export of more than 2 GB"),
)
CONTENT_RULES = (
    _rule("types-raw", "there is an initializer of each type of the model's IR version", _every_type(as_lists=False)),
    _rule("types-listed", "the same, with their values in lists such as `int32_data`", _every_type(as_lists=True)),
    _rule("types-4-bit", "there are 4-bit initializers of odd length", _narrow_types, lambda s: s.model.ir_version > 9),
    _rule("edge-shapes", "there is a scalar, an empty initializer, and one of rank 9", _edge_shapes),
    _rule("strings", "there is an initializer of strings", _strings),
    _rule("sparse", "there is a sparse initializer", _sparse, lambda stored: stored.model.ir_version > 5),
)
