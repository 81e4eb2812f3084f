"""Each valid variant, container form and other content loads in the format's own reader, and has a bug to catch."""

import glob
import json
import struct
import zipfile
from fnmatch import fnmatchcase
from itertools import pairwise

import pytest
from case_runner import cases_of, copy_of, outcome, outcomes
from formats import checked_readers
from formats.format_samples import SAMPLES, facts, from_torch, load_torch, make
from published_models import decoder

from pytest_ckptguard.errors import CannotBuild
from pytest_ckptguard.faults.table import faults_of
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.registry import known_formats

WEIGHTS = "model.safetensors"
# Forms that a reference reader does not take.
DECLINED = {"gguf": ["*/alignment-24:*"], "torch": ["*/pickle-protocol-4:*"]}


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    copies = {}

    def copy(name):
        if name not in copies:
            folder = tmp_path_factory.mktemp(name)
            copies[name] = copy_of(
                decoder(folder / "valid") if name == "decoder" else make(name, folder).parent, folder
            )
        return copies[name]

    return copy


def reader_of(name, copy):
    """The reference reader. That of safetensors for numpy has no float8, and torch is asked to map its files."""
    file = copy.layout.format.file.name
    if name == "safetensors":
        load_file = pytest.importorskip("safetensors.torch").load_file
        return lambda path: facts({key: from_torch(value) for key, value in load_file(path / file).items()})
    if name == "torch":
        return lambda path: facts(
            {key: from_torch(t) for key, t in load_torch(path / file, map_location="cpu").items()}
        )
    return lambda path: facts(SAMPLES[name][1](path / file))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("name", ["safetensors", "shards", "ftw", "gguf", "npz", "torch"])
def test_a_variant_or_a_form_of_the_container_holds_the_same_tensors(sample, name, tmp_path):
    copy = sample(name)
    read = reader_of(name, copy)
    own_forms = {rule.name for rule, _ in copy.layout.format.edits("forms")}
    cases = cases_of(copy, "valid", "forms", edition=2).values()
    chosen = [case for case in cases if case.group == "valid" or case.fault in own_forms]
    if name == "gguf":  # this sample's reader opens every name that ends so
        chosen = [case for case in chosen if case.fault != "system-files"]
    expected = outcome(copy, copy.write, read, tmp_path)
    for case, found in outcomes(copy, chosen, read, tmp_path).items():
        is_declined = any(fnmatchcase(case, pattern) for pattern in DECLINED.get(name, ()))
        assert found == expected or (is_declined and isinstance(found, Exception)), case


def test_a_variant_of_a_torch_file_keeps_its_promise_of_alignment(sample, tmp_path):
    torch = pytest.importorskip("torch")
    copy = sample("torch")

    def read(path):
        with torch.utils.serialization.config.patch({"load.calculate_storage_offsets": True}):
            return facts({name: from_torch(t) for name, t in load_torch(path / "pytorch_model.bin", mmap=True).items()})

    expected = outcome(copy, copy.write, read, tmp_path)
    found = outcomes(copy, cases_of(copy, "valid", edition=2).values(), read, tmp_path)
    assert [case for case, tensors in found.items() if tensors != expected] == []


@pytest.mark.parametrize("name", ["safetensors", "shards", "ftw", "gguf", "npz", "torch"])
def test_other_contents_are_read_as_they_were_written(sample, name, tmp_path):
    copy = sample(name)
    read = reader_of(name, copy)
    if name == "shards":  # numpy lacks float8, and the sample above has tried the shard's own reader on it

        def read(path):
            index = json.loads((path / f"{WEIGHTS}.index.json").read_bytes())["weight_map"]
            load_file = pytest.importorskip("safetensors.torch").load_file
            shards = {file: load_file(path / file) for file in set(index.values())}
            return {key: shards[file][key] for key, file in index.items()}

    elif name == "ftw":

        def read(path):
            return checked_readers.read_ftw(checked_readers.checks(), path / "freetoken_weight.json")

    cases = cases_of(copy, "contents", edition=2).values()
    assert len(cases) > 25
    both = outcomes(copy, cases, lambda path: (set(read(path)), set(Layout.read(path).format.tensors)), tmp_path)
    for case, found in both.items():
        assert isinstance(found, tuple), f"{case}: {found!r}"
        assert found[0] == found[1], case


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


