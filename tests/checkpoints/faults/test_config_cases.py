import pytest
from case_runner import cases_of, copy_of, outcome, synthetic
from reference_loader import small_model

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.faults.table import render_table
from pytest_ckptguard.checkpoints.model.config_fields import PER_LAYER, SIZES

ATTENTION = {"layers.0.attn.q_proj.weight": (24, 16), "layers.0.attn.k_proj.weight": (12, 16)}
EXPERTS = {f"layers.0.mlp.experts.{n}.up.weight": (28, 16) for n in range(3)}
TWO_LAYERS = {"layers.0.norm.weight": (16,), "layers.1.norm.weight": (16,)}


def targets(copy, fault, group="config"):
    return {case.target for case in cases_of(copy, group).values() if case.fault == fault}


def config_after(copy, case_id, tmp_path):
    return outcome(copy, cases_of(copy, "config")[case_id].write, Checkpoint.read, tmp_path).config


def test_no_name_is_in_the_table_twice():
    names = [name for field in (*SIZES, *PER_LAYER) for name in field.names]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("config", "tensors", "confirmed"),
    [
        pytest.param({"vocab_size": 37, "eos_token_id": 37}, {"wte.weight": (37, 16)}, "vocab_size", id="token id"),
        pytest.param({"vocab_size": 37}, {"wte.weight": (40, 16)}, "", id="padded vocabulary"),
        pytest.param({"vocab_size": 16}, {"wte.weight": (40, 16)}, "", id="vocabulary equals hidden size"),
        pytest.param({"vocab_size": 37}, {"table": (37, 16)}, "vocab_size", id="unusual tensor name"),
        pytest.param({"n_positions": 28}, {"layers.0.up.weight": (28, 16)}, "", id="rotary positions"),
        pytest.param({"n_positions": 22}, {"embed_positions.weight": (24, 16)}, "n_positions", id="offset positions"),
        pytest.param({"n_positions": 22}, {"position_ids": (22, 1), "w": (16,)}, "", id="only a buffer"),
        pytest.param({"n_layer": 2}, TWO_LAYERS, "n_layer", id="layers"),
        pytest.param({"n_layer": 3}, TWO_LAYERS, "", id="layers that repeat"),
        pytest.param({"n_layer": 2, "num_hidden_groups": 2}, TWO_LAYERS, "", id="shared layers"),
        pytest.param({"n_head": 4}, {"layers.0.attn.q_proj.weight": (16, 16), "four": (4,)}, "", id="any heads fit"),
        pytest.param({"n_head": 4, "n_kv_heads": 2, "d_head": 6}, ATTENTION, "n_head n_kv_heads d_head", id="heads"),
        pytest.param({"n_head": 4, "n_kv_heads": 4}, {"layers.0.attn.qkv.weight": (48, 16)}, "", id="plain fused"),
        pytest.param({"n_head": 4, "n_kv_heads": 2}, {"layers.0.attn.qkv.weight": (32, 16)}, "n_kv_heads", id="fused"),
        pytest.param({"d_ff": 28, "num_experts": 3}, EXPERTS, "d_ff num_experts", id="experts"),
        pytest.param({"d_ff": 28, "moe_intermediate_size": 28}, EXPERTS, "moe_intermediate_size", id="no dense layer"),
    ],
)
def test_a_size_is_put_off_by_one_only_where_the_tensors_confirm_it(tmp_path, config, tensors, confirmed):
    copy = synthetic(tmp_path, {"hidden_size": 16, **config}, tensors)
    assert targets(copy, "plus-one") == {"hidden_size", *confirmed.split()}


def test_a_head_count_becomes_one_that_does_not_divide_the_hidden_size(tmp_path):
    copy = synthetic(tmp_path, {"n_embd": 12, "n_head": 2}, {"w": (12,)})
    assert config_after(copy, "config/indivisible:n_head", tmp_path) == {"n_embd": 12, "n_head": 5}


def test_key_and_value_heads_that_do_not_divide_the_heads_come_with_tensors_that_fit(tmp_path):
    config = {"hidden_size": 16, "n_head": 4, "n_kv_heads": 2, "d_head": 6}
    values = {"layers.0.attn.v_proj.weight": (16, 12), "layers.0.attn.v_proj.bias": (12,)}
    copy = synthetic(tmp_path, config, ATTENTION | values)
    written = outcome(copy, cases_of(copy, "config")["config/ungrouped:n_kv_heads"].write, Checkpoint.read, tmp_path)
    assert written.config == config | {"n_kv_heads": 3}
    assert [array.shape for array in written.tensors.values()] == [(24, 16), (18, 16), (16, 18), (18,)]
    for unclear in ({"layers.0.attn.k_norm.weight": (12,)}, {"layers.0.attn.k_proj.scales": (5,)}):
        assert targets(synthetic(tmp_path, config, ATTENTION | unclear), "ungrouped") == set()


def test_a_size_that_the_model_may_not_use_gets_no_case(tmp_path):
    unused = {"n_ctx": 2048, "n_inner": None, "type_vocab_size": 0, "moe_intermediate_size": 10}
    config = {"hidden_size": 16, "multi_query": True, "num_kv_heads": 4, "vision_config": {"hidden_size": 16}, **unused}
    copy = synthetic(tmp_path, config, TWO_LAYERS)
    assert {case.role for case in cases_of(copy, "config", "config-absent").values()} == {"hidden_size", None}


