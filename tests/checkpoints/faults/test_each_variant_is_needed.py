"""Each valid variant, container form and other content catches a reader that takes one thing for granted."""

import glob
import gzip
import io
import json
import math
import os
import pickle
import re
import struct
import tarfile
import zipfile
import zlib
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import yaml
from adapter_samples import CONFIG, WRITERS
from case_runner import cases_of, copy_of, outcome, outcomes
from format_samples import SAMPLES, load_torch, make, write_gguf, write_safetensors
from published_models import DECODER, decoder

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.table import faults_of
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.registry import known_formats

WEIGHTS = "model.safetensors"


def header_of(path):
    data = (path / WEIGHTS).read_bytes()
    return data[8 : 8 + int.from_bytes(data[:8], "little")]


def gguf_layout(path):
    """Where the header ends, and the reader."""
    reader = pytest.importorskip("gguf").GGUFReader(path / "model.gguf")
    last = reader.tensors[-1].field
    return int(last.offset) + sum(part.nbytes for part in last.parts), reader


def gguf_values(path):
    return [field for name, field in gguf_layout(path)[1].fields.items() if not name.startswith("GGUF.")]


def aligns_to_32(path):
    end, reader = gguf_layout(path)
    return end + -end % 32 == int(reader.data_offset)


def always_pads(path):
    end, reader = gguf_layout(path)
    return end + 32 - end % 32 == int(reader.data_offset)


def follows_the_last_tensor(path):
    tensors = gguf_layout(path)[1].tensors
    return all(b.data_offset - a.data_offset - a.n_bytes < 32 for a, b in pairwise(tensors))


def npy_headers(path):
    with zipfile.ZipFile(path / "model.npz") as archive:
        return [archive.read(name).partition(b"}")[0] for name in archive.namelist()]


def pickle_of(path):
    with zipfile.ZipFile(path / "pytorch_model.bin") as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))


def torch_tensors(path):
    return load_torch(path / "pytorch_model.bin", map_location="cpu")


def config_text(path):
    return (path / "config.json").read_text("utf-8")


def index_of(path):
    return json.loads(next(path.glob("*.json")).read_bytes())


def has_layers_in_one_shard(path):
    return len({file for name, file in index_of(path)["weight_map"].items() if name.startswith("blk.1.")}) == 1


def is_sorted(values):
    return all(first <= second for first, second in pairwise(values))


def entries_of(path):
    return {name: entry for name, entry in json.loads(header_of(path)).items() if name != "__metadata__"}


def shards_under(path, entry):
    start, end = entry["global_off"], entry["global_off"] + entry["nbytes"]
    return 1 + sum(start < shard["global_off"] < end for shard in index_of(path)["shards"])


def torch_members(path):
    with zipfile.ZipFile(path / "pytorch_model.bin") as archive:
        return {info.filename: info for info in archive.infolist()}


def storage_offsets(path):
    data = (path / "pytorch_model.bin").read_bytes()
    starts = [info.header_offset for name, info in torch_members(path).items() if "/data/" in name]
    return [start + 30 + sum(struct.unpack_from("<HH", data, start + 26)) for start in starts]


def dcp_metadata(path):
    return pickle.loads((path / ".metadata").read_bytes())


def chunks_of(path):
    return [item.chunks for item in dcp_metadata(path).state_dict_metadata.values() if hasattr(item, "chunks")]


def dcp_items(path):
    for place in dcp_metadata(path).storage_data.values():
        yield load_torch(io.BytesIO((path / place.relative_path).read_bytes()[place.offset :][: place.length]))


def nemo_tar(path):
    return gzip.decompress((path / "tiny.nemo").read_bytes())


def nemo_members(path):
    with tarfile.open(path / "tiny.nemo") as archive:
        return {info.name: info for info in archive}


def nemo_config(path):
    with tarfile.open(path / "tiny.nemo") as archive:
        return archive.extractfile("./model_config.yaml").read()


def onnx_model(path):
    return pytest.importorskip("onnx").load(path / "model.onnx", load_external_data=False)


def initializers(path):
    return onnx_model(path).graph.initializer


