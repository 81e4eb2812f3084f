"""Valid checkpoints from writers that are not the package's, and the readers that go with them."""

import json
import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.formats.content import write_entry

EXAMPLES = Path(__file__).parents[2] / "examples"
sys.path.append(str(EXAMPLES / "sharded_index"))
import ftw  # noqa: E402

SHAPES = {
    "embed.weight": (37, 16),
    "blk.0.mlp.weight": (28, 96),
    "blk.0.norm.weight": (16,),
    "adapters": (2, 0, 3),
    "scale": (),
    "blk.1.mlp.weight": (28, 96),
    "blk.1.norm.weight": (16,),
    "head.weight": (37, 16),
}
MODEL_ARGS = {"n_layer": 2, "n_embd": 16, "vocab_size": 37, "bias": False}


def arrays(**dtypes):
    random = np.random.default_rng(0)
    dtypes = {"head": np.float16, **dtypes}
    return {
        name: np.asarray(random.normal(size=shape)).astype(dtypes.get(name.split(".")[0], np.float32))
        for name, shape in SHAPES.items()
    }


def facts(named):
    """What must be equal for two sets of arrays to be the same weights."""
    return {name: (array.dtype.name, array.shape, array.tobytes()) for name, array in named.items()}


def to_torch(array):
    torch = pytest.importorskip("torch")
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    data = torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, array.dtype.name))
    return data.reshape(array.shape).clone()


def from_torch(tensor):
    torch = pytest.importorskip("torch")
    name = str(tensor.dtype).removeprefix("torch.")
    data = bytes(tensor.detach().reshape(-1).clone().view(torch.uint8).numpy()) if tensor.numel() else b""
    return np.frombuffer(data, getattr(ml_dtypes, name, name)).reshape(tuple(tensor.shape))


def write_safetensors(folder, named=None, file="model.safetensors"):
    pytest.importorskip("safetensors.numpy").save_file(named or arrays(), folder / file, {"format": "pt"})
    return folder / file


def read_safetensors(file):
    return pytest.importorskip("safetensors.numpy").load_file(file)


def write_torch(folder, named=None, file="pytorch_model.bin"):
    state = OrderedDict((name, to_torch(array)) for name, array in (named or arrays(embed=ml_dtypes.bfloat16)).items())
    pytest.importorskip("torch").save(state, folder / file)
    return folder / file


def load_torch(file, **options):
    return pytest.importorskip("torch").load(file, weights_only=True, **options)


def read_torch(file):
    saved = load_torch(file)
    return {name: from_torch(tensor) for name, tensor in saved.get("model", saved).items()}


def write_training_state(folder):
    """As nanoGPT saves it, with a tied pair."""
    model = OrderedDict((name, to_torch(array)) for name, array in arrays().items())
    model["tied.weight"] = model["embed.weight"].detach()
    model._metadata = {"": {"version": 1}}
    moments = {0: {"exp_avg": to_torch(np.ones(5, np.float32))}}
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": [0]}]}
    root = {"model": model, "optimizer": optimizer, "model_args": MODEL_ARGS, "iter_num": 5, "config": {"n_layer": 12}}
    pytest.importorskip("torch").save(root, folder / "ckpt.pt")
    return folder / "ckpt.pt"


def write_shards(folder, write=write_safetensors, stem="model", suffix="safetensors"):
    named, weight_map = arrays(), {}
    for number, names in enumerate((list(named)[:3], list(named)[3:]), 1):
        file = write(folder, {name: named[name] for name in names}, f"{stem}-{number:05d}-of-00002.{suffix}")
        weight_map |= dict.fromkeys(names, file.name)
    index = {"metadata": {"total_size": sum(array.nbytes for array in named.values())}, "weight_map": weight_map}
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return folder / f"{stem}.{suffix}.index.json"


def read_shards(file):
    read = read_torch if ".bin" in file.name else read_safetensors
    weight_map = json.loads(file.read_bytes())["weight_map"]
    shards = {shard: read(file.parent / shard) for shard in set(weight_map.values())}
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def write_ftw(folder, named=None, shard_limit=8192):
    named = arrays(embed=ml_dtypes.bfloat16) if named is None else named
    return ftw.write(folder, named, shard_limit=shard_limit) / "freetoken_weight.json"


def read_ftw(file):
    reader = ftw.Reader(file.parent)
    return {name: reader.read(name) for name in reader.tensors}


def write_gguf(folder, **options):
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", **options)
    writer.add_block_count(2)
    writer.add_embedding_length(16)
    writer.add_quantization_version(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(["a", "\u00e9", ""])
    writer.add_array("llama.attention.head_count", [4, 2])
    writer.add_add_bos_token(True)
    for name, array in arrays().items():
        if name == "blk.0.mlp.weight":
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("[!.]*.gguf"))


def read_gguf(file):
    readers = map(pytest.importorskip("gguf").GGUFReader, sorted(file.parent.glob("[!.]*.gguf")))
    return {tensor.name: np.array(tensor.data) for reader in readers for tensor in reader.tensors}


def write_npz(folder, save=np.savez):
    save(folder / "model.npz", **arrays())
    return folder / "model.npz"


def read_npz(file):
    with np.load(file) as archive:
        return dict(archive)


# By name: what writes the sample into a folder and returns its main file, and what reads that.
SAMPLES = {
    "safetensors": (write_safetensors, read_safetensors),
    "shards": (write_shards, read_shards),
    "torch-shards": (lambda folder: write_shards(folder, write_torch, "pytorch_model", "bin"), read_shards),
    "ftw": (write_ftw, read_ftw),
    "ftw-one-shard": (lambda folder: write_ftw(folder, shard_limit=8 << 30), read_ftw),
    "gguf": (write_gguf, read_gguf),
    "gguf-split": (lambda folder: write_gguf(folder, split_max_tensors=3), read_gguf),
    "npz": (write_npz, read_npz),
    "npz-deflated": (lambda folder: write_npz(folder, np.savez_compressed), read_npz),
    "torch": (write_torch, read_torch),
    "torch-nested": (write_training_state, read_torch),
}


def make(sample, parent):
    folder = parent / "valid"
    folder.mkdir()
    return SAMPLES[sample][0](folder)


def changed(stored, build, parent):
    """A copy of the checkpoint with the changes that ``build`` gives. Returns its main file."""
    folder = parent / f"case-{len(list(parent.iterdir()))}" / "checkpoint"
    shutil.copytree(stored.folder, folder)
    for name, entry in build(folder).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        write_entry(folder / name, entry)
    return folder / stored.file.name


def cases(stored, groups, parent):
    """The rule's name, the edit and the main file of each case that can be built here."""
    for group in groups:
        for rule, edit in stored.edits(group):
            try:
                yield f"{group}/{rule.name}", edit, changed(stored, edit.build, parent)
            except CannotBuild:
                continue
