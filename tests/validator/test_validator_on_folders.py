"""Which files of a real folder the validator holds to account, and which it only lists as unchecked."""

import gc
import json
import os
import pickle
import zipfile
from pathlib import Path

import pytest

from pytest_ckptguard.validator import MalformedCheckpoint, checkpoint, validate

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
PICKLE = pickle.dumps({})
CONFIG = {"model_type": "llama"}
EMPTY_FOLDER = object()


def weights(*names):
    header = {name: {"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]} for at, name in enumerate(names)}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(len(names))


def index(**weight_map):
    return {"metadata": {}, "weight_map": weight_map}


ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
CUT = weights("a")[:-1]
SINGLE = {"config.json": CONFIG, "model.safetensors": weights("a", "b")}
SHARDED = {"config.json": CONFIG, INDEX: index(a=ONE, b=TWO), ONE: weights("a"), TWO: weights("b")}
VAE = "vae/diffusion_pytorch_model.safetensors"
PIPELINE = {
    "model_index.json": {"vae": ["diffusers", "VAE"], "scheduler": ["diffusers", "DDIM"], "checker": [None, None]},
    "scheduler/scheduler_config.json": {},
    "vae/config.json": {"_class_name": "VAE"},
    VAE: weights("a", "b"),
}
MODULES = {**SINGLE, "modules.json": [{"path": ""}, {"path": "2_Dense"}, {"path": "3_Normalize"}]}


def fill(folder, files):
    """A path is a link to it, None is no file, and what is not bytes is JSON."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            try:
                path.symlink_to(content)
            except OSError:
                pytest.skip("symbolic links cannot be made here")
        elif content is EMPTY_FOLDER:
            path.mkdir()
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


# By name: the files, and those of them that must be listed as unchecked.
VALID = {
    "no config": ({"model.safetensors": weights("a", "b")}, []),
    "hidden files": ({**SINGLE, "._model.safetensors": b"\0\5", ".cache/x.safetensors": b"", ".DS_Store": b""}, []),
    "notes and logs": ({**SINGLE, "README.md": b"", "card.html": b"<html>"}, ["README.md", "card.html"]),
    "other JSON": ({**SINGLE, "log.json": b"{}\n{}", "ds_config.json": b"// x"}, ["ds_config.json", "log.json"]),
    "a variant": ({**SINGLE, "model.fp16.safetensors": weights("c")}, []),
    "a variant that was not pulled": ({**SINGLE, "model.fp16.safetensors": POINTER}, ["model.fp16.safetensors"]),
    "a damaged copy in another format": ({**SINGLE, "pytorch_model.bin": b"PK\3\4x"}, ["pytorch_model.bin"]),
    "training state that was not pulled": ({**SINGLE, "optimizer.pt": POINTER}, ["optimizer.pt"]),
    "a slow tokenizer that was not pulled": ({**SINGLE, "tokenizer.model": POINTER}, ["tokenizer.model"]),
    "a stale index": ({**SINGLE, INDEX: index(a=ONE, b=TWO)}, [INDEX]),
    "a stale index and shard": ({**SINGLE, INDEX: index(a=ONE, b=TWO), ONE: weights("a")}, [INDEX, ONE]),
    "a stale index of the single file": ({**SINGLE, INDEX: index(old="model.safetensors")}, [INDEX]),
    "an index of the single file": ({**SINGLE, INDEX: index(a="model.safetensors")}, []),
    "only the variant's weights": ({INDEX: index(a=ONE), "model.fp16.safetensors": weights("a", "b")}, [INDEX]),
    "an old shard": ({**SHARDED, "model-00003-of-00003.safetensors": CUT}, ["model-00003-of-00003.safetensors"]),
    "an entry that names the wrong shard": ({**SHARDED, INDEX: index(a=TWO, b=ONE)}, []),
    "a name in two shards": ({**SHARDED, TWO: weights("a", "b")}, []),
    "a shard dropped on purpose": (
        {INDEX: {**index(a=ONE, b=ONE), "metadata": {"total_size": 2}}, ONE: weights("a", "b"), TWO: weights("c")},
        [TWO],
    ),
    "shards in a subfolder": (
        {INDEX: index(a=f"w/{ONE}", b=f"w/{TWO}"), f"w/{ONE}": weights("a"), f"w/{TWO}": weights("b")},
        [],
    ),
    "shards of a program's own": ({"w-1-of-2.safetensors": weights("a"), "w-2-of-2.safetensors": weights("b")}, []),
    "a step that is being saved": ({**SINGLE, "step-5/model.safetensors": CUT}, ["step-5/model.safetensors"]),
    "a logger's config": ({**SINGLE, "wandb/config.json": [], "latest": Path("gone")}, ["latest", "wandb/config.json"]),
    "links that lead back": ({**SINGLE, "here": Path("."), "up": Path(".."), "a/b": Path("../a")}, []),
    "a folder with a file's name": ({"last.ckpt/model.safetensors": weights("a", "b")}, []),
    "a pipeline": (PIPELINE, []),
    "a pipeline with an unpulled single file": ({**PIPELINE, "all.safetensors": POINTER}, ["all.safetensors"]),
    "a pipeline less a component": ({**PIPELINE, "scheduler/scheduler_config.json": None}, ["scheduler"]),
    "modules": ({**MODULES, "2_Dense/model.safetensors": weights("c")}, []),
}
# By name: the files, and what the message says.
MALFORMED = {
    "nothing": ({}, "has no file of weights"),
    "no weights": ({"config.json": CONFIG, "training_args.bin": PICKLE, "README.md": b"x"}, "has no file of weights"),
    "the preferred file was not pulled": ({"model.safetensors": POINTER, "pytorch_model.bin": PICKLE}, "git lfs pull"),
    "a damaged variant": ({**SINGLE, "model.fp16.safetensors": CUT}, "model.fp16.safetensors: the data of a ends"),
    "one of two peers": ({"encoder.safetensors": weights("a"), "decoder.safetensors": POINTER}, "decoder.safetensors"),
    "no index": ({**SHARDED, INDEX: None}, f"{INDEX} is absent"),
    "a lost shard beside a spare": ({**SHARDED, TWO: None, "pytorch_model.bin": PICKLE}, f"{TWO} does not exist"),
    "a lost shard of a free name": (
        {INDEX: index(a="x.safetensors", b="y.safetensors"), "x.safetensors": weights("a")},
        "y.safetensors",
    ),
    "a lost shard with no index": (
        {"w-1-of-3.safetensors": weights("a"), "w-2-of-3.safetensors": weights("b")},
        "2 of the 3",
    ),
    "a shard outside": ({INDEX: index(a="../model.safetensors")}, "no file inside its folder"),
    "a loop of links": ({"model.safetensors": Path("other"), "other": Path("model.safetensors")}, "model.safetensors"),
    "a folder for a config": ({**SINGLE, "config.json": EMPTY_FOLDER}, "config.json is a folder"),
    "deep JSON": ({**SINGLE, "config.json": b"[" * 200_000}, "config.json is JSON that is nested too deeply"),
    "a cut tokenizer": ({**SINGLE, "tokenizer.json": b'{"model": '}, "tokenizer.json is JSON that lacks its end"),
    "a damaged component": ({**PIPELINE, VAE: CUT}, f"{VAE}: the data of a ends at byte"),
    "a component with no weights": ({**PIPELINE, VAE: None}, "vae has config.json and no file of weights"),
    "a component with no config": ({**PIPELINE, "vae/config.json": None}, "vae/config.json does not exist"),
    "modules with no main model": (
        {**MODULES, "config.json": {"architectures": []}, "model.safetensors": None, "2_Dense/model.safetensors": CUT},
        "has config.json and no file of weights",
    ),
    "a damaged module": ({**MODULES, "2_Dense/model.safetensors": CUT}, "2_Dense/model.safetensors"),
    "an unknown format that was not pulled": ({"config.json": CONFIG, "model.engine": POINTER}, "model.engine"),
}


def without_empty(files):
    return {name: content for name, content in files.items() if content is not None}


@pytest.mark.parametrize("name", VALID)
def test_a_valid_folder_is_accepted_and_its_other_files_are_listed(name, tmp_path):
    files, unchecked = VALID[name]
    info = validate(fill(tmp_path, without_empty(files)))
    assert list(info.tensors) == ["a", "b"]
    assert sorted(each.file for each in info.unchecked) == sorted(unchecked)


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_folder_is_refused_with_the_cause(name, tmp_path):
    files, cause = MALFORMED[name]
    with pytest.raises(MalformedCheckpoint, match=cause):
        validate(fill(tmp_path, without_empty(files)))
    assert gc.isenabled()


@pytest.mark.parametrize(
    "files",
    [
        {"model.fp16.safetensors": POINTER},
        {INDEX: index(a=ONE)},
        {"config.json": b'{"a": 1, "a": 1}'},
        {"config.json": b"\xef\xbb\xbf{}"},
    ],
)
def test_strict_refuses_what_is_otherwise_let_through(files, tmp_path):
    fill(tmp_path, {**SINGLE, **files})
    assert validate(tmp_path).tensors
    with pytest.raises(MalformedCheckpoint, match=next(iter(files))):
        validate(tmp_path, strict=True)


def test_the_sharded_weights_of_keras_are_unchecked(tmp_path):
    shard = "model_00000.weights.h5"
    hdf5 = b"\x89HDF\r\n\x1a\n\x02\x08\x08".ljust(64, b"\0")
    fill(tmp_path, {"model.weights.json": {"metadata": {}, "weight_map": {"/layers/dense": [shard]}}, shard: hdf5})
    assert {each.file for each in validate(tmp_path).unchecked} == {"model.weights.json", shard}
    assert [each.file for each in validate(tmp_path / "model.weights.json").unchecked] == ["model.weights.json"]


def test_an_unknown_layout_may_have_empty_markers(tmp_path):
    info = validate(fill(tmp_path, {"_METADATA": b"{}", "d/0a1b": b"\0" * 600, "commit_success": b""}))
    assert {each.file for each in info.unchecked} == {"_METADATA", "d/0a1b", "commit_success"}
    assert info.tensors == {}


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.pt", PICKLE), ("model.json", b"[1]"), ("weights.bin", (8).to_bytes(8, "little") + b'{"a": 1}data')],
)
def test_weights_that_look_like_something_else_are_unchecked(name, content, tmp_path):
    info = validate(fill(tmp_path, {"config.json": CONFIG, name: content}))
    assert [each.file for each in info.unchecked] == [name]


def test_a_blob_with_no_suffix_is_known_by_its_content(tmp_path):
    fill(tmp_path, {"0a1b": weights("a"), "2c3d": CUT})
    assert validate(tmp_path / "0a1b").tensors["a"].shape == (1,)
    with pytest.raises(MalformedCheckpoint, match="cut short"):
        validate(tmp_path / "2c3d")


def test_a_zip_may_have_a_comment(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", PICKLE)
        archive.comment = b"x" * 60_000
    assert validate(tmp_path / "model.pt").weights["model.pt"].format == "other"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    with pytest.raises(MalformedCheckpoint, match="is a pipe"):
        validate(tmp_path)


@pytest.mark.parametrize("name", ["a\0b", "x" * 5000, "config.json/below"])
def test_a_path_that_the_system_refuses_gives_only_our_error(name, tmp_path):
    fill(tmp_path, SINGLE)
    with pytest.raises(MalformedCheckpoint):
        validate(tmp_path / name)


def test_folders_past_the_limit_are_listed_and_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_LIMIT", 2)
    info = validate(fill(tmp_path, {**SINGLE, "data/0.txt": b"", "data/more/1.txt": b""}))
    assert {each.file: "limit" in each.reason for each in info.unchecked} == {"data/0.txt": False, "data/more": True}


def test_the_error_survives_pickling():
    copy = pickle.loads(pickle.dumps(MalformedCheckpoint("a\n", is_absent=True)))
    assert (str(copy), copy.is_absent, isinstance(copy, ValueError)) == ("a\\n", True, True)
