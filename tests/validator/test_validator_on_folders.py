"""Which folders are valid, which are unchecked and which are malformed, by the files that they hold."""

import gc
import gzip
import json
import math
import os
import pickle
import struct
import warnings
import zipfile
from pathlib import Path

import pytest

from pytest_ckptguard.validator import MalformedCheckpoint, UncheckedWarning, folders, validate

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
PICKLE = pickle.dumps({})
CONFIG = {"model_type": "llama"}
EMPTY_FOLDER = object()


def shaped(shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "U8", "shape": shape, "data_offsets": [end, end := end + math.prod(shape)]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(end)


def weights(*names):
    return shaped(dict.fromkeys(names, (1,)))


def gguf(*tensors, kind="model"):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 2)
    for key, value in {"general.architecture": "tiny", "general.type": kind}.items():
        header += text(key) + struct.pack("<I", 8) + text(value)
    for number, name in enumerate(tensors):
        header += text(name) + struct.pack("<IQIQ", 1, 8, 0, 32 * number)
    return header + bytes(-len(header) % 32 + 32 * len(tensors))


def index(**weight_map):
    return {"metadata": {}, "weight_map": weight_map}


ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
CUT = weights("a")[:-1]
SINGLE = {"config.json": CONFIG, "model.safetensors": weights("a", "b")}
SHARDED = {"config.json": CONFIG, INDEX: index(a=ONE, b=TWO), ONE: weights("a"), TWO: weights("b")}
VAE = "vae/diffusion_pytorch_model.safetensors"
PIPELINE = {
    "model_index.json": {
        "vae": ["diffusers", "VAE"],
        "scheduler": ["diffusers", "DDIMScheduler"],
        "checker": [None, None],
    },
    "scheduler/scheduler_config.json": {},
    "vae/config.json": {"_class_name": "VAE"},
    VAE: weights("a", "b"),
}
DENSE = "2_Dense/model.safetensors"
MODULES = {
    **SINGLE,
    "modules.json": [{"path": ""}, {"path": "2_Dense", "type": "st.models.Dense"}, {"path": "3_Normalize"}],
    DENSE: weights("c"),
}
WHOLE, GGUF = weights("a", "b"), gguf("a", "b")
# A config that states its sizes, and tensors that are enough for them.
SIZED = {"config.json": {**CONFIG, "num_hidden_layers": 2, "hidden_size": 16, "vocab_size": 37}}
LAYERS = {"embed.weight": (37, 2), **{f"layers.{number}.weight": (2, 2) for number in range(10)}}
ADAPTER = {"adapter_config.json": {"r": 3}, "adapter_model.safetensors": WHOLE}
LORA = {**ADAPTER, "adapter_model.safetensors": shaped({f"layers.{n}.lora_A.weight": (3, 64) for n in range(10)})}
CONTRACT = {
    "format": "ckptguard-contract",
    "version": 1,
    "models": {"m": {"config": "config.json", "tensors": {"a": {"shape": [1]}, "b": {"shape": [1]}}}},
}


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
    "a stale index and shard": ({**SINGLE, INDEX: index(a=ONE, b=TWO), ONE: weights("a")}, [INDEX]),
    "a damaged variant": ({**SINGLE, "model.fp16.safetensors": CUT}, ["model.fp16.safetensors"]),
    "no index": ({**SHARDED, INDEX: None}, []),
    "a damaged index": ({**SHARDED, INDEX: b'{"weight_map": '}, [INDEX]),
    "the index of another sharding": ({**SHARDED, INDEX: index(x="model-00001-of-00001.safetensors")}, [INDEX]),
    "a shard that the index leaves out": ({**SHARDED, INDEX: index(a=ONE)}, [INDEX]),
    "shards that count from 0": ({"w-0-of-1.safetensors": weights("a"), "w-1-of-1.safetensors": weights("b")}, []),
    "numbered weights": ({"weights.00.safetensors": weights("a"), "weights.01.safetensors": weights("b")}, []),
    "the file that the config names": (
        {"config.json": {"transformers_weights": "x.safetensors"}, "x.safetensors": WHOLE, "model.safetensors": CUT},
        ["model.safetensors"],
    ),
    "GGUF and an empty config": ({"config.json": b"", "x.gguf": GGUF}, ["config.json"]),
    "GGUF and weights whose config is cut": (
        {"config.json": b"{", "x.gguf": GGUF, "model.safetensors": weights("c")},
        ["config.json"],
    ),
    "GGUF and side files": (
        {"a.gguf": gguf("c", kind="imatrix"), "b.gguf": gguf("d", kind="adapter"), "c.gguf": gguf(), "x.gguf": GGUF},
        [],
    ),
    "GGUF and a projector that was not pulled": ({"mmproj-F16.gguf": POINTER, "x.gguf": GGUF}, ["mmproj-F16.gguf"]),
    "GGUF and the pieces that it was joined from": ({"x.gguf": GGUF, "x.gguf.part1of2": GGUF[:9]}, ["x.gguf.part1of2"]),
    "a GGUF adapter": ({"x.gguf": gguf("a", "b", kind="adapter")}, []),
    "a free name and an empty config": ({"config.json": b"", "style.safetensors": WHOLE}, ["config.json"]),
    "models below an empty config": ({"config.json": b"", "base/model.safetensors": WHOLE}, ["config.json"]),
    "an adapter and its base's config": ({**SIZED, **ADAPTER}, []),
    "a step that has only begun": (
        {"step-4/model.safetensors": WHOLE, "step-5.tmp/model.safetensors": CUT},
        ["step-5.tmp/model.safetensors"],
    ),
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
    "a processor with a config": ({**PIPELINE, "scheduler/config.json": {"_class_name": "DDIMScheduler"}}, []),
    "a pipeline with code of its own": (
        {**PIPELINE, "model_index.json": {**PIPELINE["model_index.json"], "_class_name": ["pipeline", "Custom"]}},
        [],
    ),
    "modules": (MODULES, []),
    "a free name and its copy that was not pulled": (
        {"clip_model.safetensors": WHOLE, "clip_pytorch_model.bin": POINTER},
        ["clip_pytorch_model.bin"],
    ),
    "a merged model and its adapter's config": ({**SINGLE, "adapter_config.json": {}}, ["adapter_config.json"]),
    "a step of an adapter": ({"adapter_config.json": {}, "0100_adapters.safetensors": WHOLE}, []),
}
# By name: the files, and what the reason says.
UNCHECKED = {
    "only a subfolder was pulled": ({"m-Q2_K.gguf": POINTER, "Q8_0/m-Q8_0.gguf": GGUF}, "git lfs pull"),
    "an adapter beside its base's stale index": ({**SHARDED, **ADAPTER, ONE: None, TWO: None}, "only the adapter"),
    "an adapter without its config": ({"adapter_model.safetensors": WHOLE}, "adapter_config.json is absent"),
    "only the variant was gathered": (
        {"model.safetensors": shaped({"a.weight": (0,), "b.weight": (0,)}), "model.fp16.safetensors": WHOLE},
        "ZeRO-3",
    ),
    "a free name for a config with no sizes": ({"config.json": CONFIG, "vae.safetensors": shaped(LAYERS)}, "its name"),
    "a component under another name": ({**PIPELINE, VAE: None, "vae/model.safetensors": WHOLE}, "diffusers looks"),
    "a scheduler without its config": (
        {**PIPELINE, "scheduler/scheduler_config.json": None, "scheduler/notes.txt": b"x"},
        "no scheduler_config.json",
    ),
    "only the variant was pulled": ({"model.safetensors": POINTER, "model.fp16.safetensors": WHOLE}, "git lfs pull"),
    "only Mistral's own file was pulled": ({**SHARDED, TWO: None, "consolidated.safetensors": WHOLE}, TWO),
    "only a free name was pulled": ({**SIZED, "model.safetensors": CUT, "x.safetensors": shaped(LAYERS)}, "cut short"),
    "only one quantisation was pulled": ({"x-UD-Q4_K_XL.gguf": POINTER, "x.IQ2_XXS.gguf": GGUF}, "git lfs pull"),
    "only a rarer quantisation was pulled": ({"x-Q4_K_M-imat.gguf": POINTER, "x-IQ4_KSS_R4.gguf": GGUF}, "git lfs"),
    "only one quantisation's folder was pulled": ({"BF16/x.gguf": POINTER, "Q8_0/x.gguf": GGUF}, "git lfs pull"),
    "only an export was pulled": ({"model.safetensors": POINTER, "original/model.safetensors": WHOLE}, "git lfs"),
    "only a pipeline's single file was pulled": (
        {**PIPELINE, VAE: POINTER, "all.safetensors": weights("model.diffusion_model.a")},
        "git lfs pull",
    ),
    "a listed tensor in no shard": ({**SHARDED, INDEX: index(a=ONE, b=TWO, c=TWO)}, "no shard has it"),
    "a listed file beside a whole series": ({**SHARDED, INDEX: index(a=ONE, b=TWO, c="x.safetensors")}, "no shard has"),
    "a slice for each device": ({"consolidated.00.safetensors": WHOLE, "consolidated.01.safetensors": WHOLE}, "listed"),
    "a download that may go on": ({**SINGLE, "model.safetensors.aria2": b"\0\1"}, "may not have finished"),
    "a cut tokenizer": ({**SINGLE, "tokenizer.json": b'{"model": '}, "tokenizer.json is JSON that lacks its end"),
    "a pipeline less a component": ({**PIPELINE, "scheduler/scheduler_config.json": None}, "a caller may supply it"),
    "a pipeline less its only model": ({**PIPELINE, VAE: None, "vae/config.json": None}, "a caller may supply it"),
    "a pipeline less every component": (
        {"model_index.json": PIPELINE["model_index.json"], "offset-lora.safetensors": weights("a.lora_up")},
        "a caller may supply it",
    ),
    "a component of which only a note arrived": (
        {**PIPELINE, VAE: None, "vae/config.json": None, "vae/README.md": b"x"},
        "it has no weights",
    ),
    "a scheduler that is being downloaded": (
        {**PIPELINE, "scheduler/scheduler_config.json": None, "scheduler/scheduler_config.json.part": b"{"},
        "a caller may supply it",
    ),
    "a component's shards less their index": (
        {
            **PIPELINE,
            VAE: None,
            f"vae/diffusion_pytorch_{ONE}": weights("a"),
            f"vae/diffusion_pytorch_{TWO}": weights("b"),
        },
        "diffusers needs one",
    ),
    "only a second adapter": (
        {"adapter_config.json": {}, **{f"second/{name}": content for name, content in ADAPTER.items()}},
        "the adapter that it describes is absent",
    ),
    "modules less one with weights": ({**MODULES, DENSE: None}, "modules.json names it"),
    "a config above another model": ({"config.json": CONFIG, "codec/model.safetensors": WHOLE}, "were not found"),
    "a config above an adapter": (
        {**SIZED, **{f"speech/{name}": content for name, content in LORA.items()}},
        "were not found",
    ),
    "a shard under its URL's name": ({**SIZED, f"{ONE}%3Fdownload=true": shaped(LAYERS)}, "no common loader looks for"),
    "no middle layer": (
        {
            "config.json": {**SIZED["config.json"], "num_hidden_layers": 10},
            "model-1.safetensors": shaped({"embed.weight": (37, 2), **{f"layers.0.{n}": (2,) for n in "abcde"}}),
            "model-3.safetensors": shaped({f"layers.9.{n}": (2,) for n in "abcde"}),
        },
        "nor its tensors show",
    ),
    "a series from 0 less its first part and its index": (
        {**SIZED, ONE: weights("layers.1.a"), TWO: weights("layers.1.b")},
        "lack some of the layers",
    ),
    "a side file and a config of no library": (
        {"config.json": {"n_layer": 24}, "voices/first.safetensors": WHOLE},
        "lack some of the layers",
    ),
    "no embedding": (
        {**SIZED, "tower.safetensors": shaped({**LAYERS, "embed.weight": (2, 2)})},
        "nor its tensors show",
    ),
    "no last layer": (
        {**SIZED, "weights.00.safetensors": shaped({f"layers.0.{n}": (37,) for n in range(9)})},
        "nor its tensors show",
    ),
    "a few tensors for a config with no sizes": (
        {"config.json": CONFIG, "stats.safetensors": WHOLE},
        "nor its tensors show",
    ),
    "a broken file beside the model": (
        {**SIZED, "x.safetensors": shaped(LAYERS), "y.pt": POINTER},
        "may not be a part",
    ),
    "a damaged index of what mlx-lm finds": ({INDEX: b"[]", "model-a.safetensors": WHOLE}, INDEX),
    "no tensor": ({"model.safetensors": weights()}, "holds no tensor"),
    "a compiled adapter": ({**ADAPTER, "adapter_model.safetensors": weights("_orig_mod.a")}, "_orig_mod."),
    "a parallel model": ({**SINGLE, "model.safetensors": weights("module.a", "module.b")}, "module."),
    "some empty weights": ({"model.safetensors": shaped({**LAYERS, "embed.weight": (0,)})}, "ZeRO-3"),
    "an unknown format": ({**SIZED, "model.engine": bytes(range(256)) * 2}, "cannot be listed"),
}
# By name: the files, and what the message says.
MALFORMED = {
    "half a series with underscores": ({"model_00001_of_00002.safetensors": WHOLE}, "model_00002_of_00002"),
    "a prediction layer in GGUF": ({"mtp-m-Q8_0.gguf": gguf("blk.3.nextn.weight")}, "has no file of weights"),
    "nothing": ({}, "has no file of weights"),
    "no weights": ({"config.json": CONFIG, "training_args.bin": PICKLE, "README.md": b"x"}, "has no file of weights"),
    "a figure and notes": (
        {**SIZED, "a.svg": b"<svg/>", "CITATION.cff": b"x: 1", "b.dat": b"\0\1", "logo": b"\x89PNG" + bytes(999)},
        "no file of weights",
    ),
    "only a smaller model of the same type": (
        {**SIZED, "draft/config.json": {**CONFIG, "hidden_size": 8}, "draft/model.safetensors": shaped(LAYERS)},
        "no file of weights",
    ),
    "a value head": ({"config.json": CONFIG, "value_head.safetensors": WHOLE}, "no file of weights"),
    "a few tensors of a free name": ({**SIZED, "scales.safetensors": WHOLE, "x/y.safetensors": WHOLE}, "no file of"),
    "an adapter that has no config": ({**SIZED, "adapter_model.safetensors": WHOLE}, "no file of weights"),
    "a LoRA of a free name": ({"config.json": CONFIG, "style.safetensors": weights("a.lora_up")}, "no file of weights"),
    "an optimizer's state of a free name": (
        {**SIZED, "optim.safetensors": shaped({f"state.{number}.exp_avg": (37, 2) for number in range(10)})},
        "no file of weights",
    ),
    "a side file of an absent adapter": (
        {"adapter_config.json": {"peft_type": "LORA"}, "new_embeddings.safetensors": weights("input", "output")},
        "no file of weights",
    ),
    "only a projector": ({"x.gguf": gguf("a", kind="mmproj")}, "no file of weights"),
    "a pointer and a prediction layer": ({"model.safetensors": POINTER, "model.mtp.safetensors": WHOLE}, "git lfs"),
    "a pointer and an adapter": ({**ADAPTER, "model.safetensors": POINTER}, "model.safetensors is a Git LFS"),
    "a pointer and a free name": ({**SIZED, "model.safetensors": POINTER, "x.safetensors": WHOLE}, "git lfs"),
    "a pointer and an empty copy": ({"model.safetensors": POINTER, "model.fp16.safetensors": weights()}, "git lfs"),
    "a pointer and an earlier step": ({"model.safetensors": POINTER, "step-1/model.safetensors": WHOLE}, "git lfs"),
    "a pointer and a GGUF adapter": ({"x-Q8_0.gguf": POINTER, "x-F16.gguf": gguf("a", kind="adapter")}, "git lfs"),
    "a pointer and another GGUF model": ({"x-7B-Q8_0.gguf": POINTER, "x-1B-Q8_0.gguf": GGUF}, "git lfs"),
    "an adapter that was not pulled": ({**SINGLE, **ADAPTER, "adapter_model.safetensors": POINTER}, "git lfs"),
    "a server's words": ({"pytorch_model.bin": b"Invalid username or password."}, "holds text"),
    "a server's JSON": ({"model.safetensors": b'{"error": "gated"}'}, "holds text"),
    "a server's XML in a free format": ({"model.bin": b"<?xml?><Error/>"}, "holds text"),
    "a server's packed page": ({"pytorch_model.bin": gzip.compress(b"<html>")}, "not in the format"),
    "a server's JSON for a config": ({**SINGLE, "config.json": {"error": "gated"}}, "the server's error"),
    "an unfinished peer": ({"encoder.safetensors": WHOLE, "decoder.safetensors.part": CUT}, "has not finished"),
    "pieces": ({"x.gguf.part1of2": GGUF[:70], "x.gguf.part2of2": GGUF[70:]}, "join the pieces"),
    "ungathered weights": ({"model.safetensors": shaped({"a.weight": (0,), "b.weight": (0,), "norm": (4,)})}, "ZeRO-3"),
    "one of two peers": ({"encoder.safetensors": weights("a"), "decoder.safetensors": POINTER}, "decoder.safetensors"),
    "a lost shard": ({**SHARDED, TWO: None}, f"{TWO} does not exist, but {INDEX} lists it"),
    "a lost shard 0": ({**SHARDED, INDEX: index(a=ONE, b=TWO, c=ONE.replace("1-of", "0-of"))}, "00000-of-00002"),
    "a copied shard": ({**SHARDED, TWO: weights("a")}, "one is a copy of the other"),
    "a copied shard and no index": ({**SHARDED, INDEX: None, TWO: weights("a")}, "one is a copy of the other"),
    "a damaged index of free names": ({**SIZED, INDEX: b"[]", "x.safetensors": shaped(LAYERS)}, INDEX),
    "one shard of a series": ({"w-2-of-2.safetensors": WHOLE}, "w-1-of-2.safetensors does not exist"),
    "numbered weights less the first": ({"weights.01.safetensors": WHOLE}, "weights.00.safetensors does not exist"),
    "a lost shard of a free name": (
        {INDEX: index(a="x.safetensors", b="y.safetensors"), "x.safetensors": weights("a")},
        "y.safetensors",
    ),
    "a lost shard with no index": (
        {"w-1-of-3.safetensors": weights("a"), "w-2-of-3.safetensors": weights("b")},
        "w-3-of-3.safetensors does not exist",
    ),
    "a shard outside": ({INDEX: index(a="../model.safetensors")}, "no file inside its folder"),
    "a loop of links": ({"model.safetensors": Path("other"), "other": Path("model.safetensors")}, "model.safetensors"),
    "a folder for a config": ({**SINGLE, "config.json": EMPTY_FOLDER}, "config.json is a folder"),
    "deep JSON": ({**SINGLE, "config.json": b"[" * 200_000}, "config.json is JSON that is nested too deeply"),
    "a damaged component": ({**PIPELINE, VAE: CUT}, f"{VAE}: the data of a ends at byte"),
    "a component with no weights": ({**PIPELINE, VAE: None}, "vae has no file of weights"),
    "a component with no config": ({**PIPELINE, "vae/config.json": None}, "vae/config.json does not exist"),
    "modules with no main model": ({**MODULES, "model.safetensors": None}, "no file of weights"),
    "a module with no weights": ({**MODULES, DENSE: None, "2_Dense/config.json": {}}, "2_Dense has no file of weights"),
    "a damaged module": ({**MODULES, DENSE: CUT}, DENSE),
    "an unknown format that was not pulled": ({"config.json": CONFIG, "model.engine": POINTER}, "model.engine"),
}


