"""Take out of a model whatever a valid sample contradicts, so that no contract is written that refuses one."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.learn.entries import Draft, FieldEntry
from pytest_ckptguard.validator.contract_config import Violation, stated


def weaken(model: Draft, samples: Sequence[Sample], ignore: Sequence[str] = ()) -> list[str]:
    """Change the model until it accepts the samples, and return a line about each check that was given up.

    A violation in one of the sections ``ignore`` marks the sample as broken, and it is passed over.
    """
    notes = []
    parsed = model.parsed()
    for sample in samples:
        violations = sample.judged_by(parsed)[0]
        while violations and not any(violation.section in ignore for violation in violations):
            if not _drop_wrong_default(model, sample):
                _give_up(model, violations[0], sample)
            notes.append(f"{sample.source} is valid, so this is not checked: {violations[0].message}")
            parsed = model.parsed()
            violations = sample.judged_by(parsed)[0]
    return notes


def _drop_wrong_default(model: Draft, sample: Sample) -> bool:
    """Take out a default, if the model accepts the sample without it. That loses less than a tensor's check."""
    for name, field in model.fields.items():
        if field.default and sample.flat.get(name) is None:
            plain = replace(field, default=None, if_null=None)
            if not sample.judged_by(replace(model, fields={**model.fields, name: plain}).parsed())[0]:
                model.fields[name] = plain
                return True
    return False


def _give_up(model: Draft, violation: Violation, sample: Sample) -> None:
    section, entry, aspect = violation.section, violation.entry, violation.aspect
    if section == "rules":
        model.rules.remove(entry)
    elif section == "counts":
        del model.counts[entry]
    elif section == "fields":
        _widen(model.fields[entry], str(aspect), stated(sample.config, entry))
    else:
        tensor = model.tensors[entry]
        if isinstance(aspect, int) and tensor.shape and any(tensor.shape[aspect : aspect + 1]):
            tensor.shape[aspect] = []
        elif aspect == "required":
            tensor.required, tensor.needed_with = False, None
        else:
            tensor.shape = None


def _widen(field: FieldEntry, aspect: str, value: object) -> None:
    is_new_word = field.type == "word" and field.values is not None and value not in field.values
    if aspect == "closed" and isinstance(value, str) and is_new_word:
        field.values = [*(field.values or ()), value]
    elif aspect == "closed":
        field.closed = False
    elif aspect == "length":
        field.length = None
    elif aspect == "min" and field.type == "size":
        field.type = "number"
    elif aspect == "min":
        field.min = None
    else:
        field.type, field.min = "word", None  # any value passes, and a formula that needs the field is then unknown
