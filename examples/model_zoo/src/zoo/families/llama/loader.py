"""A decoder with grouped-query attention and a gated MLP. Its output head may be the embedding."""

from zoo.attention import load_attention


def load(config, weights):
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    embedding = weights.take("model.embed_tokens.weight", vocabulary, hidden)
    tied = config.flag("tie_word_embeddings", default=False)
    return {
        "embedding": embedding,
        "layers": [_layer(config, weights, f"model.layers.{n}") for n in range(config.size("num_hidden_layers"))],
        "norm": weights.take("model.norm.weight", hidden),
        "head": embedding if tied else weights.take("lm_head.weight", vocabulary, hidden),
    }


def _layer(config, weights, prefix):
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    return {
        "attention_norm": weights.take(f"{prefix}.input_layernorm.weight", hidden),
        **load_attention(config, weights, f"{prefix}.self_attn"),
        "mlp_norm": weights.take(f"{prefix}.post_attention_layernorm.weight", hidden),
        "gate": weights.take(f"{prefix}.mlp.gate_proj.weight", inner, hidden),
        "up": weights.take(f"{prefix}.mlp.up_proj.weight", inner, hidden),
        "down": weights.take(f"{prefix}.mlp.down_proj.weight", hidden, inner),
    }
