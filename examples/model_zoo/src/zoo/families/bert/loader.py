"""An encoder: three embeddings, a bias on everything, and a pooler in place of an output head."""

EMBEDDINGS = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}


def load(config, weights):
    hidden = config.size("hidden_size")
    return {
        "heads": config.divisor("num_attention_heads", of="hidden_size"),
        "embeddings": {
            kind: weights.take(f"embeddings.{kind}_embeddings.weight", config.size(rows), hidden)
            for kind, rows in EMBEDDINGS.items()
        },
        "embedding_norm": weights.with_bias("embeddings.LayerNorm", hidden),
        "layers": [_layer(config, weights, f"encoder.layer.{n}") for n in range(config.size("num_hidden_layers"))],
        "pooler": weights.with_bias("pooler.dense", hidden, hidden),
    }


def _layer(config, weights, prefix):
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    return {
        "query": weights.with_bias(f"{prefix}.attention.self.query", hidden, hidden),
        "key": weights.with_bias(f"{prefix}.attention.self.key", hidden, hidden),
        "value": weights.with_bias(f"{prefix}.attention.self.value", hidden, hidden),
        "output": weights.with_bias(f"{prefix}.attention.output.dense", hidden, hidden),
        "attention_norm": weights.with_bias(f"{prefix}.attention.output.LayerNorm", hidden),
        "up": weights.with_bias(f"{prefix}.intermediate.dense", inner, hidden),
        "down": weights.with_bias(f"{prefix}.output.dense", hidden, inner),
        "mlp_norm": weights.with_bias(f"{prefix}.output.LayerNorm", hidden),
    }
