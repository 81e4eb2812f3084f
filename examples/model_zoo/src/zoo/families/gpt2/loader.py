"""A decoder that stores query, key and value as one matrix, and every matrix transposed."""

import numpy as np


def load(config, weights):
    weights = weights.without_prefix("transformer.")
    embedding = weights.take("wte.weight")
    return {
        "heads": config["n_head"],
        "embedding": embedding,
        "positions": weights.take("wpe.weight"),
        "layers": [_layer(weights, f"h.{n}") for n in range(config["n_layer"])],
        "norm": weights.with_bias("ln_f"),
        "head": weights.take("lm_head.weight") if "lm_head.weight" in weights else embedding,
    }


def _layer(weights, prefix):
    def linear(name):
        matrix, bias = weights.with_bias(f"{prefix}.{name}")
        return matrix.T, bias

    matrix, bias = linear("attn.c_attn")
    query, key, value = zip(np.split(matrix, 3), np.split(bias, 3), strict=True)
    return {
        "attention_norm": weights.with_bias(f"{prefix}.ln_1"),
        "query": query,
        "key": key,
        "value": value,
        "output": linear("attn.c_proj"),
        "mlp_norm": weights.with_bias(f"{prefix}.ln_2"),
        "up": linear("mlp.c_fc"),
        "down": linear("mlp.c_proj"),
    }
