"""Each case that a public bug inspired catches a loader with its bug, and accuses no loader that is right."""

import json
from functools import partial

import numpy as np
import pytest
from buggy_loaders import AdapterLoader, DecoderLoader, Loader
from case_runner import cases_of, copy_of, may_be_unbuilt
from engine_runs import verdicts
from published_models import DECODERS, adapter
from test_each_fault_is_needed import CHECK_OF_FAULT
from test_forms_of_special_models import PROVED as PROVED_ON_SPECIAL_MODELS

from pytest_ckptguard.checkpoints.faults.groups import GROUPS
from pytest_ckptguard.checkpoints.faults.table import faults_of
from pytest_ckptguard.formats.gguf.rules import LENIENT_FORMS

MODELS = DECODERS | {style: partial(adapter, style=style) for style in ("peft", "kohya", "bare")}
# The case, the model, the loader's bug, and the verdict that the bug gets.
BUGS = [
    ("tensor-shape/double-first:lm_head.weight", "plain", "no check: no multiple", "accepted"),
    ("tensor-missing/expert:*", "large", "no check: expert", "accepted"),
    ("config/double:intermediate_size", "plain", "no check: no multiple", "accepted"),
    ("config/fraction:hidden_size", "plain", "no check: whole sizes", "accepted"),
    ("config/inserted-entry:*", "plain", "no check: no further layer type", "accepted"),
    ("config/similar-model-type:*", "plain", "no check: exact model type", "accepted"),
    ("config-values/unknown-word:hidden_act", "plain", "no check: activation", "accepted"),
    ("config-values/unknown-word:rope_scaling", "plain", "no check: rope type", "accepted"),
    ("config-values/unknown-word:rope_scaling.rope_type", "large", "no check: rope type", "accepted"),
    ("config-values/unknown-word:*.quant_method", "large", "no check: quantisation method", "accepted"),
    ("config-values/unknown-word:*peft_type", "peft", "no check: peft type", "accepted"),
    ("config-values/negative:rope_theta", "plain", "no check: positive", "accepted"),
    ("config-values/not-a-number:rope_theta", "plain", "no check: numbers", "accepted"),
    ("config-values/no-rope-factor:*", "large", "no check: rope factor", "accepted"),
    ("config-values/too-many-experts:*", "large", "no check: active experts", "accepted"),
    ("config-values/other-quantisation:*.bits", "large", "no check: quantisation fits", "accepted"),
    ("config-values/other-quantisation:*.group_size", "large", "no check: quantisation fits", "accepted"),
    ("config-values/quantisation-absent", "large", "no check: quantisation stated", "accepted"),
    ("config-values/biases-declared:*", "plain", "no check: biases", "accepted"),
    ("config-values/tied-head-differs:*", "plain", "drops a stored head", "accepted"),
    ("config-values/tied-head-differs:*", "tied", "drops a stored head", "accepted"),
    ("config-values/untied-head-absent:*", "tied", "no check: head", "accepted"),
    ("config-values/prediction-layer-lost", "large", "no check: prediction layer", "accepted"),
    ("config-values/adapter-unmatched", "peft", "no check: any module", "accepted"),
    ("config-values/module-unmatched:*", "kohya", "no check: every module", "accepted"),
    ("config-values/dora-declared:*", "peft", "no check: dora", "accepted"),
    ("tokens/id-past-vocabulary:eos_token_id", "plain", "no check: token ids", "accepted"),
    ("tokens/id-past-vocabulary:generation_config.json::*", "plain", "no check: token ids", "accepted"),
    ("tokens/tokenizer-past-vocabulary:tokenizer.json", "plain", "no check: tokenizer", "accepted"),
    ("forms/single-file", "sharded", "demands an index", "declined"),
    ("forms/sharded:other-names", "plain", "demands the usual shard names", "declined"),
    ("forms/sharded:linked", "plain", "demands no links", "declined"),
    ("forms/index-metadata:empty", "plain", "demands total_size", "declined"),
    ("forms/indexed-file", "plain", "demands no index beside the file", "declined"),
    ("forms/stale-index", "plain", "prefers the index", "declined"),
    ("forms/stale-index:shards", "plain", "trusts the index", "declined"),
    ("forms/no-index", "plain", "no check: weights exist", "changed"),
    ("forms/index-ghost-entry", "plain", "demands every listed tensor", "declined"),
    ("forms/index-duplicate-key", "plain", "demands unique entries", "declined"),
    ("forms/config-duplicate-key:*", "plain", "takes the first value", "declined"),
    ("forms/unlisted-shard", "sharded", "reads every file", "changed"),
    ("forms/overlay", "plain", "takes the first copy", "changed"),
    ("forms/other-weights:variant", "sharded", "reads every file", "changed"),
    ("forms/other-weights:subfolder", "plain", "reads subfolders", "changed"),
    ("forms/other-container:*.bin", "plain", "no check: weights exist", "changed"),
    ("forms/other-container:*.index.json", "plain", "no check: weights exist", "changed"),
    ("forms/other-name:stem", "plain", "no check: weights exist", "changed"),
    ("forms/dtype:bfloat16", "plain", "reads BF16 as F16", "changed"),
    ("forms/prefix:removed", "plain", "demands the prefix", "declined"),
    ("forms/wrapped:module", "plain", "demands no wrapper", "declined"),
    ("forms/norm-names", "plain", "demands no LayerNorm.gamma", "declined"),
    ("forms/weight-norm-names", "plain", "demands no parametrizations.weight.original0", "declined"),
    ("forms/tie:head-omitted", "plain", "demands a stored head", "declined"),
    ("forms/buffers:inv_freq", "plain", "demands no buffer", "declined"),
    ("forms/buffers:cos_cached", "long", "demands no table", "declined"),
    ("forms/value-head", "plain", "demands known names", "declined"),
    ("forms/no-buffers", "tied", "demands position_ids", "declined"),
    ("forms/scalar-rank", "plain", "demands scalars", "declined"),
    ("forms/rope-theta:rope_parameters", "plain", "ignores rope_parameters", "changed"),
    ("forms/rope-scaling:type", "plain", "ignores type", "changed"),
    ("forms/rope-scaling:rope_parameters", "large", "ignores rope_parameters", "changed"),
    ("forms/yarn-defaults", "long", "takes 0 for beta_fast", "changed"),
    ("forms/no-rope-scaling:null", "plain", "demands a mapping in rope_scaling", "declined"),
    ("forms/whole-factor", "large", "demands a float for a factor", "declined"),
    ("forms/other-value:rms_norm_eps", "plain", "has its own epsilon", "changed"),
    ("forms/token-id-list", "plain", "demands one eos_token_id", "declined"),
    ("forms/activation-alias", "plain", "does not know swish", "changed"),
    ("forms/unused-window", "plain", "ignores use_sliding_window", "changed"),
    ("forms/dtype-key:dtype", "plain", "ignores dtype", "changed"),
    ("forms/default-omitted:head_dim", "plain", "demands head_dim", "declined"),
    ("forms/default-omitted:rope_theta", "plain", "has a wrong default", "changed"),
    ("forms/default-null:num_key_value_heads", "plain", "demands no null", "declined"),
    ("forms/no-bookkeeping", "plain", "demands initializer_range", "declined"),
    ("forms/whole-floats", "plain", "demands a float", "declined"),
    ("forms/config-bom", "plain", "demands no BOM", "declined"),
    ("forms/config-infinity", "plain", "demands strict JSON", "declined"),
    ("forms/merges:pairs", "plain", "skips pairs", "changed"),
    ("forms/special-tokens:objects", "plain", "skips token objects", "changed"),
    ("forms/no-generation-config", "long", "demands a generation config", "declined"),
    ("forms/lora-padded:layers.0.q_proj", "bare", "scales by the first rank", "changed"),
    ("forms/lora-padded:*.2.q_proj", "peft", "ignores rank_pattern", "changed"),
    ("forms/lora-rank-pattern", "peft", "ignores rank_pattern", "changed"),
    ("forms/lora-alpha-pattern", "peft", "ignores alpha_pattern", "changed"),
    ("forms/lora-rank-stabilised", "peft", "ignores use_rslora", "changed"),
    ("forms/lora-targets:regex", "peft", "takes a regex for a list", "changed"),
    ("forms/lora-no-alpha", "kohya", "takes 1 for no alpha", "changed"),
    ("forms/lora-stored-alpha", "bare", "demands no alpha", "declined"),
    ("forms/lora-both-patterns", "peft", "has one key for both", "changed"),
    ("forms/lora-rank-one", "kohya", "squeezes the rank", "changed"),
    ("forms/lora-older-config", "peft", "demands use_dora", "declined"),
]
PROVED_ELSEWHERE = {
    *(f"{group}/{fault}" for group, checks in CHECK_OF_FAULT.items() for fault in checks),
    "config-values/unknown-schedule",  # below
    *(f"forms/{rule.name}" for rule in LENIENT_FORMS),  # against llama.cpp and the gguf package
    *("tokens/list-short", "forms/gguf-parts", "forms/gguf-tie", "forms/per-layer-counts", "forms/wide-counts"),  # GGUF
    *("forms/rope-factors", *PROVED_ON_SPECIAL_MODELS),
}
# A right loader may lack a reader for these, and it may use a stored head.
MAY_BE_DECLINED = ("forms/other-container", "forms/other-name", "forms/no-index", "forms/language-prefix")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name) / name) for name, write in MODELS.items()}


