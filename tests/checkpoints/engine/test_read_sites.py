import bdb
import json
import re
import runpy
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.engine import read_sites
from pytest_ckptguard.checkpoints.engine.read_sites import ReadSites
from pytest_ckptguard.checkpoints.faults.case import (
    Case,
    MustRefuse,
)
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.project_code import ProjectCode

pytest.importorskip("safetensors")

CONFIG = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2}
TENSORS = {
    "embed.weight": (37, 16),
    "norm.weight": (16,),
    **{f"layers.{layer}.{part}.weight": (28, 16) for layer in range(2) for part in ("up", "gate")},
}
IMPORTS = "import json, os\nfrom safetensors import safe_open\nfrom safetensors.numpy import load_file\n"
BY_NAME = """
def key_of(layer, part):
    return "layers.%d.%s.weight" % (layer, part)

def read(reader, name):
    return reader.get_tensor(name)

def load(folder):  # loader
    config_file = folder / "config.json"
    if config_file.exists():
        config = json.loads(config_file.read_text())  # config
    if not config.get("num_hidden_layers"):
        return None
    reader = safe_open(os.path.join(folder, "model.safetensors"), "np")  # weights
    print(folder / "model.safetensors")
    weights = {}
    for layer in range(config["num_hidden_layers"]):  # layers
        weights[layer] = read(  # up
            reader, f"layers.{layer}.up.weight"
        )
        weights[layer] += read(reader, key_of(layer, "gate"))  # gate
    norm = "norm" + ".weight"
    if norm in reader.keys():  # optional
        weights[norm] = read(reader, norm)  # norm
    return weights
"""


class Project:
    """A loader whose interesting lines end in a comment that names them."""

    def __init__(self, root):
        self.root = root
        (root / "copy").mkdir()
        self.workspace = CaseWorkspace.of(Checkpoint.synthetic(CONFIG, TENSORS), root / "copy", size_limit=10)
        (root / "control").mkdir()
        self.path = self.workspace.write(root / "control")
        self.sites = ReadSites(ProjectCode(root, Boundary(root, [], {})))

    def record(self, loader, body="return load(checkpoint)  # body", library=None):
        (self.root / "loader.py").write_text(IMPORTS + textwrap.dedent(loader))
        (self.root / "test_it.py").write_text(f"def test_it(checkpoint):  # test\n    {body}\n")
        names = runpy.run_path(str(self.root / "loader.py"), {"library": library})
        test = runpy.run_path(str(self.root / "test_it.py"), {"load": names.get("load"), **names})["test_it"]
        with self.sites.recording(self.path, TENSORS, CONFIG):
            test(self.path)

    def line_of(self, case):
        if isinstance(case, str):
            [case] = (found for found in plan(self.workspace, case.partition("/")[0]).cases if found.id == case)
        file, line = self.sites.where(case).split(":")
        return (self.root / file).read_text().splitlines()[int(line) - 1].partition("# ")[2]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def library(tmp_path):
    """The names of BY_NAME, as an installed package."""
    file = tmp_path / "site-packages" / "shelf" / "core.py"
    file.parent.mkdir(parents=True)
    file.write_text(IMPORTS + BY_NAME + "def settings(folder):\n    return (folder / 'config.json').read_text()\n")
    return runpy.run_path(str(file))


def test_the_places_of_a_wrapper_are_the_lines_of_its_library(project, library):
    wrapper = """
        def load(folder):
            weights = library["load"](folder)  # wrapper
            return weights["norm.weight"]  # after
    """
    project.record(wrapper, library=library)
    assert project.line_of("tensor-shape/grow-first:norm.weight") == "norm"
    assert project.line_of("config/plus-one:num_hidden_layers") == "layers"
    assert project.line_of("file/empty:model.safetensors") == "weights"
    [case, *_] = plan(project.workspace, "file").cases
    assert project.sites.where(case, "loader.py:6").startswith("site-packages/shelf/core.py:")
    assert project.sites.where(case, "loader.py:7") == "loader.py:7"


def test_a_vendored_validator_is_no_place_for_a_fix(project):
    (project.root / "_validator").mkdir()
    (project.root / "_validator" / "VENDORED.txt").touch()
    (project.root / "_validator" / "check.py").write_text(IMPORTS + re.sub("#.*", "", BY_NAME))
    vendored = runpy.run_path(str(project.root / "_validator" / "check.py"))
    project.record(BY_NAME, "library['load'](checkpoint); return load(checkpoint)", vendored)
    assert project.line_of("tensor-shape/grow-first:norm.weight") == "norm"
    assert project.line_of("config/plus-one:num_hidden_layers") == "layers"


def test_an_option_leads_to_the_line_that_reads_its_field(project):
    project.record(BY_NAME)
    [case, *_] = plan(project.workspace, "valid").cases
    assert project.line_of(replace(case, group="options", target="3", role="num_hidden_layers")) == "layers"


def test_a_library_that_reads_only_the_config_does_not_take_the_loaders_place(project, library):
    loader = """
        def load(folder):
            library["settings"](folder)
            return load_file(folder / "model.safetensors")  # own
    """
    project.record(loader, library=library)
    assert project.line_of("tensor-shape/grow-first:norm.weight") == "own"


