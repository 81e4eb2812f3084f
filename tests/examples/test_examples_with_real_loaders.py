import shutil
from importlib.util import find_spec

import pytest
from example_runs import copy_of, run_pytest


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")
def test_llama_cpp_loads_every_valid_variant_and_refuses_the_damaged_files(tmp_path):
    pytest.importorskip("gguf")
    run = run_pytest(copy_of("llama_cpp", tmp_path), tmp_path)
    assert run.code == 0, run.output
    assert run.verdicts(group="valid") - {"skipped"} == {"loaded-unchecked"}
    assert run.verdicts(group="tensor-missing") == {"rejected"}


def test_mlx_lm_computes_the_control_and_ignores_the_activation(tmp_path):
    if not find_spec("mlx_lm"):  # importing it here would take seconds
        pytest.skip("could not import 'mlx_lm'")
    cases = [f"--ckptguard-case=options/{case}" for case in ("control", "hidden_act:gelu", "mlp_bias:true")]
    run = run_pytest(copy_of("mlx_lm", tmp_path), tmp_path, "-k", "llama and options", *cases)
    assert {case["case"]: case["verdict"] for case in run.report["cases"]} == {
        "options/control": "loaded",
        "options/hidden_act:gelu": "changed",
        "options/mlp_bias:true": "loaded",
    }, run.output
