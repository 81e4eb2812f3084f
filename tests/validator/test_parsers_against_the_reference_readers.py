"""The validator's parsers read what the formats' own libraries read, and refuse what those refuse."""

import json
import random
import struct

import format_samples
import numpy as np
import pytest
from fuzz_targets import with_odd_json

from pytest_ckptguard.validator import MalformedCheckpoint, validate
from pytest_ckptguard.validator.ftw import DTYPE_SIZES
from pytest_ckptguard.validator.gguf_types import TENSOR_TYPES
from pytest_ckptguard.validator.safetensors import DTYPES


def our_shapes(path, strict=False):
    try:
        return {name: tensor.shape for name, tensor in validate(path, strict=strict).tensors.items()}
    except MalformedCheckpoint:
        return None


def safetensors_shapes(path):
    safetensors = pytest.importorskip("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        return None


def framed(text, data=b""):
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("sample", ["safetensors", "shards", "ftw-one-shard", "gguf", "gguf-split"])
def test_each_tensor_lies_where_the_reference_reader_finds_it(sample, tmp_path):
    file = format_samples.make(sample, tmp_path)
    found = {
        name: (file.parent / tensor.file).read_bytes()[tensor.offset : tensor.offset + tensor.nbytes]
        for name, tensor in validate(file, strict=True).tensors.items()
    }
    assert found == {name: array.tobytes() for name, array in format_samples.SAMPLES[sample][1](file).items()}
    assert our_shapes(file) == format_samples.SHAPES


def test_safetensors_agrees_on_changed_headers(tmp_path):
    file = format_samples.write_safetensors(tmp_path)
    valid, chance, accepted = file.read_bytes(), random.Random(0), 0
    for _ in range(1500):
        data = with_odd_json(valid, chance)
        file.write_bytes(data)
        ours, theirs = our_shapes(file), safetensors_shapes(file)
        # Of an unknown field, the library also refuses a number that no float can hold.
        assert ours == theirs or b"0" * 400 in data, data[:1000]
        accepted += ours is not None
    assert 30 < accepted < 1400


@pytest.mark.parametrize(
    "text",
    [
        b"{}",
        b" {}\n",
        b'{"__metadata__":null}',
        b'{"\\ud83d\\ude00\\"":{"dtype":"U8","shape":[0],"data_offsets":[0,0],"more":["x"]}}',
        b'{"a":{"dtype":"U8","shape":[0,18446744073709551615,4],"data_offsets":[0,0]}}',
        b'{"a":{"dtype":"U8","shape":[18446744073709551615,4,0],"data_offsets":[0,0]}}',
        b'{"a":{"dtype":"U8","dtype":"U8","shape":[0],"data_offsets":[0,0]}}',
        b'{"a":{"dtype":"F4","shape":[1],"data_offsets":[0,0]}}',
        b'{"\\ud800":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}',
        b"{}\0",
    ],
)
def test_safetensors_agrees_at_the_edges_of_the_format(text, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(framed(text))
    assert our_shapes(tmp_path) == safetensors_shapes(tmp_path / "model.safetensors")


def test_safetensors_agrees_on_the_width_of_every_dtype(tmp_path):
    pytest.importorskip("safetensors", minversion="0.8")
    for code, (_, bits) in DTYPES.items():
        text = json.dumps({"a": {"dtype": code, "shape": [8], "data_offsets": [0, bits]}}).encode()
        (tmp_path / "model.safetensors").write_bytes(framed(text, bytes(bits)))
        assert our_shapes(tmp_path) == safetensors_shapes(tmp_path / "model.safetensors") == {"a": (8,)}


def test_torch_agrees_on_the_dtypes_of_ftw():
    torch = pytest.importorskip("torch")
    known = {name: getattr(torch, name).itemsize for name in DTYPE_SIZES if hasattr(torch, name)}
    assert len(known) > 30
    assert known == {name: DTYPE_SIZES[name] for name in known}


def test_the_gguf_package_agrees_on_the_block_sizes():
    gguf = pytest.importorskip("gguf")
    theirs = {kind.value: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    shared = theirs.keys() & TENSOR_TYPES.keys()
    assert len(shared) > 25
    assert {code: TENSOR_TYPES[code][1:] for code in shared} == {code: theirs[code] for code in shared}


def write_gguf(path, tensors, prepare=lambda writer: None, **options):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "flux", **options)
    prepare(writer)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_the_gguf_package_agrees_on_every_type_of_value(order, tmp_path):
    gguf = pytest.importorskip("gguf")

    def add_values(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
            getattr(writer, f"add_{kind}")(kind, 100 if kind.startswith("u") else -100)
        writer.add_bool("bool", True)
        writer.add_array("strings", ["caf\u00e9", ""])
        writer.add_array("numbers", [1, -2])

    tensors = {"a": np.ones((2, 3), np.float32)}
    file = write_gguf(tmp_path / "model.gguf", tensors, add_values, endianess=gguf.GGUFEndian[order])
    theirs = {key: field.contents() for key, field in gguf.GGUFReader(file).fields.items() if "GGUF" not in key}
    assert validate(file, strict=True).weights[file.name].metadata == theirs
    assert our_shapes(file) == {"a": (2, 3)}


@pytest.mark.parametrize(("name", "shape"), [("x" * 90, (2,)), ("patch", (2, 1, 2, 1, 2))])
def test_gguf_as_diffusion_converters_write_it_is_refused_only_when_strict(name, shape, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", {name: np.ones(shape, np.float32)})
    assert our_shapes(file) == {name: shape}
    assert our_shapes(file, strict=True) is None


def test_a_gguf_type_that_may_be_newer_is_unchecked(tmp_path):
    file = write_gguf(tmp_path / "model.gguf", {"a": np.ones(7, np.float32)})
    file.write_bytes(file.read_bytes().replace(struct.pack("<QI", 7, 0), struct.pack("<QI", 7, 140)))
    assert [(each.file, each.tensor) for each in validate(file).unchecked] == [("model.gguf", "a")]
    assert our_shapes(file, strict=True) is None


@pytest.mark.parametrize("size", [True, 1.0, 2.0])
def test_a_size_that_only_equals_that_of_an_earlier_tensor_is_refused(tmp_path, size):
    header = {
        "a": {"dtype": "U8", "shape": [int(size)], "data_offsets": [0, int(size)]},
        "b": {"dtype": "U8", "shape": [size], "data_offsets": [int(size), 2 * int(size)]},
    }
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(2 * int(size)))
    with pytest.raises(MalformedCheckpoint, match="is not a size"):
        validate(tmp_path)
