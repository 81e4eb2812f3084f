import errno
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from guard_projects import run_command, write

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.settings.parse import load_settings

LOADER = "import torch\ndef read(path):\n    return torch.load(path)\n"
needs_pytest_9 = pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 8 does not read this form")


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def run_pytest(root, *arguments):
    command = [sys.executable, "-m", "pytest", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


def test_it_proposes_a_boundary_and_families_and_a_second_run_changes_nothing(tmp_path):
    write(
        tmp_path,
        {
            "pyproject.toml": "[project]\nname = 'zoo'",
            **{f"src/zoo/families/{name}/loader.py": LOADER for name in ("bert", "gpt")},
            "src/zoo/families/gpt/layers.py": "# torch.load(path)\n",
            "src/zoo/engine.py": "def load_weights(path): return open(path)",
            "examples/demo.py": LOADER,
            "tests/test_old.py": LOADER,
            "tests/data/models/gpt/model.safetensors": "",
        },
    )
    assert run_command(tmp_path, "init").status == 0
    settings = load_settings([], tmp_path)
    assert settings.file == tmp_path / "pyproject.toml"
    assert settings.boundary == ("src/zoo/engine.py::load_weights", "src/zoo/families/*/loader.py::read")
    assert (settings.families, settings.checkpoints) == ("src/zoo/families/*/loader.py", "tests/data/models/{family}")
    write(tmp_path, {"tests/test_ckptguard.py": "# mine"})
    before = snapshot(tmp_path)
    assert run_command(tmp_path, "init").status == 0
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "source", "is_loader"),
    [
        ("lib/saving/archive.py", "def load_model(path): return h5py.File(path)", True),
        ("lib/checkpoint/handler.py", "async def deserialize(infos): return await read(infos)", True),
        ("lib/nn/state.py", "def gguf_load(path): return parse(path)", True),
        ("lib/models/vit.py", "def convert(path): return np.load(path)", True),
        ("lib/checkpoint/base.py", "def restore(path):\n    'Abstract.'\n    raise NotImplementedError", False),
        ("lib/datasets/digits.py", "def load_data(): return np.load('digits.npz')", False),
        ("lib/image.py", "def load(path): return np.load(path)", False),
        ("lib/checkpoint/benchmarks/speed.py", LOADER, False),
    ],
)
def test_it_tells_loaders_from_other_code_that_reads_files(tmp_path, name, source, is_loader):
    write(tmp_path, {"main.py": LOADER, name: source})
    run_command(tmp_path, "init")
    assert any(entry.startswith(name) for entry in load_settings([], tmp_path).boundary) == is_loader


def test_it_proposes_the_functions_that_load_and_the_helpers_that_check(tmp_path):
    source = """
        import torch
        def _same_shape(tensor, shape):
            assert tensor.shape == shape
        def _transposed(tensor):
            return tensor.T
        def _tensors(path):
            def one(name):
                return torch.load(path / name)
            return one("a")
        class Model:
            def forward(self, tokens):
                assert len(tokens) < 9
            @classmethod
            def from_folder(cls, path):
                return cls._assign(_tensors(path))
            @classmethod
            def _assign(cls, tensor):
                _same_shape(_transposed(tensor), (2, 3))
        def train(path, rate):
            assert rate > 0
            Model.from_folder(path)
    """
    write(tmp_path, {"model.py": source})
    assert "with 1 finding." in run_command(tmp_path, "init").output
    functions = ["Model.from_folder", "_same_shape", "_tensors"]
    assert load_settings([], tmp_path).boundary == tuple(f"model.py::{name}" for name in functions)


def test_one_entry_takes_in_the_method_of_every_family(tmp_path):
    method = "class {}:\n    def load_weights(self, path):\n        return open(path)\n"
    write(tmp_path, {f"models/{name}.py": method.format(name.title()) for name in ("bert", "gpt")})
    run_command(tmp_path, "init")
    assert load_settings([], tmp_path).boundary == ("models/*.py::*.load_weights",)


def test_it_offers_a_test_of_the_outputs_that_works_once_uncommented(tmp_path):
    assert "token_ids, uncomment test_outputs" in run_command(tmp_path, "init").output
    offer = (tmp_path / "tests/test_ckptguard.py").read_text().partition("#\n")[2]
    names = {"pytest": Mock(**{"mark.valid_variants": lambda test: test}), "load": lambda family, checkpoint: sum}
    exec(offer.replace("\n# ", "\n").removeprefix("# "), names)
    assert names["test_outputs"](family="a", checkpoint=tmp_path, token_ids=[1, 2]) == 3


@pytest.mark.parametrize(
    ("files", "name"),
    [
        ({}, "ckptguard.toml"),
        ({"pyproject.toml": "a = 1"}, "pyproject.toml"),
        ({"ckptguard.toml": ""}, "tests/test_ckptguard.py"),
    ],
)
def test_a_failed_write_names_the_file_and_leaves_no_empty_one(tmp_path, monkeypatch, files, name):
    write(tmp_path, files)
    before = snapshot(tmp_path)
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    status, _, errors = run_command(tmp_path, "init")
    assert (status, snapshot(tmp_path)) == (2, before)
    assert f"{name}: cannot be written: No space left on device" in errors


def test_it_shows_the_asserts_that_narrow_a_type_apart(tmp_path):
    asserts = "    assert x is not None\n    assert isinstance(x.a, int)\n    assert x.shape == (1, 2)\n"
    checks = f"def load_weights(x):\n{asserts}"
    write(tmp_path, {"model.py": LOADER + checks})
    output = run_command(tmp_path, "init").output
    assert "with 3 findings.\n2. Of those, 2 asserts may only narrow a type" in output
    assert "model.py::load_weights (lines 5, 6)\n" in output


