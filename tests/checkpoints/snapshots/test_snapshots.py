"""Snapshots: what they record, how they are written out, and the errors for those that cannot be read."""

import json
import random
import struct
from pathlib import Path

import format_samples
import numpy as np
import pytest

from pytest_ckptguard.checkpoints.snapshots import is_snapshot, read_snapshot
from pytest_ckptguard.checkpoints.snapshots.gguf_record import KEPT_ITEMS
from pytest_ckptguard.checkpoints.snapshots.tensor_table import TensorSpec, from_table, to_table
from pytest_ckptguard.cli import main
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.validator import validate

CONFIG = {"model_type": "llama", "hidden_size": 16, "note": "caf\u00e9"}


def snapshot_of(source, tmp_path):
    out = tmp_path / "references" / "model.json"
    assert main(["snapshot", str(source), str(out)]) == 0
    return out


def described(info):
    return {name: (tensor.file, tensor.dtype, tensor.shape) for name, tensor in info.tensors.items()}


@pytest.fixture
def model(tmp_path):
    folder = format_samples.make("shards", tmp_path).parent
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text('{"real": true}')
    return folder


@pytest.mark.parametrize("sample", ["safetensors", "shards", "ftw", "gguf", "gguf-split", "torch", "torch-shards"])
@pytest.mark.parametrize("is_folder", [True, False], ids=["folder", "file"])
def test_the_reference_reader_finds_the_same_tensors_filled_with_zeros(sample, is_folder, tmp_path):
    file = format_samples.make(sample, tmp_path)
    snapshot = read_snapshot(snapshot_of(file.parent if is_folder else file, tmp_path))
    written = snapshot.write(tmp_path / "written")
    assert written == (tmp_path / "written" if is_folder else tmp_path / "written" / file.name)
    read = format_samples.SAMPLES[sample][1]
    expected = {name: np.zeros_like(array) for name, array in read(file).items()}
    assert format_samples.facts(read(tmp_path / "written" / file.name)) == format_samples.facts(expected)
    real, recorded = validate(file), snapshot.info()
    assert described(recorded) == described(real)
    assert recorded.weights[file.name].metadata == real.weights[file.name].metadata


def test_configs_are_recorded_and_the_tokenizer_is_left_out(model, tmp_path):
    (model / "generation_config.json").write_text('{"limit": Infinity}')
    (model / "hparams.yaml").write_bytes(b"width: 16\r\n")
    out = snapshot_of(model, tmp_path)
    json.loads(out.read_text(), parse_constant=pytest.fail)
    snapshot = read_snapshot(out)
    assert snapshot.info().configs == {"config.json": CONFIG, "generation_config.json": {"limit": float("inf")}}
    assert (snapshot.write(tmp_path / "written") / "hparams.yaml").read_bytes() == b"width: 16\r\n"
    assert snapshot.left_out == ["tokenizer.json"]
    assert str(tmp_path) not in out.read_text()


def test_a_file_that_is_left_out_may_have_any_name(model, tmp_path):
    name = "Screenshot at 9\u202fAM.png"  # as macOS names them
    (model / name).write_bytes(b"\x89PNG")
    assert name in read_snapshot(snapshot_of(model, tmp_path)).left_out


def test_eight_billion_parameters_in_thousands_of_tensors_take_little_room(tmp_path):
    header, position = {}, 0
    for number in range(16 * 80 * 3):
        name = f"model.layers.{number // 240}.mlp.experts.{number // 3 % 80}.w{number % 3}.weight"
        header[name] = {"dtype": "BF16", "shape": [1024, 2048], "data_offsets": [position, position + (4 << 20)]}
        position += 4 << 20
    text = json.dumps(header).encode()
    real = tmp_path / "model.safetensors"
    with open(real, "wb") as file:
        file.truncate(16 << 20)
        if getattr(real.stat(), "st_blocks", 1):
            pytest.skip("needs a file system that makes sparse files unasked")
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + position)
    out = snapshot_of(real, tmp_path)
    assert out.stat().st_size < 1000
    written = read_snapshot(out).write(tmp_path / "written")
    assert written.stat().st_size > 16e9
    assert written.stat().st_blocks * 512 < 5e6
    assert described(validate(written)) == described(validate(real))


