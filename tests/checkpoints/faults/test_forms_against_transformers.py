"""Every form is the same model to transformers and PEFT, unless they decline it."""

import json
from fnmatch import fnmatchcase

import numpy as np
import pytest
from case_runner import cases_of, copy_of, may_be_unbuilt, outcome

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.builders.transformers_source import DERIVED, source_of
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.parts.discovery import discover
from pytest_ckptguard.errors import CannotBuild

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TOKENS = [[3, 4, 5, 6, 7, 8]]
DECLINED = {
    "forms/index-metadata:absent",
    "forms/other-name:stem",
    "forms/config-bom",
    "forms/no-index",
    "forms/stale-index:shards",
}
# It takes these for weights that are missing, and only warns.
NOT_ITS_NAMES = {"forms/language-prefix"}


def output_of(model):
    with torch.no_grad():
        more = {"decoder_input_ids": torch.tensor(TOKENS)} if model.config.is_encoder_decoder else {}
        return model.eval()(input_ids=torch.tensor(TOKENS), **more)[0].float().tolist()


def load(path):
    """As most users call it: a key that is missing or unexpected is no refusal."""
    name = json.loads((path / "config.json").read_bytes())["architectures"][0]
    return output_of(getattr(transformers, name).from_pretrained(path))


def compared(copy, cases, loader, tmp_path):
    """By id: "same", "other", or "declined"."""
    controls, found = {}, {}
    for case in cases:
        result = outcome(copy, case.write, loader, tmp_path)
        if isinstance(result, CannotBuild):
            assert may_be_unbuilt(case.id, result)
            continue
        control = case.control or copy.write
        if control not in controls:
            controls[control] = outcome(copy, control, loader, tmp_path)
        assert isinstance(controls[control], list), case.id
        if isinstance(result, Exception):
            found[case.id] = "declined"
        elif case.fault.endswith("-heads"):  # sums with more zeros in them are rounded in other places
            found[case.id] = "same" if np.allclose(result, controls[control], rtol=0, atol=1e-6) else "other"
        else:
            found[case.id] = "same" if result == controls[control] else "other"
    return found


@pytest.mark.parametrize(
    ("architecture", "pattern", "some"),
    [
        (
            "llama",
            "*",
            {"forms/overlay", "forms/tie:head-omitted", "forms/default-null:num_key_value_heads", "valid/glob-path"},
        ),
        ("gemma2", "forms/*tie*", {"forms/tie:embedding-omitted", "forms/default-omitted:tie_word_embeddings"}),
        ("mixtral", "forms/default-*", {"forms/default-omitted:rope_theta"}),
        ("gpt2", "forms/common-names", {"forms/common-names"}),
        ("qwen2", "forms/[uy]*", {"forms/unused-window", "forms/yarn-defaults"}),
        ("mistral", "forms/*[-:]heads*", {"forms/padded-heads:uneven", "forms/kv-heads:ungrouped"}),
        ("mistral", "forms/null-window", {"forms/null-window"}),
        ("qwen3_moe", "forms/[fk]*", {"forms/fused-experts", "forms/kv-heads:ungrouped"}),
        ("t5", "forms/shared-*", {f"forms/shared-embedding:{name}" for name in ("every-name", "encoder", "decoder")}),
        ("opt", "forms/tie:*", {"forms/tie:embedding-omitted"}),
        ("llava", "forms/tie:*", {"forms/tie:head-omitted"}),
        ("bert", "forms/[bnp]*", {"forms/norm-names", "forms/buffers:position_ids"}),
        ("gpt2", "forms/[bp]*", {"forms/prefix:removed", "forms/buffers:attn.bias"}),
    ],
)
def test_transformers_computes_the_same_or_declines(architecture, pattern, some, tmp_path):
    copy = copy_of(Checkpoint.from_transformers(architecture), tmp_path)
    cases = cases_of(copy, "forms", "valid").values()
    chosen = [case for case in cases if fnmatchcase(case.id, pattern)]
    found = compared(copy, chosen, load, tmp_path)
    assert some <= found.keys()
    # Llama's config demands that the heads divide the hidden size.
    declined = DECLINED | ({"forms/padded-heads:uneven"} if architecture == "llama" else set())
    expected = dict.fromkeys(declined & found.keys(), "declined") | {
        case.id: "other" for case in chosen if case.expected.replaces or case.id in NOT_ITS_NAMES
    }
    assert {case: verdict for case, verdict in found.items() if verdict != "same"} == expected


