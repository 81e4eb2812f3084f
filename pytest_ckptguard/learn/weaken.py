"""Take out of a model whatever a valid sample contradicts, so that no contract is written that refuses one."""

from collections.abc import Sequence

from pytest_ckptguard.checkpoints.builders.configs import Json
from pytest_ckptguard.checkpoints.builders.samples import Sample
from pytest_ckptguard.validator.contract_config import Violation, stated
from pytest_ckptguard.validator.contract_format import parse_model


def weaken(model: Json, samples: Sequence[Sample], ignore: Sequence[str] = ()) -> list[str]:
    """Change the model until it accepts the samples, and return a line about each check that was given up.

    A violation in one of the sections ``ignore`` marks the sample as broken, and it is passed over.
    """
    notes = []
    parsed = parse_model(model)
    for sample in samples:
        violations = sample.judged_by(parsed)[0]
        while violations and not any(violation.section in ignore for violation in violations):
            if not _drop_wrong_default(model, sample):
                _give_up(model, violations[0], sample)
            notes.append(f"{sample.source} is valid, so this is not checked: {violations[0].message}")
            parsed = parse_model(model)
            violations = sample.judged_by(parsed)[0]
    return notes


def _drop_wrong_default(model: Json, sample: Sample) -> bool:
    """Take out a default, if the model accepts the sample without it. That loses less than a tensor's check."""
    for name, field in model["fields"].items():
        if "default" in field and sample.flat.get(name) is None:
            plain = {key: value for key, value in field.items() if key not in ("default", "if_null")}
            if not sample.judged_by({**model, "fields": {**model["fields"], name: plain}})[0]:
                model["fields"][name] = plain
                return True
    return False


def _give_up(model: Json, violation: Violation, sample: Sample) -> None:
    section, entry, aspect, _ = violation
    if section == "rules":
        model["rules"].remove(entry)
    elif section == "counts":
        del model["counts"][entry]
    elif section == "fields":
        _widen(model["fields"][entry], str(aspect), stated(sample.config, entry))
    elif isinstance(aspect, int):
        model["tensors"][entry]["shape"][aspect] = None
    else:
        model["tensors"][entry][aspect] = None if aspect == "shape" else False


def _widen(field: Json, aspect: str, value: object) -> None:
    if aspect == "closed" and isinstance(value, str) and field["type"] == "word" and value not in field["values"]:
        field["values"].append(value)
    elif aspect == "type":
        field["type"] = "word"  # any value passes, and a formula that needs a flag is then unknown
    elif aspect == "min" and field["type"] == "size":
        field["type"] = "number"
    else:
        del field[aspect]
