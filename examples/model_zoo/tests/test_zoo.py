import numpy as np
import pytest
import zoo


@pytest.mark.malformed_checkpoints
@pytest.mark.valid_variants
def test_loader(family, checkpoint):
    return zoo.load(family, checkpoint)


@pytest.fixture
def unmerged_adapter(draft_checkpoint):
    """Many projects pass over a tensor that they do not know. This one must not drop a fine-tune in silence."""
    draft_checkpoint.tensors["lora_A.weight"] = np.ones((2, 16), np.float32)
    return draft_checkpoint


@pytest.mark.malformed_checkpoints(groups=["tensor-dtype", "tensor-values"], fixtures=["unmerged_adapter"])
def test_stricter_rules(family, checkpoint):
    return zoo.load(family, checkpoint)


@pytest.mark.optimized_mode
@pytest.mark.parametrize("family", ["llama"])
def test_an_oversized_embedding_is_named(family, valid_checkpoint, tmp_path):
    valid_checkpoint.tensors["model.embed_tokens.weight"] = np.ones((40, 16), np.float32)
    with pytest.raises(ValueError, match=r"embed_tokens.*\(40, 16\).*\(37, 16\)"):
        zoo.load(family, valid_checkpoint.write(tmp_path))


@pytest.mark.parametrize("family", ["gpt2"])
def test_fused_attention_is_split(family, valid_checkpoint, tmp_path):
    matrix, bias = zoo.load(family, valid_checkpoint.write(tmp_path))["layers"][1]["key"]
    assert np.array_equal(matrix.T, valid_checkpoint.tensors["h.1.attn.c_attn.weight"][:, 16:32])
    assert np.array_equal(bias, valid_checkpoint.tensors["h.1.attn.c_attn.bias"][16:32])
