"""A tiny model in ONNX, DCP and .nemo, as each format's own writer saves it, and each format's reference reader."""

import io
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import yaml

VOCABULARY, HIDDEN, MLP, LAYERS = 37, 16, 28, 2
CONFIG = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
TOKENS = np.array([3, 5, 36])


def shapes_for(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    shapes = {"embed.weight": (config["vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"layers.{layer}.mlp"
        shapes[f"{prefix}.up.weight"] = (hidden, mlp)
        shapes[f"{prefix}.up.bias"] = (mlp,)
        shapes[f"{prefix}.down.weight"] = (mlp, hidden)
    return shapes


def weights():
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal(shape, np.float32) for name, shape in shapes_for(CONFIG).items()}


def onnx_model():
    """Beside the weights it has a shape for Reshape, an initializer that no node uses, and a Constant node."""
    onnx = pytest.importorskip("onnx")
    helper, from_array = onnx.helper, onnx.numpy_helper.from_array
    nodes = [helper.make_node("Gather", ["embed.weight", "tokens"], ["x0"])]
    for layer in range(LAYERS):
        prefix = f"layers.{layer}.mlp"
        nodes += [
            helper.make_node("MatMul", [f"x{layer}", f"{prefix}.up.weight"], [f"up{layer}"]),
            helper.make_node("Add", [f"up{layer}", f"{prefix}.up.bias"], [f"sum{layer}"]),
            helper.make_node("MatMul", [f"sum{layer}", f"{prefix}.down.weight"], [f"x{layer + 1}"]),
        ]
    nodes += [
        helper.make_node("Constant", [], ["scale"], value=from_array(np.linspace(1, 2, HIDDEN, dtype=np.float32))),
        helper.make_node("Mul", [f"x{LAYERS}", "scale"], ["scaled"]),
        helper.make_node("Reshape", ["scaled", "shape"], ["out"]),
    ]
    arrays = {**weights(), "shape": np.array([3, 4, 4]), "spare": np.ones((3, 7), np.float32)}
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info("tokens", onnx.TensorProto.INT64, [3])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, [3, 4, 4])],
        [from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def write_onnx(folder, external=True, **options):
    options = {"location": "model.onnx.data", "size_threshold": 96, "convert_attribute": True, **options}
    pytest.importorskip("onnx").save(onnx_model(), folder / "model.onnx", save_as_external_data=external, **options)
    return folder / "model.onnx"


def read_onnx(file):
    import onnx

    onnx.checker.check_model(file, full_check=True)
    graph = onnx.load(file).graph
    constants = [attribute.t for node in graph.node for attribute in node.attribute]
    # Older versions check the size of external data only here, and cannot convert every type that `contents` adds.
    held = [proto for proto in (*graph.initializer, *constants) if "ckptguard" not in proto.name]
    arrays = {proto.name: onnx.numpy_helper.to_array(proto) for proto in held}
    return {name: array for name, array in arrays.items() if name not in ("shape", "spare", "")}


def run_onnx(file):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(file, options).run(None, {"tokens": TOKENS})[0]


def torch_weights():
    torch = pytest.importorskip("torch")
    return {name: torch.from_numpy(array) for name, array in weights().items()}


def save_dcp(folder, state, planner=None, **options):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is one process
        writer = dcp.FileSystemWriter(folder, sync_files=False, **options)
        dcp.save(state, storage_writer=writer, planner=planner, no_dist=True)
    return folder / ".metadata"


def write_dcp(folder, **options):
    model = torch_weights()
    moments = {name: {"exp_avg": tensor / 2} for name, tensor in model.items()}
    optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": list(model)}]}
    return save_dcp(folder, {"model": model, "optim": optimizer, "config": CONFIG, "step": 5}, **options)


def load_dcp(folder, state):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            dcp.load(state, checkpoint_id=folder, no_dist=True)
        except dcp.CheckpointException as error:  # which is no Exception
            raise RuntimeError(str(error)) from None
    return state


def read_dcp(file):
    import torch

    model = {name: torch.zeros(shape) for name, shape in shapes_for(CONFIG).items()}
    return {name: tensor.numpy() for name, tensor in load_dcp(file.parent, {"model": model})["model"].items()}


def write_nemo(folder, mode="w:", **options):
    with tempfile.TemporaryDirectory() as inside:
        pytest.importorskip("torch").save(torch_weights(), Path(inside, "model_weights.ckpt"), **options)
        Path(inside, "model_config.yaml").write_text(yaml.safe_dump({"target": "zoo.Tiny", **CONFIG}), newline="\n")
        Path(inside, "vocab.txt").write_text("a\nb\n" * 500)
        with tarfile.open(folder / "tiny.nemo", mode) as archive:
            archive.add(inside, arcname=".")
    return folder / "tiny.nemo"


def unpack_nemo(file):
    """The config and the weights. NeMo has no small library, and it reads a file in these steps."""
    import torch

    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(file) as archive:
            archive.extractall(folder, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
        config = yaml.safe_load(Path(folder, "model_config.yaml").read_bytes())
        state = torch.load(Path(folder, "model_weights.ckpt"), weights_only=True)
    return config, state


def read_nemo(file):
    config, state = unpack_nemo(file)
    if not CONFIG.items() <= config.items():
        raise ValueError(f"another config: {config}")
    return {name: tensor.numpy() for name, tensor in state.items()}


def shapes_in(file):
    """The shape of each weight of a DCP or .nemo checkpoint, from a load that knows no model."""
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    if file.suffix == ".nemo":
        return {name: tensor.shape for name, tensor in unpack_nemo(file)[1].items()}
    buffer = io.BytesIO()
    dcp_to_torch_save(file.parent, buffer)
    buffer.seek(0)
    return {name: tensor.shape for name, tensor in torch.load(buffer, weights_only=True)["model"].items()}


WRITERS = {
    "onnx": write_onnx,
    "onnx-inline": lambda folder: write_onnx(folder, external=False),
    "onnx-files": lambda folder: write_onnx(folder, all_tensors_to_one_file=False, convert_attribute=False),
    "dcp": write_dcp,
    "dcp-files": lambda folder: write_dcp(folder, single_file_per_rank=False),
    "nemo": write_nemo,
    "nemo-gzip": lambda folder: write_nemo(folder, "w:gz"),
    "nemo-legacy": lambda folder: write_nemo(folder, "w:gz", _use_new_zipfile_serialization=False),
}
READERS = {"onnx": read_onnx, "dcp": read_dcp, "nemo": read_nemo}
