"""A decoder and a text encoder in numpy, written without transformers. Each is right unless it is given a bug."""

import json
import math
from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load_file

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.formats.tensor import dtype_named

HIDDEN, VOCABULARY, LAYERS, HEAD, MLP, EXPERTS = 32, 41, 2, 12, 24, 4
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "intermediate_size": MLP,
    "max_position_embeddings": 64,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": HEAD, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
CONFIGS = {
    "llama": {**_DECODER, "hidden_act": "silu", "rope_theta": 10000.0, "rope_scaling": None},
    "gemma2": {
        **_DECODER,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "layer_types": ["sliding_attention", "full_attention"],
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
    "qwen3_moe": {
        **_DECODER,
        "hidden_act": "silu",
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": MLP,
        "norm_topk_prob": False,
        "use_sliding_window": False,
        "sliding_window": None,
        "rope_theta": 10000.0,
    },
    "bert": {**_SIZES, "hidden_act": "gelu", "layer_norm_eps": 1e-12, "type_vocab_size": 2},
}


def valid_checkpoint(family, **changes):
    """The weights are as small as those of a fresh model, in which most bugs do not show."""
    config = {"model_type": family, **CONFIGS[family], **changes}
    checkpoint = Checkpoint.synthetic(config, _encoder_shapes() if family == "bert" else _decoder_shapes(config))
    checkpoint.tensors = {name: 0.02 * a + ("orm.weight" in name) for name, a in checkpoint.tensors.items()}
    return checkpoint


def _decoder_shapes(config):
    family, hidden, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.o_proj": (hidden, 4 * HEAD),
    }
    layer |= {f"self_attn.{name}_proj": (heads * HEAD, hidden) for name, heads in zip("qkv", (4, 2, 2), strict=True)}
    for block in [f"mlp.experts.{n}" for n in range(EXPERTS)] if family == "qwen3_moe" else ["mlp"]:
        layer |= {
            f"{block}.gate_proj": (mlp, hidden),
            f"{block}.up_proj": (mlp, hidden),
            f"{block}.down_proj": (hidden, mlp),
        }
    if family == "qwen3_moe":
        layer |= {"mlp.gate": (EXPERTS, hidden), "self_attn.q_norm": (HEAD,), "self_attn.k_norm": (HEAD,)}
    if family == "gemma2":
        layer |= {"pre_feedforward_layernorm": (hidden,), "post_feedforward_layernorm": (hidden,)}
    layers = range(config["num_hidden_layers"])
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in layers for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    return shapes if config["tie_word_embeddings"] else {**shapes, "lm_head.weight": (config["vocab_size"], hidden)}