@pytest.mark.parametrize(
    ("case", "line"),
    [
        ("tensor-shape/grow-first:layers.1.up.weight", "up"),
        ("tensor-shape/grow-first:layers.1.gate.weight", "gate"),
        ("tensor-shape/grow-first:norm.weight", "norm"),
        ("tensor-missing/tensor:norm.weight", "optional"),
        ("tensor-missing/layer:layers.1", "up"),
        ("tensor-shape/grow-first:embed.weight", "loader"),
        ("config/plus-one:num_hidden_layers", "layers"),
        ("config/plus-one:vocab_size", "config"),
        ("file/empty:model.safetensors", "weights"),
        ("header/trailing-byte:model.safetensors", "weights"),
    ],
)
def test_a_case_leads_to_the_line_that_read_what_it_damages(project, case, line):
    project.record(BY_NAME)
    assert project.line_of(case) == line


@pytest.mark.parametrize(
    "loader",
    [
        """
        def load(folder):
            return load_file(folder / "model.safetensors")  # here
        """,
        """
        def load(folder):
            with safe_open(f"{folder}/model.safetensors", "np") as reader:
                return {name: reader.get_tensor(name) for name in reader.keys()}  # here
        """,
        """
        def load(folder):
            tensors = load_file(folder / "model.safetensors")
            return tensors["embed.weight"], tensors["norm.weight"]  # here
        """,
        """
        from concurrent.futures import ThreadPoolExecutor

        def load(folder):
            def read(file):
                return load_file(file)  # here

            with ThreadPoolExecutor(1) as pool:
                return list(pool.map(read, folder.glob("*.safetensors")))
        """,
        """
        from_pretrained = os.listdir

        def load(folder):
            model = from_pretrained(folder)  # here
            return model, (folder / "config.json").read_text(), str(folder)
        """,
    ],
    ids=["whole file", "comprehension", "lookup", "thread", "library given the folder"],
)
def test_every_style_of_loader_gives_a_tensor_its_line(project, loader):
    project.record(loader)
    assert project.line_of("tensor-shape/grow-first:norm.weight") == "here"


def test_a_fault_of_one_entry_leads_to_the_line_that_read_the_index(project):
    (project.path / "model.safetensors.index.json").write_text("{}")
    project.record("""
        def load(folder):
            json.loads((folder / "model.safetensors.index.json").read_text())  # here
            return load_file(folder / "model.safetensors")
    """)
    assert project.line_of(Case("index", "ghost-entry", "ghost.weight", "", None, MustRefuse())) == "here"


def test_a_field_may_be_read_as_an_attribute_and_no_property_runs_twice(project, capsys):
    project.record("""
        class Config:
            @property
            def hidden_size(self):
                print("read")
                return 16

        def load(folder):
            config = Config()
            return str(config.hidden_size)  # here
    """)
    assert project.line_of("config/zero:hidden_size") == "here"
    assert capsys.readouterr().out == "read\n"


def test_a_part_leads_to_the_line_that_names_its_folder(project):
    for name in ("unet", "vae"):
        Checkpoint.synthetic(CONFIG, TENSORS).write(project.path / name)
    project.record("""
        def load(folder):
            os.listdir(folder / "unet")  # unet
            os.listdir(folder / "vae")  # vae
    """)
    for name in ("unet", "vae"):
        case = Case(
            "tensor-shape", "grow-first", "w", "", None, MustRefuse(), tensor="w", part=f"{name}/model.safetensors"
        )
        assert project.line_of(case) == name


def test_the_loader_stands_in_where_nothing_was_read(project):
    project.record("def load(folder):  # loader\n    return 1")
    assert project.line_of("file/empty:model.safetensors") == "loader"


@pytest.mark.parametrize(("body", "line"), [("return os.listdir(checkpoint)  # body", "body"), ("return 1", "test")])
def test_the_test_stands_in_only_where_no_other_code_is_the_projects(project, body, line):
    project.record("", body)
    assert project.line_of("file/empty:model.safetensors") == line


def test_a_long_load_is_traced_only_in_part(project, monkeypatch):
    monkeypatch.setattr(read_sites, "MAX_STEPS", 50)
    project.record("""
        def load(folder):  # loader
            for _ in range(100):
                pass
            return load_file(folder / "model.safetensors")
    """)
    assert project.line_of("file/empty:model.safetensors") == "loader"


def test_a_debugger_gets_its_tracer_back_also_after_an_error(project):
    earlier, tracer = sys.gettrace(), bdb.Bdb()
    tracer.reset()
    tracer.trace_dispatch = lambda frame, event, argument: None
    sys.settrace(tracer.trace_dispatch)
    try:
        with pytest.raises(ZeroDivisionError):
            project.record("def load(folder):\n    return 1 / 0")
        found = sys.gettrace()
    finally:
        sys.settrace(earlier)
    assert found is tracer.trace_dispatch


def test_coverage_goes_on_measuring_the_right_lines(tmp_path):
    pytest.importorskip("coverage")
    (tmp_path / "script.py").write_text(
        textwrap.dedent("""\
            from pathlib import Path
            from pytest_ckptguard.guard.project_code import ProjectCode
            from pytest_ckptguard.checkpoints.engine.read_sites import ReadSites
            from pytest_ckptguard.guard.boundary import Boundary

            def load(tensors):
                return tensors["w"]

            def main(here):
                sites = ReadSites(ProjectCode(here, Boundary(here, [], {})))
                with sites.recording(here, ["w"], []):
                    load({"w": 1})
                load({"w": 2})
                print(*sites.own.tensors)

            main(Path.cwd())
            print("end")
        """)
    )
    coverage = [sys.executable, "-W", "error", "-m", "coverage"]
    output = subprocess.check_output([*coverage, "run", "--include=script.py", "script.py"], cwd=tmp_path, text=True)
    subprocess.check_call([*coverage, "json", "-q"], cwd=tmp_path)
    assert output.split() == ["w", "end"]
    assert json.loads((tmp_path / "coverage.json").read_text())["files"]["script.py"]["missing_lines"] == []