def test_a_vision_part_has_no_vocabulary(tmp_path):
    copy = synthetic(
        tmp_path, {"vision_config": {"hidden_size": 8, "vocab_size": 9}}, {"vision.patch_embedding": (9, 8)}
    )
    assert targets(copy, "zero") == {"vision_config.hidden_size"}


def test_a_hybrid_with_no_attention_layer_has_no_heads(tmp_path):
    copy = synthetic(tmp_path, {"hidden_size": 16, "n_head": 4}, {"layers.0.linear_attn.A_log": (16,)})
    assert targets(copy, "zero") == {"hidden_size"}


def test_a_count_that_could_still_be_right_is_not_tried(tmp_path):
    config = {"hidden_size": 16, "num_hidden_layers": 1, "num_nextn_predict_layers": 1, "n_head": 4, "head_ratio": 2}
    copy = synthetic(tmp_path, config, TWO_LAYERS)
    assert (targets(copy, "plus-one"), targets(copy, "indivisible")) == ({"hidden_size"}, set())


def test_every_statement_of_a_size_changes_so_that_it_does_not_matter_which_a_loader_reads(tmp_path):
    config = {"vocab_size": 37, "text_config": {"vocab_size": 37, "n_positions": 22, "n_ctx": 22}}
    copy = synthetic(tmp_path, config, {"wte.weight": (37, 16), "wpe.weight": (22, 16)})
    assert config_after(copy, "config/plus-one:text_config.vocab_size", tmp_path) == {
        "vocab_size": 38,
        "text_config": {"vocab_size": 38, "n_positions": 22, "n_ctx": 22},
    }
    assert config_after(copy, "config/zero:text_config.n_positions", tmp_path) == {
        "vocab_size": 37,
        "text_config": {"vocab_size": 37, "n_positions": 0, "n_ctx": 0},
    }
    assert copy.layout.config == config


def test_each_part_of_a_nested_config_is_confirmed_by_its_own_tensors(tmp_path):
    config = {
        "hidden_size": 8,
        "text_config": {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 20},
        "vision_config": {"hidden_size": 8, "depth": 2},
    }
    copy = synthetic(tmp_path, config, {**TWO_LAYERS, "visual.blocks.0.mlp.weight": (20, 8)})
    confirmed = {"text_config.hidden_size", "text_config.num_hidden_layers", "vision_config.hidden_size"}
    assert targets(copy, "plus-one") == confirmed


def test_only_lists_with_an_entry_for_each_layer_are_changed(tmp_path):
    by_chance = {"pos_att_type": ["c2p", "p2c"], "mlp_only_layers": [0, 1], "eos_token_id": [1, 2], "block_types": "ab"}
    lists = {"layers_block_type": ["mamba", "mlp"], "hybrid_override_pattern": "M-", "intermediate_size": [28, 20]}
    config = {"num_hidden_layers": 2, **by_chance, **lists}
    copy = synthetic(tmp_path, config, TWO_LAYERS)
    assert targets(copy, "too-long") == targets(copy, "too-short") == {"layers_block_type", "intermediate_size"}
    assert targets(copy, "unknown-entry") == {"layers_block_type"}
    assert config_after(copy, "config/unknown-entry:layers_block_type", tmp_path) == config | {
        "layers_block_type": ["mamba", "ckptguard_unknown"],
        "hybrid_override_pattern": "M?",
    }
    assert targets(synthetic(tmp_path, {"n_layer": 2, "layer_pattern": "LLG"}, TWO_LAYERS), "too-long") == set()


def test_a_size_that_others_imply_may_be_null_or_absent(tmp_path):
    config = {
        "n_embd": 16,
        "n_head": 4,
        "head_dim": 4,
        "n_kv_heads": 4,
        "n_inner": 64,
        "n_layer": 1,
        "layer_types": ["a"],
    }
    copy = synthetic(tmp_path, config, {"h.0.attn.k_proj.weight": (16, 16), "h.0.mlp.up.weight": (64, 16)})
    assert targets(copy, "plus-one") == config.keys() - {"layer_types"}
    assert targets(copy, "null", "config-absent") == targets(copy, "absent", "config-absent") == {"n_embd", "n_head"}


def test_the_plain_table_lists_every_fault_that_runs_under_its_group(tmp_path):
    sections = [section.splitlines() for section in render_table().split("\n\n")]
    listed = {(title.split()[0].rstrip(":"), row.split()[0]) for title, *rows in sections for row in rows}
    cases = cases_of(copy_of(small_model(), tmp_path), *GROUPS.keys() - {"options"})
    assert {(case.group, case.fault) for case in cases.values()} <= listed


def test_a_case_tells_the_judge_what_a_good_message_holds(tmp_path):
    cases = cases_of(copy_of(small_model(), tmp_path), "config")
    case = cases["config/plus-one:hidden_size"]
    assert (case.description, case.expected.values, case.role) == ("hidden_size is 17, not 16", ("17",), "hidden_size")
    assert {"hidden_size", "n_embd", "embed.weight"} <= set(case.expected.names)
    assert "layers.2" in cases["config/plus-one:num_hidden_layers"].expected.names
    assert "dim" not in case.expected.names
    assert {case.role for case in cases.values() if case.target == "config.json"} == {None}
