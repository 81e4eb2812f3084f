import shutil

import pytest
from example_runs import copy_of, run_pytest


@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")
def test_llama_cpp_loads_every_valid_variant_and_refuses_the_damaged_files(tmp_path):
    pytest.importorskip("gguf")
    run = run_pytest(copy_of("llama_cpp", tmp_path), tmp_path)
    assert run.code == 0, run.output
    assert run.verdicts(group="valid") - {"skipped"} == {"loaded-unchecked"}
    assert run.verdicts(group="tensor-missing") == {"rejected"}
