"""The faults of an ONNX model: those of the protobuf in ``header``, and those of its external data in ``index``."""

import copy
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_ckptguard.formats.base import NOT_FOUND, Edit, Rule
from pytest_ckptguard.formats.common_rules import WRAPPING_SIZES
from pytest_ckptguard.formats.content import Changes, Span
from pytest_ckptguard.formats.onnx import protos
from pytest_ckptguard.formats.onnx.container import OnnxContainer, checksum_of, data_file
from pytest_ckptguard.formats.onnx.protos import EXTERNAL, Model, TensorProto, external_keys, set_external_keys
from pytest_ckptguard.formats.onnx.variants import CONTENT_RULES, FORM_RULES, VALID_RULES, list_values
from pytest_ckptguard.formats.tensor import Tensor

_OUTSIDE = "ckptguard-outside.data"


def _sample(stored: OnnxContainer, must_be_external: bool = False) -> str | None:
    """The largest tensor, which stands for all."""
    names = [
        proto.name
        for proto in stored.model.graph.initializer
        if proto.name in stored.tensors and (proto.data_location == EXTERNAL or not must_be_external)
    ]
    sizes = {name: stored.tensors[name].nbytes for name in names if stored.tensors[name].size > 1}
    return max(sizes, key=sizes.__getitem__, default=None)


def _model_rule(name: str, summary: str, change: Callable[[Model], object], *names: str) -> Rule:
    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        def build(_: Path) -> Changes:
            model = copy.deepcopy(stored.model)
            change(model)
            return {stored.file.name: model.SerializeToString()}

        yield Edit(build, stored.file.name, names=names)

    return Rule(name, summary, edits)


def _tensor_rule(name: str, summary: str, change: Callable[[Model, TensorProto, Tensor], object], *names: str) -> Rule:
    """A rule that changes the sample, after moving its data into the model's own file."""

    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        sample = _sample(stored)
        if sample is None:
            return

        def build(_: Path) -> Changes:
            model, tensor = copy.deepcopy(stored.model), stored.tensors[sample]
            proto = protos.initializer(model, sample)
            set_external_keys(proto, {})
            protos.set_raw_data(proto, tensor.array().tobytes())
            change(model, proto, tensor)
            return {stored.file.name: model.SerializeToString()}

        yield Edit(build, sample, names=(sample, *names))

    return Rule(name, summary, edits)


def _field_rule(
    name: str, summary: str, field: str, value: Callable[[TensorProto, Tensor], object], *names: str
) -> Rule:
    def change(_: Model, proto: TensorProto, tensor: Tensor) -> None:
        wrong = type(proto)(**{field: value(proto, tensor)})
        proto.ClearField(field)
        proto.MergeFrom(wrong)

    return _tensor_rule(name, summary, change, field, *names)


def _twice(model: Model, proto: TensorProto, tensor: Tensor) -> None:
    """The right values come last, so only a check for duplicates can object."""
    model.graph.initializer.add().CopyFrom(proto)
    proto.raw_data = bytes(tensor.nbytes)


def _list_short(model: Model, proto: TensorProto, tensor: Tensor) -> None:
    del list_values(proto, tensor)[-1]


def _two_fields(model: Model, proto: TensorProto, tensor: Tensor) -> None:
    list_values(proto, tensor)
    proto.raw_data = bytes(tensor.nbytes)


def _pointer_changes(stored: OnnxContainer, name: str, **keys: object) -> Changes:
    """The model's own file, with other values, or None, for these keys of one external tensor."""
    model = copy.deepcopy(stored.model)
    proto = protos.initializer(model, name)
    set_external_keys(proto, external_keys(proto) | keys)
    return {stored.file.name: model.SerializeToString()}


def _key_rule(name: str, summary: str, key: str, value: Callable[[Span, Tensor], object], *names: str) -> Rule:
    """A rule that gives one key of an external tensor a wrong value. ``value`` gets the whole data file."""

    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        sample = _sample(stored, must_be_external=True)
        if sample is None:
            return
        file = data_file(protos.initializer(stored.model, sample))
        wrong = value(Span.of(stored.folder / file), stored.tensors[sample])
        yield Edit(
            lambda _: _pointer_changes(stored, sample, **{key: wrong}),
            sample,
            "" if wrong is None else f"it is {str(wrong)!r}",
            (sample, key, *names),
            (str(wrong),) if wrong else (),
            NOT_FOUND if key == "location" else (),
        )

    return Rule(name, summary, edits)


def _outside_rule(name: str, summary: str, location: Callable[[Path], str]) -> Rule:
    """The data really is there, so a loader that follows the path gets the right model."""

    def edits(stored: OnnxContainer) -> Iterator[Edit]:
        sample = _sample(stored, must_be_external=True)
        if sample is None:
            return

        def build(folder: Path) -> Changes:
            changes = _pointer_changes(stored, sample, location=location(folder), offset=None, checksum=None)
            return {**changes, f"../{_OUTSIDE}": stored.tensors[sample].content()}

        yield Edit(build, sample, names=(sample, "location", _OUTSIDE))

    return Rule(name, summary, edits)