# By sample and variant: what a careless reader takes for granted. It holds for the control, and not for the variant.
ASSUMPTIONS = {
    "decoder": {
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
        "empty-metadata": lambda path: json.loads(header_of(path)).get("__metadata__", {"format": "pt"})["format"] > "",
        "metadata-order": lambda path: next(iter(json.loads(header_of(path)))) == "__metadata__",
        "metadata-json": lambda path: header_of(path).count(b"{") == header_of(path).count(b"}"),
        "header-large": lambda path: len(header_of(path)) <= 2**20,
        "header-escapes": lambda path: b'"embed.weight"' in header_of(path),
        "length-like-pickle": lambda path: (path / WEIGHTS).read_bytes()[0] != 0x80,
        "header-leading-space": lambda path: header_of(path).startswith(b"{"),
        "header-newlines": lambda path: header_of(path).rstrip(b" ").endswith(b"}"),
        "null-metadata": lambda path: "x" not in json.loads(header_of(path)).get("__metadata__", {}),
        "unknown-field": lambda path: len(json.loads(header_of(path))["embed.weight"]) == 3,
    },
    "shards": {
        "index-utf8": lambda path: bool(next(path.glob("*.json")).read_text("cp1252")),
        "interleaved": has_layers_in_one_shard,
    },
    "ftw": {"large-limit": lambda path: index_of(path)["shard_limit"] < 2**32},
    "gguf": {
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
        "header-v3": lambda path: all(header[6] < 3 for header in npy_headers(path)),
        "header-key-order": lambda path: all(b"{'descr'" in header for header in npy_headers(path)),
        "header-spelling": lambda path: all(b"'shape': (" in header for header in npy_headers(path)),
        "header-long": lambda path: all(struct.unpack_from("<H", header, 8)[0] < 256 for header in npy_headers(path)),
        "all-fortran-order": lambda path: b"False" in npy_headers(path)[0],
        "archive-comment": lambda path: (path / "model.npz").read_bytes()[-22:].startswith(b"PK\5\6"),
    },
    "torch": {
        "strided": lambda path: all(1 in t.stride() for t in torch_tensors(path).values() if t.ndim),
        "deflated": lambda path: pickle_of(path) in (path / "pytorch_model.bin").read_bytes(),
        "saved-on-gpu": lambda path: b"cuda" not in pickle_of(path),
        "before-zip": lambda path: zipfile.is_zipfile(path / "pytorch_model.bin"),
        "pickle-protocol-4": lambda path: pickle_of(path).startswith(b"\x80\2"),
        "other-mapping": lambda path: type(torch_tensors(path)) is not dict,
        "parameters": lambda path: torch_tensors(path)["head.weight"].numpy().size > 0,
    },
}


def test_every_new_variant_has_its_assumption():
    formats = [known for known in known_formats() if known.edition == 1]
    rules = [rule for known in formats for group in ("valid", "forms") for rule in known.rules.get(group, ())]
    new = {rule.name for rule in (*faults_of("valid"), *rules) if rule.edition == 2}
    assert new == {variant for variants in ASSUMPTIONS.values() for variant in variants} | {"no-final-padding"}


@pytest.mark.parametrize(
    ("name", "variant"), [(name, variant) for name in ASSUMPTIONS for variant in ASSUMPTIONS[name]]
)
def test_a_variant_breaks_the_assumption_that_it_is_for(sample, name, variant, tmp_path):
    copy, holds = sample(name), ASSUMPTIONS[name][variant]
    (case,) = (case for case in cases_of(copy, "valid", "forms", edition=2).values() if case.fault == variant)
    found = outcome(copy, case.write, holds, tmp_path)
    if isinstance(found, CannotBuild):
        pytest.skip(str(found))
    assert outcome(copy, copy.write, holds, tmp_path) is True
    assert found is False or isinstance(found, KeyError | TypeError | UnicodeError | RuntimeError)


def test_the_text_variants_of_a_config_hold_the_same_values(sample, tmp_path):
    copy = sample("decoder")

    def read(path):
        return repr(sorted(item for item in json.loads(config_text(path)).items() if "ckptguard" not in item[0]))

    cases = [case for case in cases_of(copy, "valid", edition=2).values() if case.target == "config.json"]
    assert set(outcomes(copy, cases, read, tmp_path).values()) == {outcome(copy, copy.write, read, tmp_path)}


def test_a_safetensors_file_as_a_torch_file_is_read_by_torch(sample, tmp_path):
    copy = sample("safetensors")
    case = cases_of(copy, "forms", edition=2)["forms/other-container:pytorch_model.bin"]
    found = outcome(copy, case.write, lambda path: facts(SAMPLES["torch"][1](path / "pytorch_model.bin")), tmp_path)
    assert found == outcome(copy, copy.write, reader_of("safetensors", copy), tmp_path)
