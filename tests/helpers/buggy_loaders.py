"""Loaders of the models in ``published_models`` that are right, unless they are given one bug by name."""

import json
import math
import re

import ml_dtypes
import numpy as np
from published_models import DECODER, decoder_shapes

DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": ml_dtypes.bfloat16, "I32": "<i4", "I64": "<i8"}
OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "parametrizations.weight.original0": "weight_g"}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Loader:
    def __init__(self, bug=None):
        self.bug = bug

    def check(self, name, holds, subject):
        """Refuse unless it holds, or unless the bug is that this check is lacking."""
        if not holds and self.bug != f"no check: {name}":
            raise ValueError(f"{subject} fails the check {name}")
        return holds

    def demand(self, name, holds):
        """A check that only the loader with this bug makes."""
        if not holds and self.bug == f"demands {name}":
            raise ValueError(f"it demands {name}")

    def read_tensors(self, file):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        header.pop("__metadata__", None)
        dtypes = DTYPES | {"BF16": "<f2"} if self.bug == "reads BF16 as F16" else DTYPES
        arrays = {}
        for name, entry in header.items():
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            array = np.frombuffer(data, dtypes[entry["dtype"]], count, offset).reshape(entry["shape"])
            arrays[name] = array if array.dtype.kind == "i" else array.astype(np.float32)
        return arrays