def without_empty(files):
    return {name: content for name, content in files.items() if content is not None}


@pytest.mark.parametrize("name", VALID)
def test_a_valid_folder_is_accepted_and_its_other_files_are_listed(name, tmp_path):
    files, unchecked = VALID[name]
    info = validate(fill(tmp_path, without_empty(files)))
    assert (info.status, sorted(info.tensors)) == ("valid", ["a", "b"])
    assert sorted(each.file for each in info.unchecked) == sorted(unchecked)


@pytest.mark.parametrize("name", UNCHECKED)
def test_a_folder_that_is_not_known_to_be_whole_is_unchecked_with_the_cause(name, tmp_path):
    files, cause = UNCHECKED[name]
    info = validate(fill(tmp_path, without_empty(files)))
    assert info.status == "unchecked"
    assert any(cause in each.reason for each in info.unchecked if each.is_main), info.unchecked


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_folder_is_refused_with_the_cause(name, tmp_path):
    files, cause = MALFORMED[name]
    with pytest.raises(MalformedCheckpoint, match=cause):
        validate(fill(tmp_path, without_empty(files)))


def test_an_empty_tensor_that_is_no_weight_is_valid(tmp_path):
    fill(tmp_path, {"model.safetensors": shaped({**LAYERS, "a._extra_state": (0,), "b._extra_state": (0,)})})
    assert validate(tmp_path).status == "valid"


