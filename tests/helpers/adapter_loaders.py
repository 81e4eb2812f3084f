"""A strict loader of ONNX, DCP and .nemo, made of named checks, any one of which can be taken out.

They share no code with the package. Each returns the arrays by name.
"""

import gzip
import hashlib
import io
import math
import os
import pickle
import tarfile
import zlib
from pathlib import Path

import numpy as np
import yaml
from adapter_samples import CONFIG, shapes_for
from checked_readers import Refused


def attempt(check, name, function, *arguments, **keywords):
    """Make a check of a step that raises."""
    try:
        return function(*arguments, **keywords)
    except Refused:
        raise
    except Exception:
        check(name, False)
        raise


def check_model(check, config, arrays):
    check("sizes", all(type(config.get(name)) is int and config[name] > 0 for name in CONFIG))
    check("shapes", {name: array.shape for name, array in arrays.items()} == shapes_for(config))
    check("floats", all(array.dtype == np.float32 for array in arrays.values()))
    return arrays


def load_onnx(check, file):
    """It knows no model but the graph, as a runtime does."""
    import onnx

    model = attempt(check, "protobuf", lambda: onnx.ModelProto.FromString(file.read_bytes()))
    check("graph", model.HasField("graph"))
    check("ir version", 0 < model.ir_version <= onnx.IR_VERSION)
    model.ir_version = onnx.IR_VERSION
    check("opset", model.opset_import)
    arrays = {}
    for proto in model.graph.initializer:
        check("unique names", proto.name not in arrays)
        arrays[proto.name] = _onnx_array(check, onnx, proto, file.parent)
        proto.CopyFrom(onnx.numpy_helper.from_array(arrays[proto.name], proto.name))
    known = {*arrays, *(value.name for value in model.graph.input)}
    for node in model.graph.node:
        check("inputs exist", known.issuperset(node.input))
        known.update(node.output)
        for attribute in node.attribute:
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(_onnx_array(check, onnx, attribute.t, file.parent)))
    if model.opset_import and model.graph.node:
        attempt(check, "inference", onnx.shape_inference.infer_shapes, model, check_type=True, strict_mode=True)
    return {name: array for name, array in arrays.items() if name not in ("shape", "spare")}


def _onnx_array(check, onnx, proto, folder):
    types = {1: np.float32, 6: np.int32, 7: np.int64}
    check("data type", proto.data_type in types)
    dtype, dims = np.dtype(types.get(proto.data_type, np.float32)), list(proto.dims)
    check("dims", min(dims, default=0) >= 0)
    check("no overflow", math.prod(dims) < 2**63)
    if math.prod(dims) >= 2**63:
        dims = dims[:-2]  # what a count in 64 bits comes to
    needed = math.prod(dims) * dtype.itemsize
    check("one field", not (proto.float_data and proto.raw_data))
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        data = _onnx_external(check, {entry.key: entry.value for entry in proto.external_data}, folder, needed)
    else:
        data = proto.raw_data or np.array(proto.float_data, np.float32).tobytes()
    if needed >= 0:
        check("data size", len(data) == needed)
        data = data[:needed].ljust(needed, b"\0")
    return np.frombuffer(data, dtype).reshape(dims)


def _onnx_external(check, keys, folder, needed):
    check("location", "location" in keys)
    file = Path(os.path.normpath(folder / keys["location"]))
    check("inside the folder", file.is_relative_to(folder))
    check("data file", file.is_file())
    data = file.read_bytes()
    check("checksum", keys.get("checksum") in (None, hashlib.sha1(data).hexdigest()))
    check("numbers", all(keys.get(key, "0").lstrip("-").isdecimal() for key in ("offset", "length")))
    offset = int(keys.get("offset", 0))
    length = int(keys.get("length", len(data) - offset))
    check("not negative", offset >= 0 and length >= 0)
    check("in the file", offset + length <= len(data))
    if length < 0:  # as if it were not stated
        length = needed
    return data[offset:][:length].ljust(length, b"\0")


def load_dcp(check, file):
    import torch

    metadata = attempt(check, "pickle", lambda: pickle.loads(file.read_bytes()))
    check("metadata", hasattr(metadata, "state_dict_metadata"))
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}

    def item(name, offsets):
        place = places[name, offsets]
        check("data file", (file.parent / place.relative_path).is_file())
        data = (file.parent / place.relative_path).read_bytes()
        check("in the file", place.offset + place.length <= len(data))
        stream = io.BytesIO(data[place.offset :][: place.length])
        return attempt(check, "item loads", torch.load, stream, weights_only=True)

    def tensor(name, described):
        whole, counts = torch.zeros(described.size, dtype=described.properties.dtype), torch.zeros(described.size)
        for chunk in described.chunks:
            region = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            if not check("chunk inside", whole[region].shape == chunk.sizes):
                return whole.numpy()
            counts[region] += 1
            if check("chunk stored", (name, chunk.offsets) in places):
                value = item(name, chunk.offsets)
                check("is a tensor", isinstance(value, torch.Tensor))
                check("item shape", value.shape == chunk.sizes)
                check("item dtype", value.dtype == whole.dtype)
                whole[region] = value[tuple(map(slice, chunk.sizes))]
        check("covered", (counts > 0).all())
        check("no overlap", (counts < 2).all())
        return whole.numpy()

    described = metadata.state_dict_metadata
    arrays = {name[6:]: tensor(name, described[name]) for name in described if name.startswith("model.")}
    config = {name[7:]: item(name, None) for name in described if name.startswith("config.")}
    return check_model(check, config, arrays)


def load_nemo(check, file):
    import torch

    data = attempt(check, "file", file.read_bytes)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error):
            check("gzip", False)
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data[10:])
    files = attempt(check, "tar", _untarred, check, data)
    check("config there", "model_config.yaml" in files)
    check("weights there", "model_weights.ckpt" in files)
    text = files.get("model_config.yaml", yaml.safe_dump(CONFIG))
    config = attempt(check, "yaml", yaml.safe_load, text)
    if check("mapping", isinstance(config, dict)):
        check("unique keys", len(yaml.compose(text).value) == len(config))
    else:
        config = CONFIG
    if "model_weights.ckpt" not in files:
        return {}
    state = attempt(check, "weights load", torch.load, io.BytesIO(files["model_weights.ckpt"]), weights_only=True)
    return check_model(check, config, {name: tensor.numpy() for name, tensor in state.items()})


def _untarred(check, data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        files = {Path(info.name).name: archive.extractfile(info).read() for info in archive if info.isfile()}
        if not check("headers whole", not data[archive.offset :].strip(b"\0")):
            start = archive.offset + tarfile.BLOCKSIZE
            files["model_weights.ckpt"] = data[start : start + int(data[archive.offset + 124 :][:11], 8)]
    return files


LOADERS = {"onnx": load_onnx, "dcp": load_dcp, "nemo": load_nemo}
