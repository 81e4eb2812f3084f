"""The forms that only some kinds of model have. Each catches a loader with its bug, and accuses no right one."""

import json
import re

import numpy as np
import pytest
from adapter_samples import read_onnx, write_onnx
from buggy_loaders import Loader
from case_runner import cases_of, copy_of, may_be_unbuilt
from engine_runs import verdicts
from format_samples import load_torch

from pytest_ckptguard import Checkpoint

ATTENTION = {"hidden_size": 16, "num_attention_heads": 4, "rope_theta": 1e4}


def write(folder, config, shapes, **arrays):
    random = np.random.default_rng(0)
    model = Checkpoint.synthetic(config, {})
    model.tensors = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    model.tensors |= {name.replace("__", "."): array for name, array in arrays.items()}
    return model.write(folder)


def read(folder):
    config = folder / "config.json"
    return json.loads(config.read_bytes()) if config.exists() else {}, Loader().read_tensors(
        folder / "model.safetensors"
    )


def attention(folder, kv_heads=2, more=(), **changes):
    shapes = {"q": (16, 16), "k": (4 * kv_heads, 16), "v": (4 * kv_heads, 16), "o": (16, 16)}
    shapes = {f"model.layers.0.self_attn.{name}_proj.weight": shape for name, shape in shapes.items()}
    return write(folder, ATTENTION | {"num_key_value_heads": kv_heads} | changes, shapes | dict(more))


