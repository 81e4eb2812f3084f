"""Each valid variant, container form and other content loads in the format's own reader."""

import json
from fnmatch import fnmatchcase

import checked_readers
import pytest
from case_runner import cases_of, copy_of, outcome, outcomes
from format_samples import SAMPLES, facts, from_torch, load_torch, make
from published_models import decoder

from pytest_ckptguard.formats.layout import Layout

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
    cases = cases_of(copy, "valid", "forms").values()
    chosen = [case for case in cases if case.group == "valid" or case.fault in own_forms]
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
    found = outcomes(copy, cases_of(copy, "valid").values(), read, tmp_path)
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

    cases = cases_of(copy, "contents").values()
    if name == "gguf":  # the package follows llama.cpp's newest types late
        known = pytest.importorskip("gguf").GGMLQuantizationType.__members__
        cases = [case for case in cases if case.fault != "quantised" or case.target in known]
    assert len(cases) > 25
    both = outcomes(copy, cases, lambda path: (set(read(path)), set(Layout.read(path).format.tensors)), tmp_path)
    for case, found in both.items():
        assert isinstance(found, tuple), f"{case}: {found!r}"
        assert found[0] == found[1], case


def test_the_text_variants_of_a_config_hold_the_same_values(sample, tmp_path):
    copy = sample("decoder")

    def read(path):
        return repr(
            sorted(
                item for item in json.loads((path / "config.json").read_bytes()).items() if "ckptguard" not in item[0]
            )
        )

    cases = [case for case in cases_of(copy, "valid").values() if case.target == "config.json"]
    assert set(outcomes(copy, cases, read, tmp_path).values()) == {outcome(copy, copy.write, read, tmp_path)}


def test_a_safetensors_file_as_a_torch_file_is_read_by_torch(sample, tmp_path):
    copy = sample("safetensors")
    case = cases_of(copy, "forms")["forms/other-container:pytorch_model.bin"]
    found = outcome(copy, case.write, lambda path: facts(SAMPLES["torch"][1](path / "pytorch_model.bin")), tmp_path)
    assert found == outcome(copy, copy.write, reader_of("safetensors", copy), tmp_path)
