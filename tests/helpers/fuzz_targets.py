"""What the fuzzer and the property test share: for each parser, a valid checkpoint and the files of it to replace."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import format_samples
import numpy as np
import pytest

from pytest_ckptguard.validator import MalformedCheckpoint, validate

ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 4096, 1.0, float("nan"), 2**63 - 1, 2**63, 2**64, 10**4000),
    *("", ".", "..", "/", "a\0", "\ud800", "x" * 300, "F4", "experts_bank", "bank#L00001", "model.safetensors"),
    *([], {}, [[]], [0], [2**32, 2**32], ["a", "b"], {"": {}}, [{"path": ".."}]),
)
ODD_KEYS = ("__metadata__", "metadata", "total_size", "expert_bank_num_layers", "weight_map", "format", "", "\ud800")


def _small():
    return {"a": np.ones((2, 3), np.float32), "b": np.ones(4, np.float16), "c": np.ones((0, 2), np.int8)}


def _configs(folder):
    (folder / "unet").mkdir()
    format_samples.write_safetensors(folder / "unet", _small())
    documents = {
        "model_index.json": {"_class_name": "Pipeline", "unet": ["diffusers", "UNet"], "checker": [None, None]},
        "modules.json": [{"idx": 0, "path": "unet"}],
        "unet/config.json": {"_class_name": "UNet", "sizes": [1, 2], "eps": 1e-5},
        "tokenizer.json": {"model": {"vocab": {"a": 0}}},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return [folder / name for name in documents]


def _gguf(folder):
    format_samples.write_gguf(folder, split_max_tensors=5)
    return sorted(folder.iterdir())


def _pytorch(folder):
    """No checksum guards the pickle in the zip file, and the older format begins with its pickles."""
    torch = pytest.importorskip("torch")
    base = torch.ones(2, 3)
    root = {"model": OrderedDict(a=base, b=base[1], c=torch.nn.Parameter(base)), "rest": [(1.5, {2}), b"x", None]}
    torch.save(root | {"d": base.to(torch.float8_e5m2)}, folder / "zip.pt")
    for protocol in (1, 2, 4):
        torch.save(root, folder / f"old-{protocol}.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    return sorted(folder.iterdir())


def _onnx(folder):
    onnx = pytest.importorskip("onnx")
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in _small().items()]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Constant", [], ["d"], value=tensors[1])], "", [], [], tensors
    )
    onnx.save(onnx.helper.make_model(graph), folder / "model.onnx", save_as_external_data=True, size_threshold=50)
    return [folder / "model.onnx"]


def _other_formats(folder):
    np.savez(folder / "model.npz", **_small())
    np.savez_compressed(folder / "packed.npz", **_small())
    np.save(folder / "model.npy", np.ones(3))
    with tarfile.open(folder / "model.nemo", "w") as archive:
        member = tarfile.TarInfo("long/" * 25 + "model_weights.ckpt")
        member.size = 3
        archive.addfile(member, io.BytesIO(b"abc"))
    os.truncate(folder / "model.nemo", 2560)
    (folder / "packed.nemo").write_bytes(gzip.compress((folder / "model.nemo").read_bytes(), 0, mtime=0))
    (folder / "model.msgpack").write_bytes(b"\x82\xa1a\xc4\x03abc\xa1b\xdc\x00\x01\xcd\x01\x02")
    (folder / "model.tflite").write_bytes(struct.pack("<I4s8HiII", 24, b"TFL3", 14, 8, 0, 0, 0, 0, 4, 0, 16, 4, 0))
    (folder / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n\x02\x08\x08".ljust(64, b"\0"))
    (folder / "__0_0.distcp").write_bytes(b"\0\1")
    place = SimpleNamespace(relative_path="__0_0.distcp", offset=0, length=2)
    (folder / ".metadata").write_bytes(pickle.dumps(SimpleNamespace(storage_data={(1,): place})))
    return sorted(folder.iterdir())


# Each fills a folder, and returns the files to replace.
TARGETS = {
    "gguf": _gguf,
    "ftw": lambda folder: [format_samples.write_ftw(folder)],
    "pytorch": _pytorch,
    "onnx": _onnx,
    "other": _other_formats,
    "config": _configs,
    "safetensors": lambda folder: [format_samples.write_safetensors(folder, _small())],
    "index": lambda folder: [format_samples.write_shards(folder)],
}


def outcome(folder: Path, file: Path, data: bytes, strict: bool) -> str | None:
    """Validate the checkpoint with ``data`` in place of ``file``. Returns the message of a refusal."""
    valid = file.read_bytes()
    file.write_bytes(data)
    try:
        # In the folder, a whole copy would stand in for a file of weights, and would be read for nothing.
        validate(folder if file.suffix == ".json" else file, strict=strict)
    except MalformedCheckpoint as error:
        return str(error)
    finally:
        file.write_bytes(valid)
    return None


def with_odd_json(data: bytes, random) -> bytes | None:
    """JSON, or a safetensors file, with one value changed: random bytes seldom get past the JSON parser."""
    length = int.from_bytes(data[:8], "little")
    is_framed = 0 < length <= len(data) - 8
    try:
        document = json.loads(data[8 : 8 + length] if is_framed else data)
        text = json.dumps(_changed(document, random)).encode()
    except (ValueError, RecursionError):
        return None
    return len(text).to_bytes(8, "little") + text + data[8 + length :] if is_framed else text


def _changed(value, random):
    if not isinstance(value, dict | list) or not value or random.random() < 0.1:
        return random.choice(ODD_VALUES)
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    choice = random.random()
    if choice < 0.1:
        del value[key]
    elif choice < 0.2 and isinstance(value, dict):
        value[random.choice(ODD_KEYS)] = random.choice((value[key], *ODD_VALUES))
    elif choice < 0.2:
        value.append(value[key])
    else:
        value[key] = _changed(value[key], random)
    return value
