import shutil
from importlib.util import find_spec

import pytest
from example_runs import ROOT, copy_of, run_pytest


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")
def test_llama_cpp_loads_every_valid_variant_and_refuses_the_damaged_files(tmp_path):
    pytest.importorskip("gguf")
    run = run_pytest(copy_of("llama_cpp", tmp_path), tmp_path)
    assert run.code == 0, run.output
    assert run.verdicts(group="valid") - {"skipped"} == {"loaded-unchecked"}
    assert run.verdicts(group="tensor-missing") == {"rejected"}


def test_mlx_lm_ignores_the_options_that_the_readme_shows(tmp_path):
    if not find_spec("mlx_lm"):  # importing it here would take seconds
        pytest.skip("could not import 'mlx_lm'")
    run = run_pytest(copy_of("mlx_lm", tmp_path), tmp_path, "-k", "llama")
    assert run.verdicts(case="options/hidden_act:gelu") == run.verdicts(case="options/rope_type:yarn") == {"changed"}
    assert run.verdicts(case="options/control") == run.verdicts(case="options/mlp_bias:true") == {"loaded"}
    shown = (ROOT / "README.md").read_text("utf-8").partition("```text")[2].partition("```")[0]
    assert " ".join(shown.split()) in " ".join(run.output.split())
