"""A hybrid: each letter of a pattern makes one layer a Mamba, attention or MLP layer."""

from zoo.attention import load_attention


def load(config, weights):
    pattern = config["hybrid_override_pattern"]
    if set(pattern) - MIXERS.keys():  # the architecture also has layers of experts
        raise ValueError(f"hybrid_override_pattern is {pattern!r}, and this loader has only {', '.join(MIXERS)}")
    return {
        "embedding": weights.take("backbone.embeddings.weight"),
        "layers": [
            {
                "norm": weights.take(f"backbone.layers.{n}.norm.weight"),
                **MIXERS[letter](config, weights, f"backbone.layers.{n}.mixer"),
            }
            for n, letter in enumerate(pattern)
        ],
        "norm": weights.take("backbone.norm_f.weight"),
        "head": weights.take("lm_head.weight"),
    }


def _mamba(config, weights, prefix):
    return {
        "input": weights.take(f"{prefix}.in_proj.weight"),
        "convolution": weights.with_bias(f"{prefix}.conv1d"),
        **{name: weights.take(f"{prefix}.{name}") for name in ("A_log", "D", "dt_bias")},
        "gated_norm": weights.take(f"{prefix}.norm.weight"),
        "output": weights.take(f"{prefix}.out_proj.weight"),
    }


def _mlp(config, weights, prefix):
    return {name: weights.take(f"{prefix}.{name}_proj.weight") for name in ("up", "down")}


MIXERS = {"M": _mamba, "*": load_attention, "-": _mlp}
