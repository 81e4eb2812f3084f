import logging
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError

PAGE = (Path(__file__).parents[2] / "docs" / "tiny-models.md").read_text("utf-8")
ROWS = re.findall(r"^\| ([a-z ,]+) \| (`.+`) \|$", PAGE.partition("## Model types")[2], re.MULTILINE)
KINDS = {kind: re.findall("`(.+?)`", names) for kind, names in ROWS}
MODEL_TYPES = [name for names in KINDS.values() for name in names]
SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings", "type_vocab_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("num_local_experts", "moe_intermediate_size", "relative_attention_num_buckets", "state_size", "conv_kernel"),
)

# Imported only when a test runs: collection must stay quick.
needs_transformers = pytest.mark.skipif(
    not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"
)


def load_back(checkpoint, folder):
    import transformers

    model_class = getattr(transformers, checkpoint.config["architectures"][0])
    model, info = model_class.from_pretrained(checkpoint.write(folder), output_loading_info=True, local_files_only=True)
    assert [*info["missing_keys"], *info["unexpected_keys"], *info["mismatched_keys"]] == []
    return model


def sizes_of(model):
    config = model.config.get_text_config()
    sizes = {name: size for name in SIZES if (size := getattr(config, name, None)) and size > 0}
    # These have a key head for each query head, by design.
    if hasattr(config, "kv_lora_rank") or "num_key_value_heads" in config.attribute_map:
        del sizes["num_key_value_heads"]
    return sizes


def test_the_page_lists_forty_types_of_every_kind():
    assert len(set(MODEL_TYPES)) == len(MODEL_TYPES) >= 40
    assert {"dense decoder", "encoder", "mixture of experts"} <= KINDS.keys()


@needs_transformers
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_listed_type_is_tiny_random_and_loads_back(model_type, tmp_path):
    checkpoint = Checkpoint.from_transformers(model_type)
    sizes = sizes_of(load_back(checkpoint, tmp_path))
    assert len(set(sizes.values())) == len(sizes) >= 3, sizes
    assert sum(array.size for array in checkpoint.tensors.values()) < 100_000
    # transformers starts norms as ones and biases as zeros.
    constant = [name for name, array in checkpoint.tensors.items() if array.size > 1 and np.ptp(array) == 0]
    assert constant == []
    vectors = [array.tobytes() for array in checkpoint.tensors.values() if array.ndim == 1]
    assert len(set(vectors)) == len(vectors)


@needs_transformers
@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 5}),
        ("llama", {"vocab_size": 28, "num_hidden_layers": 12}),
        ("bert", {"hidden_size": 22}),
        ("gpt2", {"hidden_size": 48}),
        ("gemma2", {"num_hidden_layers": 5}),
        ("mixtral", {"num_local_experts": 9}),
    ],
)
def test_the_other_sizes_adapt_to_overrides(model_type, overrides, tmp_path):
    import torch

    model = load_back(Checkpoint.from_transformers(model_type, **overrides), tmp_path)
    assert {name: getattr(model.config, name) for name in overrides} == overrides
    sizes = sizes_of(model)
    assert len(set(sizes.values())) == len(sizes), sizes
    assert model(torch.tensor([[3, 4, 5]])).logits.isfinite().all()


@needs_transformers
def test_the_examples_on_the_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall("```python\n(.*?)```", PAGE, re.DOTALL)), {})
    assert Checkpoint.read("tests/checkpoints/llama").tensors["model.embed_tokens.weight"].shape == (37, 32)


@needs_transformers
def test_a_dict_overrides_a_nested_config():
    config = Checkpoint.from_transformers("llava", text_config={"num_hidden_layers": 2}).config
    assert (config["text_config"]["num_hidden_layers"], config["text_config"]["hidden_size"]) == (2, 32)


@needs_transformers
@pytest.mark.parametrize(("overrides", "pattern"), [({}, "ME*-M"), ({"hybrid_override_pattern": "M*-"}, "M*-")])
def test_the_config_has_the_derived_fields_that_published_ones_have(overrides, pattern):
    checkpoint = Checkpoint.from_transformers("nemotron_h", **overrides)
    layers = {name.split(".")[2] for name in checkpoint.tensors if ".layers." in name}
    assert checkpoint.config["hybrid_override_pattern"] == pattern
    assert checkpoint.config["num_hidden_layers"] == len(layers) == len(pattern)