def run(models, tmp_path, model, loader, group, **options):
    scratch = tmp_path / str(len(list(tmp_path.iterdir())))
    scratch.mkdir()
    found = verdicts(scratch, loader, group, valid=models[model], **options)
    return {case: judgement.verdict for case, judgement in found.items()}


def loader_of(model, bug=None):
    return (DecoderLoader if model in DECODERS else AdapterLoader)(bug)


def test_every_fault_and_form_of_a_model_is_proved():
    groups = GROUPS.keys() - {"valid", "references", "options", "training-state"}  # each has tests of its own
    listed = {f"{group}/{fault.name}" for group in groups for fault in faults_of(group)}
    assert listed == {case.partition(":")[0] for case, *_ in BUGS} | PROVED_ELSEWHERE


@pytest.mark.parametrize(("case", "model", "bug", "verdict"), BUGS)
def test_a_case_tells_its_bug_from_a_right_loader(models, tmp_path, case, model, bug, verdict):
    if case.startswith("forms/default-"):
        pytest.importorskip("transformers")
    judge = partial(run, models, tmp_path, model, group=case.partition("/")[0], only=[case])
    found = list(judge(loader_of(model, bug)).values())
    if may_be_unbuilt(case):
        pytest.skip("symbolic links cannot be made here")
    assert found == [verdict]
    may_load = case.startswith(("forms", "config-values/tied-head-differs"))
    right = "declined" if case.startswith(MAY_BE_DECLINED) else "loaded" if may_load else "rejected"
    assert list(judge(loader_of(model)).values()) == [right]