class DecoderLoader(Loader):
    def __call__(self, folder):
        config = self.config(folder)
        stored = self.renamed(self.stored(folder))
        self.check_tokens(folder, config)
        settings = self.rope(config) | self.behaviour(config) | self.tokenizer(folder)
        return settings | self.quantised(config, stored) | self.weights(config, stored)

    def config(self, folder):
        text = (folder / "config.json").read_bytes()
        self.demand("no BOM", text.startswith(b"{"))
        self.demand("strict JSON", b"Infinity" not in text)
        is_first_kept = self.bug == "takes the first value"
        config = json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1] if is_first_kept else pairs))
        kind = config["model_type"]
        self.check("known model type", kind.startswith("llama"), "model_type")
        self.check("exact model type", kind == "llama" or not kind.startswith("llama"), "model_type")
        for key in (*SIZES, "num_key_value_heads", "head_dim"):
            if isinstance(config.get(key), float):
                self.check("whole sizes", False, key)
                config[key] = int(config[key])
        self.demand("head_dim", "head_dim" in config)
        self.demand("initializer_range", "initializer_range" in config)
        self.demand("no null", None not in (config.get("head_dim", 0), config.get("num_key_value_heads", 0)))
        heads = config["num_attention_heads"]
        config["head_dim"] = config.get("head_dim") or config["hidden_size"] // heads
        config["num_key_value_heads"] = config.get("num_key_value_heads") or heads
        kinds = [kind for kind in config["layer_types"] if kind in DECODER["layer_types"]]
        self.check("count of layer types", len(kinds) == config["num_hidden_layers"], "layer_types")
        self.check("no further layer type", kinds == config["layer_types"], "layer_types")
        return config

    def stored(self, folder):
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if self.bug == "reads every file":
            return {k: v for file in sorted(folder.glob("*.safetensors")) for k, v in self.read_tensors(file).items()}
        if self.bug == "reads subfolders":
            return self.read_tensors(max(folder.rglob("model.safetensors")))
        self.demand("an index", index.exists())
        self.demand("no index beside the file", not (index.exists() and single.exists()))
        if single.exists() and not (self.bug == "prefers the index" and index.exists()):
            return self.read_tensors(single)
        if not index.exists():
            self.check("weights exist", False, "model.safetensors")
            return {name: np.zeros(shape, np.float32) for name, shape in decoder_shapes(DECODER).items()}
        document = json.loads(index.read_bytes())
        self.demand("total_size", "total_size" in document.get("metadata", {}))
        listed = document["weight_map"]
        self.demand("the usual shard names", all(name.startswith("model-0") for name in listed.values()))
        self.demand("no links", not any((folder / file).is_symlink() for file in listed.values()))
        self.demand("unique entries", all(index.read_text().count(f'"{name}"') == 1 for name in listed))
        if self.bug != "prefers the index" and not any((folder / file).exists() for file in listed.values()):
            self.check("shards exist", self.bug != "trusts the index", index.name)
            return {k: v for file in folder.glob("model-*") for k, v in self.read_tensors(file).items()}
        shards = {file: self.read_tensors(folder / file) for file in sorted(set(listed.values()))}
        self.demand("every listed tensor", all(name in shards[file] for name, file in listed.items()))
        if self.bug == "takes the first copy":
            return {name: array for shard in reversed(shards.values()) for name, array in shard.items()}
        return {name: shards[file][name] for name, file in listed.items() if name in shards[file]}

    def renamed(self, stored):
        self.demand("known names", not any("v_head" in name for name in stored))
        self.demand("no buffer", not any("inv_freq" in name for name in stored))
        self.demand("no table", not any("_cached" in name for name in stored))
        self.demand("position_ids", "model.position_ids" in stored)
        self.demand("the prefix", any(name.startswith("model.") for name in stored))
        self.demand("no wrapper", not any(name.startswith("module.") for name in stored))
        renamed = {}
        for name, array in stored.items():
            name = re.sub(r"^(module|_orig_mod)\.", "", name)
            for old, new in OLD_NAMES.items():
                self.demand(f"no {old}", old not in name)
                name = name.replace(old, new)
            if name.endswith("scale"):
                self.demand("scalars", array.shape == ())
                array = array.reshape(()) if array.shape == (1,) else array
            renamed[name if name.startswith(("model.", "lm_head")) else f"model.{name}"] = array
        return renamed

    def check_tokens(self, folder, config):
        ids = config["eos_token_id"]
        self.demand("one eos_token_id", isinstance(ids, int))
        file = folder / "generation_config.json"
        self.demand("a generation config", file.exists())
        more = json.loads(file.read_bytes())["eos_token_id"] if file.exists() else ids
        self.check("token ids", max(np.max(ids), np.max(more)) < config["vocab_size"], "eos_token_id")
        added = [token["id"] for token in json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]]
        self.check("tokenizer", max(added, default=0) < config["vocab_size"], "the vocabulary")

    def tokenizer(self, folder):
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        merges = [merge for merge in model["merges"] if isinstance(merge, str) or self.bug != "skips pairs"]
        merged = [model["vocab"]["".join(merge).replace(" ", "")] for merge in merges]
        end = json.loads((folder / "tokenizer_config.json").read_bytes())["eos_token"]
        end = end if isinstance(end, str) else None if self.bug == "skips token objects" else end["content"]
        return {"tokens": np.array([*merged, model["vocab"].get(end, 0)])}

    def rope(self, config):
        nested = {} if self.bug == "ignores rope_parameters" else config.get("rope_parameters") or {}
        self.demand("a mapping in rope_scaling", config.get("rope_scaling", {}) is not None)
        block = nested | (config.get("rope_scaling") or {})
        theta = block.get("rope_theta", config.get("rope_theta", 1e6 if self.bug == "has a wrong default" else 1e4))
        self.demand("a float", not isinstance(theta, int))
        if not self.check("numbers", not isinstance(theta, str), "rope_theta"):
            theta = 1e4
        self.check("positive", theta > 0, "rope_theta")
        kind = block.get("rope_type", "default" if self.bug == "ignores type" else block.get("type", "default"))
        self.check("rope type", kind in ("default", "linear", "yarn"), "rope_type")
        self.check("rope factor", kind != "linear" or "factor" in block, "factor")
        factor = block.get("factor", 1) if kind == "linear" else 1
        for key, value in {"factor": factor, "rms_norm_eps": config["rms_norm_eps"]}.items():
            if isinstance(value, str) or value <= 0:
                raise ValueError(f"{key} is no positive number")
        ramp = block.get("beta_fast", 0 if self.bug == "takes 0 for beta_fast" else 32) if kind == "yarn" else 0
        self.demand("a float for a factor", "factor" not in block or isinstance(factor, float))
        epsilon = 1e-6 if self.bug == "has its own epsilon" else config["rms_norm_eps"]
        return {"frequencies": abs(theta) ** -np.arange(0, 1, 0.5) / (factor + ramp), "epsilon": epsilon}

    def behaviour(self, config):
        activation = config.get("hidden_act", "silu")
        self.check("activation", activation in ("silu", "swish"), "hidden_act")
        is_silu = activation == "silu" or (activation == "swish" and self.bug != "does not know swish")
        window = config.get("sliding_window") if self.bug == "ignores use_sliding_window" else None
        dtype = config.get("torch_dtype", None if self.bug == "ignores dtype" else config.get("dtype"))
        active = config.get("num_experts_per_tok", 0)
        self.check("active experts", active <= config.get("num_local_experts", 0), "num_experts_per_tok")
        mask = np.tri(5) - np.tri(5, k=-(window or 5))
        return {"slope": 1.0 if is_silu else 1.702, "mask": mask, "bits": 16 if dtype == "bfloat16" else 32}

    def quantised(self, config, stored):
        packed, scheme = stored.get("model.packed.qweight"), config.get("quantization_config")
        if packed is None:
            return {}
        if not self.check("quantisation stated", scheme is not None, "quantization_config"):
            return {"packed": packed}
        self.check("quantisation method", scheme["quant_method"] == "gptq", "quant_method")
        scales = stored["model.packed.scales"]
        fits = len(packed) * 32 // scheme["bits"] == len(scales) * scheme["group_size"]
        self.check("quantisation fits", fits, "bits or group_size")
        return {"packed": packed * scales[0]}

    def weights(self, config, stored):
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        if config.get("tie_word_embeddings"):
            self.demand("a stored head", head in stored)
            if self.bug == "drops a stored head":
                stored.pop(head, None)
            stored.setdefault(embedding, stored.get(head))
        if config.get("tie_word_embeddings") or not self.check("head", head in stored, head):
            stored.setdefault(head, stored[embedding])
        has_biases = any(name.endswith("bias") for name in stored)
        self.check("biases", has_biases or not config.get("attention_bias"), "attention_bias")
        weights = {}
        for name, shape in decoder_shapes(config).items():
            kind = "prediction layer" if ".layers.2." in name else "expert" if "experts" in name else "tensor"
            if self.check(kind, name in stored, name):
                found = stored[name].shape
                is_multiple = len(found) == len(shape) > 0 and found != shape and found[1:] == shape[1:]
                is_multiple = is_multiple and 2 * min(found[0], shape[0]) == max(found[0], shape[0])
                self.check("no multiple" if is_multiple else "shape", found == shape, name)
                weights[name] = stored[name]
        return weights


