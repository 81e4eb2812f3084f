"""Files that real libraries write are read, or else named as unparsed; none is called malformed."""

import argparse
import fractions
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from format_samples import arrays, changed, facts, load_torch, read_gguf, write_gguf, write_safetensors

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.registry import open_format
from pytest_ckptguard.formats.sharded import index_name, reshard


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def file(tmp_path):
    (tmp_path / "valid").mkdir()
    return tmp_path / "valid" / "model.pt"


def trained(torch):
    """A layer, and its optimizer after one step."""
    layer = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    return layer.state_dict(), optimizer.state_dict()


def write_index(folder, weight_map, name="pytorch_model.bin.index.json"):
    (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder / name


def test_a_tensor_at_the_root_is_read_and_written(torch, file, tmp_path):
    torch.save(torch.ones(2, 3), file)
    draft = Checkpoint.read(file)
    draft.tensors["tensor"] *= 2
    assert load_torch(draft.write(tmp_path / "out")).tolist() == [[2, 2, 2]] * 2


def test_a_tuple_at_the_root_stays_one(torch, file, tmp_path):
    torch.save(({"a": torch.ones(2), "b": torch.ones(3)}, 7), file)
    draft = Checkpoint.read(file)
    del draft.tensors["0.a"]
    saved = load_torch(draft.write(tmp_path / "out"))
    assert (type(saved), list(saved[0]), saved[1]) == (tuple, ["b"], 7)


def test_paths_and_namespaces_among_the_hyperparameters_are_read(torch, file, tmp_path):
    settings = {"data": Path("data/train"), "args": argparse.Namespace(seed=1)}
    torch.save({"state_dict": {"a": torch.ones(2)}, "hyper_parameters": settings}, file)
    allowed = torch.serialization.get_safe_globals()
    draft = Checkpoint.read(Checkpoint.read(file).write(tmp_path / "out"))
    assert (list(draft.tensors), draft.config) == (["a"], settings)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("extra", "protocol", "why"), [(1, 4, "pickle_protocol"), (fractions.Fraction(1, 3), 2, "fractions.Fraction")]
)
def test_a_pickle_that_is_not_safe_to_load_is_unparsed(torch, file, extra, protocol, why, is_zip):
    root = {"a": torch.ones(2), "extra": extra}
    torch.save(root, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    stored = open_format(file)
    assert why in stored.why_unparsed
    assert (stored.tensors, list(stored.files)) == ({}, [file.name])


def test_the_format_from_before_zip_is_read(torch, file, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.ones(3)}, file, _use_new_zipfile_serialization=False)
    stored = open_format(file)
    written = changed(stored, lambda _: stored.encode({"b": stored.tensors["b"]}, None), tmp_path)
    assert not zipfile.is_zipfile(written)
    assert list(load_torch(written)) == ["b"]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="torch cannot load"):
        open_format(file)


def test_shards_from_before_zip_are_read(torch, tmp_path):
    for name in "ab":
        torch.save({name: torch.ones(2)}, tmp_path / f"{name}.bin", _use_new_zipfile_serialization=False)
    index = write_index(tmp_path, {"a": "a.bin", "b": "b.bin"})
    assert list(open_format(index).tensors) == ["a", "b"]


def test_an_index_with_an_unparsed_shard_keeps_all_its_files(torch, tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "a.bin", pickle_protocol=4)
    index = write_index(tmp_path, {"a": "a.bin", "b": "b.bin"})
    with pytest.raises(CheckpointError, match=r"'b\.bin', and there is no such file"):
        open_format(index)
    torch.save({"b": torch.ones(2)}, tmp_path / "b.bin")
    stored = open_format(index)
    assert list(stored.files) == [index.name, "a.bin", "b.bin"]
    assert "its shard a.bin" in stored.why_unparsed


def test_the_index_of_keras_is_unparsed(tmp_path):
    shards = ["model_00000.weights.h5", "model_00001.weights.h5"]
    for shard in shards:
        (tmp_path / shard).write_bytes(b"\x89HDF\r\n\x1a\n" * 20)
    stored = open_format(write_index(tmp_path, {"/layers/dense/vars": shards}, "model.weights.json"))
    assert list(stored.files) == ["model.weights.json", *shards]
    assert "Keras" in stored.why_unparsed


def test_a_file_of_a_distributed_checkpoint_is_not_taken_for_a_whole_one(torch, tmp_path):
    with open(tmp_path / "__0_0.distcp", "wb") as stream:
        torch.save(torch.ones(2), stream)
        torch.save(torch.ones(3), stream)
    assert "torch.distributed.checkpoint" in open_format(tmp_path / "__0_0.distcp").why_unparsed


def test_state_dicts_and_optimizers_are_told_by_their_structure(torch, file):
    weights, optimizer = trained(torch)
    root = {"generator": weights, "upscaler": weights, "opt": optimizer, "loss": torch.ones(())}
    torch.save(root, file)
    stored = open_format(file)
    assert (stored.state_dicts, stored.optimizers, stored.key) == (["generator", "upscaler"], ["opt"], None)
    assert list(stored.tensors) == ["generator.weight", "generator.bias", "upscaler.weight", "upscaler.bias"]
    assert stored.at_key("opt").tensors["state.0.exp_avg"].shape == (2, 3)

    torch.save({"state_dict": weights, "ema": {"decay": 0.9, "module": weights}, "optimizer_states": [optimizer]}, file)
    stored = open_format(file)
    assert stored.state_dicts == ["state_dict", "ema.module"]
    assert (stored.optimizers, stored.key) == (["optimizer_states.0"], "state_dict")