@pytest.mark.parametrize("model", ["plain", "large", "peft", "kohya"])
def test_a_right_loader_has_no_gap_in_the_values_and_the_forms(models, tmp_path, model):
    judge = partial(run, models, tmp_path, model, loader_of(model))
    assert set(judge("config-values").values()) <= {"rejected", "loaded"}
    forms = judge("forms")
    assert len(forms) > 15
    forms = {c: v for c, v in forms.items() if not (v == "skipped" and may_be_unbuilt(c, "needs transformers"))}
    assert {case: verdict for case, verdict in forms.items() if verdict not in ("loaded", "declined")} == {}
    if model in DECODERS:
        assert all(case.startswith(MAY_BE_DECLINED) for case, verdict in forms.items() if verdict == "declined")


def as_stored(folder):
    """Every tensor with its stored name and dtype, and the config as it is written."""
    safetensors = pytest.importorskip("safetensors.numpy")
    file = next(name for name in ("model.safetensors", "adapter_model.safetensors") if (folder / name).exists())
    configs = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*config.json"))]
    return safetensors.load_file(folder / file), configs


RAW_RESULTS = {
    "arrays and configs": as_stored,
    "bytes": lambda folder: {name: (a.shape, a.tobytes()) for name, a in as_stored(folder)[0].items()},
    "lists": lambda folder: {name: a.astype(np.float64).tolist() for name, a in as_stored(folder)[0].items()},
    "16 bits": lambda folder: [a.astype(np.float16) for _, a in sorted(as_stored(folder)[0].items())],
    "totals": lambda folder: [(len(t), sum(float(a.sum()) for a in t.values())) for t in as_stored(folder)[:1]],
}


@pytest.mark.parametrize(
    ("model", "result"),
    [*(("tied", result) for result in RAW_RESULTS), ("peft", "arrays and configs"), ("kohya", "16 bits")],
)
def test_a_loader_that_returns_what_is_stored_is_never_said_to_change_the_model(models, tmp_path, model, result):
    forms = run(models, tmp_path, model, RAW_RESULTS[result], "forms")
    assert "loaded" in forms.values()
    assert [case for case, verdict in forms.items() if verdict == "changed"] == []


