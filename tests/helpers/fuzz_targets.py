"""What the fuzzer and the property test share: for each parser, a valid checkpoint and the files of it to replace."""

import io
import json
import tarfile
from pathlib import Path

import format_samples
import numpy as np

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


def _other_formats(folder):
    np.savez(folder / "model.npz", **_small())
    np.save(folder / "model.npy", np.ones(3))
    with tarfile.open(folder / "model.nemo", "w") as archive:
        member = tarfile.TarInfo("weights")
        member.size = 3
        archive.addfile(member, io.BytesIO(b"abc"))
    (folder / "model.onnx").write_bytes(b"\x08\x09\x3a\x03abc")
    (folder / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n\x02\x08\x08".ljust(64, b"\0"))
    return sorted(folder.iterdir())


# Each fills a folder, and returns the files to replace.
TARGETS = {
    "gguf": _gguf,
    "ftw": lambda folder: [format_samples.write_ftw(folder)],
    "other": _other_formats,
    "config": _configs,
    "safetensors": lambda folder: [format_samples.write_safetensors(folder, _small())],
    "index": lambda folder: [format_samples.write_shards(folder)],
}


def outcome(folder: Path, file: Path, data: bytes, strict: bool) -> str | None:
    """Validate ``folder`` with ``data`` in place of ``file``. Returns the message of a refusal."""
    valid = file.read_bytes()
    file.write_bytes(data)
    try:
        validate(folder, strict=strict)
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
