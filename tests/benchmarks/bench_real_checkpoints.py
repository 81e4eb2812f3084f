"""The validator's answers for checkpoints that the model libraries wrote, and for published ones.

    python tests/benchmarks/bench_real_checkpoints.py [HUB_NAME...]

None may be malformed. Then the largest file of each one's main weights is cut to half in a copy, and no such copy may
be valid. It needs the test libraries, mlx-lm, llama.cpp's programs on the PATH, and 2 GB from the Hugging Face Hub.
"""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import diffusers
import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from mlx_lm import convert, load
from mlx_lm import utils as mlx_utils
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from pytest_ckptguard.validator import MalformedCheckpoint, validate

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = (
    *(DECODER, ENCODER, "distilbert/distilgpt2", "google-t5/t5-small", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    *("timm/resnet18.a1_in1k", "microsoft/resnet-50", "facebook/dinov2-small", "facebook/detr-resnet-50"),
    *("openai/whisper-tiny", "facebook/wav2vec2-base-960h"),
    *("Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"),
)
TINY_LLAMA = Path(__file__).parents[2] / "examples/llama_cpp/tiny_llama.py"


def small_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=49152, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def write_transformers(out):
    model = small_llama()
    model.save_pretrained(out / "single")
    transformers.AutoTokenizer.from_pretrained(DECODER).save_pretrained(out / "single")
    model.save_pretrained(out / "sharded", max_shard_size="200KB")
    model.save_pretrained(out / "variant", max_shard_size="200KB", variant="fp16")
    model.config.save_pretrained(out / "pickled")
    torch.save(model.state_dict(), out / "pickled/pytorch_model.bin")


def write_mlx_lm(out):
    source = str(out.parent / "transformers/single")
    convert(source, out / "bfloat16", dtype="bfloat16")
    convert(source, out / "4-bit", quantize=True)
    convert(source, out / "mxfp4", quantize=True, q_mode="mxfp4", q_group_size=32)
    convert(str(out / "4-bit"), out / "dequantised", dequantize=True)
    mlx_utils.MAX_FILE_SIZE_GB = 0  # one shard for each tensor
    convert(source, out / "sharded", quantize=True, q_bits=8)
    shutil.copytree(out / "sharded", out / "stale-index")
    shutil.copy(out.parent / "transformers/sharded/model.safetensors.index.json", out / "stale-index")
    load(str(out / "stale-index"))


def write_diffusers(out):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks)
    vae = diffusers.VQModel(block_out_channels=[8], norm_num_groups=4)
    pipeline = diffusers.LDMPipeline(vae, unet, diffusers.DDIMScheduler())
    pipeline.save_pretrained(out / "pipeline")
    pipeline.save_pretrained(out / "pickled", safe_serialization=False)
    pipeline.save_pretrained(out / "sharded-variant", variant="fp16", max_shard_size="20KB")
    unet.save_pretrained(out / "pickled-shards", safe_serialization=False, max_shard_size="20KB")
    lora = peft.get_peft_model(unet, peft.LoraConfig(r=2, target_modules=["to_q"]))
    layers = peft.get_peft_model_state_dict(lora)
    diffusers.StableDiffusionPipeline.save_lora_weights(out / "lora", unet_lora_layers=layers)


def write_peft(out):
    task = {"task_type": "CAUSAL_LM"}
    configs = {
        "lora": peft.LoraConfig(r=2, modules_to_save=["norm"], **task),
        "dora": peft.LoraConfig(r=2, use_dora=True, **task),
        "ia3": peft.IA3Config(**task),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=3, **task),
    }
    for name, config in configs.items():
        model = peft.get_peft_model(small_llama(), config)
        model.save_pretrained(out / name)
    model.save_pretrained(out / "pickled", safe_serialization=False)
    model = peft.get_peft_model(small_llama(), configs["lora"], adapter_name="first")
    model.add_adapter("second", configs["dora"])
    model.save_pretrained(out / "two-adapters")


def write_sentence_transformers(out):
    model = SentenceTransformer(ENCODER)
    model.append(modules.Dense(384, 8))
    model.save(str(out / "dense"), create_model_card=False)
    model.save(str(out / "pickled"), safe_serialization=False, create_model_card=False)
    static = modules.StaticEmbedding(model.tokenizer, embedding_dim=8)
    SentenceTransformer(modules=[static]).save(str(out / "static"), create_model_card=False)
    router = modules.Router.for_query_document([static], [static])
    SentenceTransformer(modules=[router]).save(str(out / "router"), create_model_card=False)


def write_llama_cpp(out):
    def run(program, *arguments):
        path = Path(shutil.which("llama-simple")).resolve().with_stem(program)
        subprocess.run([path, *arguments], check=True, capture_output=True, env=os.environ | {"OMP_THREAD_LIMIT": "1"})

    def file(folder, name):
        (out / folder).mkdir(parents=True, exist_ok=True)
        return out / folder / name

    model = runpy.run_path(str(TINY_LLAMA))["write"](file("repository", "tiny-F32.gguf"))
    for kind in ("Q8_0", "Q4_K_M", "IQ4_NL", "BF16"):
        run("llama-quantize", model, file("repository", f"tiny-{kind}.gguf"), kind)
        shutil.copy(file("repository", f"tiny-{kind}.gguf"), file(kind, "tiny.gguf"))
    run("llama-gguf-split", "--split-max-tensors", "8", model, file("split", "tiny"))
    run("llama-gguf-split", "--split-max-tensors", "8", "--no-tensor-first-split", model, file("bare-first", "tiny"))
    run("llama-gguf-split", "--merge", min((out / "split").iterdir()), file("merged", "tiny.gguf"))
    file("repository", "text.txt").write_text("a cab " * 100)
    for name, kind in {"imatrix.gguf": "gguf", "imatrix.dat": "dat"}.items():
        options = ("-f", file("repository", "text.txt"), "-c", "32", "-t", "1", "--output-format", kind)
        run("llama-imatrix", "-m", model, *options, "-o", file("repository", name))


def answer(path):
    try:
        return validate(path).status
    except MalformedCheckpoint as error:
        return f"malformed: {error}"


def answer_when_cut(folder, copy):
    main = [file for weights in validate(folder).weights.values() if weights.is_main for file in weights.files]
    largest = max((name for name in main if not name.endswith(".json")), key=lambda n: (folder / n).stat().st_size)
    shutil.copytree(folder, copy, copy_function=lambda source, target: os.symlink(Path(source).resolve(), target))
    (copy / largest).unlink()
    with open(folder / largest, "rb") as whole:
        (copy / largest).write_bytes(whole.read((folder / largest).stat().st_size // 2))
    try:
        return answer(copy).partition(":")[0]
    finally:
        shutil.rmtree(copy)


def main(names):
    folders = {name: Path(snapshot_download(name)) for name in names or PUBLISHED}
    writers = (write_transformers, write_mlx_lm, write_diffusers, write_peft, write_sentence_transformers)
    whole, cut = Counter(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for write in (*writers, write_llama_cpp):
            out = Path(scratch, write.__name__.removeprefix("write_"))
            write(out)
            folders |= {f"{out.name}/{folder.name}": folder for folder in sorted(out.iterdir())}
        for name, folder in folders.items():
            first = answer(folder)
            second = "" if first.startswith("malformed") else answer_when_cut(folder, Path(scratch, "cut"))
            whole[first.partition(":")[0]] += 1
            cut[second] += 1
            print(f"{name:48} {first:10} cut: {second}")
    print(f"as written: {dict(whole)}\ncut to half: {dict(cut)}")
    return int(bool(whole["malformed"] or cut["valid"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
