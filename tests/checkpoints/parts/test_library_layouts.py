"""Tiny checkpoints as the libraries write them. A strict loader has no gap, and a lax one has the right ones."""

import pytest
from part_runs import PartRun, write_files

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from strict_checks import check_transformer, read_document, read_tensors, require_fit, require_sizes  # noqa: E402

SIZES = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 13}


def llama(**sizes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))


def load_llama(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, **options).state_dict()


def strict_llama(variant=None):
    def load(path):
        check_transformer(path, transformers.LlamaForCausalLM, f"model.{variant or ''}.safetensors".replace("..", "."))
        return load_llama(path, variant=variant)

    return load


@pytest.mark.parametrize(
    ("variant", "used", "unused"),
    [(None, "model.safetensors", "model.fp16.safetensors"), ("fp16", "model.fp16.safetensors", "model.safetensors")],
)
def test_transformers_with_a_variant(tmp_path, variant, used, unused):
    folder, model = tmp_path / "model", llama()
    model.save_pretrained(folder)
    model.half().save_pretrained(folder, variant="fp16")
    strict = PartRun(folder, strict_llama(variant))
    assert unused in strict.reasons
    assert strict.gaps() == set()
    lax = PartRun(folder, lambda path: load_llama(path, variant=variant))
    assert lax.gaps("tensor-missing/*lm_head*") == {"tensor-missing/tensor:lm_head.weight"}
    assert used in lax.parts


def test_transformers_with_a_stale_index(tmp_path):
    folder, model = tmp_path / "model", llama()
    model.save_pretrained(folder, max_shard_size=1000)
    index = (folder / "model.safetensors.index.json").read_bytes()
    model.save_pretrained(folder)
    write_files(folder, {"model.safetensors.index.json": index})
    strict = PartRun(folder, strict_llama())
    assert "model.safetensors.index.json" in strict.reasons
    assert strict.gaps() == set()
    assert PartRun(folder, load_llama).gaps("tensor-missing/*lm_head*") == {"tensor-missing/tensor:lm_head.weight"}


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_a_peft_adapter(tmp_path):
    peft = pytest.importorskip("peft")

    def base():
        torch.manual_seed(0)
        return llama(num_hidden_layers=2)

    def adapter_of(config):
        model = peft.get_peft_model(base(), peft.LoraConfig(r=config["r"], target_modules=config["target_modules"]))
        return peft.get_peft_model_state_dict(model)

    def load(path):
        return peft.PeftModel.from_pretrained(base(), path, local_files_only=True).state_dict()

    def load_strictly(path):
        config, tensors = read_document(path / "adapter_config.json"), read_tensors(path / "adapter_model.safetensors")
        require_sizes(config, "r")
        modules = {name.partition(".lora_")[0] for name in tensors}
        require_fit(
            tensors,
            {**config, "modules": sorted(modules)},
            lambda config: {n: t for n, t in adapter_of(config).items() if n.partition(".lora_")[0] in modules},
        )
        return load(path)

    config = peft.LoraConfig(r=3, lora_alpha=3, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base(), config).save_pretrained(tmp_path / "adapter")
    strict = PartRun(tmp_path / "adapter", load_strictly)
    assert [case.id for case in strict.cases("config/plus-one*")] == ["config/plus-one:adapter_config.json::r"]
    assert not strict.cases("tensor-missing/layer*")
    assert strict.gaps() == set()
    assert len(PartRun(tmp_path / "adapter", load).gaps("tensor-missing/*")) == 4


def test_a_diffusers_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": [6], "layers_per_block": 1, "norm_num_groups": 2, "sample_size": 6}
    unet = diffusers.UNet2DModel(
        in_channels=5,
        out_channels=5,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        mid_block_type=None,
        **blocks,
    )
    vqvae = diffusers.VQModel(latent_channels=5, num_vq_embeddings=7, mid_block_add_attention=False, **blocks)
    folder = tmp_path / "pipeline"
    diffusers.LDMSuperResolutionPipeline(vqvae, unet, diffusers.DDIMScheduler(6)).save_pretrained(folder)

    def load(path):
        pipeline = diffusers.DiffusionPipeline.from_pretrained(path)
        return [
            [dict(part.config) | {"_name_or_path": "", "_use_default_values": ""}, part.state_dict()]
            for part in (pipeline.unet, pipeline.vqvae)
        ]

    def load_strictly(path):
        read_document(path / "model_index.json")
        read_document(path / "scheduler/scheduler_config.json")
        for name, model in (("unet", unet), ("vqvae", vqvae)):
            config = read_document(path / name / "config.json")
            require_sizes(config, *(key for key in config if key.endswith(("_channels", "vq_embeddings"))))
            tensors = read_tensors(path / name / "diffusion_pytorch_model.safetensors")
            require_fit(tensors, config, lambda config, model=model: type(model).from_config(config).state_dict())
        return load(path)

    def load_without_vae(path):
        weights = [path / name / "diffusion_pytorch_model.safetensors" for name in ("unet", "vqvae")]
        return [read_tensors(file) for file in weights if file.exists() or file is weights[0]]

    strict = PartRun(folder, load_strictly)
    assert (len(strict.parts), strict.reasons) == (6, {})
    assert {case.id.removeprefix("config/plus-one:") for case in strict.cases("config/plus-one:*")} >= {
        "unet/config.json::in_channels",
        "unet/config.json::block_out_channels.0",
        "vqvae/config.json::num_vq_embeddings",
    }
    assert strict.gaps() == set()
    assert PartRun(folder, load_without_vae).gaps("file/absent:*") == {
        "file/absent:vqvae/diffusion_pytorch_model.safetensors"
    }


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    models = pytest.importorskip("sentence_transformers.models")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "size", "dim", "width", "d", "e"]
    transformers.BertModel(transformers.BertConfig(**SIZES, max_position_embeddings=9)).save_pretrained(
        tmp_path / "bert"
    )
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    modules = [models.Transformer(str(tmp_path / "bert")), models.Pooling(8), models.Dense(8, 5)]
    folder = tmp_path / "model"
    library.SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)

    def load(path):
        return library.SentenceTransformer(str(path), device="cpu", local_files_only=True).state_dict()

    def load_strictly(path):
        check_transformer(path, transformers.BertModel)
        read_document(path / "modules.json", list)
        for file in {*path.glob("*.json"), path / "1_Pooling/config.json"} - {path / "modules.json"}:
            read_document(file)
        dense = read_document(path / "2_Dense/config.json")
        require_sizes(dense, "in_features", "out_features")
        require_fit(
            read_tensors(path / "2_Dense/model.safetensors"),
            dense,
            lambda config: models.Dense(config["in_features"], config["out_features"]).state_dict(),
        )
        return load(path)

    strict = PartRun(folder, load_strictly)
    assert set(strict.parts) >= {"modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "tokenizer.json"}
    assert strict.gaps() == set()
    lax = PartRun(folder, load)
    assert lax.gaps("tensor-missing/*::*.weight") >= {"tensor-missing/tensor:model.safetensors::pooler.dense.weight"}