def attend(folder, is_buggy):
    """The bug is that the query heads take turns at the keys, and are not in groups."""
    config, tensors = read(folder)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    q, k, v, o = (tensors[f"model.layers.0.self_attn.{name}_proj.weight"] for name in "qkvo")
    inputs = np.random.default_rng(1).normal(size=(5, 16))
    shared = [head % kv_heads if is_buggy else head * kv_heads // heads for head in range(heads)]
    queries = (inputs @ q.T).reshape(5, heads, -1)
    keys, values = ((inputs @ each.T).reshape(5, kv_heads, -1)[:, shared] for each in (k, v))
    weights = np.tanh(np.einsum("ahd,bhd->hab", queries, keys))
    return np.einsum("hab,bhd->ahd", weights, values).reshape(5, -1) @ o.T


def head_size(folder, is_buggy):
    config, tensors = read(folder)
    size = config["hidden_size"] // config["num_attention_heads"]
    size = size if is_buggy else config.get("head_dim", size)
    if len(tensors["model.layers.0.self_attn.q_proj.weight"]) != size * config["num_attention_heads"]:
        raise ValueError("q_proj")
    return tensors


def windowed(folder, is_buggy):
    config, tensors = read(folder)
    window = config["sliding_window"] or (0 if is_buggy else config["max_position_embeddings"])
    return tensors, np.tri(20) - np.tri(20, k=-window)


def aliased(folder, is_buggy):
    config, tensors = read(folder)
    if is_buggy and {"n_embd", "hidden_size"} <= config.keys():
        raise ValueError("duplicate field")
    return tensors


def stop_token(folder, is_buggy):
    config, tensors = read(folder)
    return tensors, config.get("eos_token_id", None if is_buggy else config["text_config"].get("eos_token_id"))


def renaming(pattern, replacement):
    """The right loader gives the names that match one spelling. The buggy one skips them."""

    def load(folder, is_buggy):
        tensors = read(folder)[1]
        kept = {name: array for name, array in tensors.items() if not (is_buggy and re.search(pattern, name))}
        return {re.sub(pattern, replacement, name): array for name, array in kept.items()}

    return load


def experts(folder, is_buggy):
    tensors = read(folder)[1]
    weights = {name: array for name, array in tensors.items() if name.endswith("weight")}
    for name in tensors.keys() - weights.keys():
        layer, _, kinds = name.removesuffix("_proj").rpartition(".")
        for number, stacked in enumerate(tensors[name]):
            count = len(kinds.split("_"))
            parts = [stacked[start::count] for start in range(count)] if is_buggy else np.split(stacked, count)
            weights |= {f"{layer}.{number}.{k}_proj.weight": p for k, p in zip(kinds.split("_"), parts, strict=True)}
    return weights


def gptq(folder, groups=(0, 0, 1, 1)):
    arrays = {"qweight": np.ones((2, 6), np.int32), "qzeros": np.ones((2, 1), np.int32), "g_idx": np.int32(groups)}
    return write(folder, {"hidden_size": 6}, {"up.scales": (2, 6)}, **{f"up__{k}": v for k, v in arrays.items()})


def dequantised(folder, is_buggy):
    tensors = read(folder)[1]
    if is_buggy and tensors.keys() != {f"up.{name}" for name in ("qweight", "qzeros", "scales", "g_idx")}:
        raise ValueError("unexpected keys")
    return tensors["up.scales"][tensors.get("up.g_idx", [0, 0, 1, 1])] + tensors.get("up.bias", 0)


def run_folder(folder, name="checkpoint-{}/model.safetensors"):
    for step in (100, 200):
        (folder / name.format(step)).parent.mkdir(parents=True, exist_ok=True)
        weights = {"a__weight": np.full((2, 3), step, np.float32), "b__weight": np.ones(3, np.float32)}
        (write(folder.with_name(f"step{step}"), None, {}, **weights) / "model.safetensors").rename(
            folder / name.format(step)
        )
    return folder


def last_step(folder, is_buggy):
    """The bugs are that names are sorted as text, and that a step's folder need not be whole."""
    steps = [path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
    whole = [path for path in steps if (path / "model.safetensors").exists()]
    return read(max(steps) if is_buggy else max(whole, key=lambda path: int(path.name.partition("-")[2])))[1]


def training_file(folder):
    torch = pytest.importorskip("torch")
    folder.mkdir()
    torch.save({"epoch": 3, "state_dict": {"a.weight": torch.ones(2, 3), "a.bias": torch.ones(2)}}, folder / "last.pt")
    return folder / "last.pt"


def state_dict(file, is_buggy):
    saved = load_torch(file)
    if is_buggy:
        return {name: tensor for name, tensor in saved["state_dict"].items() if name.startswith("a.")}
    return {name.removeprefix("module."): tensor for name, tensor in saved.get("state_dict", saved).items()}


def npz(folder):
    folder.mkdir()
    np.savez(folder / "model.npz", weight=np.arange(6, dtype=np.float32))
    return folder / "model.npz"


def arrays(file, is_buggy):
    with np.load(file) as stored:
        return {name: array.view("<f4") if is_buggy else array for name, array in stored.items()}


def graph(folder):
    folder.mkdir()
    write_onnx(folder, external=False)
    (folder / "config.json").write_text('{"hidden_size": 16}')
    return folder


def initializers(folder, is_buggy):
    json.loads((folder / "config.json").read_bytes())
    file = folder / "model.onnx" if is_buggy else next(folder.rglob("model.onnx"))
    if is_buggy and file.resolve().parent != folder.resolve():
        raise ValueError("the model is outside its folder")
    return read_onnx(file)


def with_empty_module(folder):
    (write(folder, {"hidden_size": 4}, {"a.weight": (3, 4)}) / "2_Normalize").mkdir()
    return folder


def modules(folder, is_buggy):
    if is_buggy and not (folder / "2_Normalize").is_dir():
        raise ValueError("2_Normalize is absent")
    return read(folder)[1]


def with_prediction_head(folder, is_buggy):
    """The bug is that a prediction head is taken for a sign that the norms still lack their 1."""
    tensors = read(folder)[1]
    shift = is_buggy and any(name.startswith("mtp.") for name in tensors)
    return {name: array + shift if "norm" in name else array for name, array in tensors.items()}


def under_language_model(folder, is_buggy):
    """The bug is that the prefix is added even where it is there."""
    tensors = read(folder)[1]
    moved = {"language_model." + (n if is_buggy else n.removeprefix("language_model.")): a for n, a in tensors.items()}
    if "language_model.model.norm.weight" not in moved:
        raise ValueError("language_model.model.norm.weight is missing")
    return moved


def writer(config, shapes):
    return lambda folder: write(folder, config, shapes)


EXPERTS = {f"layers.0.mlp.experts.{n}.{kind}_proj.weight": (4, 6) for n in range(3) for kind in ("gate", "up", "down")}
SEQ2SEQ = writer({"model_type": "parrot"}, {"shared.weight": (7, 4), "encoder.norm.weight": (4,)})
DENOISER = writer(None, {"time_in.weight": (7, 4), "blocks.0.weight": (4, 4)})
ADAPTER = writer(None, {"unet.mid.to_q.lora_A.weight": (2, 4), "unet.mid.to_q.lora_B.weight": (5, 2)})
MULTIMODAL = writer(
    {"model_type": "llava", "eos_token_id": 2, "text_config": {"hidden_size": 16}}, {"a.weight": (3, 16)}
)
LANGUAGE = writer({"hidden_size": 4}, {"model.embed_tokens.weight": (7, 4), "model.norm.weight": (4,)})
# The case, the model, the loader, and the verdict that its bug gets.
BUGS = [
    ("prediction-head", LANGUAGE, with_prediction_head, "changed"),
    ("language-prefix", LANGUAGE, under_language_model, "declined"),
    ("padded-heads:doubled", attention, head_size, "declined"),
    ("padded-heads:uneven", attention, attend, "changed"),
    ("kv-heads:ungrouped", attention, attend, "changed"),
    ("kv-heads:grouped", lambda folder: attention(folder, kv_heads=4), attend, "changed"),
    ("null-window", lambda folder: attention(folder, sliding_window=3, max_position_embeddings=9), windowed, "changed"),
    ("common-names", writer({"model_type": "parrot", "n_embd": 4}, {"a.weight": (3, 4)}), aliased, "declined"),
    ("nested-token-ids", MULTIMODAL, stop_token, "changed"),
    ("shared-embedding:encoder", SEQ2SEQ, renaming("encoder.embed_tokens", "shared"), "changed"),
    ("denoiser-prefix:added", DENOISER, renaming(r"^model\.diffusion_model\.", ""), "changed"),
    ("lora-kohya-names", ADAPTER, renaming("^lora_unet_mid_", "unet.mid."), "changed"),
    ("fused-experts", writer({"hidden_size": 6}, EXPERTS), experts, "changed"),
    ("zero-biases", gptq, dequantised, "declined"),
    ("no-g-idx", gptq, dequantised, "declined"),
    ("step-order", run_folder, last_step, "changed"),
    ("unfinished-step:empty", run_folder, last_step, "declined"),
    ("wrapped:*module", training_file, state_dict, "changed"),
    ("unwrapped*", training_file, state_dict, "declined"),
    ("big-endian", npz, arrays, "changed"),
    ("no-empty-folders", with_empty_module, modules, "declined"),
    ("onnx-links", graph, initializers, "declined"),
    ("onnx-subfolder", graph, initializers, "declined"),
]
PROVED = {"forms/" + re.match(r"[\w-]+", case)[0] for case, *_ in BUGS}


def run(valid, load, tmp_path, group="forms", only=()):
    scratch = tmp_path / str(len(list(tmp_path.iterdir())))
    scratch.mkdir()
    found = verdicts(scratch, load, group, only, valid=valid)
    return {case: judgement.verdict for case, judgement in found.items()}


@pytest.mark.parametrize(("case", "model", "load", "verdict"), BUGS, ids=[row[0] for row in BUGS])
def test_a_form_tells_its_bug_from_a_right_loader(tmp_path, case, model, load, verdict):
    if case == "nested-token-ids":
        pytest.importorskip("transformers")
    valid = model(tmp_path / "model")
    right = list(run(valid, lambda path: load(path, False), tmp_path, only=[f"forms/{case}"]).values())
    if may_be_unbuilt(f"forms/{case}"):
        pytest.skip("symbolic links cannot be made here")
    assert right == ["loaded"]
    assert list(run(valid, lambda path: load(path, True), tmp_path, only=[f"forms/{case}"]).values()) == [verdict]


@pytest.mark.parametrize("model", [attention, gptq, SEQ2SEQ, ADAPTER, MULTIMODAL, writer({"hidden_size": 6}, EXPERTS)])
def test_a_loader_that_returns_what_is_stored_is_never_said_to_change_the_model(tmp_path, model):
    found = run(model(tmp_path / "model"), read, tmp_path)
    assert "loaded" in found.values()
    assert [case for case, verdict in found.items() if verdict == "changed"] == []


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (lambda folder: attention(folder, more={"model.layers.0.self_attn.q_norm.weight": (16,)}), "-heads"),
        (lambda folder: attention(folder, more={"model.layers.0.self_attn.sinks": (4,)}), "-heads"),
        (lambda folder: attention(folder, alibi=True), "-heads"),
        (lambda folder: gptq(folder, groups=(1, 0, 0, 1)), "no-g-idx"),
        (writer({"model_type": "parrot"}, {"shared.weight": (7, 4), "encoder.embed_tokens.weight": (7, 4)}), "shared-"),
    ],
)
def test_a_form_is_not_offered_where_it_would_be_another_model(tmp_path, model, fault):
    forms = cases_of(copy_of(model(tmp_path / "model"), tmp_path), "forms")
    assert forms
    assert [case for case in forms if fault in case] == []


