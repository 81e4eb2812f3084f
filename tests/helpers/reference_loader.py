"""A small model, and a loader for it with every check named, so that a test can leave out any one."""

import json
import math
import re

import numpy as np

from pytest_ckptguard.formats.checkpoint import Checkpoint

CONFIG = {
    "model_type": "small",
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 28,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "type_vocab_size": 1,
    "layer_types": ["local", "global"],
}
HEADS, HEAD_SIZE = 4, 4
SIZES = [key for key, value in CONFIG.items() if isinstance(value, int)]


def shapes_for(config):
    hidden = config["hidden_size"]
    shapes = {"embed.weight": (config["vocab_size"], hidden), "token_type.weight": (config["type_vocab_size"], hidden)}
    for layer in range(config["num_hidden_layers"]):
        shapes[f"layers.{layer}.up.weight"] = (config["intermediate_size"], hidden)
        shapes[f"layers.{layer}.k_proj.weight"] = (config["num_key_value_heads"] * HEAD_SIZE, hidden)
        shapes[f"layers.{layer}.norm.weight"] = (hidden,)
        for expert in range(config.get("num_experts", 0)):
            shapes |= {f"layers.{layer}.experts.{expert}.{name}": (hidden,) for name in ("gain", "shift")}
    return shapes


def small_model(**more):
    return Checkpoint.synthetic(CONFIG | more, shapes_for(CONFIG | more))


def shape_check(shape, wanted):
    """The one check that tells this wrong shape from the right one."""
    if len(shape) != len(wanted):
        return "rank-high" if len(shape) > len(wanted) else "rank-low"
    if 0 in shape:
        return "not-empty"
    if shape == wanted[::-1]:
        return "orientation"
    axis = next(axis for axis in range(len(shape)) if shape[axis] != wanted[axis])
    if shape[axis] == 1:
        return "no-broadcast"
    if wanted[axis] > 1 and 2 * min(shape[axis], wanted[axis]) == max(shape[axis], wanted[axis]):
        return "not-twice" if shape[axis] > wanted[axis] else "not-half"
    return f"{'last' if axis else 'first'}-axis-{'long' if shape[axis] > wanted[axis] else 'short'}"


def presence_check(name, stored):
    for check, pattern in {"layer-present": r"layers\.\d+\.", "expert-present": r".*experts\.\d+\."}.items():
        module = re.match(pattern, name)
        if module and not any(other.startswith(module[0]) for other in stored):
            return check
    return "tensor-present"


class Loader:
    """Where the check ``lacks`` would refuse, it carries on as careless loaders do: with a default, or with less."""

    def __init__(self, lacks=None):
        self.lacks = lacks

    def __call__(self, folder):
        config = self.config(folder)
        wanted = shapes_for(config)
        stored = self.tensors(folder)
        if stored is None:
            return {}
        for name in stored.keys() - wanted.keys():
            self.refuse("no-extra-tensor", name)
        for name, shape in wanted.items():
            if name not in stored:
                self.refuse(presence_check(name, stored), name)
                continue
            if stored[name].shape != shape:
                self.refuse(shape_check(stored[name].shape, shape), name)
            if stored[name].dtype.kind != "f":
                self.refuse("float", name)
            if np.isnan(stored[name]).any():
                self.refuse("no-nan", name)
            if np.isinf(stored[name]).any():
                self.refuse("no-infinity", name)
        return {name: array.tolist() for name, array in stored.items()}

    def refuse(self, check, subject):
        if check != self.lacks:
            raise ValueError(f"{subject} fails the check {check}")

    def read(self, path):
        if path.is_symlink() and path.readlink().name == path.name:
            return self.refuse("no-loop", path)
        if not path.is_file():
            return self.refuse("is-file" if path.exists() else "link-resolves" if path.is_symlink() else "exists", path)
        data = path.read_bytes()
        for check, is_wrong in {
            "has-bytes": not data,
            "no-pointer": data.startswith(b"version https://git-lfs.github.com/spec/v1\n"),
            "no-html": data.startswith(b"<!DOCTYPE html>"),
            "no-gguf": data.startswith(b"GGUF"),
            "not-blank": data and not any(data),
        }.items():
            if is_wrong:
                return self.refuse(check, path)
        return data

    def config(self, folder):
        text = self.read(folder / "config.json")
        try:
            config = CONFIG if text is None else json.loads(text)
        except json.JSONDecodeError:
            config = self.refuse("json", "config.json") or CONFIG
        if not isinstance(config, dict):
            config = self.refuse("object", "config.json") or CONFIG
        config = {**config, **{key: self.size(config, key) for key in SIZES}}
        if config["model_type"] != "small":
            self.refuse("whole-model-type" if config["model_type"].startswith("small") else "model-type", "model_type")
        if config["hidden_size"] == CONFIG["hidden_size"] and config["hidden_size"] % config["num_attention_heads"]:
            self.refuse("heads-divide", "num_attention_heads")
        if config["num_attention_heads"] == HEADS and HEADS % config["num_key_value_heads"]:
            self.refuse("heads-grouped", "num_key_value_heads")
        kinds, layers = config["layer_types"], config["num_hidden_layers"]
        known = [kind for kind in kinds if kind in CONFIG["layer_types"]]
        if len(known) == layers < len(kinds):
            kinds = self.refuse("no-further-entry", "layer_types") or known
        if len(kinds) != layers:
            self.refuse("list-long" if len(kinds) > layers else "list-short", "layer_types")
        if not set(kinds) <= {"local", "global"}:
            self.refuse("list-entries", "layer_types")
        return config

    def size(self, config, key):
        if key not in config:
            return self.refuse("size-present", key) or CONFIG[key]
        value = config[key]
        if check := {type(None): "not-null", str: "not-string", bool: "not-bool", float: "whole"}.get(type(value)):
            return self.refuse(check, key) or CONFIG[key]
        if value <= 0:
            return self.refuse("not-negative" if value else "not-zero", key) or CONFIG[key]
        return value

    def tensors(self, folder):
        path = folder / "model.safetensors"
        data = self.read(path)
        if data is None:
            return None
        if len(data) < 8:
            return self.refuse("length-present", path)
        start = 8 + int.from_bytes(data[:8], "little")
        if start > len(data):
            return self.refuse("header-whole", path)
        header = json.loads(data[8:start])
        header.pop("__metadata__", None)
        lost = start + max(entry["data_offsets"][1] for entry in header.values()) - len(data)
        if lost:
            return self.refuse("data-whole" if lost > 1 else "last-byte", path)
        return {
            name: np.frombuffer(
                data,
                {"F32": "<f4", "I32": "<i4"}[entry["dtype"]],
                math.prod(entry["shape"]),
                start + entry["data_offsets"][0],
            ).reshape(entry["shape"])
            for name, entry in header.items()
        }
