"""Reads from a tensor's name its role, its layer, and whether it is a buffer."""

import re
from functools import lru_cache
from typing import NamedTuple

_TOKEN_TABLES = "embed_tokens|wte|word_embeddings"
EMBEDDING = re.compile(
    rf"(^|[./])({_TOKEN_TABLES}|embed|embeddings?|embed_in|shared|emb|(tok|token|word)_emb\w*)([./](weight|embedding))?$"
)
# The embedding of a language model as transformers names it. The group is what the name of its head begins with.
LANGUAGE_EMBEDDING = re.compile(
    rf"(language_model\.|)(?:model\.|transformer\.)?(?:decoder\.|language_model\.)?(?:{_TOKEN_TABLES})\.weight"
)
HEAD = re.compile(
    r"(^|[./])(lm_head|head|output|embed_out|decoder|vocab_projector|lm_loss|proj_out|output_projection|unembed"
    r"|generator_lm_head)([./]weight)?$"
)
# The buffers that some versions of torch and transformers save, and others leave out.
COMPUTED_BUFFERS = ("inv_freq", "masked_bias", "num_batches_tracked", "original_inv_freq", "position_ids")
# State that a model computes for itself, or has stopped using. Some checkpoints store it, and no loader has to read it.
BUFFERS = (
    *COMPUTED_BUFFERS,
    "EncDecAttention.relative_attention_bias.weight",
    "_extra_state",
    "_float_tensor",
    "attn_mask",
    "causal_mask",
    "cos_cached",
    "embed_positions.weights",
    "final_logits_bias",
    "freqs_cis",
    "relative_position_index",
    "rope.freqs",
    "rope_freqs.weight",
    "sin_cached",
    "token_type_ids",
    "version",
)
CAUSAL_MASKS = ("attn.bias", "attention.bias", "crossattention.bias")  # with one axis, these are real biases
# The tensors of an adapter. What comes before the match names the module that they adapt.
ADAPTER = re.compile(r"[./_](lora[._](embedding_)?([ab]|up|down|mid|magnitude_vector)\b|hada_|lokr_|ia3_l\b)", re.I)
# Scalars with a default of 1 in a quantised model. With more values, these names are the weights of a norm.
CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale")
_NUMBER = re.compile(r"(?:^|(?<=[./])|(?<=#L)|(?<=layer_)|(?<=layers_)|(?<=block_)|(?<=blocks_))\d+(?=[./]|$)")
_LAYER_LIST = re.compile(r"(layers?|blocks?|blk|(^|[./])h)[./_]$|#L$", re.IGNORECASE)
_PARAMETERS = {"weight", "bias", "kernel", "scale", "gamma", "beta"}
# Errors of numpy, torch and Python hold these words by chance.
_COMMON_WORDS = {"key", "value", "output", "input", "out", "self", "proj", "model", "layer", "layers", "dense", "head"}


class Place(NamedTuple):
    """Where a tensor lies in its model."""

    role: str  # the name with `*` for the numbers of its layer and its expert
    numbers: tuple[int, ...]
    stack: str | None  # what the names of all layers of its list begin with, such as "model.layers."


def place_of(name: str) -> Place:
    """Split a name: "h.3.mlp.weight" has the role "h.*.mlp.weight", the numbers (3,) and the stack "h."."""
    role, end, numbers, stack = "", 0, [], None
    for match in _NUMBER.finditer(name):
        before, after = name[: match.start()], name[match.end() + 1 :]
        if stack is None:
            # In "mlp.2.weight" the number counts the steps of a Sequential, which have different jobs.
            counts_alike = bool(_LAYER_LIST.search(before)) or "." in after or "/" in after
        else:
            counts_alike = before[:-1].endswith(("s", "expert"))
        if counts_alike:
            stack = before if stack is None else stack
            role += f"{name[end : match.start()]}*"
            end = match.end()
            numbers.append(int(match[0]))
    return Place(role + name[end:], tuple(numbers), stack)


def is_buffer(name: str, rank: int) -> bool:
    """Whether a tensor with ``rank`` axes is state that no loader has to read."""
    endings = BUFFERS + CAUSAL_MASKS if rank == 4 else BUFFERS
    return name.endswith(endings) and any(f".{name}".endswith(f".{ending}") for ending in endings)


def adapted_module(name: str) -> str | None:
    """The module that the tensor adapts, if it belongs to an adapter such as LoRA."""
    match = ADAPTER.search(name)
    return name[: match.start()] if match else None


@lru_cache(maxsize=64)  # asked once for each of a tensor's cases
def spoken_names(name: str) -> tuple[str, ...]:
    """The ways in which a good error message calls the tensor: "mlp.up_proj.weight", "up_proj"."""
    parts = re.split(r"[./]", name)
    module = parts[:-1] if parts[-1] in _PARAMETERS and len(parts) > 1 else parts
    forms = [".".join(parts[-2:]), ".".join(module[-2:]), module[-1], "embedding" * bool(EMBEDDING.search(name))]
    return tuple(dict.fromkeys([name, *(form for form in forms if len(form) > 2 and form not in _COMMON_WORDS)]))
