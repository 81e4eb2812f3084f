"""The forms, by the kind of part that each restates."""

from collections.abc import Iterator

from pytest_ckptguard.checkpoints.faults.case import Case, Section, Subject, WholeSection
from pytest_ckptguard.checkpoints.faults.forms import (
    adapter_forms,
    companion_forms,
    config_forms,
    file_forms,
    folder_forms,
    gguf_forms,
    head_forms,
    name_forms,
    rope_forms,
    tensor_forms,
    tie_forms,
)
from pytest_ckptguard.checkpoints.parts.part import Kind


def _folder_cases(subject: Subject) -> Iterator[Case]:
    for form in folder_forms.FORMS:
        for change in form.how(subject.workspace, subject.parts):
            yield change.as_case("forms", form)


SECTIONS = (
    WholeSection("forms", folder_forms.FORMS, _folder_cases),
    Section("forms", Kind.FILE | Kind.TENSORS, file_forms.FORMS, moves_files=True),
    Section("forms", Kind.TENSORS, (*tensor_forms.FORMS, *name_forms.FORMS, *tie_forms.FORMS, *adapter_forms.FORMS)),
    Section(
        "forms",
        Kind.CONFIG,
        (*rope_forms.FORMS, *config_forms.FORMS, *gguf_forms.FORMS, *head_forms.FORMS, *companion_forms.FORMS),
    ),
    Section("forms", Kind.SIDE_CONFIG, [config_forms.TOKEN_ID_LIST]),
)
