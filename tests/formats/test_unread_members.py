"""What a file holds beside plain tensors gets no case, so the format names it for the summary."""

import numpy as np
import pytest
from case_runner import cases_of, copy_of, outcome
from format_samples import make

from pytest_ckptguard.formats.layout import Layout


def test_a_plain_file_is_checked_whole(tmp_path):
    assert Layout.read(make("npz", tmp_path)).format.why_partly_checked == ""


def test_arrays_of_strings_are_named(tmp_path):
    np.savez(tmp_path / "model.npz", weight=np.ones(3), labels=np.array(["a"]), notes=np.array(["b"]))
    assert "model.npz holds labels.npy and 1 more," in Layout.read(tmp_path / "model.npz").format.why_partly_checked


def test_a_sparse_tensor_is_named(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"model": {"weight": torch.ones(3), "mask": torch.eye(3).to_sparse()}}, tmp_path / "model.pt")
    assert Layout.read(tmp_path / "model.pt").format.unread == ["model.mask"]


def test_onnx_names_narrow_weights_and_skips_those_whose_shape_is_free(tmp_path):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    weights = [onnx.numpy_helper.from_array(np.ones((4, 2), np.float32), "scales")]
    weights.append(helper.make_tensor("packed", onnx.TensorProto.INT4, (4, 2), bytes(4), raw=True))
    node = helper.make_node("Custom", ["scales", "packed"], ["y"], domain="own")
    graph = helper.make_graph([node], "g", [], [helper.make_tensor_value_info("y", 1, [4])], weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), tmp_path / "model.onnx")
    copy = copy_of(tmp_path / "model.onnx", tmp_path)
    assert copy.layout.format.unread == ["packed"]
    [case] = cases_of(copy, "tensor-shape").values()
    assert "does not fix the shape" in str(outcome(copy, case.write, str, tmp_path))