def external_keys(path):
    return [
        {each.key: each.value for each in proto.external_data} for proto in initializers(path) if proto.external_data
    ]


def has_only_known_fields(path):
    model = onnx_model(path)
    model.DiscardUnknownFields()
    return model == onnx_model(path)


# By sample and variant: what a careless reader takes for granted. It holds for the control, and not for the variant.
ASSUMPTIONS = {
    "decoder": {
        "hub-links": lambda path: (path / WEIGHTS).resolve().suffix == ".safetensors",
        "read-only": lambda path: os.access(path / WEIGHTS, os.W_OK),
        "odd-path": lambda path: f"load {path}".split() == ["load", str(path)] and str(path).isascii(),
        "unrelated-files": lambda path: all(file.suffix in (".json", ".safetensors") for file in path.iterdir()),
        "config-key-order": lambda path: next(iter(json.loads(config_text(path)))) == "model_type",
        "config-whitespace": lambda path: '"hidden_size": 16' in config_text(path),
        "config-unknown-key": lambda path: json.loads(config_text(path)).keys() <= DECODER.keys(),
        "glob-path": lambda path: bool(glob.glob(f"{path}/*.safetensors")),
        "special-path": lambda path: str(path).format("x") == str(path).partition("#")[0],
        "dotted-path": lambda path: ".gguf" not in str(path),
        "linked-folder": lambda path: (path / WEIGHTS).resolve().is_relative_to(path.parent.resolve() / path.name),
        "system-files": lambda path: len(list(path.glob("*.safetensors"))) == 1,
        "download-files": lambda path: sum(".safetensors" in file.name for file in path.rglob("*")) == 1,
        "config-utf8": lambda path: bool((path / "config.json").read_text("cp1252")),
        "config-escapes": lambda path: '"hidden_size"' in config_text(path),
        "config-decoys": lambda path: config_text(path).partition('"hidden_size": ')[2].startswith("16"),
        "config-exponents": lambda path: pytest.importorskip("yaml").safe_load(config_text(path))["rope_theta"] == 1e4,
    },
    "safetensors": {
        "header-key-order": lambda path: is_sorted(entry["data_offsets"] for entry in entries_of(path).values()),
        "header-whitespace": lambda path: b'"dtype":"' in header_of(path),
        "header-padded": lambda path: len(header_of(path)) - len(header_of(path).rstrip()) < 8,
        "header-unaligned": lambda path: len(header_of(path)) % 8 == 0,
        "extra-metadata": lambda path: json.loads(header_of(path))["__metadata__"] == {"format": "pt"},
        "no-metadata": lambda path: "__metadata__" in json.loads(header_of(path)),
        "data-order": lambda path: is_sorted(
            name for name, entry in entries_of(path).items() if entry["dtype"] == "F32"
        ),
        "empty-metadata": lambda path: json.loads(header_of(path)).get("__metadata__", {"format": "pt"})["format"] > "",
        "metadata-order": lambda path: next(iter(json.loads(header_of(path)))) == "__metadata__",
        "metadata-json": lambda path: header_of(path).count(b"{") == header_of(path).count(b"}"),
        "header-large": lambda path: len(header_of(path)) <= 2**20,
        "header-escapes": lambda path: b'"embed.weight"' in header_of(path),
        "length-like-pickle": lambda path: (path / WEIGHTS).read_bytes()[0] != 0x80,
        "header-leading-space": lambda path: header_of(path).startswith(b"{"),
        "header-newlines": lambda path: header_of(path).rstrip(b" ").endswith(b"}"),
        "null-metadata": lambda path: "x" not in json.loads(header_of(path)).get("__metadata__", {}),
        "header-duplicate-key": lambda path: all(
            header_of(path).count(f'"{name}"'.encode()) < 2 for name in entries_of(path)
        ),
        "unknown-field": lambda path: len(json.loads(header_of(path))["embed.weight"]) == 3,
    },
    "shards": {
        "index-key-order": lambda path: next(iter(index_of(path))) == "metadata",
        "index-whitespace": lambda path: b'"weight_map": {' in next(path.glob("*.json")).read_bytes(),
        "index-metadata": lambda path: all(type(value) is int for value in index_of(path)["metadata"].values()),
        "resharded": lambda path: (path / "model-00002-of-00002.safetensors").exists(),
        "index-utf8": lambda path: bool(next(path.glob("*.json")).read_text("cp1252")),
        "interleaved": has_layers_in_one_shard,
    },
    "ftw": {
        "index-key-order": lambda path: next(iter(index_of(path))) == "format",
        "index-whitespace": lambda path: b"\r" not in (path / "freetoken_weight.json").read_bytes(),
        "index-utf8": lambda path: bool((path / "freetoken_weight.json").read_text("cp1252")),
        "index-metadata": lambda path: not any(isinstance(value, dict) for value in index_of(path).values()),
        "shard-order": lambda path: is_sorted(shard["global_off"] for shard in index_of(path)["shards"]),
        "tensor-order": lambda path: is_sorted(entry["global_off"] for entry in index_of(path)["tensors"]),
        "spanning-tensor": lambda path: all(shards_under(path, entry) <= 2 for entry in index_of(path)["tensors"]),
        "one-shard": lambda path: index_of(path)["shards"][1]["global_off"] > 0,
        "linked-shard": lambda path: all(file.resolve().parent == path.resolve() for file in path.iterdir()),
        "data-order": lambda path: index_of(path)["tensors"][0]["name"] == "embed.weight",
        "empty-first": lambda path: index_of(path)["tensors"][0]["nbytes"] > 0,
        "empty-second": lambda path: index_of(path)["tensors"][1]["nbytes"] > 0,
        "empty-last": lambda path: all(
            entry["global_off"] < index_of(path)["total_bytes"] for entry in index_of(path)["tensors"]
        ),
        "large-limit": lambda path: index_of(path)["shard_limit"] < 2**32,
    },
    "gguf": {
        "version-2": lambda path: (path / "model.gguf").read_bytes()[4] == 3,
        "alignment-64": lambda path: gguf_layout(path)[1].alignment == 32,
        "extra-metadata": lambda path: all(
            field.name.startswith(("general.", "llama.", "tokenizer.")) for field in gguf_values(path)
        ),
        "header-key-order": lambda path: gguf_values(path)[0].name == "general.architecture",
        "no-final-padding": lambda path: (path / "model.gguf").stat().st_size % 32 == 0,
        "alignment-64-padded": aligns_to_32,
        "alignment-24": lambda path: b"alignment\4\0\0\0\x18" not in (path / "model.gguf").read_bytes(),
        "alignment-4096": follows_the_last_tensor,
        "data-gaps": follows_the_last_tensor,
        "header-aligned": always_pads,
        "value-types": lambda path: all(field.types[0] < 10 for field in gguf_values(path)),
        "array-types": lambda path: all(field.types[-1] < 10 for field in gguf_values(path)),
        "nested-array": lambda path: all(len(field.types) < 3 for field in gguf_values(path)),
        "empty-values": lambda path: all(field.data for field in gguf_values(path)),
        "long-values": lambda path: gguf_layout(path)[0] <= 2**20,
        "tensor-order": lambda path: gguf_layout(path)[1].tensors[0].name == "embed.weight",
    },
    "npz": {
        "compression": lambda path: (path / "model.npz").read_bytes().count(b"NUMPY") == len(npy_headers(path)),
        "member-order": lambda path: next(iter(SAMPLES["npz"][1](path / "model.npz"))) == "embed.weight",
        "fortran-order": lambda path: all(b"False" in header for header in npy_headers(path)),
        "header-v2": lambda path: all(header[6] == 1 for header in npy_headers(path)),
        "header-v3": lambda path: all(header[6] < 3 for header in npy_headers(path)),
        "header-key-order": lambda path: all(b"{'descr'" in header for header in npy_headers(path)),
        "header-spelling": lambda path: all(b"'shape': (" in header for header in npy_headers(path)),
        "header-long": lambda path: all(struct.unpack_from("<H", header, 8)[0] < 256 for header in npy_headers(path)),
        "all-fortran-order": lambda path: b"False" in npy_headers(path)[0],
        "archive-comment": lambda path: (path / "model.npz").read_bytes()[-22:].startswith(b"PK\5\6"),
    },
    "torch": {
        "rezipped": lambda path: all(offset % 64 == 0 for offset in storage_offsets(path)),
        "no-byteorder": lambda path: any(name.endswith("/byteorder") for name in torch_members(path)),
        "top-folder": lambda path: "pytorch_model/data.pkl" in torch_members(path),
        "shared-storage": lambda path: all(tensor.storage_offset() == 0 for tensor in torch_tensors(path).values()),
        "not-contiguous": lambda path: all(tensor.is_contiguous() for tensor in torch_tensors(path).values()),
        "strided": lambda path: all(1 in t.stride() for t in torch_tensors(path).values() if t.ndim),
        "deflated": lambda path: pickle_of(path) in (path / "pytorch_model.bin").read_bytes(),
        "saved-on-gpu": lambda path: b"cuda" not in pickle_of(path),
        "before-zip": lambda path: zipfile.is_zipfile(path / "pytorch_model.bin"),
        "pickle-protocol-4": lambda path: pickle_of(path).startswith(b"\x80\2"),
        "other-mapping": lambda path: type(torch_tensors(path)) is not dict,
        "parameters": lambda path: torch_tensors(path)["head.weight"].numpy().size > 0,
        "attributes": lambda path: b"_rebuild_from_type" not in pickle_of(path),
    },
    "dcp": {
        "two-ranks": lambda path: all(len(chunks) == 1 for chunks in chunks_of(path)),
        "chunk-grid": lambda path: not any(any(chunk.offsets[1:]) for chunks in chunks_of(path) for chunk in chunks),
        "empty-chunk": lambda path: all(all(chunk.sizes) for chunks in chunks_of(path) for chunk in chunks),
        "not-contiguous": lambda path: all(item.is_contiguous() for item in dcp_items(path) if hasattr(item, "shape")),
        "file-for-each": lambda path: all(file.stat().st_size for file in path.glob("*.distcp")),
        "item-order": lambda path: next(iter(dcp_metadata(path).state_dict_metadata)).startswith("model."),
        "older-metadata": lambda path: "storage_meta" in vars(dcp_metadata(path)),
    },
    "nemo-gzip": {
        "compression": lambda path: (path / "tiny.nemo").read_bytes().startswith(b"\x1f\x8b"),
        "gzip-streams": lambda path: zlib.decompress((path / "tiny.nemo").read_bytes(), 31) == nemo_tar(path),
        "member-order": lambda path: is_sorted(name for name in nemo_members(path) if "model_" in name),
        "member-prefix": lambda path: "./model_config.yaml" in nemo_members(path),
        "more-members": lambda path: all(len(name) <= 100 and name.isascii() for name in nemo_members(path)),
        "macos-members": lambda path: sum(name.endswith(".ckpt") for name in nemo_members(path)) == 1,
        "pax-headers": lambda path: all(set(info.pax_headers) <= {"mtime"} for info in nemo_members(path).values()),
        "gnu-format": lambda path: nemo_tar(path)[257:263] == b"ustar\0",
        "yaml-key-order": lambda path: nemo_config(path).startswith(b"hidden_size"),
        "yaml-flow-style": lambda path: b"\nvocab_size: 37" in nemo_config(path),
        "yaml-comments": lambda path: nemo_config(path).isascii() and b"\r" not in nemo_config(path),
        "yaml-unknown-key": lambda path: yaml.safe_load(nemo_config(path)).keys() <= {"target", *CONFIG},
    },
    "onnx": {
        "data-inline": lambda path: bool(external_keys(path)),
        "data-mixed": lambda path: all(
            proto.external_data for proto in initializers(path) if len(proto.dims) == 2 and proto.name != "spare"
        ),
        "data-file-each": lambda path: len({keys["location"] for keys in external_keys(path)}) == 1,
        "data-in-folder": lambda path: all(
            (path / Path(keys["location"]).name).exists() for keys in external_keys(path)
        ),
        "data-page-aligned": lambda path: int(external_keys(path)[0]["offset"]) == 0,
        "data-unaligned": lambda path: all(int(keys["offset"]) % 4 == 0 for keys in external_keys(path)),
        "data-keys-absent": lambda path: all({"offset", "length"} <= keys.keys() for keys in external_keys(path)),
        "data-checksum": lambda path: all(len(keys) == 3 for keys in external_keys(path)),
        "value-lists": lambda path: all(proto.raw_data or proto.external_data for proto in initializers(path)),
        "initializer-order": lambda path: all(next(iter(keys)) == "location" for keys in external_keys(path)),
        "optional-fields": lambda path: all(
            bool(proto.external_data) == proto.HasField("data_location") for proto in initializers(path)
        ),
        "field-order": lambda path: (path / "model.onnx").read_bytes().startswith(b"\x08"),
        "packed-dims": lambda path: b"\x08\x25\x08\x10" in (path / "model.onnx").read_bytes(),  # the embedding's
        "unknown-field": has_only_known_fields,
    },
    "onnx-inline": {"external-data": lambda path: all(proto.raw_data for proto in initializers(path))},
}
# Another variant catches every reader that one of these does. They stay, as they show a cause in its plainest form.
MILDER = {
    "decoder": "config-exponents config-key-order config-unknown-key download-files linked-folder odd-path "
    "unrelated-files",
    "safetensors": "data-order extra-metadata header-padded header-whitespace",
    "ftw": "empty-last",
    "gguf": "alignment-4096 alignment-64 alignment-64-padded array-types data-gaps extra-metadata header-aligned",
    "npz": "fortran-order header-key-order header-v2",
    "torch": "not-contiguous rezipped shared-storage",
    "dcp": "two-ranks",
    "nemo-gzip": "gzip-streams pax-headers yaml-comments yaml-flow-style yaml-key-order yaml-unknown-key",
    "onnx": "data-checksum data-inline data-keys-absent data-mixed data-page-aligned data-unaligned",
}


