"""A decoder that stores query, key and value as one matrix, and every matrix transposed."""

import numpy as np


def load(config, weights):
    hidden = config.size("n_embd")
    embedding = weights.take("wte.weight", config.size("vocab_size"), hidden)
    return {
        "heads": config.divisor("n_head", of="n_embd"),
        "embedding": embedding,
        "positions": weights.take("wpe.weight", config.size("n_positions"), hidden),
        "layers": [_layer(config, weights, f"h.{n}") for n in range(config.size("n_layer"))],
        "norm": weights.with_bias("ln_f", hidden),
        "head": embedding,
    }


def _layer(config, weights, prefix):
    hidden = config.size("n_embd")
    inner = config.size("n_inner", default=4 * hidden)

    def linear(name, outputs, inputs):
        matrix = weights.take(f"{prefix}.{name}.weight", inputs, outputs)
        return matrix.T, weights.take(f"{prefix}.{name}.bias", outputs)

    matrix, bias = linear("attn.c_attn", 3 * hidden, hidden)
    query, key, value = zip(np.split(matrix, 3), np.split(bias, 3), strict=True)
    return {
        "attention_norm": weights.with_bias(f"{prefix}.ln_1", hidden),
        "query": query,
        "key": key,
        "value": value,
        "output": linear("attn.c_proj", hidden, hidden),
        "mlp_norm": weights.with_bias(f"{prefix}.ln_2", hidden),
        "up": linear("mlp.c_fc", inner, hidden),
        "down": linear("mlp.c_proj", hidden, inner),
    }
