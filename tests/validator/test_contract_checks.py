import re

import pytest
from contract_samples import decoder, decoder_contract, refusal, unchecked, without

from pytest_ckptguard.validator import MalformedCheckpoint

CONTRACT = decoder_contract()
CONFIG, SHAPES = decoder()
UP = "model.layers.1.mlp.up_proj.weight"


def renamed(shapes, pattern, replacement):
    return {re.sub(pattern, replacement, name): shape for name, shape in shapes.items()}


def test_a_wrong_shape_is_told_with_both_sides():
    assert refusal(CONTRACT, CONFIG, {**SHAPES, UP: (29, 16)}) == (
        f"model.safetensors: {UP} has the shape (29, 16), "
        "but (intermediate_size, hidden_size) is (28, 16) in config.json"
    )


@pytest.mark.parametrize("name", SHAPES)
def test_each_tensor_is_needed_with_its_shape(name):
    assert f"{name} is missing" in refusal(CONTRACT, CONFIG, without(SHAPES, name))
    for shape in (SHAPES[name][1:], (*SHAPES[name], 1), (0, *SHAPES[name][1:])):
        assert f"{name} has the shape {shape}" in refusal(CONTRACT, CONFIG, {**SHAPES, name: shape})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "like all of model.layers.2, but num_hidden_layers is 3"),
        ({"num_hidden_layers": 10**15}, "like all of model.layers.2"),
        ({"num_hidden_layers": 1}, "is stored, but num_hidden_layers is 1"),
        ({"hidden_size": 17, "n_embd": 16}, "(vocab_size, hidden_size) is (37, 17)"),
        ({"hidden_size": 0}, "hidden_size is 0, but it must be at least 1"),
        ({"hidden_size": "16"}, 'hidden_size is "16", which is not a number'),
        ({"hidden_size": True}, "hidden_size is true, which is not a number"),
        ({"n_embd": 16.5}, "n_embd is 16.5, which is not a whole number"),
        ({"num_key_value_heads": 3}, "num_attention_heads is 4 and num_key_value_heads is 3"),
        ({"layer_types": ["full"]}, "with 1 entries, but num_hidden_layers is 2"),
        ({"layer_types": ["full", "other"]}, 'the contract does not know "other", only full, local'),
        ({"hidden_act": "silu2"}, 'the contract does not know "silu2", only gelu, silu'),
        ({"attention_bias": True}, "q_proj.bias is missing, but attention_bias is true"),
        ({"tie_word_embeddings": "false"}, "neither true nor false"),
        ({"model_type": "parrot2"}, 'model_type is "parrot2", and the contract does not know it, only parrot'),
        ({"model_type": "gannet", "architectures": None}, 'model_type is "gannet"'),
    ],
)
def test_a_config_that_is_proved_wrong_is_refused(changes, message):
    assert message in refusal(CONTRACT, {**CONFIG, **changes}, SHAPES)


def test_absent_and_null_fields_have_their_own_defaults():
    config, shapes = decoder(inner=64, groups=4)
    assert (
        unchecked(CONTRACT, {**without(config, "intermediate", "head_dim"), "num_key_value_heads": None}, shapes)
        == set()
    )
    assert "leaves intermediate_size to the default" in refusal(CONTRACT, without(CONFIG, "intermediate"), SHAPES)
    assert "num_key_value_heads is 8 by default" in refusal(CONTRACT, without(config, "num_key"), shapes)


@pytest.mark.parametrize(
    ("changes", "shapes"),
    [
        ({"hidden_size": 16.0, "model_type": None}, SHAPES),
        ({"tie_word_embeddings": True}, without(SHAPES, "lm_head")),
        ({"tie_word_embeddings": True}, without(SHAPES, "model.embed")),
        ({}, renamed(without(SHAPES, "lm_head"), "^model.", "")),
        ({}, renamed(SHAPES, "^", "model.")),
        ({}, renamed(SHAPES, "norm.weight", "norm.gamma")),
        ({}, {**SHAPES, "model.pooler.weight": (16, 16), "model.pooler.bias": (16,)}),
    ],
    ids=["float", "tied-head", "tied-embedding", "bare-body", "own-prefix", "old-names", "pooler"],
)
def test_another_form_of_the_model_is_checked_in_full(changes, shapes):
    assert unchecked(CONTRACT, {**CONFIG, **changes}, shapes) == set()
    norm = next(name for name in shapes if "input_layernorm" in name)
    assert norm in refusal(CONTRACT, {**CONFIG, **changes}, {**shapes, norm: (17,)})


def test_an_optional_module_is_whole_or_absent():
    assert "model.pooler.bias is missing" in refusal(CONTRACT, CONFIG, {**SHAPES, "model.pooler.weight": (16, 16)})


