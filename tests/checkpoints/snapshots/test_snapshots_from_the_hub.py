"""``ckptguard snapshot hf://...``, with huggingface_hub's own client against a Hub on localhost."""

import base64
import json
import logging
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import format_samples
import numpy as np
import pytest

from pytest_ckptguard.checkpoints.snapshots import read_snapshot
from pytest_ckptguard.cli import main
from pytest_ckptguard.validator import validate

constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = "c0ffee" * 6 + "c0de"
REVISIONS = {None: COMMIT, "refs/pr/1": "1" * 40, "refs/convert/x": "2" * 40, "release/v1": "3" * 40}
ERRORS = {"org/gated": (403, "GatedRepo"), "org/missing": (404, "RepoNotFound"), "org/busy": (500, "")}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.logins.add(self.headers["Authorization"])
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/([^/?]+))?\?blobs=true", self.path)
        status = server.failures.pop(0) if server.failures else None
        if status:
            self.answer(status, "", b"", {"Retry-After": "1"} if status == 429 else {})
        elif listing:
            self.list_files(listing[1], listing[2] and unquote(listing[2]))
        elif server.takes_ranges:
            start, end = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.answer(206, "", self.content()[start : end + 1])
        else:
            self.answer(200, "", self.content())

    def do_HEAD(self):
        self.answer(200, "", b"", {"X-Linked-Size": str(len(self.content()))})

    def content(self):
        return (self.server.folder / unquote(self.path.split("/", 5)[5])).read_bytes()

    def list_files(self, model, revision):
        if model in ERRORS or revision not in REVISIONS:
            return self.answer(*ERRORS.get(model, (404, "RevisionNotFound")), b"{}")
        folder = self.server.folder
        files = [
            {
                "rfilename": file.relative_to(folder).as_posix(),
                "size": file.stat().st_size if self.server.lists_sizes else None,
            }
            for file in sorted(folder.rglob("*.*"))
        ]
        text = json.dumps({"id": model, "sha": REVISIONS[revision], "siblings": files})
        return self.answer(200, "", b"<html>" if model == "org/portal" else text.encode())

    def answer(self, status, error, body, headers=None):
        self.server.sent += len(body)
        self.send_response(status)
        for name, value in {"X-Error-Code": error, "Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        """Keep stderr for the command."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent, server.logins, server.waits = tmp_path / "hub", 0, set(), []
    server.failures = []  # the status with which each of the next requests fails, or None
    server.takes_ranges = server.lists_sizes = True
    server.folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", server.waits.append)
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    # Before version 1, the client keeps its session, and with it the offline mode.
    getattr(pytest.importorskip("huggingface_hub.utils"), "reset_sessions", lambda: None)()


def taken(source, tmp_path, *flags):
    assert main(["snapshot", source, str(tmp_path / "name.json"), *flags]) == 0
    return read_snapshot(tmp_path / "name.json")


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
@pytest.mark.parametrize("is_plain_mirror", [False, True])
def test_the_hub_gives_the_same_snapshot_as_the_disk(sample, inside, is_plain_mirror, hub, tmp_path):
    hub.takes_ranges = hub.lists_sizes = not is_plain_mirror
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
        ("hf://datasets/org/name", "a model's address"),
        ("hf://org/name@refs/pr/2", "no such revision as refs/pr/2"),
        ("hf://org/portal", "did not answer with a list of files"),
    ],
)
def test_a_model_that_cannot_be_read_is_a_clear_error(source, cause, hub, tmp_path, capsys):
    (hub.folder / "pytorch_model.bin").write_bytes(b"PK")
    assert main(["snapshot", source, str(tmp_path / "name.json")]) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "name.json").exists()


@pytest.mark.parametrize(
    ("written", "revision"),
    [(name, name) for name in REVISIONS if name] + [("release%2Fv1", "release/v1"), ("refs%2Fpr%2F1", "refs/pr/1")],
)
@pytest.mark.parametrize("inside", ["", "/unet"])
def test_a_revision_may_have_slashes(written, revision, inside, hub, tmp_path):
    (hub.folder / "unet").mkdir()
    format_samples.SAMPLES["safetensors"][0](hub.folder / "unet")
    assert taken(f"hf://org/name@{written}{inside}", tmp_path).source == f"hf://org/name@{REVISIONS[revision]}{inside}"


@pytest.mark.parametrize("failures", [[429], [503, 502], [None, 429], [None, 500]])
def test_a_busy_hub_is_asked_again_after_a_wait(failures, hub, tmp_path):
    file = format_samples.SAMPLES["safetensors"][0](hub.folder)
    hub.failures = list(failures)
    assert taken("hf://org/name", tmp_path).info().tensors.keys() == validate(file).tensors.keys()
    assert len(hub.waits) == len(list(filter(None, failures)))


def test_a_mirror_that_ignores_ranges_sends_a_file_once(hub, tmp_path):
    file = format_samples.write_safetensors(hub.folder, {f"{n}.weight": np.ones(9, np.float32) for n in range(3000)})
    hub.takes_ranges = False
    assert len(taken("hf://org/name", tmp_path).info().tensors) == 3000
    assert hub.sent < 1.1 * file.stat().st_size


def test_the_same_files_are_recorded_as_from_the_disk(hub, tmp_path):
    format_samples.SAMPLES["safetensors"][0](hub.folder)
    (hub.folder / "wandb").mkdir()
    for name in ("config.json", "tokenizer.json", "service-account.json", "wandb/config.json"):
        (hub.folder / name).write_text('{"hub_token": "made-up", "size": 1}')
    remote = taken("hf://org/name", tmp_path, "--include", "tok*")
    assert "made-up" not in remote.path.read_text()
    local = taken(str(hub.folder), tmp_path, "--include", "tok*")
    assert set(remote.files) == {"config.json", "tokenizer.json", "model.safetensors"}
    assert (remote.files, remote.left_out) == (local.files, local.left_out)


@pytest.mark.parametrize("password", ["made-up", "made-up%2F", "made-up/@:#?"])
@pytest.mark.parametrize("trouble", ["none", "busy", "broken", "offline", "unreachable"])
def test_the_endpoints_password_is_sent_and_never_shown(password, trouble, hub, tmp_path, monkeypatch, capfd, caplog):
    format_samples.SAMPLES["safetensors"][0](hub.folder)
    hub.failures = {"busy": [429], "broken": [500] * 9}.get(trouble, [])
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    out = tmp_path / "name.json"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1] if trouble in ("offline", "unreachable") else hub.server_port
        monkeypatch.setattr(constants, "ENDPOINT", f"http://user:{password}@127.0.0.1:{port}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", trouble == "offline")
        status = main(["snapshot", "hf://org/name", str(out)])
    printed = "".join(capfd.readouterr()) + caplog.text
    assert "made-up" not in printed
    assert status == (trouble not in ("none", "busy"))
    if trouble == "unreachable":
        assert f"the Hub cannot be reached at http://127.0.0.1:{port}" in printed
    elif not status:
        assert "made-up" not in out.read_text()
        assert hub.logins == {"Basic " + base64.b64encode(f"user:{unquote(password)}".encode()).decode()}
