"""An encoder: three embeddings, a bias on everything, and a pooler in place of an output head."""

LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
    "mlp_norm": "output.LayerNorm",
}


def load(config, weights):
    weights = weights.without_prefix("bert.")
    return {
        "heads": config["num_attention_heads"],
        "embeddings": {
            kind: weights.take(f"embeddings.{kind}_embeddings.weight") for kind in ("word", "position", "token_type")
        },
        "embedding_norm": weights.with_bias("embeddings.LayerNorm"),
        "layers": [
            {part: weights.with_bias(f"encoder.layer.{n}.{name}") for part, name in LAYER.items()}
            for n in range(config["num_hidden_layers"])
        ],
        "pooler": weights.with_bias("pooler.dense"),
    }
