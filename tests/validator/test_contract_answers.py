"""When a model is valid under a contract, and when it is only unchecked."""

import re

import pytest
from contract_samples import answer, decoder, decoder_contract, info_of, without

from pytest_ckptguard.validator import MalformedCheckpoint, UnknownWord
from pytest_ckptguard.validator.contract import check_contract

CONTRACT = decoder_contract()
CONFIG, SHAPES = decoder()
UP = "model.layers.1.mlp.up_proj.weight"
MLX = {"format": "mlx"}


def contract_of(**model):
    return {"format": "ckptguard-contract", "version": 2, "models": {"a": model}}


def renamed(shapes, pattern, replacement):
    return {re.sub(pattern, replacement, name): shape for name, shape in shapes.items()}


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "state_dict.", "language_model."])
def test_a_foreign_prefix_is_named_and_hides_no_fault(prefix):
    assert answer(CONTRACT, CONFIG, renamed(SHAPES, "^", prefix)).startswith(
        f'unchecked: its names begin with "{prefix}"'
    )
    assert f"{prefix}{UP} is missing" in answer(CONTRACT, CONFIG, renamed(without(SHAPES, UP), "^", prefix))


def test_a_wrapper_around_each_layer_is_named():
    found = answer(CONTRACT, CONFIG, renamed(SHAPES, r"(\.\d\.)", r"\1_orig_mod."))
    assert found.startswith("unchecked")
    assert "_orig_mod." in found


def test_other_names_are_unchecked_if_they_may_hold_the_model():
    assert "such as weights_0" in answer(CONTRACT, CONFIG, {"weights_0": (4000,)})
    padded = {"lm_head.weight": (64, 16), "wte.weight": (64, 16), "h.0.weight": (4000,)}
    assert answer(CONTRACT, CONFIG, padded).startswith("unchecked")
    assert "embed_tokens.weight is missing" in answer(CONTRACT, CONFIG, {"v_head.weight": (1, 16)})


def test_a_part_under_other_wrappers_is_judged_and_only_that_of_a_tower_passes():
    roles = ["text.model.h.{i}.weight", "text.model.norm.weight", "tower.h.{i}.weight", "tower.norm.weight"]
    contract = contract_of(tensors={role: {"shape": [4]} for role in roles}, counts={"tower.h.{i}": 2})
    shapes = {role.format(i=number): (4,) for role in roles for number in range(2)}
    published = renamed(shapes, "^tower.", "tower.vision_model.")
    assert answer(contract, {}, published) == "valid"
    assert "tower.vision_model.h.1.weight is missing" in answer(
        contract, {}, without(published, "tower.vision_model.h.1")
    )
    moved = renamed(shapes, "^text.model.", "model.text.")
    assert answer(contract, {}, moved).startswith('unchecked: it has names that begin with "model.text.h."')
    assert "has the shape (5,)" in answer(contract, {}, moved | {"model.text.norm.weight": (5,)})


@pytest.mark.parametrize(
    "stacks",
    [
        {
            "switch_mlp.gate_proj.weight": (3, 6, 4),
            "switch_mlp.up_proj.weight": (3, 6, 4),
            "switch_mlp.down_proj.weight": (3, 4, 6),
        },
        {"experts.gate_up_proj": (3, 12, 4), "experts.down_proj": (3, 4, 6)},
    ],
    ids=["mlx", "transformers"],
)
def test_stacked_experts_are_judged(stacks):
    expert = "h.{i}.moe.experts.{j}"
    tensors = {f"{expert}.{name}.weight": {"shape": [4, 6] if name == "w2" else [6, 4]} for name in ("w1", "w2", "w3")}
    contract = contract_of(fields={"experts": {"type": "size"}}, counts={expert: "experts"}, tensors=tensors)
    shapes = {f"h.{layer}.moe.{name}": shape for layer in range(2) for name, shape in stacks.items()}
    assert answer(contract, {"experts": 3}, shapes) == "valid"
    assert "but (experts, " in answer(contract, {"experts": 4}, shapes)
    for name in shapes:
        assert f"{name} is missing" in answer(contract, {"experts": 3}, without(shapes, name))


def test_mlx_has_its_own_order_of_axes_and_drops_the_vision_tower():
    tensors = {"h.{i}.conv1d.weight": [8, 1, 4], "c.c_fc.weight": [2, 3], "up.weight": [2, 3], "visual.weight": [5]}
    contract = contract_of(tensors={name: {"shape": shape} for name, shape in tensors.items()})
    plain = {name.format(i=number): tuple(shape) for name, shape in tensors.items() for number in range(2)}
    turned = plain | {"h.0.conv1d.weight": (8, 4, 1), "h.1.conv1d.weight": (8, 4, 1)}
    assert answer(contract, {}, turned | {"c.c_fc.weight": (3, 2)}, metadata=MLX) == "valid"
    assert answer(contract, {}, turned).startswith("unchecked")
    assert answer(contract, {}, plain | {"h.1.conv1d.weight": (8, 4, 1)}).startswith("malformed")
    assert answer(contract, {}, turned | {"up.weight": (3, 2)}, metadata=MLX).startswith("malformed")
    assert answer(contract, {}, without(turned, "visual"), metadata=MLX).startswith("unchecked")
    assert answer(contract, {}, without(plain, "visual")).startswith("malformed")


