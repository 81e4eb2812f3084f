"""Lists the config fields that state a size, with the names of the tensors that each one sizes."""

from dataclasses import dataclass

# Names of faults in the group `config`.
WRONG_TYPE = ("string", "bool")
NOT_A_SIZE = ("zero", "negative", *WRONG_TYPE)


@dataclass(frozen=True)
class Field:
    """One size of a model, such as its hidden size, under all the names that configs give it."""

    meaning: str
    names: tuple[str, ...]  # a GGUF key is listed without its architecture
    words: tuple[str, ...]  # what else an error message may call it
    tensors: str = ""  # a pattern for the names of the tensors that it sizes
    always: tuple[str, ...] = ()  # the faults that it gets even where no tensor confirms it
    unless: tuple[str, ...] = ()  # beside one of these keys it may be unused, and gets no fault


def _field(
    meaning: str, names: str, words: str, tensors: str = "", always: tuple[str, ...] = (), unless: str = ""
) -> Field:
    return Field(meaning, tuple(names.split()), tuple(words.split(",")), tensors, always, tuple(unless.split()))


_ATTENTION = r"att|[qkv]_?proj|qkv|query|(^|[./])w?[qkvo]([./]|$)"
_FEED_FORWARD = (
    r"mlp|ffn|feed_?forward|intermediate|expert|moe|dense_?relu|(^|[./])(ff|fc\d|up|down|gate|w[123])([./_]|$)"
)

KEYS_AND_VALUES = r"[kv]_proj|attn_[kv][./]|(^|[./])(key|value|w?[kv])([./]|$)"

VOCABULARY = _field("vocabulary", "vocab_size n_vocab", "vocab", r"emb|wte|shared|head|output", NOT_A_SIZE)
HIDDEN = _field(
    "hidden size", "hidden_size n_embd d_model dim n_embed model_dim embedding_length", "hidden", "", NOT_A_SIZE
)
LAYERS = _field(
    "layers",
    "num_hidden_layers n_layer n_layers num_layers num_blocks depth block_count",
    "layer",
    always=NOT_A_SIZE,
    unless="num_hidden_groups share_layers shared_layers encoder_layers",
)
ENCODER_LAYERS = _field("encoder layers", "encoder_layers num_encoder_layers", "layer", "encoder")
DECODER_LAYERS = _field("decoder layers", "decoder_layers num_decoder_layers", "layer", "decoder")
HEADS = _field(
    "attention heads",
    "num_attention_heads n_head n_heads num_heads attention_heads attention.head_count",
    "heads",
    _ATTENTION,
    NOT_A_SIZE,
)
ENCODER_HEADS = _field("encoder heads", "encoder_attention_heads", "heads", "encoder.*att")
DECODER_HEADS = _field("decoder heads", "decoder_attention_heads", "heads", "decoder.*att")
KV_HEADS = _field(
    "key and value heads",
    "num_key_value_heads num_kv_heads n_kv_heads n_head_kv attention.head_count_kv",
    "heads",
    r"k_proj|attn_k[./]|(^|[./])(key|wk|k)([./]|$)",
    WRONG_TYPE,
    unless="kv_lora_rank attention.kv_lora_rank multi_query",
)
HEAD_SIZE = _field(
    "head size",
    "head_dim d_head d_kv attention.key_length",
    "head size,head dim",
    _ATTENTION,
    unless="kv_lora_rank attention.kv_lora_rank",
)
FEED_FORWARD = _field(
    "feed-forward size",
    "intermediate_size n_inner ffn_dim d_ff d_inner ffn_hidden_size hidden_dim feed_forward_length",
    "intermediate",
    _FEED_FORWARD,
    unless="block_auto_adjust_ff_dim",
)
EXPERTS = _field("experts", "num_local_experts num_experts n_routed_experts expert_count", "expert", r"expert|exps")
EXPERT_SIZE = _field("expert size", "moe_intermediate_size expert_feed_forward_length", "intermediate", r"expert|exps")
POSITIONS = _field(
    "positions",
    "max_position_embeddings n_positions max_seq_len block_size n_ctx context_length",
    "position",
    r"wpe|pos_?emb|position_emb|embed_positions|positions_embed|(^|[./])pos(itions?)?([./]|$)",
)
SIZES = (
    VOCABULARY,
    HIDDEN,
    LAYERS,
    ENCODER_LAYERS,
    DECODER_LAYERS,
    HEADS,
    ENCODER_HEADS,
    DECODER_HEADS,
    KV_HEADS,
    HEAD_SIZE,
    FEED_FORWARD,
    _field("encoder feed-forward size", "encoder_ffn_dim", "ffn", r"encoder.*fc\d"),
    _field("decoder feed-forward size", "decoder_ffn_dim", "ffn", r"decoder.*fc\d"),
    EXPERTS,
    EXPERT_SIZE,
    _field("shared expert size", "shared_expert_intermediate_size", "intermediate", r"shared_expert\."),
    POSITIONS,
    _field("encoder positions", "max_source_positions", "position", "encoder.*position"),
    _field("decoder positions", "max_target_positions", "position", "decoder.*position"),
    _field("token types", "type_vocab_size", "token type,token_type", "token_type"),
    _field("embedding size", "embedding_size word_embed_proj_dim", "embedding", r"word_embeddings|embed_tokens"),
    _field("rank of the query", "q_lora_rank attention.q_lora_rank", "rank", r"q_a[_.]"),
    _field("rank of keys and values", "kv_lora_rank attention.kv_lora_rank", "rank", r"kv_a_(layer)?norm"),
    _field("state size", "state_size d_state ssm.state_size", "state", r"A_log|ssm_a$"),
    _field("convolution width", "conv_kernel d_conv linear_conv_kernel_dim ssm.conv_kernel", "kernel", "conv1d"),
)
ADAPTER_RANK = _field("rank of an adapter", "r lora_rank lora_r", "rank", r"lora_(embedding_)?a\b|lora[._]down")
# Lists and strings with one entry for each layer. A pattern that repeats, and a list of layer numbers, are not here.
PER_LAYER = (
    _field(
        "kind of each layer",
        "layer_types layers_block_type hybrid_override_pattern layer_pattern attention_layers",
        "pattern,layer type,layer kind",
        unless="attention_types",
    ),
    _field("kind of each feed-forward block", "mlp_layer_types", "layer type"),
)