def test_a_gguf_vocabulary_keeps_its_length_and_its_start(tmp_path):
    gguf = pytest.importorskip("gguf")
    tokens = [f"token{number}" for number in range(20_000)]
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_token_list(tokens)
    writer.add_token_types([3] + [1] * 19_999)
    writer.add_float32("limit", float("inf"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    out = snapshot_of(tmp_path / "model.gguf", tmp_path)
    assert out.stat().st_size < 20_000
    metadata = read_snapshot(out).info().weights["model.gguf"].metadata
    assert metadata["tokenizer.ggml.tokens"][:KEPT_ITEMS] == tokens[:KEPT_ITEMS]
    assert len(set(metadata["tokenizer.ggml.tokens"])) == len(tokens)
    assert metadata["tokenizer.ggml.token_type"] == [3] + [1] * 19_999
    assert metadata["limit"] == float("inf")


def test_any_names_survive_the_table():
    chance = random.Random(0)
    words = ("0", "1", "2", "3", "7", "01", "a", "{", "}", "{0-1}", "", "\u0663", "1\n", "12345678901")
    for _ in range(100):
        names = {".".join(chance.choices(words, k=chance.randint(1, 3))) for _ in range(60)}
        tensors = {name: TensorSpec("float32", chance.choice([(), (2, 3)])) for name in sorted(names)}
        assert from_table(to_table(tensors)) == tensors


def shard(document):
    return next(iter(document["weights"][0]["files"].values()))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda d: d.update(version=2), "version 2, and this release reads version 1; upgrade"),
        (lambda d: d.update(version=True), "version True"),
        (lambda d: d.pop("format"), "is not a snapshot"),
        (lambda d: d.pop("weights"), "lacks the key 'weights'"),
        (lambda d: d.update(weights=[]), "lists no weights"),
        (lambda d: d.update(configs=[]), "configs must be a dict"),
        (lambda d: d["configs"].update({"../config.json": {}}), "not the name of a file inside"),
        (lambda d: d["configs"].update({"config.json": []}), "config.json must hold a JSON object"),
        (lambda d: shard(d)["tensors"].update(x="float33 [1]"), "x has the dtype float33"),
        (lambda d: shard(d)["tensors"].update(x="float32 [-1]"), "x must be a dtype and a shape"),
        (lambda d: shard(d)["tensors"].update(x="float32 [99999999, 99999999]"), "limit of 4 TiB"),
        (lambda d: shard(d)["tensors"].update({"{0-99999}.{0-99999}": "bool []"}), "limit of 1,000,000 tensors"),
        (lambda d: shard(d)["tensors"].update({"x.{3-1}": "bool []"}), "no range"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_a_clear_error(damage, cause, model, tmp_path):
    out = snapshot_of(model, tmp_path)
    document = json.loads(out.read_text())
    damage(document)
    out.write_text(json.dumps(document))
    with pytest.raises(CheckpointError, match=cause) as raised:
        read_snapshot(out).info()
    assert str(out) in str(raised.value)


def test_a_cut_snapshot_is_still_taken_for_one(model, tmp_path):
    out = snapshot_of(model, tmp_path)
    out.write_bytes(out.read_bytes()[:50])
    assert is_snapshot(out)
    assert not is_snapshot(model / "model.safetensors.index.json")
    with pytest.raises(CheckpointError, match="not valid JSON"):
        read_snapshot(out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snapshot_that_an_editor_saved_again_is_the_same(encoding, model, tmp_path):
    out = snapshot_of(model, tmp_path)
    before = read_snapshot(out)
    out.write_text(out.read_text(), encoding=encoding, newline="\r\n")
    assert read_snapshot(out) == before


@pytest.mark.parametrize(
    ("earlier", "status"),
    [
        (lambda text: text, 0),
        (lambda text: "", 0),
        (lambda text: text[:60], 0),
        (lambda text: json.dumps(json.loads(text), sort_keys=True), 0),
        (lambda text: '{"todo": "commit the ckptguard-snapshot files"}', 2),
        (lambda text: f'{{"notes": {text}}}', 2),
        (lambda text: "ckptguard-snapshot", 2),
    ],
    ids=["snapshot", "empty", "cut", "sorted", "mention", "nested", "text"],
)
def test_the_command_replaces_only_an_empty_file_or_a_snapshot(earlier, status, model, tmp_path):
    out = snapshot_of(model, tmp_path)
    text = out.read_text()
    out.write_text(earlier(text))
    assert main(["snapshot", str(model), str(out)]) == status
    assert out.read_text() == (earlier(text) if status else text)


@pytest.mark.parametrize("source", ["", "model.safetensors.index.json", "model-00001-of-00002.safetensors"])
@pytest.mark.parametrize("out", ["config.json", "new.json", "sub/new.json"])
def test_the_command_writes_nothing_into_the_checkpoint(source, out, model):
    before = {path: path.read_bytes() for path in model.iterdir()}
    assert main(["snapshot", str(model / source), str(model / out)]) == 2
    assert {path: path.read_bytes() for path in model.iterdir()} == before


@pytest.mark.parametrize("name", ["folder", "gguf", "ftw"])
def test_a_snapshot_that_the_first_release_wrote_opens_whole(name, tmp_path):
    file = Path(__file__).parent / "version-1" / f"{name}.json"
    written = read_snapshot(file).write(tmp_path / "written")
    stored = json.loads(file.read_text())
    assert (
        main(["snapshot", str(written), str(tmp_path / "again.json"), *["--include=*.yaml"] * (name == "folder")]) == 0
    )
    again = json.loads((tmp_path / "again.json").read_text())
    for key in ("is_folder", "configs", "texts", "weights"):
        assert again[key] == stored[key]


@pytest.mark.parametrize(("source", "cause"), [("gone", "does not exist"), ("valid", "model.npz is in another format")])
def test_a_source_that_cannot_be_read_gives_status_1(source, cause, tmp_path, capsys):
    format_samples.make("npz", tmp_path)
    assert main(["snapshot", str(tmp_path / source), str(tmp_path / "out.json")]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out.json").exists()