def test_a_loader_that_takes_the_language_prefix_for_a_conversion_is_not_accused(tmp_path):
    def load(folder):
        return [array + name.startswith("language_model.") for name, array in read(folder)[1].items()]

    found = run(LANGUAGE(tmp_path / "model"), load, tmp_path, only=["forms/language-prefix"])
    assert found == {"forms/language-prefix": "loaded-unchecked"}


def test_a_loader_that_turns_to_an_earlier_step_is_not_accused(tmp_path):
    valid = run_folder(tmp_path / "run")
    found = run(valid, lambda path: last_step(path, False), tmp_path)
    assert found["forms/unfinished-step:temporary"] == "loaded"
    assert "changed" not in found.values()
    assert run(valid, lambda path: last_step(path, False), tmp_path, "index") == {}


def test_numbered_files_that_are_all_read_are_no_steps_of_a_run(tmp_path):
    def load(folder):
        return [Loader().read_tensors(folder / f"checkpoint_{rank}.safetensors") for rank in (100, 200)]

    found = run(run_folder(tmp_path / "ranks", "checkpoint_{}.safetensors"), load, tmp_path)
    assert found
    assert [case for case in found if "step" in case.partition(":")[0]] == []


def test_an_older_config_of_an_adapter_keeps_an_option_that_is_zero(tmp_path):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "layers_to_transform": 0, "use_dora": False}
    folder = write(tmp_path / "lora", config, {"q.lora_A.weight": (2, 3), "q.lora_B.weight": (5, 2)})
    case = cases_of(copy_of(folder, tmp_path), "forms")["forms/lora-older-config"]
    (tmp_path / "form").mkdir()
    assert config.keys() - read(case.write(tmp_path / "form"))[0].keys() == {"use_dora"}


