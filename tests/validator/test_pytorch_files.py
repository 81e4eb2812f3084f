"""The parser of PyTorch's files agrees with torch.load, and runs nothing that a pickle names."""

import collections
import io
import os
import pickle
import zipfile

import pytest

from pytest_ckptguard.validator import MalformedCheckpoint, validate

torch = pytest.importorskip("torch")

OPTIONS = {
    "zip": {},
    "protocol 5": {"pickle_protocol": 5},
    "protocol 1": {"pickle_protocol": 1},
    "before zip": {"_use_new_zipfile_serialization": False},
    "before zip, protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


def state():
    base, marked = torch.arange(24.0).reshape(4, 6), torch.ones(2)
    marked.note = "an attribute"
    tensors = collections.OrderedDict(base=base, tied=base, rows=base[1:3], marked=marked, scalar=torch.tensor(3))
    tensors |= {"parameter": torch.nn.Parameter(torch.ones(2, 2)), "empty": torch.ones(0, 3)}
    for name in ("bfloat16", "float16", "bool", "int8", "complex64", "uint16", "float8_e4m3fn"):
        tensors[name] = torch.ones(3).to(getattr(torch, name))
    return tensors


def saved(root, folder, **options):
    torch.save(root, folder / "model.pt", **options)
    return folder / "model.pt"


def with_pickle(data, folder):
    with zipfile.ZipFile(folder / "model.pt", "w") as archive:
        archive.writestr("top/data.pkl", data)
        archive.writestr("top/version", "3")
    return folder / "model.pt"


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_tensor_has_its_dtype_shape_and_bytes(options, tmp_path):
    tensors = state()
    file = saved(tensors, tmp_path, **options)
    info, data = validate(file), file.read_bytes()
    assert info.status == "valid"
    found = {name: (t.dtype, t.shape, data[t.offset : t.offset + t.nbytes]) for name, t in info.tensors.items()}
    assert found == {
        name: (str(t.dtype).removeprefix("torch."), t.shape, bytes(t.detach().reshape(-1).view(torch.uint8).numpy()))
        for name, t in tensors.items()
    }


def test_nested_tensors_have_dotted_names(tmp_path):
    root = {"model": {"w": torch.ones(2)}, "optimizer": {"state": {0: (torch.ones(1),)}}, "step": 5, (1, 2): None}
    root["itself"] = root
    assert list(validate(saved(root, tmp_path)).tensors) == ["model.w", "optimizer.state.0.0"]


def test_a_file_with_no_checksums_is_valid(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        file = saved(state(), tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert validate(file).status == "valid"


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.Linear(2, 2),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
    ],
    ids=["a module", "a sparse tensor", "a tensor with no values"],
)
def test_a_file_whose_tensors_cannot_all_be_listed_is_unchecked(make, tmp_path):
    info = validate(saved({"plain": torch.ones(2), "other": make()}, tmp_path))
    assert (info.status, info.tensors) == ("unchecked", {})


@pytest.mark.parametrize("options", [OPTIONS["zip"], OPTIONS["before zip"]], ids=["zip", "before zip"])
def test_every_cut_is_refused(options, tmp_path):
    data = saved({"a": torch.ones(2), "b": torch.ones(3)}, tmp_path, **options).read_bytes()
    for length in [*range(0, len(data), 7), len(data) - 1]:
        (tmp_path / "model.pt").write_bytes(data[:length])
        with pytest.raises(MalformedCheckpoint):
            validate(tmp_path)


def test_a_hole_that_a_download_never_filled_is_refused(tmp_path):
    file = saved({name: torch.ones(500) for name in "abc"}, tmp_path)
    data, start = bytearray(file.read_bytes()), validate(file).tensors["a"].offset
    data[start : start + 3000] = bytes(3000)
    file.write_bytes(data)
    with pytest.raises(MalformedCheckpoint, match="never filled"):
        validate(file)


def test_a_tensor_that_its_storage_cannot_hold_is_refused(tmp_path):
    tensor = torch.ones(2, 3)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(MalformedCheckpoint, match=r"w of shape .* reaches byte 24 of its storage, which has 0"):
        validate(saved({"w": tensor}, tmp_path))


def test_nothing_in_a_pickle_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    data = pickle.dumps({"x": Trap()})
    assert validate(with_pickle(data, tmp_path)).status == "unchecked"
    assert not (tmp_path / "sprung").exists()
    pickle.load(io.BytesIO(data))
    assert (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"}r\xff\xff\xff\x7f.",
        b"}(N" + b"\x85" * 50_000 + b"Nu.",
        b"N" + b"2\x86" * 100 + b".",
        b"}q\x00X\x01\x00\x00\x00ah\x00s.",
    ],
    ids=["a huge index of the memo", "a deep key", "a tuple of 2**100 leaves", "a dict in itself"],
)
def test_a_pickle_that_would_exhaust_an_unpickler_is_read_at_once(data, tmp_path):
    assert validate(with_pickle(data, tmp_path)).status == "unchecked"
