"""Small checkpoints that are laid out as published ones are, each with something that the others lack."""

import json

import numpy as np

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.formats.content import write_entry
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.formats.sharded import reshard

DECODER = {
    "model_type": "llama",
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 28,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-06,
    "rope_theta": 10000.0,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "use_sliding_window": False,
    "eos_token_id": 2,
    "initializer_range": 0.02,
    "torch_dtype": "float32",
    "layer_types": ["local", "global"],
}


def decoder_shapes(config):
    hidden, size = config["hidden_size"], config["head_dim"]
    table = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    for layer in range(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0)):
        own = {
            "self_attn.q_proj.weight": (config["num_attention_heads"] * size, hidden),
            "self_attn.k_proj.weight": (config["num_key_value_heads"] * size, hidden),
            "LayerNorm.weight": (hidden,),
            "conv.weight_g": (3,),
            "gate.scale": (),
        }
        experts = [f"experts.{number}." for number in range(config.get("num_local_experts", 0))] or [""]
        own |= {f"mlp.{expert}up_proj.weight": (config["intermediate_size"], hidden) for expert in experts}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def decoder(folder, stop_tokens=(2, 3), **changes):
    config = DECODER | changes
    shapes = decoder_shapes(config)
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    random = np.random.default_rng(0)
    model = Checkpoint.synthetic(config, shapes)
    model.tensors = {name: np.asarray(random.normal(0, 0.1, shape), np.float32) for name, shape in shapes.items()}
    if "quantization_config" in config:
        model.tensors["model.packed.qweight"] = random.integers(0, 2**31, (8, 6), np.int32)
        model.tensors["model.packed.scales"] = np.full((2, 6), 0.25, np.float32)
    if config.get("has_buffer"):
        model.tensors["model.position_ids"] = np.arange(9)[None]
    path = model.write(folder)
    end = {"id": 2, "content": "t2"} | dict.fromkeys(("lstrip", "normalized", "rstrip", "single_word"), False)
    vocabulary = {f"t{number}": number for number in range(35)}
    tokenizer = {"added_tokens": [end], "model": {"vocab": vocabulary, "merges": ["t1 2", "t2 3"]}}
    (path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "t2"}))
    (path / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_tokens}))
    return path


def sharded_decoder(folder):
    path = decoder(folder)
    for name, entry in reshard(Layout.read(path).format).items():
        if entry is not None:
            write_entry(path / name, entry)
    (path / "model.safetensors").unlink()
    return path


def adapter(folder, style="peft"):
    """A LoRA adapter of three modules, as PEFT stores it, as kohya's scripts do, or with no alpha at all."""
    down, up = ("lora_down", "lora_up") if style == "kohya" else ("lora_A", "lora_B")
    prefix = "base_model.model." if style == "peft" else ""
    random, tensors = np.random.default_rng(0), {}
    for module in (f"{prefix}layers.{layer}.q_proj" for layer in range(3)):
        tensors[f"{module}.{down}.weight"] = random.normal(size=(4, 16)).astype(np.float32)
        tensors[f"{module}.{up}.weight"] = random.normal(size=(12, 4)).astype(np.float32)
        if style == "kohya":
            tensors[f"{module}.alpha"] = np.array(2.0, np.float32)
    model = Checkpoint.synthetic(None, {})
    model.tensors = tensors
    path = model.write(folder)
    (path / "model.safetensors").rename(path / "adapter_model.safetensors")
    (path / "config.json").unlink(missing_ok=True)
    if style == "peft":
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "use_dora": False, "target_modules": ["q_proj"]}
        (path / "adapter_config.json").write_text(json.dumps(config))
    return path


DECODERS = {
    "plain": decoder,
    "tied": lambda folder: decoder(folder, tie_word_embeddings=True, has_buffer=True),
    "long": lambda folder: decoder(folder, stop_tokens=2, max_position_embeddings=64),
    "sharded": sharded_decoder,
    "large": lambda folder: decoder(
        folder,
        num_local_experts=3,
        num_experts_per_tok=2,
        num_nextn_predict_layers=1,
        rope_scaling={"rope_type": "linear", "factor": 2.0},
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32},
    ),
}
