"""Chooses the sizes of a tiny transformers model. They differ, so that a loader that mixes two up is caught."""

from collections.abc import Mapping
from typing import Any

from pytest_ckptguard.errors import CheckpointError

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers")
_HIDDEN = ("hidden_size", "n_embd", "d_model", "dim")
_HEADS = (
    *("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
_KV_HEADS = ("num_key_value_heads",)
_VOCABULARY = ("vocab_size", "decoder_vocab_size", "input_vocab_size", "output_vocab_size")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_MLP = (
    *("intermediate_size", "n_inner", "hidden_dim", "ffn_dim", "ffn_hidden_size", "d_ff"),
    *("encoder_ffn_dim", "decoder_ffn_dim", "d_inner", "mlp_dim"),
)
_POSITIONS = (
    *("max_position_embeddings", "original_max_position_embeddings", "n_positions", "n_ctx", "max_seq_len"),
    "max_target_positions",
)
_PER_LAYER = ("layer_types", "layers_block_type")

# Sizes that no other size constrains.
_FREE_SIZES = {
    **dict.fromkeys(_MLP, 28),
    **dict.fromkeys(_POSITIONS, 22),
    **dict.fromkeys(("head_dim", "d_kv"), 12),
    **dict.fromkeys(("embedding_size", "projection_dim"), 18),
    "moe_intermediate_size": 20,  # grouped matrix products want rows of a multiple of 16 bytes
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 26),
    "relative_attention_num_buckets": 34,  # MPNet uses 32 of them, whatever its config says
    "max_source_positions": 17,
    "num_mel_bins": 13,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "type_vocab_size": 5,
    **dict.fromkeys(("state_size", "ssm_state_size"), 11),
    "conv_kernel": 9,
    "time_step_rank": 7,
    "kv_lora_rank": 14,
    "q_lora_rank": 19,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 9,
    "image_size": 30,
    "patch_size": 6,
    "codebook_size": 64,  # a power of two, since audio codecs count its bits
    "num_filters": 2,  # doubled at each stage of an audio codec
    "decoder_hidden_size": 40,
}
_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}


def tiny_fields(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config fields to set: the overrides, and for each other size in ``defaults`` a small one that fits."""
    hidden, heads, kv_heads = _attention_sizes(overrides)
    listed = [overrides[name] for name in _PER_LAYER if isinstance(overrides.get(name), list | tuple)]
    layers = _given(overrides, _LAYERS) or (len(listed[0]) if listed else 3)
    taken = [hidden, *overrides.values()]
    vocabulary = _given(overrides, _VOCABULARY) or _apart(37, taken)
    experts = _given(overrides, _EXPERTS) or 7
    sizes = {
        **{name: _apart(size, taken) for name, size in _FREE_SIZES.items()},
        **dict.fromkeys(
            (*_HIDDEN, "word_embed_proj_dim", "pooler_hidden_size", "output_channels", "fpn_hidden_size"), hidden
        ),
        **dict.fromkeys(_HEADS, heads),
        **dict.fromkeys(_KV_HEADS, kv_heads),
        **dict.fromkeys((*_LAYERS, "num_decoder_layers"), layers),
        **dict.fromkeys(_VOCABULARY, vocabulary),
        **dict.fromkeys(_EXPERTS, experts),
        **dict.fromkeys(("n_group", "n_groups", "topk_group", "first_k_dense_replace"), 1),
        "num_experts_per_tok": max(1, experts - 2),
        "rotary_dim": hidden // heads // 2 * 2,
    }
    # A default of 0 turns a feature off, and it stays off.
    fields: dict[str, Any] = {name: size for name, size in sizes.items() if defaults.get(name, 0) != 0}
    fields |= _per_stage_sizes(defaults, fields)
    for name, token in defaults.items():
        if name.endswith(("_token_id", "_token_index")) and _largest(token) >= vocabulary:
            fields[name] = min(_SPECIAL_TOKENS.get(name, 1), vocabulary - 1)
    if "qk_rope_head_dim" in defaults:  # latent attention derives both
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = heads
    if "expand" in defaults and "num_heads" in defaults:  # Mamba-2 splits its expanded state into heads
        fields["head_dim"] = overrides.get("expand", defaults["expand"]) * hidden // heads
    if defaults.get("multi_query"):
        fields.pop("num_key_value_heads", None)
    if "attention_types" in defaults:
        fields["attention_types"] = [[[("global", "local")[layer % 2] for layer in range(layers)], 1]]
    has_pattern = any(name.endswith("_pattern") for name in overrides)
    if "layers_block_type" in defaults and "num_hidden_layers" not in defaults and not has_pattern:
        # The list sets the depth.
        kinds = defaults["layers_block_type"]
        fields["layers_block_type"] = [kinds[layer % len(kinds)] for layer in range(_given(overrides, _LAYERS) or 5)]
    return fields | dict(overrides)


def _per_stage_sizes(defaults: Mapping[str, Any], fields: Mapping[str, int]) -> dict[str, list[int]]:
    """Lists for the sizes that a model gives for each of its stages. The widths grow, and the heads divide them."""
    stages = {name: len(value) for name, value in defaults.items() if isinstance(value, list | tuple)}
    lists = {name: [size] * stages[name] for name, size in fields.items() if name in stages}
    if "hidden_sizes" in stages and lists.keys() & _HEADS:
        heads = next(fields[name] for name in _HEADS if name in lists)
        lists["hidden_sizes"] = [2 * heads * (stage + 1) for stage in range(stages["hidden_sizes"])]
    return lists


def _attention_sizes(overrides: Mapping[str, Any]) -> tuple[int, int, int]:
    """The hidden size, the heads, and the key and value heads, chosen so that each divides the one before."""
    hidden, heads, kv_heads = (_given(overrides, names) for names in (_HIDDEN, _HEADS, _KV_HEADS))
    if heads is None:
        candidates = (2 * kv_heads, kv_heads) if kv_heads else (4, 2, 1)
        # Rotary embeddings need an even head size.
        heads = next((count for count in candidates if not hidden or hidden % (2 * count) == 0), candidates[-1])
    if kv_heads and heads % kv_heads:
        raise CheckpointError(f"num_key_value_heads={kv_heads} does not divide the {heads} attention heads")
    return hidden or 8 * heads, heads, kv_heads or (heads if heads % 2 else heads // 2)


def _apart(size: int, taken: list[Any]) -> int:
    """``size``, or a larger one if an override has taken it. The step keeps alignment and clears the other sizes."""
    while size in taken:
        size += 40
    return size


def _given(overrides: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    """The size that the overrides give under one of these names. A list, with a size for each stage, is passed over."""
    for name in names:
        size = overrides.get(name)
        if size is not None and not isinstance(size, list | tuple):
            if type(size) is not int or size < 1:
                raise CheckpointError(f"{name} must be a positive integer, not {size!r}")
            return size
    return None


def _largest(token: object) -> int:
    """The largest id in a field that holds one token id or a list of them, or -1."""
    tokens = token if isinstance(token, list) else [token]
    return max((each for each in tokens if isinstance(each, int)), default=-1)
