"""Which siblings a checkpoint gets, how they are written, and how they are cached."""

import json
import sys

import numpy as np
import pytest
from option_runs import judged_options, named, needs_transformers, options_plan
from small_decoder import Runtime, valid_checkpoint

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.options import cache
from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.formats.tensor import dtype_named

pytestmark = needs_transformers


def written(tmp_path, valid, name):
    case = next(case for case in options_plan(tmp_path, valid).cases if case.id == f"options/{name}")
    folder = tmp_path / name.partition(":")[0]
    folder.mkdir()
    return case.write(folder)


def test_a_sibling_keeps_the_other_files_and_the_dtype_and_drops_a_spare_copy(tmp_path):
    checkpoint = valid_checkpoint("llama")
    checkpoint.tensors = {name: array.astype(dtype_named("bfloat16")) for name, array in checkpoint.tensors.items()}
    valid = checkpoint.write(tmp_path / "valid")
    (valid / "tokenizer.json").write_text("{}")
    (valid / "model.fp16.safetensors").write_bytes((valid / "model.safetensors").read_bytes())
    path = written(tmp_path, valid, "mlp_bias:true")
    assert {file.name for file in path.iterdir()} == {"config.json", "model.safetensors", "tokenizer.json"}
    sibling = Checkpoint.read(path)
    assert sibling.config == {**checkpoint.config, "mlp_bias": True}
    assert {array.dtype.name for array in sibling.tensors.values()} == {"bfloat16"}
    control = Checkpoint.read(written(tmp_path, valid, "control")).tensors
    assert control.keys() == checkpoint.tensors.keys()
    assert all(np.array_equal(array, sibling.tensors[name]) for name, array in control.items())


@pytest.mark.parametrize(
    ("family", "key", "absent"),
    [("llama", "rope_scaling", "rope_parameters"), ("gemma2", "rope_parameters", "rope_scaling")],
)
def test_rope_keeps_the_spelling_of_the_users_config(tmp_path, family, key, absent):
    config = json.loads((written(tmp_path, valid_checkpoint(family), "rope_type:yarn") / "config.json").read_text())
    assert absent not in config
    assert config[key]["rope_type"] == "yarn"
    assert config[key]["factor"] * config[key]["original_max_position_embeddings"] == config["max_position_embeddings"]


def test_proportional_rope_has_its_factor_in_the_block_of_the_older_spelling_too(tmp_path):
    path = written(tmp_path, valid_checkpoint("llama"), "rope_type:proportional")
    assert json.loads((path / "config.json").read_text())["rope_scaling"]["partial_rotary_factor"] < 1


@pytest.mark.parametrize("model_type", ["llama", "glm4"])
def test_every_sibling_turns_whole_pairs(tmp_path, model_type):
    cases = options_plan(tmp_path, Checkpoint.from_transformers(model_type, num_hidden_layers=1, head_dim=12)).cases
    configs = [case.expected.sibling.config for case in cases]
    turned = {config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1) for config in configs}
    assert 6 in turned
    assert [size for size in turned if size % 2] == []


