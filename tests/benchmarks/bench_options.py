"""What the group `options` finds in real runtimes, whether it accuses a right loader, and what it costs.

    python tests/benchmarks/bench_options.py mlx-lm [TYPE...]        every type that transformers has too
    python tests/benchmarks/bench_options.py ctranslate2 [TYPE...]   its converter, and then its runtime
    python tests/benchmarks/bench_options.py right [TYPE...]         transformers itself in bfloat16: any gap is false
    python tests/benchmarks/bench_options.py cost

Each family is the tiny model of `Checkpoint.from_transformers`. Where it has one RoPE, its config gets the older
spelling too, so that a runtime which reads only that one is judged by what it does with the values. Some types get
the sizes and the further keys that their published configs have, as mlx-lm loads them in no other way.
"""

import argparse
import json
import pkgutil
import re
import tempfile
from collections import Counter
from pathlib import Path

from timing import best_of, print_table, python

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.errors import CheckpointError

PYTEST = ("-m", "pytest", "-q", "-p", "ckptguard", "--ckptguard-mode=normal", "--ckptguard-report=report.json")
SETTINGS = '[tool.ckptguard]\ncheckpoints = "models/{family}"\ntimeout = 120\n'
TEST = """
import pytest
{imports}

@pytest.mark.valid_variants(groups=["{group}"])
def test_outputs(checkpoint, token_ids, tmp_path):
{body}
"""
LOADERS = {
    "mlx-lm": (
        "import mlx.core as mx, mlx_lm.utils",
        "    return mlx_lm.utils.load_model(checkpoint)[0](mx.array([token_ids]))",
    ),
    "ctranslate2": (
        "import ctranslate2, numpy",
        """
    ctranslate2.converters.TransformersConverter(str(checkpoint)).convert(str(tmp_path), force=True)
    return numpy.array(ctranslate2.Generator(str(tmp_path), intra_threads=1).forward_batch([token_ids]))
""",
    ),
    "right": (
        "import json, torch, transformers",
        """
    name = json.loads((checkpoint / "config.json").read_text())["architectures"][0]
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, name).from_pretrained(checkpoint, dtype="bfloat16", **plain)
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits
""",
    ),
    "cost": (
        "from safetensors.numpy import load_file",
        "    return load_file(checkpoint / 'model.safetensors')['model.embed_tokens.weight'][token_ids]",
    ),
}
CTRANSLATE2_TYPES = ("bloom", "codegen", "falcon", "gemma", "gemma2")  # its converter is slow, so these are a sample


FOUR_LAYERS = {"num_hidden_layers": 4}
LINEAR_ATTENTION = {"head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, **FOUR_LAYERS}
GEMMA4 = {"vocab_size": 37, "vocab_size_per_layer_input": 37, "hidden_size_per_layer_input": 8, "num_hidden_layers": 6}
MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
SIZES = {
    **dict.fromkeys(("afmoe", "exaone4", "olmo3"), FOUR_LAYERS),
    **{name: {"head_dim": 8} for name in ("helium", "internlm3", "mixtral")},
    "cohere2": {"head_dim": 8, **FOUR_LAYERS},
    "gpt2": {"n_inner": 128},
    "gemma3": {"text_config": {"num_hidden_layers": 6}},
    "gemma4_text": GEMMA4,
    "gemma4": {"text_config": GEMMA4},
    "gemma4_unified": {"text_config": {"num_hidden_layers": 6}},
    "granitemoehybrid": {
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
        "layer_types": ["mamba", "attention"],
    },
    "minimax_m2": {"head_dim": 8},
    "mistral3": {"tie_word_embeddings": False},
    "phimoe": {"attention_bias": True, "lm_head_bias": True, "num_experts_per_tok": 2},
    "qwen2_vl": {"vision_config": {"embed_dim": 32, "depth": 1}, "text_config": {"rope_parameters": MROPE}},
    "qwen2_5_vl": {"text_config": {"rope_parameters": MROPE}},
    "gemma3_text": {"num_hidden_layers": 6},
    "gptj": {"n_inner": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 7, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_next": LINEAR_ATTENTION,
    "qwen3_5": {"text_config": LINEAR_ATTENTION},
    "gpt_neox": {"intermediate_size": 128},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "recurrent_gemma": {"head_dim": 8, "num_key_value_heads": 1},
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 11, "mscale": 1, "mscale_all_dim": 1}
KEYS = {
    **{name: {"head_dim": 8} for name in ("falcon_h1", "glm4_moe")},
    "exaone4": {"head_dim": 8, "sliding_window_pattern": "LLLG"},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "exaone_moe": {"head_dim": 8, "is_moe_layer": [False, True, True]},
    "gemma3": {"vocab_size": 37},
    "gemma4": {"vocab_size": 37},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 8},
    "solar_open": {"intermediate_size": 28, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0},
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "deepseek_v2": {"rope_parameters": {**YARN, "type": "yarn", "rope_theta": 10000.0}},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "gpt2": {"n_ctx": 22},
    "olmo3": {"rope_theta": 500000.0},
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
    "lfm2": {"block_dim": 32},
    "mamba2": {"intermediate_size": 64},
    "mellum": {"num_experts": 7},
    "qwen3_moe": {"num_experts": 7, "head_dim": 8},
}


def tiny_model(model_type, tokenizer):
    checkpoint = Checkpoint.from_transformers(model_type, tokenizer=tokenizer, **SIZES.get(model_type, {}))
    checkpoint.config |= KEYS.get(model_type, {})
    text = checkpoint.config.get("text_config", checkpoint.config)
    text.setdefault("tie_word_embeddings", checkpoint.config.get("tie_word_embeddings", False))
    if model_type == "gpt2":  # it is published without the prefix
        checkpoint.tensors = {name.removeprefix("transformer."): array for name, array in checkpoint.tensors.items()}
    return checkpoint


def mlx_types():
    import mlx_lm.models
    import transformers
    from mlx_lm.utils import MODEL_REMAPPING

    names = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)} | set(MODEL_REMAPPING)
    return sorted(name for name in names if name in transformers.CONFIG_MAPPING)


