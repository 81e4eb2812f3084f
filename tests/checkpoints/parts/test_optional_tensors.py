"""Tensors and layers that a valid checkpoint may lack, and so get no case."""

import numpy as np
import pytest
from part_runs import arrays, write_files

from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.model.structure import ModelStructure
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.formats.layout import Layout


def case_ids(tmp_path, checkpoint, *groups):
    (tmp_path / "work").mkdir()
    workspace = CaseWorkspace.of(checkpoint, tmp_path / "work", 16)
    return {case.id for group in groups for case in plan(workspace, group).cases}


def in_layers(**shapes):
    return {f"layers.{layer}.{name}": array for layer in range(3) for name, array in arrays(layer, **shapes).items()}


def missing(tmp_path, tensors):
    ids = case_ids(tmp_path, write_files(tmp_path / "model", {"model.safetensors": tensors}), "tensor-missing")
    return {case_id.removeprefix("tensor-missing/") for case_id in ids}


@pytest.mark.parametrize(("down", "up"), [("lora_A", "lora_B"), ("lora_down", "lora_up")])
def test_an_adapter_may_lack_a_layer_or_an_alpha_but_not_half_a_pair(tmp_path, down, up):
    tensors = in_layers(**{f"q.{down}.weight": (2, 6), f"q.{up}.weight": (6, 2), "q.alpha": ()})
    assert missing(tmp_path, tensors) == {f"tensor:layers.{n}.q.{half}.weight" for n in (0, 2) for half in (down, up)}


def test_the_scale_of_a_cache_is_optional_but_weights_of_such_names_are_not(tmp_path):
    tensors = in_layers(attn__k_scale=(), attn__q_scale=6, snake__alpha=1)
    assert missing(tmp_path, tensors) == {
        *(f"tensor:layers.{n}.{name}" for n in (0, 2) for name in ("attn.q_scale", "snake.alpha")),
        "layer:layers.1",
    }


def test_the_packed_weights_of_bitsandbytes_have_a_free_shape(tmp_path):
    tensors = {"q.weight": np.zeros((18, 1), np.uint8), **arrays(q__weight__absmax=2, q__bias=6, k__weight=(18, 1))}
    structure = ModelStructure(Layout.read(write_files(tmp_path, {"model.safetensors": tensors})))
    assert set(filter(structure.has_free_shape, tensors)) == {"q.weight", "q.weight.absmax"}


def test_a_real_layer_of_a_gguf_file_stands_for_each_role(tmp_path):
    file = tmp_path / "model.gguf"
    writer = pytest.importorskip("gguf").GGUFWriter(file, "glm4")
    writer.add_block_count(3)
    writer.add_uint32("glm4.nextn_predict_layers", 1)
    writer.add_vocab_size(5)
    writer.add_token_list(list("abcde"))
    shapes = {f"blk.{layer}.ffn_up.weight": (8, 6) for layer in range(3)}
    for name, array in arrays(**shapes, token_embd__weight=(5, 6), blk__2__nextn__enorm__weight=6).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    ids = case_ids(tmp_path, file, "tensor-shape", "tensor-missing", "config")
    assert not [case_id for case_id in ids if "blk.2" in case_id or "vocab_size" in case_id]
    assert ids >= {
        "tensor-shape/grow-first:blk.1.ffn_up.weight",
        "tensor-missing/layer:blk.1",
        "config/plus-one:glm4.block_count",
    }