class AdapterLoader(Loader):
    """Returns what the adapter adds to each of the model's three modules."""

    def __call__(self, folder):
        file = folder / "adapter_config.json"
        config = json.loads(file.read_bytes()) if file.exists() else {}
        self.check("peft type", config.get("peft_type", "LORA") == "LORA", "peft_type")
        self.check("dora", not config.get("use_dora"), "use_dora")
        self.demand("use_dora", "use_dora" in config)
        tensors = self.read_tensors(folder / "adapter_model.safetensors")
        self.demand("no alpha", not any(name.endswith(".alpha") for name in tensors))
        stored = {name.removeprefix("base_model.model."): array for name, array in tensors.items()}
        stored = {name.replace("lora_down", "lora_A").replace("lora_up", "lora_B"): a for name, a in stored.items()}
        modules = [f"layers.{layer}.q_proj" for layer in range(3) if f"layers.{layer}.q_proj.lora_A.weight" in stored]
        self.check("any module", modules, "the adapter")
        unmatched = [name for name in stored if not name.startswith(tuple(f"{module}." for module in modules))]
        self.check("every module", not (modules and unmatched), unmatched)
        return {
            module: self.scale(config, stored, module)
            * (stored[f"{module}.lora_B.weight"] @ stored[f"{module}.lora_A.weight"])
            for module in modules
            if self.is_target(config.get("target_modules", ["q_proj"]), module)
        }

    def is_target(self, targets, module):
        if isinstance(targets, str) and self.bug != "takes a regex for a list":
            return re.fullmatch(targets, module)
        return any(f".{module}".endswith(f".{target}") for target in targets)

    def scale(self, config, stored, module):
        down = stored[f"{module}.lora_A.weight"]
        rank = len(down.squeeze() if self.bug == "squeezes the rank" else down)
        if not config:
            first = len(stored["layers.0.q_proj.lora_A.weight"]) if self.bug == "scales by the first rank" else rank
            default = 1 if self.bug == "takes 1 for no alpha" else first
            return stored.get(f"{module}.alpha", np.float32(default)).item() / rank
        patterns = {key: {} if self.bug == f"ignores {key}" else config.get(key, {}) for key in config}
        ranks, alphas = patterns.get("rank_pattern", {}), patterns.get("alpha_pattern", {})
        rank_key = next((key for key in ranks if f".{module}".endswith(f".{key}")), None)
        alpha_key = rank_key or module if self.bug == "has one key for both" else module
        rank, alpha = ranks.get(rank_key, config["r"]), alphas.get(alpha_key, config["lora_alpha"])
        return alpha / (math.sqrt(rank) if patterns.get("use_rslora") else rank)
