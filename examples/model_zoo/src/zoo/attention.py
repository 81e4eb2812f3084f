"""Grouped-query attention, which two families share."""


def load_attention(config, weights, prefix):
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.divisor("num_key_value_heads", of="num_attention_heads")
    head_dim = config.size("head_dim", default=hidden // heads)

    def by_head(name, count, field):
        sized_by = f"{field}, head_dim and hidden_size"
        matrix = weights.take(f"{prefix}.{name}.weight", count * head_dim, hidden, sized_by=sized_by)
        return matrix.reshape(count, head_dim, hidden)

    return {
        "query": by_head("q_proj", heads, "num_attention_heads"),
        "key": by_head("k_proj", kv_heads, "num_key_value_heads"),
        "value": by_head("v_proj", kv_heads, "num_key_value_heads"),
        "output": weights.take(f"{prefix}.o_proj.weight", hidden, heads * head_dim),
    }