def of_tensors(holds):
    return lambda path: holds(Layout.read(path).format.tensors)


# The same for the group `contents`. These hold for a control of any format that has only plain matrices.
CONTENTS = {
    "dtype": of_tensors(lambda tensors: all(t.type_name == "float32" for t in tensors.values())),
    "shape": of_tensors(lambda tensors: all(len(t.shape) == 2 for t in tensors.values())),
    "empty-tensor": of_tensors(lambda tensors: all(t.size for t in tensors.values())),
    "odd-name": of_tensors(lambda tensors: all(re.fullmatch(r"[a-z][a-z.]{,40}", name) for name in tensors)),
    "not-finite": of_tensors(lambda tensors: all(np.isfinite(t.array()).all() for t in tensors.values())),
    "many-tensors": of_tensors(lambda tensors: len(tensors) < 256),
    "one-tensor": of_tensors(lambda tensors: len(tensors) > 1),
    "only-empty": of_tensors(lambda tensors: sum(t.nbytes for t in tensors.values()) > 0),
    "no-tensors": of_tensors(bool),
}
OWN_CONTENTS = {
    "ftw": {
        "default-limit": lambda path: index_of(path)["shard_limit"] < 2**32,
        "other-kind": lambda path: all(
            entry["kind"] in ("weight", "experts_bank") for entry in index_of(path)["tensors"]
        ),
        "flat-bank": lambda path: all(
            "#L" in entry["name"] or entry["kind"] == "weight" for entry in index_of(path)["tensors"]
        ),
        "bank-per-layer": lambda path: all("#" not in entry["name"] for entry in index_of(path)["tensors"]),
    },
    "gguf": {
        "quantised": lambda path: all(
            t.tensor_type.name in ("F32", "F16", "Q8_0") for t in gguf_layout(path)[1].tensors
        )
    },
    "onnx": {
        "types-raw": lambda path: all(proto.data_type in (1, 7) for proto in initializers(path)),
        "types-listed": lambda path: not any(proto.int32_data for proto in initializers(path)),
        "types-4-bit": lambda path: all(
            len(proto.raw_data) >= math.prod(proto.dims) for proto in initializers(path) if proto.raw_data
        ),
        "edge-shapes": lambda path: all(0 < len(proto.dims) <= 8 and all(proto.dims) for proto in initializers(path)),
        "strings": lambda path: not any(proto.string_data for proto in initializers(path)),
        "sparse": lambda path: not onnx_model(path).graph.sparse_initializer,
    },
}


