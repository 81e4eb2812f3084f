"""Contracts are judged on what ``save_pretrained`` writes for configs that they were not learned from."""

import functools
import json
import re
import tempfile
from pathlib import Path

import pytest
from contract_samples import answer, decoder, learned_from, refusal, unchecked, without

from pytest_ckptguard.formats.from_transformers import save_tiny_model
from pytest_ckptguard.learn.edits import accept
from pytest_ckptguard.validator import validate
from pytest_ckptguard.validator.contract import as_contract

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CROSS_ATTENTION = {"is_decoder": True, "add_cross_attention": True}
RESNET = {"hidden_sizes": [16, 32], "depths": [1, 2]}
WAV2VEC2 = {"conv_dim": [8, 12], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16}


def saved(model_type, **overrides):
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder), model_type, overrides)
        info = validate(folder)
    return info.configs["config.json"], {name: tensor.shape for name, tensor in info.tensors.items()}


@functools.cache
def contract_of(model_type):
    return learned_from(saved(model_type), use_transformers=True).document


def test_formulas_conditions_and_defaults_are_the_models_own():
    model = contract_of("gpt2")["models"]["gpt2"]
    assert model["tensors"]["transformer.h.{i}.attn.c_attn.weight"] == {"shape": ["n_embd", "3 * n_embd"]}
    assert model["tensors"]["transformer.h.{i}.ln_cross_attn.bias"]["when"] == "add_cross_attention"
    assert model["tensors"]["lm_head.weight"]["tied_to"] == {"transformer.wte.weight": "tie_word_embeddings"}
    assert model["fields"]["n_inner"]["default"] == "4 * n_embd"
    assert model["rules"] == ["n_embd % n_head == 0"]
    assert model["counts"] == {"transformer.h.{i}": "n_layer"}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", {"n_inner": None, "n_layer": 1, "tie_word_embeddings": False, "add_cross_attention": True}),
        ("bert", {"architectures": ["BertModel"], "hidden_size": 40, "type_vocab_size": 1}),
        ("bert", {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate("abcde"))}),
        ("deepseek_v2", {"q_lora_rank": None, "first_k_dense_replace": 2, "n_shared_experts": 3}),
        ("deepseek_v2", {"first_k_dense_replace": 0, "num_hidden_layers": 1, "n_routed_experts": 11}),
    ],
)
def test_another_config_is_accepted_and_each_damage_to_it_is_refused(model_type, overrides):
    contract, (config, shapes) = as_contract(contract_of(model_type)), saved(model_type, **overrides)
    assert unchecked(contract, config, shapes) == set()
    for name, shape in shapes.items():
        assert name in refusal(contract, config, {**shapes, name: (*shape[:-1], shape[-1] + 1)})
        assert name in refusal(contract, config, {other: shapes[other] for other in shapes if other != name})
    layers = "n_layer" if model_type == "gpt2" else "num_hidden_layers"
    assert layers in refusal(contract, {**config, layers: config[layers] + 1}, shapes)


def test_a_decoders_body_is_unchecked_without_the_untied_head_of_its_class():
    config, shapes = saved("gpt2")
    bare = {name.removeprefix("transformer."): shape for name, shape in without(shapes, "lm_head").items()}
    assert answer(contract_of("gpt2"), config | {"tie_word_embeddings": True}, bare) == "valid"
    assert "all of lm_head is absent" in answer(contract_of("gpt2"), config | {"tie_word_embeddings": False}, bare)


def test_a_model_that_is_nested_under_the_name_of_its_prefix_is_unchecked(tmp_path):
    torch = pytest.importorskip("torch")
    config, shapes = saved("gpt2")
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save({"transformer": {name: torch.zeros(shapes[name]) for name in shapes}}, tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="its names begin with"):
        assert validate(tmp_path, contract_of("gpt2")).status == "unchecked"


def test_the_forms_of_older_checkpoints_are_accepted():
    config, shapes = saved("bert")
    old = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): s for name, s in shapes.items()}
    bare = {name.removeprefix("bert."): shape for name, shape in without(shapes, "cls.").items()}
    for form in (old, bare):
        assert unchecked(contract_of("bert"), without(config, "tie_", "add_cross", "is_decoder"), form) == set()


@pytest.mark.parametrize(
    ("model_type", "overrides", "absent", "start"),
    [
        ("bert", {}, "cls.", "unchecked: all of cls is absent"),
        ("bert", {"architectures": ["BertModel"]}, "pooler.", "valid"),
        ("bert", {"architectures": ["BertModel"], **CROSS_ATTENTION}, "crossattention", "malformed"),
        ("t5", {}, "decoder.", "unchecked: all of decoder is absent"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "decoder.", "valid"),
        ("t5", {"architectures": ["T5ForTokenClassification"]}, ".block.", "unchecked"),
    ],
)
def test_a_whole_part_may_be_absent_only_from_a_class_that_does_without_it(model_type, overrides, absent, start):
    config, shapes = saved(model_type, **overrides)
    rest = {name: shape for name, shape in shapes.items() if absent not in name}
    assert answer(contract_of(model_type), config, rest).startswith(start)


