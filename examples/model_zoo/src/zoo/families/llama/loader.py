"""A decoder with grouped-query attention and a gated MLP. Its output head may be the embedding."""

from zoo.attention import load_attention


def load(config, weights):
    embedding = weights.take("model.embed_tokens.weight")
    return {
        "embedding": embedding,
        "layers": [_layer(config, weights, f"model.layers.{n}") for n in range(config["num_hidden_layers"])],
        "norm": weights.take("model.norm.weight"),
        "head": weights.take("lm_head.weight") if "lm_head.weight" in weights else embedding,
    }


def _layer(config, weights, prefix):
    return {
        "attention_norm": weights.take(f"{prefix}.input_layernorm.weight"),
        **load_attention(config, weights, f"{prefix}.self_attn"),
        "mlp_norm": weights.take(f"{prefix}.post_attention_layernorm.weight"),
        **{name: weights.take(f"{prefix}.mlp.{name}_proj.weight") for name in ("gate", "up", "down")},
    }