def write_padded_gguf(folder):
    """Its last tensor does not fill a block of the alignment."""
    draft = Checkpoint.read(write_gguf(folder))
    draft.tensors["last.bias"] = np.ones(3, np.float32)
    draft.write(folder)


PLAIN = {"embed.weight": np.ones((5, 3), np.float32), "head.weight": np.zeros((5, 3), np.float32)}
OWN_WRITERS = WRITERS | {
    "gguf": write_padded_gguf,
    "decoder": decoder,
    "plain": lambda folder: write_safetensors(folder, PLAIN),
}
SAMPLE_OF_FORMAT = {
    **{"safetensors": "safetensors", "Hugging Face shard index": "shards", "FTW": "ftw", "GGUF": "gguf"},
    **{"NumPy .npz": "npz", "PyTorch zip": "torch", "torch.distributed.checkpoint": "dcp", "NeMo": "nemo-gzip"},
    "ONNX": "onnx",
}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name not in OWN_WRITERS:
            return make(name, folder).parent
        OWN_WRITERS[name](folder)
        return folder

    return write


def assumptions_broken(valid, assumptions, groups, tmp_path):
    """By case: the assumptions that do not hold for it. All hold for the valid checkpoint."""

    def broken(path):
        return {name for name, holds in assumptions.items() if not holds_for(holds, path)}

    copy = copy_of(valid, tmp_path)
    cases = [case for case in cases_of(copy, *groups).values() if case.fault in assumptions and not is_namesake(case)]
    assert {case.fault for case in cases} == assumptions.keys()
    assert outcome(copy, copy.write, broken, tmp_path) == set()
    return outcomes(copy, cases, broken, tmp_path)


