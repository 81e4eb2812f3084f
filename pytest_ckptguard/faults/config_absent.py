"""The group ``config-absent``: a size is not stated. It suits a loader that has no defaults."""

from collections.abc import Iterator

from pytest_ckptguard.faults.case import Case, Fault
from pytest_ckptguard.faults.config_case import ABSENT, setting_case
from pytest_ckptguard.faults.private_copy import PrivateCopy

GROUP = "config-absent"
NULL = Fault("null", "a size that no other field implies is `null`", None)
GONE = Fault("absent", "a size that no other field implies is left out", None)
FAULTS = (NULL, GONE)


def cases(copy: PrivateCopy, exhaustive: bool) -> Iterator[Case]:
    for setting in copy.anatomy.settings:
        if (setting.is_confirmed or setting.must_divide) and not setting.is_derivable:
            if copy.layout.config_file:  # only JSON has null
                detail = f"is null, not {setting.value}"
                yield setting_case(copy, GROUP, NULL.name, setting, lambda _: None, detail, "null", "None")
            detail = f"is absent, and should be {setting.value}"
            yield setting_case(copy, GROUP, GONE.name, setting, lambda _: ABSENT, detail)
