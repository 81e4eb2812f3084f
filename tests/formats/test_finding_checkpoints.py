"""Which files are the checkpoint, and what is said when they cannot be read."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
from format_samples import (
    SAMPLES,
    cases,
    facts,
    make,
    read_torch,
    to_torch,
    write_safetensors,
    write_shards,
    write_torch,
)
from safetensors.numpy import save_file

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.unknown import Unknown


@pytest.mark.parametrize("sample", sorted(SAMPLES.keys() - {"gguf-split"}))
@pytest.mark.parametrize("name", ["blob", "wrong.npz"])
def test_a_format_is_found_by_content(sample, name, tmp_path):
    file = make(sample, tmp_path)
    expected = Layout.read(file.parent).format
    file.rename(file.with_name(name))
    found = Layout.read(file.parent).format
    assert (type(found), found.file.name, list(found.tensors)) == (type(expected), name, list(expected.tensors))


def test_safetensors_come_before_the_same_model_as_pickles(tmp_path):
    write_safetensors(tmp_path)
    write_torch(tmp_path)
    write_torch(tmp_path, file="optimizer.pt")
    write_shards(tmp_path, write_torch, "pytorch_model", "bin")
    assert Layout.read(tmp_path).format.file.name == "model.safetensors"


def test_side_files_are_not_the_weights(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x07" * 100)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e" * 1000)
    (tmp_path / "vocab.json").write_text('{"weight_map": 5, "freetoken_weight": 6}')
    stored = Layout.read(tmp_path).format
    assert (type(stored), stored.files) == (Unknown, {"model.onnx": (0, 200)})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("sample", ["shards", "ftw"])
def test_json_is_read_as_windows_saves_it(sample, encoding, tmp_path):
    file = make(sample, tmp_path)
    expected = facts(Checkpoint.read(file.parent).tensors)
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    for path, document in {file: json.loads(file.read_text()), file.with_name("config.json"): {"a": "\u00e9"}}.items():
        text = json.dumps(document, indent=4, ensure_ascii=False).replace("\n", "\r\n")
        path.write_bytes(f"{mark}\r\n{text}\r\n".encode(encoding))
    draft = Checkpoint.read(file.parent)
    assert (facts(draft.tensors), draft.config) == (expected, {"a": "\u00e9"})


def test_an_index_is_found_behind_long_metadata(tmp_path):
    file = write_shards(tmp_path)
    file.write_text(json.dumps({"note": "x" * 10_000, **json.loads(file.read_text())}))
    assert Layout.read(tmp_path).format.file == file


def test_an_overlay_and_shards_in_a_subfolder_are_read(tmp_path):
    (tmp_path / "valid" / "parts").mkdir(parents=True)
    old, new = np.zeros(3, np.float32), np.ones(3, np.float32)
    write_safetensors(tmp_path / "valid", {"a": new, "b": old, "c": old}, "parts/1.safetensors")
    write_safetensors(tmp_path / "valid", {"a": old, "d": old}, "parts/2.safetensors")
    weight_map = {**dict.fromkeys("abc", "parts/1.safetensors"), "d": "parts/2.safetensors"}
    (tmp_path / "valid" / "index.json").write_text(json.dumps({"weight_map": weight_map}))
    stored = Layout.read(tmp_path / "valid").format
    files = [stored.file, *(file for _, _, file in cases(stored, ["valid"], tmp_path))]
    assert {Checkpoint.read(file.parent).tensors["a"].sum() for file in files} == {3}
    assert Checkpoint.read(Checkpoint.read(stored.folder).write(tmp_path / "out")).tensors["a"].sum() == 3


@pytest.mark.parametrize(
    ("usual", "larger"),
    [("model.safetensors", "model.fp32.safetensors"), ("diffusion_pytorch_model.safetensors", "ema.safetensors")],
)
def test_the_usual_name_comes_before_a_larger_file(usual, larger, tmp_path):
    write_safetensors(tmp_path, {"w": np.ones(3, np.float16)}, usual)
    write_safetensors(tmp_path, {"w": np.ones(300, np.float32)}, larger)
    assert Layout.read(tmp_path).format.file.name == usual


def test_a_text_file_at_the_top_is_not_the_weights(tmp_path):
    (tmp_path / "weights").mkdir()
    file = write_safetensors(tmp_path / "weights")
    (tmp_path / "SHA256SUMS").write_text("0123  weights/model.safetensors\n")
    assert Layout.read(tmp_path).format.file == file


def test_notes_on_the_run_beside_several_state_dicts_are_not_weights(tmp_path):
    torch = pytest.importorskip("torch")
    one = torch.ones(())
    torch.save({"encoder": {"step": one}, "logit_scale": one, "best_loss": one, "epoch": one}, tmp_path / "ckpt.pt")
    assert list(Layout.read(tmp_path).format.tensors) == ["encoder.step", "logit_scale"]


def test_a_variant_keeps_the_byte_order_of_an_array(tmp_path):
    (tmp_path / "valid").mkdir()
    named = {"little": np.ones((2, 3), "<f4"), "big": np.ones((3, 4), ">f4")}
    np.savez(tmp_path / "valid" / "model.npz", **named)
    variants = list(cases(Layout.read(tmp_path / "valid").format, ["valid"], tmp_path))
    assert len(variants) >= 4
    for variant, _, file in variants:
        assert facts(SAMPLES["npz"][1](file)) == facts(named), variant


def test_an_index_whose_metadata_is_no_object_is_a_clear_error(tmp_path):
    file = write_shards(tmp_path)
    file.write_text(json.dumps({**json.loads(file.read_text()), "metadata": "none"}))
    with pytest.raises(CheckpointError, match="metadata must be an object"):
        Layout.read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"", "model.safetensors is empty"),
        ("model.bin", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        ("model.gguf", b"\n<!DOCTYPE html>", "is an HTML page"),
        ("model.gguf", b"GGUF\0\0\0\3" + bytes(16), "big-endian GGUF, which is not read here"),
        ("model.npz", b"something else", "is not a valid NumPy .npz file"),
        ("config.json", b"{}", "holds no file of weights"),
        ("a.index.json", b'{"weight_map": {"a": "../b"}}', "no file inside its folder"),
        ("a.index.json", b'{"weight_map": {"a": "b\\u0000"}}', "there is no such file"),
        ("a.index.json", b'{"weight_map": {"a": "a.index.json"}}', "not a plain mapping"),
        ("a.index.json", b'{"weight_map": {"a": "b",}}', "is not valid JSON: .* line 1"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_the_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint.read(tmp_path)


def test_an_absent_path_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent cannot be read"):
        Checkpoint.read(tmp_path / "absent")


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_file_cut_anywhere_is_refused(sample, tmp_path):
    stored = Layout.read(make(sample, tmp_path).parent).format
    for name, extent in stored.files.items():
        data = (stored.folder / name).read_bytes()
        for length in {60, extent.data_end // 2, extent.data_end - 1}:
            (stored.folder / name).write_bytes(data[:length])
            with pytest.raises(CheckpointError):
                Checkpoint.read(stored.folder)
            with pytest.raises(Exception):  # noqa: B017, PT011  (each library has its own)
                SAMPLES[sample][1](stored.file)
        (stored.folder / name).write_bytes(data)


@pytest.mark.parametrize("sample", ["torch", "torch-shards"])
def test_a_missing_extra_says_what_to_install(sample, tmp_path, monkeypatch):
    file = make(sample, tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match=r"pip install 'pytest-ckptguard\[torch\]'"):
        Checkpoint.read(file.parent)


@pytest.mark.parametrize("sample", ["ftw", "gguf"])
def test_a_format_is_read_and_written_with_no_extra(sample, tmp_path):
    folder = make(sample, tmp_path).parent
    program = (
        "import sys; from pytest_ckptguard import Checkpoint; Checkpoint.read(sys.argv[1]).write(sys.argv[2]); "
        "print([name for name in ('torch', 'gguf', 'safetensors', 'freetoken') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, folder, tmp_path / "out"], text=True) == "[]\n"


def test_a_pickle_that_needs_code_is_not_run(tmp_path):
    torch = pytest.importorskip("torch")

    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": {"a": torch.ones(3)}, "trap": Trap()}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"holds \S*open, which torch\.load\(weights_only=True\) does not take"):
        Checkpoint.read(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_class_that_the_project_allows_is_kept(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"state_dict": {"a": torch.ones(3)}, "args": argparse.Namespace(seed=1)}, tmp_path / "a.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        written = Checkpoint.read(tmp_path / "a.pt").write(tmp_path / "out")
        assert torch.load(written, weights_only=True)["args"].seed == 1


def test_weights_under_other_keys_are_found_and_the_optimizer_is_not(tmp_path):
    torch, one = pytest.importorskip("torch"), to_torch(np.ones(3, np.float32))
    root = {"encoder": {"w": one}, "decoder": {"w": one}, "optimizer": {"state": {0: {"m": one}}}, "rng_state": one}
    torch.save({**root, "scheduler.weight": one, "epoch": 3}, tmp_path / "a.pt")
    assert list(Checkpoint.read(tmp_path / "a.pt").tensors) == ["encoder.w", "decoder.w", "scheduler.weight"]


def test_a_torch_file_with_no_checksums_is_valid(tmp_path):
    serialization = pytest.importorskip("torch").serialization
    serialization.set_crc32_options(False)
    try:
        file = make("torch", tmp_path)
    finally:
        serialization.set_crc32_options(True)
    for variant, _, other in cases(Layout.read(file).format, ["valid"], tmp_path):
        assert facts(read_torch(other)) == facts(read_torch(file)), variant


def test_whole_shards_beside_a_stale_index_are_the_checkpoint_and_listed_ones_are_not(tmp_path):
    tensors = {"a": np.ones(2, np.float32)}
    for number in (1, 2):
        save_file(tensors, tmp_path / f"model-0000{number}-of-00002.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "model-00001-of-00003.safetensors"}}))
    assert Layout.read(tmp_path).format.file.name.endswith("of-00002.safetensors")
    index.write_text(json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors", "b": "absent.safetensors"}}))
    with pytest.raises(CheckpointError, match="absent"):
        Layout.read(tmp_path)
