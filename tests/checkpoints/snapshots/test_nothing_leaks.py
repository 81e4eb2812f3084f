"""Which files a snapshot records, and the credentials that it takes out of them."""

import json

import format_samples
import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from pytest_ckptguard.checkpoints.snapshots import read_snapshot
from pytest_ckptguard.checkpoints.snapshots.credentials import Scrubber
from pytest_ckptguard.cli import main

SECRET = "made-up-1"
TEMPLATE = "{% set token = m['a'] %}{{ bos_token + 'password: ask' }}{% set image_token = '<image>' %}"
LOOK_ALIKES = {
    "bos_token": "<s>",
    "pad_token": "PADDING",
    "unk_token": {"content": "[UNK]", "__type": "AddedToken"},
    "word_delimiter_token": "|",
    "tool_call_token": "<|tool_call|>",
    "additional_special_tokens": ["first", "secondone"],
    "eos_token_id": 128001,
    "num_experts_per_token": 8,
    "max_token": 32768,
    "use_auth_token": True,
    "token": None,
    "tokenizer_class": "LlamaTokenizer",
    "token_pooling": "average",
    "cond_stage_key": "caption",
    "embedding_key": "model.layers.0.weight",
    "secret_length": 4096,
    "author": "somebody",
    "label2id": {"O": 0, "B-PASSWORD": 1, "API_KEY": 2},
    "repository": "https://example.org:8080/a@b?page=2",
    "chat_template": TEMPLATE,
}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_file({"weight": np.ones(2, np.float32)}, folder / "model.safetensors")
    return folder


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def taken(source, tmp_path, *globs):
    out = tmp_path / "out.json"
    assert main(["snapshot", str(source), str(out), *(f"--include={glob}" for glob in globs)]) == 0
    assert "made-up" not in out.read_text()
    return read_snapshot(out)


def test_only_known_configs_in_the_models_own_folders_are_recorded_and_printed(model, tmp_path, capsys):
    configs = {
        "config.json": json.dumps({"hub_token": SECRET}),
        "model_index.json": '{"scheduler": ["diffusers", "DDIMScheduler"]}',
        "scheduler/scheduler_config.json": "{}",
        "modules.json": '[{"path": "1_Pooling"}]',
        "1_Pooling/config.json": "{}",
    }
    others = ["deploy_config.json", "service-account.json", "wandb/config.json", "wandb/run/config.yaml", ".env"]
    write(model, configs | dict.fromkeys(others, json.dumps({"anything": SECRET})))
    write(model, {"wandb/run/model.safetensors": (model / "model.safetensors").read_bytes()})
    snapshot = taken(model, tmp_path)
    assert set(snapshot.files) == {*configs, "model.safetensors"}
    assert snapshot.left_out == ["deploy_config.json", "service-account.json", "wandb/"]
    listed = [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    assert {line.split()[0] for line in listed} == set(snapshot.files)
    assert "config.json (credentials removed: hub_token)" in listed


@pytest.mark.parametrize(
    ("globs", "recorded"),
    [
        (["*.txt"], {"a.txt"}),
        (["**/*.txt"], {"a.txt", "sub/b.txt"}),
        (["./sub/"], {"sub/b.txt"}),
        (["a.txt", "tok*"], {"a.txt", "tokenizer.json"}),
        (["*"], {"a.txt", "sub/b.txt", "tokenizer.json"}),
    ],
)
def test_include_adds_text_files_as_they_are(globs, recorded, model, tmp_path):
    vocabulary = json.dumps({"model": {"vocab": {"password": 2001, "token": 2002}, "merges": ["token ="]}})
    files = {"a.txt": "caf\u00e9\r\n", "sub/b.txt": "b", "tokenizer.json": vocabulary, "tokenizer.model": b"\xff\0"}
    write(model, files)
    snapshot = taken(model, tmp_path, *globs)
    assert set(snapshot.files) == {*recorded, "model.safetensors"}
    assert "tokenizer.model" in snapshot.left_out
    assert {name: snapshot.files[name].head.decode() for name in recorded} == {name: files[name] for name in recorded}


def test_a_glob_that_matches_nothing_is_a_usage_error(model, tmp_path, capsys):
    assert main(["snapshot", str(model), str(tmp_path / "out.json"), "--include", "vocab*"]) == 2
    assert "--include vocab* matches no file" in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    "key",
    [
        "token",
        "hub_token",
        "use_auth_token",
        "HF_TOKEN_2",
        "accessToken",
        "acme_token",
        "api_key",
        "apikey",
        "x-api-key",
        "wandb_api_key",
        "stripe_key",
        "password",
        "dbPassword",
        "client_secret",
        "aws_secret_access_key",
        "private_key",
        "credentials",
        "Authorization",
        "auth",
    ],
)
def test_a_credential_is_dropped_at_any_depth_and_its_look_alikes_stay(key):
    scrubber = Scrubber()
    config = {key: SECRET, "nested": [{key: SECRET, "size": 1}], "text": json.dumps({key: SECRET}), "b": LOOK_ALIKES}
    assert scrubber.value(config) == {"nested": [{"size": 1}], "text": "{}", "b": LOOK_ALIKES}
    assert scrubber.removed == [key] * 3


