"""The ids of a checkpoint's cases are the same with any transformers, or with none."""

import sys

import pytest
from case_runner import cases_of, copy_of, outcome
from published_models import DECODER, decoder

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.builders.transformers_source import DERIVED, source_of
from pytest_ckptguard.errors import CannotBuild

# As transformers 4 wrote its classes, with the defaults as arguments.
CONFIG_CLASS = """
class LlamaConfig(PretrainedConfig):
    model_type = "llama"

    def __init__(self, hidden_size=8, num_key_value_heads=None, hidden_act="silu", mlp_bias=False, rope_theta=5e5):
        if num_key_value_heads is None:
            num_key_value_heads = (
                num_attention_heads
            )
        self.num_key_value_heads = num_key_value_heads
        self.hidden_act = hidden_act
        self.mlp_bias = mlp_bias or hidden_size > 8
"""
LAYER = {"layers.0.self_attn.q_proj.weight": (16, 16), "embed_tokens.weight": (37, 16)}
SIZES = {"model_type": "llama", "hidden_size": 16, "num_attention_heads": 4}
MODELS = {
    "decoder": decoder,
    "bare": lambda folder: Checkpoint.synthetic(SIZES, LAYER).write(folder),
    "tied by default": lambda folder: Checkpoint.synthetic(SIZES, {f"model.{k}": v for k, v in LAYER.items()}).write(
        folder
    ),
    "nested": lambda folder: Checkpoint.synthetic(
        {"model_type": "llava", "eos_token_id": 2, "text_config": DECODER}, LAYER
    ).write(folder),
}


def install_version_4(folder, monkeypatch):
    package = folder / "transformers"
    (package / "models/llama").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "models/llama/configuration_llama.py").write_text(CONFIG_CLASS)
    monkeypatch.syspath_prepend(folder)


@pytest.mark.parametrize("model", MODELS)
def test_a_case_that_needs_transformers_keeps_its_id_and_says_why_it_is_skipped(model, tmp_path, monkeypatch):
    copy = copy_of(MODELS[model](tmp_path / "model"), tmp_path)
    ids = list(cases_of(copy, "forms", "config-values"))
    install_version_4(tmp_path / "site", monkeypatch)
    assert list(cases_of(copy, "forms", "config-values")) == ids
    monkeypatch.setitem(sys.modules, "transformers", None)
    cases = cases_of(copy, "forms", "config-values")
    assert list(cases) == ids
    chosen = (case for case in cases.values() if case.fault.startswith(("default", "prefix", "tie", "nested")))
    found = [outcome(copy, case.write, str, tmp_path) for case in chosen]
    reasons = {str(result) for result in found if isinstance(result, CannotBuild)}
    assert ["it is not installed" in reason for reason in reasons] == [True]


def test_the_defaults_of_version_4_are_read_where_nothing_changes_them(tmp_path, monkeypatch):
    install_version_4(tmp_path, monkeypatch)
    expected = {"hidden_act": "silu", "rope_theta": 5e5, "num_key_value_heads": DERIVED, "tie_word_embeddings": True}
    assert source_of("llama").defaults == expected


def test_a_form_without_a_default_has_a_control_with_that_default(tmp_path, monkeypatch):
    install_version_4(tmp_path / "site", monkeypatch)
    copy = copy_of(decoder(tmp_path / "model"), tmp_path)
    cases = cases_of(copy, "forms")
    control = outcome(copy, cases["forms/default-omitted:rope_theta"].control, Checkpoint.read, tmp_path)
    assert control.config["rope_theta"] == 5e5
    # The head is not tied, and would be without the flag.
    assert "another default" in str(
        outcome(copy, cases["forms/default-omitted:tie_word_embeddings"].write, str, tmp_path)
    )