def test_a_loader_that_does_not_read_the_prediction_layer_is_not_accused(models, tmp_path):
    def load(folder):
        json.loads((folder / "config.json").read_bytes())
        return {name: a for name, a in Loader().read_tensors(folder / "model.safetensors").items() if ".2." not in name}

    judge = partial(run, models, tmp_path, "large", group="config-values", only=["*/prediction-layer-lost"])
    assert list(judge(load).values()) == ["loaded-unchecked"]
    assert list(judge(lambda folder: load(folder) and None).values()) == ["loaded-unchecked"]


@pytest.mark.parametrize("case", ["file/link-loop:model.safetensors", "config/link-loop:config.json"])
def test_the_error_of_a_loop_of_links_is_a_gap_only_where_one_class_is_promised(models, tmp_path, case):
    def load(folder):
        return [(folder / name).read_bytes() for name in ("model.safetensors", "config.json")]

    judge = partial(run, models, tmp_path, "plain", load, case.partition("/")[0], only=[case])
    if may_be_unbuilt(case):
        pytest.skip("symbolic links cannot be made here")
    assert (judge(), judge(strict_errors=True)) == ({case: "rejected"}, {case: "wrong-error"})


@pytest.mark.parametrize(("is_checked", "verdict"), [(True, "rejected"), (False, "accepted")])
def test_a_scheduler_that_falls_back_to_a_default_is_caught(tmp_path, is_checked, verdict):
    def load(folder):
        schedule = json.loads((folder / "scheduler_config.json").read_bytes())["beta_schedule"]
        if is_checked and schedule != "linear":
            raise ValueError("beta_schedule is unknown")
        return DecoderLoader()(folder)

    models = {"pipeline": DECODERS["plain"](tmp_path / "pipeline")}
    (models["pipeline"] / "scheduler_config.json").write_text('{"beta_schedule": "linear"}')
    found = run(models, tmp_path, "pipeline", load, "config-values", only=["*/unknown-schedule:*"])
    assert found == {"config-values/unknown-schedule:scheduler_config.json::beta_schedule": verdict}


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (lambda config: config["rope_theta"], "loaded"),
        (lambda config: 1e4, "changed"),
        (lambda config: np.float32(1e4), "changed"),
        (lambda config: np.array([1e4]), "loaded-unchecked"),
        (lambda config: config["hidden_size"], "loaded-unchecked"),
    ],
)
def test_another_value_is_a_gap_only_if_the_result_keeps_the_old_one(models, tmp_path, result, verdict):
    def load(folder):
        tensors, configs = as_stored(folder)
        return tensors, result(configs[0])

    assert list(run(models, tmp_path, "plain", load, "forms", only=["*/other-value:rope_theta"]).values()) == [verdict]


def test_a_value_that_another_field_has_too_is_not_changed(tmp_path):
    folder = DECODERS["plain"](tmp_path / "model", rope_local_base_freq=1e4)
    forms = cases_of(copy_of(folder, tmp_path), "forms")
    assert [case for case in forms if "other-value" in case] == ["forms/other-value:rms_norm_eps"]


def test_a_generation_config_that_says_more_than_the_config_is_never_left_out(models, tmp_path):
    assert "forms/no-generation-config" not in cases_of(copy_of(models["plain"], tmp_path), "forms")


def test_a_form_is_declined_even_if_its_own_control_is_refused_too(models, tmp_path):
    def load(folder):
        if "rope_parameters" in json.loads((folder / "config.json").read_bytes()):
            raise ValueError("rope_parameters is not supported")
        return DecoderLoader()(folder)

    found = run(models, tmp_path, "plain", load, "forms", only=["forms/rope-theta:*"])
    assert found == {"forms/rope-theta:top-level": "skipped", "forms/rope-theta:rope_parameters": "declined"}


@pytest.mark.parametrize("model", ["large", "sharded", "peft", "kohya"])
def test_a_form_says_what_it_changed_in_this_checkpoint(models, tmp_path, model):
    summaries = {form.summary for form in faults_of("forms")}
    cases = cases_of(copy_of(models[model], tmp_path), "forms").values()
    assert [case.id for case in cases if case.description in summaries] == []
    if model == "large":
        described = {case.id: case.description.partition(": ")[2] for case in cases}
        assert described["forms/activation-alias"] == 'hidden_act is "swish", not "silu"'
        assert described["forms/value-head"] == "v_head.summary.weight is added"
