"""A right runtime has no gap, and each planted bug is found under the option that shows it."""

import json

import numpy as np
import pytest
from option_runs import by_name, judged_options, loads_of, named, needs_transformers, options_plan
from safetensors.numpy import load_file
from small_decoder import CONFIGS, Runtime, valid_checkpoint

from pytest_ckptguard.checkpoints.engine.added_tensors import judge_added_tensors
from pytest_ckptguard.checkpoints.engine.digest import Digest
from pytest_ckptguard.checkpoints.engine.keep import keep_case
from pytest_ckptguard.checkpoints.engine.loads import NotJudged
from pytest_ckptguard.checkpoints.engine.option_runner import OptionRunner
from pytest_ckptguard.checkpoints.faults.catalogue import plan

pytestmark = needs_transformers

ROPE_TYPES = {f"rope_type:{name}" for name in ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn")}
ROPE_KEYS = {"attention_factor:1.5", "beta_slow:0.125", "beta_fast:2.0", "low_freq_factor:0.5"}
UNSUPPORTED = ("rope_type:proportional", "use_bidirectional_attention", "is_decoder", "position_embedding_type")


@pytest.fixture
def judge(tmp_path):
    return lambda family, loader: judged_options(tmp_path, valid_checkpoint(family), loader)


def last_position(runtime):
    return lambda path, token_ids: runtime(path, token_ids)[-1]


@pytest.mark.parametrize("family", CONFIGS)
def test_a_right_runtime_loads_every_option_that_it_does_not_refuse(judge, family):
    judged = judge(family, Runtime(approximates_gelu="tanh"))
    unsupported = {name for name in judged if name.startswith(UNSUPPORTED)}
    assert named(judged, "declined") == unsupported
    assert named(judged, "loaded") == judged.keys() - unsupported


@pytest.mark.parametrize(
    ("family", "loader"),
    [
        ("llama", Runtime(dtype="float16")),
        ("gemma2", Runtime(dtype="bfloat16")),
        ("qwen3_moe", Runtime(dtype="bfloat16")),
        ("qwen3_moe", last_position(Runtime(dtype="bfloat16"))),
        ("qwen3_moe", Runtime(bits=8)),
        ("bert", Runtime(dtype="bfloat16")),
    ],
)
def test_rounding_is_no_gap_and_leaves_most_options_checked(judge, family, loader):
    judged = judge(family, loader)
    assert not named(judged, "changed")
    assert "control" in named(judged, "loaded")
    assert len(named(judged, "loaded-unchecked")) <= len(judged) / 5


def test_a_coarse_quantiser_is_judged_only_where_the_effect_stands_clear(judge):
    judged = judge("gemma2", Runtime(bits=6, ignores=("sliding_window", "query_pre_attn_scalar")))
    assert named(judged, "changed") == {"sliding_window:5"}
    assert any(name.startswith("query_pre_attn_scalar") for name in named(judged, "loaded-unchecked"))
    judged = judge("llama", Runtime(bits=4))
    assert not named(judged, "changed")
    assert {"control", "hidden_act:gelu"} <= named(judged, "loaded-unchecked")


@pytest.mark.parametrize(
    ("family", "field", "dtype"),
    [
        ("llama", "hidden_act", "bfloat16"),
        ("llama", "rms_norm_eps", "bfloat16"),
        ("llama", "rope_theta", "float32"),
        ("gemma2", "tie_word_embeddings", "float32"),
        ("gemma2", "query_pre_attn_scalar", "float32"),
        ("gemma2", "attn_logit_softcapping", "bfloat16"),
        ("gemma2", "final_logit_softcapping", "float32"),
        ("gemma2", "layer_types", "float32"),
        ("qwen3_moe", "norm_topk_prob", "bfloat16"),
        ("qwen3_moe", "num_experts_per_tok", "float32"),
        ("bert", "layer_norm_eps", "float32"),
        ("bert", "num_attention_heads", "float32"),
    ],
)
def test_an_ignored_field_is_found_and_named_and_no_other(judge, family, field, dtype):
    judged = judge(family, Runtime(ignores=(field,), dtype=dtype))
    assert named(judged, "changed") == {name for name in judged if name.startswith(f"{field}:")} != set()
    for name in named(judged, "changed"):
        assert f"`{field}` is ignored" in judged[name].judgement.difference


@pytest.mark.parametrize(
    ("family", "bug", "expected"),
    [
        ("llama", "no-output-bias", {"attention_bias:true"}),
        ("llama", "fixed-scale", {"head_dim:24"}),
        ("llama", "llama3-unblended", {"rope_type:llama3", "low_freq_factor:0.5"}),
        ("llama", "always-long", {"rope_type:longrope"}),
        ("llama", "yarn-no-gain", {"rope_type:yarn", "beta_slow:0.125", "beta_fast:2.0"}),
        ("gemma2", "wide-window", {"sliding_window:5", "layer_types:full,sliding"}),
    ],
)
@pytest.mark.parametrize("returned", [lambda runtime: runtime, last_position], ids=["all", "last"])
def test_an_option_that_is_computed_wrongly_is_found(judge, family, bug, expected, returned):
    judged = judge(family, returned(Runtime(bug)))
    assert named(judged, "changed") == expected
    assert not any("is ignored" in judged[name].judgement.difference for name in expected)


def test_a_window_is_found_behind_the_switch_that_turns_it_on(judge):
    judged = judge("qwen3_moe", Runtime(ignores=("sliding_window",)))
    assert named(judged, "changed") == {"sliding_window:5"}
    assert "`use_sliding_window` true" in judged["sliding_window:5"].case.description


def test_options_that_fail_for_one_reason_share_their_subject(judge):
    judged = judge("gemma2", Runtime(ignores=("rope_parameters",)))
    assert named(judged, "changed") == {"rope_theta:137.0", *ROPE_TYPES, *ROPE_KEYS}
    assert {judged[name].case.role for name in named(judged, "changed")} == {"rope_parameters"}


def with_a_random_head(path, token_ids):
    return Runtime()(path, token_ids) @ np.random.default_rng(list(str(path).encode())).normal(size=(41, 41)) / 6


@pytest.mark.parametrize(
    "runtime", [Runtime("paired-rope"), Runtime("tiled-heads", dtype="bfloat16"), with_a_random_head]
)
def test_a_wrong_control_is_the_one_gap(judge, runtime):
    judged = judge("qwen3_moe", runtime)
    assert named(judged, "changed") == {"control"}
    assert named(judged, "skipped") == judged.keys() - {"control"}


@pytest.mark.parametrize(("position", "dtype"), [(0, "float32"), (-1, "bfloat16")])
def test_one_position_that_is_always_wrong_is_a_gap(judge, position, dtype):
    def load(path, token_ids):
        logits = Runtime(dtype=dtype)(path, token_ids)
        logits[position] = 0
        return logits

    control = judge("qwen3_moe", load)["control"].judgement
    assert control.verdict == "changed"
    assert f"at position {position % 24 + 1} of 24" in control.difference


def test_a_few_wrong_tokens_are_a_gap_in_a_loader_that_is_exact_for_the_rest(judge):
    def load(path, token_ids):
        logits = Runtime()(path, token_ids)
        logits[np.array(token_ids) % 9 == 0] *= 1.3
        return logits

    control = judge("qwen3_moe", load)["control"].judgement
    assert control.verdict == "changed"
    assert "though others agree exactly" in control.difference


def test_a_dropped_expert_is_not_taken_for_rounding(tmp_path):
    valid = valid_checkpoint("qwen3_moe", num_hidden_layers=6)
    assert named(judged_options(tmp_path, valid, Runtime("drops-weak-expert")), "changed") == {"control"}


def test_the_models_own_scaling_is_tried_at_a_length_where_it_shows(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    valid = valid_checkpoint("llama", rope_scaling=scaling, max_position_embeddings=131072)
    assert not named(judged_options(tmp_path, valid, Runtime()), "changed")
    assert "rope_type:llama3" in named(judged_options(tmp_path, valid, Runtime("llama3-unblended")), "changed")


def test_a_window_that_is_longer_than_the_input_excuses_nothing(tmp_path):
    def load(path, token_ids):
        window = json.loads((path / "config.json").read_bytes())["sliding_window"]
        return Runtime("paired-rope")(path, token_ids) * (1 if window > len(token_ids) else 2)

    assert named(judged_options(tmp_path, valid_checkpoint("llama", sliding_window=4096), load), "changed") == {
        "control"
    }


def test_a_wrong_control_is_a_gap_where_only_an_option_is_asked_for(tmp_path):
    valid = valid_checkpoint("llama")
    planned = options_plan(tmp_path, valid)
    judged = by_name(OptionRunner(loads_of(tmp_path, valid, Runtime("paired-rope")), planned).run(planned.cases[1:2]))
    assert named(judged, "changed") == {"control"}


def test_a_control_that_is_further_off_than_usual_rounding_takes_it_is_no_pass(judge):
    judged = judge("llama", lambda path, token_ids: 1.035 * Runtime(dtype="bfloat16")(path, token_ids))
    assert judged["control"].judgement.verdict == "loaded-unchecked"
    assert "% off" in judged["control"].judgement.detail


def test_a_dropped_bias_of_the_queries_is_a_gap(judge):
    assert named(judge("bert", Runtime("no-query-bias", dtype="bfloat16")), "changed") == {"control"}


def test_a_coarse_gelu_is_no_gap_where_it_sends_tokens_to_other_experts(tmp_path):
    valid = valid_checkpoint("qwen3_moe", num_hidden_layers=8, norm_topk_prob=True)
    planned = options_plan(tmp_path, valid)
    [case] = [case for case in planned.cases if case.id == "options/hidden_act:gelu"]
    assert case.expected.sibling.slack > 0.01
    judged = OptionRunner(loads_of(tmp_path, valid, Runtime(approximates_gelu="sigmoid")), planned).run([case])
    assert judged[0].judgement.verdict == "loaded"


def test_a_wrong_control_names_the_model_that_is_computed(tmp_path):
    valid = valid_checkpoint("bert", hidden_act="relu")
    judged = judged_options(tmp_path, valid, Runtime(ignores=("hidden_act",)))
    assert "is that of the model in which `hidden_act` is gelu" in judged["control"].judgement.difference


def test_a_loader_is_not_accused_of_following_a_key_that_transformers_ignores(tmp_path):
    def scaled(runtime):
        return lambda path, ids: runtime(path, ids) * json.loads((path / "config.json").read_bytes())["logit_scale"]

    valid = valid_checkpoint("llama", logit_scale=0.5)
    control = judged_options(tmp_path, valid, scaled(Runtime()))["control"].judgement
    assert control.verdict == "skipped"
    assert "the loader follows `logit_scale`, which transformers ignores" in control.detail
    for wrong in (Runtime("paired-rope"), with_a_random_head):
        assert named(judged_options(tmp_path, valid, wrong), "changed") == {"control"}


def test_a_loader_that_refuses_other_weights_is_not_judged(judge):
    def refuse(path, token_ids):
        raise ValueError("wrong checksum")

    judged = judge("llama", refuse)
    assert named(judged, "skipped") == judged.keys()
    assert "wrong checksum" in judged["control"].judgement.detail


def test_log_probabilities_in_a_batch_of_lists_are_an_output_too(judge):
    def log_probabilities(path, token_ids):
        logits = Runtime()(path, token_ids)
        return [(logits - np.log(np.exp(logits).sum(-1, keepdims=True))).tolist()]

    assert named(judge("llama", log_probabilities), "loaded") > {"control", "hidden_act:gelu"}


@pytest.mark.parametrize(
    ("result", "said"),
    [(np.zeros((41, 24)), r"shape \(41, 24\)"), (None, "nothing"), (np.zeros(24, int), "no array of floats")],
)
def test_an_output_of_the_wrong_shape_is_a_usage_error_with_both_shapes(judge, result, said):
    with pytest.raises(NotJudged, match=rf"{said}.* \(24, 41\) for the logits"):
        judge("llama", lambda path, token_ids: result)


def test_a_kept_case_has_the_expected_output(judge, tmp_path):
    case = judge("llama", Runtime(ignores=("hidden_act",)))["hidden_act:gelu"].case
    kept = keep_case(case, tmp_path / "keep", ("test",), tmp_path)
    (kept.parent / "notes.md").write_text("mine")
    assert keep_case(case, tmp_path / "keep", ("test",), tmp_path) == kept
    assert (kept.parent / "notes.md").exists()
    with np.load(kept.parent / "expected-output.npz") as expected:
        np.testing.assert_allclose(Runtime()(kept, expected["token_ids"][0]), expected["logits"][0], atol=1e-4)


@pytest.mark.parametrize(
    ("is_returned", "attention", "mlp"),
    [
        (lambda name: True, "loaded", "loaded"),
        (lambda name: not name.endswith("o_proj.bias"), "unused", "loaded"),
        (lambda name: ".mlp." not in name, "loaded", "loaded-unchecked"),
    ],
)
def test_without_token_ids_the_added_tensors_must_reach_the_result(tmp_path, is_returned, attention, mlp):
    def load(path):
        return {name: array for name, array in load_file(path / "model.safetensors").items() if is_returned(name)}

    loads = loads_of(tmp_path, valid_checkpoint("llama"), load, has_token_ids=False)
    judged = by_name(judge_added_tensors(loads, plan(loads.workspace, "options").cases, Digest(b"steady")))
    verdicts = {name: each.judgement.verdict for name, each in judged.items()}
    assert verdicts == {"attention_bias:true": attention, "mlp_bias:true": mlp}
