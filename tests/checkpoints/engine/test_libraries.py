import pkgutil
import runpy
import struct
import zipfile

import pytest
from engine_runs import GROW, verdicts

from pytest_ckptguard.checkpoints.engine.exceptions import ExceptionReader
from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.project_code import ProjectCode

LIBRARY = """\
def load(path):
    return parse(b"")
def parse(data):
    raise RuntimeError("too short")
def each(path, function):
    function()
"""


class MissingTensor(KeyError):
    pass


def read(call, folder):
    with pytest.raises(BaseException, match=r".") as raised:
        call()
    reader = ExceptionReader(ProjectCode(folder, Boundary(folder, [], {})))
    [error] = reader.outcome_of(raised.value, None, folder / "case").errors
    return error


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("package", "call", "place"),
    [
        ("shelf", lambda names, path: names["load"](path), "site-packages/shelf/core.py:4"),
        ("shelf", lambda names, path: names["load"](str(path / "a.bin")), "site-packages/shelf/core.py:4"),
        ("shelf", lambda names, path: names["parse"](b""), None),
        ("shelf", lambda names, path: names["each"](path, lambda: throw(OSError("ours"))), None),
        ("safetensors", lambda names, path: names["load"](path), None),
    ],
    ids=["folder", "file", "no path", "callback", "container"],
)
def test_an_error_is_placed_in_a_library_that_was_handed_the_checkpoint(tmp_path, package, call, place):
    file = tmp_path / "site-packages" / package / "core.py"
    file.parent.mkdir(parents=True)
    file.write_text(LIBRARY)
    names = runpy.run_path(str(file))
    error = read(lambda: call(names, tmp_path / "case"), tmp_path)
    assert error.library_site == place
    assert "test_libraries.py:" in error.site


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: throw(RuntimeError("size mismatch")), "RuntimeError"),
        (lambda: throw(MissingTensor("w")), f"{__name__}.MissingTensor"),
        (lambda: zipfile.ZipFile(__file__), "zipfile.BadZipFile"),
        (lambda: throw(KeyError("w")), None),
        (lambda: throw(Exception("no")), None),
        (lambda: throw(SystemExit("no")), None),
        (lambda: struct.unpack("<Q", b""), None),
        (lambda: 1 // 0, None),
    ],
)
def test_only_an_error_that_is_meant_as_a_refusal_is_named_for_the_settings(tmp_path, call, name):
    assert read(call, tmp_path).refusal_class == name


def test_a_class_that_is_written_in_rust_gets_its_public_name(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    name = read(lambda: safetensors.safe_open(__file__, "np"), tmp_path).refusal_class
    assert name == "safetensors.SafetensorError"
    assert pkgutil.resolve_name(name) is safetensors.SafetensorError


@pytest.mark.parametrize(("message", "name"), [("embed.weight is wrong", "RuntimeError"), ("something is wrong", None)])
def test_an_error_is_named_for_the_settings_only_if_that_closes_its_gap(tmp_path, message, name):
    load_file = pytest.importorskip("safetensors.numpy").load_file
    library = tmp_path / "site-packages" / "shelf.py"
    library.parent.mkdir()
    library.write_text(f"def refuse():\n    raise RuntimeError({message!r})")
    refuse = runpy.run_path(str(library))["refuse"]

    def load(path):
        return load_file(path / "model.safetensors")["embed.weight"].shape == (37, 16) or refuse()

    assert verdicts(tmp_path, load, "tensor-shape", [GROW])[GROW].error.refusal_class == name
