"""Grouped-query attention, which two families share."""


def load_attention(config, weights, prefix):
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.divisor("num_key_value_heads", of="num_attention_heads")
    head_dim = config.size("head_dim", default=hidden // heads)

    def by_head(name, count):
        return weights.take(f"{prefix}.{name}.weight", count * head_dim, hidden).reshape(count, head_dim, hidden)

    return {
        "query": by_head("q_proj", heads),
        "key": by_head("k_proj", kv_heads),
        "value": by_head("v_proj", kv_heads),
        "output": weights.take(f"{prefix}.o_proj.weight", hidden, heads * head_dim),
    }
