"""A file that its own library wrote is never refused, and the same file is refused once it is cut."""

import io
import pickle
import tarfile
from functools import partial

import numpy as np
import pytest

from pytest_ckptguard.validator import MalformedCheckpoint, archives, validate

VALUES = np.random.default_rng(0).normal(size=3000).astype(np.float32)


def write_nemo(path, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name in ("model_config.yaml", "long" * 30, "model_weights.ckpt"):
            member = tarfile.TarInfo(name)
            member.size = 4 * VALUES.nbytes
            archive.addfile(member, io.BytesIO(VALUES.tobytes() * 4))


def write_onnx(path, **options):
    """One weight is an initializer, and one is a constant in a branch."""
    onnx = pytest.importorskip("onnx")
    helper, tensor = onnx.helper, onnx.numpy_helper.from_array
    branch = helper.make_graph([helper.make_node("Constant", [], ["b"], value=tensor(VALUES, "b"))], "branch", [], [])
    graph = helper.make_graph([helper.make_node("If", [], [], then_branch=branch)], "g", [], [], [tensor(VALUES, "a")])
    onnx.save(helper.make_model(graph), path, **options)


def write_hdf5(path, **options):
    with pytest.importorskip("h5py").File(path, "w", **options) as file:
        file["a"] = VALUES


def write_msgpack(path):
    msgpack = pytest.importorskip("msgpack")
    others = [None, True, -5, 200, -70_000, 2**40, 0.5, "x" * 40, b"y", list(range(20)), msgpack.ExtType(1, b"abcd")]
    path.write_bytes(msgpack.packb({"others": others, "a": msgpack.ExtType(1, VALUES.tobytes()), "last": 2**20}))


def write_tflite(path):
    builder = pytest.importorskip("flatbuffers").Builder()
    data = builder.CreateByteVector(VALUES.tobytes())
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, data, 0)
    buffer = builder.EndObject()
    builder.StartVector(4, 1, 4)
    builder.PrependUOffsetTRelative(buffer)
    buffers = builder.EndVector()
    builder.StartObject(5)
    builder.PrependUOffsetTRelativeSlot(4, buffers, 0)
    builder.Finish(builder.EndObject(), b"TFL3")
    path.write_bytes(builder.Output())


WRITERS = {
    "model.nemo": write_nemo,
    "packed.nemo": partial(write_nemo, mode="w:gz"),
    "model.onnx": write_onnx,
    "model.h5": write_hdf5,
    "user-block.h5": partial(write_hdf5, userblock_size=1024),
    "latest.h5": partial(write_hdf5, userblock_size=512, libver="latest"),
    "flax_model.msgpack": write_msgpack,
    "model.tflite": write_tflite,
    "model.ckpt": lambda path: path.write_bytes(pickle.dumps({"a": VALUES})),
    "model.npy": lambda path: np.save(path, VALUES.reshape(30, 100)),
    "model.npz": lambda path: np.savez_compressed(path, a=VALUES.reshape(30, 100)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_whole_file_is_taken_and_a_cut_one_is_refused(name, tmp_path):
    WRITERS[name](tmp_path / name)
    info = validate(tmp_path, strict=True)
    is_listed = name.endswith((".npy", ".npz"))
    assert info.status == ("valid" if is_listed else "unchecked")
    assert [(each.dtype, each.shape) for each in info.tensors.values()] == [("float32", (30, 100))] * is_listed
    data = (tmp_path / name).read_bytes()
    last = [] if name == "model.nemo" else [len(data) - 1]  # a tar ends with padding
    for length in [30, len(data) // 3, len(data) * 4 // 5, *last]:
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(MalformedCheckpoint, match=name):
            validate(tmp_path)


def test_a_large_gzip_file_is_unpacked_only_if_its_end_is_not_that_of_a_tar(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_UNPACK_LIMIT", 100)
    file = tmp_path / "model.nemo"
    write_nemo(file, "w:gz")
    data = file.read_bytes()
    file.write_bytes(data[:-8] + bytes(4) + data[-4:])  # only unpacking shows the checksum
    assert validate(file).status == "unchecked"
    file.write_bytes(data[:-2000] + b"\1")
    with pytest.raises(MalformedCheckpoint, match="cut short"):
        validate(file)


@pytest.mark.parametrize("is_one_file", [True, False])
def test_onnx_needs_all_of_its_external_data(is_one_file, tmp_path):
    options = {"all_tensors_to_one_file": is_one_file, "location": "model.onnx_data", "convert_attribute": True}
    write_onnx(tmp_path / "model.onnx", save_as_external_data=True, **options)
    files = validate(tmp_path).weights["model.onnx"].files
    assert set(files) == {file.name for file in tmp_path.iterdir()}
    for name in files[1:]:
        data = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(data[:-1])
        with pytest.raises(MalformedCheckpoint, match=f"of {name} by its offset and length"):
            validate(tmp_path)
        (tmp_path / name).write_bytes(data)
