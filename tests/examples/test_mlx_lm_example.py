import importlib.util

import pytest
from example_runs import copy_of, run_pytest
from option_runs import needs_transformers


@needs_transformers
@pytest.mark.skipif(not importlib.util.find_spec("mlx_lm"), reason="could not import 'mlx_lm'")
def test_mlx_lm_is_faithful_on_sizes_and_biases_and_ignores_the_activation_and_rope_parameters(tmp_path):
    run = run_pytest(copy_of("mlx_lm", tmp_path), tmp_path, "-k", "llama-options")
    assert run.code == 1, run.output
    assert run.verdicts(case="options/hidden_act:gelu") == run.verdicts(case="options/rope_type:yarn") == {"changed"}
    assert len(run.report["causes"]) == 2
    assert run.verdicts(case="options/control") == run.verdicts(case="options/mlp_bias:true") == {"loaded"}
