"""Decide whether the cases of a large checkpoint may be rearranged, which makes them quick to write."""

from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.outcome import CONTROL
from pytest_ckptguard.checkpoints.workspace import CaseWorkspace


def workspace_for(loads: Loads) -> CaseWorkspace:
    """Return the workspace that rearranges large files, unless this loader can tell.

    A loader that refused the padding would refuse every case for the wrong reason. One whose result showed it would
    seem to change every valid variant.
    """
    workspace = loads.workspace
    rearranged = workspace.rearranged()
    if rearranged is None:
        return workspace
    control, expected = loads.control(CONTROL, workspace.write)
    if not control.returned:
        return workspace  # the runner reports that
    outcome, found = loads.control(f"{CONTROL}, with padded headers", rearranged)
    # A result that differs between any two loads is never compared.
    is_alike = found.value == expected.value or loads.control(CONTROL, workspace.write)[1].value != expected.value
    return workspace if outcome.returned and is_alike else workspace.as_stored()