def test_with_no_loader_it_says_that_no_source_is_checked(tmp_path):
    assert "Until then no source is checked" in run_command(tmp_path, "init").output


def test_it_warns_that_git_would_leave_the_checkpoint_out(tmp_path):
    assert ".gitignore" not in run_command(tmp_path, "init").output
    write(tmp_path, {".gitignore": "*.pyc\n*.pt\n# *.gguf is fine\n"})
    assert ".gitignore hides *.pt, so commit" in run_command(tmp_path, "init").output


def test_the_next_steps_start_from_the_working_folder_and_leave_out_what_is_done(tmp_path):
    write(tmp_path, {"model.py": LOADER, "config/a": ""})
    run_command(tmp_path, "init")
    output = run_command(tmp_path / "config", "init").output
    assert "checkpoint as the folder ../tests/checkpoint," in output
    assert "Fill in load() in ../tests/test_ckptguard.py" in output
    write(tmp_path, {"tests/checkpoint/ckpt.pt": "", "tests/test_ckptguard.py": "# mine"})
    output = run_command(tmp_path, "init").output
    assert "small valid checkpoint" not in output
    assert "Fill in" not in output


def test_the_starter_goes_where_pytest_looks(tmp_path):
    write(tmp_path, {"pytest.ini": "[pytest]\ntestpaths = qa\npython_files = *_check.py", "qa/a": "", "tests/a": ""})
    run_command(tmp_path, "init")
    assert (tmp_path / "qa/ckptguard_check.py").is_file()


def test_the_starter_fails_until_it_is_filled_in(tmp_path):
    write(tmp_path, {"model.py": LOADER})
    run_command(tmp_path, "init")
    assert "Missing required plugins: pytest-ckptguard" in run_pytest(tmp_path).stderr
    Checkpoint.synthetic(config={"vocab_size": 7}, tensors={"embed.weight": (7, 3)}).write(
        tmp_path / "tests/checkpoint"
    )
    result = run_pytest(tmp_path, "-p", "ckptguard", "tests/test_ckptguard.py", "-k", "default-valid")
    assert result.returncode == 1
    assert "fill in load() in tests/test_ckptguard.py" in result.stdout
    assert "passed" not in result.stdout.splitlines()[-1]


# The file after the change, with the addition between < and >.
@pytest.mark.parametrize(
    ("name", "marked"),
    [
        ("pytest.ini", "<[pytest]\nrequired_plugins = pytest-ckptguard\n>"),
        ("pytest.ini", "# [pytest]\r\n[pytest]<\r\nrequired_plugins = pytest-ckptguard>\r\naddopts = -q ; é\r\n"),
        (".pytest.ini", "[pytest]\n# required_plugins = x\nrequired_plugins = <pytest-ckptguard >pytest-cov\n"),
        ("tox.ini", "[tox]\n[pytest]\nrequired_plugins =< pytest-ckptguard>\n  pytest-cov\n"),
        ("setup.cfg", "[tool:pytest]<\nrequired_plugins = pytest-ckptguard>\nx = 1"),
        ("pyproject.toml", '[a]\nb = 1\n<\n[tool.pytest.ini_options]\nrequired_plugins = ["pytest-ckptguard"]\n>'),
        ("pyproject.toml", '[tool.pytest.ini_options]  # a\r\nx = 1\r\n<required_plugins = ["pytest-ckptguard"]\r\n>'),
        ("pyproject.toml", "[tool.pytest.ini_options]\nrequired_plugins = [\n  'a', # b<\n  \"pytest-ckptguard\",>\n]"),
        ("pyproject.toml", '\ufeff[tool.pytest.ini_options]\nrequired_plugins = "pytest-cov< pytest-ckptguard>"'),
        ("pyproject.toml", '[tool.pytest]\nini_options.x = 1\n<ini_options.required_plugins = ["pytest-ckptguard"]\n>'),
        ("pyproject.toml", '[tool.pytest]\nini_options = {<required_plugins = ["pytest-ckptguard"]>}'),
        ("pyproject.toml", '[tool.pytest.ini_options]\nrequired_plugins = ["pytest-ckptguard==0.1"]'),
        pytest.param(
            "pyproject.toml", '[tool.pytest]\nx = 1<\nrequired_plugins = ["pytest-ckptguard"]\n>', marks=needs_pytest_9
        ),
        pytest.param("pytest.toml", '[pytest]\nrequired_plugins = ["a"<, "pytest-ckptguard">]', marks=needs_pytest_9),
    ],
)
def test_the_plugin_becomes_required_and_nothing_is_lost(tmp_path, name, marked):
    head, _, rest = marked.partition("<")
    addition, _, tail = rest.partition(">")
    write(tmp_path, {"ckptguard.toml": "", "pyproject.toml": "", name: (head + tail).encode()})
    others = {path: data for path, data in snapshot(tmp_path).items() if path.name != name}
    run_command(tmp_path, "init")
    assert (tmp_path / name).read_bytes().decode() == head + addition + tail
    assert others.items() <= snapshot(tmp_path).items()


def test_a_config_that_pytest_cannot_read_stops_it_before_any_write(tmp_path):
    write(tmp_path, {"pytest.ini": "[pytest]\nnonsense"})
    before = snapshot(tmp_path)
    status, _, errors = run_command(tmp_path, "init")
    assert (status, snapshot(tmp_path)) == (2, before)
    assert "pytest.ini:2" in errors
