import numpy as np
import pytest
from option_runs import judged_forms, named
from small_decoder import Runtime, valid_checkpoint

FORMS = ("kv-heads", "padded-heads", "dtype", "tie", "rope-theta", "other-value")


@pytest.mark.parametrize("runtime", [Runtime(), Runtime(dtype="bfloat16"), Runtime(bits=4)])
def test_rounding_makes_no_form_a_gap(tmp_path, runtime):
    judged = judged_forms(tmp_path, valid_checkpoint("llama"), runtime, *FORMS)
    assert not named(judged, "changed")
    assert {"kv-heads:ungrouped", "dtype:float16", "rope-theta:top-level"} <= named(judged, "loaded")
    assert not any(name.startswith("other-value") for name in judged)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heads_in_the_wrong_order_show_though_the_users_weights_hide_them(tmp_path, dtype):
    judged = judged_forms(tmp_path, valid_checkpoint("llama"), Runtime("tiled-heads", dtype=dtype), "kv-heads")
    assert named(judged, "changed") == {"kv-heads:ungrouped"}
    assert "at a distance of" in judged["kv-heads:ungrouped"].judgement.difference


def test_a_difference_that_coarse_rounding_may_hide_is_no_pass(tmp_path):
    def load(path, token_ids):
        return Runtime(bits=4)(path, token_ids) * (
            1.2 if b'"num_key_value_heads": 4' in (path / "config.json").read_bytes() else 1
        )

    judged = judged_forms(tmp_path, valid_checkpoint("llama"), load, "kv-heads")
    assert "kv-heads:ungrouped" in named(judged, "loaded-unchecked")


def test_an_output_that_no_weight_changes_proves_nothing(tmp_path):
    judged = judged_forms(tmp_path, valid_checkpoint("llama"), lambda path, ids: np.arange(41.0), "dtype")
    assert named(judged, "loaded-unchecked") == judged.keys() != set()