def write_project(folder, loader, types, group="options"):
    for model_type in types:
        try:
            checkpoint = tiny_model(model_type, tokenizer=loader == "ctranslate2")
        except CheckpointError as error:
            print(f"{model_type}: no tiny model: {error}"[:160])
            continue
        config = checkpoint.config.get("text_config", checkpoint.config)
        rope = dict(config.get("rope_parameters") or {})
        if "rope_theta" in rope:
            config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
            config["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        checkpoint.write(folder / "models" / model_type)
    imports, body = LOADERS[loader]
    (folder / "pyproject.toml").write_text(SETTINGS)
    (folder / "test_outputs.py").write_text(TEST.format(imports=imports, body=body, group=group))


def print_counts(report):
    reasons = {re.search(r"\[(.*)-options", item["test"])[1]: item["reason"] for item in report["items"]}
    by_family = {family: [] for family in reasons}
    for case in report["cases"]:
        by_family[case["family"]].append(case)
    for family, cases in sorted(by_family.items()):
        gaps = [case["case"].removeprefix("options/") for case in cases if case["gap"]]
        counts = dict(Counter(case["verdict"] for case in cases))
        print(f"{family}: {counts or reasons[family][:250]} {' '.join(gaps)}")
    controls = Counter(cases[0]["verdict"] if cases else "not judged" for cases in by_family.values())
    options = Counter(case["verdict"] for case in report["cases"] if case["case"] != "options/control")
    print(f"\n{len(by_family)} types. Controls: {dict(controls)}. Options: {dict(options)}")


def print_costs(folder, runs):
    write_project(folder, "cost", ["llama"])
    (folder / "test_plain.py").write_text((folder / "test_outputs.py").read_text().replace('"options"', '"valid"'))

    def run(file, cache):
        return python(*PYTEST, file, folder=folder, statuses=(0, 1), CKPTGUARD_CACHE_DIR=cache)

    commands = {
        "import of transformers": lambda: python("-c", "from transformers import LlamaForCausalLM", folder=folder),
        "a run without options": lambda: run("test_plain.py", "cache"),
        "first run of options": lambda: run("test_outputs.py", tempfile.mkdtemp(dir=folder)),
        "later run of options": lambda: run("test_outputs.py", "cache"),
    }
    commands["later run of options"]()
    print_table("A tiny llama", best_of(runs, commands))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--folder", type=Path, help="keep the project and its report.json here")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).resolve()
        if arguments.loader == "cost":
            print_costs(folder, arguments.runs)
            return
        types = arguments.types or (CTRANSLATE2_TYPES if arguments.loader == "ctranslate2" else mlx_types())
        write_project(folder, arguments.loader, types)
        cost = python(*PYTEST, folder=folder, statuses=(0, 1), OMP_NUM_THREADS="1")
        print_counts(json.loads((folder / "report.json").read_text()))
        print(f"{cost.cpu:.0f} s of CPU")


if __name__ == "__main__":
    main()