def _encoder_shapes():
    layer = {f"attention.{name}": (HIDDEN, HIDDEN) for name in ("self.query", "self.key", "self.value", "output.dense")}
    layer |= {"intermediate.dense": (MLP, HIDDEN), "output.dense": (HIDDEN, MLP)}
    layer |= {"attention.output.LayerNorm": (HIDDEN,), "output.LayerNorm": (HIDDEN,)}
    modules = {f"encoder.layer.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    modules["embeddings.LayerNorm"] = (HIDDEN,)
    tables = {"word": VOCABULARY, "position": 64, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (rows, HIDDEN) for name, rows in tables.items()}
    return shapes | {f"{m}.{end}": s[:rank] for m, s in modules.items() for end, rank in (("weight", 2), ("bias", 1))}


@dataclass
class Runtime:
    """Call it with a checkpoint and token ids."""

    bug: str = ""
    ignores: tuple = ()  # these fields keep the value that they have in CONFIGS
    dtype: str = "float32"  # each weight and each product is rounded to it
    bits: int = 0  # the matrices are quantised as they are loaded
    approximates_gelu: str = ""  # as "tanh" or "sigmoid"

    def __call__(self, path, token_ids):
        self.config = json.loads((path / "config.json").read_text())
        self.family = self.config["model_type"]
        self.config = {key: value for key, value in self.config.items() if key not in self.ignores}
        self.config |= {key: value for key, value in CONFIGS[self.family].items() if key in self.ignores}
        self.tensors = {name: self._loaded(array) for name, array in load_file(path / "model.safetensors").items()}
        return self._encode(token_ids) if self.family == "bert" else self._decode(token_ids)

    def _rounded(self, values):
        return values.astype(dtype_named(self.dtype)).astype(np.float32)

    def _loaded(self, values):
        values = self._rounded(values)
        if not self.bits or values.ndim < 2:
            return values
        step = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-9) / (2 ** (self.bits - 1) - 1)
        return np.round(values / step) * step

    def _linear(self, name, x):
        is_dropped = (self.bug, name.rpartition(".")[2]) in {("no-output-bias", "o_proj"), ("no-query-bias", "query")}
        bias = 0 if is_dropped else self.tensors.get(f"{name}.bias", 0)
        return self._rounded(x @ self.tensors[f"{name}.weight"].T + bias)

    def _norm(self, name, x):
        weight = self.tensors[f"{name}.weight"] + (self.family == "gemma2")
        if self.family == "bert":
            x = x - x.mean(-1, keepdims=True)
        epsilon = self.config.get("rms_norm_eps") or self.config["layer_norm_eps"]
        scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
        return self._rounded(scaled * weight + self.tensors.get(f"{name}.bias", 0))

    def _activation(self, x):
        name = self.config.get("hidden_activation") or self.config["hidden_act"]
        if name.startswith("gelu") and self.approximates_gelu == "sigmoid":
            return x / (1 + np.exp(-1.702 * x))
        if name == "gelu_pytorch_tanh" or (name == "gelu" and self.approximates_gelu):
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        if name == "gelu":
            return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
        return {"silu": x / (1 + np.exp(-x)), "swish": x / (1 + np.exp(-x)), "relu": np.maximum(x, 0)}[name]

    def _attend(self, q, k, v, scale, window=None, is_causal=True):
        """The arrays are by head, position and channel."""
        group = len(q) // len(k)
        k, v = (np.tile(x, (group, 1, 1)) if self.bug == "tiled-heads" else np.repeat(x, group, 0) for x in (k, v))
        scores = _capped(q @ k.transpose(0, 2, 1) * scale, self.config.get("attn_logit_softcapping"))
        back = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
        is_seen = ((back >= 0) | (not is_causal)) & (back < (window or math.inf) + (self.bug == "wide-window"))
        mixed = self._rounded(_softmax(np.where(is_seen, scores, -np.inf))) @ v
        return self._rounded(mixed.transpose(1, 0, 2).reshape(q.shape[1], -1))

    def _encode(self, token_ids):
        if self.config.get("is_decoder") or self.config.get("position_embedding_type", "absolute") != "absolute":
            raise ValueError("only an encoder with absolute positions is supported")
        word, place, kind = (
            self.tensors[f"embeddings.{n}_embeddings.weight"] for n in ("word", "position", "token_type")
        )
        x = self._norm("embeddings.LayerNorm", word[token_ids] + place[: len(token_ids)] + kind[0])
        size = HIDDEN // self.config["num_attention_heads"]
        for at in (f"encoder.layer.{n}" for n in range(LAYERS)):
            q, k, v = (_heads(self._linear(f"{at}.attention.self.{n}", x), size) for n in ("query", "key", "value"))
            mixed = self._attend(q, k, v, size**-0.5, is_causal=False)
            x = self._norm(f"{at}.attention.output.LayerNorm", x + self._linear(f"{at}.attention.output.dense", mixed))
            inner = self._activation(self._linear(f"{at}.intermediate.dense", x))
            x = self._norm(f"{at}.output.LayerNorm", x + self._linear(f"{at}.output.dense", inner))
        return x

    def _decode(self, token_ids):
        config, is_gemma = self.config, self.family == "gemma2"
        if config.get("use_bidirectional_attention"):
            raise ValueError("use_bidirectional_attention is not supported")
        embedding = self.tensors["model.embed_tokens.weight"]
        x = embedding[token_ids] * (config["hidden_size"] ** 0.5 if is_gemma else 1)
        for layer in range(config["num_hidden_layers"]):
            at = f"model.layers.{layer}"
            mixed = self._self_attention(f"{at}.self_attn", self._norm(f"{at}.input_layernorm", x), layer)
            if is_gemma:
                x = x + self._norm(f"{at}.post_attention_layernorm", mixed)
                inner = self._mlp(f"{at}.mlp", self._norm(f"{at}.pre_feedforward_layernorm", x))
                x = x + self._norm(f"{at}.post_feedforward_layernorm", inner)
            else:
                x = x + mixed
                x = x + self._mlp(f"{at}.mlp", self._norm(f"{at}.post_attention_layernorm", x))
        head = embedding if config.get("tie_word_embeddings", is_gemma) else self.tensors["lm_head.weight"]
        return _capped(self._rounded(self._norm("model.norm", x) @ head.T), config.get("final_logit_softcapping"))

    def _self_attention(self, at, x, layer):
        config = self.config
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        q, k, v = (_heads(self._linear(f"{at}.{name}_proj", x), size) for name in "qkv")
        if self.family == "qwen3_moe":
            q, k = self._norm(f"{at}.q_norm", q), self._norm(f"{at}.k_norm", k)
        slides = config.get("use_sliding_window") or (
            "layer_types" in config and "slid" in config["layer_types"][layer]
        )
        scale = config.get("query_pre_attn_scalar", HEAD if self.bug == "fixed-scale" else size) ** -0.5
        window = config["sliding_window"] if slides else None
        return self._linear(f"{at}.o_proj", self._attend(self._rotated(q), self._rotated(k), v, scale, window))

    def _mlp(self, at, x):
        if f"{at}.gate.weight" not in self.tensors:
            gate, up = self._linear(f"{at}.gate_proj", x), self._linear(f"{at}.up_proj", x)
            return self._linear(f"{at}.down_proj", self._activation(gate) * up)
        shares = _softmax(self._linear(f"{at}.gate", x))
        ranks = np.argsort(np.argsort(-shares, -1), -1)
        shares = shares * (ranks < self.config["num_experts_per_tok"])
        if self.config["norm_topk_prob"]:
            shares = shares / shares.sum(-1, keepdims=True)
        if self.bug == "drops-weak-expert":  # for the few tokens that give it a small share
            shares[:, -1] *= ranks[:, -1] == 0
        return sum(shares[:, [n]] * self._mlp(f"{at}.experts.{n}", x) for n in range(shares.shape[1]))

    def _rotated(self, x):
        length, half = x.shape[1], x.shape[2] // 2
        frequencies, gain = self._frequencies(half, length)
        angles = np.outer(np.arange(length), frequencies)
        first, second = (x[..., ::2], x[..., 1::2]) if self.bug == "paired-rope" else (x[..., :half], x[..., half:])
        cos, sin = np.cos(angles) * gain, np.sin(angles) * gain
        return self._rounded(np.concatenate([first * cos - second * sin, second * cos + first * sin], -1))

    def _frequencies(self, half, length):
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        theta = rope.get("rope_theta") or self.config.get("rope_theta", 10000.0)
        kind, factor = rope.get("rope_type") or rope.get("type", "default"), rope.get("factor")
        context, original = self.config["max_position_embeddings"], rope.get("original_max_position_embeddings")
        if kind == "dynamic" and length > context:
            theta *= (factor * length / context - factor + 1) ** (half / (half - 1))
        plain = theta ** -(np.arange(half) / half)
        if kind in ("default", "dynamic"):
            return plain, 1
        if kind == "linear":
            return plain / factor, 1
        if kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((original * plain / (2 * math.pi) - low) / (high - low), 0, 1)
            kept = np.floor(kept) if self.bug == "llama3-unblended" else kept
            return plain * (kept + (1 - kept) / factor), 1
        if kind == "longrope":
            divisors = rope["long_factor" if length > original or self.bug == "always-long" else "short_factor"]
            return plain / divisors, math.sqrt(1 + math.log(factor) / math.log(original))
        if kind != "yarn":
            raise ValueError(f"the RoPE type {kind} is not supported")
        turns = (rope.get("beta_fast", 32), rope.get("beta_slow", 1))
        low, high = (half * math.log(original / (2 * math.pi * count)) / math.log(theta) for count in turns)
        low, high = max(math.floor(low), 0), min(math.ceil(high), 2 * half - 1)
        slowed = np.clip((np.arange(half) - low) / max(high - low, 0.001), 0, 1)
        gain = rope.get("attention_factor", 1 if self.bug == "yarn-no-gain" else 1 + 0.1 * math.log(factor))
        return plain * (1 - slowed + slowed / factor), gain


def _heads(x, size):
    return x.reshape(len(x), -1, size).transpose(1, 0, 2)


def _capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def _softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
