"""The checks that a loader can lack, what to do about each, and which one would have caught a case.

A remedy never asks for more than published models give: they leave out tied heads and fields with defaults, carry
extra tensors and keys, and come in several forms.
"""

from typing import NamedTuple

from pytest_ckptguard.checkpoints.faults.groups import BOTH_MODES, REFERENCES_GROUP, group_named
from pytest_ckptguard.reports.cases import fault_of, has_role, is_option, option_of
from pytest_ckptguard.support.results import CaseResult
from pytest_ckptguard.support.verdicts import Verdict

WITH_CONTRACT = "validate(path, contract)"
WITHOUT_CONTRACT = "validate(path)"


class Defect(NamedTuple):
    """One thing that can be wrong with a loader. Most are a missing check."""

    id: str
    title: str
    remedy: str
    fault: str = ""  # what the check refuses, worded to go before "surfaces as KeyError"; empty if no check is missing
    validator: str = ""  # the call of the validator that makes this check
    is_split_by_error: bool = False  # the error comes from one lookup or reader, and is mended where it is raised


SHAPE = Defect(
    "tensor-shape",
    "tensor shapes are not compared with the config",
    "Compare each shape with the config's sizes before using the tensor. A size that the config omits has its default.",
    "a tensor of the wrong shape",
    validator=WITH_CONTRACT,
)
MISSING = Defect(
    "tensor-missing",
    "a missing tensor goes unnoticed",
    "Raise an error that names a required tensor. Go on allowing tied heads, optional biases, prefixes and old names.",
    "a missing tensor",
    validator=WITH_CONTRACT,
    is_split_by_error=True,
)
DTYPE = Defect(
    "tensor-dtype",
    "integers pass for float weights",
    "Refuse integers unless the config says that the model is quantised. Go on taking every float dtype.",
    "a tensor of integers",
)
VALUES = Defect(
    "tensor-values",
    "NaN and infinite weights go unnoticed",
    "Check that the weights are finite. Leave out masks and other buffers, which may hold -inf.",
    "a weight that is NaN or infinite",
)
SIZE = Defect(
    "config-size",
    "the config's sizes and counts are not compared with the tensors",
    "Compare the sizes and the number of layers with the tensors. Go on allowing buffers and prediction layers.",
    "a size that contradicts the tensors",
    validator=WITH_CONTRACT,
)
NOT_A_SIZE = Defect(
    "config-type",
    "the config's sizes are not checked to be positive integers",
    "Check each size that you use. Go on allowing null, -1 or no value where a default applies.",
    "a size that is no positive integer",
    validator=WITH_CONTRACT,
)
ABSENT_SIZE = Defect(
    "config-absent",
    "a size that the config omits is not demanded",
    "Demand only the sizes that have no default: published configs omit a field that equals its default.",
    "a size that the config omits",
)
CONFIG_VALUE = Defect(
    "config-value",
    "an unknown or contradictory value in the config goes unnoticed",
    "Raise on a value that the loader does not implement, and do not fall back. Go on ignoring unknown keys.",
    "an unknown or contradictory value in the config",
)
CONFIG_FILE = Defect(
    "config-file",
    "a damaged config file goes unnoticed",
    "Check that the config is a file that holds an object, and name the file in the error.",
    "a damaged config file",
    validator=WITHOUT_CONTRACT,
)
REPEATED_KEY = Defect(
    "repeated-key",
    "a key that is there twice goes unnoticed",
    "Refuse a repeated key in a header. Go on taking the last value in a config, as some published ones need.",
    "a key that is there twice",
    validator=WITHOUT_CONTRACT,
)
WEIGHTS_FILE = Defect(
    "weights-file",
    "a damaged weights file goes unnoticed",
    "Check the header against the file's size at open. Turn the reader's error into a refusal that names the file.",
    "a damaged weights file",
    validator=WITHOUT_CONTRACT,
    is_split_by_error=True,
)
NO_FILE = Defect(
    "no-file",
    "an absent file, or a folder in its place, goes unnoticed",
    "Check that each file that the model needs is a file, and name it. Follow links: a hub's cache is made of them.",
    "an absent file, or a folder in its place,",
    validator=WITHOUT_CONTRACT,
)
INDEX = Defect(
    "index",
    "the index is not checked, or not compared with its files",
    "Check the index's fields, and that the files hold what it lists. Go on allowing unknown keys.",
    "a damaged index",
    validator=WITHOUT_CONTRACT,
)
TRAINING_STATE = Defect(
    "training-state",
    "optimizer state is not compared with its parameters",
    "Compare each moment's shape with its parameter's. Go on allowing factored state, and parameters with no state.",
    "optimizer state that does not fit",
)
TOKENS = Defect(
    "tokens",
    "token ids are not compared with the vocabulary",
    "Compare only the ids that the model will look up: published models have unused ids past their vocabulary.",
    "a token id past the vocabulary",
)
ASSERT = Defect(
    "assert",
    "a check is an assert, which python -O removes",
    "Run `ckptguard fix`, which turns asserts into raises.",
)
RAISED_ASSERTION = Defect(
    "assertion-error",
    "the loader or a library raises AssertionError, which is no refusal",
    "Raise ValueError in its place. If a library raises it, catch it and raise an error that names what is wrong.",
)
CHANGED_FORM = Defect(
    "changed-form",
    "another form of the model loads as another model",
    "Read this form, or refuse it by name. Read only the files that an index lists, and never fall back in silence.",
)
CHANGED_BY_MODE = Defect(
    "changed-by-mode",
    "the valid checkpoint loads as another model under python -O",
    "Move the side effect out of the assert or the `__debug__` branch, so that it also happens under python -O.",
)
CHANGED_CONTROL = Defect(
    "changed-control",
    "the loader computes another model than transformers, even with the family's own config",
    "Compare the two layer by layer on the files that --ckptguard-keep saves. Until they agree, no option is judged.",
)
DECLINED_OPTION = Defect(
    "declined-option",
    "an option of the model is not supported",
    "Support the option. If the project has chosen to refuse it, add the case to `ignore`.",
)
REFUSED_REFERENCE = Defect(
    "refused-reference",
    "a published model is refused",
    "Loosen the check that refuses it. If that is a contract, run `ckptguard learn` again with this reference.",
)
_BY_VERDICT = {
    defect.id: defect
    for defect in (
        Defect(
            Verdict.UNUSED,
            "the loader never reads a tensor of the checkpoint",
            "Read and check the tensor if the model needs it. If it does not, add its cases to `ignore`.",
        ),
        Defect(
            Verdict.CRASHED,
            "the loader kills its process or runs out of memory",
            "Check counts, sizes and offsets against the file before you allocate, divide or index by them.",
        ),
        Defect(
            Verdict.HUNG,
            "the loader does not finish",
            "Bound the loop by what the file holds. If the load is only slow, raise `timeout`.",
        ),
        Defect(
            Verdict.VAGUE,
            "a refusal does not say what is wrong",
            "Name the tensor, field or file in the message, or show the wrong value. Leave the condition as it is.",
        ),
        Defect(
            Verdict.REFUSED,
            "a valid checkpoint is refused",
            "Make the loader take it, since the format allows it. If the project never will, add the case to `ignore`.",
        ),
        Defect(
            Verdict.CHANGED,
            "a valid checkpoint loads as another model",
            "Make the result independent of earlier loads, and of the order, the layout and the names of the files.",
        ),
        Defect(
            Verdict.DECLINED,
            "a published form of the model is not supported",
            "Make the loader take this form. If the project has chosen not to, add the case to `ignore`.",
        ),
        Defect(
            Verdict.LOADED_UNCHECKED,
            "a valid checkpoint's result was not compared",
            "Return the loaded tensors from the test.",
        ),
        Defect(Verdict.SKIPPED, "a case was not run", "Run the case on a machine that can build it."),
    )
}
_BY_GROUP = {
    "tensor-shape": SHAPE,
    "tensor-missing": MISSING,
    "tensor-dtype": DTYPE,
    "tensor-values": VALUES,
    "config-absent": ABSENT_SIZE,
    "config-values": CONFIG_VALUE,
    "training-state": TRAINING_STATE,
    "tokens": TOKENS,
    "file": WEIGHTS_FILE,
    "header": WEIGHTS_FILE,
    "index": INDEX,
}
# Faults that one check catches in whichever of the groups file, header and index they stand.
_BY_FILE_FAULT = {
    **dict.fromkeys(("absent", "dangling-link", "link-loop", "folder", "part-absent"), NO_FILE),
    **dict.fromkeys(
        ("shard-absent", "shard-dangling", "shard-link-loop", "shard-folder", "shard-folder-sized"), NO_FILE
    ),
    **dict.fromkeys(("duplicate-key", "shard-key-twice", "tensor-key-twice"), REPEATED_KEY),
    "shard-short": WEIGHTS_FILE,
}
_NO_SIZE_FAULTS = ("zero", "negative", "string", "bool", "fraction")
_UNKNOWN_WORD_FAULTS = ("unknown-entry", "inserted-entry", "unknown-model-type", "similar-model-type")


