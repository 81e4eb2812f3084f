"""Run a group's cases against a loader in this process, with the engine alone."""

from pathlib import Path

from pytest_ckptguard import Checkpoint
from pytest_ckptguard.checkpoints.engine.exceptions import ExceptionReader
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.runner import CaseRunner, LoaderFacts
from pytest_ckptguard.checkpoints.engine.selection import CaseSelection
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.project_code import ProjectCode
from pytest_ckptguard.settings.values import Settings

GROW = "tensor-shape/grow-first:embed.weight"


def small_checkpoint():
    return Checkpoint.synthetic({"vocab_size": 37, "hidden_size": 16}, {"embed.weight": (37, 16), "norm.weight": (16,)})


def verdicts(scratch, loader, group, only=(), errors=(ValueError,), valid=None, **settings):
    """Return the Verdict of each case, by id."""
    settings = Settings(root=Path(__file__).parent, **settings)
    (scratch / "valid").mkdir()
    workspace = CaseWorkspace.of(valid or small_checkpoint(), scratch / "valid", 100)
    project = ProjectCode(settings.root, Boundary.resolve(settings))
    loads = Loads(loader, workspace, scratch, ExceptionReader(project, errors, settings.strict_errors))
    runner = CaseRunner(loads, LoaderFacts(), group)
    parts = runner.find_parts(settings.parts_for("default"))
    selection = CaseSelection(loads.workspace, parts, settings, "default", group, only=only)
    return {each.case.id: each.judgement for each in runner.run(selection.plan, selection.cases()[0])}