def _length_long(stored: OnnxContainer) -> Iterator[Edit]:
    """The file is long enough, so only the shape shows the fault."""
    sample = _sample(stored, must_be_external=True)
    if sample is None:
        return

    def build(_: Path) -> Changes:
        model = stored.with_data()
        proto = protos.initializer(model, sample)
        proto.raw_data += bytes(stored.tensors[sample].dtype.itemsize)
        set_external_keys(proto, external_keys(proto) | {"length": len(proto.raw_data)})
        return stored.files_with(model)

    yield Edit(build, sample, names=(sample, "length"))


def _checksum_wrong(stored: OnnxContainer) -> Iterator[Edit]:
    sample = _sample(stored, must_be_external=True)
    if sample is None:
        return
    proto = protos.initializer(stored.model, sample)
    file = data_file(proto)

    def build(_: Path) -> Changes:
        data = bytearray((stored.folder / file).read_bytes())
        changes = _pointer_changes(stored, sample, checksum=checksum_of(data))
        data[int(external_keys(proto).get("offset", 0))] ^= 1
        return {**changes, file: bytes(data)}

    yield Edit(build, sample, names=(sample, "checksum", "sha1", "sha-1"))


HEADER_RULES = (
    _model_rule("graph-absent", "the model has no graph", lambda model: model.ClearField("graph"), "graph"),
    _model_rule("opset-absent", "the model imports no operator set", lambda m: m.ClearField("opset_import"), "opset"),
    _model_rule(
        "ir-version-absent", "`ir_version` is absent", lambda m: m.ClearField("ir_version"), "ir_version", "IR version"
    ),
    _model_rule(
        "ir-version-too-new", "`ir_version` is 999", lambda m: setattr(m, "ir_version", 999), "ir_version", "IR version"
    ),
    _tensor_rule("initializer-twice", "two initializers have one name, and other values", _twice),
    _field_rule("type-undefined", "a tensor's `data_type` is 0", "data_type", lambda *_: 0, "data type"),
    _field_rule("type-unknown", "a tensor's `data_type` is 999", "data_type", lambda *_: 999, "data type", "999"),
    _field_rule("dims-negative", "a tensor's first size is -1", "dims", lambda _, t: (-1, *t.shape[1:]), "negative"),
    _field_rule(
        "dims-overflow",
        "a tensor's count of elements is right only after it overflows 64 bits",
        "dims",
        lambda _, tensor: (*tensor.shape, *WRAPPING_SIZES),
        "overflow",
    ),
    _field_rule("data-absent", "a tensor has no values", "raw_data", lambda *_: None),
    _field_rule("raw-short", "`raw_data` lacks an element", "raw_data", lambda p, t: p.raw_data[: -t.dtype.itemsize]),
    _field_rule(
        "raw-long", "`raw_data` has an element too many", "raw_data", lambda p, t: p.raw_data + bytes(t.dtype.itemsize)
    ),
    _tensor_rule("list-short", "a list of values, such as `float_data`, lacks its last", _list_short),
    _tensor_rule("two-fields", "a tensor has a list of values, and other values as `raw_data`", _two_fields),
)
INDEX_RULES = (
    _key_rule("location-absent", "an external tensor has no `location`", "location", lambda *_: None),
    _key_rule("location-unknown", "a `location` names no file", "location", lambda *_: "ckptguard-gone.data"),
    _outside_rule("location-parent", "a `location` leads to the folder above", lambda _: f"../{_OUTSIDE}"),
    _outside_rule("location-absolute", "a `location` is an absolute path", lambda f: str(f.parent / _OUTSIDE)),
    _key_rule("offset-word", "an `offset` is no number", "offset", lambda *_: "ckptguard"),
    _key_rule("offset-negative", "an `offset` is negative", "offset", lambda _, tensor: -tensor.nbytes),
    _key_rule("offset-past-end", "an `offset` is past the end of the file", "offset", lambda file, _: len(file) + 8),
    _key_rule(
        "range-past-end",
        "a tensor begins in its file and ends past it",
        "offset",
        lambda file, tensor: len(file) - tensor.nbytes + tensor.dtype.itemsize,
        "length",
    ),
    _key_rule("length-word", "a `length` is no number", "length", lambda *_: "ckptguard"),
    _key_rule("length-negative", "a `length` is negative", "length", lambda *_: -1),
    _key_rule("length-short", "a `length` is an element short", "length", lambda _, t: t.nbytes - t.dtype.itemsize),
    Rule("length-long", "a `length` is an element long", _length_long),
    Rule("checksum-wrong", "a bit is flipped in a data file that has a `checksum`", _checksum_wrong),
)
RULES = {
    "header": HEADER_RULES,
    "index": INDEX_RULES,
    "valid": VALID_RULES,
    "forms": FORM_RULES,
    "contents": CONTENT_RULES,
}