@pytest.mark.parametrize("is_draft", [False, True])
def test_an_empty_folder_is_in_every_other_case(tmp_path, is_draft):
    valid = with_empty_module(tmp_path / "model")
    valid = Checkpoint.read(valid) if is_draft else valid
    found = run(valid, lambda path: modules(path, True), tmp_path, "valid")
    assert set(found.values()) - {"skipped"} == {"loaded"}


def test_a_reader_may_return_the_bytes_of_a_small_buffer(tmp_path):
    def load(folder):
        return {name: np.frombuffer(array.tobytes(), np.uint8) for name, array in read(folder)[1].items()}

    found = run(attention(tmp_path / "model"), load, tmp_path, only=["forms/buffers:inv_freq"])
    assert found == {"forms/buffers:inv_freq": "loaded"}


def layers(folder, kv_heads):
    shapes = {"q_proj": (16, 16), "k_proj": (4 * kv_heads, 16), "v_proj": (4 * kv_heads, 16), "o_proj": (16, 16)}
    shapes = {
        f"model.layers.{n}.self_attn.{k}.weight": s for n in (0, 1) for k, s in (shapes | {"q_norm": (4,)}).items()
    }
    return attention(folder, kv_heads, shapes)


def fusing(fused, join=list, repeat=lambda heads, times: np.repeat(heads, times, 0)):
    """A loader that gives each head its keys and values, fuses the projections, and joins the layers."""

    def load(folder):
        config, tensors = read(folder)
        heads = config["num_attention_heads"]

        def projection(layer, kind):
            stored = tensors[f"model.layers.{layer}.self_attn.{kind}_proj.weight"].reshape(-1, 4, 16)
            return repeat(stored, heads // len(stored)).reshape(-1, 16)

        norm = np.tile(1 + tensors["model.layers.0.self_attn.q_norm.weight"], heads)
        weights = {k: [np.concatenate([projection(n, kind) for kind in k]) for n in (0, 1)] for k in fused.split()}
        return {"norm": norm} | {kinds: join(arrays) for kinds, arrays in weights.items()}

    return load


@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize(
    "load",
    [fusing("q k v"), fusing("q kv"), fusing("qkv", np.stack), fusing("qkv", np.concatenate, lambda heads, _: heads)],
)
def test_a_loader_may_repeat_weights_for_each_head_and_join_its_layers(tmp_path, kv_heads, load):
    valid = layers(tmp_path / "model", kv_heads)
    assert list(run(valid, load, tmp_path, only=["forms/*-heads:*"]).values()) == ["loaded"] * 3


def test_a_loader_that_repeats_the_keys_in_the_wrong_order_is_caught(tmp_path):
    load = fusing("qkv", np.stack, lambda heads, times: np.tile(heads, (times, 1, 1)))
    found = run(layers(tmp_path / "model", 2), load, tmp_path, only=["forms/kv-heads:*"])
    assert found == {"forms/kv-heads:ungrouped": "changed"}
