"""A hybrid: each letter of a pattern makes one layer a Mamba, attention or MLP layer."""

from zoo.attention import load_attention
from zoo.errors import CheckpointError


def load(config, weights):
    vocabulary, hidden = config.size("vocab_size"), config.size("hidden_size")
    return {
        "embedding": weights.take("backbone.embeddings.weight", vocabulary, hidden),
        "layers": [
            {
                "norm": weights.take(f"backbone.layers.{n}.norm.weight", hidden),
                **MIXERS[letter](config, weights, f"backbone.layers.{n}.mixer"),
            }
            for n, letter in enumerate(_pattern(config))
        ],
        "norm": weights.take("backbone.norm_f.weight", hidden),
        "head": weights.take("lm_head.weight", vocabulary, hidden),
    }


def _pattern(config):
    pattern, layers = config.text("hybrid_override_pattern"), config.size("num_hidden_layers")
    if len(pattern) != layers or set(pattern) - MIXERS.keys():
        raise CheckpointError(
            f"config.json: hybrid_override_pattern must have one of {', '.join(MIXERS)} "
            f"for each of num_hidden_layers ({layers}), and is {pattern!r}"
        )
    return pattern


def _mamba(config, weights, prefix):
    hidden, heads = config.size("hidden_size"), config.size("mamba_num_heads")
    inner = heads * config.size("mamba_head_dim")
    channels = inner + 2 * config.divisor("n_groups", of="mamba_num_heads") * config.size("ssm_state_size")
    return {
        "input": weights.take(f"{prefix}.in_proj.weight", inner + channels + heads, hidden),
        "convolution": weights.with_bias(f"{prefix}.conv1d", channels, 1, config.size("conv_kernel")),
        **{name: weights.take(f"{prefix}.{name}", heads) for name in ("A_log", "D", "dt_bias")},
        "gated_norm": weights.take(f"{prefix}.norm.weight", inner),
        "output": weights.take(f"{prefix}.out_proj.weight", hidden, inner),
    }


def _mlp(config, weights, prefix):
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    return {
        "up": weights.take(f"{prefix}.up_proj.weight", inner, hidden),
        "down": weights.take(f"{prefix}.down_proj.weight", hidden, inner),
    }


MIXERS = {"M": _mamba, "*": load_attention, "-": _mlp}