def test_a_model_that_is_tied_by_default_has_the_forms_of_a_tie(tmp_path):
    model = Checkpoint.from_transformers("gpt2")
    del model.config["tie_word_embeddings"]
    copy = copy_of(model, tmp_path)
    cases = [case for case in cases_of(copy, "forms").values() if case.fault == "tie"]
    targets = ("head-stored", "embedding-omitted", "untied-copy")
    assert compared(copy, cases, load, tmp_path) == {f"forms/tie:{target}": "same" for target in targets}


@pytest.mark.parametrize("is_old", [False, True])
def test_transformers_tokenizes_and_stops_alike_in_every_form(is_old, tmp_path):
    def load_companions(path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(path)
        stops = transformers.AutoModelForCausalLM.from_pretrained(path).generation_config.eos_token_id
        return [tokenizer(f"a cab {tokenizer.eos_token} bad").input_ids, tokenizer.all_special_ids, stops]

    def forms_of(copy):
        cases = cases_of(copy, "forms").values()
        return [case for case in cases if case.fault in ("merges", "special-tokens", "no-generation-config")]

    folder = Checkpoint.from_transformers("llama", tokenizer=True).write(tmp_path / "model")
    transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )
    for step, fault in enumerate(["merges", "special-tokens"] if is_old else []):
        (tmp_path / str(step)).mkdir()
        [case] = [case for case in forms_of(copy_of(folder, tmp_path / str(step))) if case.fault == fault]
        (tmp_path / fault).mkdir()
        folder = case.write(tmp_path / fault)
    copy = copy_of(folder, tmp_path)
    names = ("merges:pairs", "special-tokens:strings") if is_old else ("merges:strings", "special-tokens:objects")
    expected = {f"forms/{name}": "same" for name in (*names, "no-generation-config")}
    assert compared(copy, forms_of(copy), load_companions, tmp_path) == expected


def test_no_fault_of_the_values_leaves_the_model_as_it_was(tmp_path):
    def load_strictly(path):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        return None if report["missing_keys"] else output_of(model)

    copy = copy_of(Checkpoint.from_transformers("llama"), tmp_path)
    found = compared(copy, cases_of(copy, "config-values").values(), load_strictly, tmp_path)
    assert len(found) > 7
    assert "same" not in found.values()


def test_the_defaults_that_are_read_from_the_source_are_those_of_transformers():
    known = {name: source_of(name).defaults for name in transformers.CONFIG_MAPPING.keys() if source_of(name).defaults}  # noqa: SIM118
    assert len(known) > 200
    assert known["llama"].keys() >= {"head_dim", "num_key_value_heads", "rope_theta", "tie_word_embeddings"}
    wrong, unbuilt = [], []
    for name, defaults in known.items():
        try:
            config = transformers.AutoConfig.for_model(name)
        except Exception:  # a few types refuse their own defaults
            unbuilt.append(name)
            continue
        for key, default in defaults.items():
            if default == DERIVED:
                heads = config.num_attention_heads
                default = config.hidden_size // heads if key == "head_dim" else heads
            if (getattr(config, "rope_parameters", None) or {}).get(key, getattr(config, key, None)) != default:
                wrong.append((name, key))
    assert (wrong, len(unbuilt) < 20) == ([], True)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "distilbert", "vit", "bart", "gpt_neox"])
def test_the_prefix_that_is_read_from_the_source_is_that_of_transformers(model_type):
    model = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    assert source_of(model_type).prefix == model.base_model_prefix


