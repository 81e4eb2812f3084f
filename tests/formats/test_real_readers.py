"""What the package calls well-formed opens in readers that it does not use, with the tensors that it should have."""

import json

import ml_dtypes
import numpy as np
import pytest
from format_samples import (
    MODEL_ARGS,
    SAMPLES,
    cases,
    changed,
    facts,
    from_torch,
    load_torch,
    make,
    read_shards,
    to_torch,
    write_torch,
)

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.sharded import reshard
from pytest_ckptguard.formats.tensor import Tensor

NORM, MLP = "blk.1.norm.weight", "blk.1.mlp.weight"


def stored_and_read(sample, tmp_path):
    file = make(sample, tmp_path)
    return Layout.read(file.parent).format, SAMPLES[sample][1]


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_package_reads_what_the_library_does(sample, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    assert facts(Checkpoint.read(stored.folder).tensors) == facts(read(stored.file))


@pytest.mark.parametrize("sample", SAMPLES)
def test_every_variant_has_other_bytes_and_the_same_tensors(sample, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    expected, valid_files = facts(read(stored.file)), files_of(stored.folder)
    variants = list(cases(stored, ["valid"], tmp_path))
    assert len(variants) > 3
    for name, _, file in variants:
        assert files_of(file.parent) != valid_files, name
        assert facts(read(file)) == facts(Checkpoint.read(file.parent).tensors) == expected, name


def files_of(folder):
    return {path.name: (path.is_symlink(), path.read_bytes()) for path in folder.iterdir()}


@pytest.mark.parametrize("sample", ["safetensors", "shards", "ftw", "gguf", "npz", "torch"])
def test_every_variant_is_made(sample, tmp_path):
    stored, _ = stored_and_read(sample, tmp_path)
    assert {rule.name for rule, _ in stored.edits("valid")} >= {rule.name for rule in stored.rules["valid"]}


@pytest.mark.parametrize("sample", SAMPLES)
def test_altered_tensors_are_in_a_sound_container(sample, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    old = stored.tensors
    for tensors in (
        {**old, MLP: old[MLP].resized((29, 96))},
        {**old, MLP: old[MLP].resized((0, 96))},
        {**old, MLP: old[MLP].resized((96, 28, 1))},
        {**old, NORM: old[NORM].resized(())},
        {**old, NORM: Tensor.of(np.arange(16, dtype=np.int32))},
        {**old, "more": Tensor.of(np.ones((3, 5), np.float32))},
        {name: tensor for name, tensor in old.items() if not name.startswith("blk.1.")},
        {name: tensor for name, tensor in old.items() if name != "embed.weight"},
    ):
        file = changed(stored, lambda _, tensors=tensors: stored.encode(tensors, stored.config), tmp_path)
        expected = facts({name: tensor.array() for name, tensor in tensors.items()})
        assert facts(read(file)) == facts(Checkpoint.read(file.parent).tensors) == expected


@pytest.mark.parametrize("sample", ["shards", "ftw", "gguf-split"])
def test_files_that_a_change_does_not_reach_are_left_alone(sample, tmp_path):
    stored, _ = stored_and_read(sample, tmp_path)
    tensors = {**stored.tensors, NORM: Tensor.of(np.zeros(16, np.float32))}
    assert len(stored.files) > 2
    assert len(stored.encode(tensors, stored.config).keys() - {"freetoken_weight.json"}) == 1


def test_an_index_keeps_its_total_right(tmp_path):
    draft = Checkpoint.read(make("shards", tmp_path).parent)
    del draft.tensors[MLP]
    index = json.loads((draft.write(tmp_path / "out") / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in draft.tensors.values())


@pytest.mark.parametrize("sample", ["gguf", "gguf-split"])
@pytest.mark.parametrize(
    ("key", "value", "types"),
    [
        ("llama.block_count", 3, "UINT32"),
        ("llama.block_count", -2, "INT32"),
        ("llama.block_count", 2**40, "UINT64"),
        ("llama.block_count", "2", "STRING"),
        ("llama.block_count", True, "BOOL"),
        ("llama.attention.layer_norm_rms_epsilon", 1, "FLOAT32"),
        ("llama.attention.head_count", [4, 2, 2], "ARRAY INT32"),
        ("tokenizer.ggml.tokens", ["x"], "ARRAY STRING"),
        ("general.alignment", 128, "UINT32"),
    ],
)
def test_gguf_metadata_is_the_config_and_keeps_its_types(sample, key, value, types, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    file = changed(stored, lambda _: stored.encode(stored.tensors, {**stored.config, key: value}), tmp_path)
    field = pytest.importorskip("gguf").GGUFReader(file).fields[key]
    assert (field.contents(), [kind.name for kind in field.types]) == (value, types.split())
    assert Checkpoint.read(file).config == {**stored.config, key: value}
    assert facts(read(file)) == facts(read(stored.file))


def test_gguf_has_no_case_that_breaks_the_container_or_changes_nothing(tmp_path):
    stored, _ = stored_and_read("gguf", tmp_path)
    shapes = {(29, 96): True, (28, 97): False, (28, 128): True, (1, 28, 96): False, (2, 1, 1, 28, 96): False}
    name = "blk.0.mlp.weight"
    assert {shape: stored.can_store(name, stored.tensors[name].resized(shape)) for shape in shapes} == shapes


def test_a_training_state_keeps_all_that_is_not_changed(tmp_path):
    stored, _ = stored_and_read("torch-nested", tmp_path)
    assert stored.config == MODEL_ARGS
    tensors = {name: tensor for name, tensor in stored.tensors.items() if name != NORM}
    saved = load_torch(changed(stored, lambda _: stored.encode(tensors, {**MODEL_ARGS, "n_layer": 3}), tmp_path))
    assert (saved["model_args"]["n_layer"], saved["config"], saved["iter_num"]) == (3, {"n_layer": 12}, 5)
    assert saved["optimizer"]["state"][0]["exp_avg"].tolist() == [1] * 5
    assert saved["model"]._metadata == {"": {"version": 1}}
    assert saved["model"]["tied.weight"].data_ptr() == saved["model"]["embed.weight"].data_ptr()
    assert NORM in stored.root["model"]
    assert NORM not in saved["model"]


def test_torch_variants_load_when_mapped_and_keep_parameters(tmp_path):
    torch = pytest.importorskip("torch")
    (tmp_path / "valid").mkdir()
    named = {name: torch.nn.Parameter(torch.arange(15.0).reshape(3, 5) + at) for at, name in enumerate("ab")}
    torch.save(named, tmp_path / "valid" / "model.pt")
    variants = list(cases(Layout.read(tmp_path / "valid").format, ["valid"], tmp_path))
    assert len(variants) >= 5
    for variant, _, file in variants:
        for name, tensor in load_torch(file, mmap=True).items():
            assert (type(tensor), tensor.requires_grad) == (torch.nn.Parameter, True), variant
            assert torch.equal(tensor, named[name]), variant


@pytest.mark.parametrize("sample", ["safetensors", "torch"])
def test_a_single_file_is_resharded(sample, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    folder = changed(stored, lambda _: reshard(stored), tmp_path).parent
    assert len(list(folder.glob("*-0000?-of-00002.*"))) == 2
    assert not (folder / stored.file.name).exists()
    assert facts(read_shards(Layout.read(folder).format.file)) == facts(read(stored.file))


@pytest.mark.parametrize("sample", ["shards", "ftw", "gguf", "npz", "torch-nested"])
def test_other_formats_are_not_resharded(sample, tmp_path):
    assert reshard(stored_and_read(sample, tmp_path)[0]) is None


def test_transformers_loads_every_form_of_a_sharded_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 28, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    expected = {name: from_torch(tensor) for name, tensor in model.state_dict().items()}
    model.save_pretrained(tmp_path / "shards", max_shard_size=10_000)
    model.save_pretrained(tmp_path / "single")
    model.config.save_pretrained(tmp_path / "bin")
    write_torch(tmp_path / "bin", expected)
    shards, *singles = (Layout.read(tmp_path / name).format for name in ("shards", "single", "bin"))
    files = [file for _, _, file in cases(shards, ["valid"], tmp_path)]
    files += [changed(single, lambda _, single=single: reshard(single), tmp_path) for single in singles]
    assert len(shards.files) > 3
    assert len(files) > 10

    def load(folder):
        loaded, info = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
        return facts({name: from_torch(tensor) for name, tensor in loaded.state_dict().items()}), info

    for file in files:
        found, info = load(file.parent)
        assert (found, any(info.values())) == (facts(expected), False), file
    draft = Checkpoint.read(shards.folder)
    del draft.tensors["model.norm.weight"]
    assert set(load(draft.write(tmp_path / "edited"))[1]["missing_keys"]) == {"model.norm.weight"}


def odd_arrays():
    """Every bit pattern of the narrow types, NaNs with payloads among them."""
    patterns = np.arange(2**16, dtype="<u2")
    return {
        "bfloat16": patterns.view(ml_dtypes.bfloat16).reshape(128, 512),
        "e4m3": patterns[:256].astype(np.uint8).view(ml_dtypes.float8_e4m3fn),
        "e5m2": patterns[:256].astype(np.uint8).view(ml_dtypes.float8_e5m2),
        "scalar": np.array(-0.0, ml_dtypes.bfloat16),
        "empty": np.empty((2, 0, 3), ml_dtypes.float8_e5m2),
        "mask": np.array([True, False]),
    }


def test_odd_types_survive_in_safetensors_byte_for_byte(tmp_path):
    pytest.importorskip("torch")
    library = pytest.importorskip("safetensors.torch")
    library.save_file({name: to_torch(array) for name, array in odd_arrays().items()}, tmp_path / "odd.safetensors")
    draft = Checkpoint.read(tmp_path / "odd.safetensors")
    assert facts(draft.tensors) == facts(odd_arrays())
    assert draft.write(tmp_path / "out").read_bytes() == (tmp_path / "odd.safetensors").read_bytes()


@pytest.mark.parametrize("sample", ["ftw", "torch", "torch-nested"])
def test_odd_types_survive_in_other_formats(sample, tmp_path):
    stored, read = stored_and_read(sample, tmp_path)
    draft = Checkpoint.read(stored.folder)
    draft.tensors = odd_arrays()
    folder = draft.write(tmp_path / "out")
    assert facts(read(folder / stored.file.name)) == facts(Checkpoint.read(folder).tensors) == facts(odd_arrays())