def test_a_tensor_under_an_unknown_flag_is_in_all_layers_or_in_none():
    config, shapes = decoder(attention_bias=True)
    del config["attention_bias"]
    assert unchecked(CONTRACT, config, shapes) == set()
    bias = "model.layers.1.self_attn.q_proj.bias"
    assert f"{bias} is missing" in refusal(CONTRACT, config, without(shapes, bias))


def test_an_extra_tensor_is_unchecked_and_excuses_nothing():
    buffers = {"model.position_ids": (1, 22), **{f"model.layers.{n}.self_attn.mask": (99, 99) for n in range(2)}}
    assert unchecked(CONTRACT, CONFIG, SHAPES | buffers) == buffers.keys()
    for name in (UP, "model.norm.weight"):
        assert f"{name} is missing" in refusal(CONTRACT, CONFIG, without(SHAPES, name) | buffers)


@pytest.mark.parametrize(
    "stored",
    [
        {"mlp.up_proj.qweight": (2, 28), "mlp.up_proj.scales": (1, 28)},
        {"mlp.up_proj.weight": (224, 1), "mlp.up_proj.weight.absmax": (7,)},
        {"mlp.up_proj.weight_g": (28, 1), "mlp.up_proj.weight_v": (28, 16)},
        {"mlp.gate_up_proj.weight": (56, 16)},
    ],
    ids=["packed", "flattened", "normalised", "fused"],
)
def test_a_tensor_in_a_form_that_the_contract_does_not_know_is_unchecked(stored):
    shapes = without(SHAPES, UP) | {f"model.layers.1.{name}": shape for name, shape in stored.items()}
    assert UP in unchecked(CONTRACT, CONFIG, shapes)
    assert "model.norm.weight" in refusal(CONTRACT, CONFIG, {**shapes, "model.norm.weight": (17,)})


def test_packed_integers_may_have_another_shape_only_in_a_quantised_model():
    shapes, dtypes = {**SHAPES, UP: (28, 8)}, {UP: "uint8"}
    assert unchecked(CONTRACT, {**CONFIG, "quantization_config": {"bits": 4}}, shapes, dtypes) == {UP, None}
    with pytest.raises(MalformedCheckpoint, match="up_proj"):
        unchecked(CONTRACT, CONFIG, shapes, dtypes)


@pytest.mark.parametrize("count", [100, None])
def test_a_long_list_is_checked_to_its_end_whether_or_not_the_config_counts_it(count):
    config, shapes = decoder(layers=100)
    config["num_hidden_layers"] = count
    assert unchecked(CONTRACT, config, shapes) == (set() if count else {None})
    for gone in ("model.layers.50.", "model.layers.99.mlp"):
        assert gone in refusal(CONTRACT, config, without(shapes, gone))


def test_prediction_layers_may_follow_those_that_are_counted():
    left = unchecked(CONTRACT, {**CONFIG, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}, SHAPES)
    assert left == {name for name in SHAPES if ".1." in name}


@pytest.mark.parametrize(
    "changes",
    [
        {"pruned_heads": {"1": [0]}},
        {"model_type": "macaw", "architectures": ["MacawModel"]},
        {"auto_map": {"AutoModel": "own.Model"}, "architectures": ["Model"]},
    ],
)
def test_a_model_that_the_contract_does_not_describe_is_unchecked(changes):
    assert unchecked(CONTRACT, {**CONFIG, **changes}, {**SHAPES, UP: (1, 1)}) == {None}


def test_another_model_type_with_other_names_is_refused():
    config = {**CONFIG, "model_type": "macaw", "architectures": ["MacawModel"]}
    assert "macaw" in refusal(CONTRACT, config, {"wte.weight": (37, 16)})


def test_experts_are_counted_in_each_layer_of_their_kind():
    fields = {"layers": {"type": "size"}, "experts": {"type": "size"}, "dense": {"type": "number"}}
    tensors = {
        "h.{i}.mlp.weight": {"shape": [4], "when": "i < dense"},
        "h.{i}.experts.{j}.weight": {"shape": ["i + 1"], "when": "i >= dense"},
    }
    model = {"fields": fields, "counts": {"h.{i}": "layers", "h.{i}.experts.{j}": "experts"}, "tensors": tensors}
    contract, config = {**CONTRACT, "models": {"a": model}}, {"layers": 3, "experts": 2, "dense": 1}
    shapes = {"h.0.mlp.weight": (4,), **{f"h.{i}.experts.{j}.weight": (i + 1,) for i in (1, 2) for j in (0, 1)}}
    assert unchecked(contract, config, shapes) == set()
    assert "h.2.experts.1.weight is missing" in refusal(contract, config, without(shapes, "h.2.experts.1"))
    assert "is stored, but experts is 1" in refusal(contract, {**config, "experts": 1}, shapes)
    assert "is missing" in refusal(contract, {**config, "layers": 10**12, "experts": 10**12}, shapes)
    assert "h.1.mlp.weight is missing" in refusal(contract, {**config, "dense": 2}, shapes)
