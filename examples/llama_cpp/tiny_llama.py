"""Write a Llama with random weights, as a GGUF file that llama.cpp loads: python tiny_llama.py OUT.gguf"""

import sys

import gguf
import numpy as np

# No two sizes are equal, so that a check which compares the wrong two does not pass by luck.
WIDTH, FEED_FORWARD, HEADS, KV_HEADS, LAYERS, CONTEXT = 96, 160, 6, 3, 2, 128
HEAD_WIDTH = WIDTH // HEADS

# The smallest vocabulary that can spell any prompt: three special tokens, and one for each byte.
TOKENS = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
TOKENS.update({f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)})


def tensor_shapes():
    yield "token_embd", (len(TOKENS), WIDTH)
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            yield f"blk.{layer}.{name}", (WIDTH,)
        for name in ("attn_q", "attn_output"):
            yield f"blk.{layer}.{name}", (WIDTH, WIDTH)
        for name in ("attn_k", "attn_v"):
            yield f"blk.{layer}.{name}", (KV_HEADS * HEAD_WIDTH, WIDTH)
        for name in ("ffn_gate", "ffn_up"):
            yield f"blk.{layer}.{name}", (FEED_FORWARD, WIDTH)
        yield f"blk.{layer}.ffn_down", (WIDTH, FEED_FORWARD)
    yield "output_norm", (WIDTH,)
    yield "output", (len(TOKENS), WIDTH)


def write(path):
    file = gguf.GGUFWriter(path, arch="llama")
    file.add_block_count(LAYERS)
    file.add_context_length(CONTEXT)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(FEED_FORWARD)
    file.add_head_count(HEADS)
    file.add_head_count_kv(KV_HEADS)
    file.add_rope_dimension_count(HEAD_WIDTH)
    file.add_layer_norm_rms_eps(1e-6)
    file.add_tokenizer_model("llama")
    file.add_token_list(list(TOKENS))
    file.add_token_types(list(TOKENS.values()))
    file.add_token_scores([0.0] * len(TOKENS))
    generator = np.random.default_rng(seed=1)
    for name, shape in tensor_shapes():
        file.add_tensor(f"{name}.weight", generator.normal(scale=0.05, size=shape).astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


if __name__ == "__main__":
    write(sys.argv[1])