def is_namesake(case):
    """A form of the model has the name of a variant of the index."""
    return (case.group, case.fault) == ("forms", "index-metadata")


def holds_for(holds, path):
    try:
        return holds(path)
    except Exception:  # a careless reader may fail in any way, but must take the valid checkpoint
        return False


def fault_of(case_id):
    return case_id.partition("/")[2].partition(":")[0]


def names(known, *groups):
    return {rule.name for group in groups for rule in known.rules.get(group, ())}


def test_every_variant_and_every_form_of_a_container_has_its_careless_reader():
    """The forms of a model are each held to a buggy loader in test_real_loader_bugs.py."""
    assert ASSUMPTIONS["decoder"].keys() == {variant.name for variant in faults_of("valid")} - {"second-load"}
    for known in known_formats():
        name = SAMPLE_OF_FORMAT.get(known.name)
        inline = ASSUMPTIONS["onnx-inline"] if name == "onnx" else {}
        assert names(known, "valid", "forms") == {*ASSUMPTIONS.get(name, ()), *inline}, known.name
        assert names(known, "contents") - CONTENTS.keys() == {*OWN_CONTENTS.get(name, ())}, known.name


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_each_variant_catches_its_reader_and_only_the_milder_ones_have_a_stand_in(sample, name, tmp_path):
    found = assumptions_broken(sample(name), ASSUMPTIONS[name], ("valid", "forms"), tmp_path)
    assert [case for case, broken in found.items() if fault_of(case) not in broken] == []
    # A form stands in for nothing, since a loader may decline it.
    variants = {fault_of(case): broken for case, broken in found.items() if case.startswith("valid/")}
    caught = {fault_of(case): broken for case, broken in found.items()}
    milder = {one for one in caught for other in variants.keys() - {one} if caught[one] <= variants[other]}
    assert milder <= set(MILDER.get(name, "").split()), " ".join(sorted(milder))


@pytest.mark.parametrize("name", ["plain", *OWN_CONTENTS])
def test_other_contents_catch_the_reader_that_they_are_for(sample, name, tmp_path):
    found = assumptions_broken(sample(name), OWN_CONTENTS.get(name, CONTENTS), ("contents",), tmp_path)
    missed = {case for case, broken in found.items() if fault_of(case) not in broken}
    assert missed <= {"contents/dtype:float32", "contents/quantised:Q8_0"}
