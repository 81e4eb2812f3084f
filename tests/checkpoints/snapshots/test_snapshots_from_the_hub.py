"""``ckptguard snapshot hf://...``, with huggingface_hub's own client against a Hub on localhost."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from formats import format_samples

from pytest_ckptguard.checkpoints.snapshots import read_snapshot
from pytest_ckptguard.cli import main
from pytest_ckptguard.validator import validate

constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = "c0ffee" * 6 + "c0de"
ERRORS = {"org/gated": (403, "GatedRepo"), "org/missing": (404, "RepoNotFound"), "org/busy": (500, "")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder = self.server.folder
        listing = re.match(r"/api/models/(\w+/\w+)", self.path)
        if listing and listing[1] in ERRORS:
            self.answer(*ERRORS[listing[1]], b"{}")
        elif listing:
            files = [{"rfilename": file.name, "size": file.stat().st_size} for file in sorted(folder.iterdir())]
            self.answer(200, "", json.dumps({"id": listing[1], "sha": COMMIT, "siblings": files}).encode())
        else:
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            data = (folder / self.path.partition(f"/resolve/{COMMIT}/")[2]).read_bytes()[start : end + 1]
            self.server.sent += len(data)
            self.answer(206, "", data)

    def answer(self, status, error, body):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep stderr for the command."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent = tmp_path / "hub", 0
    server.folder.mkdir()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_headers_and_the_configs_are_fetched(hub, tmp_path):
    # So many names make a header that takes several requests.
    tensors = {f"layers.{number}.weight": np.ones((32, 32), np.float32) for number in range(2000)}
    format_samples.write_safetensors(hub.folder, tensors)
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    (hub.folder / "pytorch_model.bin").write_bytes(bytes(1 << 20))
    assert main(["snapshot", "hf://org/name", str(tmp_path / "name.json")]) == 0
    assert hub.sent < 400_000
    snapshot = read_snapshot(tmp_path / "name.json")
    assert (snapshot.source, snapshot.left_out) == (f"hf://org/name@{COMMIT}", ["pytorch_model.bin"])
    info = snapshot.info()
    assert info.configs == {"config.json": {"model_type": "llama"}}
    assert {name: tensor.shape for name, tensor in info.tensors.items()} == dict.fromkeys(tensors, (32, 32))


@pytest.mark.parametrize(
    ("sample", "inside"), [("shards", ""), ("ftw", ""), ("gguf-split", "/model-00001-of-00003.gguf")]
)
def test_the_hub_gives_the_same_snapshot_as_the_disk(sample, inside, hub, tmp_path):
    format_samples.SAMPLES[sample][0](hub.folder)
    assert main(["snapshot", f"hf://org/name{inside}", str(tmp_path / "remote.json")]) == 0
    assert main(["snapshot", f"{hub.folder}{inside}", str(tmp_path / "local.json")]) == 0
    remote, local = read_snapshot(tmp_path / "remote.json"), read_snapshot(tmp_path / "local.json")
    assert (remote.files, remote.is_folder) == (local.files, local.is_folder)
    assert remote.info().tensors.keys() == validate(hub.folder).tensors.keys()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("hf://org/gated", "the model is gated"),
        ("hf://org/missing", "the Hub has no model org/missing"),
        ("hf://org/busy", "the status 500"),
        ("hf://org/name", "no safetensors, GGUF or FTW files"),
        ("hf://org/name/unet", "no file or folder unet"),
        ("hf://name", "hf://org/name"),
    ],
)
def test_a_model_that_cannot_be_read_is_a_clear_error(source, cause, hub, tmp_path, capsys):
    (hub.folder / "pytorch_model.bin").write_bytes(b"PK")
    assert main(["snapshot", source, str(tmp_path / "name.json")]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "name.json").exists()


def test_a_hub_that_cannot_be_reached_is_a_clear_error(hub, tmp_path, capsys):
    hub.shutdown()
    hub.server_close()
    assert main(["snapshot", "hf://org/name", str(tmp_path / "name.json")]) == 1
    assert "the Hub cannot be reached at http://127.0.0.1" in capsys.readouterr().err
