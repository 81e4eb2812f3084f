"""The argument `token_ids` in whole runs."""

import pytest
from option_runs import needs_transformers, options_plan
from small_decoder import valid_checkpoint

TEST = """
import sys
import pytest
import small_decoder

@pytest.fixture
def valid_checkpoint(family):
    checkpoint = small_decoder.valid_checkpoint("llama")
    checkpoint.config["model_type"] = family
    return checkpoint

@pytest.mark.malformed_checkpoints(cases=["file/absent:model.safetensors"], families=["llama"])
@pytest.mark.valid_variants(cases=["options/control", "options/hidden_act:*", "valid/*-load"], families=["llama"])
def test_logits(checkpoint, token_ids):
    if "transformers" in sys.modules or type(token_ids) is not list:
        sys.exit(1)
    return small_decoder.Runtime(ignores=("hidden_act",))(checkpoint, token_ids)

@pytest.mark.valid_variants(groups=["options"], families=["own"], optimized=False)
def test_other_model(checkpoint, token_ids):
    return token_ids

@pytest.mark.parametrize("token_ids", ["mine"])
@pytest.mark.valid_variants(cases=["valid/odd-path"], families=["llama"], optimized=False)
def test_own_parameter(checkpoint, token_ids):
    return token_ids.upper()
"""


@needs_transformers
def test_outputs_are_compared_in_both_modes_and_what_was_not_is_said(project, tmp_path):
    for family in ("llama", "own"):  # this process may have the reference running already
        valid = valid_checkpoint("llama")
        valid.config["model_type"] = family
        options_plan(tmp_path, valid)
    project.write({"pyproject.toml": "[tool.ckptguard]", "test_it.py": TEST})
    result = project.run_with_report()
    assert result.named("failed") == {"test_logits[llama-options]", "test_logits[llama-options][-O]"}
    assert result.named("skipped") == {"test_other_model[own-options]"}
    assert result.verdicts("optimized") == {
        "file/absent:model.safetensors": "rejected",
        "valid/second-load": "loaded",
        "options/control": "loaded",
        "options/hidden_act:gelu": "changed",
        "options/hidden_act:relu": "changed",
    }
    assert "`hidden_act` is ignored" in result.case("options/hidden_act:gelu")["difference"]
    said = " ".join(result.output.partition("Not checked:")[2].split())
    assert "own: outputs were not compared with those of transformers: transformers" in said
    assert "where a test takes no `token_ids`" not in said  # another test of llama has compared them


RECORDED = """
import os, pytest, small_decoder

@pytest.fixture
def valid_checkpoint():
    return small_decoder.valid_checkpoint("llama")

@pytest.mark.valid_variants(cases=["options/control", "options/hidden_act:gelu"], optimized=False)
def test_logits(checkpoint, token_ids):
    if len(token_ids) < int(os.environ.get("FEWEST", 0)):
        raise ValueError("too short")
    return small_decoder.Runtime(ignores=("hidden_act",), bits=int(os.environ.get("BITS", 0)))(checkpoint, token_ids)
"""


@needs_transformers
def test_what_is_no_longer_checked_is_not_taken_for_fixed(project, tmp_path):
    options_plan(tmp_path, valid_checkpoint("llama"))
    project.write({"pyproject.toml": "[tool.ckptguard]", "test_it.py": RECORDED})
    project.run("--ckptguard-update-baseline")
    recorded = project.read("ckptguard-baseline.json")
    assert '"changed"' in recorded

    coarse = project.run_with_report("--ckptguard-update-baseline", env={"BITS": "4"})
    assert set(coarse.verdicts().values()) == {"loaded-unchecked"}
    assert project.read("ckptguard-baseline.json") == recorded

    refusing = project.run_with_report(env={"FEWEST": "10"})
    assert (refusing.code, refusing.verdicts()["options/control"]) == (1, "declined")
    assert "the loader refuses an input of 8 tokens" in " ".join(refusing.output.split())


def test_a_fixture_cannot_ask_for_token_ids(pytester):
    pytester.makepyfile(
        """
        import pytest

        @pytest.fixture
        def batch(token_ids):
            return [token_ids]

        @pytest.mark.valid_variants
        def test_it(checkpoint, token_ids, batch):
            pass
        """
    )
    result = pytester.runpytest("-p", "ckptguard", "--collect-only")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*the fixture 'batch' asks for `token_ids`*"])