def test_peft_computes_the_same_for_every_form_of_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    base = Checkpoint.from_transformers("llama").write(tmp_path / "base")

    def load_adapter(path):
        if not any(path.glob("adapter_model.[sb]*[sn]")):  # PEFT would ask the hub for it
            raise FileNotFoundError("adapter_model.safetensors")
        model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), path)
        return torch.tensor(output_of(model))

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(
        tmp_path / "lora"
    )
    copy = copy_of(tmp_path / "lora", tmp_path)
    parts = discover(copy, lambda *_: (False, None), ["adapter_*"]).parts
    cases = [c for c in plan(copy, "forms", parts=parts).cases if c.fault.startswith(("lora", "other-c"))]
    cases = [case for case in cases if not case.target.endswith(".index.json")]  # PEFT reads no shards
    assert len(cases) == 11
    for case in cases:
        expected = outcome(copy, case.control or copy.write, load_adapter, tmp_path)
        torch.testing.assert_close(outcome(copy, case.write, load_adapter, tmp_path), expected, msg=case.id)


@pytest.mark.parametrize(("model_type", "is_offered"), [("llava", True), ("qwen3_asr", False), ("parrot", False)])
def test_token_ids_are_nested_only_where_no_default_takes_their_place(model_type, is_offered, tmp_path):
    def load_stops(path):
        config = transformers.AutoConfig.from_pretrained(path)
        return [transformers.GenerationConfig.from_model_config(config).eos_token_id]

    config = {"model_type": model_type, "eos_token_id": 7, "text_config": {"model_type": "llama"}}
    copy = copy_of(Checkpoint.synthetic(config, {"weight": (2, 3)}), tmp_path)
    cases = [case for case in cases_of(copy, "forms").values() if case.fault == "nested-token-ids"]
    assert compared(copy, cases, load_stops, tmp_path) == ({"forms/nested-token-ids": "same"} if is_offered else {})


def test_diffusers_computes_the_same_for_every_form_of_an_adapter(tmp_path):
    pytest.importorskip("peft")
    diffusers = pytest.importorskip("diffusers")
    pipeline = diffusers.StableDiffusionPipeline

    def load_adapter(path):
        torch.manual_seed(0)
        unet = diffusers.UNet2DConditionModel(
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            cross_attention_dim=6,
            attention_head_dim=2,
            norm_num_groups=2,
            layers_per_block=1,
        )
        inputs = torch.randn(1, 4, 4, 4), 1, torch.randn(1, 3, 6)
        if path:
            pipeline.load_lora_into_unet(*pipeline.lora_state_dict(path), unet=unet)
        return unet.eval()(*inputs).sample.detach()

    random = np.random.default_rng(0)
    adapter = Checkpoint.synthetic({}, {})
    adapter.tensors = {
        f"unet.mid_block.attentions.0.transformer_blocks.0.attn1.{module}.{factor}.weight": random.normal(
            size=shape
        ).astype(np.float32)
        for module in ("to_v", "to_out.0")
        for factor, shape in {"lora_A": (2, 8), "lora_B": (8, 2)}.items()
    }
    copy = copy_of(adapter.write(tmp_path / "lora") / "model.safetensors", tmp_path)
    cases = [case for case in cases_of(copy, "forms").values() if case.fault.startswith("lora")]
    assert {case.fault for case in cases} == {"lora-kohya-names", "lora-stored-alpha", "lora-rank-one", "lora-padded"}
    for case in cases:
        expected = outcome(copy, case.control or copy.write, load_adapter, tmp_path)
        assert not torch.allclose(expected, load_adapter(None))
        torch.testing.assert_close(outcome(copy, case.write, load_adapter, tmp_path), expected, msg=case.id)


@pytest.mark.parametrize(("model_type", "is_offered"), [("qwen2", True), ("stablelm", False)])
def test_heads_are_padded_only_for_a_model_that_reads_its_head_size(model_type, is_offered, tmp_path):
    copy = copy_of(Checkpoint.from_transformers(model_type), tmp_path)
    found = compared(copy, [cases_of(copy, "forms")["forms/padded-heads:doubled"]], load, tmp_path)
    assert list(found.values()) == ["same"] * is_offered
