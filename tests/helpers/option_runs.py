"""Run the group `options`, and forms by their outputs, in this process with the engine alone."""

import importlib.util
import tempfile
from pathlib import Path

import pytest

from pytest_ckptguard.checkpoints.engine.exceptions import ExceptionReader
from pytest_ckptguard.checkpoints.engine.form_outputs import FormRunner, with_visible_weights
from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.option_runner import OptionRunner
from pytest_ckptguard.checkpoints.faults.catalogue import plan
from pytest_ckptguard.checkpoints.model.outputs import Inputs
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace
from pytest_ckptguard.guard.boundary import Boundary
from pytest_ckptguard.guard.project_code import ProjectCode
from pytest_ckptguard.settings.values import Settings

needs_transformers = pytest.mark.skipif(
    not importlib.util.find_spec("transformers"), reason="could not import 'transformers'"
)


def loads_of(scratch, valid, loader, has_token_ids=True):
    settings = Settings(root=Path(__file__).parent)
    workspace = CaseWorkspace.of(valid, Path(tempfile.mkdtemp(dir=scratch)), 100)
    exceptions = ExceptionReader(ProjectCode(settings.root, Boundary.resolve(settings)), (ValueError,), False)
    token_ids = Inputs.for_model(workspace.layout).long[0] if has_token_ids else None
    return Loads(loader, workspace, scratch, exceptions, token_ids=token_ids)


def options_plan(scratch, valid):
    return plan(loads_of(scratch, valid, None).workspace, "options", has_token_ids=True)


def judged_options(scratch, valid, loader):
    """Return each judged case, by its id without the group."""
    loads = loads_of(scratch, valid, loader)
    planned = plan(loads.workspace, "options", has_token_ids=True)
    return by_name(OptionRunner(loads, planned).run(planned.cases))


def judged_forms(scratch, valid, loader, *faults):
    with with_visible_weights(loads_of(scratch, valid, loader)) as loads:
        cases = plan(loads.workspace, "forms", has_token_ids=True).cases
        return by_name(FormRunner(loads).run([case for case in cases if case.fault in faults]))


def by_name(judged):
    return {each.case.id.partition("/")[2]: each for each in judged}


def named(judged, verdict):
    return {name for name, each in judged.items() if each.judgement.verdict == verdict}
