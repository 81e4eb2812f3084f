"""Which files of a checkpoint a contract is applied to."""

import json
import math
import warnings

import pytest
from contract_samples import decoder, decoder_contract, without

from pytest_ckptguard.validator import MalformedCheckpoint, UncheckedWarning, validate

CONTRACT = decoder_contract()
CONFIG, SHAPES = decoder()
UP = "model.layers.1.mlp.up_proj.weight"
WRONG = {**SHAPES, UP: (29, 16)}
FIRST, SECOND = without(SHAPES, "model.layers.1"), {name: SHAPES[name] for name in SHAPES if ".1." in name}


def write(folder, files):
    """Write each config, and each safetensors file from its shapes."""
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(exist_ok=True)
        if name.endswith(".json"):
            file.write_text(json.dumps(content))
            continue
        header, size = {}, 0
        for tensor, shape in content.items():
            header[tensor] = {"dtype": "F16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
            size += 2 * math.prod(shape)
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    return folder


def answer(path, contract=CONTRACT, strict=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            status = validate(path, contract, strict).status
        except MalformedCheckpoint as error:
            return f"malformed: {error}"
    assert [warning.category for warning in caught] == [UncheckedWarning] * (status == "unchecked")
    return ": ".join([status, *(str(warning.message) for warning in caught)])


def at(config, **changes):
    return {**CONTRACT, "models": {"a": {**CONTRACT["models"]["parrot"], "config": config, **changes}}}


@pytest.mark.parametrize(
    ("files", "start"),
    [
        ({"weights.00": FIRST, "weights.01": SECOND}, "valid"),
        ({"weights.00": FIRST, "weights.01": SECOND | {UP: (1,)}}, f"malformed: weights.01.safetensors: {UP}"),
        ({"weights.00": FIRST}, "malformed"),
        ({"model": FIRST, "model-rest": SECOND}, "valid"),
        ({"model": SHAPES, "model.mtp": {"model.layers.2.input_layernorm.weight": (16,)}}, "valid"),
        ({"model": without(SHAPES, "model.norm"), "value_head": {"v_head.weight": (1, 16)}}, "malformed"),
        ({"model": WRONG, "model.fp16": SHAPES}, f"malformed: model.safetensors: {UP}"),
        ({"model": SHAPES, "model.fp16": WRONG}, "valid"),
        ({"one": WRONG, "two": SHAPES}, "unchecked: one.safetensors"),
        ({"one": WRONG, "two": WRONG}, "malformed"),
        ({"rank0": {**SHAPES, UP: (14, 16)}, "rank1": {**SHAPES, UP: (14, 16)}}, "unchecked"),
    ],
)
def test_the_model_is_found_among_the_files_of_a_folder(files, start, tmp_path):
    write(tmp_path, {"config.json": CONFIG, **{f"{stem}.safetensors": shapes for stem, shapes in files.items()}})
    assert answer(tmp_path).startswith(start)


@pytest.mark.parametrize(("stem", "start"), [("model", "valid"), ("part", "malformed: model.safetensors.index.json")])
def test_a_file_that_the_index_leaves_out_counts_only_where_a_loader_finds_it(stem, start, tmp_path):
    index = {"weight_map": dict.fromkeys(FIRST, f"{stem}-a.safetensors")}
    write(tmp_path, {"config.json": CONFIG, "model.safetensors.index.json": index})
    write(tmp_path, {f"{stem}-a.safetensors": FIRST, f"{stem}-b.safetensors": SECOND})
    assert answer(tmp_path).startswith(start)


def test_a_spare_that_breaks_the_contract_is_named_and_strict_refuses_it(tmp_path):
    write(tmp_path, {"config.json": CONFIG, "model.safetensors": SHAPES, "model.fp16.safetensors": WRONG})
    assert [UP in each.reason for each in validate(tmp_path, CONTRACT).unchecked] == [True]
    assert answer(tmp_path, strict=True).startswith(f"malformed: model.fp16.safetensors: {UP}")


@pytest.mark.parametrize(
    ("name", "shapes", "start"),
    [
        ("model", SHAPES, "valid"),
        ("model", WRONG, f"malformed: model.safetensors: {UP}"),
        ("value_head", {"v_head.weight": (1, 16)}, "unchecked"),
        ("part-0", FIRST, "unchecked"),
    ],
)
def test_a_file_is_judged_by_the_config_beside_it(name, shapes, start, tmp_path):
    write(tmp_path, {"config.json": CONFIG, f"{name}.safetensors": shapes})
    assert answer(tmp_path / f"{name}.safetensors").startswith(start)


def test_only_a_folder_must_have_the_config(tmp_path):
    write(tmp_path, {"model.safetensors": SHAPES})
    assert answer(tmp_path).startswith("malformed: config.json: the file is absent")
    assert answer(tmp_path / "model.safetensors").endswith("the contract needs config.json, and none lies beside it")


def test_each_model_in_a_subfolder_is_judged(tmp_path):
    write(tmp_path, {"base/config.json": CONFIG, "base/model.safetensors": SHAPES})
    assert answer(tmp_path) == "valid"
    write(tmp_path, {"audio/config.json": {"model_type": "other"}, "audio/model.safetensors": {"w": (2,)}})
    assert answer(tmp_path).startswith("unchecked: audio/model.safetensors")
    write(tmp_path, {"chat/config.json": CONFIG, "chat/model.safetensors": WRONG})
    assert answer(tmp_path).startswith("malformed: chat/model.safetensors")


def test_a_component_is_judged_when_it_is_given_by_itself(tmp_path):
    contract = at("unet/config.json", model_types=[], assumes={"_class_name": ["UNet"]})
    write(tmp_path, {"config.json": CONFIG | {"_class_name": "UNet"}, "model.safetensors": WRONG})
    assert UP in answer(tmp_path, contract)
    write(tmp_path, {"config.json": {"_class_name": "VAE", "hidden_size": "any"}})
    assert answer(tmp_path, contract).startswith("unchecked")


def test_a_component_of_the_contract_that_is_absent_is_unchecked(tmp_path):
    models = {name: at(f"{name}/config.json")["models"].popitem()[1] for name in ("unet", "vae")}
    write(tmp_path, {"vae/config.json": CONFIG, "vae/model.safetensors": SHAPES})
    assert answer(tmp_path, CONTRACT | {"models": models}).startswith("unchecked: unet")
    write(tmp_path, {"unet/config.json": CONFIG, "unet/model.safetensors": SHAPES})
    assert answer(tmp_path, CONTRACT | {"models": models}) == "valid"


def test_an_adapter_beside_the_config_of_its_base_model_is_unchecked(tmp_path):
    adapter = {f"base_model.model.{UP.removesuffix('weight')}lora_A.weight": (2, 16)}
    write(tmp_path, {"config.json": CONFIG, "adapter_config.json": {"r": 2}, "adapter_model.safetensors": adapter})
    assert answer(tmp_path).startswith("unchecked")


def test_the_model_is_found_among_gguf_files(tmp_path):
    gguf, numpy = pytest.importorskip("gguf"), pytest.importorskip("numpy")

    def write_gguf(name, architecture, *tensors):
        writer = gguf.GGUFWriter(tmp_path / name, architecture)
        writer.add_uint32(f"{architecture}.width", 8)
        for tensor in tensors:
            writer.add_tensor(tensor, numpy.zeros(8, numpy.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    model = {"config": "gguf", "model_types": ["tiny"], "fields": {"width": {"type": "size"}}}
    tensors = {"a": {"shape": ["width"]}, "b": {"shape": [1, "width"]}, "c": {}}  # GGUF need not store a leading 1
    contract = {**CONTRACT, "models": {"a": {**model, "tensors": tensors}}}
    write_gguf("a-draft.gguf", "other", "x")
    write_gguf("tiny.gguf", "tiny", *"abc")
    assert answer(tmp_path, contract) == "valid"
    write_gguf("tiny.gguf", "tiny", *"ab")
    assert answer(tmp_path, contract) == "malformed: tiny.gguf: c is missing"