def test_routing_by_groups_is_found_though_it_needs_more_experts_and_a_fixed_epsilon_is_allowed_for(tmp_path):
    cases = options_plan(tmp_path, Checkpoint.from_transformers("deepseek_v3", num_hidden_layers=2)).cases
    siblings = {case.fault: case.expected.sibling for case in cases}
    assert {"n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "mscale_all_dim"} <= siblings.keys()
    assert [field for field, sibling in siblings.items() if sibling.slack] == ["rms_norm_eps"]


def test_no_sibling_has_a_sliding_layer_without_a_window(tmp_path):
    cases = options_plan(tmp_path, Checkpoint.from_transformers("qwen2_moe", num_hidden_layers=2)).cases
    configs = [case.expected.sibling.config for case in cases]
    assert {config["sliding_window"] for config in configs if "sliding_attention" in config["layer_types"]} == {5}


def test_a_stated_rotary_dim_agrees_with_the_factor_in_every_sibling(tmp_path):
    valid = Checkpoint.from_transformers("minimax_m2", num_hidden_layers=1, head_dim=8)
    valid.config["rotary_dim"] = 8
    valid.config["rope_parameters"]["partial_rotary_factor"] = 1.0
    configs = [case.expected.sibling.config for case in options_plan(tmp_path, valid).cases]
    sizes = {(c["rotary_dim"], c["head_dim"] * c["rope_parameters"]["partial_rotary_factor"]) for c in configs}
    assert {(8, 8), (4, 4)} <= sizes
    assert [pair for pair in sizes if pair[0] != pair[1]] == []


def test_a_head_that_turns_one_value_gets_its_rope_options_on_a_larger_one(tmp_path):
    valid = Checkpoint.from_transformers("gpt_neox", num_hidden_layers=1, hidden_size=16, num_attention_heads=4)
    siblings = options_plan(tmp_path, valid).cases[0].expected.siblings
    configs = [each.config for each in siblings.members if each.field == "rope_type"]
    shares = [(c["rope_parameters"]["partial_rotary_factor"], c["num_attention_heads"]) for c in configs]
    assert {16 // heads * share % 2 for share, heads in shares} == {0}
    assert "rope_type:llama3" in {*siblings.faint, *(each.name for each in siblings.members)}


def test_a_field_is_varied_under_its_other_name_and_a_switch_agrees_with_every_layer(tmp_path):
    configs = {
        case.fault: case.expected.sibling.config
        for case in options_plan(tmp_path, valid_checkpoint("qwen3_moe", max_window_layers=48)).cases
    }
    assert "num_experts" in configs
    assert configs["sliding_window"]["max_window_layers"] == 0


def test_an_encoder_with_the_heads_of_its_pretraining_has_siblings(tmp_path):
    valid = Checkpoint.from_transformers("bert", architectures=["BertForPreTraining"], num_hidden_layers=1)
    assert "hidden_act" in {case.fault for case in options_plan(tmp_path, valid).cases}


def test_a_large_model_gets_tiny_siblings_with_its_whole_vocabulary(tmp_path):
    valid = valid_checkpoint("llama", hidden_size=512, intermediate_size=1024, num_hidden_layers=6, vocab_size=1500)
    sibling = Checkpoint.read(written(tmp_path, valid, "control"))
    assert sibling.tensors["model.embed_tokens.weight"].shape == (1500, 64)
    judged = judged_options(tmp_path, valid, Runtime(ignores=("hidden_act",)))
    assert named(judged, "changed") == {"hidden_act:gelu", "hidden_act:relu"}


@pytest.mark.parametrize(
    ("changes", "lacking", "reason"),
    [
        ({"model_type": "own"}, "", "has no model type 'own'"),
        ({"model_type": "t5"}, "", "neither a decoder nor a text encoder"),
        ({"quantization_config": {"bits": 4}}, "", "is quantised"),
        ({"intermediate_size": 7}, "", "has the shape"),
        ({}, "model.norm.weight", "has no model.norm.weight"),
    ],
)
def test_a_model_without_a_reference_says_why(tmp_path, changes, lacking, reason):
    valid = valid_checkpoint("llama")
    valid.config |= changes
    valid.tensors.pop(lacking, None)
    planned = options_plan(tmp_path, valid)
    assert not planned.cases
    assert reason in planned.why_empty


def test_the_cache_serves_a_second_plan_and_mends_a_damaged_entry(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))

    def ids():
        return [case.id for case in options_plan(tmp_path, valid_checkpoint("bert")).cases]

    first = ids()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_reference", None)
        assert ids() == first
    (entry,) = (tmp_path / "cache").glob("*.npz")
    entry.write_bytes(entry.read_bytes()[:100])
    assert ids() == first


def test_without_transformers_the_group_fails_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CkptguardError, match=r"transformers is not installed.*pytest-ckptguard\[transformers\]"):
        options_plan(tmp_path, valid_checkpoint("llama"))
