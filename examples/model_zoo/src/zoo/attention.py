"""Grouped-query attention, which two families share."""


def load_attention(config, weights, prefix):
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads

    def by_head(name, count):
        return weights.take(f"{prefix}.{name}.weight").reshape(count, -1, config["hidden_size"])

    return {
        "query": by_head("q_proj", heads),
        "key": by_head("k_proj", kv_heads),
        "value": by_head("v_proj", kv_heads),
        "output": weights.take(f"{prefix}.o_proj.weight"),
    }