@pytest.mark.parametrize(
    ("value", "left"),
    [
        (f"https://user:{SECRET}@example.org/model", "https://example.org/model"),
        (f"git+https://{SECRET}@example.org", "git+https://example.org"),
        (f"https://example.org/?a=1&token={SECRET}&b=2", "https://example.org/?a=1&token=&b=2"),
        (f"s3://bucket/x?X-Amz-Signature={SECRET}", "s3://bucket/x?X-Amz-Signature="),
        (f"train.py --hub_token {SECRET} --api-key={SECRET} --n 2", "train.py --hub_token  --api-key= --n 2"),
        (f"Args(lr=2, hub_token='{SECRET}')", "Args(lr=2, hub_token='')"),
        (f"['train.py', '--hub_token', '{SECRET}']", "['train.py', '--hub_token', '']"),
        ("https://hooks.slack.com/services/T0/B0/x1", "https://hooks.slack.com/"),
        ({"tokens": {"hf": SECRET, "bos": "<s>"}}, {"tokens": {"bos": "<s>"}}),
        ("it is hf_" + "x" * 34, "it is "),
        (["--password", SECRET, "--size", "2"], ["--password", "", "--size", "2"]),
        ({"name": "HF_TOKEN", "value": SECRET}, {"name": "HF_TOKEN"}),
        ({"wandb": {"key": "letters"}, "password": 123456}, {"wandb": {}}),
        ({"hub_token": {"value": SECRET}, "api_keys": [SECRET]}, {}),
        ({f"http://user:{SECRET}@host": True}, {"http://host": True}),
    ],
)
def test_a_credential_inside_a_value_is_taken_out(value, left):
    assert Scrubber().value(value) == left


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"token": "SECRET", "token": null, "limit": Infinity, "bos_token": "<s>"}'),
        ("a.json", '// note\n{"api_key": "SECRET", "bos_token": "<s>"}'),
        ("hparams.yaml", "a: {token: SECRET}\n# password: SECRET\nbos_token: <s>\n---\nsecret: |\n  SECRET\n"),
        (
            "hyperparams.yaml",
            "a: !new:X\n  private_key: |\n    x\n    SECRET\n  api_keys:\n  - SECRET\n  bos_token: <s>",
        ),
        ("hparams.yaml", "a: !!python/tuple [1]\nargv:\n- --api_key\n- SECRET\nbos_token: <s>"),
        ("hparams.yaml", "a: !own 1\nenv:\n- name: HF_TOKEN\n  value: SECRET\nbos_token: <s>"),
        ("a.env", "export HF_TOKEN=SECRET\r\nPASSWORD = two SECRET\r\nBOS_TOKEN=<s>"),
        ("a.toml", 'secret = """\nSECRET"""\nbos_token = "<s>"\nurl = "ftp://user:SECRET@host"'),
        ("a.py", 'os.environ["HF_TOKEN"] = "SECRET"\ntoken = vocabulary["<s>"]'),
    ],
)
def test_a_text_file_loses_its_credentials(name, text, encoding, model, tmp_path):
    write(model, {name: text.replace("SECRET", SECRET).encode(encoding)})
    assert b"<s>" in taken(model, tmp_path, name).files[name].head


@pytest.mark.parametrize("secrets", [{}, {"logger": {"api_key": SECRET}}])
def test_yaml_keeps_its_look_alikes(secrets, model, tmp_path):
    write(model, {"hparams.yaml": yaml.safe_dump(LOOK_ALIKES | secrets)})
    recorded = yaml.safe_load(taken(model, tmp_path).files["hparams.yaml"].head)
    assert recorded == LOOK_ALIKES | {key: {} for key in secrets}


def test_the_metadata_of_safetensors_and_of_an_index(tmp_path):
    index = format_samples.make("shards", tmp_path)
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {"hub_token": SECRET, "step": 2}}))
    assert taken(index, tmp_path).info().weights[index.name].metadata == {"step": 2}
    metadata = {"format": "pt", "ss_wandb_api_key": SECRET, "args": json.dumps({"token": SECRET, "lr": 1})}
    save_file({"cls_token": np.ones(2, np.float32)}, tmp_path / "a.safetensors", metadata)
    info = taken(tmp_path / "a.safetensors", tmp_path).info()
    assert info.weights["a.safetensors"].metadata == {"format": "pt", "args": '{"lr": 1}'}
    assert list(info.tensors) == ["cls_token"]


def test_the_index_of_ftw(tmp_path):
    index = format_samples.make("ftw", tmp_path)
    index.write_text(json.dumps(json.loads(index.read_text()) | {"source": {"hub_token": SECRET, "step": 2}}))
    assert json.loads(taken(index, tmp_path).files[index.name].head)["source"] == {"step": 2}


def test_the_metadata_of_gguf(tmp_path):
    writer = pytest.importorskip("gguf").GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_string("general.hf_token", SECRET)
    writer.add_array("general.urls", [f"https://user:{SECRET}@example.org"])
    writer.add_token_list(["password=1234", "--token", "anything"])
    writer.add_bos_token_id(1)
    writer.add_chat_template(TEMPLATE)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert taken(tmp_path / "model.gguf", tmp_path).info().weights["model.gguf"].metadata == {
        "general.architecture": "llama",
        "general.urls": ["https://example.org"],
        "tokenizer.ggml.tokens": ["password=1234", "--token", "anything"],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def test_the_config_inside_a_pytorch_file_is_never_recorded(tmp_path, capsys):
    torch = pytest.importorskip("torch")
    torch.save({"weight": torch.ones(2), "config": {"token": SECRET}}, tmp_path / "model.pt")
    assert main(["snapshot", str(tmp_path / "model.pt"), str(tmp_path / "out.json")]) == 1
    assert SECRET not in "".join(capsys.readouterr())
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize("source", [f"https://user:{SECRET}@example.org/a", f"hf://user:{SECRET}@org/name"])
def test_a_source_with_a_password_is_refused_without_it(source, tmp_path, capsys):
    assert main(["snapshot", source, str(tmp_path / "out.json")]) == 1
    message = capsys.readouterr().err
    assert SECRET not in message
    assert "hf://org/name" in message