@pytest.mark.parametrize(
    ("changes", "start"),
    [
        ({"num_hidden_layers": []}, "malformed: config.json: num_hidden_layers is []"),
        ({"num_hidden_layers": 1e308}, "malformed: model.safetensors: model.layers.2."),
        ({"hidden_size": 1e308}, "malformed: model.safetensors: model.embed_tokens.weight has the shape"),
        ({"num_hidden_layers": [2]}, "unchecked: the length of model.layers is not known"),
        ({"vocab_size": None}, "unchecked: model.embed_tokens.weight cannot be judged: its shape is not known"),
    ],
)
def test_a_size_that_cannot_be_used_is_no_pass(changes, start):
    assert answer(CONTRACT, CONFIG | changes, SHAPES).startswith(start)


def test_a_config_with_no_known_class_needs_some_head():
    heads = {name: {"shape": [4], "when": f"architectures[0] == '{name}'"} for name in ("lm", "score")}
    contract = contract_of(
        architectures=["lm", "score"],
        fields={"architectures": {"type": "list"}},
        prefix="model.",
        tensors={"model.w": {"shape": [4]}, **heads},
    )
    assert answer(contract, {}, {"model.w": (4,)}) == "malformed: model.safetensors: lm is missing"
    for whole in ({"model.w": (4,), "lm": (4,)}, {"model.w": (4,), "score": (4,)}, {"w": (4,)}):
        assert answer(contract, {}, whole) == "valid"
    for shapes in ({"model.w": (4,)}, {"model.w": (4,), "lm": (5,)}):
        assert answer(contract, {"architectures": ["other"]}, shapes).startswith("unchecked: lm cannot be judged")


@pytest.mark.parametrize("changes", [{"hidden_act": "new"}, {"layer_types": ["new"] * 2}, {"model_type": "new"}])
def test_an_unknown_word_has_an_error_of_its_own(changes):
    with pytest.raises(UnknownWord, match="the contract does not know"):
        check_contract(info_of(CONFIG | changes, SHAPES), CONTRACT)


def test_an_unknown_word_hides_no_other_fault():
    with pytest.raises(MalformedCheckpoint, match="is missing") as caught:
        check_contract(info_of(CONFIG | {"hidden_act": "new"}, without(SHAPES, UP)), CONTRACT)
    assert not isinstance(caught.value, UnknownWord)


def test_proposals_refuse_nothing():
    proposed = {"fields": {"width": {"type": "size"}}, "tensors": {"w": {"shape": ["width"]}}}
    alone = contract_of(model_types=["a"], proposed=proposed)
    for config, shapes in [({"width": 4}, {"w": (4,)}), ({"width": 4}, {"w": (5,)}), ({"width": "4"}, {})]:
        assert re.match("unchecked: .*`ckptguard learn --accept`", answer(alone, config, shapes))
    assert answer(alone, {"model_type": "b"}, {"w": (4,)}).startswith("unchecked")
    mixed = contract_of(tensors={"v": {"shape": [2]}}, proposed=proposed)
    assert answer(mixed, {"width": 4}, {"v": (2,), "w": (4,)}) == "valid"
    assert re.match(r"unchecked: .*w has the shape \(5,\)", answer(mixed, {"width": 4}, {"v": (2,), "w": (5,)}))
    assert answer(mixed, {"width": 4}, {"v": (3,), "w": (4,)}).startswith("malformed")


def test_only_the_lists_that_are_sets_may_have_another_order():
    contract = contract_of(assumes={"target_modules": [["q", "v"]], "blocks": [["a", "b"]]}, tensors={"w": {}})
    assert answer(contract, {"target_modules": ["v", "q"], "blocks": ["a", "b"]}, {"w": ()}) == "valid"
    assert answer(contract, {"target_modules": ["q", "v"], "blocks": ["b", "a"]}, {"w": ()}).startswith("unchecked")


def test_a_tensor_is_needed_wherever_its_partner_is():
    pair = {"h.{i}.A": "h.{i}.B", "h.{i}.B": "h.{i}.A"}
    contract = contract_of(tensors={name: {"required": False, "needed_with": other} for name, other in pair.items()})
    assert answer(contract, {}, {"h.1.A": (2,), "h.1.B": (2,)}) == "valid"
    assert "h.0.B is missing" in answer(contract, {}, {"h.0.A": (2,), "h.1.A": (2,), "h.1.B": (2,)})
