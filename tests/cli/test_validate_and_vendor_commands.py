"""``ckptguard validate`` and ``ckptguard vendor``."""

import json
import subprocess
import sys
from pathlib import Path

import format_samples
import pytest

from pytest_ckptguard import validator
from pytest_ckptguard.cli import main

CONTRACT = {
    "format": "ckptguard-contract",
    "version": 1,
    "models": {
        "tiny": {
            "config": "config.json",
            "model_types": ["tiny"],
            "fields": {"width": {"type": "size"}},
            "tensors": {"embed.weight": {"shape": [37, "width"]}},
        }
    },
}


@pytest.fixture(autouse=True)
def checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("good", "cut", "other"):
        (tmp_path / name).mkdir()
    format_samples.write_safetensors(tmp_path / "good")
    (tmp_path / "good" / "config.json").write_text('{"model_type": "tiny", "width": 16}')
    cut = format_samples.write_safetensors(tmp_path / "cut")
    cut.write_bytes(cut.read_bytes()[:-1])
    (tmp_path / "other" / "model.engine").write_bytes(b"\0\1")


@pytest.mark.parametrize(
    ("paths", "status", "line"),
    [
        (["good"], 0, "good: valid (8 tensors, 1 config)"),
        (["good/config.json"], 3, "not checked: config.json (it holds no weights)"),
        (["good", "other"], 3, "other: unchecked"),
        (["other", "cut", "good"], 1, "cut: malformed: model.safetensors: the data of"),
        (["gone"], 1, "gone does not exist"),
    ],
)
def test_the_exit_status_is_that_of_the_worst_checkpoint(paths, status, line, capsys):
    assert main(["validate", *paths]) == status
    output = capsys.readouterr().out
    assert line in output
    assert all(f"{path}: " in output for path in paths)


def test_spare_weights_are_listed_and_do_not_change_the_status(tmp_path, capsys):
    (tmp_path / "good" / "model.npz").write_bytes(b"PK")
    assert main(["validate", "good"]) == 0
    assert "not checked: model.npz" in capsys.readouterr().out


def test_json_has_an_entry_for_each_checkpoint(capsys):
    assert main(["validate", "good", "cut", "other", "--format", "json"]) == 1
    good, cut, other = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [each["status"] for each in (good, cut, other)] == ["valid", "malformed", "unchecked"]
    assert good["weights"][0]["tensors"] == 8
    assert "cut short" in cut["error"]
    assert other["unchecked"][0]["file"] == "model.engine"


@pytest.mark.parametrize("output_format", ["text", "json"])
def test_a_tensors_name_stays_text(output_format, tmp_path, capsys):
    header = json.dumps({"\x1b[2J\n::error::x ###[error]": 1}).encode()
    (tmp_path / "odd.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert main(["validate", "odd.safetensors", "--format", output_format]) == 1
    output = capsys.readouterr().out
    assert "error::x" in output
    assert not any(command in output for command in ("\x1b", "\n::", "##["))


def test_a_contract_checks_the_model_and_strict_refuses_more(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(CONTRACT))
    assert main(["validate", "good", "--contract", "tiny.json"]) == 0
    (tmp_path / "good" / "config.json").write_text('{"model_type": "tiny", "width": 16, "width": 17}')
    assert main(["validate", "good"]) == 0
    assert main(["validate", "good", "--strict"]) == 1
    assert main(["validate", "good", "--contract", "tiny.json"]) == 1
    assert "embed.weight has the shape (37, 16)" in capsys.readouterr().out
    assert main(["validate", "good", "--contract", "gone.json"]) == 2


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.py")}


def test_a_vendored_copy_passes_the_guard_and_needs_only_the_standard_library(tmp_path, capsys):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / "__init__.py").touch()
    (tmp_path / "tiny.json").write_text(json.dumps(CONTRACT))
    assert main(["vendor", "zoo/_validator"]) == 0
    assert "from zoo._validator import validate" in capsys.readouterr().out
    assert main(["check", "zoo"]) == 0
    script = (
        "import sys; sys.path.insert(0, '.'); from zoo._validator import validate;"
        "print(len(validate('good', 'tiny.json').tensors)); validate('cut')"
    )
    done = subprocess.run([sys.executable, "-I", "-S", "-O", "-c", script], capture_output=True, text=True)
    assert done.stdout == "8\n"
    assert "zoo._validator.errors.MalformedCheckpoint: model.safetensors" in done.stderr


def test_vendoring_again_updates_the_copy_and_leaves_other_files(tmp_path, monkeypatch, capsys):
    older = tmp_path / "older"
    older.mkdir()
    for name in ("__init__.py", "errors.py", "dropped.py"):
        (older / name).write_text("RELEASE = 0\n")
    with monkeypatch.context() as patch:
        patch.setattr(validator, "__file__", str(older / "__init__.py"))
        assert main(["vendor", "copy"]) == 0
    (tmp_path / "copy" / "errors.py").write_bytes(b"RELEASE = 0\r\n")
    (tmp_path / "copy" / "ours.py").write_bytes(b"OURS = 1")
    assert main(["vendor", "copy"]) == 0
    assert contents(tmp_path / "copy") == {**contents(Path(validator.__file__).parent), "ours.py": b"OURS = 1"}
    assert list((tmp_path / "copy").glob("*.orig*")) == []
    capsys.readouterr()
    assert main(["vendor", "copy"]) == 0
    assert capsys.readouterr().out == "copy is up to date.\n"


def test_an_edited_copy_is_restored_and_each_edit_is_kept(tmp_path, capsys):
    assert main(["vendor", "copy"]) == 0
    for edit in ("first", "second"):
        (tmp_path / "copy" / "info.py").write_text(edit)
        assert main(["vendor", "copy"]) == 0
    assert contents(tmp_path / "copy") == contents(Path(validator.__file__).parent)
    assert [file.read_text() for file in sorted((tmp_path / "copy").glob("*.orig*"))] == ["first", "second"]
    assert "it is kept as info.py.orig1" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["__init__.py", "errors.py", "VENDORED.txt"])
def test_vendoring_never_overwrites_the_projects_own_files(name, tmp_path, capsys):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / name).touch()
    assert main(["vendor", "zoo"]) == 1
    assert f"zoo has {name}" in capsys.readouterr().err
    assert [(file.name, file.read_bytes()) for file in (tmp_path / "zoo").iterdir()] == [(name, b"")]
