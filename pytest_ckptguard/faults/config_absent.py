"""The group ``config-absent``: a size is not stated. It suits a loader that has no defaults."""

from collections.abc import Iterator

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.config_case import ABSENT, setting_case
from pytest_ckptguard.workspace import CaseWorkspace

GROUP = "config-absent"
NULL = Fault("null", "a size that no other field implies is `null`", None)
GONE = Fault("absent", "a size that no other field implies is left out", None)
FAULTS = (NULL, GONE)


def cases(workspace: CaseWorkspace, exhaustive: bool) -> Iterator[Case]:
    for setting in workspace.structure.settings:
        if (setting.is_confirmed or setting.must_divide) and not setting.is_derivable:
            if workspace.layout.config_file:  # only JSON has null
                detail = f"is null, not {setting.value}"
                yield setting_case(workspace, GROUP, NULL.name, setting, lambda _: None, detail, "null", "None")
            detail = f"is absent, and should be {setting.value}"
            yield setting_case(workspace, GROUP, GONE.name, setting, lambda _: ABSENT, detail)