def test_a_view_changes_only_its_own_state_dict(torch, file, tmp_path):
    weights, optimizer = trained(torch)
    torch.save({"model": weights, "ema": weights, "optimizers": [optimizer]}, file)
    view = open_format(file).at_key("ema")
    saved = load_torch(changed(view, lambda _: view.encode({"bias": view.tensors["bias"]}, None), tmp_path))
    assert (list(saved["model"]), list(saved["ema"])) == (["weight", "bias"], ["bias"])
    assert list(load_torch(changed(view, lambda _: view.without_node(), tmp_path))) == ["model", "optimizers"]
    view = view.at_key("optimizers.0")
    saved = load_torch(changed(view, lambda _: view.with_node({**view.node, "param_groups": []}), tmp_path))
    assert (saved["optimizers"][0]["param_groups"], len(saved["optimizers"][0]["state"])) == ([], 2)


def test_a_read_and_a_write_keep_shared_storages_and_parameters(torch, file, tmp_path):
    tied, fused = torch.nn.Parameter(torch.ones(4, 2)), torch.arange(6.0)
    torch.save({"embed": tied, "head": tied, "q": fused[:3], "k": fused[3:]}, file)
    draft = Checkpoint.read(file)
    for factor in (1, 2):
        draft.tensors["embed"] *= factor
        draft.tensors["head"] *= factor
        saved = load_torch(draft.write(tmp_path / "out"))
        storages = {name: value.untyped_storage().data_ptr() for name, value in saved.items()}
        assert (storages["embed"], storages["q"]) == (storages["head"], storages["k"])
        assert (type(saved["head"]), saved["head"].sum().item()) == (torch.nn.Parameter, 8 * factor)
    draft.tensors["head"] *= 0
    assert load_torch(draft.write(tmp_path / "out"))["embed"].sum() == 16


def test_big_endian_gguf_is_unparsed_with_all_its_parts(tmp_path):
    first = write_gguf(tmp_path, split_max_tensors=3, endianess=pytest.importorskip("gguf").GGUFEndian.BIG)
    stored = open_format(first)
    assert "big-endian" in stored.why_unparsed
    assert list(stored.files) == sorted(path.name for path in tmp_path.iterdir())


@pytest.mark.parametrize(("name", "shape"), [("patch.weight", (2, 3, 1, 2, 4)), ("model.diffusion." * 5, (2, 4))])
def test_a_gguf_tensor_past_the_limits_of_the_format_can_be_reshaped(name, shape, file, tmp_path):
    writer = pytest.importorskip("gguf").GGUFWriter(file.with_suffix(".gguf"), "wan")
    writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    stored = open_format(file.with_suffix(".gguf"))
    grown = stored.tensors[name].resized((3, *shape[1:]))
    assert stored.can_store(name, grown)
    assert read_gguf(changed(stored, lambda _: stored.encode({name: grown}, None), tmp_path))[name].shape == grown.shape


def test_an_array_that_python_2_wrote_is_read(tmp_path):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }".ljust(69) + b"\n"
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("a.npy", b"\x93NUMPY\1\0\x46\0" + header + np.ones(6, "<f4").tobytes())
    assert facts(Checkpoint.read(tmp_path / "a.npz").tensors) == facts({"a": np.ones((2, 3), "<f4")})


@pytest.mark.parametrize(
    ("single", "index"),
    [
        ("model.safetensors", "model.safetensors.index.json"),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json"),
        ("diffusion_pytorch_model.non_ema.bin", "diffusion_pytorch_model.bin.index.non_ema.json"),
        ("llama-3.1.safetensors", "llama-3.1.safetensors.index.json"),
    ],
)
def test_an_index_is_named_as_transformers_names_it(single, index, tmp_path):
    assert index_name(single) == index
    assert index in reshard(open_format(write_safetensors(tmp_path, arrays(), single)))


def test_a_synthetic_checkpoint_past_the_limit_is_refused_before_it_is_made(tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"256\.0 MiB .*size-limit"):
            CaseWorkspace.of(Checkpoint.synthetic(tensors={"a": (8192, 8192)}), tmp_path, 100)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_distributed_tensor_is_kept_as_it_is(torch, file, tmp_path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    mesh = DeviceMesh("cpu", [0, 1], _init_backend=False, _rank=0)  # with no process group
    shard = DTensor.from_local(torch.ones(2, 3), mesh, [Shard(0)])
    torch.save({"shard": shard, "plain": torch.ones(2)}, file)
    draft = Checkpoint.read(file)
    assert list(draft.tensors) == ["plain"]
    draft.tensors["plain"] *= 2
    assert load_torch(draft.write(tmp_path / "out"))["shard"].to_local().tolist() == [[1, 1, 1]] * 2
