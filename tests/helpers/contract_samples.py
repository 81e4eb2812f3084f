"""Small models for the tests of contracts, held as headers alone or written as files."""

import functools

import pytest

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.builders.samples import samples_of
from pytest_ckptguard.learn.family import Learner
from pytest_ckptguard.validator import CheckpointInfo, MalformedCheckpoint, TensorInfo, Weights
from pytest_ckptguard.validator.contract import check_contract

FILE = "model.safetensors"


def info_of(config, shapes, dtypes=None, file=FILE):
    tensors = {
        name: TensorInfo(file, (dtypes or {}).get(name, "float32"), shape, 0, 0) for name, shape in shapes.items()
    }
    return CheckpointInfo({"config.json": config}, {file: Weights(file, "safetensors", (file,), tensors)})


def unchecked(contract, config, shapes, dtypes=None):
    """Fails if the contract refuses the model. Returns the names that it left unchecked; None stands for all."""
    info = info_of(config, shapes, dtypes)
    check_contract(info, contract)
    return {item.tensor for item in info.unchecked}


def refusal(contract, config, shapes):
    with pytest.raises(MalformedCheckpoint) as caught:
        check_contract(info_of(config, shapes), contract)
    return str(caught.value)


_learner = functools.cache(Learner)  # which surveys each model once


def learned_from(*models, use_transformers=False, builder=None):
    samples = [sample for model in models for sample in samples_of("a sample", info_of(*model), None)]
    return (Learner() if builder else _learner(use_transformers)).learn(samples, builder)


def without(mapping, *beginnings):
    return {key: value for key, value in mapping.items() if not key.startswith(beginnings)}


def write(folder, config, shapes):
    return Checkpoint.synthetic(config, shapes).write(folder)


def decoder(vocabulary=37, hidden=16, inner=28, heads=4, groups=2, head_size=4, layers=2, **options):
    """The config and the shapes of a model with grouped-query attention. No library knows its type."""
    config = {
        "model_type": "parrot",
        "architectures": ["ParrotForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "head_dim": head_size,
        "num_hidden_layers": layers,
        "tie_word_embeddings": False,
        **options,
    }
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    for layer in range(layers):
        shapes[f"model.layers.{layer}.self_attn.q_proj.weight"] = (heads * head_size, hidden)
        shapes[f"model.layers.{layer}.self_attn.k_proj.weight"] = (groups * head_size, hidden)
        shapes[f"model.layers.{layer}.mlp.up_proj.weight"] = (inner, hidden)
        shapes[f"model.layers.{layer}.input_layernorm.weight"] = (hidden,)
        if config.get("attention_bias"):
            shapes[f"model.layers.{layer}.self_attn.q_proj.bias"] = (heads * head_size,)
    return config, shapes


def decoder_contract():
    """A contract for ``decoder``, as a person would write it."""
    layer = "model.layers.{i}"
    model = {
        "model_types": ["parrot"],
        "architectures": ["ParrotForCausalLM"],
        "assumes": {"pruned_heads": [None, {}]},
        "fields": {
            "vocab_size": {"type": "size"},
            "hidden_size": {"type": "size", "aliases": ["n_embd"]},
            "intermediate_size": {"type": "size", "default": "4 * hidden_size"},
            "num_attention_heads": {"type": "size"},
            "num_key_value_heads": {"type": "size", "default": 8, "if_null": "num_attention_heads"},
            "head_dim": {"type": "size", "default": "hidden_size / num_attention_heads"},
            "num_hidden_layers": {"type": "size"},
            "tie_word_embeddings": {"type": "flag", "default": False},
            "attention_bias": {"type": "flag"},
            "layer_types": {"type": "list", "length": "num_hidden_layers", "values": ["full", "local"], "closed": True},
            "hidden_act": {"type": "word", "values": ["gelu", "silu"], "closed": True},
        },
        "rules": ["num_attention_heads % num_key_value_heads == 0"],
        "prefix": "model.",
        "optional": ["model.pooler."],
        "counts": {layer: "num_hidden_layers"},
        "tensors": {
            "model.embed_tokens.weight": {
                "shape": ["vocab_size", "hidden_size"],
                "tied_to": {"lm_head.weight": "tie_word_embeddings"},
            },
            f"{layer}.self_attn.q_proj.weight": {"shape": ["num_attention_heads * head_dim", "hidden_size"]},
            f"{layer}.self_attn.q_proj.bias": {"shape": ["num_attention_heads * head_dim"], "when": "attention_bias"},
            f"{layer}.self_attn.k_proj.weight": {"shape": ["num_key_value_heads * head_dim", "hidden_size"]},
            f"{layer}.mlp.up_proj.weight": {"shape": ["intermediate_size", "hidden_size"]},
            f"{layer}.input_layernorm.weight": {"shape": ["hidden_size"]},
            "model.norm.weight": {"shape": ["hidden_size"]},
            "model.pooler.weight": {"shape": ["hidden_size", "hidden_size"]},
            "model.pooler.bias": {"shape": ["hidden_size"]},
            "lm_head.weight": {
                "shape": ["vocab_size", "hidden_size"],
                "tied_to": {"model.embed_tokens.weight": "tie_word_embeddings"},
            },
        },
    }
    return {"format": "ckptguard-contract", "version": 1, "models": {"parrot": model}}


def answer(contract, config, shapes, dtypes=None, metadata=None):
    """The validator's answer as text: "valid", or "unchecked: " or "malformed: " and the reason."""
    info = info_of(config, shapes, dtypes)
    info.weights[FILE].metadata = metadata or {"format": "pt"}
    try:
        doubts = check_contract(info, contract)
    except MalformedCheckpoint as error:
        return f"malformed: {error}"
    return f"unchecked: {doubts[0].reason}" if doubts else "valid"