def defect_of(case: CaseResult) -> Defect:
    """Say what is wrong with a loader that has this gap."""
    if case.group == BOTH_MODES:
        return CHANGED_BY_MODE
    if is_option(case) and case.verdict in (Verdict.CHANGED, Verdict.UNUSED, Verdict.DECLINED):
        return _option_defect(case)
    if case.verdict == Verdict.CHANGED and group_named(case.group).may_decline:
        return CHANGED_FORM
    if case.verdict == Verdict.REFUSED and case.group == REFERENCES_GROUP:
        return REFUSED_REFERENCE
    if case.verdict in _BY_VERDICT:
        return _BY_VERDICT[case.verdict]
    if case.group == "config":
        return _config_defect(case)
    if case.group in ("file", "header", "index"):
        return _BY_FILE_FAULT.get(fault_of(case), _BY_GROUP[case.group])
    if case.group in _BY_GROUP:
        return _BY_GROUP[case.group]
    return Defect(
        f"own-{case.group}",
        f"a fault of the project's group {case.group} goes unnoticed",
        "Check for the fault and raise an error that names it.",
        f"a fault of the project's group {case.group}",
    )


def _option_defect(case: CaseResult) -> Defect:
    """Options that fail for one reason share their subject, and so their cause."""
    if case.verdict == Verdict.DECLINED:
        return DECLINED_OPTION
    if option_of(case) == "control":
        return CHANGED_CONTROL
    remedy = "Support the option, or refuse it with an error that names it."
    if case.verdict == Verdict.UNUSED:
        return Defect(f"unused-option/{case.subject}", f"the tensors that `{case.subject}` adds are not used", remedy)
    return Defect(f"changed-option/{case.subject}", f"`{case.subject}` is ignored or computed wrongly", remedy)


def _config_defect(case: CaseResult) -> Defect:
    fault = fault_of(case)
    if not has_role(case):
        return CONFIG_FILE
    if fault in _UNKNOWN_WORD_FAULTS:
        return CONFIG_VALUE
    return NOT_A_SIZE if fault in _NO_SIZE_FAULTS else SIZE
