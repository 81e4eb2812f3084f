"""A tiny valid checkpoint for each family. The sizes differ, so that a transposed tensor has another shape."""

import pytest

from pytest_ckptguard import Checkpoint

VOCABULARY, HIDDEN, INNER, POSITIONS = 37, 16, 28, 22
SIZES = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 4}
GROUPED_QUERY = {"num_key_value_heads": 2, "head_dim": 6}
ATTENTION = {
    "q_proj.weight": (24, HIDDEN),
    "k_proj.weight": (12, HIDDEN),
    "v_proj.weight": (12, HIDDEN),
    "o_proj.weight": (HIDDEN, 24),
}
MLP = {"up_proj.weight": (INNER, HIDDEN), "down_proj.weight": (HIDDEN, INNER)}


@pytest.fixture
def valid_checkpoint(family):
    config, shapes = {"llama": llama, "bert": bert, "gpt2": gpt2, "nemotron_h": nemotron_h}[family]()
    return Checkpoint.synthetic(config={"model_type": family, **config}, tensors=shapes)


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def with_bias(name, *shape, axis=0):
    return {f"{name}.weight": shape, f"{name}.bias": (shape[axis],)}


def llama():
    shapes = {
        "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
        "model.norm.weight": (HIDDEN,),
        "lm_head.weight": (VOCABULARY, HIDDEN),
    }
    for n in range(3):
        shapes |= under(f"model.layers.{n}.self_attn", ATTENTION)
        shapes |= under(f"model.layers.{n}.mlp", {"gate_proj.weight": (INNER, HIDDEN), **MLP})
        shapes[f"model.layers.{n}.input_layernorm.weight"] = (HIDDEN,)
        shapes[f"model.layers.{n}.post_attention_layernorm.weight"] = (HIDDEN,)
    return {**SIZES, **GROUPED_QUERY, "num_hidden_layers": 3, "tie_word_embeddings": False}, shapes


def bert():
    shapes = {
        "embeddings.word_embeddings.weight": (VOCABULARY, HIDDEN),
        "embeddings.position_embeddings.weight": (POSITIONS, HIDDEN),
        "embeddings.token_type_embeddings.weight": (5, HIDDEN),
        **with_bias("embeddings.LayerNorm", HIDDEN),
        **with_bias("pooler.dense", HIDDEN, HIDDEN),
    }
    layer = {
        **with_bias("attention.self.query", HIDDEN, HIDDEN),
        **with_bias("attention.self.key", HIDDEN, HIDDEN),
        **with_bias("attention.self.value", HIDDEN, HIDDEN),
        **with_bias("attention.output.dense", HIDDEN, HIDDEN),
        **with_bias("attention.output.LayerNorm", HIDDEN),
        **with_bias("intermediate.dense", INNER, HIDDEN),
        **with_bias("output.dense", HIDDEN, INNER),
        **with_bias("output.LayerNorm", HIDDEN),
    }
    for n in range(2):
        shapes |= under(f"encoder.layer.{n}", layer)
    return {**SIZES, "num_hidden_layers": 2, "max_position_embeddings": POSITIONS, "type_vocab_size": 5}, shapes


def gpt2():
    shapes = {"wte.weight": (VOCABULARY, HIDDEN), "wpe.weight": (POSITIONS, HIDDEN), **with_bias("ln_f", HIDDEN)}
    layer = {
        **with_bias("ln_1", HIDDEN),
        **with_bias("attn.c_attn", HIDDEN, 3 * HIDDEN, axis=1),
        **with_bias("attn.c_proj", HIDDEN, HIDDEN, axis=1),
        **with_bias("ln_2", HIDDEN),
        **with_bias("mlp.c_fc", HIDDEN, INNER, axis=1),
        **with_bias("mlp.c_proj", INNER, HIDDEN, axis=1),
    }
    for n in range(2):
        shapes |= under(f"h.{n}", layer)
    sizes = {"vocab_size": VOCABULARY, "n_embd": HIDDEN, "n_inner": INNER, "n_positions": POSITIONS}
    return {**sizes, "n_head": 4, "n_layer": 2}, shapes


def nemotron_h():
    pattern = "M-*M-"
    mamba_sizes = {"mamba_num_heads": 3, "mamba_head_dim": 10, "n_groups": 1, "ssm_state_size": 7, "conv_kernel": 9}
    mamba = {
        "in_proj.weight": (77, HIDDEN),
        **with_bias("conv1d", 44, 1, 9),
        **dict.fromkeys(["A_log", "D", "dt_bias"], (3,)),
        "norm.weight": (30,),
        "out_proj.weight": (HIDDEN, 30),
    }
    shapes = {
        "backbone.embeddings.weight": (VOCABULARY, HIDDEN),
        "backbone.norm_f.weight": (HIDDEN,),
        "lm_head.weight": (VOCABULARY, HIDDEN),
    }
    for n, letter in enumerate(pattern):
        shapes[f"backbone.layers.{n}.norm.weight"] = (HIDDEN,)
        shapes |= under(f"backbone.layers.{n}.mixer", {"M": mamba, "*": ATTENTION, "-": MLP}[letter])
    layers = {"num_hidden_layers": len(pattern), "hybrid_override_pattern": pattern}
    return {**SIZES, **GROUPED_QUERY, **mamba_sizes, **layers}, shapes