def test_the_collector_is_left_alone(tmp_path, monkeypatch):
    for switch in ("disable", "enable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, switch, pytest.fail)
    assert validate(fill(tmp_path, SHARDED), CONTRACT).status == "valid"


@pytest.mark.parametrize("given", ["", INDEX, TWO])
def test_a_contract_holds_for_a_file_in_place_of_its_folder(given, tmp_path):
    fill(tmp_path, {**SHARDED, INDEX: index(a=ONE, b=TWO, unneeded=TWO)})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert validate(tmp_path / given, CONTRACT).status == "valid"
    fill(tmp_path, {ONE: shaped({"a": (2,)})})
    with pytest.raises(MalformedCheckpoint, match="a has the shape"):
        validate(tmp_path / given, CONTRACT)


@pytest.mark.parametrize("given", ["", "config.json"])
def test_weights_that_were_not_held_to_the_contract_warn_and_strict_refuses_them(given, tmp_path):
    path = fill(tmp_path, {"config.json": CONFIG, "model.engine": b"\0\1"}) / given
    with pytest.warns(UncheckedWarning, match="not held to the contract") as caught:
        assert validate(path, CONTRACT).status == "unchecked"
    assert [each.filename for each in caught] == [__file__]
    with pytest.raises(MalformedCheckpoint, match="not held to the contract"):
        validate(path, CONTRACT, strict=True)


@pytest.mark.parametrize(("name", "content"), [("tokenizer.json", [1]), ("generation_config.json", POINTER)])
def test_a_contract_needs_every_file_that_libraries_read(name, content, tmp_path):
    with pytest.raises(MalformedCheckpoint, match=name):
        validate(fill(tmp_path, {**SINGLE, name: content}), CONTRACT)


@pytest.mark.parametrize(("name", "cause"), [("model.safetensors", "git lfs"), ("x.gguf.part1of2", "join the pieces")])
def test_nothing_stands_in_for_a_file_that_the_caller_names(name, cause, tmp_path):
    with pytest.raises(MalformedCheckpoint, match=cause):
        validate(fill(tmp_path, {name: POINTER, "model.fp16.safetensors": WHOLE}) / name)


def test_no_message_has_the_password_of_a_url():
    with pytest.raises(MalformedCheckpoint) as raised:
        validate("https://user:secret@host/model")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    "files",
    [
        {"model.fp16.safetensors": POINTER},
        {INDEX: index(a=ONE)},
        {INDEX: index(a="model.safetensors", c="model.safetensors")},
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
        archive.writestr("weights", PICKLE)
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


def test_an_empty_path_is_not_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path, SINGLE))
    with pytest.raises(MalformedCheckpoint, match="the path is empty"):
        validate("")


def test_the_limit_on_files_holds_only_for_spare_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "FILE_LIMIT", 1)
    info = validate(fill(tmp_path, {**PIPELINE, "data/0.txt": b"", "data/more/1.txt": b""}))
    assert {each.file: "limit" in each.reason for each in info.unchecked} == {"data/0.txt": False, "data/more": True}
    with pytest.raises(MalformedCheckpoint, match=VAE):
        validate(fill(tmp_path, {VAE: CUT}))


def test_the_error_survives_pickling():
    copy = pickle.loads(pickle.dumps(MalformedCheckpoint("a\n", is_absent=True)))
    assert (str(copy), copy.is_absent, isinstance(copy, ValueError)) == ("a\\n", True, True)