@pytest.mark.parametrize(
    ("model_type", "sample", "other"),
    [
        ("resnet", {**RESNET, "embedding_size": 8}, {**RESNET, "embedding_size": 16}),
        ("qwen2_moe", {}, {"hidden_size": 48}),
        ("wav2vec2", {**WAV2VEC2, "num_hidden_layers": 2}, {**WAV2VEC2, "num_hidden_layers": 3}),
    ],
)
def test_what_holds_by_chance_in_the_sample_is_no_rule(model_type, sample, other):
    contract = learned_from(saved(model_type, **sample), use_transformers=True).document
    assert answer(contract, *saved(model_type, **other)) == "valid"


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "silu_"},
        {"rope_scaling": {"type": "yarn_"}},
        {"rms_norm_eps": -1.0},
        {"num_experts_per_tok": 99},
        {"intermediate_size": 28.5},
    ],
)
def test_a_value_that_no_reader_takes_is_refused(changes):
    config, shapes = saved("deepseek_v2")
    assert next(iter(changes)) in refusal(contract_of("deepseek_v2"), config | changes, shapes)


def test_a_known_class_under_another_type_and_other_names_is_learned():
    def repackaged(**overrides):
        config, shapes = saved("gpt2", **overrides)
        shapes = {re.sub(r"^transformer\.", "speech.lm.", name): shape for name, shape in shapes.items()}
        return {**config, "model_type": "talker"}, {**shapes, "speech.gate.weight": (config["n_embd"],)}

    contract = learned_from(repackaged(), use_transformers=True).document
    config, shapes = repackaged(n_embd=48, n_inner=None, n_layer=1)
    proved, guessed = "speech.lm.h.0.attn.c_attn.bias", "speech.gate.weight"
    assert unchecked(contract, config, shapes) == {guessed}
    assert f"{proved} is missing" in refusal(contract, config, without(shapes, proved))
    assert unchecked(contract, config, without(shapes, guessed)) == {None}
    assert f"{guessed} is missing" in refusal(accept(contract).document, config, without(shapes, guessed))
    assert "50257" not in json.dumps(contract), "the defaults of transformers' own type do not hold for another"


def test_a_tie_is_kept_where_the_samples_have_a_longer_prefix():
    config, shapes = saved("llama")
    shapes = {re.sub(r"^model\.", "model.language_model.", name): shape for name, shape in shapes.items()}
    contract = as_contract(learned_from((config, shapes), use_transformers=True).document)
    assert unchecked(contract, {**config, "tie_word_embeddings": True}, without(shapes, "lm_head")) == set()
    assert "lm_head.weight is missing" in refusal(contract, config, without(shapes, "lm_head"))


def test_the_names_that_a_model_was_published_under_are_held_to_the_contract():
    config, shapes = saved("llava", text_config={"num_hidden_layers": 1}, vision_config={"num_hidden_layers": 1})
    contract = as_contract(learned_from((config, shapes), use_transformers=True).document)
    bare = {name.replace("vision_model.", ""): shape for name, shape in shapes.items()}
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): shape for name, shape in bare.items()}
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(**config))
    in_memory = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    for form in (published, in_memory):
        assert unchecked(contract, config, form) == set()
        name = next(name for name in form if "vision_tower" in name and "fc1.weight" in name)
        assert name in refusal(contract, config, form | {name: (1, 1)})


def test_roles_under_names_of_the_checkpoints_own_keep_their_proved_shapes():
    def repackaged(**overrides):
        config, shapes = saved("llama", **overrides)
        for layer in range(config["num_hidden_layers"]):
            parts = [shapes.pop(f"model.layers.{layer}.self_attn.{part}_proj.weight") for part in "qkv"]
            shapes[f"model.layers.{layer}.wqkv.weight"] = (sum(rows for rows, _ in parts), parts[0][1])
        return config, {name.replace("mlp.down_proj", "w2"): shape for name, shape in shapes.items()}

    contract = as_contract(learned_from(repackaged(), use_transformers=True).document)
    config, shapes = repackaged(num_key_value_heads=1, intermediate_size=50)
    assert unchecked(contract, config, shapes) == set()
    for name in ("model.layers.1.wqkv.weight", "model.layers.1.w2.weight"):
        assert name in refusal(contract, config, shapes | {name: (1, 1)})


def test_a_type_that_this_version_lacks_is_named_with_the_version():
    learned = learned_from(decoder(), use_transformers=True)
    assert f"transformers {transformers.__version__} does not have parrot" in learned.notes[0]
    assert "tensors" not in learned.document["models"]["parrot"]