@needs_transformers
def test_a_derived_field_that_transformers_refuses_is_left_out():
    assert "head_dim" not in Checkpoint.from_transformers("falcon").config


@needs_transformers
def test_architectures_chooses_the_head_of_a_model_in_stages(tmp_path):
    import torch

    checkpoint = Checkpoint.from_transformers("segformer", architectures=["SegformerForSemanticSegmentation"])
    assert checkpoint.config["hidden_sizes"] == [8, 16, 24, 32]
    assert np.ptp(checkpoint.tensors["decode_head.batch_norm.running_var"]) > 0
    assert load_back(checkpoint, tmp_path)(torch.ones(1, 3, 32, 32)).logits.isfinite().all()


@needs_transformers
def test_a_list_of_kinds_sets_the_number_of_layers(tmp_path):
    checkpoint = Checkpoint.from_transformers("lfm2", layer_types=["conv", "full_attention"])
    assert len(load_back(checkpoint, tmp_path).model.layers) == 2


@needs_transformers
def test_the_full_state_dict_has_tied_and_computed_tensors(tmp_path):
    usual = Checkpoint.from_transformers("marian").tensors
    full = Checkpoint.from_transformers("marian", full_state_dict=True)
    assert full.tensors.keys() - usual.keys() >= {"lm_head.weight", "model.encoder.embed_positions.weight"}
    assert np.array_equal(full.tensors["model.decoder.embed_tokens.weight"], usual["model.shared.weight"])
    assert full.tensors.keys() == load_back(full, tmp_path).state_dict().keys()


@needs_transformers
@pytest.mark.parametrize(("model_type", "size"), [("llama", 37), ("gpt2", 800), ("bert", 9)])
def test_the_tokenizer_fits_the_model(model_type, size, tmp_path):
    import transformers

    checkpoint = Checkpoint.from_transformers(model_type, tokenizer=True, vocab_size=size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.write(tmp_path))
    assert sorted(tokenizer.get_vocab().values()) == list(range(size))
    for field in ("pad_token_id", "bos_token_id", "eos_token_id"):
        assert getattr(tokenizer, field) == checkpoint.config.get(field)
    assert tokenizer.decode(tokenizer.encode("a cab")) == "a cab"


@needs_transformers
def test_a_build_is_repeatable_and_leaves_no_trace(capfd):
    import torch

    first = Checkpoint.from_transformers("llama")
    torch.manual_seed(5)
    state = torch.get_rng_state()
    second = Checkpoint.from_transformers("llama")
    assert first.config == second.config
    assert all(np.array_equal(array, second.tensors[name]) for name, array in first.tensors.items())
    assert torch.equal(state, torch.get_rng_state())
    assert logging.getLogger().isEnabledFor(logging.WARNING)
    assert capfd.readouterr() == ("", "")


@needs_transformers
@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("lama", {}, "no model type 'lama'; did you mean 'llama'"),
        ("llama", {"hiden_size": 8}, "no field 'hiden_size'; did you mean 'hidden_size'"),
        ("llama", {"hidden_size": True}, "hidden_size must be a positive integer, not True"),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 3}, "does not divide the 4 attention heads"),
        ("bert", {"hidden_size": 10, "num_attention_heads": 4}, "cannot build a tiny bert .*not a multiple"),
        ("llama", {"architectures": ["LlamaForCasualLM"]}, "no architecture .*; did you mean 'LlamaForCausalLM'"),
        ("llama", {"architectures": ["BertModel"]}, "BertModel is no architecture of the model type 'llama'"),
        ("llama", {"architectures": "LlamaModel"}, "architectures must be a list"),
        ("vit", {"tokenizer": True}, "a vit config has no vocab_size"),
        ("llama", {"vocab_size": 10**9}, "would not be tiny.*model.embed_tokens.weight"),
    ],
)
def test_bad_input_is_named(model_type, overrides, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint.from_transformers(model_type, **overrides)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match=r"from_transformers needs torch.*transformers"):
        Checkpoint.from_transformers("llama")
